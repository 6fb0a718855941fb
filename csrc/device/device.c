/* Each stream has a thread that feeds it and reports completions. Everything that depends on a copy
 * or a kernel is therefore ordered on the host, and a compute stream never waits for one of ours.
 */
#include "device/device.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>

#include "base/os.h"
#include "base/report.h"
#include "device/backend.h"
#include "kernels/kernels.h"

/* Copies go out in batches that end in one event. Large ones amortise the driver's cost per call,
 * and keeping several in flight hides the time the thread takes to wake. */
#define BATCH_NBYTES (8 * FO_MIB)
#define BATCHES_IN_FLIGHT 4
/* A batch of kernel calls has about a large layer's elements. */
#define LAUNCH_COUNT ((uint64_t)1 << 26)

typedef struct batch {
    fo_queue requests;
    void *event;
} batch;

typedef struct channel {
    fo_device *device;
    unsigned number; /* Of its stream. */
    fo_inbox inbox;
    pthread_t thread;
    bool started;

    /* The rest belongs to the thread. */
    batch batches[BATCHES_IN_FLIGHT];
    size_t issued, retired;
    fo_link *next;   /* Taken from the inbox, but left for the next batch. */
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
    bool has_kernels;
    channel channels[FO_STREAM_COUNT];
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

static fo_link *peek(channel *self, bool block)
{
    if (!self->next)
        self->next = fo_inbox_take(&self->inbox, block);
    return self->next;
}

static fo_copy *as_copy(fo_link *link)
{
    return link ? FO_CONTAINER_OF(link, fo_copy, request.link) : NULL;
}

static fo_kernel_call *as_call(fo_link *link)
{
    return link ? FO_CONTAINER_OF(link, fo_kernel_call, request.link) : NULL;
}

/* Move what peek() has found into `group`, and look at what follows it. */
static fo_link *advance(channel *self, batch *group)
{
    fo_queue_push(&group->requests, self->next);
    self->next = NULL;
    return peek(self, false);
}

static bool is_new(const channel *self, const fo_fence *fence)
{
    return fence && fence->serial != self->passed;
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
        self->rc = self->device->ops->copy(self->device->backend, self->number, run->address,
                                           run->host, run->nbytes, &self->failure);
}

static void issue_copies(channel *self, batch *group)
{
    fo_copy *copy = as_copy(self->next);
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
        copy = as_copy(advance(self, group));
    } while (copy && nbytes + copy->nbytes <= BATCH_NBYTES && !is_new(self, copy->fence));
    issue_run(self, &run);
}

/* Small tensors keep fp32 moments, so kernels alternate within a layer. With a batch for each, this
 * thread would wait for the GPU every few tensors, which takes long if other processes share it. */
static void issue_launches(channel *self, batch *group, void *stream)
{
    const fo_device *device = self->device;
    const fo_kernel_call *call = as_call(self->next);
    uint64_t count = 0;
    for (bool has_more = true; has_more;) {
        const unsigned kernel = call->kernel;
        fo_launch launch = {0};
        do {
            fo_launch_add(&launch, kernel, &call->task, call->sums);
            count += call->task.count;
            call = as_call(advance(self, group));
            has_more = call && count < LAUNCH_COUNT && !is_new(self, call->fence);
        } while (has_more && launch.task_count < FO_LAUNCH_TASKS && call->kernel == kernel);
        fo_jitter();
        if (self->rc == 0)
            self->rc =
                device->ops->launch(device->backend, kernel, &launch, stream, &self->failure);
    }
}

/* pre: peek() has found work. A batch has one fence, at its start, so that no completion is held
 * back by compute that only later work depends on. */
static void issue_batch(channel *self)
{
    const fo_backend_ops *ops = self->device->ops;
    fo_backend *backend = self->device->backend;
    void *stream = ops->stream(backend, self->number);
    batch *group = &self->batches[self->issued++ % BATCHES_IN_FLIGHT];

    bool runs_kernels = self->number == FO_KERNEL_STREAM;
    const fo_fence *fence = runs_kernels ? as_call(self->next)->fence : as_copy(self->next)->fence;
    if (self->rc == 0 && is_new(self, fence)) {
        self->rc = ops->hold_stream(backend, stream, fence->event, &self->failure);
        self->passed = fence->serial;
    }
    if (runs_kernels)
        issue_launches(self, group, stream);
    else
        issue_copies(self, group);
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
    for (fo_link *link; (link = fo_queue_pop(&group->requests));) {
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
        return fo_fail_no_memory(report, "the device's streams");
    device->ordinal = ordinal;
    device->ops = ordinal == FO_HOST_DEVICE ? &fo_backend_host : &fo_backend_cuda;
    fo_report cause;
    int rc = device->ops->open(&device->backend, &device->facts, ordinal, &cause);
    if (rc < 0) {
        fo_os_free(device);
        return rc == -ENODEV ? fo_fail(report, rc, "%s", cause.error)
                             : add_remedy(rc, &cause, report);
    }
    device->has_kernels = device->ops->load_kernels(device->backend, &cause) == 0;
    if (!device->has_kernels)
        fo_report_fallback(report,
                           "the GPU kernels did not load, so the CPU does their work, which is "
                           "slower. They need a V100 or a later card: %.300s",
                           cause.error);
    static const char *const names[FO_STREAM_COUNT] = {"fo-h2d", "fo-d2h", "fo-d2d", "fo-kernels"};
    for (unsigned number = 0; number < FO_STREAM_COUNT; number++) {
        channel *self = &device->channels[number];
        self->device = device;
        self->number = number;
        fo_inbox_init(&self->inbox);
        rc = fo_os_thread_start(&self->thread, serve, self, names[number], NULL);
        if (rc < 0) {
            fo_device_close(device);
            return fo_fail(report, rc, "cannot start a stream's thread (%s); raise `ulimit -u`",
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
    for (size_t i = 0; i < FO_STREAM_COUNT && device->channels[i].started; i++) {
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

double fo_device_bandwidth(const fo_device *device)
{
    return device->facts.bandwidth;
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

/* The driver shares memory in these units. */
static size_t in_huge_pages(size_t nbytes)
{
    return fo_round_up(fo_max(nbytes, 1), FO_HUGE_PAGE);
}

int fo_device_share(fo_device *device, int *fd, size_t nbytes, fo_report *report)
{
    return device->ops->share(device->backend, fd, in_huge_pages(nbytes), report);
}

int fo_device_map(fo_device *device, uint64_t *out, int fd, size_t nbytes, fo_report *report)
{
    return device->ops->map_shared(device->backend, out, fd, in_huge_pages(nbytes), report);
}

void fo_device_unmap(fo_device *device, uint64_t address, size_t nbytes)
{
    device->ops->unmap_shared(device->backend, address, in_huge_pages(nbytes));
}

int fo_device_alloc_mapped(fo_device *device, void **out, size_t nbytes, fo_report *report)
{
    fo_report cause;
    return add_remedy(device->ops->alloc_mapped(device->backend, out, nbytes, &cause), &cause,
                      report);
}

void fo_device_free_mapped(fo_device *device, void *memory)
{
    if (memory)
        device->ops->free_mapped(device->backend, memory);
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

void fo_device_submit(fo_device *device, unsigned direction, fo_copy *copy)
{
    fo_inbox_put(&device->channels[direction].inbox, &copy->request.link);
}

int fo_device_copy_now(fo_device *device, fo_direction direction, const fo_copy *copy,
                       fo_report *report)
{
    fo_latch latch;
    fo_latch_init(&latch, 1, report);
    fo_copy own = *copy;
    own.request = (fo_request){.done = fo_latch_done, .context = &latch};
    fo_device_submit(device, direction, &own);
    return fo_latch_wait(&latch);
}

int fo_device_copy(fo_device *device, fo_direction direction, uint64_t address, void *host,
                   size_t nbytes, fo_report *report)
{
    if (direction != FO_H2D && direction != FO_D2H)
        return fo_fail(report, -EINVAL, "direction %d is neither FO_H2D nor FO_D2H", direction);
    fo_copy copy = {.address = address, .host = host, .nbytes = nbytes};
    return fo_device_copy_now(device, direction, &copy, report);
}

bool fo_device_has_kernels(const fo_device *device)
{
    return device->has_kernels;
}

void fo_device_submit_kernel(fo_device *device, fo_kernel_call *call)
{
    fo_inbox_put(&device->channels[FO_KERNEL_STREAM].inbox, &call->request.link);
}

int fo_device_launch(fo_device *device, unsigned kernel, const fo_task *task, void *stream,
                     fo_report *report)
{
    fo_launch launch = {0};
    fo_launch_add(&launch, kernel, task, NULL);
    fo_report cause;
    int rc = device->ops->launch(device->backend, kernel, &launch, stream, &cause);
    return add_remedy(rc, &cause, report);
}
