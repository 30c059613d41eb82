// Matrix products on one thread. An operand may be a view through tables of offsets, so a convolution's
// windows are never copied out.
#pragma once

#include "operators.h"

typedef struct {
    Index step;
    const Index *table;  // each position's offset, if they are not evenly spaced
} Axis;

INLINE Index offset(Axis axis, Index at) { return axis.table ? axis.table[at] : at * axis.step; }

// Element (i, j) is data[offset(rows, i) + offset(columns, j)].
typedef struct {
    const float *data;
    Axis rows, columns;
} Matrix;

INLINE Matrix plain(const float *data, Index row_step) { return (Matrix){data, {row_step}, {1}}; }
INLINE Matrix transposed(Matrix m) { return (Matrix){m.data, m.columns, m.rows}; }

// Where a product goes. It starts from what is there if `adds`, and else from `bias` or zero.
typedef struct {
    float *data;
    Axis rows;
    const float *bias;
    bool adds, relu;
} Result;

// c[i, j] = Σₗ a[i, l]·b[l, j], for m rows, n columns and k terms. b's rows are contiguous.
typedef void Product(Index m, Index n, Index k, Matrix a, Matrix b, Result c);
Product multiply;

// Writes the transpose of an m × n matrix.
void transpose(Index m, Index n, const float *from, Index from_step, float *to, Index to_step);
float *transposed_copy(Call *call, Index m, Index n, const float *from);

// to = the sum of `count` arrays that follow one another, added in order.
void add_up(Index count, Index size, const float *parts, float *to);
