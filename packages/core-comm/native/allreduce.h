/* What the capsule of `ManagedCommunicator.allreduce_capsule` points at, for other extensions. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#define ALLREDUCE_CAPSULE "rankwise.allreduce"

enum { ALLREDUCE_F32, ALLREDUCE_F64 };

typedef struct allreduce {
    /* Sums `data` over the ranks, in place. Call it from a Python thread that has released the GIL.
     * If it returns false, the communicator is broken and that thread has an exception set. */
    bool (*sum)(struct allreduce *self, void *data, size_t count, int type);
} allreduce_t;
