/* What the benchmarks share. A function that returns an int returns an exit status, and has
 * already told the user about any failure. */
#ifndef FASTOFFLOAD_BENCH_COMMON_H
#define FASTOFFLOAD_BENCH_COMMON_H

#include <stdio.h>

#include "fastoffload.h"

#define BENCH_PRINTF(index) __attribute__((format(printf, index, (index) + 1)))
#define BENCH_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define BENCH_MIB ((uint64_t)1 << 20U)
#define BENCH_GIB ((uint64_t)1 << 30U)
#define BENCH_GIGA 1e9 /* Rates are decimal, as drives and links are sold. */

enum { BENCH_OK, BENCH_FAILED, BENCH_BAD_INPUT };

static inline uint64_t bench_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t bench_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t bench_round_down(uint64_t value, uint64_t unit)
{
    return value - value % unit;
}

/* ---- options.c ------------------------------------------------------------------------------ */

#define BENCH_MAX_DIRS 64
#define BENCH_BLOCK_NBYTES BENCH_MIB /* This and the next are the engine's defaults. */
#define BENCH_QUEUE_DEPTH 32U

#define BENCH_RAM 1U
#define BENCH_LINK 2U
#define BENCH_SWAP 4U
#define BENCH_ADAM 8U
#define BENCH_GPU 16U
#define BENCH_ALL (BENCH_RAM | BENCH_LINK | BENCH_SWAP | BENCH_ADAM | BENCH_GPU)

typedef struct bench_options {
    unsigned benchmarks; /* Bit set. */
    bool help, json, tune;
    double seconds;
    unsigned threads; /* 0: one per usable CPU. */
    uint64_t nbytes;  /* 0: each benchmark chooses. */
    unsigned device;
    const char *dirs[BENCH_MAX_DIRS]; /* Borrowed from argv. */
    unsigned dir_count;
    uint64_t block_nbytes;
    unsigned queue_depth;
    fo_io_backend backend;
    unsigned isas, dtypes; /* Bit sets, indexed by fo_isa and fo_dtype. */
} bench_options;

extern const char bench_usage[];
extern const char *const bench_dtype_names[FO_BYTES];

FO_MUST_CHECK int bench_options_parse(bench_options *out, int argc, char **argv);

/* ---- machine.c ------------------------------------------------------------------------------ */

typedef struct bench_machine {
    char cpu[128], kernel[128];
    uint64_t cache_nbytes; /* Of the last level. 0 if unknown. */
    fo_limits limits;
    fo_topology topology;
} bench_machine;

/* Errors: those of the core, as a negative errno and in `report`. */
FO_MUST_CHECK int bench_machine_detect(bench_machine *machine, fo_report *report);

/* Name the drive and the file system under `dir`, as far as the kernel tells. */
void bench_disk_describe(const char *dir, char *text, size_t capacity);

/* ---- One invocation ------------------------------------------------------------------------- */

typedef struct bench_run {
    bench_options options;
    bench_machine machine;
    fo_workers *workers;
    fo_report report;

    /* JSON is held back until the end, so that a failure leaves no half object on stdout. */
    FILE *rows;
    char *rows_text;
    size_t rows_nbytes, row_count;
    bool needs_headings;
    char fallbacks[8192]; /* Distinct lines. */
} bench_run;

FO_MUST_CHECK int bench_ram(bench_run *run);
FO_MUST_CHECK int bench_link(bench_run *run);
FO_MUST_CHECK int bench_swap(bench_run *run);
FO_MUST_CHECK int bench_adam(bench_run *run);
FO_MUST_CHECK int bench_gpu(bench_run *run);

/* The GPU of --device, or host memory as a stand-in if there is none. */
FO_MUST_CHECK int bench_open_device(bench_run *run, fo_device **out);

/* ---- swap.c and tune.c ---------------------------------------------------------------------- */

/* The bytes of swap to work through: --size if it fits, or else as much of `wanted_nbytes` as
 * leaves the disks room. */
FO_MUST_CHECK int bench_swap_nbytes(const bench_options *options, uint64_t wanted_nbytes,
                                    uint64_t *out);

/* The RAM, and the least swap, with which `options` keep their queue full. */
uint64_t bench_swap_full_queue_nbytes(const bench_options *options);

/* Print a row for each pattern under `options`, or when tuning only for the even mix of reads and
 * writes that training makes. `gb_per_s` is that of the mix. */
FO_MUST_CHECK int bench_swap_trial(bench_run *run, const bench_options *options, double *gb_per_s);

void bench_swap_describe(const bench_options *options, char *text, size_t capacity);

FO_MUST_CHECK int bench_swap_tune(bench_run *run);

/* ---- output.c ------------------------------------------------------------------------------- */

typedef enum bench_kind { BENCH_TEXT, BENCH_INTEGER, BENCH_REAL, BENCH_FLAG } bench_kind;

typedef struct bench_field {
    const char *key;     /* In JSON. */
    const char *heading; /* In the table. NULL leaves the field out of it. */
    bench_kind kind;
    const char *text;
    double number;
} bench_field;

typedef struct bench_size_text {
    char text[32];
} bench_size_text;

bench_size_text bench_size(uint64_t nbytes); /* For people: "1.5 GiB". */

BENCH_PRINTF(2) void bench_print_error(int status, const char *format, ...);

/* Print an error and yield `status`. A macro, so that static analysis sees the value. */
#define BENCH_FAIL(status, ...) (bench_print_error(status, __VA_ARGS__), (status))

/* Say, once, that a figure was taken on a slower or less telling path. */
BENCH_PRINTF(2) void bench_fallback(bench_run *run, const char *format, ...);
void bench_take_fallbacks(bench_run *run, fo_report *report);

/* Pass on what the core call that returned `rc` left in `report`. */
static inline FO_MUST_CHECK int bench_check(bench_run *run, int rc, fo_report *report)
{
    bench_take_fallbacks(run, report);
    return rc < 0 ? BENCH_FAIL(BENCH_FAILED, "%s", report->error) : BENCH_OK;
}

FO_MUST_CHECK int bench_output_begin(bench_run *run);
BENCH_PRINTF(2) void bench_output_title(bench_run *run, const char *format, ...);
void bench_output_row(bench_run *run, const bench_field *fields, size_t count);
FO_MUST_CHECK int bench_output_end(bench_run *run, int status); /* Passes a failure on. */

/* ---- measure.c ------------------------------------------------------------------------------ */

double bench_now(void); /* In seconds. */

/* The times of whole passes over a buffer. Their median shrugs off a neighbour's bursts. */
typedef struct bench_passes {
    double seconds[4096];
    size_t count;
} bench_passes;

bool bench_passes_wanted(const bench_passes *passes, double deadline);
void bench_passes_add(bench_passes *passes, double seconds);
double bench_passes_median(bench_passes *passes);

/* Do one transfer as thread `index`. Returns the bytes moved, 0 if there is no more to do, or a
 * negative errno. */
typedef int64_t bench_transfer_fn(void *context, unsigned index, fo_report *report);

#define BENCH_MAX_CALLERS 4

/* Repeat `transfer` on `count` threads for `seconds`, and take their total bytes over the time
 * until the last has finished. */
FO_MUST_CHECK int bench_sustain(bench_run *run, bench_transfer_fn *transfer, void *context,
                                unsigned count, double seconds, double *gb_per_s);

uint64_t bench_random(uint64_t *state);

/* A pool of random bytes: hardware may compress or elide zeros. */
FO_MUST_CHECK int bench_random_pool(bench_run *run, fo_pool **out, size_t nbytes, int node);

/* The size of each of `count` buffers: --size if they fit, or else as much of `wanted_nbytes` as
 * leaves the machine room. */
FO_MUST_CHECK int bench_buffer_nbytes(bench_run *run, size_t *out, uint64_t wanted_nbytes,
                                      unsigned count);

/* The same, for buffers that must not fit in the caches. */
FO_MUST_CHECK int bench_uncached_nbytes(bench_run *run, size_t *out, unsigned count);

/* ---- sweep.c -------------------------------------------------------------------------------- */

typedef enum bench_pattern { BENCH_READ, BENCH_WRITE, BENCH_MODIFY } bench_pattern;

/* Passes over a whole pool, on the workers of `node`. */
typedef struct bench_sweep {
    fo_workers *workers;
    int node;
    fo_pool *pool;
    bench_pattern pattern;
    const struct bench_stride *stride; /* Set by bench_sweep_tune(). */
} bench_sweep;

void bench_sweep_tune(bench_sweep *sweep);       /* Pick the fastest way to walk the pool. */
double bench_sweep_time(bench_sweep *sweep);     /* Make one pass. Returns its seconds. */
double bench_sweep_gb(const bench_sweep *sweep); /* Read plus written in one pass. */
const char *bench_sweep_method(const bench_sweep *sweep);

#endif
