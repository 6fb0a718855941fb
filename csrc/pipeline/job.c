#include "pipeline/job.h"

#include "base/report.h"
#include "memory/workers.h"

static fo_swap *swap_of(const fo_job *job, fo_place place)
{
    return place.swap ? place.swap : job->services->swap;
}

static size_t padded_nbytes(const fo_operand *operand)
{
    return fo_round_up(operand->nbytes, FO_IO_ALIGN);
}

static fo_span begin_span(const fo_job *job, fo_activity activity)
{
    return fo_timeline_begin(job->services->timeline, activity, job->order->index);
}

static void submit_transfer(fo_job *job, fo_operand *operand, bool store, fo_request request)
{
    fo_services *services = job->services;
    fo_place place = store ? operand->to : operand->from;
    if (place.tier == FO_TIER_SWAP) {
        operand->swap = (fo_swap_request){.request = request,
                                          .write = store,
                                          .buffer = operand->buffer,
                                          .nbytes = padded_nbytes(operand),
                                          .offset = place.address};
        if (store)
            fo_swap_seal(swap_of(job, place), operand->buffer, operand->swap.nbytes, place.address);
        services->swapped_nbytes[store] += operand->swap.nbytes;
        operand->span = begin_span(job, store ? FO_SPAN_SWAP_WRITE : FO_SPAN_SWAP_READ);
        fo_swap_submit(swap_of(job, place), &operand->swap);
        return;
    }
    static const fo_activity activities[] = {FO_SPAN_H2D, FO_SPAN_D2H, FO_SPAN_D2D};
    unsigned direction = store != operand->streamed ? FO_H2D : FO_D2H;
    if (fo_order_stays_on_devices(job->order))
        direction = FO_D2D;
    bool may_merge = !operand->staged && !operand->streamed && !fo_order_only_moves(job->order);
    operand->copy = (fo_copy){.request = request,
                              .address = place.address,
                              .host = operand->buffer,
                              .nbytes = operand->nbytes,
                              .fence = operand->streamed ? NULL : job->order->fence,
                              .family = may_merge ? job->order : NULL};
    services->copied_nbytes[direction] += operand->nbytes;
    operand->span = begin_span(job, activities[direction]);
    fo_device_submit(services->device, direction, &operand->copy);
}

/* False if there is nothing to move. Otherwise `done` follows each transfer, with its operand, and
 * the job is no longer the caller's: it may be over before this returns. */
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
        submit_transfer(job, moving[i], store, (fo_request){.done = done, .context = moving[i]});
    return count > 0;
}

/* The job, if this was the last of a stage's transfers. */
static fo_job *transfer_ended(const fo_operand *operand, int rc, const char *error)
{
    fo_job *job = operand->job;
    fo_timeline_end(job->services->timeline, operand->span);
    if (rc < 0 && !atomic_flag_test_and_set(&job->failed))
        job->rc = fo_fail(&job->failure, rc, "%s", error);
    return atomic_fetch_sub(&job->pending, 1) == 1 ? job : NULL;
}

static void verify_loads(fo_job *job)
{
    for (size_t i = 0; i < FO_ARRAY_COUNT && job->rc == 0; i++) {
        const fo_operand *operand = &job->operands[i];
        if (operand->from.tier == FO_TIER_SWAP)
            job->rc = fo_swap_verify(swap_of(job, operand->from), operand->buffer,
                                     padded_nbytes(operand), operand->from.address, &job->failure);
    }
}

static void finish(fo_job *job)
{
    if (job->loan.memory)
        fo_commons_return(&job->loan);
    job->finished.done(job->finished.context, job->rc, job->rc ? job->failure.error : NULL);
}

static void stored(void *operand, int rc, const char *error)
{
    fo_job *job = transfer_ended(operand, rc, error);
    if (job)
        finish(job);
}

static void store_results(fo_job *job)
{
    if (!start_transfers(job, true, stored))
        finish(job);
}

static fo_task task_of(const fo_job *job)
{
    fo_task task = {.count = job->count,
                    .first_index = job->start,
                    .dtype = job->order->tensor->dtype,
                    .coef = job->order->coef};
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++) {
        const fo_operand *operand = &job->operands[i];
        task.arrays[i] = operand->streamed ? fo_pointer(operand->from.address) : operand->buffer;
    }
    return task;
}

static void compute_here(fo_job *job)
{
    const fo_order *order = job->order;
    /* A copy has already put a new gradient in its buffer. */
    unsigned kernel = order->kernel == FO_KERNEL_REPLACE ? FO_KERNEL_MEASURE : order->kernel;
    fo_span span = begin_span(job, order->action == FO_UPDATE ? FO_SPAN_UPDATE : FO_SPAN_GRADIENT);
    double sum_squares = job->services->kernels[kernel](task_of(job));
    if (fo_kernel_sums(kernel))
        order->sums[job->chunk] = sum_squares;
    fo_timeline_end(job->services->timeline, span);
}

static void computed_on_device(void *context, int rc, const char *error)
{
    fo_job *job = context;
    fo_timeline_end(job->services->timeline, job->span);
    if (rc < 0)
        job->rc = fo_fail(&job->failure, rc, "%s", error);
    store_results(job);
}

static void compute_on_device(fo_job *job)
{
    const fo_order *order = job->order;
    job->call = (fo_kernel_call){.request = {.done = computed_on_device, .context = job},
                                 .fence = order->fence,
                                 .kernel = order->kernel,
                                 .task = task_of(job),
                                 .sums = order->sums + job->chunk};
    job->span = begin_span(job, FO_SPAN_KERNEL);
    fo_device_submit_kernel(job->services->device, &job->call);
}

static void compute_and_store(void *context, int rc, const char *error)
{
    (void)rc, (void)error;
    fo_job *job = context;
    const fo_order *order = job->order;
    verify_loads(job);
    if (job->rc == 0 && !fo_order_only_moves(order) && order->action != FO_READ_AHEAD)
        compute_here(job);
    store_results(job);
}

/* The node with most of the job's bytes. */
static int node_of(const fo_job *job)
{
    const fo_tensor *tensor = job->order->tensor;
    bool uses_state = job->order->action == FO_UPDATE && fo_tensor_has(tensor, FO_STATE);
    fo_place place = tensor->places[uses_state ? FO_STATE : FO_GRAD];
    return place.tier == FO_TIER_HOST ? place.node : FO_ANY_NODE;
}

/* `may_finish` is false under the scheduler's lock, which the end of a job takes. */
static void after_loading(fo_job *job, bool may_finish)
{
    if (job->order->on_device && job->rc == 0) {
        compute_on_device(job);
        return;
    }
    /* A mere move must not queue behind an update for a worker that it has little use for. */
    if (fo_order_only_moves(job->order)) {
        verify_loads(job);
        if (job->loan.must_fill && job->rc == 0)
            fo_commons_filled(job->services->commons, &job->loan);
        if (start_transfers(job, true, stored))
            return;
        if (may_finish) {
            finish(job);
            return;
        }
    }
    job->task = (fo_request){.done = compute_and_store, .context = job};
    fo_workers_submit(job->services->workers, node_of(job), &job->task);
}

static void loaded(void *operand, int rc, const char *error)
{
    fo_job *job = transfer_ended(operand, rc, error);
    if (job)
        after_loading(job, true);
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
    fo_job_lay_out(job);
    borrow_place(job);
    if (job->loan.must_wait) {
        atomic_store(&job->pending, 1);
        fo_operand *weight = &job->operands[FO_WEIGHT];
        weight->span = begin_span(job, FO_SPAN_SWAP_READ); /* Another member's, for both. */
        job->loan.watch.request = (fo_request){.done = loaded, .context = weight};
        fo_commons_submit(job->services->commons, &job->loan.watch);
    } else if (!start_transfers(job, false, loaded)) {
        after_loading(job, false);
    }
}
