// Registers the operators with ONNX Runtime, through its C interface.
//
// The wheels ship no header, so the few entries that are used are declared here. The interface only ever
// grows.
#include <math.h>
#include <setjmp.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "operators.h"

#define EXPORTED __attribute__((visibility("default")))

enum { API_VERSION = 17, FAILED = 1, FLOAT = 1, INT64 = 7, OPTIONAL = 1, ARENA = 1, MAX_LANES = 64 };

typedef void *Status;  // NULL for success
static void *const *api;

#define ENTRY(slot, ...) ((Status(*)(__VA_ARGS__))api[slot])
#define RELEASE(slot) ((void (*)(void *))api[slot])
#define CreateStatus ENTRY(0, int, const char *)
#define CreateCustomOpDomain ENTRY(26, const char *, void **)
#define CustomOpDomain_Add ENTRY(27, void *, const void *)
#define AddCustomOpDomain ENTRY(28, void *, void *)
#define GetTensorMutableData ENTRY(51, void *, void **)
#define GetDimensionsCount ENTRY(61, void *, size_t *)
#define GetDimensions ENTRY(62, void *, Index *, size_t)
#define GetTensorTypeAndShape ENTRY(65, void *, void **)
#define CreateCpuMemoryInfo ENTRY(69, int, int, void **)
#define AllocatorAlloc ENTRY(75, void *, size_t, void **)
#define AllocatorFree ENTRY(76, void *, void *)
#define GetFloat ENTRY(85, void *, const char *, float *)
#define GetInt ENTRY(86, void *, const char *, Index *)
#define GetInputCount ENTRY(88, void *, size_t *)
#define GetInput ENTRY(90, void *, size_t, void **)
#define GetOutput ENTRY(91, void *, size_t, const Index *, size_t, void **)
#define ReleaseStatus RELEASE(93)
#define ReleaseTensorTypeAndShapeInfo RELEASE(99)
#define ReleaseAllocator RELEASE(132)
#define GetFloats ENTRY(162, void *, const char *, float *, size_t *)
#define GetInts ENTRY(163, void *, const char *, Index *, size_t *)
#define GetAllocator ENTRY(253, void *, void *, void **)
#define ParallelFor ENTRY(274, void *, void (*)(void *, size_t), size_t, size_t, void *)

static void *domain, *cpu_memory;

static bool succeeded(Status status) {
    if (status) ReleaseStatus(status);
    return !status;
}

// A call

struct Call {
    void *context, *allocator, *borrowed;  // each borrowed block starts with the address of the one before
    Status status;
    jmp_buf end;
};

static void check(Call *call, Status status) {
    if (status) call->status = status, longjmp(call->end, 1);
}

void require(Call *call, bool condition, const char *message) {
    if (!condition) check(call, CreateStatus(FAILED, message));
}

static Tensor tensor(Call *call, void *value, int rank, const Index *shape) {
    static float nothing;  // ORT gives an empty tensor no address
    Tensor t = {.rank = rank, .size = 1};
    for (int at = 0; at < rank; at++) t.size *= t.shape[at] = shape[at];
    check(call, GetTensorMutableData(value, (void **)&t.data));
    if (!t.size) t.data = &nothing;
    return t;
}

Tensor input(Call *call, int at) {
    size_t count, rank = 0;
    void *value = NULL, *info;
    Index shape[MAX_RANK];
    check(call, GetInputCount(call->context, &count));
    if ((size_t)at < count) check(call, GetInput(call->context, at, &value));
    if (!value) return (Tensor){0};
    check(call, GetTensorTypeAndShape(value, &info));
    bool read = succeeded(GetDimensionsCount(info, &rank)) && rank <= MAX_RANK &&
                succeeded(GetDimensions(info, shape, rank));
    ReleaseTensorTypeAndShapeInfo(info);
    require(call, read, "an input has too many axes");
    return tensor(call, value, rank, shape);
}

Tensor input_like(Call *call, int at, Tensor model) {
    Tensor t = input(call, at);
    bool same = t.rank == model.rank && !memcmp(t.shape, model.shape, t.rank * sizeof(Index));
    require(call, same || !t.data, "the inputs' shapes differ");
    return t;
}

Tensor input_of_size(Call *call, int at, Index size) {
    Tensor t = input(call, at);
    require(call, t.size == size || !t.data, "an input's size does not fit the others");
    return t;
}

Tensor output(Call *call, int at, int rank, const Index *shape) {
    void *value = NULL;
    check(call, GetOutput(call->context, at, shape, rank, &value));
    require(call, value, "an output is missing");
    return tensor(call, value, rank, shape);
}

static void *aligned(void *block) { return (void *)(((uintptr_t)block + 64) & ~(uintptr_t)63); }

// From the session's arena, since fresh pages from the system would cost more than most kernels.
static void *allocator(Call *call) {
    if (!call->allocator) check(call, GetAllocator(call->context, cpu_memory, &call->allocator));
    return call->allocator;
}

void *scratch(Call *call, Index bytes) {
    void *block;
    check(call, AllocatorAlloc(allocator(call), bytes + 64, &block));
    *(void **)block = call->borrowed;
    return aligned(call->borrowed = block);
}

typedef struct {
    Work *work;
    const void *job;
    void *allocator;
    Index count, floats;
    _Atomic Index next;
    _Atomic bool failed;
} Queue;

// A thread takes items until none is left, so on one thread the first lane does them all.
static void run_lane(void *shared, size_t number) {
    Queue *queue = shared;
    void *block = NULL;
    if (queue->next >= queue->count) return;
    if (queue->floats && !succeeded(AllocatorAlloc(queue->allocator, 4 * queue->floats + 64, &block))) {
        queue->failed = true;
        return;
    }
    Lane lane = {aligned(block), -1};
    for (Index item; (item = queue->next++) < queue->count;) queue->work(queue->job, item, &lane);
    if (block) succeeded(AllocatorFree(queue->allocator, block));
}

void in_parallel(Call *call, Index count, Index floats_per_lane, Work *work, const void *job) {
    Queue queue = {work, job, floats_per_lane ? allocator(call) : NULL, count, floats_per_lane, 0, false};
    if (count > 1) check(call, ParallelFor(call->context, run_lane, least(count, MAX_LANES), 0, &queue));
    else run_lane(&queue, 0);
    require(call, !queue.failed, "Failed to allocate memory");
}

// The operators

typedef struct Schema Schema;
struct Schema {  // starts as OrtCustomOp does
    uint32_t version;
    void *create_v1;
    const char *(*get_name)(const Schema *), *(*get_provider)(const Schema *);
    int (*input_type)(const Schema *, size_t);
    size_t (*input_count)(const Schema *);
    int (*output_type)(const Schema *, size_t);
    size_t (*output_count)(const Schema *);
    void *compute_v1;
    void (*destroy)(void *);
    int (*input_kind)(const Schema *, size_t), (*output_kind)(const Schema *, size_t);
    int (*input_memory)(const Schema *, size_t);
    void *variadic[4];
    Status (*create)(const Schema *, void *, void *, void **), (*compute)(void *, void *);
    void *later[3];

    const char *name;
    Operator *run;
    const char *inputs;  // f is a float tensor, o an optional one, and i one of int64
    size_t outputs;
};

typedef struct {
    Operator *run;
    Attributes attributes;
} Kernel;

static const char *get_name(const Schema *s) { return s->name; }
static const char *get_provider(const Schema *s) { return "CPUExecutionProvider"; }
static int input_type(const Schema *s, size_t at) { return s->inputs[at] == 'i' ? INT64 : FLOAT; }
static size_t input_count(const Schema *s) { return strlen(s->inputs); }
static int input_kind(const Schema *s, size_t at) { return s->inputs[at] == 'o' ? OPTIONAL : 0; }
static int output_type(const Schema *s, size_t at) { return FLOAT; }
static size_t output_count(const Schema *s) { return s->outputs; }
static int usual(const Schema *s, size_t at) { return 0; }

static size_t read_ints(void *info, const char *name, Index *values, size_t count) {
    return succeeded(GetInts(info, name, values, &count)) ? count : 0;
}

static Status create(const Schema *schema, void *unused, void *info, void **made) {
    Kernel *kernel = *made = malloc(sizeof(Kernel));
    if (!kernel) return CreateStatus(FAILED, "Failed to allocate memory");
    *kernel = (Kernel){schema->run, {.strides = {1, 1}, .dilations = {1, 1}, .group = 1}};
    Attributes *a = &kernel->attributes;
    a->low = -INFINITY, a->high = INFINITY;
#define INT(name) succeeded(GetInt(info, #name, &a->name))
#define INTS(name) read_ints(info, #name, a->name, sizeof a->name / sizeof(Index))
#define REAL(name) succeeded(GetFloat(info, #name, &a->name))
    INTS(kernel_shape), INTS(strides), INTS(dilations), INTS(pads), INT(group), INT(relu);
    INT(groups), INT(per_example), INT(closed), REAL(epsilon), REAL(low), REAL(high);
    a->instructions = INTS(program) / 3;
    succeeded(GetFloats(info, "constants", a->constants, &(size_t){MAX_INSTRUCTIONS}));
    return NULL;
}

static void attempt(const Kernel *kernel, Call *call) {
    if (!setjmp(call->end)) kernel->run(call, &kernel->attributes);
}

static Status compute(void *kernel, void *context) {
    Call call = {.context = context};
    attempt(kernel, &call);
    for (void *block; (block = call.borrowed); succeeded(AllocatorFree(call.allocator, block)))
        call.borrowed = *(void **)block;
    if (call.allocator) ReleaseAllocator(call.allocator);
    return call.status;
}

#define OPERATOR(...) \
    { \
        API_VERSION, NULL, get_name, get_provider, input_type, input_count, output_type, output_count, NULL, \
            free, input_kind, usual, usual, {0}, create, compute, {0}, __VA_ARGS__ \
    }

static const Schema schemas[] = {
    OPERATOR("Conv", conv, "ffo", 1),
    OPERATOR("ConvInputGradient", conv_input_gradient, "fff", 1),
    OPERATOR("ConvWeightGradient", conv_weight_gradient, "fff", 1),
    OPERATOR("MaxPool", max_pool, "f", 1),
    OPERATOR("MaxPoolGradient", max_pool_gradient, "ff", 1),
    OPERATOR("LowRank", low_rank, "ffffff", 1),
    OPERATOR("Normalize", normalize, "fffo", 3),
    OPERATOR("NormalizeGradient", normalize_gradient, "ffffffo", 4),
    OPERATOR("LayerNormalization", layer_norm, "fff", 1),
    OPERATOR("LayerNormalizationGradient", layer_norm_gradient, "fff", 3),
    OPERATOR("Recurrent", recurrent, "ffff", 3),
    OPERATOR("RecurrentGradient", recurrent_gradient, "ffff", 3),
    OPERATOR("Pointwise", pointwise, "f", 1),
    OPERATOR("PointwiseGradient", pointwise_gradient, "ff", 1),
    OPERATOR("LogLikelihood", log_likelihood, "fi", 2),
    OPERATOR("LogLikelihoodGradient", log_likelihood_gradient, "ffif", 1),
};

// ORT calls it for each session's options, with Python's lock held.
EXPORTED Status RegisterCustomOps(void *options, void *const *(*const *base)(uint32_t)) {
    if (!domain) {
        void *made;
        api = base[0](API_VERSION);
        Status status = CreateCpuMemoryInfo(ARENA, 0, &cpu_memory);
        if (!status) status = CreateCustomOpDomain("fedort.kernels", &made);
        for (size_t at = 0; !status && at < sizeof schemas / sizeof *schemas; at++)
            status = CustomOpDomain_Add(made, &schemas[at]);
        if (status) return status;
        domain = made;
    }
    return AddCustomOpDomain(options, domain);
}

// Whether this processor has the instructions of this build. It uses none of them itself.
EXPORTED __attribute__((target("arch=x86-64"))) int runs_here(void) {
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    return has_avx2 &&
           (WIDTH == 8 || (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                           __builtin_cpu_supports("avx512vl")));
}
