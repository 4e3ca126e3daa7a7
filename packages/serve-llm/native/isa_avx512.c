#if defined(__x86_64__)
#define TARGET __attribute__((target("avx512f,avx512bw,avx2,fma,f16c")))
#define KERNELS avx512_kernels

#include "avx512.h"
#endif
