/* A pass works by the block: its layout, the order of prefetching, and the queue of gradients. */
#ifndef FO_BLOCKS_BLOCKS_H
#define FO_BLOCKS_BLOCKS_H

#include <pthread.h>

#include "fastoffload.h"

#define FO_SUCCESSOR_COUNT 4

/* A tied embedding is followed by one block at the start of a pass and by another at its end, so a
 * visit is known by the block before it and by the kind of pass too. */
typedef struct fo_visit {
    size_t previous, block;
    fo_pass pass;
} fo_visit;

/* What followed the last few distinct visits to one block. */
typedef struct fo_successors {
    fo_visit from[FO_SUCCESSOR_COUNT], to[FO_SUCCESSOR_COUNT];
    size_t count; /* Ever noted. */
} fo_successors;

typedef struct fo_block {
    size_t first, count; /* Its tensors. */
    uint64_t nbytes;
    int64_t cost; /* As in fo_blocks_plan. */
    fo_successors successors[FO_PASS_COUNT];
} fo_block;

struct fo_blocks {
    fo_pipeline *pipeline;
    size_t block_count, tensor_count;
    fo_block *blocks; /* One more than block_count: the last stands for the start of a step. */

    /* By tensor. */
    size_t *indices; /* 0, 1, 2, ..., of which a block's tensors are a slice. */
    uint64_t *offsets, *sizes;

    pthread_mutex_t lock; /* Guards the blocks' costs and successors, and all below. */
    uint64_t *addresses;  /* For one call to the pipeline. */
    uint64_t capacity;
    fo_visit here;

    size_t *queue; /* A ring of tensors whose gradients may still be on the device. */
    size_t queue_head, queue_count;
    uint64_t *queued; /* By tensor: how many gradients it has there. */
};

#endif
