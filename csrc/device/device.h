#ifndef FO_DEVICE_DEVICE_H
#define FO_DEVICE_DEVICE_H

#include "base/request.h"
#include "kernels/task.h"

/* A point in a compute stream that copies and kernels wait for. Zeroed, it can be recorded, and
 * recorded again once the work that named it is done. */
typedef struct fo_fence {
    void *event;
    uint64_t serial;
} fo_fence;

int fo_fence_record(fo_device *device, fo_fence *fence, void *stream, fo_report *report);
void fo_fence_destroy(fo_device *device, fo_fence *fence);

/* A third direction, for which `host` is the source, in this device's memory or a peer's. */
enum { FO_D2D = FO_D2H + 1 };

typedef struct fo_copy {
    fo_request request;
    uint64_t address;
    char *host;
    size_t nbytes;
    const fo_fence *fence; /* Optional. */
    /* Copies of one non-NULL family lie in one allocation on each side, so neighbours can be
     * merged. The driver refuses a copy that spans two. */
    const void *family;
} fo_copy;

/* `done` is called once the bytes have arrived. */
void fo_device_submit(fo_device *device, unsigned direction, fo_copy *copy);
/* The same with a request of its own, and wait. */
int fo_device_copy_now(fo_device *device, fo_direction direction, const fo_copy *copy,
                       fo_report *report);

/* A kernel's work on one tensor, or on a part of one. pre: it has elements. */
typedef struct fo_kernel_call {
    fo_request request;
    const fo_fence *fence; /* Optional. */
    unsigned kernel;
    fo_task task;
    double *sums; /* For a kernel that sums: mapped memory, with one for each chunk. */
} fo_kernel_call;

bool fo_device_has_kernels(const fo_device *device);

/* Run `call` on the kernels' stream, where neighbours in the queue share a launch. */
void fo_device_submit_kernel(fo_device *device, fo_kernel_call *call);
/* Queue a kernel that does not sum on the caller's own `stream`. */
int fo_device_launch(fo_device *device, unsigned kernel, const fo_task *task, void *stream,
                     fo_report *report);

/* Zeroed host memory that kernels reach at the same address. */
int fo_device_alloc_mapped(fo_device *device, void **out, size_t nbytes, fo_report *report);
void fo_device_free_mapped(fo_device *device, void *memory); /* Accepts NULL. */

#endif
