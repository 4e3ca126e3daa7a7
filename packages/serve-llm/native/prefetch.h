/* Fetching quantised weights ahead of their use. The distances are measured, and change no result. */
#pragma once
#include "scalars.h"

enum { FAR_BYTES = 16384, NEAR_BYTES = 2048, DIRECT_BYTES = 6144 };

/* Zen 5 decodes 8% faster with one fetch for each cache line than with two. */
static bool fetches_directly;

#if defined(__x86_64__)
#include <cpuid.h>

__attribute__((constructor)) static void choose_prefetching(void) {
    unsigned version, unused;
    __cpuid(1, version, unused, unused, unused);
    __builtin_cpu_init();
    fetches_directly = __builtin_cpu_is("amd") && (version >> 8 & 0xf) + (version >> 20 & 0xff) >= 0x1a;
}
#endif

/* Into the first-level cache: straight from memory, or by way of the second level. `size` is a constant here. */
INLINE void prefetch_past(const char *place, const int size) {
#define EACH_LINE _Pragma("GCC unroll 18") for (int offset = 0; offset < size; offset += 64)
    if (fetches_directly) {
        EACH_LINE __builtin_prefetch(place + DIRECT_BYTES + offset, 0, 3);
        return;
    }
    EACH_LINE {
        __builtin_prefetch(place + FAR_BYTES + offset, 0, 2);
        __builtin_prefetch(place + NEAR_BYTES + offset, 0, 3);
    }
#undef EACH_LINE
}
