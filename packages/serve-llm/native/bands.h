/* Cutting the rows that meet one matrix into bands that the kernels take at a time. */
#pragma once
#include "integer_matmul.h"

/* Returns the place after the last band that it wrote. They are as equal as can be. */
INLINE band_t *add_bands(band_t *bands, int64_t matrix, int64_t first, int64_t rows) {
    for (int64_t left = divide_up(rows, MOST_BAND_ROWS); left; left--) {
        int64_t count = divide_up(rows, left);
        *bands++ = (band_t){(int32_t)matrix, (int32_t)first, (int32_t)count};
        first += count, rows -= count;
    }
    return bands;
}
