/* From one row's sums over one panel to a linear layer's output. */
#pragma once
#include "scalars.h"

INLINE void finish_linear(const matmul_t *op, int64_t panel, int64_t row, const float *sums) {
    float *output = (float *)op->output + row * op->stride + panel * PANEL;
    int64_t count = least(PANEL, op->columns - panel * PANEL);
    if (count == PANEL) memcpy(output, sums, PANEL * sizeof(float));
    else memcpy(output, sums, (size_t)count * sizeof(float));
}

INLINE void finish_gated(const matmul_t *op, int64_t panel, int64_t row, const float *sums) {
    enum { HALF = PANEL / 2 };
    float gated[HALF], *output = (float *)op->output + row * op->stride + panel * HALF;
    apply_activation(sums, gated, HALF, op->activation);
    for (int i = 0; i < HALF; i++) gated[i] *= sums[HALF + i];
    int64_t count = least(HALF, op->columns - panel * HALF);
    if (count == HALF) memcpy(output, gated, sizeof gated);
    else memcpy(output, gated, (size_t)count * sizeof(float));
}

/* Clobbers `sums`. */
INLINE void finish(const matmul_t *op, int64_t kind, int64_t panel, int64_t row, float *restrict sums) {
    if (op->bias)
        for (int i = 0; i < PANEL; i++) sums[i] += op->bias[panel * PANEL + i];
    if (kind == ACTIVATED) apply_activation(sums, sums, PANEL, op->activation);
    if (kind == GATED) finish_gated(op, panel, row, sums);
    else finish_linear(op, panel, row, sums);
}

/* Each block's sums start at zero, so they come out the same on whichever rank holds the block.
 * An expert's rows have `routes`, and are weighted before they are rounded. */
INLINE void add_block(double *restrict totals, const float *restrict sums, const route_t *routes, int64_t row, int64_t rows) {
    for (int64_t r = 0; r < rows; r++) {
        float steps = routes ? routes[row + r].weight * GRID : GRID;
#pragma GCC unroll 1
        for (int i = 0; i < PANEL; i++) totals[r * PANEL + i] += (double)__builtin_rintf(sums[r * PANEL + i] * steps);
    }
}

/* With `routes` it adds to the output, which other experts write too. */
INLINE void finish_exact(const matmul_t *op, int64_t panel, const route_t *routes, int64_t row, int64_t rows,
                         const double *restrict totals) {
    int64_t count = least(PANEL, op->columns - panel * PANEL);
    for (int64_t r = 0; r < rows; r++, totals += PANEL) {
        double *output = (double *)op->output + (routes ? routes[row + r].row : row + r) * op->stride + panel * PANEL;
        if (!routes) memcpy(output, totals, (size_t)count * sizeof(double));
        else
            for (int64_t i = 0; i < count; i++) output[i] += totals[i];
    }
}
