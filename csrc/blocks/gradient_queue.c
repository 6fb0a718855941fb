/* Gradients that stay on the device until the pipeline has taken them. */
#include <errno.h>

#include "blocks/blocks.h"

static size_t *queue_at(const fo_blocks *blocks, size_t position)
{
    return &blocks->queue[(blocks->queue_head + position) % blocks->tensor_count];
}

static uint64_t queued_nbytes(const fo_blocks *blocks, size_t tensor)
{
    return blocks->queued[tensor] * blocks->sizes[tensor];
}

int fo_blocks_queue_grads(fo_blocks *blocks, const size_t *tensors, const uint64_t *addresses,
                          const uint64_t *counts, size_t count, void *stream, fo_report *report)
{
    pthread_mutex_lock(&blocks->lock);
    int rc =
        fo_pipeline_put_grads(blocks->pipeline, tensors, addresses, counts, count, stream, report);
    for (size_t i = 0; rc == 0 && i < count; i++)
        if (tensors[i] < blocks->tensor_count && blocks->queued[tensors[i]]++ == 0)
            *queue_at(blocks, blocks->queue_count++) = tensors[i];
    pthread_mutex_unlock(&blocks->lock);
    return rc;
}

size_t fo_blocks_due_grads(fo_blocks *blocks, int64_t room, size_t *tensors)
{
    pthread_mutex_lock(&blocks->lock);
    uint64_t left = 0;
    for (size_t i = 0; i < blocks->queue_count; i++)
        left += queued_nbytes(blocks, *queue_at(blocks, i));
    size_t count = 0;
    for (; count < blocks->queue_count; count++) {
        size_t tensor = *queue_at(blocks, count);
        /* The newest may stay though it is too large: it keeps PCIe busy meanwhile. */
        bool may_stay = room >= 0 && (left <= (uint64_t)room || count + 1 == blocks->queue_count);
        if (may_stay && fo_pipeline_wait(blocks->pipeline, &tensor, 1, 0, NULL) == -ETIMEDOUT)
            break;
        left -= queued_nbytes(blocks, tensor);
        tensors[count] = tensor;
    }
    pthread_mutex_unlock(&blocks->lock);
    return count;
}

void fo_blocks_retire_grads(fo_blocks *blocks, const size_t *tensors, size_t count)
{
    pthread_mutex_lock(&blocks->lock);
    for (size_t i = 0; i < count && blocks->queue_count && *queue_at(blocks, 0) == tensors[i];
         i++) {
        blocks->queued[tensors[i]] = 0;
        blocks->queue_head = (blocks->queue_head + 1) % blocks->tensor_count;
        blocks->queue_count--;
    }
    pthread_mutex_unlock(&blocks->lock);
}
