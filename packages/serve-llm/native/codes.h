/* The loops of loading that are too slow in NumPy. `_native.pyi` documents them. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t format, groups;
    const uint8_t *source;
    uint8_t *target;
    int64_t source_bytes, target_bytes;
} conversion_t;

/* Returns false, having done nothing, if the format is unknown or the sizes don't fit it. */
typedef bool (*converter_t)(const conversion_t *);

bool pack_codes(const conversion_t *);
bool unpack_gguf(const conversion_t *);
bool quantize_gguf(const conversion_t *);
