/* Where each array of a job comes from, waits and goes. */
#include "pipeline/job.h"

/* A staging buffer's size, and where each array starts in it, in bytes per element. An fp32 weight
 * runs on into the place of the low half, and scales use room that an 8-bit moment leaves. */
#define STAGING_SIZE 16
static const size_t staging_offsets[FO_ARRAY_COUNT] = {0, 2, 4, 8, 12, 6};

/* Rounded so that every array in a buffer is aligned for I/O. */
static size_t staged_count(uint64_t count)
{
    return fo_round_up(fo_min(fo_max(count, 1), FO_CHUNK_COUNT), FO_IO_ALIGN / 2);
}

size_t fo_staging_nbytes(uint64_t count)
{
    return staged_count(count) * STAGING_SIZE;
}

size_t fo_tensor_chunk_count(const fo_tensor *tensor)
{
    return fo_max(fo_div_up(tensor->count, FO_CHUNK_COUNT), 1);
}

bool fo_tensor_has_swapped_state(const fo_tensor *tensor)
{
    return tensor->low.tier == FO_TIER_SWAP || tensor->exp_avg.tier == FO_TIER_SWAP ||
           tensor->exp_avg_sq.tier == FO_TIER_SWAP || tensor->scales.tier == FO_TIER_SWAP;
}

typedef struct route {
    fo_home from, to;
} route;

typedef struct routes {
    route of[FO_ARRAY_COUNT];
} routes;

static route round_trip(fo_home home)
{
    return (route){home, home};
}

static route if_swapped(fo_home home)
{
    return home.tier == FO_TIER_SWAP ? (route){.from = home} : (route){0};
}

/* Every kind of work is this table and a kernel. */
static routes routes_of(const fo_order *order)
{
    const fo_tensor *t = order->tensor;
    const fo_home device = {.tier = FO_TIER_DEVICE, .address = order->address};
    switch (order->action) {
    case FO_FETCH:
        return (routes){{[FO_WEIGHT] = {t->weight, device}}};
    case FO_PUT_WEIGHT:
        return (routes){{[FO_WEIGHT] = {device, t->weight}}};
    case FO_PUT_GRAD:
        return (routes){{[FO_GRAD] = {device, t->grad}}};
    case FO_ADD_GRAD:
        return (routes){{[FO_ADDEND] = {.from = device}, [FO_GRAD] = round_trip(t->grad)}};
    case FO_MEASURE_GRAD:
        return (routes){{[FO_GRAD] = {.from = t->grad}}};
    case FO_READ_AHEAD:
        return (routes){{[FO_LOW] = if_swapped(t->low),
                         [FO_EXP_AVG] = if_swapped(t->exp_avg),
                         [FO_EXP_AVG_SQ] = if_swapped(t->exp_avg_sq),
                         [FO_SCALES] = if_swapped(t->scales)}};
    case FO_PUBLISH:
    case FO_FOLLOW:
        return (routes){0};
    case FO_UPDATE:
        break;
    }
    return (routes){{round_trip(t->weight),
                     round_trip(t->low),
                     round_trip(t->exp_avg),
                     round_trip(t->exp_avg_sq),
                     {.from = t->grad},
                     round_trip(t->scales)}};
}

static bool touches(route path, fo_tier tier)
{
    return path.from.tier == tier || path.to.tier == tier;
}

static bool is_staged(route path)
{
    return path.from.tier != FO_TIER_NONE && !touches(path, FO_TIER_HOST);
}

bool fo_order_needs_staging(const fo_order *order)
{
    routes all = routes_of(order);
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++)
        if (is_staged(all.of[i]))
            return true;
    return false;
}

bool fo_order_uses_swap(const fo_order *order)
{
    routes all = routes_of(order);
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++)
        if (touches(all.of[i], FO_TIER_SWAP))
            return true;
    return false;
}

bool fo_order_only_moves_weight(const fo_order *order)
{
    return order->action == FO_FETCH || order->action == FO_PUT_WEIGHT;
}

/* A weight in host memory moves in one copy: there is neither arithmetic nor a buffer to fit. */
static bool is_one_copy(const fo_order *order)
{
    return fo_order_only_moves_weight(order) && order->tensor->weight.tier == FO_TIER_HOST;
}

size_t fo_order_job_count(const fo_order *order)
{
    return is_one_copy(order) ? 1 : fo_tensor_chunk_count(order->tensor);
}

uint64_t fo_array_nbytes(const fo_tensor *tensor, size_t array, uint64_t count)
{
    if (array == FO_LOW)
        return count * sizeof(int16_t);
    if (array == FO_EXP_AVG || array == FO_EXP_AVG_SQ)
        return tensor->scales.tier == FO_TIER_NONE ? count * sizeof(float) : count;
    if (array == FO_SCALES)
        return fo_div_up(count, FO_SCALE_COUNT) * sizeof(uint32_t);
    return count * fo_dtype_size(tensor->dtype);
}

void fo_job_lay_out(fo_job *job)
{
    const fo_tensor *tensor = job->order->tensor;
    size_t start = job->chunk * FO_CHUNK_COUNT;
    job->count =
        is_one_copy(job->order) ? tensor->count : fo_min(tensor->count - start, FO_CHUNK_COUNT);
    routes all = routes_of(job->order);
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++) {
        route path = all.of[i];
        path.from.address += fo_array_nbytes(tensor, i, start);
        path.to.address += fo_array_nbytes(tensor, i, start);
        fo_operand *operand = &job->operands[i];
        *operand = (fo_operand){.from = path.from,
                                .to = path.to,
                                .nbytes = fo_array_nbytes(tensor, i, job->count),
                                .staged = is_staged(path),
                                .job = job};
        if (operand->staged)
            operand->buffer = job->staging + staged_count(tensor->count) * staging_offsets[i];
        else if (path.from.tier == FO_TIER_HOST)
            operand->buffer = fo_pointer(path.from.address);
        else if (path.to.tier == FO_TIER_HOST)
            operand->buffer = fo_pointer(path.to.address);
        if (job->read_ahead && i != FO_WEIGHT && i != FO_GRAD && path.from.tier == FO_TIER_SWAP)
            operand->from.tier = FO_TIER_NONE;
    }
}
