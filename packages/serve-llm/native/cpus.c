/* Which instruction sets this CPU can run. */
#include <stdbool.h>
#include <string.h>
#include <sys/auxv.h>

#include "ops.h"

const kernels_t *kernels_named(const char *name) {
#if defined(__x86_64__)
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    if (avx512 && __builtin_cpu_supports("avx512vnni") && !strcmp(name, "avx512_vnni")) return &avx512_vnni_kernels;
    if (avx512 && !strcmp(name, "avx512")) return &avx512_kernels;
    if (avx2 && !strcmp(name, "avx2")) return &avx2_kernels;
#elif defined(HAS_NEON)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP && !strcmp(name, "neon")) return &neon_kernels;
#endif
    return strcmp(name, "portable") ? NULL : &portable_kernels;
}
