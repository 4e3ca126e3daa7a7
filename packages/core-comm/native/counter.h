/* A counter in shared memory that one process raises and others wait on. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Waking from a sleep takes tens of microseconds, so a wait sleeps only once that is small beside it. */
#define YIELD_SECONDS 200e-6

double monotonic_seconds(void);

typedef struct {
    _Atomic uint64_t value;
    _Atomic uint32_t sleepers;
} counter_t;

static inline uint64_t counter_value(counter_t *counter) {
    return atomic_load_explicit(&counter->value, memory_order_acquire);
}

void counter_raise(counter_t *counter, uint64_t value);

/* Wakes every sleeper, so that each can check for an abort or a closed channel. */
void counter_wake(counter_t *counter);

/* Spins, yields, then sleeps once. Returns whether the counter reached `target`; it may give up
 * before `seconds` have passed, on a wake-up or a POSIX signal. Call it without the GIL. */
bool counter_wait(counter_t *counter, uint64_t target, double seconds);
