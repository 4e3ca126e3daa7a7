/* From one row's sums over one panel to a linear layer's output. */
#pragma once
#include "scalars.h"

INLINE void finish_linear(const matmul_t *op, int64_t panel, int64_t row, const float *sums) {
    float *output = (float *)op->output + row * op->stride + panel * PANEL;
    int64_t count = least(PANEL, op->columns - panel * PANEL);
    if (count == PANEL) memcpy(output, sums, PANEL * sizeof(float));
    else memcpy(output, sums, (size_t)count * sizeof(float));
}

/* The tanh form, rewritten as x * sigmoid(2u). */
INLINE void apply_gelu(float *sums) {
#pragma GCC unroll 1
    for (int i = 0; i < PANEL; i++) {
        float x = sums[i], u = x * __builtin_fmaf(x * x, 0.044715f, 1.0f) * 0.7978845608f;
        sums[i] = x / (1.0f + exponential(-2.0f * u));
    }
}

INLINE void finish_gated(const matmul_t *op, int64_t panel, int64_t row, const float *sums) {
    enum { HALF = PANEL / 2 };
    float gated[HALF], *output = (float *)op->output + row * op->stride + panel * HALF;
#pragma GCC unroll 1
    for (int i = 0; i < HALF; i++) gated[i] = sums[i] / (1.0f + exponential(-sums[i])) * sums[HALF + i];
    int64_t count = least(HALF, op->columns - panel * HALF);
    if (count == HALF) memcpy(output, gated, sizeof gated);
    else memcpy(output, gated, (size_t)count * sizeof(float));
}

/* Clobbers `sums`. */
INLINE void finish(const matmul_t *op, int64_t kind, int64_t panel, int64_t row, float *restrict sums) {
    if (op->bias)
        for (int i = 0; i < PANEL; i++) sums[i] += op->bias[panel * PANEL + i];
    if (kind == GELU) apply_gelu(sums);
    if (kind == GATED) finish_gated(op, panel, row, sums);
    else finish_linear(op, panel, row, sums);
}

/* Each block's sums start at zero, so they come out the same on whichever rank holds the block. */
INLINE void add_block(double *restrict totals, const float *restrict sums, int64_t rows) {
    for (int64_t i = 0; i < rows * PANEL; i++) totals[i] += (double)__builtin_rintf(sums[i] * GRID);
}

INLINE void finish_exact(const matmul_t *op, int64_t panel, int64_t row, int64_t rows, const double *totals) {
    size_t size = (size_t)least(PANEL, op->columns - panel * PANEL) * sizeof(double);
    for (int64_t r = 0; r < rows; r++)
        memcpy((double *)op->output + (row + r) * op->stride + panel * PANEL, totals + r * PANEL, size);
}
