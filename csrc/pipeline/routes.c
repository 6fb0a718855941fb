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

static routes routes_of_sum(const fo_order *order, fo_place incoming)
{
    const fo_place *places = order->tensor->places;
    if (order->kernel == FO_KERNEL_REPLACE && order->on_device)
        return (routes){{[FO_ADDEND] = {.from = incoming}, [FO_GRAD] = {.to = places[FO_GRAD]}}};
    if (order->kernel == FO_KERNEL_REPLACE || order->kernel == FO_KERNEL_MEASURE)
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

static bool is_staged(const fo_order *order, route path)
{
    if (order->on_device || fo_order_stays_on_devices(order))
        return false;
    return (touches(path, FO_TIER_DEVICE) || touches(path, FO_TIER_SWAP)) &&
           !touches(path, FO_TIER_HOST);
}

bool fo_order_needs_staging(const fo_order *order)
{
    routes all = routes_of(order);
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++)
        if (is_staged(order, all.of[i]))
            return true;
    return false;
}

static bool uses(const fo_order *order, fo_tier tier)
{
    routes all = routes_of(order);
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++)
        if (touches(all.of[i], tier))
            return true;
    return false;
}

bool fo_order_uses_swap(const fo_order *order)
{
    return uses(order, FO_TIER_SWAP);
}

bool fo_order_only_moves(const fo_order *order)
{
    return order->action == FO_FETCH || order->action == FO_PUT_WEIGHT;
}

bool fo_order_stays_on_devices(const fo_order *order)
{
    return fo_order_only_moves(order) && order->tensor->places[FO_WEIGHT].tier == FO_TIER_DEVICE;
}

/* The one end of `path` that is in `tier`, or its start if both are. */
static char *end_in(route path, fo_tier tier)
{
    return fo_pointer(path.from.tier == tier ? path.from.address : path.to.address);
}

/* Where `array` starts in a buffer on the device, among those of `count` elements from RAM. */
static size_t stream_offset(const fo_tensor *tensor, uint64_t count, size_t array)
{
    size_t offset = 0;
    for (size_t i = 0; i < array; i++)
        if (i != FO_CARRY && tensor->places[i].tier == FO_TIER_HOST)
            offset += fo_round_up(fo_tensor_nbytes(tensor, i, count), FO_IO_ALIGN);
    return offset;
}

void fo_order_choose_processor(fo_order *order, const fo_services *services)
{
    const fo_tensor *tensor = order->tensor;
    if (fo_order_only_moves(order) || !tensor->count || uses(order, FO_TIER_SWAP) ||
        !fo_device_has_kernels(services->device))
        return;
    if (!uses(order, FO_TIER_HOST)) {
        order->on_device = true;
    } else if (order->action == FO_UPDATE && tensor->streams_update) {
        size_t chunk = stream_offset(tensor, fo_min(tensor->count, FO_CHUNK_COUNT), FO_ARRAY_COUNT);
        order->stream_count = services->stream_nbytes / fo_max(chunk, 1) * FO_CHUNK_COUNT;
        order->on_device = order->stream_count > 0;
    } else if (order->kernel == FO_KERNEL_REPLACE && tensor->streams_update) {
        order->kernel = FO_KERNEL_MEASURE; /* Where backward has left it, before it is copied. */
        order->on_device = true;
    }
}

/* Chunks are for fitting a staging buffer, and for sharing arithmetic among the workers. */
static uint64_t piece_count(const fo_order *order)
{
    if (order->stream_count)
        return order->stream_count;
    bool is_whole =
        order->on_device || (fo_order_only_moves(order) && !fo_order_needs_staging(order));
    return is_whole ? fo_max(order->tensor->count, 1) : FO_CHUNK_COUNT;
}

size_t fo_order_job_count(const fo_order *order)
{
    return fo_max(fo_div_up(order->tensor->count, piece_count(order)), 1);
}

void fo_job_lay_out(fo_job *job)
{
    const fo_order *order = job->order;
    const fo_tensor *tensor = order->tensor;
    uint64_t piece = piece_count(order);
    job->start = job->chunk * piece;
    job->count = fo_min(tensor->count - job->start, piece);
    routes all = routes_of(order);
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++) {
        route path = all.of[i];
        path.from.address += fo_tensor_nbytes(tensor, i, job->start);
        path.to.address += fo_tensor_nbytes(tensor, i, job->start);
        fo_operand *operand = &job->operands[i];
        *operand = (fo_operand){.from = path.from,
                                .to = path.to,
                                .nbytes = fo_tensor_nbytes(tensor, i, job->count),
                                .staged = is_staged(order, path),
                                .streamed = order->on_device && touches(path, FO_TIER_HOST),
                                .job = job};
        if (operand->staged) {
            operand->buffer =
                job->staging + staging_offset(tensor->dtype, tensor->rule, tensor->count, i);
        } else if (touches(path, FO_TIER_HOST)) {
            operand->buffer = end_in(path, FO_TIER_HOST);
        } else if (touches(path, FO_TIER_DEVICE)) { /* A kernel or a copy reads it where it is. */
            operand->buffer = end_in(path, FO_TIER_DEVICE);
            operand->from.tier = FO_TIER_NONE;
            operand->to.tier = order->on_device ? FO_TIER_NONE : path.to.tier;
        }
        if (operand->streamed) {
            bool is_there = path.from.tier == FO_TIER_DEVICE;
            uint64_t address = job->stream_address + stream_offset(tensor, job->count, i);
            operand->from = is_there ? path.from : (fo_place){FO_TIER_DEVICE, .address = address};
            operand->to = path.to.tier == FO_TIER_NONE ? path.to : operand->from;
            operand->from.tier = is_there ? FO_TIER_NONE : FO_TIER_DEVICE;
        }
        if (job->read_ahead && is_swapped_state(tensor, i))
            operand->from.tier = FO_TIER_NONE;
    }
}
