/* Copies between a pinned pool and the GPU, on the streams that training uses. */
#include <errno.h>

#include "common.h"

#define DEFAULT_NBYTES (256 * BENCH_MIB)

/* Each direction has its own half of the pool and of the device's memory. */
typedef struct link_state {
    fo_device *device;
    bool stand_in, pinned;
    fo_pool *pool;
    uint64_t address;
    size_t nbytes;      /* Of one half. */
    fo_direction first; /* Thread 0's direction. Thread 1 takes the next. */
} link_state;

static const struct direction {
    const char *name;
    fo_direction first;
    unsigned count;
} directions[] = {{"h2d", FO_H2D, 1}, {"d2h", FO_D2H, 1}, {"both", FO_H2D, 2}};

static int64_t copy_once(void *context, unsigned index, fo_report *report)
{
    const link_state *link = context;
    fo_direction direction = index == 0 ? link->first : FO_D2H;
    size_t offset = direction == FO_H2D ? 0 : link->nbytes;
    int rc = fo_device_copy(link->device, direction, link->address + offset,
                            (char *)fo_pool_base(link->pool) + offset, link->nbytes, report);
    return rc < 0 ? rc : (int64_t)link->nbytes;
}

static int measure_direction(bench_run *run, link_state *link, const struct direction *direction)
{
    link->first = direction->first;
    double seconds = run->options.seconds;
    double gb_per_s = 0;

    /* An idle GPU lowers its link speed, so the first tenth only wakes it. */
    int status = bench_sustain(run, copy_once, link, direction->count, seconds / 10, &gb_per_s);
    if (status == BENCH_OK)
        status = bench_sustain(run, copy_once, link, direction->count, seconds, &gb_per_s);
    if (status != BENCH_OK)
        return status;

    const bench_field row[] = {
        {"benchmark", NULL, BENCH_TEXT, "link", 0},
        {"direction", "direction", BENCH_TEXT, direction->name, 0},
        {"gb_per_s", "GB/s", BENCH_REAL, NULL, gb_per_s},
        {"device", NULL, BENCH_TEXT, fo_device_name(link->device), 0},
        {"stand_in", NULL, BENCH_FLAG, NULL, link->stand_in},
        {"pinned", NULL, BENCH_FLAG, NULL, link->pinned},
        {"nbytes", NULL, BENCH_INTEGER, NULL, (double)link->nbytes},
    };
    bench_output_row(run, row, BENCH_COUNT(row));
    return BENCH_OK;
}

static int measure_directions(bench_run *run, link_state *link)
{
    /* Fill the device's memory, so that no copy reads pages that were never written. */
    int rc = fo_device_copy(link->device, FO_H2D, link->address, fo_pool_base(link->pool),
                            2 * link->nbytes, &run->report);
    int status = bench_check(run, rc, &run->report);
    if (status != BENCH_OK)
        return status;

    if (link->stand_in)
        bench_output_title(run, "Link: no GPU, so host memory is a stand-in; copies of %s",
                           bench_size(link->nbytes).text);
    else
        bench_output_title(run, "Link: %s (device %u), copies of %s, %s memory",
                           fo_device_name(link->device), run->options.device,
                           bench_size(link->nbytes).text, link->pinned ? "pinned" : "pageable");
    for (size_t i = 0; i < BENCH_COUNT(directions) && status == BENCH_OK; i++)
        status = measure_direction(run, link, &directions[i]);
    return status;
}

static int measure_device(bench_run *run, link_state *link)
{
    /* The stand-in's two halves come out of RAM as well. */
    int status = bench_buffer_nbytes(run, &link->nbytes, DEFAULT_NBYTES, link->stand_in ? 4 : 2);
    if (status != BENCH_OK)
        return status;
    int rc = fo_device_alloc(link->device, &link->address, 2 * link->nbytes, &run->report);
    if (rc < 0)
        return BENCH_FAIL(BENCH_FAILED, "cannot hold two buffers of %s on %s; lower --size (%s)",
                          bench_size(link->nbytes).text, fo_device_name(link->device),
                          run->report.error);

    status = bench_random_pool(run, &link->pool, 2 * link->nbytes, fo_device_node(link->device));
    if (status == BENCH_OK) {
        link->pinned = fo_device_pin(link->device, link->pool, &run->report);
        status = measure_directions(run, link);
        if (link->pinned)
            fo_device_unpin(link->device, link->pool);
    }
    fo_pool_destroy(link->pool);
    fo_device_free(link->device, link->address);
    return status;
}

int bench_open_device(bench_run *run, fo_device **out)
{
    unsigned ordinal = run->options.device;
    int rc = fo_device_open(out, (int)ordinal, &run->report);
    if (rc == -ENODEV && ordinal > 0)
        return BENCH_FAIL(BENCH_BAD_INPUT,
                          "--device %u is not a GPU here; choose another, or leave it out (%s)",
                          ordinal, run->report.error);
    if (rc == -ENODEV) {
        bench_fallback(run,
                       "no GPU: host memory is a stand-in for it, so there is no real link (%s)",
                       run->report.error);
        rc = fo_device_open(out, FO_HOST_DEVICE, &run->report);
    }
    return bench_check(run, rc, &run->report);
}

int bench_link(bench_run *run)
{
    link_state link = {0};
    int status = bench_open_device(run, &link.device);
    if (status == BENCH_OK) {
        link.stand_in = fo_device_ordinal(link.device) == FO_HOST_DEVICE;
        status = measure_device(run, &link);
    }
    fo_device_close(link.device);
    return status;
}
