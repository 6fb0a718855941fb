/* Sequential swap traffic through the queue that training uses. */
#include <math.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "common.h"

#define DEFAULT_NBYTES (2 * BENCH_GIB)

/* A call waits for all of its blocks. Four callers with half a queue each keep the queue full
 * while two of them are between calls. */
#define CALLERS BENCH_MAX_CALLERS

typedef enum swap_pattern { SWAP_READ, SWAP_WRITE, SWAP_MIXED, SWAP_FILL } swap_pattern;

static const char *const pattern_names[] = {
    [SWAP_READ] = "read", [SWAP_WRITE] = "write", [SWAP_MIXED] = "mixed"};

typedef struct swap_state {
    const bench_options *options;
    double gb_per_s; /* Of the last pattern measured. */
    fo_swap *swap;
    fo_pool *buffers; /* One transfer's worth for each caller. */
    uint64_t nbytes;
    size_t transfer_nbytes;
    swap_pattern pattern;
    _Atomic uint64_t turn; /* Counts transfers, which cycle through the space in order. */
    char disks[1024];
} swap_state;

/* Make each page differ from all others written, so that no drive can deduplicate them. */
static void stamp_pages(char *buffer, size_t nbytes, uint64_t turn)
{
    for (size_t offset = 0; offset < nbytes; offset += FO_IO_ALIGN)
        memcpy(buffer + offset, &turn, sizeof turn);
}

static int64_t transfer_once(void *context, unsigned index, fo_report *report)
{
    swap_state *state = context;
    uint64_t turns_per_cycle = (state->nbytes - 1) / state->transfer_nbytes + 1;
    uint64_t turn = atomic_fetch_add(&state->turn, 1);
    if (state->pattern == SWAP_FILL && turn >= turns_per_cycle)
        return 0;

    uint64_t offset = turn % turns_per_cycle * state->transfer_nbytes;
    size_t nbytes = bench_min(state->transfer_nbytes, state->nbytes - offset);
    char *buffer = (char *)fo_pool_base(state->buffers) + index * state->transfer_nbytes;
    int rc = 0;
    if (state->pattern == SWAP_READ || (state->pattern == SWAP_MIXED && turn % 2 == 0)) {
        rc = fo_swap_read(state->swap, buffer, nbytes, offset, report);
    } else {
        stamp_pages(buffer, nbytes, turn);
        rc = fo_swap_write(state->swap, buffer, nbytes, offset, report);
    }
    return rc < 0 ? rc : (int64_t)nbytes;
}

static int measure_pattern(bench_run *run, swap_state *state, swap_pattern pattern)
{
    state->pattern = pattern;
    const bench_options *options = state->options;
    int status =
        bench_sustain(run, transfer_once, state, CALLERS, options->seconds, &state->gb_per_s);
    if (status != BENCH_OK)
        return status;

    const bench_field row[] = {
        {"benchmark", NULL, BENCH_TEXT, "swap", 0},
        {"backend", "backend", BENCH_TEXT, fo_swap_backend_name(state->swap), 0},
        {"pattern", "pattern", BENCH_TEXT, pattern_names[pattern], 0},
        {"gb_per_s", "GB/s", BENCH_REAL, NULL, state->gb_per_s},
        {"disks", NULL, BENCH_TEXT, state->disks, 0},
        {"nbytes", NULL, BENCH_INTEGER, NULL, (double)state->nbytes},
        {"block_nbytes", options->tune ? "block bytes" : NULL, BENCH_INTEGER, NULL,
         (double)options->block_nbytes},
        {"queue_depth", options->tune ? "queue depth" : NULL, BENCH_INTEGER, NULL,
         options->queue_depth},
    };
    bench_output_row(run, row, BENCH_COUNT(row));
    return BENCH_OK;
}

static int measure_patterns(bench_run *run, swap_state *state)
{
    bool tune = state->options->tune;
    if (!tune)
        bench_output_title(run, "Swap: %s in %s; blocks of %s, queue depth %u",
                           bench_size(state->nbytes).text, state->disks,
                           bench_size(run->options.block_nbytes).text, run->options.queue_depth);

    /* Reading an extent that was never written touches no disk, and the first write to one also
     * pays for metadata. Training does neither after its first step. */
    state->pattern = SWAP_FILL;
    double untimed = 0;
    int status = bench_sustain(run, transfer_once, state, CALLERS, INFINITY, &untimed);
    for (size_t i = tune ? SWAP_MIXED : 0; i < BENCH_COUNT(pattern_names) && status == BENCH_OK;
         i++)
        status = measure_pattern(run, state, (swap_pattern)i);
    return status;
}

static bool same_file_system(const char *a, const char *b)
{
    struct stat first;
    struct stat second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev;
}

/* The largest space that even stripes allow, and the directory that limits it. */
static uint64_t room_nbytes(const bench_options *options, const char **tightest)
{
    uint64_t room = UINT64_MAX;
    for (unsigned i = 0; i < options->dir_count; i++) {
        struct statvfs info;
        if (statvfs(options->dirs[i], &info) != 0 || info.f_blocks == 0)
            continue; /* It does not say. Opening the swap will tell. */
        unsigned sharers = 1;
        for (unsigned j = 0; j < options->dir_count; j++)
            sharers += j != i && same_file_system(options->dirs[i], options->dirs[j]);
        uint64_t nbytes = (uint64_t)info.f_bavail * info.f_frsize / sharers * options->dir_count;
        if (nbytes < room) {
            room = nbytes;
            *tightest = options->dirs[i];
        }
    }
    return room;
}

int bench_swap_nbytes(const bench_options *options, uint64_t wanted_nbytes, uint64_t *out)
{
    const char *tightest = options->dirs[0];
    uint64_t room = room_nbytes(options, &tightest);
    uint64_t nbytes = options->nbytes;
    if (nbytes == 0)
        nbytes = bench_max(bench_min(wanted_nbytes, room / 2), BENCH_MIB);
    if (nbytes > room)
        return BENCH_FAIL(BENCH_BAD_INPUT,
                          "--size %s does not fit: '%s' leaves room for %s; give less, or name "
                          "another directory",
                          bench_size(nbytes).text, tightest, bench_size(room).text);
    *out = nbytes;
    return BENCH_OK;
}

uint64_t bench_swap_full_queue_nbytes(const bench_options *options)
{
    return CALLERS * options->block_nbytes * options->dir_count * ((options->queue_depth + 1) / 2);
}

static int choose_sizes(bench_run *run, swap_state *state)
{
    const bench_options *options = state->options;
    uint64_t nbytes = 0;
    int status = bench_swap_nbytes(options, DEFAULT_NBYTES, &nbytes);
    if (status != BENCH_OK)
        return status;
    if (nbytes < options->block_nbytes)
        return BENCH_FAIL(BENCH_BAD_INPUT,
                          "--block-size %s is more than the %s of swap; lower it, or raise --size",
                          bench_size(options->block_nbytes).text, bench_size(nbytes).text);
    state->nbytes = bench_round_down(nbytes, options->block_nbytes);

    uint64_t half_queue_nbytes = bench_swap_full_queue_nbytes(options) / CALLERS;
    uint64_t share_nbytes = bench_round_down(state->nbytes / CALLERS, options->block_nbytes);
    state->transfer_nbytes =
        bench_max(bench_min(half_queue_nbytes, share_nbytes), options->block_nbytes);
    if (share_nbytes < half_queue_nbytes)
        bench_fallback(run, "%s of swap cannot keep the queue full; use --size %s or more",
                       bench_size(state->nbytes).text,
                       bench_size(CALLERS * half_queue_nbytes).text);

    uint64_t available = run->machine.limits.available_nbytes;
    if (CALLERS * state->transfer_nbytes > available / 2)
        return BENCH_FAIL(BENCH_BAD_INPUT,
                          "--queue-depth %u of --block-size %s needs %s of buffers, over half of "
                          "the %s of RAM available; lower either",
                          options->queue_depth, bench_size(options->block_nbytes).text,
                          bench_size(CALLERS * state->transfer_nbytes).text,
                          bench_size(available).text);
    return BENCH_OK;
}

void bench_swap_describe(const bench_options *options, char *text, size_t capacity)
{
    for (unsigned i = 0; i < options->dir_count; i++) {
        char disk[192];
        bench_disk_describe(options->dirs[i], disk, sizeof disk);
        size_t used = strlen(text);
        if (snprintf(text + used, capacity - used, "%s%s (%s)", i ? ", " : "", options->dirs[i],
                     disk) < 0)
            return;
    }
}

int bench_swap_trial(bench_run *run, const bench_options *options, double *gb_per_s)
{
    swap_state state = {.options = options};
    bench_swap_describe(options, state.disks, sizeof state.disks);
    int status = choose_sizes(run, &state);
    if (status == BENCH_OK)
        status =
            bench_random_pool(run, &state.buffers, CALLERS * state.transfer_nbytes, FO_ANY_NODE);
    if (status != BENCH_OK)
        return status;

    const fo_swap_options swap_options = {.dirs = options->dirs,
                                          .dir_count = options->dir_count,
                                          .nbytes = state.nbytes,
                                          .block_nbytes = options->block_nbytes,
                                          .queue_depth = options->queue_depth,
                                          .backend = options->backend,
                                          .buffers = state.buffers};
    status = bench_check(run, fo_swap_open(&state.swap, &swap_options, &run->report), &run->report);
    if (status == BENCH_OK)
        status = measure_patterns(run, &state);
    fo_swap_close(state.swap);
    fo_pool_destroy(state.buffers);
    *gb_per_s = state.gb_per_s;
    return status;
}

int bench_swap(bench_run *run)
{
    double gb_per_s = 0;
    return run->options.tune ? bench_swap_tune(run)
                             : bench_swap_trial(run, &run->options, &gb_per_s);
}
