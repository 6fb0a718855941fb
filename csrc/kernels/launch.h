/* One launch of a GPU kernel, which serves several tensors. It needs no C library. */
#ifndef FO_KERNELS_LAUNCH_H
#define FO_KERNELS_LAUNCH_H

#include "kernels/task.h"

#define FO_LAUNCH_TASKS 28

/* A task is cut into tiles, and each tile has a block of threads. For a kernel that
 * sums, a tile is a chunk, and the block has one more warp to add up the squares. */
#define FO_TILE_COUNT 1024
#define FO_BLOCK_THREADS 128
#define FO_SUM_THREADS (512 + FO_SUM_COUNT)

/* The kernel's one parameter. Its addresses are the device's. */
typedef struct fo_launch {
    uint32_t task_count;
    uint32_t tile_ends[FO_LAUNCH_TASKS]; /* Counted over this task and those before it. */
    double *sums[FO_LAUNCH_TASKS];       /* For each chunk, if the kernel sums. */
    fo_task tasks[FO_LAUNCH_TASKS];
} fo_launch;

_Static_assert(sizeof(fo_launch) <= 4096, "the limit of a kernel's parameters");

#endif
