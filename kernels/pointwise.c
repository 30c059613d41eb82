// A function of one element, such as GELU however it is spelled, as a short program that runs in one pass.
//
// Instruction i is an operation and two registers, and writes register i + 1. Register 0 is x. For the
// gradient, each register also carries its derivative with respect to x.
#include "operators.h"

enum {
    CONSTANT,
    ADD,
    SUB,
    MUL,
    DIV,
    RELU,
    CLIP,
    SIGMOID,
    TANH,
    ERF,
    OPERATIONS
};  // as in gradients/kernels.py
enum { VECTORS = 8, BLOCK = VECTORS * WIDTH, CHUNK = 16384 };

typedef struct {
    const Attributes *attributes;
    Index size;
    const float *x, *g;
    float *result;
} Job;

typedef struct {
    Vector value[VECTORS], slope[VECTORS];
} Register;

INLINE void execute(const bool sloped, Index operation, float constant, const Register *a, const Register *b,
                    Register *to) {
#define EACH(VALUE, SLOPE) \
    for (int at = 0; at < VECTORS; at++) { \
        __attribute__((unused)) Vector x = a->value[at], z = b->value[at], dx = a->slope[at], \
                                       dz = b->slope[at], bell; \
        Vector y = to->value[at] = VALUE; \
        if (sloped) to->slope[at] = SLOPE; \
        (void)y; \
    } \
    break
    switch (operation) {
        case ADD: EACH(x + z, dx + dz);
        case SUB: EACH(x - z, dx - dz);
        case MUL: EACH(x * z, dx * z + x * dz);
        case DIV: EACH(x / z, (dx - y * dz) / z);
        case RELU: EACH(at_least(0, x), only(x > 0, dx));
        case CLIP:
            EACH(at_most(constant, SIMD(max_ps)(z, x)), only(x == y, dx));  // between z and the constant
        case SIGMOID: EACH(sigmoid_of(x), dx * y * (1 - y));
        case TANH: EACH(tanh_of(x), dx * (1 - y * y));
        case ERF: EACH(erf_of(x, bell = exp_of(-x * x)), dx * bell * 1.12837917f);
    }
}

INLINE void run(const bool sloped, const Job *job, Index item, Lane *lane) {
    const Attributes *a = job->attributes;
    Register *registers = (Register *)lane->memory, *last = &registers[a->instructions];
    for (Index i = 0; lane->holds < 0 && i <= a->instructions; i++)
        for (int at = 0; at < VECTORS; at++)
            registers[i].value[at] = all(i ? a->constants[i - 1] : 0), registers[i].slope[at] = all(!i);
    lane->holds = 0;
    Span part = span(item, CHUNK, job->size);
    for (Index start = part.start, end = start + part.count; start < end; start += BLOCK) {
        Index left = least(BLOCK, end - start);
        for (Index c = 0; c < left; c += WIDTH)
            registers->value[c / WIDTH] = load(job->x + start + c, left - c);
        for (Index i = 0; i < a->instructions; i++) {
            const Index *step = a->program + 3 * i;
            execute(sloped, step[0], a->constants[i], &registers[step[1]], &registers[step[2]],
                    &registers[i + 1]);
        }
        for (Index c = 0; c < left; c += WIDTH) {
            Vector y =
                sloped ? last->slope[c / WIDTH] * load(job->g + start + c, left - c) : last->value[c / WIDTH];
            store(job->result + start + c, y, left - c);
        }
    }
}

static void run_values(const void *job, Index item, Lane *lane) { run(false, job, item, lane); }
static void run_slopes(const void *job, Index item, Lane *lane) { run(true, job, item, lane); }

static void launch(Call *call, const Attributes *a, Tensor x, const float *g) {
    for (Index i = 0; i < a->instructions; i++) {
        const Index *step = a->program + 3 * i;
        bool is_valid = least(step[0], least(step[1], step[2])) >= 0 && step[0] < OPERATIONS;
        require(call, is_valid && most(step[1], step[2]) <= i, "the program is malformed");
    }
    require(call, a->instructions, "the program is empty, or too long");
    Job job = {a, x.size, x.data, g, output_like(call, 0, x).data};
    in_parallel(call, ceil_div(x.size, CHUNK), (a->instructions + 1) * 2 * BLOCK, g ? run_slopes : run_values,
                &job);
}

void pointwise(Call *call, const Attributes *a) { launch(call, a, input(call, 0), NULL); }

void pointwise_gradient(Call *call, const Attributes *a) {
    Tensor x = input(call, 1);
    launch(call, a, x, input_like(call, 0, x).data);
}
