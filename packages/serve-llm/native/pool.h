/* Threads that share out numbered tasks. */
#pragma once
#include <stdint.h>

typedef struct pool pool_t;
typedef void (*task_t)(const void *job, int64_t task, int thread);

/* `threads` counts the caller. Returns NULL, with errno set, on failure. */
pool_t *pool_create(int threads);
void pool_destroy(pool_t *pool);

int pool_threads(const pool_t *pool);

/* Returns once all tasks are done. One caller at a time. */
void pool_run(pool_t *pool, task_t task, const void *job, int64_t count);
