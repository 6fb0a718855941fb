/* Checking a pipeline's options and places, and allocating all it will need, so that a step
 * allocates nothing. */
#include <errno.h>
#include <time.h>

#include "base/os.h"
#include "base/report.h"
#include "pipeline/scheduler.h"

#define MAX_COUNT (UINT64_C(1) << 48)
/* A piece is on its way in, being updated or on its way out, and each stage has a queue. */
#define STREAM_BUFFERS 8

static bool place_is_valid(fo_place place, uint64_t nbytes, const fo_swap *swap)
{
    if (place.tier != FO_TIER_SWAP)
        return (unsigned)place.tier < FO_TIER_SWAP &&
               (place.tier == FO_TIER_NONE || place.address || !nbytes);
    swap = place.swap ? place.swap : swap;
    return swap && fo_space_check_range(fo_swap_space(swap), NULL, fo_round_up(nbytes, FO_IO_ALIGN),
                                        place.address, NULL) == 0;
}

static const char *fault_of(const fo_tensor *t, const fo_swap *swap)
{
    if ((unsigned)t->dtype > FO_BYTES || t->count > MAX_COUNT)
        return "its dtype or count is out of range";
    if (t->rule && !fo_rule_is_known(t->rule))
        return "its rule is not one from fo_rule_named()";
    if (!fo_tensor_has(t, FO_WEIGHT) ||
        (t->dtype == FO_BYTES && (t->rule || fo_tensor_has(t, FO_GRAD))))
        return "it needs a weight, and a floating-point one if it has a gradient or a rule";
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++) {
        bool may_have = fo_tensor_nbytes(t, i, 1) > 0;
        if (fo_tensor_has(t, i) && !may_have)
            return "only 16 bits have a low half or a carry, and only a rule has state";
        if (i > FO_STATE && may_have && fo_tensor_has(t, i) != fo_tensor_has(t, FO_STATE))
            return "a rule's state is given whole or not at all";
        if (!place_is_valid(t->places[i], fo_tensor_nbytes(t, i, t->count), swap))
            return "a place is null, or is misaligned or out of range in swap";
    }
    return NULL;
}

static int check_options(const fo_pipeline_options *options, fo_report *report)
{
    if (!options->workers || !options->device || !options->staging)
        return fo_fail(report, -EINVAL, "a pipeline needs workers, a device and a staging pool");
    for (size_t i = 0; i < options->tensor_count; i++) {
        const fo_tensor *tensor = &options->tensors[i];
        const char *fault = fault_of(tensor, options->swap);
        if (fault)
            return fo_fail(report, -EINVAL, "tensor %zu cannot be used: %s", i, fault);
        if (fo_pool_nbytes(options->staging) < fo_staging_nbytes(tensor->count))
            return fo_fail(report, -EINVAL, "the staging pool has %zu bytes; tensor %zu needs %zu",
                           fo_pool_nbytes(options->staging), i, fo_staging_nbytes(tensor->count));
    }
    return 0;
}

static void release(fo_pipeline *pipeline)
{
    fo_device_free_mapped(pipeline->services.device, pipeline->sums);
    fo_os_free(pipeline->timeline.spans);
    fo_os_free(pipeline->runs);
    fo_os_free(pipeline->chunks);
    fo_os_free(pipeline->fences);
    fo_os_free(pipeline->buffers);
    fo_os_free(pipeline->tracks);
    fo_os_free(pipeline);
}

static bool allocate(fo_pipeline *pipeline, const fo_pipeline_options *options)
{
    size_t chunk_count = 0;
    size_t buffer_nbytes = fo_staging_nbytes(0);
    for (size_t i = 0; i < options->tensor_count; i++) {
        chunk_count += fo_tensor_chunk_count(&options->tensors[i]);
        buffer_nbytes = fo_max(buffer_nbytes, fo_staging_nbytes(options->tensors[i].count));
    }
    /* Enough to keep the workers fed, yet few enough that urgent work soon reaches them. */
    size_t runs_per_lane = fo_max(64, 4 * (size_t)fo_workers_count(options->workers));

    pipeline->track_count = options->tensor_count;
    pipeline->buffer_count = fo_pool_nbytes(options->staging) / buffer_nbytes;
    pipeline->fence_count = options->tensor_count * FO_OPS_PER_TENSOR;
    pipeline->tracks = fo_os_calloc(pipeline->track_count, sizeof(fo_track));
    pipeline->buffers = fo_os_calloc(pipeline->buffer_count, sizeof(fo_buffer));
    pipeline->fences = fo_os_calloc(pipeline->fence_count, sizeof(fo_shared_fence));
    pipeline->chunks = fo_os_calloc(chunk_count, sizeof(fo_chunk));
    pipeline->runs = fo_os_calloc(FO_LANE_COUNT * runs_per_lane, sizeof(fo_run));
    if (!pipeline->tracks || !pipeline->buffers || !pipeline->fences || !pipeline->chunks ||
        !pipeline->runs || !fo_timeline_init(&pipeline->timeline, options->span_capacity))
        return false;

    fo_chunk *chunks = pipeline->chunks;
    uint64_t swapped_chunk_count = 0;
    for (size_t i = 0; i < pipeline->track_count; i++) {
        const fo_tensor *tensor = &options->tensors[i];
        pipeline->tracks[i] = (fo_track){.tensor = *tensor,
                                         .chunks = chunks,
                                         .first_chunk = swapped_chunk_count,
                                         .pipeline = pipeline};
        chunks += fo_tensor_chunk_count(tensor);
        if (tensor->places[FO_WEIGHT].tier == FO_TIER_SWAP)
            swapped_chunk_count += fo_tensor_chunk_count(tensor);
    }
    for (size_t i = 0; i < pipeline->buffer_count; i++) {
        pipeline->buffers[i].memory = (char *)fo_pool_base(options->staging) + i * buffer_nbytes;
        fo_queue_push(&pipeline->idle_buffers, &pipeline->buffers[i].link);
    }
    for (size_t i = 0; i < pipeline->fence_count; i++)
        fo_queue_push(&pipeline->idle_fences, &pipeline->fences[i].link);
    fo_run *run = pipeline->runs;
    for (size_t i = 0; i < FO_LANE_STREAM * runs_per_lane; i++)
        fo_queue_push(&pipeline->lanes[i % FO_LANE_STREAM].idle_runs, &run++->link);
    size_t stream_count = fo_min(options->stream_nbytes / buffer_nbytes, STREAM_BUFFERS);
    for (size_t i = 0; i < stream_count; i++, run++) {
        size_t each = options->stream_nbytes / stream_count / FO_IO_ALIGN * FO_IO_ALIGN;
        pipeline->services.stream_nbytes = each;
        run->job.stream_address = options->stream_address + i * each;
        fo_queue_push(&pipeline->lanes[FO_LANE_STREAM].idle_runs, &run->link);
    }
    return true;
}

static int allocate_sums(fo_pipeline *pipeline, fo_report *report)
{
    size_t count = 1;
    for (size_t i = 0; i < pipeline->track_count; i++)
        count += fo_tensor_chunk_count(&pipeline->tracks[i].tensor);
    int rc = fo_device_alloc_mapped(pipeline->services.device, (void **)&pipeline->sums,
                                    count * sizeof(double), report);
    for (size_t i = 0; rc == 0 && i < pipeline->track_count; i++)
        pipeline->tracks[i].sums = pipeline->sums + (pipeline->tracks[i].chunks - pipeline->chunks);
    return rc;
}

static size_t largest_swapped_chunk(const fo_pipeline_options *options)
{
    size_t nbytes = 0;
    for (size_t i = 0; i < options->tensor_count; i++) {
        const fo_tensor *t = &options->tensors[i];
        if (t->places[FO_WEIGHT].tier == FO_TIER_SWAP)
            nbytes =
                fo_max(nbytes, fo_tensor_nbytes(t, FO_WEIGHT, fo_min(t->count, FO_CHUNK_COUNT)));
    }
    return fo_round_up(nbytes, FO_IO_ALIGN);
}

int fo_pipeline_create(fo_pipeline **out, const fo_pipeline_options *options, fo_report *report)
{
    const fo_kernel *kernels = NULL;
    int rc = check_options(options, report);
    if (rc == 0)
        rc = fo_kernels_select(&kernels, options->isa, report);
    if (rc < 0)
        return rc;
    fo_pipeline *pipeline = fo_os_calloc(1, sizeof *pipeline);
    if (!pipeline || !allocate(pipeline, options)) {
        if (pipeline)
            release(pipeline);
        return fo_fail_no_memory(report, "a pipeline of %zu tensors", options->tensor_count);
    }
    pipeline->services.device = options->device;
    rc = allocate_sums(pipeline, report);
    if (rc == 0 && options->commons)
        rc = fo_commons_join(&pipeline->services.commons, options, largest_swapped_chunk(options),
                             report);
    if (rc < 0) {
        release(pipeline);
        return rc;
    }
    pipeline->names = options->names;
    pipeline->member = options->member;
    pipeline->member_count = options->member_count;
    pipeline->services.workers = options->workers;
    pipeline->services.staging = options->staging;
    pipeline->services.swap = options->swap;
    pipeline->services.kernels = kernels;
    pipeline->services.timeline = &pipeline->timeline;

    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&pipeline->retired, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&pipeline->lock, NULL);
    *out = pipeline;
    return 0;
}

static const char *fault_of_move(const fo_pipeline *pipeline, const fo_tensor *from,
                                 const fo_tensor *to)
{
    if (to->dtype != from->dtype || to->count != from->count)
        return "its dtype and count must stay";
    if (pipeline->services.commons &&
        (to->places[FO_WEIGHT].tier != from->places[FO_WEIGHT].tier ||
         to->places[FO_WEIGHT].address != from->places[FO_WEIGHT].address ||
         to->places[FO_WEIGHT].swap != from->places[FO_WEIGHT].swap))
        return "its weight is shared";
    return fault_of(to, pipeline->services.swap);
}

int fo_pipeline_relocate(fo_pipeline *pipeline, size_t tensor, const fo_tensor *moved,
                         fo_report *report)
{
    if (tensor >= pipeline->track_count)
        return fo_fail(report, -EINVAL, "there is no tensor %zu: the pipeline has %zu", tensor,
                       pipeline->track_count);
    fo_track *track = &pipeline->tracks[tensor];
    int rc = 0;
    pthread_mutex_lock(&pipeline->lock);
    const char *fault = fault_of_move(pipeline, &track->tensor, moved);
    if (fault) {
        rc = fo_fail(report, -EINVAL, "tensor %zu cannot move: %s", tensor, fault);
    } else if (track->retired != track->submitted) {
        rc = fo_fail(report, -EBUSY, "tensor %zu has work in flight; wait for it", tensor);
    } else {
        track->tensor = *moved;
        fo_drop_read_ahead(pipeline);
        fo_dispatch(pipeline);
    }
    pthread_mutex_unlock(&pipeline->lock);
    return rc;
}

void fo_pipeline_destroy(fo_pipeline *pipeline)
{
    if (!pipeline)
        return;
    pthread_mutex_lock(&pipeline->lock);
    while (pipeline->open_ops)
        pthread_cond_wait(&pipeline->retired, &pipeline->lock);
    pthread_mutex_unlock(&pipeline->lock);
    fo_commons_leave(pipeline->services.commons);
    for (size_t i = 0; i < pipeline->fence_count; i++)
        fo_fence_destroy(pipeline->services.device, &pipeline->fences[i].fence);
    pthread_cond_destroy(&pipeline->retired);
    pthread_mutex_destroy(&pipeline->lock);
    release(pipeline);
}
