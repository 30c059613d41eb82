// 2-D max-pooling, with the channels last. The gradient goes to the first of a window's largest values.
#include <math.h>
#include <string.h>

#include "windows.h"

typedef struct {
    Windows x;
    const float *g;  // NULL in the forward pass
    float *result;
} Job;

// The taps of a window that lie inside the image, and the first one's pixel.
static Span inside(Sliding s, Index window, Index *pixel) {
    Index start = window * s.stride - s.pad, first = start < 0 ? ceil_div(-start, s.dilation) : 0;
    *pixel = start + first * s.dilation;
    return (Span){first,
                  *pixel < s.size ? least(s.kernel - first, ceil_div(s.size - *pixel, s.dilation)) : 0};
}

static void pool_image(const void *shared, Index image, Lane *lane) {
    const Job *job = shared;
    Sliding down = job->x.down, across = job->x.across;
    Index channels = job->x.channels, size = down.size * across.size * channels, top, left;
    Index row_step = down.dilation * across.size * channels, step = across.dilation * channels;
    Index pooled = image * down.outputs * across.outputs * channels;
    if (job->g) memset(job->result + image * size, 0, 4 * size);
    for (Index y = 0; y < down.outputs; y++)
        for (Index x = 0, rows = inside(down, y, &top).count; x < across.outputs; x++, pooled += channels) {
            Index columns = inside(across, x, &left).count,
                  corner = image * size + (top * across.size + left) * channels;
#define EACH_TAP \
    for (Index i = 0; i < rows; i++) \
        for (Index j = 0, at = corner + i * row_step + c; j < columns; j++, at += step)
            for (Index c = 0; c < channels; c += WIDTH) {
                Vector best = all(-INFINITY);
                EACH_TAP {
                    Vector value = load(job->x.images + at, channels - c);
                    best = where((value > best) | (value != value), value, best);
                }
                if (!job->g) {
                    store(job->result + pooled + c, best, channels - c);
                    continue;
                }
                Vector g = load(job->g + pooled + c, channels - c);
                EACH_TAP {
                    Mask wins = load(job->x.images + at, channels - c) == best;
                    store(job->result + at, load(job->result + at, channels - c) + only(wins, g),
                          channels - c);
                    g = only(~wins, g);
                }
            }
        }
}

void max_pool(Call *call, const Attributes *a) {
    Job job = {windows_over(call, input(call, 0), a->kernel_shape, a)};
    job.result = output_like(call, 0, per_window(&job.x, job.x.channels)).data;
    in_parallel(call, job.x.count, 0, pool_image, &job);
}

void max_pool_gradient(Call *call, const Attributes *a) {
    Tensor x = input(call, 1);
    Job job = {windows_over(call, x, a->kernel_shape, a)};
    job.g = input_like(call, 0, per_window(&job.x, job.x.channels)).data;
    job.result = output_like(call, 0, x).data;
    in_parallel(call, job.x.count, 0, pool_image, &job);
}
