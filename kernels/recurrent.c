// An LSTM or a GRU over a whole sequence, given the input's share of its gates, in ONNX's order of gates.
//
// The weight's shape says which it is. A GRU applies its reset gate after the product, as PyTorch's does. The
// state is [batch, hidden], with an LSTM's cell beside it. For each step, five values are saved for each
// hidden unit.
#include <string.h>

#include "products.h"

enum { PANEL = 2 * WIDTH, ROWS = 24, SAVED = 5 };

typedef struct {
    Index steps, batch, hidden, gates, state, each;  // the last three: of an example, and an item's examples
    bool is_lstm;
    const float *weight, *bias, *given;  // `given` is the input's share, or the outputs' gradient
    float *states, *saved, *result, *of_product;
} Job;

// The weight in panels that are read from end to end, since every step reads all of it.
static const float *in_panels(Call *call, Index k, Index n, const float *weight, bool flip) {
    float *panels = memset(floats(call, k * round_up(n, PANEL)), 0, 4 * k * round_up(n, PANEL));
    for (Index j = 0; j < n; j += PANEL) {
        Index width = least(PANEL, n - j);
        if (flip) transpose(width, k, weight + j * k, k, panels + j * k, PANEL);
        for (Index l = 0; !flip && l < k; l++)
            memcpy(panels + j * k + l * PANEL, weight + l * n + j, 4 * width);
    }
    return panels;
}

// Odd steps take the panels backwards, so that they start with those which are still in the cache.
static void recur(Index step, Index m, Index n, Index k, Matrix a, const float *panels, Result c) {
    for (Index count = ceil_div(n, PANEL), at = 0; at < count; at++) {
        Index j = PANEL * (step % 2 ? count - 1 - at : at);
        Result part = {c.data + j, c.rows, c.bias ? c.bias + j : NULL, c.adds};
        multiply(m, least(PANEL, n - j), k, a, plain(panels + j * k, PANEL), part);
    }
}

#define GET(array, part) load((array) + (part)*hidden + u, hidden - u)
#define PUT(array, part, value) store((array) + (part)*hidden + u, value, hidden - u)

static void lstm_cell(Index hidden, const float *given, const float *product, float *state, float *saved) {
    for (Index u = 0; u < hidden; u += WIDTH) {
        Vector into = sigmoid_of(GET(given, 0) + GET(product, 0)),
               out = sigmoid_of(GET(given, 1) + GET(product, 1));
        Vector forget = sigmoid_of(GET(given, 2) + GET(product, 2)),
               fresh = tanh_of(GET(given, 3) + GET(product, 3));
        Vector before = GET(state, 1), cell = forget * before + into * fresh;
        PUT(saved, 0, into), PUT(saved, 1, out), PUT(saved, 2, forget), PUT(saved, 3, fresh),
            PUT(saved, 4, before);
        PUT(state, 0, out * tanh_of(cell)), PUT(state, 1, cell);
    }
}

// `state` holds the gradient of the state after the step. It is left with that of the state before, but for
// the product's part.
static void lstm_cell_gradient(Index hidden, const float *g, const float *saved, float *state,
                               float *of_gates) {
    for (Index u = 0; u < hidden; u += WIDTH) {
        Vector into = GET(saved, 0), out = GET(saved, 1), forget = GET(saved, 2), fresh = GET(saved, 3);
        Vector before = GET(saved, 4), squashed = tanh_of(forget * before + into * fresh);
        Vector h = GET(g, 0) + GET(state, 0), cell = GET(state, 1) + h * out * (1 - squashed * squashed);
        PUT(of_gates, 0, cell * fresh * into * (1 - into)), PUT(of_gates, 1, h * squashed * out * (1 - out));
        PUT(of_gates, 2, cell * before * forget * (1 - forget)),
            PUT(of_gates, 3, cell * into * (1 - fresh * fresh));
        PUT(state, 0, all(0)), PUT(state, 1, cell * forget);
    }
}

static void gru_cell(Index hidden, const float *given, const float *product, float *state, float *saved) {
    for (Index u = 0; u < hidden; u += WIDTH) {
        Vector update = sigmoid_of(GET(given, 0) + GET(product, 0)),
               reset = sigmoid_of(GET(given, 1) + GET(product, 1));
        Vector recurred = GET(product, 2), fresh = tanh_of(GET(given, 2) + reset * recurred),
               before = GET(state, 0);
        PUT(saved, 0, update), PUT(saved, 1, reset), PUT(saved, 2, recurred), PUT(saved, 3, fresh),
            PUT(saved, 4, before);
        PUT(state, 0, (1 - update) * fresh + update * before);
    }
}

static void gru_cell_gradient(Index hidden, const float *g, const float *saved, float *state, float *of_gates,
                              float *of_product) {
    for (Index u = 0; u < hidden; u += WIDTH) {
        Vector update = GET(saved, 0), reset = GET(saved, 1), fresh = GET(saved, 3),
               h = GET(g, 0) + GET(state, 0);
        Vector of_fresh = h * (1 - update) * (1 - fresh * fresh);
        Vector of_update = h * (GET(saved, 4) - fresh) * update * (1 - update);
        Vector of_reset = of_fresh * GET(saved, 2) * reset * (1 - reset);
        PUT(of_gates, 0, of_update), PUT(of_gates, 1, of_reset), PUT(of_gates, 2, of_fresh);
        PUT(of_product, 0, of_update), PUT(of_product, 1, of_reset), PUT(of_product, 2, of_fresh * reset);
        PUT(state, 0, h * update);
    }
}

static void forward(const void *shared, Index item, Lane *lane) {
    const Job *job = shared;
    Span rows = span(item, job->each, job->batch);
    Index hidden = job->hidden, gates = job->gates;
    float *states = job->states + rows.start * job->state;
    for (Index t = 0; t < job->steps; t++) {
        recur(t, rows.count, gates, hidden, plain(states, job->state), job->weight,
              (Result){lane->memory, {gates}, job->bias});
        for (Index i = 0, row = t * job->batch + rows.start; i < rows.count; i++, row++) {
            (job->is_lstm ? lstm_cell : gru_cell)(hidden, job->given + row * gates, lane->memory + i * gates,
                                                  states + i * job->state, job->saved + row * SAVED * hidden);
            memcpy(job->result + row * hidden, states + i * job->state, 4 * hidden);
        }
    }
}

static void backward(const void *shared, Index item, Lane *lane) {
    const Job *job = shared;
    Span rows = span(item, job->each, job->batch);
    Index hidden = job->hidden, gates = job->gates;
    float *states = job->states + rows.start * job->state;
    for (Index t = job->steps - 1; t >= 0; t--) {
        Index first = t * job->batch + rows.start;
        for (Index i = 0, row = first; i < rows.count; i++, row++) {
            const float *g = job->given + row * hidden, *saved = job->saved + row * SAVED * hidden;
            float *state = states + i * job->state, *of_gates = job->result + row * gates;
            if (job->is_lstm) lstm_cell_gradient(hidden, g, saved, state, of_gates);
            else gru_cell_gradient(hidden, g, saved, state, of_gates, job->of_product + row * gates);
        }
        Matrix g = plain(job->of_product + first * gates, gates);
        recur(t, rows.count, hidden, gates, g, job->weight, (Result){states, {job->state}, .adds = true});
    }
}

// Reads a sequence, the weight and a state, and starts the second output from that state.
static Job describe(Call *call, Tensor sequence, Tensor weight, int state_at) {
    require(call, sequence.rank == 3 && weight.rank == 2 && weight.size,
            "the inputs are not a sequence and a weight");
    Job job = {sequence.shape[0], sequence.shape[1], weight.shape[1], weight.shape[0],
               .given = sequence.data};
    job.is_lstm = job.gates == 4 * job.hidden, job.state = (1 + job.is_lstm) * job.hidden;
    require(call, job.is_lstm || job.gates == 3 * job.hidden, "the weight is not an LSTM's or a GRU's");
    Tensor state = input_like(call, state_at, (Tensor){2, {job.batch, job.state}});
    job.states = memcpy(output_like(call, 1, state).data, state.data, 4 * state.size);
    job.each = evenly(job.batch, ROWS);
    return job;
}

static Tensor per_step(const Job *job, Index size) { return (Tensor){3, {job->steps, job->batch, size}}; }

// From the gates, the weight, its bias and the first state, to the outputs, the last state and what is saved.
void recurrent(Call *call, const Attributes *a) {
    Tensor weight = input(call, 1);
    Job job = describe(call, input(call, 0), weight, 3);
    input_like(call, 0, per_step(&job, job.gates));
    job.bias = input_of_size(call, 2, job.gates).data;
    job.result = output_like(call, 0, per_step(&job, job.hidden)).data;
    job.saved = output_like(call, 2, per_step(&job, SAVED * job.hidden)).data;
    job.weight = in_panels(call, job.hidden, job.gates, weight.data, true);
    in_parallel(call, ceil_div(job.batch, job.each), job.each * job.gates, forward, &job);
}

// From the gradients of the outputs and the last state, what was saved and the weight, to the gradients of
// the gates, the first state and a GRU's products. An LSTM's products have the gates' gradient.
void recurrent_gradient(Call *call, const Attributes *a) {
    Tensor weight = input(call, 3);
    Job job = describe(call, input(call, 0), weight, 1);
    input_like(call, 0, per_step(&job, job.hidden));
    job.saved = input_like(call, 2, per_step(&job, SAVED * job.hidden)).data;
    job.result = output_like(call, 0, per_step(&job, job.gates)).data;
    job.of_product = output_like(call, 2, per_step(&job, job.is_lstm ? 0 : job.gates)).data;
    if (job.is_lstm) job.of_product = job.result;
    job.weight = in_panels(call, job.gates, job.hidden, weight.data, false);
    in_parallel(call, ceil_div(job.batch, job.each), 0, backward, &job);
}
