/* The loops of loading that are too slow in NumPy. `_native.pyi` documents them.
 * Each returns false, having done nothing, if the format is unknown or the sizes don't fit it. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint8_t *bytes;
    int64_t size;
} buffer_t;

typedef struct {
    buffer_t panels, codes, scales, mins, subscales, submins;
    long long offset, rows, groups, bits, span_groups, skipped;
} packing_t;

bool pack_panels(const packing_t *);
bool unpack_gguf(int64_t type, buffer_t blocks, buffer_t codes);
bool quantize_gguf(int64_t type, buffer_t floats, buffer_t blocks);
