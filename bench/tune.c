/* The block size and queue depth that suit a disk. */
#include "common.h"

#define DEFAULT_NBYTES (512 * BENCH_MIB) /* Written once for each trial, so kept small. */
#define KIB 1024U

/* The best of many noisy trials is partly luck. To displace the defaults it must beat them by this
 * much in the search, and again in a rematch. */
#define MARGIN 1.05

static const uint64_t block_kib[] = {128, 512, 1024, 4096};
static const unsigned queue_depths[] = {8, 32, 128};

typedef struct trial {
    bench_options options;
    double gb_per_s;
} trial;

static int measure(bench_run *run, trial *t)
{
    return bench_swap_trial(run, &t->options, &t->gb_per_s);
}

static int search(bench_run *run, const trial *defaults, trial *best)
{
    uint64_t room = bench_min(defaults->options.nbytes, run->machine.limits.available_nbytes / 2);
    unsigned skipped = 0;
    *best = *defaults;
    for (size_t b = 0; b < BENCH_COUNT(block_kib); b++) {
        for (size_t q = 0; q < BENCH_COUNT(queue_depths); q++) {
            trial next = *defaults;
            next.options.block_nbytes = block_kib[b] * KIB;
            next.options.queue_depth = queue_depths[q];
            if (next.options.block_nbytes == BENCH_BLOCK_NBYTES &&
                next.options.queue_depth == BENCH_QUEUE_DEPTH)
                continue;
            /* Such a queue would hold the whole of the default space. */
            if (next.options.block_nbytes * next.options.queue_depth >= DEFAULT_NBYTES)
                continue;
            if (bench_swap_full_queue_nbytes(&next.options) > room) {
                skipped++;
                continue;
            }
            int status = measure(run, &next);
            if (status != BENCH_OK)
                return status;
            if (next.gb_per_s > best->gb_per_s)
                *best = next;
        }
    }
    if (skipped)
        bench_fallback(run,
                       "%u settings were not tried, as %s cannot fill their queues; raise --size "
                       "or free some RAM",
                       skipped, bench_size(room).text);
    return BENCH_OK;
}

static void recommend(bench_run *run, const trial *best, const trial *defaults)
{
    const bench_options *options = &best->options;
    unsigned long long kib = options->block_nbytes / KIB;
    if (run->options.json) {
        const bench_field row[] = {
            {"benchmark", NULL, BENCH_TEXT, "swap_tuning", 0},
            {"block_nbytes", NULL, BENCH_INTEGER, NULL, (double)options->block_nbytes},
            {"queue_depth", NULL, BENCH_INTEGER, NULL, options->queue_depth},
            {"gb_per_s", NULL, BENCH_REAL, NULL, best->gb_per_s},
            {"default_gb_per_s", NULL, BENCH_REAL, NULL, defaults->gb_per_s},
        };
        bench_output_row(run, row, BENCH_COUNT(row));
        return;
    }
    if (best == defaults)
        printf("\nNothing beat the defaults by %.0f%% twice. Keep them:\n", (MARGIN - 1) * 100);
    else
        printf("\nThese gave %.2f GB/s, and the defaults %.2f:\n", best->gb_per_s,
               defaults->gb_per_s);
    printf("  --swap-block-size %lluKiB --swap-queue-depth %u\n", kib, options->queue_depth);
    printf("  FASTOFFLOAD_SWAP_BLOCK_SIZE=%lluKiB FASTOFFLOAD_SWAP_QUEUE_DEPTH=%u\n", kib,
           options->queue_depth);
}

int bench_swap_tune(bench_run *run)
{
    trial defaults = {.options = run->options};
    int status = bench_swap_nbytes(&run->options, DEFAULT_NBYTES * run->options.dir_count,
                                   &defaults.options.nbytes);
    if (status != BENCH_OK)
        return status;
    char disks[1024] = "";
    bench_swap_describe(&run->options, disks, sizeof disks);
    bench_output_title(run, "Swap: %s in %s; the defaults first",
                       bench_size(defaults.options.nbytes).text, disks);

    trial best = defaults;
    status = measure(run, &defaults);
    if (status == BENCH_OK)
        status = search(run, &defaults, &best);
    if (status == BENCH_OK && best.gb_per_s > MARGIN * defaults.gb_per_s) {
        bench_output_title(run, "The defaults and the fastest, again");
        status = measure(run, &defaults);
        if (status == BENCH_OK)
            status = measure(run, &best);
    } else {
        best = defaults;
    }
    if (status == BENCH_OK)
        recommend(run, best.gb_per_s > MARGIN * defaults.gb_per_s ? &best : &defaults, &defaults);
    return status;
}
