/* All kernels, compiled once by each `isa_*.c` after it defines its vector operations. */
#include "attention.h"
#include "matmul.h"
#include "rowwise.h"

TARGET void RUN_OP(pool_t *pool, const op_t *op, const batch_t *batch) {
    job_t job = {op, batch};
    int64_t row_tasks = divide_up(batch->rows, ROWS_PER_TASK);
    switch (op->kind) {
    case LINEAR:
    case GATED:
    case GELU:
    case EXACT_LINEAR: run_matmul(pool, op, batch->rows); break;
    case ROTARY: pool_run(pool, rotary_task, &job, row_tasks); break;
    case ATTENTION: run_attention(pool, &job); break;
    default: pool_run(pool, rowwise_task, &job, row_tasks);
    }
}
