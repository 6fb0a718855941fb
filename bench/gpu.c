/* The update and the gradient sum on the GPU, against the peak bandwidth of its memory. They go
 * through a pipeline, as in training, so the time includes the launches and the waits. */
#include <errno.h>

#include "common.h"

#define DEFAULT_NBYTES (8 * BENCH_GIB)
#define STAND_IN_NBYTES (256 * BENCH_MIB)
#define TENSOR_COUNT 32
#define MOST_ELEMENT_NBYTES 20 /* fp32: weight, gradient, two moments and an incoming gradient. */
#define PATTERN_COUNT ((size_t)1 << 18)

typedef struct gpu_state {
    const struct format *format;
    fo_device *device;
    fo_pool *pool; /* The pipeline's staging, and before that the source of the values. */
    uint64_t address;
    size_t nbytes, count; /* Of all the memory, and the elements of one tensor. */
    fo_pipeline *pipeline;
    size_t all[TENSOR_COUNT];
    fo_tensor tensors[TENSOR_COUNT];
    uint64_t incoming[TENSOR_COUNT], counts[TENSOR_COUNT];
    fo_step steps[TENSOR_COUNT];
} gpu_state;

typedef struct format {
    const char *name, *rule;
    bool has_low;
} format;

static const format formats[] = {{"adam", "adam", true},
                                 {"adam_8bit", "adam_8bit", true},
                                 {"adam_4bit", "adam_4bit", true},
                                 {"adam_4bit_no_low", "adam_4bit", false}};

static double element_nbytes(const gpu_state *gpu, const fo_tensor *tensor, size_t array)
{
    if (array == FO_LOW && !gpu->format->has_low)
        return 0;
    if (array >= FO_STATE) {
        const fo_state *state = &tensor->rule->state[array - FO_STATE];
        return state->name ? (double)state->item_nbytes / state->item_count : 0;
    }
    if (tensor->dtype == FO_FP32)
        return array == FO_WEIGHT || array == FO_GRAD ? 4 : 0;
    return array == FO_CARRY ? 0 : 2;
}

/* Random values of `dtype` and of ordinary size, or zeros. */
static int fill(gpu_state *gpu, uint64_t address, size_t nbytes, fo_dtype dtype, bool is_zero,
                fo_report *report)
{
    float *values = fo_pool_base(gpu->pool);
    uint64_t seed = address;
    for (size_t i = 0; i < PATTERN_COUNT; i++)
        values[i] = is_zero ? 0 : (float)(int16_t)(bench_random(&seed) | 1U) * 0x1p-20F;
    void *source = values;
    size_t most = PATTERN_COUNT * sizeof *values;
    if (dtype != FO_FP32 && !is_zero) {
        source = values + PATTERN_COUNT;
        most /= 2;
        fo_master_split(dtype, values, source, (int16_t *)source + PATTERN_COUNT, PATTERN_COUNT);
    }
    int rc = 0;
    for (size_t done = 0; rc == 0 && done < nbytes; done += most)
        rc = fo_device_copy(gpu->device, FO_H2D, address + done, source,
                            bench_min(most, nbytes - done), report);
    return rc;
}

/* Each kind of array is one stretch of memory, which the tensors share. */
static int prepare(bench_run *run, gpu_state *gpu, const fo_rule *rule, fo_dtype dtype)
{
    const fo_tensor blank = {.dtype = dtype, .count = gpu->count, .rule = rule};
    for (size_t i = 0; i < TENSOR_COUNT; i++) {
        gpu->all[i] = i;
        gpu->tensors[i] = blank;
        gpu->counts[i] = 1;
        gpu->steps[i] = (fo_step){{1e-5, 0.9, 0.999, 1e-8, 0.01, 1}, 0.75, 0};
    }
    uint64_t address = gpu->address;
    int rc = 0;
    for (size_t array = 0; rc == 0 && array < FO_ARRAY_COUNT; array++) {
        bool is_incoming = array == FO_CARRY;
        size_t nbytes = (size_t)(element_nbytes(gpu, &blank, is_incoming ? FO_GRAD : array) *
                                 (double)gpu->count);
        rc = fill(gpu, address, TENSOR_COUNT * nbytes, dtype, array == FO_LOW || array >= FO_STATE,
                  &run->report);
        for (size_t i = 0; nbytes && i < TENSOR_COUNT; i++, address += nbytes) {
            if (is_incoming)
                gpu->incoming[i] = address;
            else
                gpu->tensors[i].places[array] = (fo_place){FO_TIER_DEVICE, .address = address};
        }
    }
    fo_pipeline_options options = {.tensors = gpu->tensors,
                                   .tensor_count = TENSOR_COUNT,
                                   .workers = run->workers,
                                   .device = gpu->device,
                                   .staging = gpu->pool};
    return rc < 0 ? rc : fo_pipeline_create(&gpu->pipeline, &options, &run->report);
}

static int pass(gpu_state *gpu, bool sums, fo_report *report)
{
    for (size_t i = 0; i < TENSOR_COUNT; i++) { /* Turning round keeps the weights from drifting. */
        gpu->steps[i].grad_scale *= -1;
        gpu->steps[i].step++;
    }
    int rc =
        sums ? fo_pipeline_put_grads(gpu->pipeline, gpu->all, gpu->incoming, gpu->counts,
                                     TENSOR_COUNT, NULL, report)
             : fo_pipeline_update(gpu->pipeline, gpu->all, gpu->steps, TENSOR_COUNT, NULL, report);
    return rc < 0 ? rc : fo_pipeline_wait(gpu->pipeline, NULL, 0, -1, report);
}

static int measure(bench_run *run, gpu_state *gpu, bool sums)
{
    bench_passes passes = {0};
    double deadline = bench_now() + run->options.seconds;
    while (bench_passes_wanted(&passes, deadline)) {
        double start = bench_now();
        int rc = pass(gpu, sums, &run->report);
        if (rc < 0)
            return rc;
        bench_passes_add(&passes, bench_now() - start);
    }
    const fo_tensor *tensor = &gpu->tensors[0];
    double moved = element_nbytes(gpu, tensor, FO_GRAD) * (sums ? 3 : -1); /* An update reads it. */
    for (size_t array = 0; !sums && array < FO_ARRAY_COUNT; array++)
        moved += 2 * element_nbytes(gpu, tensor, array);
    double count = (double)(TENSOR_COUNT * gpu->count);
    double gparam_per_s = count / BENCH_GIGA / bench_passes_median(&passes);
    double peak = fo_device_bandwidth(gpu->device) / BENCH_GIGA;
    const bench_field row[] = {
        {"benchmark", NULL, BENCH_TEXT, "gpu", 0},
        {"kernel", "    kernel", BENCH_TEXT, sums ? "sum" : gpu->format->name, 0},
        {"dtype", "dtype", BENCH_TEXT, bench_dtype_names[tensor->dtype], 0},
        {"gparam_per_s", "Gparam/s", BENCH_REAL, NULL, gparam_per_s},
        {"gb_per_s", "GB/s", BENCH_REAL, NULL, gparam_per_s * moved},
        {"device", NULL, BENCH_TEXT, fo_device_name(gpu->device), 0},
        {"stand_in", NULL, BENCH_FLAG, NULL, fo_device_ordinal(gpu->device) == FO_HOST_DEVICE},
        {"param_count", NULL, BENCH_INTEGER, NULL, count},
        {"peak_gb_per_s", "peak GB/s", BENCH_REAL, NULL, peak},
        {"percent_of_peak", "% of peak", BENCH_REAL, NULL,
         peak > 0 ? 100 * gparam_per_s * moved / peak : 0},
    };
    bench_output_row(run, row, BENCH_COUNT(row) - (peak > 0 ? 0 : 2));
    return 0;
}

static int measure_dtype(bench_run *run, gpu_state *gpu, fo_dtype dtype)
{
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < BENCH_COUNT(formats); i++) {
        gpu->format = &formats[i];
        if (dtype == FO_FP32 && !gpu->format->has_low)
            continue;
        rc = prepare(run, gpu, fo_rule_named(gpu->format->rule), dtype);
        if (rc == 0)
            rc = measure(run, gpu, false);
        if (rc == 0 && i == 0)
            rc = measure(run, gpu, true);
        fo_pipeline_destroy(gpu->pipeline);
        gpu->pipeline = NULL;
    }
    return rc;
}

/* Without --size, as much of the default as the card has free. */
static int allocate(bench_run *run, gpu_state *gpu)
{
    gpu->nbytes = run->options.nbytes ? run->options.nbytes : DEFAULT_NBYTES;
    if (fo_device_ordinal(gpu->device) == FO_HOST_DEVICE) {
        int status = bench_buffer_nbytes(run, &gpu->nbytes, STAND_IN_NBYTES, 1);
        if (status != BENCH_OK)
            return status;
    }
    const size_t unit = 16 * (size_t)FO_SCALE_COUNT; /* Every array is then aligned. */
    for (;; gpu->nbytes /= 2) {
        gpu->count = bench_max(
            bench_round_down(gpu->nbytes / TENSOR_COUNT / MOST_ELEMENT_NBYTES, unit), unit);
        int rc = fo_device_alloc(gpu->device, &gpu->address,
                                 gpu->count * TENSOR_COUNT * MOST_ELEMENT_NBYTES, &run->report);
        if (rc == 0)
            return BENCH_OK;
        if (rc != -ENOMEM || run->options.nbytes || gpu->nbytes <= STAND_IN_NBYTES)
            return BENCH_FAIL(BENCH_FAILED, "cannot hold %s on %s; lower --size (%s)",
                              bench_size(gpu->nbytes).text, fo_device_name(gpu->device),
                              run->report.error);
    }
}

static int measure_device(bench_run *run, gpu_state *gpu)
{
    int status = allocate(run, gpu);
    if (status != BENCH_OK)
        return status;
    int rc = fo_pool_create(&gpu->pool, fo_staging_nbytes(FO_CHUNK_COUNT), FO_ANY_NODE,
                            run->workers, &run->report);
    bool pinned = rc == 0 && fo_device_pin(gpu->device, gpu->pool, &run->report);
    bench_output_title(run, "GPU kernels: %s, median pass over %d tensors of %zu elements",
                       fo_device_name(gpu->device), TENSOR_COUNT, gpu->count);
    for (unsigned dtype = FO_FP32; rc == 0 && dtype < FO_BYTES; dtype++)
        if (run->options.dtypes & 1U << dtype)
            rc = measure_dtype(run, gpu, (fo_dtype)dtype);
    if (pinned)
        fo_device_unpin(gpu->device, gpu->pool);
    fo_pool_destroy(gpu->pool);
    fo_device_free(gpu->device, gpu->address);
    return bench_check(run, rc, &run->report);
}

int bench_gpu(bench_run *run)
{
    gpu_state gpu = {0};
    int status = bench_open_device(run, &gpu.device);
    bool is_asked_for = run->options.benchmarks == BENCH_GPU;
    if (status == BENCH_OK && (is_asked_for || fo_device_ordinal(gpu.device) != FO_HOST_DEVICE))
        status = measure_device(run, &gpu);
    fo_device_close(gpu.device);
    return status;
}
