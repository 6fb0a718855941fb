/* The pipeline's public calls: check, fence, schedule, wait. */
#include <errno.h>
#include <math.h>
#include <time.h>

#include "base/report.h"
#include "pipeline/scheduler.h"

static int check_health(const fo_pipeline *pipeline, fo_report *report)
{
    return pipeline->rc < 0 ? fo_fail(report, pipeline->rc, "%s", pipeline->failure.error) : 0;
}

static int check_index(const fo_pipeline *pipeline, size_t index, fo_report *report)
{
    if (index < pipeline->track_count)
        return 0;
    return fo_fail(report, -EINVAL, "there is no tensor %zu: the pipeline has %zu", index,
                   pipeline->track_count);
}

static bool has_arrays_for(const fo_tensor *tensor, fo_action action)
{
    if (action != FO_UPDATE)
        return (action != FO_PUT_GRAD && action != FO_MEASURE_GRAD) ||
               fo_tensor_has(tensor, FO_GRAD);
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++)
        if (fo_update_needs(tensor->dtype, tensor->rule, i) && !fo_tensor_has(tensor, i))
            return false;
    return tensor->rule != NULL;
}

static int admit(fo_pipeline *pipeline, fo_action action, const size_t *tensors, size_t count,
                 fo_report *report)
{
    int rc = check_health(pipeline, report);
    pipeline->call_count++;
    for (size_t i = 0; rc == 0 && i < count; i++) {
        rc = check_index(pipeline, tensors[i], report);
        if (rc < 0)
            break;
        fo_track *track = &pipeline->tracks[tensors[i]];
        if (track->named_in_call == pipeline->call_count)
            rc = fo_fail(report, -EINVAL, "tensor %zu is named twice", tensors[i]);
        else if (!has_arrays_for(&track->tensor, action))
            rc = fo_fail(report, -EINVAL, "tensor %zu is not trained, or lacks an array for that",
                         tensors[i]);
        else if (track->submitted - track->retired == FO_OPS_PER_TENSOR)
            rc = fo_fail(report, -EAGAIN, "tensor %zu has too much work queued; wait", tensors[i]);
        track->named_in_call = pipeline->call_count;
    }
    return rc;
}

static int record_fence(fo_pipeline *pipeline, fo_shared_fence **out, void *stream,
                        fo_report *report)
{
    /* There is a fence for every operation that can be open, so one is idle. */
    *out = FO_CONTAINER_OF(pipeline->idle_fences.head, fo_shared_fence, link);
    int rc = fo_fence_record(pipeline->services.device, &(*out)->fence, stream, report);
    if (rc == 0)
        fo_queue_pop(&pipeline->idle_fences);
    return rc;
}

/* The arguments of a call. Each list has an entry for each tensor, or is NULL if it has no use. */
typedef struct call {
    fo_action action;
    const size_t *tensors;
    size_t count;
    const uint64_t *addresses, *counts;
    const fo_step *steps;
    void *stream;
} call;

static int make_order(fo_order *out, const fo_pipeline *pipeline, const call *c, size_t i,
                      fo_report *report)
{
    const fo_tensor *tensor = &pipeline->tracks[c->tensors[i]].tensor;
    *out = (fo_order){.action = c->action, .tensor = tensor, .kernel = FO_KERNEL_MEASURE};
    if (c->action == FO_MEASURE_GRAD)
        return 0;
    if (c->steps) {
        out->kernel = fo_rule_kernel(tensor->rule);
        return fo_coef_make(&out->coef, tensor->rule, &c->steps[i], report);
    }
    if (!c->addresses || (!c->addresses[i] && tensor->count) ||
        (c->action == FO_PUT_GRAD && !c->counts))
        return fo_fail(report, -EINVAL, "tensor %zu was given a null address, count or step",
                       c->tensors[i]);
    out->address = c->addresses[i];
    if (c->counts)
        out->kernel = fo_sum_kernel(tensor->dtype, c->counts[i]);
    if (out->kernel >= FO_KERNEL_START_CARRY && !fo_tensor_has(tensor, FO_CARRY))
        return fo_fail(report, -EINVAL, "tensor %zu needs a carry to sum more than %u gradients",
                       c->tensors[i], (unsigned)fo_plain_sum_limit(tensor->dtype));
    return 0;
}

static int submit_locked(fo_pipeline *pipeline, const call *c, fo_report *report)
{
    fo_order order;
    int rc = admit(pipeline, c->action, c->tensors, c->count, report);
    for (size_t i = 0; rc == 0 && i < c->count; i++)
        rc = make_order(&order, pipeline, c, i, report);
    if (rc < 0 || c->count == 0)
        return rc;

    fo_shared_fence *fence = NULL;
    rc = record_fence(pipeline, &fence, c->stream, report);
    if (rc < 0)
        return rc;
    for (size_t i = 0; i < c->count; i++) {
        make_order(&order, pipeline, c, i, NULL);
        fo_order_choose_processor(&order, &pipeline->services);
        fo_schedule(pipeline, &pipeline->tracks[c->tensors[i]], order, fence, SIZE_MAX);
    }
    fo_dispatch(pipeline);
    return 0;
}

static int submit(fo_pipeline *pipeline, call c, fo_report *report)
{
    pthread_mutex_lock(&pipeline->lock);
    int rc = submit_locked(pipeline, &c, report);
    pthread_mutex_unlock(&pipeline->lock);
    return rc;
}

int fo_pipeline_fetch(fo_pipeline *pipeline, const size_t *tensors, const uint64_t *addresses,
                      size_t count, void *stream, fo_report *report)
{
    return submit(pipeline,
                  (call){FO_FETCH, tensors, count, .addresses = addresses, .stream = stream},
                  report);
}

int fo_pipeline_put_weight(fo_pipeline *pipeline, const size_t *tensors, const uint64_t *addresses,
                           size_t count, void *stream, fo_report *report)
{
    return submit(pipeline,
                  (call){FO_PUT_WEIGHT, tensors, count, .addresses = addresses, .stream = stream},
                  report);
}

int fo_pipeline_put_grads(fo_pipeline *pipeline, const size_t *tensors, const uint64_t *addresses,
                          const uint64_t *counts, size_t count, void *stream, fo_report *report)
{
    return submit(pipeline,
                  (call){FO_PUT_GRAD, tensors, count, addresses, counts, .stream = stream}, report);
}

int fo_pipeline_measure_grads(fo_pipeline *pipeline, const size_t *tensors, size_t count,
                              void *stream, fo_report *report)
{
    return submit(pipeline, (call){FO_MEASURE_GRAD, tensors, count, .stream = stream}, report);
}

int fo_pipeline_update(fo_pipeline *pipeline, const size_t *tensors, const fo_step *steps,
                       size_t count, void *stream, fo_report *report)
{
    return submit(pipeline, (call){FO_UPDATE, tensors, count, .steps = steps, .stream = stream},
                  report);
}

int fo_pipeline_read_ahead(fo_pipeline *pipeline, const size_t *tensors, size_t count,
                           fo_report *report)
{
    pthread_mutex_lock(&pipeline->lock);
    int rc = admit(pipeline, FO_READ_AHEAD, tensors, count, report);
    if (rc == 0) {
        fo_drop_read_ahead(pipeline);
        size_t room = pipeline->buffer_count / 2;
        for (size_t i = 0; room && i < count; i++) {
            fo_track *track = &pipeline->tracks[tensors[i]];
            if (!fo_tensor_has_swapped_state(&track->tensor))
                continue;
            fo_schedule(pipeline, track, (fo_order){.action = FO_READ_AHEAD}, NULL, room);
            room -= fo_min(room, fo_tensor_chunk_count(&track->tensor));
        }
        fo_dispatch(pipeline);
    }
    pthread_mutex_unlock(&pipeline->lock);
    return rc;
}

static int check_writers(const fo_pipeline *pipeline, const uint64_t *writers, size_t count,
                         fo_report *report)
{
    for (size_t i = 0; i < count; i++)
        if (!writers || writers[i] >= pipeline->member_count || writers[i] == pipeline->member)
            return fo_fail(report, -EINVAL, "writer %zu is not another of the %u members", i,
                           pipeline->member_count);
    return 0;
}

static int submit_versions(fo_pipeline *pipeline, fo_action action, const size_t *tensors,
                           const uint64_t *writers, size_t count, fo_report *report)
{
    if (!pipeline->services.commons)
        return fo_fail(report, -EINVAL, "the pipeline has no commons, so its weights are its own");
    int rc = action == FO_FOLLOW ? check_writers(pipeline, writers, count, report) : 0;
    if (rc < 0)
        return rc;
    pthread_mutex_lock(&pipeline->lock);
    rc = admit(pipeline, action, tensors, count, report);
    for (size_t i = 0; rc == 0 && i < count; i++)
        fo_schedule(pipeline, &pipeline->tracks[tensors[i]],
                    (fo_order){.action = action, .address = writers ? writers[i] : 0}, NULL, 0);
    pthread_mutex_unlock(&pipeline->lock);
    return rc;
}

int fo_pipeline_publish(fo_pipeline *pipeline, const size_t *tensors, size_t count,
                        fo_report *report)
{
    return submit_versions(pipeline, FO_PUBLISH, tensors, NULL, count, report);
}

int fo_pipeline_follow(fo_pipeline *pipeline, const size_t *tensors, const uint64_t *writers,
                       size_t count, fo_report *report)
{
    return submit_versions(pipeline, FO_FOLLOW, tensors, writers, count, report);
}

void fo_pipeline_abandon(fo_pipeline *pipeline, const char *reason)
{
    pthread_mutex_lock(&pipeline->lock);
    fo_note_failure(pipeline, NULL, -ECANCELED, reason);
    pthread_mutex_unlock(&pipeline->lock);
}

static bool is_busy(const fo_pipeline *pipeline, const size_t *tensors, size_t count)
{
    if (!tensors)
        return pipeline->open_ops > 0;
    for (size_t i = 0; i < count; i++)
        if (pipeline->tracks[tensors[i]].retired != pipeline->tracks[tensors[i]].submitted)
            return true;
    return false;
}

int fo_pipeline_wait(fo_pipeline *pipeline, const size_t *tensors, size_t count, int timeout_ms,
                     fo_report *report)
{
    int rc = 0;
    for (size_t i = 0; rc == 0 && tensors && i < count; i++)
        rc = check_index(pipeline, tensors[i], report);
    struct timespec deadline = fo_time_after(CLOCK_MONOTONIC, timeout_ms > 0 ? timeout_ms : 0);
    pthread_mutex_lock(&pipeline->lock);
    while (rc == 0 && is_busy(pipeline, tensors, count)) {
        if (timeout_ms < 0)
            pthread_cond_wait(&pipeline->retired, &pipeline->lock);
        else if (timeout_ms == 0 ||
                 pthread_cond_timedwait(&pipeline->retired, &pipeline->lock, &deadline) != 0)
            rc = fo_fail(report, -ETIMEDOUT, "work is still in flight");
    }
    if (rc == 0)
        rc = check_health(pipeline, report);
    pthread_mutex_unlock(&pipeline->lock);
    return rc;
}

double fo_pipeline_grad_sum_squares(fo_pipeline *pipeline, size_t tensor)
{
    if (check_index(pipeline, tensor, NULL) < 0)
        return NAN;
    const fo_track *track = &pipeline->tracks[tensor];
    double total = 0;
    pthread_mutex_lock(&pipeline->lock);
    for (size_t i = 0; i < fo_tensor_chunk_count(&track->tensor); i++)
        total += track->sums[i];
    pthread_mutex_unlock(&pipeline->lock);
    return total;
}

fo_traffic fo_pipeline_traffic(fo_pipeline *pipeline)
{
    fo_services *services = &pipeline->services;
    return (fo_traffic){.h2d_nbytes = services->copied_nbytes[FO_H2D],
                        .d2h_nbytes = services->copied_nbytes[FO_D2H],
                        .swap_read_nbytes = services->swapped_nbytes[0],
                        .swap_write_nbytes = services->swapped_nbytes[1],
                        .d2d_nbytes = services->copied_nbytes[FO_D2D]};
}

size_t fo_pipeline_take_spans(fo_pipeline *pipeline, fo_span *out, size_t capacity,
                              uint64_t *lost_count)
{
    return fo_timeline_take(&pipeline->timeline, out, capacity, lost_count);
}

void fo_pipeline_stop_recording(fo_pipeline *pipeline)
{
    atomic_store(&pipeline->timeline.is_on, false);
}
