// Operators along the last axis, which finish with a row while it is in the cache.
#include <math.h>
#include <string.h>

#include "products.h"

enum { CHUNK = 16384, LEAST_ROWS = 16 };

typedef struct {
    Index rows, width, each;
    const float *x, *g, *scale, *bias;
    const Index *labels;
    float epsilon, *result, *kept;
} Job;

#define EACH_ROW \
    for (Index row = item * job.each, start = row * job.width; row < least((item + 1) * job.each, job.rows); \
         row++, start += job.width)
#define EACH_VECTOR for (Index c = 0, left = job.width; left > 0; c += WIDTH, left -= WIDTH)

static Job by_rows(Call *call, Tensor x) {
    require(call, x.rank && last_size(x), "the input has no last axis");
    Index width = last_size(x), rows = x.size / width;
    return (Job){rows, width, evenly(rows, most(LEAST_ROWS, CHUNK / width)), x.data};
}

static void each_row(Call *call, const Job *job, Work *work) {
    in_parallel(call, ceil_div(job->rows, job->each), 0, work, job);
}

// LayerNormalization

// Returns the row's mean, and sets `factor` to one over its deviation.
INLINE float measure(const Job job, const float *x, float *factor) {
    Vector sum = all(0), squares = all(0);
    EACH_VECTOR
        sum += load(x + c, left);
    float mean = sum_of(sum) / job.width;
    EACH_VECTOR {
        Vector centred = only(first_lanes(left), load(x + c, left) - mean);
        squares += centred * centred;
    }
    *factor = 1 / sqrtf(sum_of(squares) / job.width + job.epsilon);
    return mean;
}

static void normalize_rows(const void *shared, Index item, Lane *lane) {
    const Job job = *(const Job *)shared;
    EACH_ROW {
        float factor, mean = measure(job, job.x + start, &factor);
        EACH_VECTOR {
            Vector unit = (load(job.x + start + c, left) - mean) * factor;
            store(job.result + start + c, unit * load(job.scale + c, left) + load(job.bias + c, left), left);
        }
    }
}

void layer_norm(Call *call, const Attributes *a) {
    Tensor x = input(call, 0);
    Job job = by_rows(call, x);
    job.scale = input_of_size(call, 1, job.width).data, job.bias = input_of_size(call, 2, job.width).data;
    job.epsilon = a->epsilon, job.result = output_like(call, 0, x).data;
    each_row(call, &job, normalize_rows);
}

static void pass_back_rows(const void *shared, Index item, Lane *lane) {
    const Job job = *(const Job *)shared;
    float *of_scale = memset(job.kept + item * job.width, 0, 4 * job.width);
    float *of_bias = memset(of_scale + ceil_div(job.rows, job.each) * job.width, 0, 4 * job.width);
    EACH_ROW {
        float factor, mean = measure(job, job.x + start, &factor);
        Vector plain = all(0), weighted = all(0);
        EACH_VECTOR {
            Vector g = load(job.g + start + c, left), unit = (load(job.x + start + c, left) - mean) * factor;
            store(of_scale + c, load(of_scale + c, left) + g * unit, left);
            store(of_bias + c, load(of_bias + c, left) + g, left);
            g *= load(job.scale + c, left), plain += g, weighted += g * unit;
        }
        float shift = sum_of(plain) / job.width, slope = sum_of(weighted) / job.width * factor;
        EACH_VECTOR {
            Vector g = load(job.g + start + c, left) * load(job.scale + c, left);
            store(job.result + start + c,
                  (g - shift - (load(job.x + start + c, left) - mean) * slope) * factor, left);
        }
    }
}

// From the gradient, x and the scale, to the gradients of x, the scale and the bias.
void layer_norm_gradient(Call *call, const Attributes *a) {
    Tensor x = input(call, 1);
    Job job = by_rows(call, x);
    Index parts = ceil_div(job.rows, job.each);
    job.g = input_like(call, 0, x).data, job.scale = input_of_size(call, 2, job.width).data;
    job.epsilon = a->epsilon, job.result = output_like(call, 0, x).data,
    job.kept = floats(call, 2 * parts * job.width);
    each_row(call, &job, pass_back_rows);
    for (int at = 0; at < 2; at++)
        add_up(parts, job.width, job.kept + at * parts * job.width, output(call, 1 + at, 1, &job.width).data);
}

// LogLikelihood: the log-softmax of each row, at its label. It keeps the row's largest score, and the
// logarithm of the sum of the exponentials less that.

static Tensor read_labels(Call *call, Job *job, int at) {
    Tensor labels = input_of_size(call, at, job->rows);
    job->labels = (const Index *)labels.data;
    for (Index row = 0; row < job->rows; row++)
        require(call, job->labels[row] >= -job->width && job->labels[row] < job->width,
                "a label is out of range");
    return labels;
}

static Index label(const Job *job, Index row) {
    return job->labels[row] + (job->labels[row] < 0) * job->width;
}

static void score_rows(const void *shared, Index item, Lane *lane) {
    const Job job = *(const Job *)shared;
    EACH_ROW {
        const float *x = job.x + start;
        Vector largest = all(x[0]), sum = all(0);
        EACH_VECTOR
            largest = where(first_lanes(left), SIMD(max_ps)(largest, load(x + c, left)), largest);
        float top = largest[0];
        for (int at = 1; at < WIDTH; at++) top = largest[at] > top ? largest[at] : top;
        EACH_VECTOR
            sum += only(first_lanes(left), exp_of(load(x + c, left) - top));
        job.kept[2 * row] = top, job.kept[2 * row + 1] = logf(sum_of(sum));
        job.result[row] = x[label(&job, row)] - top - job.kept[2 * row + 1];
    }
}

void log_likelihood(Call *call, const Attributes *a) {
    Job job = by_rows(call, input(call, 0));
    job.result = output_like(call, 0, read_labels(call, &job, 1)).data;
    job.kept = output(call, 1, 2, (Index[]){job.rows, 2}).data;
    each_row(call, &job, score_rows);
}

static void pass_back_scores(const void *shared, Index item, Lane *lane) {
    const Job job = *(const Job *)shared;
    EACH_ROW {
        float g = job.g[row], top = job.kept[2 * row], logarithm = job.kept[2 * row + 1];
        // A row that is masked throughout has no gradient, and its probabilities are NaN.
        EACH_VECTOR
            store(job.result + start + c,
                  g ? -g * exp_of(load(job.x + start + c, left) - top - logarithm) : all(0), left);
        job.result[start + label(&job, row)] += g;
    }
}

// From the gradient, the scores, the labels and what was kept.
void log_likelihood_gradient(Call *call, const Attributes *a) {
    Tensor x = input(call, 1);
    Job job = by_rows(call, x);
    read_labels(call, &job, 2);
    job.g = input_of_size(call, 0, job.rows).data, job.kept = input_of_size(call, 3, 2 * job.rows).data;
    job.result = output_like(call, 0, x).data;
    each_row(call, &job, pass_back_scores);
}
