// Vectors of floats, as wide as the instruction set that this build is for, and functions of them.
#pragma once

#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 36")

typedef int64_t Index;

#ifdef __AVX512F__
enum { WIDTH = 16, REGISTERS = 32 };
#define SIMD(name) _mm512_##name
#else
enum { WIDTH = 8, REGISTERS = 16 };
#define SIMD(name) _mm256_##name
#endif

typedef float Vector __attribute__((vector_size(4 * WIDTH)));
typedef int32_t Mask __attribute__((vector_size(4 * WIDTH)));  // what a comparison gives

INLINE Index least(Index a, Index b) { return a < b ? a : b; }
INLINE Index most(Index a, Index b) { return a > b ? a : b; }
INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// The size of the parts, if `count` is cut into the fewest equal ones of at most `limit`.
INLINE Index evenly(Index count, Index limit) {
    return count <= limit ? most(count, 1) : ceil_div(count, ceil_div(count, limit));
}

// Loads and stores touch the first `count` floats, or WIDTH if that is fewer. The other lanes read as zero.
INLINE __m256i first_of_8(Index count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE __m256 load8(const float *from, Index count) {
    return count >= 8 ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, first_of_8(count));
}

INLINE void store8(float *to, __m256 v, Index count) {
    count >= 8 ? _mm256_storeu_ps(to, v) : _mm256_maskstore_ps(to, first_of_8(count), v);
}

#ifdef __AVX512F__
INLINE Vector load(const float *from, Index count) {
    return count >= WIDTH ? _mm512_loadu_ps(from) : _mm512_maskz_loadu_ps((1u << count) - 1, from);
}

INLINE void store(float *to, Vector v, Index count) {
    count >= WIDTH ? _mm512_storeu_ps(to, v) : _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
}
#else
INLINE Vector load(const float *from, Index count) { return load8(from, count); }
INLINE void store(float *to, Vector v, Index count) { store8(to, v, count); }
#endif

INLINE Vector all(float x) { return SIMD(set1_ps)(x); }
INLINE Vector only(Mask mask, Vector v) { return (Vector)(mask & (Mask)v); }
INLINE Vector where(Mask mask, Vector a, Vector b) { return (Vector)((mask & (Mask)a) | (~mask & (Mask)b)); }

// These two keep a NaN in `v`, so that a run that diverges is seen to.
INLINE Vector at_least(float bound, Vector v) { return SIMD(max_ps)(all(bound), v); }
INLINE Vector at_most(float bound, Vector v) { return SIMD(min_ps)(all(bound), v); }

INLINE Mask first_lanes(Index count) {
    Mask lanes;
    for (int at = 0; at < WIDTH; at++) lanes[at] = at;
    return lanes < (int32_t)least(count, WIDTH);
}

INLINE float sum_of(Vector v) {
    float sum = 0;
    UNROLLED for (int at = 0; at < WIDTH; at++) sum += v[at];
    return sum;
}

// Writes eˣ as 2ⁿ·(1 + p), and returns p. With x = n·ln 2 + r, it is Taylor's series for eʳ − 1.
INLINE Vector split_exp(Vector x, Vector *power) {
    const float shift = 0x1.8p23f;  // adding it rounds to a whole number, which is then in the low bits
    x = at_most(88, at_least(-87, x));
    Vector shifted = x * 1.44269504f + shift, n = shifted - shift;
    Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first of them exact
    *power = (Vector)((((Mask)shifted & 0x1ff) + 127) % 256 << 23);
    Vector tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    return r + r * r * (1.f / 2 + r * (1.f / 6 + r * tail));
}

INLINE Vector exp_of(Vector x) {
    Vector power, p = split_exp(x, &power);
    return only(~(x < -87), power + power * p);
}

INLINE Vector sigmoid_of(Vector x) { return 1 / (1 + exp_of(-x)); }

INLINE Vector tanh_of(Vector x) {
    Vector power, p = split_exp(at_most(40, 2 * x), &power), less_one = power * p + (power - 1);
    return less_one / (less_one + 2);
}

// `bell` is e^(−x²). Abramowitz and Stegun's 7.1.26, or Taylor's series where that would cancel.
INLINE Vector erf_of(Vector x, Vector bell) {
    Mask sign = (Mask)x & INT32_MIN;
    Vector size = (Vector)((Mask)x ^ sign), t = 1 / (1 + 0.3275911f * size), s = x * x;
    Vector far =
        0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    Vector near = 1 + s * (-1.f / 3 + s * (1.f / 10 + s * (-1.f / 42 + s * (1.f / 216 + s * (-1.f / 1320)))));
    return where(size < 0.5f, 1.12837917f * x * near, (Vector)((Mask)(1 - t * far * bell) | sign));
}
