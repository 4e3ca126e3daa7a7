/* All kernels, compiled once by each `isa_*.c` after it defines its vector operations.
 *
 * Beside those on floats, an instruction set defines these for `integer_tile.h`:
 *   words_t             LANES unsigned 32-bit numbers, each the four codes of one column and step
 *   COLUMN_VECTORS      how many vectors of columns have their group of codes in registers at once
 *   SIGNED_BYTES        whether `dot` takes codes of 8 bits as signed; fewer bits are always unsigned
 *   dot                 `start` plus the exact products of some steps of codes with int8 inputs
 *   look_up             each byte's entry in a table of 16
 */
#include "adapters.h"
#include "attention.h"
#include "experts.h"
#include "integer_matmul.h"
#include "matmul.h"
#include "rowwise.h"

TARGET static void run_op(pool_t *pool, const op_t *op, const batch_t *batch) {
    job_t job = {op, batch};
    int64_t row_tasks = divide_up(batch->rows, ROWS_PER_TASK);
    switch (op->kind) {
    case LINEAR:
    case GATED:
    case ACTIVATED:
    case EXACT_LINEAR: (op->matmul.type == INTEGER ? run_integer_matmul : run_matmul)(pool, op, batch->rows); break;
    case ROTARY: pool_run(pool, rotary_task, &job, row_tasks); break;
    case ATTENTION: run_attention(pool, &job); break;
    case EXPERTS: run_experts(pool, &op->experts, batch->rows); break;
    case SHRINK:
    case EXPAND: run_adapters(pool, op, batch); break;
    default: pool_run(pool, rowwise_task, &job, row_tasks);
    }
}

TARGET static void exponentials(float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) values[i] = exponential(values[i]);
}

const kernels_t KERNELS = {run_op, exponentials};
