/* Runs one call of `_native.run` in a process of its own: replay INSTRUCTION_SET IMAGE.
 *
 * The image has a header and everything that the ops point to. Each pointer is an offset from its start. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ops.h"

typedef struct {
    int64_t pointer_count, op_count;
    const int64_t *pointers; /* where the others are */
    const op_t *ops;
    batch_t batch;
} header_t;

int main(int count, char **arguments) {
    int file = count == 3 ? open(arguments[2], O_RDWR) : -1;
    char *image = mmap(NULL, (size_t)lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (image == MAP_FAILED) return perror("replay"), 1;
#ifdef EMULATED_KERNELS
    const kernels_t *kernels = &EMULATED_KERNELS;
#else
    const kernels_t *kernels = kernels_named(arguments[1]);
#endif
    if (!kernels) return fprintf(stderr, "this CPU can't run %s\n", arguments[1]), 1;
    header_t *header = (header_t *)image;
    const int64_t *pointers = (const int64_t *)(image + (intptr_t)header->pointers);
    for (int64_t index = 0; index < header->pointer_count; index++) *(intptr_t *)(image + pointers[index]) += (intptr_t)image;
    pool_t *pool = pool_create(2);
    for (int64_t index = 0; index < header->op_count; index++) kernels->run_op(pool, header->ops + index, &header->batch);
    pool_destroy(pool);
    return 0;
}
