/* One thread per direction feeds its stream and reports completions. Everything that depends on a
 * copy is therefore ordered on the host, and a compute stream never waits for one of ours. */
#include "device/device.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>

#include "base/os.h"
#include "base/report.h"
#include "device/backend.h"

/* Copies go out in batches that end in one event. Large ones amortise the driver's cost per call,
 * and keeping several in flight hides the time the thread takes to wake. */
#define BATCH_NBYTES (8 * FO_MIB)
#define BATCHES_IN_FLIGHT 4

typedef struct batch {
    fo_queue copies;
    void *event;
} batch;

typedef struct channel {
    fo_device *device;
    fo_direction direction;
    fo_inbox inbox;
    pthread_t thread;
    bool started;

    /* The rest belongs to the thread. */
    batch batches[BATCHES_IN_FLIGHT];
    size_t issued, retired;
    fo_copy *next;   /* Taken from the inbox, but left for the next batch. */
    uint64_t passed; /* The serial of the fence that the stream last waited for. */
    int rc;          /* A stream that has failed stays failed. */
    fo_report failure;
} channel;

struct fo_device {
    const fo_backend_ops *ops;
    fo_backend *backend;
    fo_device_facts facts;
    int ordinal;
    _Atomic uint64_t fence_count;
    channel channels[2];
};

/* A back end gives only the cause. */
static int add_remedy(int rc, const fo_report *cause, fo_report *report)
{
    if (rc == 0)
        return 0;
    return fo_fail(report, rc,
                   "%.300s; check the GPU and its free memory with nvidia-smi, then resume from "
                   "the last checkpoint",
                   cause->error);
}

static fo_copy *peek(channel *self, bool block)
{
    if (!self->next) {
        fo_link *link = fo_inbox_take(&self->inbox, block);
        self->next = link ? FO_CONTAINER_OF(link, fo_copy, request.link) : NULL;
    }
    return self->next;
}

static bool needs_new_fence(const channel *self, const fo_copy *copy)
{
    return copy->fence && copy->fence->serial != self->passed;
}

static bool continues(const fo_copy *run, const fo_copy *copy)
{
    return run->family && run->family == copy->family && run->host + run->nbytes == copy->host &&
           run->address + run->nbytes == copy->address;
}

static void issue_run(channel *self, const fo_copy *run)
{
    fo_jitter();
    if (self->rc == 0 && run->nbytes)
        self->rc = self->device->ops->copy(self->device->backend, self->direction, run->address,
                                           run->host, run->nbytes, &self->failure);
}

/* pre: peek() has found a copy. A batch has one fence, at its start, so that no copy's completion
 * is held back by compute that only a later one depends on. */
static void issue_batch(channel *self)
{
    const fo_backend_ops *ops = self->device->ops;
    fo_backend *backend = self->device->backend;
    void *stream = ops->stream(backend, self->direction);
    batch *group = &self->batches[self->issued++ % BATCHES_IN_FLIGHT];

    fo_copy *copy = self->next;
    if (self->rc == 0 && needs_new_fence(self, copy)) {
        self->rc = ops->hold_stream(backend, stream, copy->fence->event, &self->failure);
        self->passed = copy->fence->serial;
    }
    fo_copy run = {0};
    size_t nbytes = 0;
    do {
        if (continues(&run, copy)) {
            run.nbytes += copy->nbytes;
        } else {
            issue_run(self, &run);
            run = *copy;
        }
        nbytes += copy->nbytes;
        fo_queue_push(&group->copies, &copy->request.link);
        self->next = NULL;
        copy = peek(self, false);
    } while (copy && nbytes + copy->nbytes <= BATCH_NBYTES && !needs_new_fence(self, copy));
    issue_run(self, &run);
    /* Recorded after a failure too: the copies before it still own their buffers. */
    int rc = ops->record(backend, &group->event, stream, self->rc ? NULL : &self->failure);
    self->rc = self->rc ? self->rc : rc;
}

static void retire_batch(channel *self)
{
    batch *group = &self->batches[self->retired++ % BATCHES_IN_FLIGHT];
    if (group->event) {
        int rc = self->device->ops->await(self->device->backend, group->event,
                                          self->rc ? NULL : &self->failure);
        self->rc = self->rc ? self->rc : rc;
    }
    fo_report failure;
    add_remedy(self->rc, &self->failure, &failure);
    for (fo_link *link; (link = fo_queue_pop(&group->copies));) {
        fo_request *request = FO_CONTAINER_OF(link, fo_request, link);
        request->done(request->context, self->rc, self->rc ? failure.error : NULL);
    }
}

static void *serve(void *context)
{
    channel *self = context;
    for (;;) {
        size_t in_flight = self->issued - self->retired;
        if (in_flight < BATCHES_IN_FLIGHT && peek(self, in_flight == 0))
            issue_batch(self);
        else if (in_flight)
            retire_batch(self);
        else
            return NULL;
    }
}

int fo_device_open(fo_device **out, int ordinal, fo_report *report)
{
    fo_device *device = fo_os_calloc(1, sizeof *device);
    if (!device)
        return fo_fail_no_memory(report, "the copy streams");
    device->ordinal = ordinal;
    device->ops = ordinal == FO_HOST_DEVICE ? &fo_backend_host : &fo_backend_cuda;
    fo_report cause;
    int rc = device->ops->open(&device->backend, &device->facts, ordinal, &cause);
    if (rc < 0) {
        fo_os_free(device);
        return rc == -ENODEV ? fo_fail(report, rc, "%s", cause.error)
                             : add_remedy(rc, &cause, report);
    }
    for (fo_direction direction = FO_H2D; direction <= FO_D2H; direction++) {
        channel *self = &device->channels[direction];
        self->device = device;
        self->direction = direction;
        fo_inbox_init(&self->inbox);
        rc = fo_os_thread_start(&self->thread, serve, self,
                                direction == FO_H2D ? "fo-h2d" : "fo-d2h", NULL);
        if (rc < 0) {
            fo_device_close(device);
            return fo_fail(report, rc, "cannot start a copy thread (%s); raise `ulimit -u`",
                           strerror(-rc));
        }
        self->started = true;
    }
    *out = device;
    return 0;
}

void fo_device_close(fo_device *device)
{
    if (!device)
        return;
    for (size_t i = 0; i < 2 && device->channels[i].started; i++) {
        channel *self = &device->channels[i];
        fo_inbox_close(&self->inbox);
        fo_os_thread_join(self->thread);
        for (size_t k = 0; k < BATCHES_IN_FLIGHT; k++)
            device->ops->forget(device->backend, self->batches[k].event);
    }
    device->ops->close(device->backend);
    fo_os_free(device);
}

const char *fo_device_name(const fo_device *device)
{
    return device->facts.name;
}

int fo_device_ordinal(const fo_device *device)
{
    return device->ordinal;
}

int fo_device_node(const fo_device *device)
{
    return device->facts.node;
}

bool fo_device_pin(fo_device *device, fo_pool *pool, fo_report *report)
{
    fo_report cause = {0};
    if (device->ops->pin(device->backend, fo_pool_base(pool), fo_pool_nbytes(pool), &cause) == 0)
        return true;
    fo_report_fallback(report, "some host memory is not pinned, so copies are slower: %s",
                       cause.error);
    return false;
}

void fo_device_unpin(fo_device *device, fo_pool *pool)
{
    device->ops->unpin(device->backend, fo_pool_base(pool));
}

int fo_device_alloc(fo_device *device, uint64_t *out, size_t nbytes, fo_report *report)
{
    return device->ops->alloc(device->backend, out, nbytes, report);
}

void fo_device_free(fo_device *device, uint64_t address)
{
    device->ops->free(device->backend, address);
}

int fo_fence_record(fo_device *device, fo_fence *fence, void *stream, fo_report *report)
{
    fence->serial = atomic_fetch_add(&device->fence_count, 1) + 1;
    fo_report cause;
    return add_remedy(device->ops->record(device->backend, &fence->event, stream, &cause), &cause,
                      report);
}

void fo_fence_destroy(fo_device *device, fo_fence *fence)
{
    device->ops->forget(device->backend, fence->event);
}

void fo_device_submit(fo_device *device, fo_direction direction, fo_copy *copy)
{
    fo_inbox_put(&device->channels[direction].inbox, &copy->request.link);
}

int fo_device_copy(fo_device *device, fo_direction direction, uint64_t address, void *host,
                   size_t nbytes, fo_report *report)
{
    if (direction != FO_H2D && direction != FO_D2H)
        return fo_fail(report, -EINVAL, "direction %d is neither FO_H2D nor FO_D2H", direction);
    fo_latch latch;
    fo_latch_init(&latch, 1, report);
    fo_copy copy = {.request = {.done = fo_latch_done, .context = &latch},
                    .address = address,
                    .host = host,
                    .nbytes = nbytes};
    fo_device_submit(device, direction, &copy);
    return fo_latch_wait(&latch);
}
