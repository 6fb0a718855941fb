#include "bench.h"

#include <stdlib.h>

#include "common.h"

static const struct {
    unsigned bit;
    int (*measure)(bench_run *run);
} benchmarks[] = {
    {BENCH_RAM, bench_ram},   {BENCH_LINK, bench_link}, {BENCH_SWAP, bench_swap},
    {BENCH_ADAM, bench_adam}, {BENCH_GPU, bench_gpu},
};

static int measure_selected(bench_run *run)
{
    int status = bench_output_begin(run);
    if (status != BENCH_OK)
        return status;
    for (size_t i = 0; i < BENCH_COUNT(benchmarks) && status == BENCH_OK; i++)
        if (run->options.benchmarks & benchmarks[i].bit)
            status = benchmarks[i].measure(run);
    return bench_output_end(run, status);
}

static int start(const bench_options *options)
{
    bench_run *run = calloc(1, sizeof *run);
    if (!run)
        return BENCH_FAIL(BENCH_FAILED, "out of memory; free some and try again");
    run->options = *options;

    int rc = bench_machine_detect(&run->machine, &run->report);
    if (rc == 0)
        rc = fo_workers_create(&run->workers, &run->machine.topology, options->threads,
                               &run->report);
    int status = bench_check(run, rc, &run->report);
    if (status == BENCH_OK)
        status = measure_selected(run);

    fo_workers_destroy(run->workers);
    free(run);
    return status;
}

int fo_bench_main(int argc, char **argv)
{
    bench_options options;
    int status = bench_options_parse(&options, argc, argv);
    if (status != BENCH_OK)
        return status;

    clearerr(stdout);
    if (options.help)
        fputs(bench_usage, stdout);
    else
        status = start(&options);
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == BENCH_OK)
        return BENCH_FAIL(BENCH_FAILED, "cannot write to standard output; send it elsewhere");
    return status;
}
