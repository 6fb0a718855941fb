/* Where each array of a job comes from, waits and goes. */
#include "pipeline/job.h"

/* Where `array` starts in a staging buffer. Each is aligned for I/O. */
static size_t staging_offset(fo_dtype dtype, const fo_rule *rule, uint64_t count, size_t array)
{
    size_t staged_count = fo_round_up(fo_min(fo_max(count, 1), FO_CHUNK_COUNT), FO_IO_ALIGN / 2);
    size_t offset = 0;
    for (size_t i = 0; i < array; i++)
        offset += fo_round_up(fo_array_nbytes(dtype, rule, i, staged_count), FO_IO_ALIGN);
    return offset;
}

size_t fo_staging_nbytes(uint64_t count)
{
    size_t nbytes = 0;
    for (size_t i = 0; fo_rule_at(i); i++)
        for (fo_dtype dtype = FO_FP32; dtype < FO_BYTES; dtype++)
            nbytes = fo_max(nbytes, staging_offset(dtype, fo_rule_at(i), count, FO_ARRAY_COUNT));
    return nbytes;
}

uint64_t fo_tensor_nbytes(const fo_tensor *tensor, size_t array, uint64_t count)
{
    return fo_array_nbytes(tensor->dtype, tensor->rule, array, count);
}

bool fo_tensor_has(const fo_tensor *tensor, size_t array)
{
    return tensor->places[array].tier != FO_TIER_NONE;
}

size_t fo_tensor_chunk_count(const fo_tensor *tensor)
{
    return fo_max(fo_div_up(tensor->count, FO_CHUNK_COUNT), 1);
}

/* Only an update changes these arrays, so they can be read long before it. */
static bool is_swapped_state(const fo_tensor *tensor, size_t array)
{
    return (array == FO_LOW || array >= FO_STATE) && tensor->places[array].tier == FO_TIER_SWAP;
}

bool fo_tensor_has_swapped_state(const fo_tensor *tensor)
{
    for (size_t i = 0; tensor->rule && i < FO_ARRAY_COUNT; i++)
        if (is_swapped_state(tensor, i))
            return true;
    return false;
}

typedef struct route {
    fo_place from, to;
} route;

typedef struct routes {
    route of[FO_ARRAY_COUNT];
} routes;

static route round_trip(fo_place place)
{
    return (route){place, place};
}

static routes routes_of_piece(const fo_order *order)
{
    const fo_tensor *t = order->tensor;
    const fo_piece *p = &order->piece;
    const fo_place *own = t->places;
    const uint64_t *places = p->addresses;
    routes all = {0};
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++) {
        /* Where element 0 would be, as for every other place. */
        fo_place place = {.tier = FO_TIER_DEVICE,
                          .address = places[i] - fo_tensor_nbytes(t, i, p->first)};
        if (places[i])
            all.of[i] =
                order->action == FO_CHECK_OUT ? (route){own[i], place} : (route){place, own[i]};
    }
    return all;
}

static routes routes_of_sum(const fo_order *order, fo_place incoming)
{
    const fo_place *places = order->tensor->places;
    if (order->kernel == FO_KERNEL_REPLACE)
        return (routes){{[FO_GRAD] = {incoming, places[FO_GRAD]}}};
    routes all = {{[FO_ADDEND] = {.from = incoming}, [FO_GRAD] = round_trip(places[FO_GRAD])}};
    if (order->kernel != FO_KERNEL_ADD)
        all.of[FO_CARRY].to = places[FO_CARRY];
    if (order->kernel == FO_KERNEL_CARRY)
        all.of[FO_CARRY].from = places[FO_CARRY];
    return all;
}

/* Every kind of work is this table and a kernel. */
static routes routes_of(const fo_order *order)
{
    const fo_place *places = order->tensor->places;
    const fo_place device = {.tier = FO_TIER_DEVICE, .address = order->address};
    routes all = {0};
    switch (order->action) {
    case FO_FETCH:
        return (routes){{[FO_WEIGHT] = {places[FO_WEIGHT], device}}};
    case FO_PUT_WEIGHT:
        return (routes){{[FO_WEIGHT] = {device, places[FO_WEIGHT]}}};
    case FO_CHECK_OUT:
    case FO_CHECK_IN:
        return routes_of_piece(order);
    case FO_PUT_GRAD:
        return routes_of_sum(order, device);
    case FO_MEASURE_GRAD:
        return (routes){{[FO_GRAD] = {.from = places[FO_GRAD]}}};
    case FO_READ_AHEAD:
        for (size_t i = 0; i < FO_ARRAY_COUNT; i++)
            if (is_swapped_state(order->tensor, i))
                all.of[i].from = places[i];
        break;
    case FO_UPDATE:
        for (size_t i = 0; i < FO_ARRAY_COUNT; i++)
            if (i != FO_CARRY)
                all.of[i] = i == FO_GRAD ? (route){.from = places[i]} : round_trip(places[i]);
        break;
    case FO_PUBLISH:
    case FO_FOLLOW:
        break;
    }
    return all;
}

static bool touches(route path, fo_tier tier)
{
    return path.from.tier == tier || path.to.tier == tier;
}

static bool is_staged(route path)
{
    return (touches(path, FO_TIER_DEVICE) || touches(path, FO_TIER_SWAP)) &&
           !touches(path, FO_TIER_HOST);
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

void fo_job_lay_out(fo_job *job)
{
    const fo_tensor *tensor = job->order->tensor;
    size_t start = job->order->piece.first + job->chunk * FO_CHUNK_COUNT;
    size_t left = job->order->piece.count - job->chunk * FO_CHUNK_COUNT;
    job->count = is_one_job(job->order) ? left : fo_min(left, FO_CHUNK_COUNT);
    routes all = routes_of(job->order);
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++) {
        route path = all.of[i];
        path.from.address += fo_tensor_nbytes(tensor, i, start);
        path.to.address += fo_tensor_nbytes(tensor, i, start);
        fo_operand *operand = &job->operands[i];
        *operand = (fo_operand){.from = path.from,
                                .to = path.to,
                                .nbytes = fo_tensor_nbytes(tensor, i, job->count),
                                .staged = is_staged(path),
                                .job = job};
        if (operand->staged)
            operand->buffer =
                job->staging + staging_offset(tensor->dtype, tensor->rule, tensor->count, i);
        else if (path.from.tier == FO_TIER_HOST)
            operand->buffer = fo_pointer(path.from.address);
        else if (path.to.tier == FO_TIER_HOST)
            operand->buffer = fo_pointer(path.to.address);
        if (job->read_ahead && is_swapped_state(tensor, i))
            operand->from.tier = FO_TIER_NONE;
    }
}
