/* Timing, statistics and buffers. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common.h"

#define MIN_PASSES 3
#define FILL_WORDS ((size_t)1 << 18U)

double bench_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* ---- The median of passes ------------------------------------------------------------------- */

bool bench_passes_wanted(const bench_passes *passes, double deadline)
{
    return passes->count < MIN_PASSES || bench_now() < deadline;
}

void bench_passes_add(bench_passes *passes, double seconds)
{
    /* Once full, keep the latest: on a long run those are the ones at a settled clock speed. */
    passes->seconds[passes->count++ % BENCH_COUNT(passes->seconds)] = seconds;
}

static int compare_seconds(const void *left, const void *right)
{
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

double bench_passes_median(bench_passes *passes)
{
    size_t count = bench_min(passes->count, BENCH_COUNT(passes->seconds));
    qsort(passes->seconds, count, sizeof passes->seconds[0], compare_seconds);
    return (passes->seconds[(count - 1) / 2] + passes->seconds[count / 2]) / 2;
}

/* ---- Sustained transfers -------------------------------------------------------------------- */

typedef struct caller {
    pthread_t thread;
    bench_transfer_fn *transfer;
    void *context;
    double deadline;
    atomic_bool *failed;
    uint64_t nbytes;
    unsigned index;
    int rc;
    fo_report report;
} caller;

static void *call_until_deadline(void *argument)
{
    caller *self = argument;
    int64_t moved = 0;
    do {
        moved = self->transfer(self->context, self->index, &self->report);
        if (moved < 0) {
            self->rc = (int)moved;
            atomic_store(self->failed, true);
            break;
        }
        self->nbytes += (uint64_t)moved;
    } while (moved > 0 && bench_now() < self->deadline && !atomic_load(self->failed));
    return NULL;
}

int bench_sustain(bench_run *run, bench_transfer_fn *transfer, void *context, unsigned count,
                  double seconds, double *gb_per_s)
{
    caller callers[BENCH_MAX_CALLERS];
    atomic_bool failed = false;
    int status = BENCH_OK;
    unsigned started = 0;
    double start = bench_now();
    for (; started < count; started++) {
        caller *next = &callers[started];
        *next = (caller){.transfer = transfer,
                         .context = context,
                         .index = started,
                         .deadline = start + seconds,
                         .failed = &failed};
        int error = pthread_create(&next->thread, NULL, call_until_deadline, next);
        if (error != 0) {
            status = BENCH_FAIL(BENCH_FAILED, "cannot start a thread: %s; raise `ulimit -u`",
                                strerror(error));
            atomic_store(&failed, true);
            break;
        }
    }

    uint64_t nbytes = 0;
    for (unsigned i = 0; i < started; i++) {
        pthread_join(callers[i].thread, NULL);
        nbytes += callers[i].nbytes;
        if (status == BENCH_OK)
            status = bench_check(run, callers[i].rc, &callers[i].report);
    }
    *gb_per_s = (double)nbytes / BENCH_GIGA / (bench_now() - start);
    return status;
}

/* ---- Buffers -------------------------------------------------------------------------------- */

/* SplitMix64, whose neighbouring seeds give unrelated streams. */
uint64_t bench_random(uint64_t *state)
{
    uint64_t bits = *state += 0x9E3779B97F4A7C15U;
    bits = (bits ^ bits >> 30U) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ bits >> 27U) * 0x94D049BB133111EBU;
    return bits ^ bits >> 31U;
}

static void fill_random(void *pool, size_t index)
{
    uint64_t *words = fo_pool_base(pool);
    size_t end = bench_min((index + 1) * FILL_WORDS, fo_pool_nbytes(pool) / sizeof *words);
    uint64_t state = index;
    for (size_t i = index * FILL_WORDS; i < end; i++)
        words[i] = bench_random(&state);
}

int bench_random_pool(bench_run *run, fo_pool **out, size_t nbytes, int node)
{
    int rc = fo_pool_create(out, nbytes, node, run->workers, &run->report);
    if (rc == 0)
        fo_workers_run(run->workers, node, fill_random, *out,
                       fo_pool_nbytes(*out) / sizeof(uint64_t) / FILL_WORDS + 1);
    return bench_check(run, rc, &run->report);
}

int bench_buffer_nbytes(bench_run *run, size_t *out, uint64_t wanted_nbytes, unsigned count)
{
    uint64_t available = run->machine.limits.available_nbytes;
    uint64_t most = available / 10 * 9 / count; /* Page tables and the process need the rest. */
    uint64_t nbytes = run->options.nbytes;
    if (nbytes > most)
        return BENCH_FAIL(BENCH_BAD_INPUT,
                          "--size %s needs %s of RAM, and %s is available; give less than %s",
                          bench_size(nbytes).text, bench_size(nbytes * count).text,
                          bench_size(available).text, bench_size(most).text);
    if (nbytes == 0)
        nbytes = bench_max(bench_min(wanted_nbytes, available / 2 / count), BENCH_MIB);
    *out = bench_round_down(nbytes, FO_IO_ALIGN);
    return BENCH_OK;
}

int bench_uncached_nbytes(bench_run *run, size_t *out, unsigned count)
{
    /* The size known is that of one cache, and a many-core machine has several. Growing with the
     * workers covers those, and keeps a pass long beside the time it takes to wake them. */
    uint64_t cache_nbytes = run->machine.cache_nbytes;
    uint64_t wanted = bench_min(256 * BENCH_MIB * fo_workers_count(run->workers), 8 * BENCH_GIB);
    wanted = bench_max(wanted, bench_max(16 * cache_nbytes, BENCH_GIB));
    int status = bench_buffer_nbytes(run, out, wanted, count);
    if (status == BENCH_OK && *out < 4 * cache_nbytes)
        bench_fallback(run,
                       "a buffer of %s partly fits in the %s cache, which flatters the figures; "
                       "use --size %s or more to measure RAM",
                       bench_size(*out).text, bench_size(cache_nbytes).text,
                       bench_size(16 * cache_nbytes).text);
    return status;
}
