/* Each thread takes tasks from its own contiguous range, which keeps its memory reads sequential,
 * and then from the others'. So a helper that is asleep or descheduled delays nobody. */
#include "pool.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Enough yields to bridge the gap between two steps, and then a helper sleeps. */
enum { SPINS = 128, YIELDS = 1500 };

typedef struct {
    /* The range's end in the high half and its next task in the low: one add claims a task. */
    _Alignas(128) _Atomic uint64_t range;
    pthread_t handle;
    pool_t *pool;
} member_t;

struct pool {
    _Alignas(128) _Atomic uint32_t generation, sleepers;
    task_t task;
    const void *job;
    int threads;
    _Atomic bool stopping;
    _Alignas(128) _Atomic int64_t unfinished;
    member_t members[];
};

static void relax(int attempt) {
    if (attempt >= SPINS) sched_yield();
#if defined(__x86_64__)
    else __builtin_ia32_pause();
#endif
}

static void work(pool_t *pool, int thread) {
    int64_t done = 0;
    for (int offset = 0; offset < pool->threads; offset++) {
        _Atomic uint64_t *range = &pool->members[(thread + offset) % pool->threads].range;
        for (uint64_t claim = atomic_load(range); (uint32_t)claim < claim >> 32;) {
            claim = atomic_fetch_add(range, 1);
            if ((uint32_t)claim >= claim >> 32) break;
            /* Read after the claim: the job can't change until this task is counted. */
            pool->task(pool->job, (uint32_t)claim++, thread);
            done++;
        }
    }
    if (done) atomic_fetch_sub(&pool->unfinished, done);
}

static void announce(pool_t *pool) {
    atomic_fetch_add(&pool->generation, 1);
    if (atomic_load(&pool->sleepers))
        syscall(SYS_futex, &pool->generation, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void *help(void *argument) {
    member_t *member = argument;
    pool_t *pool = member->pool;
    for (uint32_t seen = 0; !pool->stopping; work(pool, (int)(member - pool->members))) {
        for (int attempt = 0; atomic_load(&pool->generation) == seen; attempt++) {
            if (attempt < SPINS + YIELDS) {
                relax(attempt);
                continue;
            }
            atomic_fetch_add(&pool->sleepers, 1);
            syscall(SYS_futex, &pool->generation, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
            atomic_fetch_sub(&pool->sleepers, 1);
        }
        seen = atomic_load(&pool->generation);
    }
    return NULL;
}

int pool_threads(const pool_t *pool) { return pool->threads; }

void pool_run(pool_t *pool, task_t task, const void *job, int64_t count) {
    if (pool->threads == 1 || count <= 1) {
        for (int64_t index = 0; index < count; index++) task(job, index, 0);
        return;
    }
    pool->task = task, pool->job = job;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (int thread = 0; thread < pool->threads; thread++) {
        uint64_t start = (uint64_t)(count * thread / pool->threads);
        uint64_t end = (uint64_t)(count * (thread + 1) / pool->threads);
        atomic_store_explicit(&pool->members[thread].range, end << 32 | start, memory_order_release);
    }
    announce(pool);
    work(pool, 0);
    for (int attempt = 0; atomic_load(&pool->unfinished); attempt += attempt < SPINS) relax(attempt);
}

static void stop(pool_t *pool, int started) {
    pool->stopping = true;
    announce(pool);
    for (int thread = 1; thread < started; thread++) pthread_join(pool->members[thread].handle, NULL);
    free(pool);
}

pool_t *pool_create(int threads) {
    size_t size = sizeof(pool_t) + (size_t)threads * sizeof(member_t);
    pool_t *pool = aligned_alloc(_Alignof(pool_t), size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    pool->threads = threads;
    for (int thread = 1; thread < threads; thread++) {
        member_t *member = &pool->members[thread];
        member->pool = pool;
        int error = pthread_create(&member->handle, NULL, help, member);
        if (error) {
            stop(pool, thread);
            errno = error;
            return NULL;
        }
    }
    return pool;
}

void pool_destroy(pool_t *pool) { stop(pool, pool->threads); }
