/* No GPU: device memory is host memory and a copy or a kernel is over when it returns, so there is
 * nothing for streams and events to order. Their threads still run them apart from compute. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/os.h"
#include "base/report.h"
#include "base/util.h"
#include "device/backend.h"
#include "kernels/kernels.h"

static int host_open(fo_backend **out, fo_device_facts *facts, int ordinal, fo_report *report)
{
    (void)ordinal, (void)report;
    *facts = (fo_device_facts){.name = "host memory (no GPU)", .node = FO_ANY_NODE};
    *out = NULL;
    return 0;
}

static void host_close(fo_backend *backend)
{
    (void)backend;
}

static void *host_stream(fo_backend *backend, unsigned number)
{
    (void)backend, (void)number;
    return NULL;
}

static int host_pin(fo_backend *backend, void *base, size_t nbytes, fo_report *report)
{
    (void)backend, (void)base, (void)nbytes, (void)report;
    return 0;
}

static void host_release(fo_backend *backend, void *handle)
{
    (void)backend, (void)handle;
}

static int host_alloc_mapped(fo_backend *backend, void **out, size_t nbytes, fo_report *report)
{
    (void)backend;
    *out = fo_os_calloc(nbytes, 1);
    return *out ? 0 : fo_fail_no_memory(report, "a device buffer of %zu bytes", nbytes);
}

static void host_free_mapped(fo_backend *backend, void *memory)
{
    (void)backend;
    fo_os_free(memory);
}

static int host_alloc(fo_backend *backend, uint64_t *out, size_t nbytes, fo_report *report)
{
    void *memory = NULL;
    int rc = host_alloc_mapped(backend, &memory, nbytes, report);
    if (rc == 0)
        *out = (uintptr_t)memory;
    return rc;
}

static void host_free(fo_backend *backend, uint64_t address)
{
    host_free_mapped(backend, fo_pointer(address));
}

static int host_share(fo_backend *backend, int *fd, size_t nbytes, fo_report *report)
{
    (void)backend;
    int made = fo_os_create_memfd("fastoffload-device", nbytes);
    if (made < 0)
        return fo_fail(report, made, "cannot create a memfd (%s)", strerror(-made));
    *fd = made;
    return 0;
}

static int host_map_shared(fo_backend *backend, uint64_t *out, int fd, size_t nbytes,
                           fo_report *report)
{
    (void)backend;
    void *base = NULL;
    int rc = fo_os_reserve(&base, nbytes);
    if (rc == 0)
        rc = fo_os_map_file(base, nbytes, fd, 0);
    if (rc < 0 && base)
        fo_os_unmap(base, nbytes);
    if (rc < 0)
        return fo_fail(report, rc, "cannot map descriptor %d (%s)", fd, strerror(-rc));
    *out = (uintptr_t)base;
    return 0;
}

static void host_unmap_shared(fo_backend *backend, uint64_t address, size_t nbytes)
{
    (void)backend;
    fo_os_unmap(fo_pointer(address), nbytes);
}

static int host_load_kernels(fo_backend *backend, fo_report *report)
{
    (void)backend, (void)report;
    return 0;
}

static int host_launch(fo_backend *backend, unsigned kernel, const fo_launch *launch, void *stream,
                       fo_report *report)
{
    (void)backend, (void)stream, (void)report;
    fo_launch_on_cpu(kernel, launch);
    return 0;
}

static int host_copy(fo_backend *backend, unsigned direction, uint64_t address, void *host,
                     size_t nbytes, fo_report *report)
{
    (void)backend, (void)report;
    if (direction == FO_D2H)
        memcpy(host, fo_pointer(address), nbytes);
    else
        memcpy(fo_pointer(address), host, nbytes);
    return 0;
}

static int host_record(fo_backend *backend, void **event, void *stream, fo_report *report)
{
    (void)backend, (void)event, (void)stream, (void)report;
    return 0;
}

static int host_hold_stream(fo_backend *backend, void *stream, void *event, fo_report *report)
{
    (void)backend, (void)stream, (void)event, (void)report;
    return 0;
}

static int host_await(fo_backend *backend, void *event, fo_report *report)
{
    (void)backend, (void)event, (void)report;
    return 0;
}

const fo_backend_ops fo_backend_host = {
    .open = host_open,
    .close = host_close,
    .stream = host_stream,
    .pin = host_pin,
    .unpin = host_release,
    .alloc = host_alloc,
    .free = host_free,
    .share = host_share,
    .map_shared = host_map_shared,
    .unmap_shared = host_unmap_shared,
    .copy = host_copy,
    .alloc_mapped = host_alloc_mapped,
    .free_mapped = host_free_mapped,
    .load_kernels = host_load_kernels,
    .launch = host_launch,
    .record = host_record,
    .hold_stream = host_hold_stream,
    .await = host_await,
    .forget = host_release,
};
