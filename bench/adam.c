/* The fused Adam pass, against the read-modify-write ceiling of the same moment. */
#include "common.h"

#define BATCH_COUNT ((size_t)2048) /* Whole pages of each array. */
#define BATCHES_PER_TASK 64

typedef struct adam_state {
    fo_pool *arrays;
    fo_adam_span span;
    void *grad; /* span.grad, to write through. */
    fo_adam adam;
    bench_sweep ceiling;
} adam_state;

static size_t element_nbytes(fo_dtype dtype)
{
    return dtype == FO_FP32 ? 4 : 2;
}

/* The master weight and both moments, which are read and written. The gradient is only read. */
#define STATE_NBYTES (3 * sizeof(float))

static size_t moved_nbytes(fo_dtype dtype)
{
    return 2 * STATE_NBYTES + element_nbytes(dtype);
}

/* Of either sign, and from `scale` / 16 to `scale` in size. Staying clear of zero keeps the moments
 * normal at every step: denormals would time the CPU's microcode instead. */
static float random_value(uint64_t *seed, float scale)
{
    uint64_t bits = bench_random(seed);
    float fraction = (float)(int32_t)(bits >> 40U) * 0x1p-24F;
    float sign = (float)(int32_t)(bits & 2U) - 1;
    return sign * scale * (1 + 15 * fraction) / 16;
}

static void fill_batch(const adam_state *state, size_t first)
{
    const fo_adam_span *span = &state->span;
    float weight[BATCH_COUNT];
    float grad[BATCH_COUNT];
    bool split = span->dtype != FO_FP32;
    float *weights = split ? weight : (float *)span->weight + first;
    float *grads = split ? grad : (float *)state->grad + first;

    uint64_t seed = first;
    for (size_t i = 0; i < BATCH_COUNT; i++) {
        weights[i] = random_value(&seed, 4e-2F);
        grads[i] = random_value(&seed, 2e-3F);
        span->exp_avg[first + i] = random_value(&seed, 5e-4F);
        span->exp_avg_sq[first + i] = grads[i] * grads[i];
    }
    if (split) {
        /* The gradient goes first, so that the weight's remainder replaces its unwanted one. */
        int16_t *low = span->low + first;
        fo_master_split(span->dtype, grad, (uint16_t *)state->grad + first, low, BATCH_COUNT);
        fo_master_split(span->dtype, weight, (uint16_t *)span->weight + first, low, BATCH_COUNT);
    }
}

static void fill_task(void *context, size_t index)
{
    const adam_state *state = context;
    size_t first = index * BATCHES_PER_TASK * BATCH_COUNT;
    size_t end = bench_min(first + BATCHES_PER_TASK * BATCH_COUNT, state->span.count);
    for (; first < end; first += BATCH_COUNT)
        fill_batch(state, first);
}

/* Share the pool among the arrays of `dtype`, and give them the values of a run in progress. */
static void prepare(bench_run *run, adam_state *state, fo_dtype dtype)
{
    size_t count = bench_round_down(
        fo_pool_nbytes(state->arrays) / (STATE_NBYTES + element_nbytes(dtype)), BATCH_COUNT);
    float *base = fo_pool_base(state->arrays);
    state->grad = base + 3 * count;
    state->span = (fo_adam_span){.dtype = dtype,
                                 .count = count,
                                 .weight = base,
                                 .low = dtype == FO_FP32 ? NULL : (int16_t *)base + count,
                                 .exp_avg = base + count,
                                 .exp_avg_sq = base + 2 * count,
                                 .grad = state->grad};
    state->adam = (fo_adam){.lr = 1e-5,
                            .beta1 = 0.9,
                            .beta2 = 0.999,
                            .eps = 1e-8,
                            .weight_decay = 0.01,
                            .grad_scale = 0.75,
                            .step = 1000,
                            .decoupled = true};
    fo_workers_run(run->workers, FO_ANY_NODE, fill_task, state,
                   count / (BATCHES_PER_TASK * BATCH_COUNT) + 1);
}

static int time_step(bench_run *run, adam_state *state, fo_isa isa, bench_passes *passes)
{
    /* Turning the gradient round each step keeps the weights from drifting, however many run. */
    state->adam.grad_scale = -state->adam.grad_scale;
    state->adam.step++;
    double start = bench_now();
    int rc = fo_adam_update(&state->adam, &state->span, isa, run->workers, &run->report);
    bench_passes_add(passes, bench_now() - start);
    return bench_check(run, rc, &run->report);
}

static int measure_isa(bench_run *run, adam_state *state, fo_isa isa)
{
    /* The two take turns, so that whatever else loads the machine slows both alike. */
    bench_passes steps = {0};
    bench_passes sweeps = {0};
    double deadline = bench_now() + run->options.seconds;
    while (bench_passes_wanted(&steps, deadline)) {
        bench_passes_add(&sweeps, bench_sweep_time(&state->ceiling));
        int status = time_step(run, state, isa, &steps);
        if (status != BENCH_OK)
            return status;
    }

    fo_dtype dtype = state->span.dtype;
    double gparam_per_s = (double)state->span.count / BENCH_GIGA / bench_passes_median(&steps);
    double gb_per_s = gparam_per_s * (double)moved_nbytes(dtype);
    double ceiling = bench_sweep_gb(&state->ceiling) / bench_passes_median(&sweeps);
    const bench_field row[] = {
        {"benchmark", NULL, BENCH_TEXT, "adam", 0},
        {"isa", "isa", BENCH_TEXT, fo_isa_name(isa), 0},
        {"dtype", "dtype", BENCH_TEXT, bench_dtype_names[dtype], 0},
        {"gparam_per_s", "Gparam/s", BENCH_REAL, NULL, gparam_per_s},
        {"gb_per_s", "GB/s", BENCH_REAL, NULL, gb_per_s},
        {"ceiling_gb_per_s", "ceiling GB/s", BENCH_REAL, NULL, ceiling},
        {"percent_of_ceiling", "% of ceiling", BENCH_REAL, NULL, 100 * gb_per_s / ceiling},
        {"ceiling_method", NULL, BENCH_TEXT, bench_sweep_method(&state->ceiling), 0},
        {"bytes_per_param", NULL, BENCH_INTEGER, NULL, (double)moved_nbytes(dtype)},
        {"param_count", NULL, BENCH_INTEGER, NULL, (double)state->span.count},
        {"passes", NULL, BENCH_INTEGER, NULL, (double)steps.count},
    };
    bench_output_row(run, row, BENCH_COUNT(row));
    return BENCH_OK;
}

static int measure_dtype(bench_run *run, adam_state *state, fo_dtype dtype)
{
    prepare(run, state, dtype);
    int status = BENCH_OK;
    for (unsigned isa = FO_ISA_PORTABLE; isa <= FO_ISA_AVX512 && status == BENCH_OK; isa++)
        if (run->options.isas & 1U << isa && fo_isa_supported((fo_isa)isa))
            status = measure_isa(run, state, (fo_isa)isa);
    return status;
}

int bench_adam(bench_run *run)
{
    adam_state state = {
        .ceiling = {.workers = run->workers, .node = FO_ANY_NODE, .pattern = BENCH_MODIFY}};
    size_t nbytes = 0;
    int status = bench_uncached_nbytes(run, &nbytes, 2);
    if (status == BENCH_OK) {
        int rc = fo_pool_create(&state.arrays, nbytes, FO_ANY_NODE, run->workers, &run->report);
        status = bench_check(run, rc, &run->report);
    }
    if (status == BENCH_OK)
        status = bench_random_pool(run, &state.ceiling.pool, nbytes, FO_ANY_NODE);
    if (status == BENCH_OK) {
        bench_sweep_tune(&state.ceiling);
        bench_output_title(run, "Adam: median pass over %s; the ceiling is read-modify-write (%s)",
                           bench_size(nbytes).text, bench_sweep_method(&state.ceiling));
    }
    for (unsigned dtype = FO_FP32; dtype < FO_BYTES && status == BENCH_OK; dtype++)
        if (run->options.dtypes & 1U << dtype)
            status = measure_dtype(run, &state, (fo_dtype)dtype);
    fo_pool_destroy(state.ceiling.pool);
    fo_pool_destroy(state.arrays);
    return status;
}
