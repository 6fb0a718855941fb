/* RAM bandwidth of each NUMA node, from that node's own workers. */
#include "common.h"

static const char *const pattern_names[] = {
    [BENCH_READ] = "read", [BENCH_WRITE] = "write", [BENCH_MODIFY] = "read-modify-write"};

static void measure_pattern(bench_run *run, fo_pool *pool, int node, bench_pattern pattern)
{
    bench_sweep sweep = {.workers = run->workers, .node = node, .pool = pool, .pattern = pattern};
    bench_sweep_tune(&sweep);

    bench_passes passes = {0};
    double deadline = bench_now() + run->options.seconds;
    while (bench_passes_wanted(&passes, deadline))
        bench_passes_add(&passes, bench_sweep_time(&sweep));

    double gb_per_s = bench_sweep_gb(&sweep) / bench_passes_median(&passes);
    const bench_field row[] = {
        {"benchmark", NULL, BENCH_TEXT, "ram", 0},
        {"node", "node", BENCH_INTEGER, NULL, node},
        {"pattern", "pattern", BENCH_TEXT, pattern_names[pattern], 0},
        {"gb_per_s", "GB/s", BENCH_REAL, NULL, gb_per_s},
        {"method", "fastest method", BENCH_TEXT, bench_sweep_method(&sweep), 0},
        {"nbytes", NULL, BENCH_INTEGER, NULL, (double)fo_pool_nbytes(pool)},
        {"passes", NULL, BENCH_INTEGER, NULL, (double)passes.count},
    };
    bench_output_row(run, row, BENCH_COUNT(row));
}

static int measure_node(bench_run *run, const fo_node *node, size_t nbytes)
{
    /* The pool would spill to another node, and the row would describe that one. */
    if (run->machine.topology.node_count > 1 && nbytes > node->free_nbytes) {
        bench_fallback(run, "NUMA node %d was skipped: it has %s free; lower --size to include it",
                       node->id, bench_size(node->free_nbytes).text);
        return BENCH_OK;
    }
    fo_pool *pool = NULL;
    int status = bench_random_pool(run, &pool, nbytes, node->id);
    for (size_t i = 0; i < BENCH_COUNT(pattern_names) && status == BENCH_OK; i++)
        measure_pattern(run, pool, node->id, (bench_pattern)i);
    fo_pool_destroy(pool);
    return status;
}

int bench_ram(bench_run *run)
{
    size_t nbytes = 0;
    int status = bench_uncached_nbytes(run, &nbytes, 1);
    if (status != BENCH_OK)
        return status;

    bench_output_title(run, "RAM: bytes read plus written, median pass over %s",
                       bench_size(nbytes).text);
    const fo_topology *topology = &run->machine.topology;
    for (unsigned i = 0; i < topology->node_count && status == BENCH_OK; i++)
        status = measure_node(run, &topology->nodes[i], nbytes);
    return status;
}
