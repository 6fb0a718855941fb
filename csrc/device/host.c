/* No GPU: device memory is host memory and a copy is over when it returns, so there is nothing
 * for streams and events to order. The copy threads still run it apart from compute. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/os.h"
#include "base/report.h"
#include "base/util.h"
#include "device/backend.h"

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

static void *host_stream(fo_backend *backend, fo_direction direction)
{
    (void)backend, (void)direction;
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

static int host_alloc(fo_backend *backend, uint64_t *out, size_t nbytes, fo_report *report)
{
    (void)backend;
    void *memory = fo_os_calloc(nbytes, 1);
    if (!memory)
        return fo_fail_no_memory(report, "a device buffer of %zu bytes", nbytes);
    *out = (uintptr_t)memory;
    return 0;
}

static void host_free(fo_backend *backend, uint64_t address)
{
    (void)backend;
    fo_os_free(fo_pointer(address));
}

static int host_copy(fo_backend *backend, fo_direction direction, uint64_t address, void *host,
                     size_t nbytes, fo_report *report)
{
    (void)backend, (void)report;
    if (direction == FO_H2D)
        memcpy(fo_pointer(address), host, nbytes);
    else
        memcpy(host, fo_pointer(address), nbytes);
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
    .copy = host_copy,
    .record = host_record,
    .hold_stream = host_hold_stream,
    .await = host_await,
    .forget = host_release,
};
