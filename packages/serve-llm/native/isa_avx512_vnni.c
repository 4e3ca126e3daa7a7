#if defined(__x86_64__)
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vnni,avx2,fma,f16c")))
#define KERNELS avx512_vnni_kernels
#define HAS_VNNI

#include "avx512.h"
#endif
