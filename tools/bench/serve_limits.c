/* What the cores can do at best. Prints bytes read a second, then float32 operations a second, and
 * then the bytes a second that they keep up over many passes, as decoding must.
 * `serve.py` builds it for this machine, with OpenMP. */
#include <omp.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __AVX512F__
typedef float vector_t __attribute__((vector_size(64)));
#else
typedef float vector_t __attribute__((vector_size(32)));
#endif

enum { CHAINS = 12, STEPS = 20 * 1000 * 1000, BYTES = 1 << 29, LINE = 64 };
volatile float sink;

/* Touches one number in each cache line, and asks for the line `ahead` bytes further on. */
static double read_rate(const char *memory, long ahead) {
    double start = omp_get_wtime();
    long total = 0;
#pragma omp parallel for schedule(static) reduction(+ : total)
    for (long offset = 0; offset < BYTES; offset += LINE) {
        __builtin_prefetch(memory + offset + ahead, 0, 2);
        total += memory[offset];
    }
    sink = (float)total;
    return BYTES / (omp_get_wtime() - start);
}

static double fma_rate(void) {
    double start = omp_get_wtime();
#pragma omp parallel
    {
        vector_t chains[CHAINS], factor = (vector_t){0} + sink;
        for (int chain = 0; chain < CHAINS; chain++) chains[chain] = factor + (float)chain;
        for (long step = 0; step < STEPS; step++)
            for (int chain = 0; chain < CHAINS; chain++) chains[chain] = chains[chain] * factor + factor;
        for (int chain = 0; chain < CHAINS; chain++)
            for (unsigned lane = 0; lane < sizeof(vector_t) / sizeof(float); lane++) sink = chains[chain][lane] * 0;
    }
    double lanes = sizeof(vector_t) / sizeof(float);
    return 2 * lanes * CHAINS * STEPS * omp_get_max_threads() / (omp_get_wtime() - start);
}

int main(void) {
    char *memory = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return 1;
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 0, BYTES);
    double bytes = 0, operations = 0;
    for (int attempt = 0; attempt < 8; attempt++) {
        double read = read_rate(memory, 1024 << attempt % 4), computed = fma_rate();
        bytes = read > bytes ? read : bytes;
        operations = computed > operations ? computed : operations;
    }
    enum { PASSES = 64 };
    double seconds = 0;
    for (int pass = 0; pass < PASSES; pass++) seconds += BYTES / read_rate(memory, 2048);
    printf("%g %g %g\n", bytes, operations, (double)PASSES * BYTES / seconds);
}
