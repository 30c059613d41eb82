// 2-D convolutions, either dense or depthwise, and their gradients. Channels are last, and weights are
// ONNX's.
//
// Each is a product whose left operand is the windows, seen through tables of offsets into a padded strip.
#include <string.h>

#include "products.h"
#include "windows.h"

enum { STRIP = 49152, LEAST_PIXELS = 144, MOST_PIXELS = 1024, MAX_PARTS = 8, SLAB = 64, TOGETHER = 8 };

// As `multiply`, but each channel on its own: c[i, j] = Σₗ a[i, l][j]·b[l, j].
INLINE void depthwise_rows(const int rows, Index i, Index n, Index k, Matrix a, Matrix b, Result c) {
    for (Index j = 0; j < n; j += WIDTH) {
        Vector sums[TOGETHER];
        UNROLLED for (int r = 0; r < rows; r++) sums[r] = c.bias ? load(c.bias + j, n - j) : all(0);
        for (Index l = 0; l < k; l++) {
            Vector weight = load(b.data + b.rows.table[l] + j, n - j);
            const float *tap = a.data + a.columns.table[l] + j;
            UNROLLED for (int r = 0; r < rows; r++) sums[r] +=
                load(tap + a.rows.table[i + r], n - j) * weight;
        }
        UNROLLED for (int r = 0; r < rows; r++)
            store(c.data + c.rows.table[i + r] + j, c.relu ? at_least(0, sums[r]) : sums[r], n - j);
    }
}

static void depthwise(Index m, Index n, Index k, Matrix a, Matrix b, Result c) {
    Index i = 0;
    for (; i + TOGETHER <= m; i += TOGETHER) depthwise_rows(TOGETHER, i, n, k, a, b, c);
    for (; i < m; i++) depthwise_rows(1, i, n, k, a, b, c);
}

// The same sum where there are few rows and many terms, and b's rows are evenly spaced. It always adds.
INLINE void depthwise_sums(const int terms, Index l, Index m, Index n, Matrix a, Matrix b, Result c) {
    for (Index j = 0; j < n; j += WIDTH) {
        Vector g[TOGETHER];
        UNROLLED for (int t = 0; t < terms; t++) g[t] = load(b.data + (l + t) * b.rows.step + j, n - j);
        for (Index i = 0; i < m; i++) {
            const float *tap = a.data + a.rows.table[i] + j;
            float *to = c.data + c.rows.table[i] + j;
            Vector sum = all(0);
            UNROLLED for (int t = 0; t < terms; t++) sum += load(tap + a.columns.table[l + t], n - j) * g[t];
            store(to, sum + load(to, n - j), n - j);
        }
    }
}

static void depthwise_long(Index m, Index n, Index k, Matrix a, Matrix b, Result c) {
    Index l = 0;
    for (; l + TOGETHER <= k; l += TOGETHER) depthwise_sums(TOGETHER, l, m, n, a, b, c);
    for (; l < k; l++) depthwise_sums(1, l, m, n, a, b, c);
}

// The windows, cut into strips of whole rows. The images count as one tall one, so a strip may span several.
typedef struct {
    Windows x;
    bool is_padded;
    Index height, width, rows, count, floats;  // of a padded image; in a strip; of strips; for a lane
    Index terms, *columns;                     // the values in a window, and the offset of each
} Strips;

static Index reach(Sliding s) { return (s.outputs - 1) * s.stride + extent(s); }

static Strips into_strips(Call *call, Windows x, Index outputs, bool is_depthwise) {
    Sliding down = x.down, across = x.across;
    Strips s = {x, down.pad || across.pad || reach(down) > down.size || reach(across) > across.size};
    s.height = s.is_padded ? reach(down) : down.size, s.width = s.is_padded ? reach(across) : across.size;
    Index pixels = STRIP / most(outputs, x.channels * down.stride * across.stride),
          all_rows = x.count * down.outputs;
    s.rows = evenly(all_rows, ceil_div(least(most(pixels, LEAST_PIXELS), MOST_PIXELS), across.outputs));
    s.count = ceil_div(all_rows, s.rows);
    Index padded_rows = s.rows * down.stride + (ceil_div(s.rows, down.outputs) + 1) * extent(down);
    s.floats = 4 * round_up(s.rows * across.outputs, 4) + s.is_padded * padded_rows * s.width * x.channels;

    Index depth = is_depthwise ? 1 : x.channels,
          *column = s.columns = indices(call, s.terms = taps(&x) * depth);
    for (Index i = 0; i < down.kernel; i++)
        for (Index j = 0; j < across.kernel; j++)
            for (Index c = 0; c < depth; c++)
                *column++ = (i * down.dilation * s.width + j * across.dilation) * x.channels + c;
    return s;
}

static void pad_rows(const Strips *s, Index first, Index end, float *to) {
    Sliding across = s->x.across;
    Index channels = s->x.channels, left = least(most(across.pad, 0), s->width);
    Index kept = most(0, least(s->width, across.size + across.pad) - left);
    for (Index row = first; row < end; row++, to += s->width * channels) {
        Index y = row % s->height - s->x.down.pad, count = y >= 0 && y < s->x.down.size ? kept : 0;
        Index pixel = (row / s->height * s->x.down.size + y) * across.size + left - across.pad;
        memset(to, 0, 4 * left * channels);
        if (count) memcpy(to + left * channels, s->x.images + pixel * channels, 4 * count * channels);
        memset(to + (left + count) * channels, 0, 4 * (s->width - left - count) * channels);
    }
}

// A strip's windows, one to a row. The lane's memory starts with their offsets, and room for as many more.
static Matrix windows_of(const Strips *s, Span rows, Lane *lane) {
    Sliding down = s->x.down, across = s->x.across;
#define TOP(row) ((row) / down.outputs * s->height + (row) % down.outputs * down.stride)
    Index *table = (Index *)lane->memory, *entry = table, first = TOP(rows.start), channels = s->x.channels;
    for (Index row = rows.start; row < rows.start + rows.count; row++)
        for (Index x = 0, start = (TOP(row) - first) * s->width; x < across.outputs; x++)
            *entry++ = (start + x * across.stride) * channels;
    float *padded = lane->memory + 4 * round_up(s->rows * across.outputs, 4);
    if (s->is_padded) pad_rows(s, first, TOP(rows.start + rows.count - 1) + extent(down), padded);
    return (Matrix){
        s->is_padded ? padded : s->x.images + first * s->width * channels, {0, table}, {0, s->columns}};
}

typedef struct {
    Strips strips;
    Product *product;
    Index outputs, parts;
    Matrix right;
    Result result;
    Index steps[3];  // in the result: from image to image, row to row and pixel to pixel
} Job;

static void convolve_strip(const void *shared, Index item, Lane *lane) {
    const Job *job = shared;
    const Strips *s = &job->strips;
    Index height = s->x.down.outputs, width = s->x.across.outputs;
    Span rows = span(item, s->rows, s->x.count * height);
    Index *places = (Index *)lane->memory + s->rows * width, *place = places;
    for (Index row = rows.start; row < rows.start + rows.count; row++)
        for (Index x = 0, start = row / height * job->steps[0] + row % height * job->steps[1]; x < width; x++)
            *place++ = start + x * job->steps[2];
    Result result = job->result;
    result.rows.table = places;
    job->product(rows.count * width, job->outputs, s->terms, windows_of(s, rows, lane), job->right, result);
}

// For each term of a window, its row in the weights' transpose, whose rows go by channel and then by tap.
static Axis by_tap(Call *call, Index taps, Index depth, Index outputs) {
    Index *table = indices(call, taps * depth);
    for (Index tap = 0; tap < taps; tap++)
        for (Index c = 0; c < depth; c++) table[tap * depth + c] = (c * taps + tap) * outputs;
    return (Axis){0, table};
}

static Windows checked_windows(Call *call, Tensor x, Tensor w, const Attributes *a) {
    require(call, w.rank == 4 && w.size, "the weight is not a 2-D kernel");
    Windows windows = windows_over(call, x, w.shape + 2, a);
    bool is_depthwise = a->group == windows.channels && w.shape[0] == a->group && w.shape[1] == 1;
    require(call, is_depthwise || (a->group == 1 && w.shape[1] == windows.channels),
            "the channels do not fit");
    return windows;
}

void conv(Call *call, const Attributes *a) {
    Tensor w = input(call, 1);
    Windows x = checked_windows(call, input(call, 0), w, a);
    Index outputs = w.shape[0], row = x.across.outputs * outputs;
    const float *bias = input_of_size(call, 2, outputs).data;
    float *y = output_like(call, 0, per_window(&x, outputs)).data;
    if (a->group == 1 && winograd_pays(&x, outputs))
        return winograd(call, &x, w.data, false, outputs, bias, a->relu, y);

    Job job = {into_strips(call, x, outputs, a->group > 1), a->group > 1 ? depthwise : multiply, outputs};
    const float *flipped = transposed_copy(call, outputs, w.size / outputs, w.data);
    job.right = (Matrix){flipped, by_tap(call, taps(&x), w.shape[1], outputs), {1}};
    job.result = (Result){y, .bias = bias, .relu = a->relu};
    memcpy(job.steps, (Index[]){x.down.outputs * row, row, outputs}, sizeof job.steps);
    in_parallel(call, job.strips.count, job.strips.floats, convolve_strip, &job);
}

// The pixels phase, phase + stride, … of the input all meet the same taps: last, last − gap, and so on. For
// them, the gradient is a convolution with a stride of one over the output's gradient.
typedef struct {
    Sliding sliding;
    Index last, gap;
} Phase;

static Phase phase_of(Sliding s, Index phase) {
    Phase p = {{s.outputs, ceil_div(s.size - phase, s.stride), 0, 1, 1, 0}};
    for (Index tap = s.kernel - 1; tap >= 0; tap--) {
        Index behind = tap * s.dilation - s.pad - phase;
        if (behind % s.stride) continue;
        if (p.sliding.kernel == 0) p.last = tap, p.sliding.pad = behind / s.stride;
        if (p.sliding.kernel == 1) p.gap = p.last - tap, p.sliding.dilation = p.gap * s.dilation / s.stride;
        p.sliding.kernel++;
    }
    return p;
}

void conv_input_gradient(Call *call, const Attributes *a) {
    Tensor given = input(call, 1), w = input(call, 2);
    Windows x = checked_windows(call, given, w, a);
    Index outputs = w.shape[0], row = x.across.size * x.channels, depth = a->group > 1 ? 1 : outputs;
    const float *g = input_like(call, 0, per_window(&x, outputs)).data, *flipped = NULL;
    float *result = output_like(call, 0, given).data;
    bool is_clear = false;

    for (int writing = 0; writing < 2; writing++)
        for (Index i = 0; i < least(x.down.stride, x.down.size); i++)
            for (Index j = 0; j < least(x.across.stride, x.across.size); j++) {
                Phase down = phase_of(x.down, i), across = phase_of(x.across, j);
                Windows over = {g, x.count, outputs, down.sliding, across.sliding};
                if (!taps(&over) && !is_clear) is_clear = memset(result, 0, 4 * given.size);
                if (!taps(&over) || !writing) continue;
                if (a->group == 1 && x.down.stride * x.across.stride == 1 && winograd_pays(&over, x.channels))
                    return winograd(call, &over, w.data, true, x.channels, NULL, false, result);

                flipped = flipped ? flipped : transposed_copy(call, w.size / taps(&x), taps(&x), w.data);
                Index *table = indices(call, taps(&over) * depth), *entry = table;
                for (Index u = 0; u < over.down.kernel; u++)
                    for (Index v = 0; v < over.across.kernel; v++) {
                        Index tap =
                            (down.last - u * down.gap) * x.across.kernel + across.last - v * across.gap;
                        for (Index o = 0; o < depth; o++) *entry++ = (tap * depth + o) * x.channels;
                    }
                Job job = {into_strips(call, over, x.channels, a->group > 1),
                           a->group > 1 ? depthwise : multiply,
                           x.channels,
                           .right = {flipped, {0, table}, {1}},
                           {result + i * row + j * x.channels},
                           {x.down.size * row, x.down.stride * row, x.across.stride * x.channels}};
                in_parallel(call, job.strips.count, job.strips.floats, convolve_strip, &job);
            }
}

// An item sums over one part of the strips, for one slab of the output channels.
static void correlate_part(const void *shared, Index item, Lane *lane) {
    const Job *job = shared;
    const Strips *s = &job->strips;
    Index part = item % job->parts, width = s->x.across.outputs;
    Span slab = span(item / job->parts, job->steps[0], job->outputs);
    Result result = job->result;
    result.data += part * s->terms * job->outputs + slab.start;
    for (Index strip = part * s->count / job->parts; strip < (part + 1) * s->count / job->parts; strip++) {
        Span rows = span(strip, s->rows, s->x.count * s->x.down.outputs);
        Matrix g = plain(job->right.data + rows.start * width * job->outputs + slab.start, job->outputs);
        job->product(s->terms, slab.count, rows.count * width, transposed(windows_of(s, rows, lane)), g,
                     result);
    }
}

void conv_weight_gradient(Call *call, const Attributes *a) {
    Tensor w = input(call, 2);
    Windows x = checked_windows(call, input(call, 1), w, a);
    Index outputs = w.shape[0];
    const float *g = input_like(call, 0, per_window(&x, outputs)).data;
    float *result = output_like(call, 0, w).data;
    if (a->group == 1 && winograd_pays(&x, outputs))
        return winograd_weight_gradient(call, &x, g, outputs, result);

    Job job = {into_strips(call, x, outputs, a->group > 1), a->group > 1 ? depthwise_long : multiply,
               outputs};
    Index slab = job.steps[0] = w.size > MAX_PARTS * STRIP / 4 && a->group == 1 ? SLAB : outputs;
    job.parts = most(1, least(job.strips.count, MAX_PARTS / ceil_div(outputs, slab)));
    float *sums = memset(floats(call, job.parts * w.size), 0, 4 * job.parts * w.size);
    job.right = plain(g, outputs);
    job.result = (Result){sums, by_tap(call, taps(&x), w.shape[1], outputs), .adds = true};
    in_parallel(call, job.parts * ceil_div(outputs, slab), job.strips.floats, correlate_part, &job);
    if (job.parts > 1) add_up(job.parts, w.size, sums, sums);
    transpose(w.size / outputs, outputs, sums, outputs, result, w.size / outputs);
}
