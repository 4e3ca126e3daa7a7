/* Element-wise reduction of several arrays, in the order given. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

/* These mirror ReduceOp in `_collectives/calls.py`, and the dtypes in `runtime/tensors.py`. */
enum { OP_SUM, OP_PRODUCT, OP_MIN, OP_MAX, OP_AVG, OP_COUNT };
enum { F32, F64, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64, BOOL, REDUCIBLE_TYPES };

bool can_reduce(long type, long op);

/* `result` may be one of the `sources`. Half types are widened to float32 and rounded once. */
void reduce(void *result, const void *const *sources, int source_count, size_t count, int type,
            int op);
