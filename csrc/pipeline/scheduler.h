/* What runs when. Operations on one tensor form a FIFO, and that is the only dependency. The one
 * at its head is ready: it waits in a lane, and is cut into jobs as room in the lane and staging
 * buffers come free. */
#ifndef FO_PIPELINE_SCHEDULER_H
#define FO_PIPELINE_SCHEDULER_H

#include "pipeline/job.h"

#define FO_OPS_PER_TENSOR 4

/* A fence that the operations of one call share. */
typedef struct fo_shared_fence {
    fo_link link;
    fo_fence fence;
    size_t users;
} fo_shared_fence;

typedef struct fo_op {
    fo_link link;
    fo_order order;
    struct fo_track *track;
    fo_shared_fence *fence;
    uint64_t epoch; /* Of a read-ahead. */
    size_t job_count, started, finished;
    bool staged;
} fo_op;

typedef struct fo_buffer {
    fo_link link;
    char *memory;
    struct fo_chunk *parked_at;
} fo_buffer;

typedef struct fo_chunk {
    fo_buffer *read_ahead;
} fo_chunk;

/* A tensor and the work on it. */
typedef struct fo_track {
    fo_tensor tensor;
    fo_chunk *chunks;
    double *sums;
    fo_op ops[FO_OPS_PER_TENSOR];
    size_t submitted, retired;
    uint64_t named_in_call;
    uint64_t version, first_chunk; /* As in fo_order, for the next one. */
    fo_watch watch;                /* For the operation at the head, if that follows. */
    fo_pipeline *pipeline;
} fo_track;

/* Lanes keep slow work from holding up fast work. The earlier wins a tie for a buffer. */
enum {
    FO_LANE_FETCH,
    FO_LANE_GRAD,
    FO_LANE_DISK_UPDATE,
    FO_LANE_UPDATE,
    FO_LANE_DEVICE,
    FO_LANE_STREAM, /* It has a run for each buffer on the device. */
    FO_LANE_COUNT
};

typedef struct fo_lane {
    fo_queue ready, idle_runs;
    size_t buffers_held;
} fo_lane;

typedef struct fo_run {
    fo_link link;
    fo_job job;
    fo_pipeline *pipeline;
    fo_lane *lane;
    fo_op *op;
    fo_buffer *buffer;
} fo_run;

struct fo_pipeline {
    fo_services services;
    pthread_mutex_t lock; /* Guards all below. Taken before any inbox's. */
    pthread_cond_t retired;
    fo_lane lanes[FO_LANE_COUNT];
    fo_queue idle_buffers, idle_fences;
    size_t open_ops;
    uint64_t call_count, read_ahead_epoch;
    int rc; /* The first failure, which is final. */
    fo_report failure;

    fo_timeline timeline; /* Has its own lock. */
    const char *const *names;
    size_t track_count, buffer_count, fence_count;
    unsigned member, member_count;
    fo_track *tracks;
    fo_buffer *buffers;
    fo_shared_fence *fences;
    fo_chunk *chunks;
    double *sums; /* Mapped, since the device's kernels write them too. */
    fo_run *runs;
};

/* All of these need the lock. */

/* Keep the first failure. `track` is whose work failed, or NULL. */
void fo_note_failure(fo_pipeline *pipeline, const fo_track *track, int rc, const char *error);
/* Queue `order` on `track` as at most `job_limit` jobs. pre: the track has room. */
void fo_schedule(fo_pipeline *pipeline, fo_track *track, fo_order order, fo_shared_fence *fence,
                 size_t job_limit);
/* Start every job that can start. */
void fo_dispatch(fo_pipeline *pipeline);
/* Forget what has been read ahead, or is being. */
void fo_drop_read_ahead(fo_pipeline *pipeline);

#endif
