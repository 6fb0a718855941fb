/* A job takes one piece of one operation through up to three stages: load the arrays that its
 * processor cannot reach, compute on a worker or on the device, and store them again. A worker's
 * piece is a chunk, and the device's is what its buffer holds. With nothing to stage and no worker
 * to share it with, a job takes the whole tensor. It knows of no other job. */
#ifndef FO_PIPELINE_JOB_H
#define FO_PIPELINE_JOB_H

#include <stdatomic.h>

#include "device/device.h"
#include "kernels/kernels.h"
#include "pipeline/commons.h"
#include "pipeline/timeline.h"
#include "swap/swap.h"

typedef enum fo_action {
    FO_FETCH,
    FO_PUT_WEIGHT,
    FO_PUT_GRAD,
    FO_MEASURE_GRAD,
    FO_READ_AHEAD,
    FO_UPDATE,
    FO_PUBLISH, /* These two move nothing, and have no jobs. */
    FO_FOLLOW,
} fo_action;

/* What to do to one tensor. */
typedef struct fo_order {
    fo_action action;
    const fo_tensor *tensor;
    uint32_t index;        /* Of that tensor. */
    uint64_t address;      /* On the device: what is fetched to or put from. Or whom to follow. */
    uint64_t version;      /* Of a shared weight, once this is done. */
    uint64_t first_chunk;  /* Of a swapped weight, as the commons number them. */
    unsigned kernel;       /* For a gradient or an update. */
    bool on_device;        /* The device runs that kernel, not a worker. */
    uint64_t stream_count; /* If it is streamed there: the elements of a piece. */
    fo_coef coef;          /* For an update. */
    double *sums;          /* Of squares, for each chunk of the gradient. */
    const fo_fence *fence; /* Before which device memory must not be touched. */
} fo_order;

/* What every job of a pipeline works with. */
typedef struct fo_services {
    fo_workers *workers;
    fo_device *device;
    fo_swap *swap;
    fo_pool *staging;
    size_t stream_nbytes; /* Of each buffer on the device. */
    fo_commons *commons;  /* NULL unless weights are shared. */
    const fo_kernel *kernels;
    fo_timeline *timeline;
    _Atomic uint64_t copied_nbytes[FO_D2D + 1]; /* By direction. */
    _Atomic uint64_t swapped_nbytes[2];         /* Read, written. */
} fo_services;

/* One array of a job. `from` and `to` are FO_TIER_NONE where there is nothing to move. */
typedef struct fo_operand {
    fo_place from, to;
    char *buffer;
    size_t nbytes;
    bool staged;
    bool streamed; /* `buffer` is where it is stored, and both places are its copy on the device. */
    struct fo_job *job;
    fo_span span; /* Of the transfer in flight. */
    union {
        fo_copy copy;
        fo_swap_request swap;
    };
} fo_operand;

typedef struct fo_job {
    /* Set by the caller. `finished.done` is called as fo_request says. */
    fo_request finished;
    fo_services *services;
    const fo_order *order;
    size_t chunk;            /* The number of its piece. */
    uint64_t stream_address; /* Of its buffer, if it is streamed. */
    char *staging;           /* If fo_order_needs_staging. */
    bool read_ahead;         /* `staging` already holds what FO_READ_AHEAD loads. */
    int rc;                  /* If negative, the job only reports back. */

    size_t start, count;
    fo_operand operands[FO_ARRAY_COUNT];
    fo_loan loan;
    fo_request task;
    fo_kernel_call call;
    fo_span span; /* Of that call. */
    atomic_uint pending;
    atomic_flag failed;
    fo_report failure;
} fo_job;

uint64_t fo_tensor_nbytes(const fo_tensor *tensor, size_t array, uint64_t count);
bool fo_tensor_has(const fo_tensor *tensor, size_t array);
size_t fo_tensor_chunk_count(const fo_tensor *tensor); /* At least 1. */
bool fo_tensor_has_swapped_state(const fo_tensor *tensor);
size_t fo_order_job_count(const fo_order *order);
bool fo_order_needs_staging(const fo_order *order);
bool fo_order_uses_swap(const fo_order *order);
bool fo_order_only_moves(const fo_order *order);
bool fo_order_stays_on_devices(
    const fo_order *order); /* It moves from one to another, or itself. */
void fo_order_choose_processor(fo_order *order, const fo_services *services);
void fo_job_lay_out(fo_job *job); /* Fills in `start`, `count` and `operands`. */
void fo_job_start(fo_job *job);

#endif
