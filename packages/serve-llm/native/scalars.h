/* Scalar arithmetic, written so that loops over it vectorise and give the same bits if they don't. */
#pragma once
#include <stdbool.h>

#include "half.h"
#include "ops.h"

#define INLINE TARGET static inline __attribute__((always_inline))

/* Sums along a row go through this many running totals, whatever the vector width. */
enum { STRANDS = 32 };

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t element_bytes(int64_t type) { return type == F32 ? 4 : type == F8 ? 1 : 2; }

/* The scales of an F8 panel for one input, which counts from the start of the whole matrix. */
INLINE const float *scales_at(const matmul_t *op, int64_t panel, int64_t input) {
    int64_t skipped = op->first / op->span, spans = divide_up(op->first + op->depth, op->span) - skipped;
    return op->scales + (panel * spans + input / op->span - skipped) * PANEL;
}

/* Takes a sign-extended E4M3 number. Its exponent's bias is 8 below that of a float16. */
#define F8_AS_F16(byte) (((byte) << 7) & 0xbfff)

INLINE float load_element(const char *base, int64_t index, int64_t type) {
    if (type == F32) return ((const float *)base)[index];
    if (type == F8) return from_f16(F8_AS_F16((uint16_t)((const int8_t *)base)[index]));
    uint16_t half = ((const uint16_t *)base)[index];
    return type == F16 ? from_f16(half) : from_bf16(half);
}

INLINE void store_element(char *base, int64_t index, int64_t type, float x) {
    if (type == F32) ((float *)base)[index] = x;
    else ((uint16_t *)base)[index] = type == F16 ? to_f16(x) : to_bf16(x);
}

INLINE float total_of(float strands[STRANDS]) {
    for (int width = STRANDS / 2; width; width /= 2)
        for (int i = 0; i < width; i++) strands[i] += strands[i + width];
    return strands[0];
}

/* e^x within two units in the last place. It is 0 below -80, which keeps slow subnormals out of the
 * products that follow, and stops growing at 88. */
INLINE float exponential(float x) {
    float bounded = x < -80.0f ? -80.0f : x > 88.0f ? 88.0f : x;
    /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
    float shifted = __builtin_fmaf(bounded, 0x1.715476p0f, 0x1.8p23f), n = shifted - 0x1.8p23f;
    float r = __builtin_fmaf(n, -0x1.7f7d1cp-20f, __builtin_fmaf(n, -0x1.62e4p-1f, bounded));
    float series = 1.0f / 5040;
    series = __builtin_fmaf(series, r, 1.0f / 720);
    series = __builtin_fmaf(series, r, 1.0f / 120);
    series = __builtin_fmaf(series, r, 1.0f / 24);
    series = __builtin_fmaf(series, r, 1.0f / 6);
    series = __builtin_fmaf(series, r, 0.5f);
    series = __builtin_fmaf(series, r, 1.0f);
    series = __builtin_fmaf(series, r, 1.0f);
    float result = series * from_bits((to_bits(shifted) + 127) << 23);
    return x < -80.0f ? 0.0f : result;
}

/* Each is x * sigmoid(u). GELU has its tanh form. */
INLINE float silu(float x) { return x / (1.0f + exponential(-x)); }

INLINE float gelu(float x) {
    float u = x * __builtin_fmaf(x * x, 0.044715f, 1.0f) * 0.7978845608f;
    return x / (1.0f + exponential(-2.0f * u));
}

/* cap * tanh(x / cap). Near 0 it takes the series, as the difference would lose its digits. */
INLINE float soft_cap(float x, float cap) {
    float u = x / cap, square = u * u, series = 62.0f / 2835;
    series = __builtin_fmaf(series, square, -17.0f / 315);
    series = __builtin_fmaf(series, square, 2.0f / 15);
    series = __builtin_fmaf(series, square, -1.0f / 3);
    float near = x * __builtin_fmaf(series, square, 1.0f), far = cap * (1.0f - 2.0f / (1.0f + exponential(2.0f * u)));
    return square < 0.0625f ? near : far;
}

/* `output` may be `input`. */
INLINE void apply_activation(const float *input, float *output, int64_t count, int64_t activation) {
    if (activation == SILU) {
#pragma GCC unroll 1
        for (int64_t i = 0; i < count; i++) output[i] = silu(input[i]);
    } else {
#pragma GCC unroll 1
        for (int64_t i = 0; i < count; i++) output[i] = gelu(input[i]);
    }
}
