// 3×3 convolutions by Winograd's F(4×4, 3×3), which needs a quarter of the multiplications (Lavin and Gray
// 2016).
//
// For a 6×6 patch d and a kernel w, the 4×4 result is Aᵀ[(G w Gᵀ) ⊙ (Bᵀ d B)]A. Summed over the input
// channels, each of the 36 places is a matrix product.
#include "products.h"
#include "windows.h"

enum { PLACES = 36, SLAB = 64, CACHED = 150000, MAX_PARTS = 8 };

// The polynomials are evaluated at 0, ±P, ±Q and ∞. These points round several times less than the usual ±1,
// ±2.
#define P 0.625f
#define Q 1.5f
#define PP (P * P)
#define QQ (Q * Q)
#define NP (2 * PP * (PP - QQ))
#define NQ (2 * QQ * (QQ - PP))

static const float BT[6][6] = {
    {PP * QQ, 0, -PP - QQ, 0, 1, 0}, {0, -P *QQ, -QQ, P, 1, 0}, {0, P *QQ, -QQ, -P, 1, 0},
    {0, -Q *PP, -PP, Q, 1, 0},       {0, Q *PP, -PP, -Q, 1, 0}, {0, PP *QQ, 0, -PP - QQ, 0, 1},
};
static const float G[6][6] = {
    {1 / (PP * QQ), 0, 0},     {1 / NP, P / NP, PP / NP},  {1 / NP, -P / NP, PP / NP},
    {1 / NQ, Q / NQ, QQ / NQ}, {1 / NQ, -Q / NQ, QQ / NQ}, {0, 0, 1},
};
static const float A[6][6] = {
    {1, 0, 0, 0},      {1, P, PP, P *PP},   {1, -P, PP, -P *PP},
    {1, Q, QQ, Q *QQ}, {1, -Q, QQ, -Q *QQ}, {0, 0, 0, 1},
};

// Row i of the matrix, or of its transpose, times a column. Once inlined, the zeros cost nothing.
INLINE Vector row_times(const float matrix[6][6], bool flip, int i, int count, const Vector *column,
                        int step) {
    Vector sum = all(-0.f);
    UNROLLED for (int l = 0; l < count; l++) {
        const float factor = flip ? matrix[l][i] : matrix[i][l];
        if (factor != 0) sum += factor * column[l * step];
    }
    return sum;
}

// out = M·in·Mᵀ, from a square of side `from` to one of side `to`.
INLINE void transform(const float matrix[6][6], bool flip, int from, int to, const Vector *in, Vector *out) {
    Vector half[PLACES];
    UNROLLED for (int j = 0; j < from; j++) UNROLLED for (int i = 0; i < to; i++) half[i * from + j] =
        row_times(matrix, flip, i, from, in + j, from);
    UNROLLED for (int i = 0; i < to; i++) UNROLLED for (int j = 0; j < to; j++) out[i * to + j] =
        row_times(matrix, flip, j, from, half + i * from, 1);
}

// 36 matrices. Their steps avoid powers of two, which would share a few sets of the cache.
typedef struct {
    float *data;
    Index row, place;
} Stack;

static Stack stack(float **memory, Index rows, Index columns) {
    Index row = round_up(columns, WIDTH) + (columns % 256 ? 0 : 16);
    Stack made = {*memory, row, round_up(rows * row, 32) + 16};
    *memory += PLACES * made.place;
    return made;
}

static Index stack_size(Index rows, Index columns) { return PLACES * (rows * (columns + 16) + 48); }

INLINE void spread(Stack s, Index row, Index column, const Vector *values) {
    UNROLLED for (int p = 0; p < PLACES; p++) * (Vector *)(s.data + p * s.place + row * s.row + column) =
        values[p];
}

INLINE void collect(Stack s, Index row, Index column, Vector *values) {
    UNROLLED for (int p = 0; p < PLACES; p++) values[p] =
        *(Vector *)(s.data + p * s.place + row * s.row + column);
}

typedef struct {
    Windows x;
    Index outputs, slab, tiles, chunk,
        parts;                  // an item has one slab of outputs, and takes its tiles in chunks
    const float *given, *bias;  // the kernels, or the output's gradient
    bool adjoint, relu;
    float *result;
} Job;

static Index tile_count(const Windows *x) {
    return x->count * ceil_div(x->down.outputs, 4) * ceil_div(x->across.outputs, 4);
}

// The offset of each pixel in a tile's square, within images of this size, or -1 where it lies outside.
INLINE void locate(const Windows *x, Index tile, int side, Index height, Index width, Index channels,
                   Index *offsets) {
    Index tall = ceil_div(x->down.outputs, 4), wide = ceil_div(x->across.outputs, 4),
          image = tile / wide / tall;
    Index top = tile / wide % tall * 4 - (side == 6) * x->down.pad,
          left = tile % wide * 4 - (side == 6) * x->across.pad;
    for (Index i = top; i < top + side; i++)
        for (Index j = left; j < left + side; j++)
            *offsets++ = i >= 0 && i < height && j >= 0 && j < width
                             ? ((image * height + i) * width + j) * channels
                             : -1;
}

INLINE void transform_squares(const float matrix[6][6], int side, const float *images, const Index *offsets,
                              Index channels, Stack to, Index row) {
    for (Index c = 0; c < channels; c += WIDTH) {
        Vector in[PLACES], out[PLACES];
        UNROLLED for (int p = 0; p < side * side; p++) in[p] =
            offsets[p] < 0 ? all(0) : load(images + offsets[p] + c, channels - c);
        transform(matrix, false, side, 6, in, out);
        spread(to, row, c, out);
    }
}

static void transform_patches(const Windows *x, Span tiles, Stack to) {
    for (Index t = 0, offsets[PLACES]; t < tiles.count; t++) {
        locate(x, tiles.start + t, 6, x->down.size, x->across.size, x->channels, offsets);
        transform_squares(BT, 6, x->images, offsets, x->channels, to, t);
    }
}

static void transform_kernels(const Job *job, Span slab, Stack to) {
    Index inputs = job->x.channels;
    Vector taps[8 * 9 * SLAB / WIDTH] = {0}, in[9], out[PLACES];  // for eight inputs, a row for each tap
    for (Index first = 0; first < inputs; first += 8) {
        Index count = least(8, inputs - first);
        float *rows = (float *)taps;
        if (!job->adjoint)
            transpose(slab.count, 9 * count, job->given + 9 * (slab.start * inputs + first), 9 * inputs, rows,
                      SLAB);
        for (Index i = 0; i < count; i++, rows += 9 * SLAB) {
            if (job->adjoint)
                transpose(slab.count, 9, job->given + 9 * ((first + i) * job->outputs + slab.start), 9, rows,
                          SLAB);
            for (Index o = 0; o < slab.count; o += WIDTH) {
                UNROLLED for (int p = 0; p < 9; p++) in[p] =
                    *(Vector *)(rows + (job->adjoint ? 8 - p : p) * SLAB + o);
                transform(G, false, 3, 6, in, out);
                spread(to, first + i, o, out);
            }
        }
    }
}

static void convolve_chunk(const void *shared, Index item, Lane *lane) {
    const Job *job = shared;
    const Windows *x = &job->x;
    Span slab = span(item / job->parts, job->slab, job->outputs),
         tiles = span(item % job->parts, job->chunk, job->tiles);
    float *memory = lane->memory;
    Stack kernels = stack(&memory, x->channels, slab.count),
          patches = stack(&memory, job->chunk, x->channels);
    Stack products = stack(&memory, job->chunk, slab.count);
    if (lane->holds != slab.start) transform_kernels(job, slab, kernels), lane->holds = slab.start;
    transform_patches(x, tiles, patches);
    for (int p = 0; p < PLACES; p++)
        multiply(tiles.count, kernels.row, x->channels, plain(patches.data + p * patches.place, patches.row),
                 plain(kernels.data + p * kernels.place, kernels.row),
                 (Result){products.data + p * products.place, {products.row}});

    for (Index t = 0, offsets[16]; t < tiles.count; t++) {
        locate(x, tiles.start + t, 4, x->down.outputs, x->across.outputs, job->outputs, offsets);
        for (Index o = 0; o < slab.count; o += WIDTH) {
            Vector in[PLACES], out[16],
                bias = job->bias ? load(job->bias + slab.start + o, slab.count - o) : all(0);
            collect(products, t, o, in);
            transform(A, true, 6, 4, in, out);
            UNROLLED for (int p = 0; p < 16; p++) {
                Vector y = job->relu ? at_least(0, out[p] + bias) : out[p] + bias;
                if (offsets[p] >= 0) store(job->result + offsets[p] + slab.start + o, y, slab.count - o);
            }
        }
    }
}

static void correlate_part(const void *shared, Index item, Lane *lane) {
    const Job *job = shared;
    const Windows *x = &job->x;
    Span slab = span(item / job->parts, job->slab, job->outputs);
    Index part = item % job->parts, chunks = ceil_div(job->tiles, job->chunk),
          first = part * chunks / job->parts;
    float *memory = lane->memory;
    Stack sums = stack(&memory, x->channels, slab.count), patches = stack(&memory, job->chunk, x->channels);
    Stack gradients = stack(&memory, job->chunk, slab.count);
    for (Index chunk = first; chunk < (part + 1) * chunks / job->parts; chunk++) {
        Span tiles = span(chunk, job->chunk, job->tiles);
        transform_patches(x, tiles, patches);
        for (Index t = 0, offsets[16]; t < tiles.count; t++) {
            locate(x, tiles.start + t, 4, x->down.outputs, x->across.outputs, job->outputs, offsets);
            transform_squares(A, 4, job->given + slab.start, offsets, slab.count, gradients, t);
        }
        for (int p = 0; p < PLACES; p++)
            multiply(x->channels, sums.row, tiles.count,
                     transposed(plain(patches.data + p * patches.place, patches.row)),
                     plain(gradients.data + p * gradients.place, gradients.row),
                     (Result){sums.data + p * sums.place, {sums.row}, .adds = chunk > first});
    }

    Vector taps[8 * 9 * SLAB / WIDTH], in[PLACES], out[9];
    float *result = job->result + 9 * x->channels * (part * job->outputs + slab.start);
    for (Index start = 0; start < x->channels; start += 8) {
        Index count = least(8, x->channels - start);
        for (Index i = 0; i < count; i++)
            for (Index o = 0; o < slab.count; o += WIDTH) {
                collect(sums, start + i, o, in);
                transform(G, true, 6, 3, in, out);
                UNROLLED for (int p = 0; p < 9; p++) taps[((9 * i + p) * SLAB + o) / WIDTH] = out[p];
            }
        transpose(9 * count, slab.count, (float *)taps, SLAB, result + 9 * start, 9 * x->channels);
    }
}

// Counts a transform as so many multiplications for each channel or kernel.
bool winograd_pays(const Windows *x, Index outputs) {
    Sliding a = x->down, b = x->across;
    if (a.kernel != 3 || b.kernel != 3 || a.stride * b.stride * a.dilation * b.dilation != 1) return false;
    double tiles = tile_count(x), pairs = (double)x->channels * round_up(outputs, WIDTH);
    double patches = round_up(x->channels, WIDTH) * ceil_div(outputs, SLAB) + round_up(outputs, WIDTH);
    return tiles * (PLACES * pairs + 500 * patches) + 600 * pairs <
           9. * x->count * a.outputs * b.outputs * pairs;
}

static Job plan(const Windows *x, Index outputs, Index least_chunk) {
    Job job = {*x, outputs, WIDTH * evenly(ceil_div(outputs, WIDTH), SLAB / WIDTH), tile_count(x)};
    // If the kernels' transforms do not stay in the cache, a chunk must be worth reading them for.
    Index fitting = CACHED / 2 / PLACES / (x->channels + job.slab) / 12 * 12;
    job.chunk = evenly(job.tiles, PLACES * x->channels * job.slab > CACHED ? 96 : most(fitting, least_chunk));
    return job;
}

static void run(Call *call, const Job *job, Work *work) {
    Index inputs = job->x.channels, slab = job->slab;
    Index memory = stack_size(inputs, slab) + stack_size(job->chunk, inputs) + stack_size(job->chunk, slab);
    in_parallel(call, ceil_div(job->outputs, slab) * job->parts, memory, work, job);
}

void winograd(Call *call, const Windows *x, const float *kernels, bool adjoint, Index outputs,
              const float *bias, bool relu, float *y) {
    Job job = plan(x, outputs, 18);
    job.parts = ceil_div(job.tiles, job.chunk);
    job.given = kernels, job.bias = bias, job.adjoint = adjoint, job.relu = relu, job.result = y;
    run(call, &job, convolve_chunk);
}

void winograd_weight_gradient(Call *call, const Windows *x, const float *g, Index outputs, float *result) {
    Job job = plan(x, outputs, 48);
    Index size = 9 * x->channels * outputs, chunks = ceil_div(job.tiles, job.chunk);
    job.parts = most(1, least(least(chunks, job.tiles / 256), MAX_PARTS / ceil_div(outputs, job.slab)));
    job.given = g, job.result = job.parts > 1 ? floats(call, job.parts * size) : result;
    run(call, &job, correlate_part);
    if (job.parts > 1) add_up(job.parts, size, job.result, result);
}
