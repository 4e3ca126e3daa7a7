/* Conversions between float32 and the 16-bit types, rounding to nearest even. They are branch-free
 * arithmetic, which the compiler vectorises on any target. */
#pragma once
#include <stdint.h>
#include <string.h>

static inline float from_bits(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
static inline uint32_t to_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }

static inline float from_bf16(uint16_t half) { return from_bits((uint32_t)half << 16); }

static inline uint16_t to_bf16(float x) {
    uint32_t bits = to_bits(x), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (uint16_t)(x != x ? 0x7fc0 : rounded);
}

static inline float from_f16(uint16_t half) {
    uint32_t magnitude = half & 0x7fffu, sign = (uint32_t)(half & 0x8000u) << 16;
    uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224u : 112u) << 23);
    uint32_t subnormal = to_bits((float)(int32_t)magnitude * 0x1p-24f);
    return from_bits(sign | (magnitude < 0x400 ? subnormal : normal));
}

static inline uint16_t to_f16(float x) {
    uint32_t magnitude = to_bits(x) & 0x7fffffff, sign = to_bits(x) >> 16 & 0x8000;
    uint32_t half = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* The last place of 0.5 is 2^-24, so adding it rounds to a subnormal's step. */
    uint32_t subnormal = to_bits(from_bits(magnitude) + 0.5f) - to_bits(0.5f);
    half = magnitude < to_bits(0x1p-14f) ? subnormal : half;
    half = magnitude >= to_bits(0x1p16f) ? 0x7c00 : half;
    return (uint16_t)(sign | (magnitude > 0x7f800000 ? 0x7e00 : half));
}
