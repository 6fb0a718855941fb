#include "pipeline/scheduler.h"

#include <errno.h>

#include "base/report.h"

static void retire(fo_pipeline *pipeline, fo_op *op);

void fo_note_failure(fo_pipeline *pipeline, const fo_track *track, int rc, const char *error)
{
    if (rc == 0 || pipeline->rc < 0)
        return;
    if (rc == -ETIMEDOUT || rc == -EAGAIN) /* From a pipeline, these two mean "call again". */
        rc = -EIO;
    const char *name = track && pipeline->names ? pipeline->names[track - pipeline->tracks] : NULL;
    pipeline->rc = name ? fo_fail(&pipeline->failure, rc, "%.100s: %s", name, error)
                        : fo_fail(&pipeline->failure, rc, "%s", error);
    if (pipeline->services.commons)
        fo_commons_give_up(pipeline->services.commons);
}

static void followed(void *context, int rc, const char *error)
{
    fo_op *op = context;
    fo_pipeline *pipeline = op->track->pipeline;
    pthread_mutex_lock(&pipeline->lock);
    fo_note_failure(pipeline, NULL, rc, error);
    retire(pipeline, op);
    fo_dispatch(pipeline);
    pthread_mutex_unlock(&pipeline->lock);
}

static size_t lane_of(const fo_order *order)
{
    if (fo_order_only_moves(order))
        return FO_LANE_FETCH;
    if (order->on_device)
        return order->stream_count ? FO_LANE_STREAM : FO_LANE_DEVICE;
    if (order->action == FO_UPDATE || order->action == FO_READ_AHEAD)
        return fo_order_uses_swap(order) ? FO_LANE_DISK_UPDATE : FO_LANE_UPDATE;
    return FO_LANE_GRAD;
}

/* Versions stay out of the lanes: two members whose lanes were full of waits for each other would
 * never publish. The recursion is as deep as one track's queue. */
static void make_ready(fo_pipeline *pipeline, fo_op *op) // NOLINT(misc-no-recursion)
{
    fo_commons *commons = pipeline->services.commons;
    fo_track *track = op->track;
    const fo_order *order = &op->order;
    if (order->action != FO_PUBLISH && order->action != FO_FOLLOW) {
        fo_queue_push(&pipeline->lanes[lane_of(order)].ready, &op->link);
    } else if (pipeline->rc < 0) {
        retire(pipeline, op);
    } else if (order->action == FO_PUBLISH) {
        fo_commons_publish(commons, order->index, order->version);
        retire(pipeline, op);
    } else {
        track->watch = fo_commons_version_watch(commons, order->index, order->version,
                                                (unsigned)order->address);
        track->watch.request = (fo_request){.done = followed, .context = op};
        fo_commons_submit(commons, &track->watch);
    }
}

void fo_schedule(fo_pipeline *pipeline, fo_track *track, fo_order order, fo_shared_fence *fence,
                 size_t job_limit)
{
    track->version += order.action == FO_PUBLISH || order.action == FO_FOLLOW;
    order.tensor = &track->tensor;
    order.sums = track->sums;
    order.index = (uint32_t)(track - pipeline->tracks);
    order.version = track->version;
    order.first_chunk = track->first_chunk;
    if (fence) {
        order.fence = &fence->fence;
        fence->users++;
    }
    fo_op *op = &track->ops[track->submitted % FO_OPS_PER_TENSOR];
    *op = (fo_op){.order = order,
                  .track = track,
                  .fence = fence,
                  .epoch = pipeline->read_ahead_epoch,
                  .job_count = fo_min(fo_order_job_count(&order), job_limit),
                  .staged = fo_order_needs_staging(&order)};
    pipeline->open_ops++;
    if (track->submitted++ == track->retired)
        make_ready(pipeline, op);
}

static void retire(fo_pipeline *pipeline, fo_op *op) // NOLINT(misc-no-recursion)
{
    if (op->fence && --op->fence->users == 0)
        fo_queue_push_front(&pipeline->idle_fences, &op->fence->link);
    fo_track *track = op->track;
    pipeline->open_ops--;
    if (++track->retired < track->submitted)
        make_ready(pipeline, &track->ops[track->retired % FO_OPS_PER_TENSOR]);
    else
        pthread_cond_broadcast(&pipeline->retired);
}

static fo_buffer *unpark(fo_chunk *chunk)
{
    fo_buffer *buffer = chunk->read_ahead;
    chunk->read_ahead = NULL;
    buffer->parked_at = NULL;
    return buffer;
}

void fo_drop_read_ahead(fo_pipeline *pipeline)
{
    pipeline->read_ahead_epoch++;
    for (size_t i = 0; i < pipeline->buffer_count; i++)
        if (pipeline->buffers[i].parked_at)
            fo_queue_push(&pipeline->idle_buffers, &unpark(pipeline->buffers[i].parked_at)->link);
}

static void job_finished(void *context, int rc, const char *error)
{
    fo_run *run = context;
    fo_pipeline *pipeline = run->pipeline;
    pthread_mutex_lock(&pipeline->lock);
    fo_note_failure(pipeline, run->op->track, rc, error);

    fo_op *op = run->op;
    fo_chunk *chunk = &op->track->chunks[run->job.chunk];
    if (run->buffer) {
        run->lane->buffers_held--;
        if (op->order.action == FO_READ_AHEAD && op->epoch == pipeline->read_ahead_epoch) {
            chunk->read_ahead = run->buffer;
            run->buffer->parked_at = chunk;
        } else { /* To the front: it may still be in the CPU's cache. */
            fo_queue_push_front(&pipeline->idle_buffers, &run->buffer->link);
        }
    }
    fo_queue_push(&run->lane->idle_runs, &run->link);
    if (++op->finished == op->job_count)
        retire(pipeline, op);
    fo_dispatch(pipeline);
    pthread_mutex_unlock(&pipeline->lock);
}

static bool next_was_read_ahead(const fo_op *op)
{
    return op->order.action == FO_UPDATE && op->track->chunks[op->started].read_ahead;
}

static bool can_start(const fo_pipeline *pipeline, const fo_lane *lane)
{
    if (!lane->ready.head || !lane->idle_runs.head)
        return false;
    const fo_op *op = FO_CONTAINER_OF(lane->ready.head, fo_op, link);
    return !op->staged || pipeline->idle_buffers.head || next_was_read_ahead(op);
}

/* A job takes its one buffer before it starts and never asks for more, so none can deadlock. */
static void start_next(fo_pipeline *pipeline, fo_lane *lane)
{
    fo_op *op = FO_CONTAINER_OF(lane->ready.head, fo_op, link);
    bool read_ahead = next_was_read_ahead(op);
    fo_buffer *buffer = NULL;
    if (read_ahead)
        buffer = unpark(&op->track->chunks[op->started]);
    else if (op->staged)
        buffer = FO_CONTAINER_OF(fo_queue_pop(&pipeline->idle_buffers), fo_buffer, link);
    lane->buffers_held += buffer != NULL;

    fo_run *run = FO_CONTAINER_OF(fo_queue_pop(&lane->idle_runs), fo_run, link);
    *run = (fo_run){.job = {.finished = {.done = job_finished, .context = run},
                            .services = &pipeline->services,
                            .order = &op->order,
                            .chunk = op->started,
                            .stream_address = run->job.stream_address,
                            .staging = buffer ? buffer->memory : NULL,
                            .read_ahead = read_ahead,
                            .rc = pipeline->rc},
                    .pipeline = pipeline,
                    .lane = lane,
                    .op = op,
                    .buffer = buffer};
    if (++op->started == op->job_count)
        fo_queue_pop(&lane->ready);
    fo_job_start(&run->job);
}

/* The lane with the fewest buffers goes next. The disk holds its buffers far longer than the link
 * does, and would otherwise end up with all of them. */
void fo_dispatch(fo_pipeline *pipeline)
{
    for (;;) {
        fo_lane *poorest = NULL;
        for (fo_lane *lane = pipeline->lanes; lane < pipeline->lanes + FO_LANE_COUNT; lane++)
            if (can_start(pipeline, lane) &&
                (!poorest || lane->buffers_held < poorest->buffers_held))
                poorest = lane;
        if (!poorest)
            return;
        start_next(pipeline, poorest);
    }
}
