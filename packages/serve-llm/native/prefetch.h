/* Fetching weights ahead of their use. The distances are measured, and change no result. */
#pragma once
#include "scalars.h"

enum { FAR_BYTES = 16384, NEAR_BYTES = 2048 };

/* Zen 3 and Zen 5 decode 5 to 10% faster with one fetch for each cache line than with two, each at its own
 * distance. Zero means two. */
static int direct_bytes;
/* For one row of floats. Beside the tile's own fetch into the first-level cache, a far one slows Zen 3 by 6%. */
static int lone_row_bytes = FAR_BYTES;
/* Zen 5 also reads floats with one fetch, when a single tile streams them: 20% faster for one row. */
static int direct_float_bytes;

#if defined(__x86_64__)
#include <cpuid.h>

__attribute__((constructor)) static void choose_prefetching(void) {
    unsigned version, unused;
    __cpuid(1, version, unused, unused, unused);
    __builtin_cpu_init();
    const unsigned family = __builtin_cpu_is("amd") ? (version >> 8 & 0xf) + (version >> 20 & 0xff) : 0;
    const bool is_zen_3 = family == 0x19 && !__builtin_cpu_supports("avx512f"); /* Zen 4 is of that family too */
    if (family >= 0x1a) direct_bytes = direct_float_bytes = 6144;
    if (is_zen_3) direct_bytes = NEAR_BYTES, lone_row_bytes = 1024;
}
#endif

/* Into the first-level cache: straight from memory, or by way of the second level. `size` is a constant here. */
INLINE void prefetch_past(const char *place, const int size) {
#define EACH_LINE _Pragma("GCC unroll 18") for (int offset = 0; offset < size; offset += 64)
    if (direct_bytes) {
        EACH_LINE __builtin_prefetch(place + direct_bytes + offset, 0, 3);
        return;
    }
    EACH_LINE {
        __builtin_prefetch(place + FAR_BYTES + offset, 0, 2);
        __builtin_prefetch(place + NEAR_BYTES + offset, 0, 3);
    }
#undef EACH_LINE
}
