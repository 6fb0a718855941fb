#include "pipeline/job.h"

#include <stdio.h>

#include "memory/workers.h"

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

static bool only_moves_weight(const fo_order *order)
{
    return order->action == FO_FETCH || order->action == FO_PUT_WEIGHT;
}

/* A weight in host memory moves in one copy: there is neither arithmetic nor a buffer to fit. */
static bool is_one_copy(const fo_order *order)
{
    return only_moves_weight(order) && order->tensor->weight.tier == FO_TIER_HOST;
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

static void lay_out(fo_job *job)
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
                                .staged = is_staged(path)};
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

static void submit_transfer(fo_services *services, const fo_order *order, fo_operand *operand,
                            bool store, fo_request request)
{
    fo_home home = store ? operand->to : operand->from;
    if (home.tier == FO_TIER_SWAP) {
        operand->swap = (fo_swap_request){.request = request,
                                          .write = store,
                                          .buffer = operand->buffer,
                                          .nbytes = fo_round_up(operand->nbytes, FO_IO_ALIGN),
                                          .offset = home.address};
        services->swapped_nbytes[store] += operand->swap.nbytes;
        fo_swap_submit(home.swap ? home.swap : services->swap, &operand->swap);
        return;
    }
    fo_direction direction = store ? FO_H2D : FO_D2H;
    operand->copy = (fo_copy){.request = request,
                              .address = home.address,
                              .host = operand->buffer,
                              .nbytes = operand->nbytes,
                              .fence = order->fence,
                              .family = operand->staged ? NULL : order};
    services->copied_nbytes[direction] += operand->nbytes;
    fo_device_submit(services->device, direction, &operand->copy);
}

/* False if there is nothing to move. Otherwise `done` follows each transfer, and the job is no
 * longer the caller's: it may be over before this returns. */
static bool start_transfers(fo_job *job, bool store, void (*done)(void *, int, const char *))
{
    fo_operand *moving[FO_ARRAY_COUNT];
    unsigned count = 0;
    for (size_t i = 0; i < FO_ARRAY_COUNT && job->rc == 0 && job->count; i++) {
        fo_tier tier = store ? job->operands[i].to.tier : job->operands[i].from.tier;
        if (tier == FO_TIER_DEVICE || tier == FO_TIER_SWAP)
            moving[count++] = &job->operands[i];
    }
    atomic_store(&job->pending, count);
    for (unsigned i = 0; i < count; i++)
        submit_transfer(job->services, job->order, moving[i], store,
                        (fo_request){.done = done, .context = job});
    return count > 0;
}

/* True for the last of a stage's transfers. */
static bool transfer_ended(fo_job *job, int rc, const char *error)
{
    if (rc < 0 && !atomic_flag_test_and_set(&job->failed)) {
        job->rc = rc;
        (void)snprintf(job->failure.error, sizeof job->failure.error, "%s", error);
    }
    return atomic_fetch_sub(&job->pending, 1) == 1;
}

static void finish(fo_job *job)
{
    if (job->loan.memory)
        fo_commons_return(&job->loan);
    job->finished.done(job->finished.context, job->rc, job->rc ? job->failure.error : NULL);
}

static void stored(void *job, int rc, const char *error)
{
    if (transfer_ended(job, rc, error))
        finish(job);
}

static void compute(fo_job *job)
{
    const fo_kernels *kernels = job->services->kernels;
    const fo_operand *arrays = job->operands;
    fo_dtype dtype = job->order->tensor->dtype;
    switch (job->order->action) {
    case FO_PUT_GRAD:
    case FO_ADD_GRAD:
    case FO_MEASURE_GRAD:
        job->sum_squares = kernels->accumulate(dtype, arrays[FO_GRAD].buffer,
                                               arrays[FO_ADDEND].buffer, job->count);
        break;
    case FO_UPDATE:
        kernels->adam(job->order->coef,
                      (fo_adam_span){.dtype = dtype,
                                     .count = job->count,
                                     .weight = arrays[FO_WEIGHT].buffer,
                                     .low = (void *)arrays[FO_LOW].buffer,
                                     .exp_avg = (void *)arrays[FO_EXP_AVG].buffer,
                                     .exp_avg_sq = (void *)arrays[FO_EXP_AVG_SQ].buffer,
                                     .grad = arrays[FO_GRAD].buffer,
                                     .exp_avg_8bit = (void *)arrays[FO_EXP_AVG].buffer,
                                     .exp_avg_sq_8bit = (void *)arrays[FO_EXP_AVG_SQ].buffer,
                                     .scales = (void *)arrays[FO_SCALES].buffer,
                                     .first_index = job->chunk * FO_CHUNK_COUNT});
        break;
    default:
        break;
    }
}

static void compute_and_store(void *context, int rc, const char *error)
{
    (void)rc, (void)error;
    fo_job *job = context;
    if (job->rc == 0)
        compute(job);
    if (!start_transfers(job, true, stored))
        finish(job);
}

/* The node with most of the job's bytes. */
static int node_of(const fo_job *job)
{
    const fo_tensor *tensor = job->order->tensor;
    fo_home home = job->order->action == FO_UPDATE ? tensor->exp_avg : tensor->grad;
    return home.tier == FO_TIER_HOST ? home.node : FO_ANY_NODE;
}

static void after_loading(fo_job *job)
{
    if (job->loan.must_fill && job->rc == 0)
        fo_commons_filled(job->services->commons, &job->loan);
    /* A fetch must not queue behind Adam for a worker that it has no use for. */
    if (only_moves_weight(job->order) && start_transfers(job, true, stored))
        return;
    job->task = (fo_request){.done = compute_and_store, .context = job};
    fo_workers_submit(job->services->workers, node_of(job), &job->task);
}

static void loaded(void *job, int rc, const char *error)
{
    if (transfer_ended(job, rc, error))
        after_loading(job);
}

/* A swapped weight that others fetch too goes through their common cache, where it has a place. */
static void borrow_place(fo_job *job)
{
    const fo_order *order = job->order;
    fo_operand *weight = &job->operands[FO_WEIGHT];
    if (!job->services->commons || order->action != FO_FETCH || job->rc < 0 || !job->count ||
        weight->from.tier != FO_TIER_SWAP)
        return;
    job->loan =
        fo_commons_borrow(job->services->commons, order->first_chunk + job->chunk, order->version);
    if (!job->loan.memory)
        return;
    weight->buffer = job->loan.memory;
    if (!job->loan.must_fill)
        weight->from.tier = FO_TIER_NONE;
}

void fo_job_start(fo_job *job)
{
    atomic_flag_clear(&job->failed);
    lay_out(job);
    borrow_place(job);
    if (job->loan.must_wait) {
        atomic_store(&job->pending, 1);
        job->loan.watch.request = (fo_request){.done = loaded, .context = job};
        fo_commons_submit(job->services->commons, &job->loan.watch);
    } else if (!start_transfers(job, false, loaded)) {
        after_loading(job);
    }
}
