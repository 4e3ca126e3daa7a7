#include "counter.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Spinning is fastest when the peer has its own core, and yielding when it needs ours. */
enum { SPINS_ALONE = 512, WAITS_PER_SAMPLE = 64 };

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the futex is the counter's low half");

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

double monotonic_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

void counter_wake(counter_t *counter) {
    syscall(SYS_futex, &counter->value, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void counter_raise(counter_t *counter, uint64_t value) {
    /* Sequentially consistent, as is the sleeper's side: one of the two sees the other. */
    atomic_store(&counter->value, value);
    if (atomic_load(&counter->sleepers)) counter_wake(counter);
}

/* Whether this thread recently had its core to itself, going by its context switches. */
static bool is_alone(void) {
    static _Thread_local struct { long switches; unsigned waits; bool alone; } seen;
    if (++seen.waits % WAITS_PER_SAMPLE == 0) {
        struct rusage usage;
        getrusage(RUSAGE_THREAD, &usage);
        long switches = usage.ru_nivcsw + usage.ru_nvcsw;
        seen.alone = switches - seen.switches < WAITS_PER_SAMPLE / 8;
        seen.switches = switches;
    }
    return seen.alone;
}

bool counter_wait(counter_t *counter, uint64_t target, double seconds) {
    if (counter_value(counter) >= target) return true;
    for (int spins = is_alone() ? SPINS_ALONE : 0; spins; spins--) {
        relax();
        if (counter_value(counter) >= target) return true;
    }
    double start = monotonic_seconds(), waited = 0;
    while (waited < YIELD_SECONDS && waited < seconds) {
        sched_yield();
        if (counter_value(counter) >= target) return true;
        waited = monotonic_seconds() - start;
    }
    if (waited >= seconds) return false;

    double left = seconds - waited;
    struct timespec timeout = {(time_t)left, (long)((left - (double)(time_t)left) * 1e9)};
    atomic_fetch_add(&counter->sleepers, 1);
    uint64_t seen = atomic_load(&counter->value);
    if (seen < target) syscall(SYS_futex, &counter->value, FUTEX_WAIT, (uint32_t)seen, &timeout, NULL, 0);
    atomic_fetch_sub(&counter->sleepers, 1);
    return counter_value(counter) >= target;
}
