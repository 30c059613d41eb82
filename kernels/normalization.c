// y = clip(scale·(x − mean)/√(variance + ε) + bias + residual, low, high), with the channels last.
//
// The statistics are of `groups` groups of channels, over the batch or, if `per_example`, over each example.
// With no groups there are none, and it is a scale and a shift. So this is batch, group and instance
// normalization.
#include <math.h>
#include <string.h>

#include "operators.h"

enum { CHUNK = 8192, LEAST_ROWS = 32 };

typedef struct {
    const Attributes *attributes;
    Index sets, rows, channels, groups, each,
        chunks;  // a set of rows shares its statistics, and comes in chunks
    const float *x, *residual, *g, *scale, *bias;
    float *mean, *factor, *slope, *shift;  // for each set and channel
    float *sums;                           // two for each chunk and channel
    float *result, *of_residual;
} Job;

static Job describe(Call *call, const Attributes *a, Tensor x, int scale_at, int residual_at) {
    Index channels = last_size(x);
    require(call, x.rank >= 2 && channels, "the input has no channels");
    require(call, a->groups >= 0 && (!a->groups || channels % a->groups == 0),
            "the groups do not fit the channels");
    Job job = {a, a->groups && a->per_example ? x.shape[0] : 1, 0, channels, a->groups, .x = x.data};
    job.rows = x.size ? x.size / channels / job.sets : 0;
    job.each = evenly(job.rows, most(LEAST_ROWS, CHUNK / channels)),
    job.chunks = ceil_div(job.rows, job.each);
    job.scale = input_of_size(call, scale_at, channels).data,
    job.bias = input_of_size(call, scale_at + 1, channels).data;
    job.residual = input_like(call, residual_at, x).data;
    Index size = job.sets * channels;
    job.mean = floats(call, size * (4 + 2 * job.chunks)), job.factor = job.mean + size,
    job.slope = job.factor + size;
    job.shift = job.slope + size, job.sums = job.shift + size;
    return job;
}

// Runs the statement for each vector of a chunk. It sees its offset `at`, that of its statistics `own`, its
// channel `c` and the channels that are `left`.
#define EACH_VECTOR(job, item) \
    for (Index set = item / job.chunks, first = set * job.rows + item % job.chunks * job.each, row = first, \
               end = least(first + job.each, (set + 1) * job.rows); \
         row < end; row++) \
        for (Index c = 0, left = job.channels, at = row * left, own = set * left; left > 0; \
             c += WIDTH, left -= WIDTH, at += WIDTH, own += WIDTH)

INLINE void add_to(float *sum, Vector v) { *(Vector *)sum += v; }

static Index rows_in(const Job *job, Index chunk) {
    return span(chunk % job->chunks, job->each, job->rows).count;
}

// A lane has two rows of sums, in whole vectors.
static float *clear_sums(const Job *job, Lane *lane) {
    memset(lane->memory, 0, 8 * round_up(job->channels, WIDTH));
    return lane->memory + round_up(job->channels, WIDTH);
}

static void keep_sums(const Job *job, Index item, const float *first, const float *second) {
    memcpy(job->sums + 2 * item * job->channels, first, 4 * job->channels);
    memcpy(job->sums + (2 * item + 1) * job->channels, second, 4 * job->channels);
}

// A chunk's means, and its squares about them. It stays in the cache for the second pass.
static void measure(const void *shared, Index item, Lane *lane) {
    const Job job = *(const Job *)shared;
    float *means = lane->memory, *squares = clear_sums(&job, lane), count = rows_in(&job, item);
    EACH_VECTOR (job, item) add_to(means + c, load(job.x + at, left));
    for (Index c = 0; c < job.channels; c += WIDTH) *(Vector *)(means + c) /= count;
    EACH_VECTOR (job, item) {
        Vector centred = load(job.x + at, left) - *(Vector *)(means + c);
        add_to(squares + c, centred * centred);
    }
    keep_sums(&job, item, means, squares);
}

// Each group's mean and variance, from its chunks'.
static void merge(Call *call, const Job *job, float *means, float *variances) {
    Index channels = job->channels, size = channels / job->groups;
    double *sum = scratch(call, 16 * channels), *centre = sum + channels, count = (double)size * job->rows;
    for (Index set = 0; set < job->sets; set++)
        for (int squared = 0; squared < 2; squared++) {
            memset(sum, 0, 8 * channels);
            for (Index chunk = 0; chunk < job->chunks; chunk++) {
                const float *mean = job->sums + 2 * (set * job->chunks + chunk) * channels,
                            *squares = mean + channels;
                double rows = rows_in(job, chunk);
                for (Index c = 0; c < channels; c++)
                    sum[c] += squared ? squares[c] + rows * (mean[c] - centre[c]) * (mean[c] - centre[c])
                                      : rows * mean[c];
            }
            for (Index group = 0; group < job->groups; group++) {
                double total = 0;
                for (Index c = group * size; c < (group + 1) * size; c++) total += sum[c];
                for (Index c = group * size; c < (group + 1) * size; c++) centre[c] = total / count;
                (squared ? variances : means)[set * job->groups + group] = total / count;
            }
        }
}

static float inverse_deviation(const Job *job, const float *variances, Index at) {
    return job->groups ? 1 / sqrtf(variances[at] + job->attributes->epsilon) : 1;
}

static void use_statistics(const Job *job, const float *means, const float *variances) {
    Index groups = most(job->groups, 1), size = job->channels / groups;
    for (Index at = 0; at < job->sets * groups; at++) {
        float inverse = inverse_deviation(job, variances, at), mean = job->groups ? means[at] : 0;
        const float *scale = job->scale + at % groups * size;
        for (Index c = 0; c < size; c++)
            job->mean[at * size + c] = mean, job->factor[at * size + c] = scale[c] * inverse;
    }
}

INLINE Vector centred(const Job *job, Index at, Index own, Index left) {
    return load(job->x + at, left) - load(job->mean + own, left);
}

INLINE Vector unclipped(const Job *job, Index at, Index own, Index c, Index left) {
    Vector y = centred(job, at, own, left) * load(job->factor + own, left) + load(job->bias + c, left);
    return job->residual ? y + load(job->residual + at, left) : y;
}

static void apply(const void *shared, Index item, Lane *lane) {
    const Job job = *(const Job *)shared;
    const float low = job.attributes->low, high = job.attributes->high;
    EACH_VECTOR (job, item)
        store(job.result + at, at_most(high, at_least(low, unclipped(&job, at, own, c, left))), left);
}

void normalize(Call *call, const Attributes *a) {
    Tensor x = input(call, 0);
    Job job = describe(call, a, x, 1, 3);
    job.result = output_like(call, 0, x).data;
    Index shape[] = {job.sets, job.groups}, items = job.sets * job.chunks;
    float *means = output(call, 1, 2, shape).data, *variances = output(call, 2, 2, shape).data;
    if (job.groups) {
        in_parallel(call, items, 2 * round_up(job.channels, WIDTH), measure, &job);
        merge(call, &job, means, variances);
    }
    use_statistics(&job, means, variances);
    in_parallel(call, items, 0, apply, &job);
}

// The gradient that passes the clipping. Clip lets it pass on a bound, which is `closed`, and Relu does not.
INLINE Vector passed(const Job *job, Index at, Index own, Index c, Index left, float low, float high,
                     bool closed) {
    Vector y = unclipped(job, at, own, c, left);
    return only(closed ? (y >= low) & (y <= high) : (y > low) & (y < high), load(job->g + at, left));
}

static void sum_gradients(const void *shared, Index item, Lane *lane) {
    const Job job = *(const Job *)shared;
    const Attributes *a = job.attributes;
    const float low = a->low, high = a->high;
    const bool closed = a->closed;
    float *plain = lane->memory, *weighted = clear_sums(&job, lane);
    EACH_VECTOR (job, item) {
        Vector g = passed(&job, at, own, c, left, low, high, closed);
        add_to(plain + c, g), add_to(weighted + c, g * centred(&job, at, own, left));
        if (job.residual) store(job.of_residual + at, g, left);
        if (!job.groups) store(job.result + at, g * load(job.factor + own, left), left);
    }
    keep_sums(&job, item, plain, weighted);
}

static void pass_back(const void *shared, Index item, Lane *lane) {
    const Job job = *(const Job *)shared;
    const Attributes *a = job.attributes;
    const float low = a->low, high = a->high;
    const bool closed = a->closed;
    EACH_VECTOR (job, item) {
        Vector g = job.residual ? load(job.of_residual + at, left)
                                : passed(&job, at, own, c, left, low, high, closed);
        Vector statistics =
            centred(&job, at, own, left) * load(job.slope + own, left) + load(job.shift + own, left);
        store(job.result + at, g * load(job.factor + own, left) - statistics, left);
    }
}

// From the chunks' sums: the gradients of the scale and the bias, and the parts that the statistics take.
static void share_out(Call *call, const Job *job, const float *variances, float *of_scale, float *of_bias) {
    Index channels = job->channels, groups = most(job->groups, 1), size = channels / groups;
    double *plain = scratch(call, 16 * channels), *weighted = plain + channels,
           count = (double)size * job->rows;
    memset(of_scale, 0, 4 * channels), memset(of_bias, 0, 4 * channels);
    for (Index set = 0; set < job->sets; set++) {
        memset(plain, 0, 16 * channels);
        for (Index chunk = set * job->chunks; chunk < (set + 1) * job->chunks; chunk++)
            for (Index c = 0; c < 2 * channels; c++) plain[c] += job->sums[2 * chunk * channels + c];
        for (Index group = 0, own = set * channels; group < groups; group++) {
            double inverse = inverse_deviation(job, variances, set * groups + group), shift = 0, slope = 0;
            for (Index c = group * size; c < (group + 1) * size; c++) {
                of_bias[c] += plain[c], of_scale[c] += weighted[c] * inverse;
                shift += job->factor[own + c] * plain[c], slope += job->factor[own + c] * weighted[c];
            }
            shift /= count, slope *= inverse * inverse / count;
            for (Index c = group * size; c < (group + 1) * size; c++)
                job->shift[own + c] = shift, job->slope[own + c] = slope;
        }
    }
}

// From the gradient, x, scale, bias, mean, variance and residual, to the gradients of x, scale, bias and
// residual.
void normalize_gradient(Call *call, const Attributes *a) {
    Tensor x = input(call, 1);
    Job job = describe(call, a, x, 2, 6);
    job.g = input_like(call, 0, x).data;
    const float *means = input_of_size(call, 4, job.sets * job.groups).data;
    const float *variances = input_of_size(call, 5, job.sets * job.groups).data;
    job.result = output_like(call, 0, x).data;
    float *of_scale = output(call, 1, 1, &job.channels).data,
          *of_bias = output(call, 2, 1, &job.channels).data;
    job.of_residual = output_like(call, 3, job.residual ? x : (Tensor){1, {0}}).data;
    use_statistics(&job, means, variances);
    in_parallel(call, job.sets * job.chunks, 2 * round_up(job.channels, WIDTH), sum_gradients, &job);
    share_out(call, &job, variances, of_scale, of_bias);
    if (job.groups) in_parallel(call, job.sets * job.chunks, 0, pass_back, &job);
}
