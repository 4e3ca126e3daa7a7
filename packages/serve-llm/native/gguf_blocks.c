/* GGUF's blocks of weights: reading their codes, and making them from floats. */
#include <string.h>

#include "codes.h"
#include "half.h"

/* As GGUF numbers its types. */
enum { Q4_0 = 2, Q4_1, Q5_0 = 6, Q5_1, Q8_0, Q4_K = 12, Q5_K, Q6_K, IQ4_NL = 20, IQ4_XS = 23, TYPES };

typedef uint8_t bytes_t __attribute__((vector_size(16), aligned(1), may_alias));

#define BYTES(address) (*(bytes_t *)(address))

/* `count` bytes hold as many codes in their low nibbles, and the next ones in their high nibbles. */
static inline void split_nibbles(const uint8_t *source, uint8_t *codes, int count) {
    for (int i = 0; i < count; i += 16) {
        BYTES(codes + i) = BYTES(source + i) & 15;
        BYTES(codes + count + i) = BYTES(source + i) >> 4;
    }
}

/* Code i has its fifth bit in bit i of four bytes. */
static inline void add_fifth_bits(const uint8_t *source, uint8_t *codes) {
    const bytes_t masks = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    typedef uint64_t pair_t __attribute__((vector_size(16)));
    for (int i = 0; i < 2; i++) {
        bytes_t repeated = (bytes_t)(pair_t){source[2 * i] * 0x0101010101010101u, source[2 * i + 1] * 0x0101010101010101u};
        BYTES(codes + 16 * i) |= (bytes_t)((repeated & masks) != 0) & 16;
    }
}

/* 32 bytes hold the high `bits` of 8 / `bits` runs of 32 codes. */
static inline void add_high_bits(const uint8_t *source, uint8_t *codes, const int bits) {
    for (int run = 0; run < 8 / bits; run++)
        for (int i = 0; i < 32; i += 16)
            BYTES(codes + 32 * run + i) |= (BYTES(source + i) >> (run * bits) & (uint8_t)((1 << bits) - 1)) << 4;
}

static inline void unpack_block(int64_t type, const uint8_t *block, uint8_t *codes) {
    switch (type) {
    case Q4_0:
    case IQ4_NL: return split_nibbles(block + 2, codes, 16);
    case Q4_1: return split_nibbles(block + 4, codes, 16);
    case Q5_0:
    case Q5_1:
        block += type == Q5_0 ? 2 : 4;
        split_nibbles(block + 4, codes, 16);
        return add_fifth_bits(block, codes);
    case Q8_0:
        for (int i = 0; i < 32; i += 16) BYTES(codes + i) = BYTES(block + 2 + i) ^ 128;
        return;
    case Q4_K:
    case Q5_K:
        for (int i = 0; i < 4; i++) split_nibbles(block + (type == Q4_K ? 16 : 48) + 32 * i, codes + 64 * i, 32);
        if (type == Q5_K) add_high_bits(block + 16, codes, 1);
        return;
    case Q6_K:
        for (int i = 0; i < 2; i++) {
            split_nibbles(block + 64 * i, codes + 128 * i, 64);
            add_high_bits(block + 128 + 32 * i, codes + 128 * i, 2);
        }
        return;
    case IQ4_XS:
        for (int i = 0; i < 8; i++) split_nibbles(block + 8 + 16 * i, codes + 32 * i, 16);
    }
}

static const struct {
    int64_t weights, bytes;
} SIZES[TYPES] = {[Q4_0] = {32, 18},   [Q4_1] = {32, 20},   [Q5_0] = {32, 22},   [Q5_1] = {32, 24},   [Q8_0] = {32, 34},
                  [Q4_K] = {256, 144}, [Q5_K] = {256, 176}, [Q6_K] = {256, 210}, [IQ4_NL] = {32, 18}, [IQ4_XS] = {256, 136}};

bool unpack_gguf(int64_t type, buffer_t blocks, buffer_t codes) {
    if (type < 0 || type >= TYPES || !SIZES[type].bytes) return false;
    int64_t bytes = SIZES[type].bytes, weights = SIZES[type].weights, count = blocks.size / bytes;
    if (blocks.size != count * bytes || codes.size != count * weights) return false;
    for (int64_t i = 0; i < count; i++) unpack_block(type, blocks.bytes + i * bytes, codes.bytes + i * weights);
    return true;
}

/* The blocks that llama.cpp makes. A weight that is not finite gives a scale that is not either. */
static inline void quantize_block(const int type, const float x[32], uint8_t *block) {
    const int bytes = type == Q4_0 ? 16 : 32;
    int32_t largest = 0, codes[32];
#pragma GCC unroll 1
    for (int i = 0; i < 32; i++) {
        int32_t magnitude = (int32_t)(to_bits(x[i]) & 0x7fffffff);
        largest = magnitude > largest ? magnitude : largest;
    }
    float peak = from_bits((uint32_t)largest), scale = peak / 127;
    if (type == Q4_0) { /* the first weight of that magnitude gets the code for -8 */
        uint32_t reaches = 0, bit[32];
        for (int i = 0; i < 32; i++) bit[i] = 1u << i;
#pragma GCC unroll 1
        for (int i = 0; i < 32; i++) reaches |= (to_bits(x[i]) & 0x7fffffff) == (uint32_t)largest ? bit[i] : 0;
        scale = x[__builtin_ctz(reaches)] / -8;
    }
    uint16_t half = to_f16(scale);
    memcpy(block, &half, sizeof half);
    if (!(peak > 0x1p-100f && peak < 0x1p100f)) {
        memset(block + 2, type == Q4_0 ? 0x88 : 0, (size_t)bytes);
        return;
    }
    float inverse = 1 / scale;
#pragma GCC unroll 1
    for (int i = 0; i < 32; i++) {
        float y = x[i] * inverse;
        /* The float just below a half rounds halves away from zero, and nothing else. */
        codes[i] = (int32_t)(type == Q4_0 ? y + 8.5f : y + __builtin_copysignf(0x1.fffffep-2f, y));
        if (type == Q4_0) codes[i] -= codes[i] >> 4;
    }
#pragma GCC unroll 1
    for (int i = 0; i < bytes; i++)
        block[2 + i] = (uint8_t)(type == Q4_0 ? codes[i] | codes[16 + i] << 4 : codes[i]);
}

bool quantize_gguf(int64_t type, buffer_t floats, buffer_t blocks) {
    float x[32];
    int64_t count = floats.size / (int64_t)sizeof x;
    if (type != Q4_0 && type != Q8_0) return false;
    if (floats.size % (int64_t)sizeof x || blocks.size != count * SIZES[type].bytes) return false;
    for (int64_t i = 0; i < count; i++) {
        memcpy(x, floats.bytes + i * (int64_t)sizeof x, sizeof x);
        if (type == Q4_0) quantize_block(Q4_0, x, blocks.bytes + i * SIZES[Q4_0].bytes);
        else quantize_block(Q8_0, x, blocks.bytes + i * SIZES[Q8_0].bytes);
    }
    return true;
}
