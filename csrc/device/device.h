#ifndef FO_DEVICE_DEVICE_H
#define FO_DEVICE_DEVICE_H

#include "base/request.h"

/* A point in a compute stream that copies wait for. Zeroed, it can be recorded, and recorded again
 * once the copies that named it are done. */
typedef struct fo_fence {
    void *event;
    uint64_t serial;
} fo_fence;

int fo_fence_record(fo_device *device, fo_fence *fence, void *stream, fo_report *report);
void fo_fence_destroy(fo_device *device, fo_fence *fence);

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
void fo_device_submit(fo_device *device, fo_direction direction, fo_copy *copy);

#endif
