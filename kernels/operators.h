// What an operator sees of ONNX Runtime: its attributes, its tensors, memory and threads.
//
// A device runs graphs that its server chose, so every operator checks all its sizes before it reads
// anything.
#pragma once

#include <stddef.h>

#include "vectors.h"

enum { MAX_RANK = 8, MAX_INSTRUCTIONS = 32 };

typedef struct {
    int rank;
    Index shape[MAX_RANK], size;
    float *data;  // NULL for an optional input that is absent
} Tensor;

// The attributes of all the operators. Each reads its own.
typedef struct {
    Index kernel_shape[2], strides[2], dilations[2], pads[4], group, relu;
    Index groups, per_example, closed;
    float epsilon, low, high;
    Index instructions, program[3 * MAX_INSTRUCTIONS];
    float constants[MAX_INSTRUCTIONS];
} Attributes;

typedef struct Call Call;
typedef void Operator(Call *call, const Attributes *attributes);

// These four end the call with an error if they fail, so only the calling thread may use them.
void require(Call *call, bool condition, const char *message);
Tensor input(Call *call, int at);
Tensor output(Call *call, int at, int rank, const Index *shape);
void *scratch(Call *call, Index bytes);  // aligned for vectors, and freed when the call ends

Tensor input_like(Call *call, int at, Tensor model);
Tensor input_of_size(Call *call, int at, Index size);
INLINE Tensor output_like(Call *call, int at, Tensor model) {
    return output(call, at, model.rank, model.shape);
}
INLINE float *floats(Call *call, Index count) { return scratch(call, count * (Index)sizeof(float)); }
INLINE Index *indices(Call *call, Index count) { return scratch(call, count * (Index)sizeof(Index)); }
INLINE Index last_size(Tensor t) { return t.rank ? t.shape[t.rank - 1] : 1; }

// One thread's own memory, which lasts from item to item.
typedef struct {
    float *memory;
    Index holds;  // the work may note here what it left in the memory. At first it is -1
} Lane;

// Do items 0 to count − 1 on the session's threads. No result may depend on which thread has which item.
typedef void Work(const void *job, Index item, Lane *lane);
void in_parallel(Call *call, Index count, Index floats_per_lane, Work *work, const void *job);

// The part of `count` things that an item covers, if each covers `each`.
typedef struct {
    Index start, count;
} Span;

INLINE Span span(Index item, Index each, Index count) {
    return (Span){item * each, least(each, count - item * each)};
}

Operator conv, conv_input_gradient, conv_weight_gradient, max_pool, max_pool_gradient, low_rank;
Operator normalize, normalize_gradient, layer_norm, layer_norm_gradient;
Operator recurrent, recurrent_gradient, pointwise, pointwise_gradient, log_likelihood,
    log_likelihood_gradient;
