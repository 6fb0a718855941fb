/* Guessing which blocks come next: what followed last time, or else the neighbour. Layers are
 * skipped, repeated and tied, so this is only a hint. */
#include "base/util.h"
#include "blocks/blocks.h"

static bool is_same(fo_visit a, fo_visit b)
{
    return a.previous == b.previous && a.block == b.block && a.pass == b.pass;
}

static fo_visit *learnt_after(const fo_blocks *blocks, fo_visit visit)
{
    fo_successors *known = &blocks->blocks[visit.block].successors[visit.pass];
    for (size_t i = 0; i < fo_min(known->count, FO_SUCCESSOR_COUNT); i++)
        if (is_same(known->from[i], visit))
            return &known->to[i];
    return NULL;
}

static void go(fo_blocks *blocks, fo_visit next)
{
    fo_visit here = blocks->here;
    if (is_same(here, next))
        return;
    fo_visit *successor = learnt_after(blocks, here);
    if (!successor) {
        fo_successors *known = &blocks->blocks[here.block].successors[here.pass];
        size_t oldest = known->count++ % FO_SUCCESSOR_COUNT;
        known->from[oldest] = here;
        successor = &known->to[oldest];
    }
    blocks->here = *successor = next;
}

/* The blocks form a ring, which the start of a step closes. */
static fo_visit guess_after(const fo_blocks *blocks, fo_visit visit)
{
    const fo_visit *learnt = learnt_after(blocks, visit);
    if (learnt)
        return *learnt;
    size_t ring = blocks->block_count + 1;
    size_t block = visit.block;
    do
        block = (block + (visit.pass == FO_PASS_BACKWARD ? ring - 1 : 1)) % ring;
    while (blocks->blocks[block].cost == FO_RESIDENT);
    return (fo_visit){visit.block, block, visit.pass};
}

static bool contains(const size_t *window, size_t count, size_t block)
{
    for (size_t i = 0; i < count; i++)
        if (window[i] == block)
            return true;
    return false;
}

static size_t fill_window(const fo_blocks *blocks, size_t window[FO_PREFETCH_HORIZON])
{
    size_t count = 0;
    uint64_t used = 0;
    fo_visit visit = blocks->here;
    if (visit.block != blocks->block_count) { /* It is needed, whether or not it fits. */
        window[count++] = visit.block;
        int64_t cost = blocks->blocks[visit.block].cost;
        used = cost == FO_RESIDENT ? 0 : (uint64_t)cost;
    }
    for (size_t step = 1; step < FO_PREFETCH_HORIZON; step++) {
        visit = guess_after(blocks, visit);
        if (visit.block == blocks->block_count)
            break;
        int64_t cost = blocks->blocks[visit.block].cost;
        if (cost == FO_RESIDENT || contains(window, count, visit.block))
            continue;
        used += (uint64_t)cost;
        if (used > blocks->capacity)
            break;
        window[count++] = visit.block;
    }
    return count;
}

void fo_blocks_plan(fo_blocks *blocks, const int64_t *costs, uint64_t capacity)
{
    pthread_mutex_lock(&blocks->lock);
    for (size_t i = 0; i < blocks->block_count; i++)
        blocks->blocks[i].cost = costs[i] < 0 ? FO_RESIDENT : costs[i];
    blocks->capacity = capacity;
    pthread_mutex_unlock(&blocks->lock);
}

size_t fo_blocks_visit(fo_blocks *blocks, size_t block, fo_pass pass,
                       size_t window[FO_PREFETCH_HORIZON])
{
    const size_t start = blocks->block_count;
    pthread_mutex_lock(&blocks->lock);
    fo_visit here = blocks->here;
    bool turns = (pass == FO_PASS_BACKWARD) != (here.pass == FO_PASS_BACKWARD);
    if (block >= start || (unsigned)pass >= FO_PASS_COUNT)
        go(blocks, (fo_visit){start, start, FO_PASS_INFERENCE});
    else if (block != here.block || turns)
        go(blocks, (fo_visit){here.block, block, pass});
    size_t count = fill_window(blocks, window);
    pthread_mutex_unlock(&blocks->lock);
    return count;
}
