/* The loops that find the RAM's ceiling.
 *
 * One sequential stream per core leaves bandwidth unused on many CPUs, since a core is bound by
 * the misses it has in flight. A ceiling measured that way would flatter Adam, which walks five
 * arrays at once. So several ways of walking are tried, and the fastest counts. */
#include <math.h>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "common.h"

#define LINE_NBYTES ((size_t)64)
#define STEP_NBYTES (2 * LINE_NBYTES)
#define MAX_STREAMS 8
#define TUNING_ROUNDS 3

/* About 4 MiB. The odd factor keeps the streams out of each other's cache sets. */
#define TASK_NBYTES (MAX_STREAMS * STEP_NBYTES * 4101)

typedef struct bench_stride {
    const char *name;
    size_t streams;      /* Equal parts of a task, walked side by side. */
    size_t ahead_nbytes; /* How far ahead to prefetch. 0 leaves it to the hardware. */
    bool non_temporal;   /* Writes only: skips reading each line before it is overwritten. */
} bench_stride;

static const bench_stride strides[] = {
    {"1 stream", 1, 0, false},
    {"1 stream, prefetched", 1, 4096, false},
    {"2 streams, prefetched", 2, 2048, false},
    {"4 streams", 4, 0, false},
    {"4 streams, prefetched", 4, 2048, false},
    {"8 streams, prefetched", MAX_STREAMS, 1024, false},
#ifdef __x86_64__
    {"non-temporal stores", 1, 0, true},
#endif
};

/* Returns a digest of what it read, so that the reads cannot be optimised away. */
typedef uint64_t kernel_fn(char *base, size_t nbytes, bench_stride stride);

/* Apply `operation` to each vector `*at`. The width is spelled out per instruction set because
 * compilers split a wider vector through the stack. */
#define DEFINE_KERNEL(name, target, vector_nbytes, operation)                                      \
    static target uint64_t name(char *base, size_t nbytes, bench_stride stride)                    \
    {                                                                                              \
        typedef uint64_t vector __attribute__((vector_size(vector_nbytes), may_alias));            \
        vector value = (vector){0} + (uintptr_t)base;                                              \
        size_t stream_nbytes = nbytes / stride.streams;                                            \
        for (size_t start = 0; start < stream_nbytes; start += STEP_NBYTES) {                      \
            for (size_t offset = start; offset < nbytes; offset += stream_nbytes) {                \
                if (stride.ahead_nbytes) {                                                         \
                    __builtin_prefetch(base + offset + stride.ahead_nbytes, 0, 2);                 \
                    __builtin_prefetch(base + offset + stride.ahead_nbytes + LINE_NBYTES, 0, 2);   \
                }                                                                                  \
                _Pragma("GCC unroll 8") for (size_t i = 0; i < STEP_NBYTES / sizeof(vector); i++)  \
                {                                                                                  \
                    vector *at = (vector *)(base + offset) + i;                                    \
                    operation;                                                                     \
                }                                                                                  \
            }                                                                                      \
        }                                                                                          \
        uint64_t digest = 0;                                                                       \
        for (size_t lane = 0; lane < sizeof(vector) / sizeof digest; lane++)                       \
            digest ^= value[lane];                                                                 \
        return digest;                                                                             \
    }

#define BASELINE
DEFINE_KERNEL(read_portable, BASELINE, 16, value ^= *at)
DEFINE_KERNEL(write_portable, BASELINE, 16, *at = value)
DEFINE_KERNEL(modify_portable, BASELINE, 16, *at += value)

#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2")))
#define AVX512 __attribute__((target("avx512f")))
DEFINE_KERNEL(read_avx2, AVX2, 32, value ^= *at)
DEFINE_KERNEL(write_avx2, AVX2, 32, *at = value)
DEFINE_KERNEL(modify_avx2, AVX2, 32, *at += value)
DEFINE_KERNEL(read_avx512, AVX512, 64, value ^= *at)
DEFINE_KERNEL(write_avx512, AVX512, 64, *at = value)
DEFINE_KERNEL(modify_avx512, AVX512, 64, *at += value)

/* Write combining fills whole lines, so wider stores would gain nothing here. */
DEFINE_KERNEL(stream_lines, BASELINE, 16, _mm_stream_si128((__m128i *)at, (__m128i)value))

static uint64_t write_non_temporal(char *base, size_t nbytes, bench_stride stride)
{
    uint64_t digest = stream_lines(base, nbytes, stride);
    _mm_sfence();
    return digest;
}
#endif

static kernel_fn *choose_kernel(const bench_sweep *sweep)
{
    static kernel_fn *const kernels[][BENCH_MODIFY + 1] = {
        [FO_ISA_PORTABLE] = {read_portable, write_portable, modify_portable},
#ifdef __x86_64__
        [FO_ISA_AVX2] = {read_avx2, write_avx2, modify_avx2},
        [FO_ISA_AVX512] = {read_avx512, write_avx512, modify_avx512},
#endif
    };
#ifdef __x86_64__
    if (sweep->stride->non_temporal)
        return write_non_temporal;
#endif
    return kernels[fo_isa_best()][sweep->pattern];
}

typedef struct pass {
    kernel_fn *kernel;
    bench_stride stride;
    char *base;
    size_t nbytes; /* Whole pages, so the last task also divides among the streams. */
} pass;

static void run_task(void *context, size_t index)
{
    const pass *job = context;
    size_t offset = index * TASK_NBYTES;
    size_t nbytes = bench_min(TASK_NBYTES, job->nbytes - offset);
    volatile uint64_t digest = job->kernel(job->base + offset, nbytes, job->stride);
    (void)digest;
}

double bench_sweep_time(bench_sweep *sweep)
{
    pass job = {.kernel = choose_kernel(sweep),
                .stride = *sweep->stride,
                .base = fo_pool_base(sweep->pool),
                .nbytes = fo_pool_nbytes(sweep->pool)};
    double start = bench_now();
    fo_workers_run(sweep->workers, sweep->node, run_task, &job,
                   (job.nbytes + TASK_NBYTES - 1) / TASK_NBYTES);
    return bench_now() - start;
}

void bench_sweep_tune(bench_sweep *sweep)
{
    const bench_stride *best = strides;
    double best_seconds = INFINITY;
    for (unsigned round = 0; round < TUNING_ROUNDS; round++) {
        for (size_t i = 0; i < BENCH_COUNT(strides); i++) {
            if (strides[i].non_temporal && sweep->pattern != BENCH_WRITE)
                continue;
            sweep->stride = &strides[i];
            double seconds = bench_sweep_time(sweep);
            if (seconds < best_seconds) {
                best = &strides[i];
                best_seconds = seconds;
            }
        }
    }
    sweep->stride = best;
}

double bench_sweep_gb(const bench_sweep *sweep)
{
    double crossings = sweep->pattern == BENCH_MODIFY ? 2 : 1;
    return crossings * (double)fo_pool_nbytes(sweep->pool) / BENCH_GIGA;
}

const char *bench_sweep_method(const bench_sweep *sweep)
{
    return sweep->stride->name;
}
