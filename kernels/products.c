#include "products.h"

// A tile of the result stays in registers, while a block of the right operand stays in the first cache.
enum { MAX_VECTORS = REGISTERS / 8, MAX_ROWS = 12, BLOCK = 6144, MAX_TERMS = BLOCK / 16, ROW_BLOCK = 288 };

typedef struct {
    Index terms, width, step;  // of the block, and from one of its rows to the next
    const float *block, *bias;
    const Index *columns;
    bool adds, relu;
} Pass;

INLINE void tile(const int rows, const int vectors, Index count, const float **a, float **c,
                 const Pass *pass) {
    Vector sums[MAX_ROWS][MAX_VECTORS], b[MAX_VECTORS];
    const float *left[MAX_ROWS], *block = pass->block;
    const Index step = pass->step, last = pass->width - (vectors - 1) * WIDTH;
    UNROLLED for (int i = 0; i < rows; i++) {
        left[i] = a[i];
        UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = all(0);
        UNROLLED for (int v = 0; v < vectors; v++) __builtin_prefetch(c[i] + v * WIDTH, 1);
    }
    for (const Index *column = pass->columns, *end = column + pass->terms; column < end;
         column++, block += step) {
        UNROLLED for (int v = 0; v < vectors; v++) b[v] = load(block + v * WIDTH, WIDTH);
        UNROLLED for (int i = 0; i < rows; i++) {
            Vector x = all(left[i][*column]);
            UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] += x * b[v];
        }
    }
    const bool adds = pass->adds, relu = pass->relu;
    const float *bias = pass->bias;
    UNROLLED for (int i = 0; i < rows; i++) {
        if (i == rows - 1 && count < rows) break;  // an odd count has its last row twice
        const float *start = adds ? c[i] : bias;
        float *to = c[i];
        UNROLLED for (int v = 0; v < vectors; v++) {
            Index width = v < vectors - 1 ? WIDTH : last;
            Vector sum = start ? sums[i][v] + load(start + v * WIDTH, width) : sums[i][v];
            store(to + v * WIDTH, relu ? at_least(0, sum) : sum, width);
        }
    }
}

typedef void Tile(Index count, const float **a, float **c, const Pass *pass);

#define TILE(rows, vectors) \
    static void tile_##rows##_##vectors(Index count, const float **a, float **c, const Pass *pass) { \
        tile(rows, vectors, count, a, c, pass); \
    }

TILE(2, 1)
TILE(4, 1)
TILE(6, 1)
TILE(8, 1)
TILE(10, 1)
TILE(12, 1)
TILE(2, 2)
TILE(4, 2)
TILE(6, 2)
#ifdef __AVX512F__
TILE(8, 2)
TILE(10, 2)
TILE(12, 2)
TILE(2, 3)
TILE(4, 3)
TILE(6, 3)
TILE(8, 3)
TILE(2, 4)
TILE(4, 4)
TILE(6, 4)
#endif

static Tile *const tiles[MAX_VECTORS][MAX_ROWS / 2] = {
    {tile_2_1, tile_4_1, tile_6_1, tile_8_1, tile_10_1, tile_12_1},
#ifdef __AVX512F__
    {tile_2_2, tile_4_2, tile_6_2, tile_8_2, tile_10_2, tile_12_2},
    {tile_2_3, tile_4_3, tile_6_3, tile_8_3},
    {tile_2_4, tile_4_4, tile_6_4},
#else
    {tile_2_2, tile_4_2, tile_6_2},
#endif
};

// Points the pass at rows `first` onward of b, from column j. A block that is reused is brought together.
static void take_block(Pass *pass, Matrix b, Index first, Index j, bool is_reused, float *buffer) {
    Index width = pass->width, step = pass->step = round_up(width, WIDTH);
    pass->block = buffer;
    if (width == step && !b.rows.table && (b.rows.step == step || !is_reused)) {
        pass->step = b.rows.step, pass->block = b.data + first * b.rows.step + j;
    } else {
        for (Index l = 0; l < pass->terms; l++) {
            const float *row = b.data + offset(b.rows, first + l) + j;
            for (Index v = 0; v < width; v += WIDTH) {
                __builtin_prefetch(row + step + v, 0, 2);
                store(buffer + l * step + v, load(row + v, width - v), WIDTH);
            }
        }
    }
}

static void multiply_rows(Span rows, Index each, Index vectors, Matrix a, Result c, const Pass *pass) {
    for (Index i = rows.start, end = i + rows.count; i < end; i += each) {
        Index count = least(each, end - i);
        const float *from[MAX_ROWS];
        float *to[MAX_ROWS];
        for (Index at = 0; at < round_up(count, 2); at++) {
            Index row = least(i + at, end - 1);
            from[at] = a.data + offset(a.rows, row), to[at] = c.data + offset(c.rows, row);
        }
        tiles[vectors - 1][(count - 1) / 2](count, from, to, pass);
    }
}

void multiply(Index m, Index n, Index k, Matrix a, Matrix b, Result c) {
    Vector buffer[BLOCK / WIDTH];
    Index columns[MAX_TERMS], row_block = round_up(evenly(m, ROW_BLOCK), MAX_ROWS);
    Index panel = WIDTH * evenly(ceil_div(n, WIDTH), MAX_VECTORS);
    Index terms = round_up(evenly(k, least(MAX_TERMS, BLOCK / panel)), 8);
    Index tile_rows = round_up(evenly(m, least(MAX_ROWS, REGISTERS * 3 / 4 * WIDTH / (int)panel)), 2);
    for (Index l = 0; !a.columns.table && l < least(k, terms); l++) columns[l] = l * a.columns.step;
    for (Index i = 0; i < m; i += row_block)
        for (Index j = 0; j < n; j += panel)
            for (Index l = 0; l < k || !l; l += terms) {
                Pass pass = {least(terms, k - l), least(panel, n - j), .adds = c.adds || l};
                pass.bias = c.bias ? c.bias + j : NULL, pass.relu = c.relu && l + terms >= k;
                pass.columns = a.columns.table ? a.columns.table + l : columns;
                take_block(&pass, b, l, j, m > MAX_ROWS, (float *)buffer);
                Matrix left = {a.data + (a.columns.table ? 0 : l * a.columns.step), a.rows};
                Span rows = {i, least(row_block, m - i)};
                multiply_rows(rows, tile_rows, ceil_div(pass.width, WIDTH), left,
                              (Result){c.data + j, c.rows}, &pass);
            }
}

INLINE void transpose_8(Index m, Index n, const float *from, Index from_step, float *to, Index to_step) {
    __m256 a[8], b[8];
    UNROLLED for (int i = 0; i < 8; i++) a[i] = i < m ? load8(from + i * from_step, n) : _mm256_setzero_ps();
    UNROLLED for (int i = 0; i < 8; i += 2) b[i] = _mm256_unpacklo_ps(a[i], a[i + 1]),
                                            b[i + 1] = _mm256_unpackhi_ps(a[i], a[i + 1]);
    UNROLLED for (int i = 0; i < 8; i += 2) {
        int at = i / 4 * 4 + i % 4 / 2;
        a[i] = _mm256_shuffle_ps(b[at], b[at + 2], 0x44),
        a[i + 1] = _mm256_shuffle_ps(b[at], b[at + 2], 0xee);
    }
    UNROLLED for (int j = 0; j < 4; j++) {
        if (j < n) store8(to + j * to_step, _mm256_permute2f128_ps(a[j], a[j + 4], 0x20), m);
        if (j + 4 < n) store8(to + (j + 4) * to_step, _mm256_permute2f128_ps(a[j], a[j + 4], 0x31), m);
    }
}

void transpose(Index m, Index n, const float *from, Index from_step, float *to, Index to_step) {
    for (Index band = 0; band < m; band += 16)  // whole cache lines of the result, from few rows at a time
        for (Index j = 0; j < n; j += 8)
            for (Index i = band; i < least(m, band + 16); i += 8) {
                const float *corner = from + i * from_step + j;
                float *place = to + j * to_step + i;
                if (m - i >= 8 && n - j >= 8) transpose_8(8, 8, corner, from_step, place, to_step);
                else transpose_8(m - i, n - j, corner, from_step, place, to_step);
            }
}

float *transposed_copy(Call *call, Index m, Index n, const float *from) {
    float *copy = floats(call, m * n);
    transpose(m, n, from, n, copy, m);
    return copy;
}

void add_up(Index count, Index size, const float *parts, float *to) {
    for (Index at = 0; at < size; at += WIDTH) {
        Vector sum = all(0);
        for (Index part = 0; part < count; part++) sum += load(parts + part * size + at, size - at);
        store(to + at, sum, size - at);
    }
}
