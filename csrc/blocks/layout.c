/* Where each weight lies in its block's buffer, and fetching that buffer. */
#include <errno.h>

#include "base/os.h"
#include "base/report.h"
#include "base/util.h"
#include "blocks/blocks.h"

static void release(fo_blocks *blocks)
{
    fo_os_free(blocks->queued);
    fo_os_free(blocks->queue);
    fo_os_free(blocks->addresses);
    fo_os_free(blocks->sizes);
    fo_os_free(blocks->offsets);
    fo_os_free(blocks->indices);
    fo_os_free(blocks->blocks);
    fo_os_free(blocks);
}

static fo_blocks *allocate(size_t block_count, size_t tensor_count)
{
    fo_blocks *blocks = fo_os_calloc(1, sizeof *blocks);
    if (!blocks)
        return NULL;
    blocks->block_count = block_count;
    blocks->tensor_count = tensor_count;
    blocks->blocks = fo_os_calloc(block_count + 1, sizeof(fo_block));
    blocks->indices = fo_os_calloc(tensor_count, sizeof(size_t));
    blocks->offsets = fo_os_calloc(tensor_count, sizeof(uint64_t));
    blocks->sizes = fo_os_calloc(tensor_count, sizeof(uint64_t));
    blocks->addresses = fo_os_calloc(tensor_count, sizeof(uint64_t));
    blocks->queue = fo_os_calloc(tensor_count, sizeof(size_t));
    blocks->queued = fo_os_calloc(tensor_count, sizeof(uint64_t));
    if (blocks->blocks && blocks->indices && blocks->offsets && blocks->sizes &&
        blocks->addresses && blocks->queue && blocks->queued)
        return blocks;
    release(blocks);
    return NULL;
}

int fo_blocks_create(fo_blocks **out, fo_pipeline *pipeline, const size_t *block_of,
                     const uint64_t *sizes, size_t tensor_count, fo_report *report)
{
    for (size_t i = 0; i < tensor_count; i++)
        if (i ? block_of[i] - block_of[i - 1] > 1 : block_of[i] != 0)
            return fo_fail(report, -EINVAL, "tensor %zu is in block %zu: blocks count up from 0", i,
                           block_of[i]);
    fo_blocks *blocks = allocate(tensor_count ? block_of[tensor_count - 1] + 1 : 0, tensor_count);
    if (!blocks)
        return fo_fail_no_memory(report, "the blocks of %zu tensors", tensor_count);
    for (size_t i = 0; i < tensor_count; i++) {
        fo_block *block = &blocks->blocks[block_of[i]];
        if (block->count++ == 0)
            block->first = i;
        blocks->indices[i] = i;
        blocks->sizes[i] = sizes[i];
        blocks->offsets[i] = block->nbytes;
        block->nbytes += fo_round_up(fo_max(sizes[i], 1), FO_BUFFER_ALIGN);
    }
    blocks->pipeline = pipeline;
    blocks->here = (fo_visit){blocks->block_count, blocks->block_count, FO_PASS_INFERENCE};
    pthread_mutex_init(&blocks->lock, NULL);
    *out = blocks;
    return 0;
}

void fo_blocks_destroy(fo_blocks *blocks)
{
    if (!blocks)
        return;
    pthread_mutex_destroy(&blocks->lock);
    release(blocks);
}

size_t fo_blocks_count(const fo_blocks *blocks)
{
    return blocks->block_count;
}

fo_block_layout fo_blocks_layout(const fo_blocks *blocks, size_t block)
{
    const fo_block *found = &blocks->blocks[fo_min(block, blocks->block_count)];
    return (fo_block_layout){.tensors = blocks->indices + found->first,
                             .offsets = blocks->offsets + found->first,
                             .count = found->count,
                             .nbytes = found->nbytes};
}

int fo_blocks_fetch(fo_blocks *blocks, size_t block, uint64_t address, void *stream,
                    fo_report *report)
{
    fo_block_layout layout = fo_blocks_layout(blocks, block);
    pthread_mutex_lock(&blocks->lock);
    for (size_t i = 0; i < layout.count; i++)
        blocks->addresses[i] = address + layout.offsets[i];
    int rc = fo_pipeline_fetch(blocks->pipeline, layout.tensors, blocks->addresses, layout.count,
                               stream, report);
    pthread_mutex_unlock(&blocks->lock);
    return rc;
}
