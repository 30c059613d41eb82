// For clients in lockstep: y = multiple·shared + x·nearᵀ·diag(scales)·far, for each client along the first
// axis.
//
// Only as many rows of `near` and `far` are read as there are scales, so they need not be cut to size.
#include <string.h>

#include "products.h"

typedef struct {
    Tensor x, shared, multiple, near, scales, far, y;
    Index m, p, q, rank, capacity, step;
} Job;

static void correct(const void *shared, Index client, Lane *lane) {
    const Job *job = shared;
    Index m = job->m, p = job->p, q = job->q, step = job->step;
    float *columns = lane->memory, *overlaps = columns + p * step, *y = job->y.data + client * m * q;
    const float *near = job->near.data + client * job->capacity * p,
                *far = job->far.data + client * job->capacity * q;
    // A cohort's rows do not fit the cache, and a client's are too few for the processor to learn to fetch
    // ahead.
    for (Index at = 0; at < job->rank * p; at += 16) __builtin_prefetch(near + at, 0, 2);
    for (Index at = 0; at < job->rank * q; at += 16) __builtin_prefetch(far + at, 0, 2);
    if (lane->holds < 0) memset(columns, 0, 4 * p * step), lane->holds = 0;
    transpose(m, p, job->x.data + client * m * p, p, columns, step);
    multiply(job->rank, step, p, plain(near, p), plain(columns, step), (Result){overlaps, {step}});
    for (Index l = 0; l < job->rank; l++)
        for (Index i = 0; i < step; i += WIDTH)
            *(Vector *)(overlaps + l * step + i) *= job->scales.data[client * job->rank + l];
    const float *from = job->shared.data + client * m * q, multiple = job->multiple.data[client];
    for (Index at = 0; at < m * q; at += WIDTH)
        store(y + at, load(from + at, m * q - at) * multiple, m * q - at);
    multiply(m, q, job->rank, transposed(plain(overlaps, step)), plain(far, q),
             (Result){y, {q}, .adds = true});
}

void low_rank(Call *call, const Attributes *a) {
    Job job = {.x = input(call, 0), .near = input(call, 3), .scales = input(call, 4), .far = input(call, 5)};
    require(call, job.x.rank >= 2 && job.near.rank == 3 && job.near.size && job.far.size && job.scales.size,
            "the factors are malformed");
    Index clients = job.x.shape[0];
    job.p = last_size(job.x), job.q = last_size(job.far), job.rank = last_size(job.scales);
    require(call, job.rank <= (job.capacity = job.near.shape[1]), "there are more scales than rows");
    require(call, job.scales.rank == 3, "the scales are malformed");
    input_like(call, 3, (Tensor){3, {clients, job.capacity, job.p}});
    input_like(call, 5, (Tensor){3, {clients, job.capacity, job.q}});
    input_of_size(call, 4, clients * job.rank);
    job.m = job.x.size / clients / job.p, job.step = round_up(job.m, WIDTH);
    job.shared = input_of_size(call, 1, clients * job.m * job.q),
    job.multiple = input_of_size(call, 2, clients);
    Tensor shape = job.x;
    shape.shape[shape.rank - 1] = job.q;
    job.y = output_like(call, 0, shape);
    in_parallel(call, job.m ? clients : 0, (job.p + job.rank) * job.step, correct, &job);
}
