/* Looking up a token in a table that is laid out as a matrix, since a tied head multiplies by it. */
#pragma once
#include "integer_tile.h"

INLINE void read_floats(const matmul_t *op, int64_t panel, int column, float *output) {
    for (int64_t i = 0; i < op->depth; i++)
        output[i] = load_element(op->panels, (panel * op->depth + i) * PANEL + column, op->type);
    for (int64_t i = 0; op->type == F8 && i < op->depth; i++)
        output[i] *= scales_at(op, panel, i)[column];
}

INLINE void read_integers(const matmul_t *op, int64_t panel, int column, float *output) {
    cursor_t at = start_of_panel(op, 0, panel);
    const int coding = (int)at.matrix->coding, lane = column % LANES;
    const bool has_mins = subtracts_mins(at.matrix), is_signed = SIGNED_BYTES && range_bits(coding) == 8;
    for (int64_t start = 0; start < op->depth; start += GROUP, advance(&at)) {
        words_t steps[STEPS];
        vector_t factors[2];
        unpack(steps, &at, column - lane, coding);
        load_factors(factors, &at, column - lane, coding, has_mins);
        for (int i = 0; i < least(GROUP, op->depth - start); i++) {
            uint8_t byte = (uint8_t)(steps[i / 4][lane] >> i % 4 * 8);
            float code = (float)((is_signed ? (int8_t)byte : byte) - unpacked_zero(at.matrix));
            output[start + i] = code * factors[coding == INT6 && i >= GROUP / 2][lane] + (has_mins ? factors[1][lane] : 0);
        }
    }
}

/* A token of another rank's gives zeros, so that summing over the ranks gives its row. */
TARGET static void embed_row(const matmul_t *op, int64_t row, int64_t token) {
    float *output = (float *)op->output + row * op->depth;
    int64_t column = token - op->block;
    if (column < 0 || column >= op->columns) memset(output, 0, (size_t)op->depth * sizeof(float));
    else if (op->type == INTEGER) read_integers(op, column / PANEL, column % PANEL, output);
    else read_floats(op, column / PANEL, column % PANEL, output);
    /* Adding zero turns -0 into 0, as that sum would. */
    for (int64_t i = 0; i < op->depth; i++) output[i] += 0.0f;
}
