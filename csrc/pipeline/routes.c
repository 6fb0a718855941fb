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

static routes routes_of_piece(const fo_order *order)
{
    const fo_tensor *t = order->tensor;
    const fo_piece *p = &order->piece;
    const fo_home homes[] = {t->weight, t->low, t->exp_avg, t->exp_avg_sq, t->grad, t->scales};
    const uint64_t places[] = {p->weight, p->low, p->exp_avg, p->exp_avg_sq, p->grad, p->scales};
    routes all = {0};
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++) {
        /* Where element 0 would be, as for every other home. */
        fo_home place = {.tier = FO_TIER_DEVICE,
                         .address = places[i] - fo_array_nbytes(t, i, p->first)};
        if (places[i])
            all.of[i] =
                order->action == FO_CHECK_OUT ? (route){homes[i], place} : (route){place, homes[i]};
    }
    return all;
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
    case FO_CHECK_OUT:
    case FO_CHECK_IN:
        return routes_of_piece(order);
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

bool fo_order_only_moves(const fo_order *order)
{
    fo_action action = order->action;
    return action == FO_FETCH || action == FO_PUT_WEIGHT || action == FO_CHECK_OUT ||
           action == FO_CHECK_IN;
}

const char *fo_order_piece_fault(const fo_order *order)
{
    const fo_piece *piece = &order->piece;
    uint64_t total = order->tensor->count;
    if (piece->first > total || piece->count > total - piece->first)
        return "it runs past the tensor's end";
    bool ends_well = piece->count % FO_CHUNK_COUNT == 0 || piece->first + piece->count == total;
    if (piece->first % FO_CHUNK_COUNT || (!ends_well && fo_order_uses_swap(order)))
        return "it must start, and in swap also end, at a multiple of FO_CHUNK_COUNT";
    routes all = routes_of(order);
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++)
        if ((all.of[i].from.tier == FO_TIER_NONE) != (all.of[i].to.tier == FO_TIER_NONE))
            return "it gives a place to an array that the tensor lacks";
    return NULL;
}

/* An array in host memory moves in one copy: there is neither arithmetic nor a buffer to fit. */
static bool is_one_job(const fo_order *order)
{
    return fo_order_only_moves(order) && !fo_order_needs_staging(order);
}

size_t fo_order_job_count(const fo_order *order)
{
    return is_one_job(order) ? 1 : fo_max(fo_div_up(order->piece.count, FO_CHUNK_COUNT), 1);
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
    size_t start = job->order->piece.first + job->chunk * FO_CHUNK_COUNT;
    size_t left = job->order->piece.count - job->chunk * FO_CHUNK_COUNT;
    job->count = is_one_job(job->order) ? left : fo_min(left, FO_CHUNK_COUNT);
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
