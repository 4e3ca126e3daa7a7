/* Stands in for the compiler's header, so that SIMDe computes each AVX-512 intrinsic with AVX2 or plain C. */
#pragma once
#include_next <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#undef _mm512_madd_epi16 /* SIMDe 0.7 gives this alias the wrong arguments */
#define _mm512_madd_epi16 simde_mm512_madd_epi16

/* Those that SIMDe 0.7 lacks, by halves. */
#define BY_HALVES(type, low, high) ({ union { __typeof__(low) halves[2]; type whole; } both = {{low, high}}; both.whole; })
#define HALF(type, x, index) ({ union { __typeof__(x) whole; type halves[2]; } both = {x}; both.halves[index]; })
#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_ps
#define _mm512_cvtph_ps(x) BY_HALVES(simde__m512, _mm256_cvtph_ps(HALF(__m128i, x, 0)), _mm256_cvtph_ps(HALF(__m128i, x, 1)))
#define _mm512_cvtepu16_epi32(x) \
    BY_HALVES(simde__m512i, _mm256_cvtepu16_epi32(HALF(__m128i, x, 0)), _mm256_cvtepu16_epi32(HALF(__m128i, x, 1)))
#define _mm512_cvtepi8_epi32(x) BY_HALVES(simde__m512i, _mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)))
#define _mm512_cvtepi32_ps(x) \
    BY_HALVES(simde__m512, _mm256_cvtepi32_ps(HALF(__m256i, x, 0)), _mm256_cvtepi32_ps(HALF(__m256i, x, 1)))

/* The kernels ask for AVX-512 function by function. */
#define target(features)
