/* NEON with the dot products of Armv8.2. Older cores run the portable kernels. */
#include "ops.h"

#if defined(HAS_NEON)
#include <arm_neon.h>

#if defined(__ARM_FEATURE_DOTPROD)
#define TARGET
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define KERNELS neon_kernels

#include "scalars.h"

typedef float32x4_t vector_t;
typedef uint32x4_t words_t;
enum { LANES = 4, ACCUMULATORS = 24, COLUMN_VECTORS = 2, SIGNED_BYTES = 1 };

#define vector_load vld1q_f32
#define vector_store vst1q_f32
#define vector_repeat vdupq_n_f32

INLINE vector_t vector_fma(vector_t a, vector_t b, vector_t c) { return vfmaq_f32(c, a, b); }
INLINE vector_t vector_from_f16(const void *halves) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves))); }
INLINE vector_t vector_from_bf16(const void *halves) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(halves), 16)); }

INLINE int16x4_t widen_bytes(const void *bytes) {
    int32_t four;
    memcpy(&four, bytes, sizeof four);
    return vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four))));
}

INLINE vector_t vector_from_f8(const void *bytes) {
    return vcvt_f32_f16(vreinterpret_f16_u16(F8_AS_F16(vreinterpret_u16_s16(widen_bytes(bytes)))));
}

INLINE vector_t vector_from_i8(const void *bytes) { return vcvtq_f32_s32(vmovl_s16(widen_bytes(bytes))); }

INLINE words_t look_up(const void *table, words_t indices) {
    return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(indices)));
}

INLINE words_t dot(const words_t *steps, const int8_t *x, int32_t start, const int count, const int bits) {
    (void)bits;
    int32x4_t total = vdupq_n_s32(start);
#pragma GCC unroll 2
    for (int step = 0; step < count; step += 4) {
        int8x16_t inputs = vld1q_s8(x + 4 * step);
        total = vdotq_laneq_s32(total, vreinterpretq_s8_u32(steps[step]), inputs, 0);
        total = vdotq_laneq_s32(total, vreinterpretq_s8_u32(steps[step + 1]), inputs, 1);
        total = vdotq_laneq_s32(total, vreinterpretq_s8_u32(steps[step + 2]), inputs, 2);
        total = vdotq_laneq_s32(total, vreinterpretq_s8_u32(steps[step + 3]), inputs, 3);
    }
    return vreinterpretq_u32_s32(total);
}

#include "dispatch.h"
#endif
