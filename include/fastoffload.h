/* The fastoffload core: host pools, swap, copy streams, update rules, and the pipeline that
 * overlaps them.
 *
 * Conventions, unless an entry says otherwise:
 *   Errors:    a function returns 0 or a negative errno, and never prints or exits. It writes its
 *              `out` argument only on success.
 *   Options:   zero-initialise every struct and set fields by name. Zero selects the default, so
 *              later releases can add fields.
 *   Ownership: an object borrows the objects it was made from. Destroy in reverse order. Every
 *              destructor accepts NULL.
 *   Threads:   any thread may call any function at any time, except a destructor. No object
 *              survives fork(). */
#ifndef FASTOFFLOAD_H
#define FASTOFFLOAD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FO_MUST_CHECK __attribute__((warn_unused_result))

/* What a call has to tell its user. Zero it before the first call; NULL discards it. */
typedef struct fo_report {
    char error[512];      /* After a failure: the value, the cause and the remedy. */
    char fallbacks[1024]; /* One line is appended for each slower path that was taken. */
} fo_report;

/* ---- The machine ---------------------------------------------------------------------------- */

/* What this process may use, after every cgroup (v1 or v2) above it. */
typedef struct fo_limits {
    uint64_t total_nbytes;     /* Installed RAM, or the tightest cgroup limit. */
    uint64_t available_nbytes; /* What can be had now, counting reclaimable page cache. */
    unsigned cpu_quota;        /* In whole CPUs, rounded up. 0: none. */
} fo_limits;

/* Read `root`/proc and the cgroup mounts below `root`. NULL is the real root. */
FO_MUST_CHECK int fo_limits_read(fo_limits *out, const char *root, fo_report *report);

#define FO_MAX_NODES 64
#define FO_MAX_CPUS 2048
#define FO_ANY_NODE (-1)

typedef struct fo_node {
    int id;                          /* The kernel's number for it. */
    uint64_t free_nbytes;            /* Counts reclaimable page cache. */
    uint64_t cpus[FO_MAX_CPUS / 64]; /* Bit set of its CPUs that this process may run on. */
    uint8_t distance[FO_MAX_NODES];  /* To nodes[i] of the same topology. */
} fo_node;

/* Plain data: fill one in by hand to place memory and workers for another machine. */
typedef struct fo_topology {
    unsigned node_count;
    unsigned cpu_quota; /* As in fo_limits. */
    fo_node nodes[FO_MAX_NODES];
} fo_topology;

/* Describe this machine. Falls back to one node where NUMA cannot be queried. */
FO_MUST_CHECK int fo_topology_detect(fo_topology *out, fo_report *report);

/* The CPUs that can be kept busy: those allowed, capped by the quota. At least 1. */
unsigned fo_topology_cpu_count(const fo_topology *topology);

/* Choose a node for `nbytes` and debit it: `near_node` while it has room, then the nearest that
 * has, then the emptiest. Returns the node's id. Threads: one caller per `topology`. */
int fo_topology_place(fo_topology *topology, int near_node, uint64_t nbytes);

/* ---- Workers -------------------------------------------------------------------------------- */

typedef struct fo_workers fo_workers;

/* Start `count` threads (0: fo_topology_cpu_count), shared among the nodes in proportion to their
 * CPUs and confined to them. With CPUs to spare, they avoid the caller's. `topology` is copied. */
FO_MUST_CHECK int fo_workers_create(fo_workers **out, const fo_topology *topology, unsigned count,
                                    fo_report *report);
void fo_workers_destroy(fo_workers *workers);
unsigned fo_workers_count(const fo_workers *workers);

/* Call `fn(context, i)` for each i below `count` on the workers of `node` (the nearest, if it has
 * none; all, for FO_ANY_NODE), and wait. While those are all busy, idle workers of other nodes
 * help. Threads: never from a worker. */
void fo_workers_run(fo_workers *workers, int node, void (*fn)(void *context, size_t index),
                    void *context, size_t count);

/* ---- Host pools ----------------------------------------------------------------------------- */

typedef struct fo_pool fo_pool;

/* Map `nbytes` of zeros, rounded up to a page and no further, preferring `node` (or FO_ANY_NODE)
 * and huge pages, and fault them in on `workers`. A forked child does not inherit the memory. */
FO_MUST_CHECK int fo_pool_create(fo_pool **out, size_t nbytes, int node, fo_workers *workers,
                                 fo_report *report);
/* The same over the first `nbytes` of `fd`, a memfd that other processes map too. It may be closed
 * afterwards. Only the process that is first to touch the pool passes `workers`; others pass NULL.
 */
FO_MUST_CHECK int fo_pool_share(fo_pool **out, int fd, size_t nbytes, int node, fo_workers *workers,
                                fo_report *report);
void fo_pool_destroy(fo_pool *pool); /* Unpin it first. */
void *fo_pool_base(const fo_pool *pool);
size_t fo_pool_nbytes(const fo_pool *pool);

/* ---- Adam ----------------------------------------------------------------------------------- */

typedef enum fo_dtype {
    FO_FP32,
    FO_FP16,
    FO_BF16,
    FO_BYTES, /* Anything else, counted in bytes. It can be fetched but not trained. */
} fo_dtype;

/* Every instruction set gives the same bits, the payload of a NaN aside. */
typedef enum fo_isa { FO_ISA_AUTO, FO_ISA_PORTABLE, FO_ISA_AVX2, FO_ISA_AVX512 } fo_isa;

bool fo_isa_supported(fo_isa isa); /* By this CPU and this kernel. */
fo_isa fo_isa_best(void);
const char *fo_isa_name(fo_isa isa);

/* One step of torch.optim.Adam or AdamW. These fields have no defaults. */
typedef struct fo_adam {
    double lr, beta1, beta2, eps, weight_decay;
    double grad_scale; /* Multiplies the gradient first: unscaling, clipping, maximising. */
    uint64_t step;     /* Counts from 1. */
    bool decoupled;    /* AdamW's decay. Otherwise it is added to the gradient. */
} fo_adam;

/* 8-bit moments keep a level: the top 11 bits of an fp32 magnitude, so 8 levels an octave. Each
 * FO_SCALE_COUNT elements share a 32-bit scale, which holds the level that code 0 stands for: the
 * first moment's in its low half, the second's in its high half. A first moment is a sign and 7
 * bits, and is 0 at code 0. A second moment is 8 bits, and is raised to code 0 from below, so that
 * it never vanishes under a first moment that has not. All zeros is the initial state. */
#define FO_SCALE_COUNT 64

/* The rule "adam_4bit" keeps the same second moment. A first moment is code * bound / 7 * root. The
 * code has 4 bits, from -7 to 7 in two's complement, and an even element's is the low half of a
 * byte. The bound is a bf16 in the low half of the scale. The root is 2^(e / 2 - 63), where e is
 * the exponent field of the element's second moment and the division rounds down. */

/* `count` elements of each array, at any alignment. A 16-bit `weight` is the high half of an fp32
 * master weight and `low` is the remainder; fp32 needs no `low`. Without it, a 16-bit weight is
 * rounded at random. */
typedef struct fo_adam_span {
    fo_dtype dtype; /* Of `weight` and `grad`. */
    size_t count;
    void *weight;
    int16_t *low;
    float *exp_avg, *exp_avg_sq;
    const void *grad;

    /* With `scales`, the moments are these two instead. */
    uint8_t *exp_avg_8bit, *exp_avg_sq_8bit;
    uint32_t *scales;

    uint64_t first_index; /* In the whole tensor. With the step, it seeds random rounding. */
} fo_adam_span;

/* Update `span` in one pass, on `workers` or, if NULL, on this thread, and wait.
 * Errors: -EINVAL for a missing array or a step of 0; -ENOTSUP for an `isa` this CPU lacks. */
FO_MUST_CHECK int fo_adam_update(const fo_adam *adam, const fo_adam_span *span, fo_isa isa,
                                 fo_workers *workers, fo_report *report);

/* Convert between fp32 and the split form, for FO_FP16 or FO_BF16. bf16 rounds ties away from zero
 * and is exact. fp16 rounds ties to even; it is exact from 2^-16 up and within 2^-40 below.
 * Halves that came from a split join to a value that splits into the same halves. */
void fo_master_split(fo_dtype dtype, const float *master, void *weight, int16_t *low, size_t count);
void fo_master_join(fo_dtype dtype, const void *weight, const int16_t *low, float *master,
                    size_t count);

/* ---- Rules ---------------------------------------------------------------------------------- */

#define FO_MAX_SETTINGS 8
#define FO_MAX_STATE 4

/* The numbers of a tensor's arrays. */
enum {
    FO_WEIGHT,
    FO_LOW, /* Of a 16-bit weight, and optional, as in fo_adam_span. */
    FO_GRAD,
    FO_CARRY, /* The low half of a long sum of 16-bit gradients, in the same format. */
    FO_STATE, /* The first array of the rule's state. */
    FO_ARRAY_COUNT = FO_STATE + FO_MAX_STATE
};

/* An array of optimizer state. All zeros is its initial value. */
typedef struct fo_state {
    const char *name;
    const char *item_type; /* As torch names it. */
    unsigned item_nbytes;
    unsigned item_count; /* How many elements of the tensor share one item. */
} fo_state;

/* A way to update a weight. Both lists end at the first NULL name, or when they are full. */
typedef struct fo_rule {
    const char *name;
    const char *settings[FO_MAX_SETTINGS];
    fo_state state[FO_MAX_STATE];
} fo_rule;

/* The rules last as long as the program. NULL past the last one, or for an unknown name. */
const fo_rule *fo_rule_at(size_t index);
const fo_rule *fo_rule_named(const char *name);

/* One step of a rule. These fields have no defaults. */
typedef struct fo_step {
    double settings[FO_MAX_SETTINGS]; /* In the rule's order. A flag is 0 or 1. */
    double grad_scale;                /* As in fo_adam. */
    uint64_t step;                    /* Counts from 1. */
} fo_step;

/* Errors: -EINVAL for a step that an update would refuse. */
FO_MUST_CHECK int fo_rule_check(const fo_rule *rule, const fo_step *step, fo_report *report);

/* How many gradients of `dtype` are summed before the sum needs its carry. 0: it never does. */
uint64_t fo_plain_sum_limit(fo_dtype dtype);

/* ---- Swap ----------------------------------------------------------------------------------- */

#define FO_IO_ALIGN 4096

typedef struct fo_swap fo_swap;
typedef enum fo_io_backend { FO_IO_AUTO, FO_IO_URING, FO_IO_THREADS } fo_io_backend;

typedef struct fo_swap_options {
    const char *const *dirs; /* The space is striped evenly over these. */
    unsigned dir_count;
    uint64_t nbytes;
    size_t block_nbytes;   /* The largest single request, FO_IO_ALIGN-aligned. Default: 1 MiB. */
    unsigned queue_depth;  /* Requests in flight, per directory on average. Default: 32. */
    fo_io_backend backend; /* FO_IO_AUTO falls back to threads; FO_IO_URING fails instead. */
    fo_pool *buffers;      /* Optional: where most transfers start or end, to be registered. */
    const int *fds;        /* Optional: a file in each directory, borrowed in place of a new one.
                            * Processes that pass the same files, one after another, share a swap. */
    fo_pool *checksums;    /* Optional: fo_checksums_nbytes() of zeros, shared as the files are.
                            * With it, a read of anything but the last write fails with -EBADMSG. */
} fo_swap_options;

size_t fo_checksums_nbytes(uint64_t swap_nbytes); /* A 1,024th, in whole pages. */

/* Reserve `nbytes` of zeros in files that have no name, so that no other user can open them and
 * they vanish with the process. */
FO_MUST_CHECK int fo_swap_open(fo_swap **out, const fo_swap_options *options, fo_report *report);
void fo_swap_close(fo_swap *swap);
const char *fo_swap_backend_name(const fo_swap *swap); /* "io_uring" or "threads". */

/* Move `nbytes` as a queue of blocks, and wait. Concurrent calls share the queue.
 * Threads: with checksums, no range is read while it is being written.
 * Errors:  -EINVAL past the end, or unless buffer, size and offset are all FO_IO_ALIGN-aligned. */
FO_MUST_CHECK int fo_swap_read(fo_swap *swap, void *dst, size_t nbytes, uint64_t offset,
                               fo_report *report);
FO_MUST_CHECK int fo_swap_write(fo_swap *swap, const void *src, size_t nbytes, uint64_t offset,
                                fo_report *report);

/* The whole space as memory, through the page cache, until the swap is closed. Transfers bypass
 * that cache: touch the view only while none is in flight, and sync before the next one. */
void *fo_swap_view(const fo_swap *swap);
FO_MUST_CHECK int fo_swap_sync_view(fo_swap *swap, fo_report *report);

/* With checksums, verify an aligned range of the view before reading it, and seal it after writing
 * it. Without them, these only check the range. */
FO_MUST_CHECK int fo_swap_verify_view(fo_swap *swap, size_t nbytes, uint64_t offset,
                                      fo_report *report);
FO_MUST_CHECK int fo_swap_seal_view(fo_swap *swap, size_t nbytes, uint64_t offset,
                                    fo_report *report);

/* ---- Devices -------------------------------------------------------------------------------- */

typedef struct fo_device fo_device;
typedef enum fo_direction { FO_H2D, FO_D2H } fo_direction;

#define FO_HOST_DEVICE (-1) /* Host memory stands in for the GPU's, and threads do its work. */

/* Open CUDA device `ordinal` in its primary context, or FO_HOST_DEVICE, with one copy stream per
 * direction, one for copies between devices and one for kernels. If the kernels do not load, as on
 * a card older than the V100, the CPU does their work, and the fallback is reported.
 * Errors: -ENODEV without a driver or such a device. */
FO_MUST_CHECK int fo_device_open(fo_device **out, int ordinal, fo_report *report);
void fo_device_close(fo_device *device);
const char *fo_device_name(const fo_device *device);
int fo_device_ordinal(const fo_device *device);
int fo_device_node(const fo_device *device);         /* FO_ANY_NODE if unknown. */
double fo_device_bandwidth(const fo_device *device); /* Its memory's peak in bytes/s, or 0. */

/* Lock `pool` for DMA. Where that fails, copies still work: reports the fallback, returns false. */
bool fo_device_pin(fo_device *device, fo_pool *pool, fo_report *report);
void fo_device_unpin(fo_device *device, fo_pool *pool); /* Only after a pin that succeeded. */

/* Device memory, for programs that have no allocator of their own. */
FO_MUST_CHECK int fo_device_alloc(fo_device *device, uint64_t *out, size_t nbytes,
                                  fo_report *report);
void fo_device_free(fo_device *device, uint64_t address);

/* Device memory that processes share, as they would a memfd. Creating it gives a descriptor, which
 * any process may map for its own device if that has peer access. The memory lasts until all have
 * closed and unmapped it, so it may outlive its creator. Its contents start undefined. Unmapping
 * waits for all that is queued on the device. */
FO_MUST_CHECK int fo_device_share(fo_device *device, int *fd, size_t nbytes, fo_report *report);
FO_MUST_CHECK int fo_device_map(fo_device *device, uint64_t *out, int fd, size_t nbytes,
                                fo_report *report);
void fo_device_unmap(fo_device *device, uint64_t address, size_t nbytes);

/* Copy on the stream of `direction`, and wait. The two directions run at once. */
FO_MUST_CHECK int fo_device_copy(fo_device *device, fo_direction direction, uint64_t address,
                                 void *host, size_t nbytes, fo_report *report);

/* As fo_master_split() and fo_master_join(), with the same bits, for arrays in device memory. The
 * work takes its turn on `stream`, a CUstream, and may not have run when the call returns. */
FO_MUST_CHECK int fo_device_master_split(fo_device *device, fo_dtype dtype, uint64_t master,
                                         uint64_t weight, uint64_t low, size_t count, void *stream,
                                         fo_report *report);
FO_MUST_CHECK int fo_device_master_join(fo_device *device, fo_dtype dtype, uint64_t weight,
                                        uint64_t low, uint64_t master, size_t count, void *stream,
                                        fo_report *report);

/* ---- The pipeline --------------------------------------------------------------------------- */

typedef enum fo_tier { FO_TIER_NONE, FO_TIER_HOST, FO_TIER_DEVICE, FO_TIER_SWAP } fo_tier;

/* Where an array lives. In swap, it starts FO_IO_ALIGN-aligned and owns its padding. */
typedef struct fo_place {
    fo_tier tier;
    int node;         /* Of host memory: its workers do the arithmetic. */
    uint64_t address; /* A host pointer, a device pointer or a swap offset. */
    fo_swap *swap;    /* Which swap that is in. Default: the pipeline's. */
} fo_place;

/* A parameter. Each array has its own place, in any tier, and only the weight is required. State
 * needs a rule, and is given whole or not at all. */
typedef struct fo_tensor {
    fo_dtype dtype;
    /* The device updates it and measures its new gradient, though some arrays are in RAM. */
    bool streams_update;
    uint64_t count;
    const fo_rule *rule; /* NULL if it is frozen. */
    fo_place places[FO_ARRAY_COUNT];
} fo_tensor;

/* Work is cut into chunks of this many elements. The device's kernels do the arithmetic whose
 * arrays all live there, and the updates that are streamed and need no swap. The rest is the
 * workers', and the bits are the same. A chunk with an array out of their reach takes one staging
 * buffer. */
#define FO_CHUNK_COUNT ((size_t)1 << 19)

/* The size of one staging buffer, when the largest tensor has `count` elements. */
size_t fo_staging_nbytes(uint64_t count);

/* The least size of a commons pool. What it has beyond this caches swapped weights, so that members
 * who keep within that many bytes of each other read each chunk once between them. */
size_t fo_commons_nbytes(size_t tensor_count, unsigned member_count);

typedef struct fo_pipeline fo_pipeline;

typedef struct fo_pipeline_options {
    const fo_tensor *tensors; /* Copied. Calls name a tensor by its index here. */
    size_t tensor_count;
    fo_workers *workers;
    fo_device *device;
    fo_swap *swap;    /* Needed only for places in swap. */
    fo_pool *staging; /* Room for one staging buffer at least; several per worker to overlap. */
    fo_isa isa;

    /* Device memory that the arrays of a streamed update pass through, with room for one staging
     * buffer at least. Without it, the workers do those updates. */
    uint64_t stream_address;
    size_t stream_nbytes;

    /* For processes that keep one copy of the weights between them, in shared pools, device
     * memory or swap. All list the same tensors, and each has the rest of those that it updates. */
    fo_pool *commons;              /* A shared pool of zeros; see fo_commons_nbytes(). */
    unsigned member, member_count; /* This process, counting from 0, and how many there are. */

    const char *const *names; /* Optional, and borrowed: each tensor's, to start its errors. */
    size_t span_capacity;     /* How many spans of the timeline to hold. Default: record none. */
} fo_pipeline_options;

FO_MUST_CHECK int fo_pipeline_create(fo_pipeline **out, const fo_pipeline_options *options,
                                     fo_report *report);
void fo_pipeline_destroy(fo_pipeline *pipeline); /* Finishes what was submitted. */

/* The calls from here to fo_pipeline_follow() submit work and return at once.
 * Order:     work on one tensor runs in the order submitted, and no other order holds. Device
 *            memory is touched only after all that is now queued on `stream`, a CUstream.
 * Ownership: device memory named in a call is borrowed until fo_pipeline_wait() covers its tensor.
 * Errors:    -EINVAL for an unknown or repeated tensor, or one without the arrays needed; -EAGAIN
 *            if one has too much queued, so wait for it and retry. Nothing is queued then. After
 *            a transfer has failed, every call returns that failure: the state is not whole. */

/* Copy each tensor's weight to its device address. */
FO_MUST_CHECK int fo_pipeline_fetch(fo_pipeline *pipeline, const size_t *tensors,
                                    const uint64_t *addresses, size_t count, void *stream,
                                    fo_report *report);

/* Replace each tensor's weight with the one at its device address. */
FO_MUST_CHECK int fo_pipeline_put_weight(fo_pipeline *pipeline, const size_t *tensors,
                                         const uint64_t *addresses, size_t count, void *stream,
                                         fo_report *report);

/* Put the gradient at each device address into its tensor's sum, which holds counts[i] gradients so
 * far, and take the result's sum of squares on the way. A count of 0 replaces the sum. Below
 * fo_plain_sum_limit() the addition is rounded to the dtype, as in torch. From there on the sum is
 * split between gradient and carry; at the limit itself the carry is taken as zero. The sum of
 * squares and the update do not read the carry. */
FO_MUST_CHECK int fo_pipeline_put_grads(fo_pipeline *pipeline, const size_t *tensors,
                                        const uint64_t *addresses, const uint64_t *counts,
                                        size_t count, void *stream, fo_report *report);

/* Take the sum of squares of gradients that the caller wrote in their places. */
FO_MUST_CHECK int fo_pipeline_measure_grads(fo_pipeline *pipeline, const size_t *tensors,
                                            size_t count, void *stream, fo_report *report);

/* Read the swapped optimizer state that an update of `tensors` would need first, into up to half
 * of the staging buffers. This replaces what was read ahead before, so pass none before changing
 * swapped state through the view. */
FO_MUST_CHECK int fo_pipeline_read_ahead(fo_pipeline *pipeline, const size_t *tensors, size_t count,
                                         fo_report *report);

/* Take steps[i] by the rule of tensors[i], favouring the earlier ones. Swap traffic starts at once,
 * wherever in the list its tensors stand. */
FO_MUST_CHECK int fo_pipeline_update(fo_pipeline *pipeline, const size_t *tensors,
                                     const fo_step *steps, size_t count, void *stream,
                                     fo_report *report);

/* Every change to a shared weight is made by one member while no other reads it. That member then
 * publishes, and each of the others follows: its later work on tensors[i] waits for writers[i].
 * A writer that fails or dies first fails its followers with -EPIPE. */
FO_MUST_CHECK int fo_pipeline_publish(fo_pipeline *pipeline, const size_t *tensors, size_t count,
                                      fo_report *report);
FO_MUST_CHECK int fo_pipeline_follow(fo_pipeline *pipeline, const size_t *tensors,
                                     const uint64_t *writers, size_t count, fo_report *report);

/* Give `tensor` other places, which the caller has filled. What was read ahead is dropped.
 * Errors: -EBUSY while it has work; -EINVAL for another dtype or count, or a shared weight that
 * would move. */
FO_MUST_CHECK int fo_pipeline_relocate(fo_pipeline *pipeline, size_t tensor, const fo_tensor *moved,
                                       fo_report *report);

/* Fail the pipeline with -ECANCELED and `reason`, as a transfer would, unless it has failed. It is
 * for a caller whose own part of an update broke off. Work that has not started is skipped. */
void fo_pipeline_abandon(fo_pipeline *pipeline, const char *reason);

/* Wait until all work on `tensors` (NULL: on every tensor) is done, copies included.
 * Errors: -ETIMEDOUT after `timeout_ms`, unless that is negative; or the transfer that failed. */
FO_MUST_CHECK int fo_pipeline_wait(fo_pipeline *pipeline, const size_t *tensors, size_t count,
                                   int timeout_ms, fo_report *report);

/* The sum of squares last taken for `tensor`, after a wait. It is summed in fp64 in a fixed order,
 * and is finite exactly when every element is. */
double fo_pipeline_grad_sum_squares(fo_pipeline *pipeline, size_t tensor);

typedef struct fo_traffic {
    uint64_t h2d_nbytes, d2h_nbytes, swap_read_nbytes, swap_write_nbytes;
    uint64_t d2d_nbytes; /* Fetched from this device's memory or a peer's. */
} fo_traffic;

fo_traffic fo_pipeline_traffic(fo_pipeline *pipeline); /* Since it was created. */

typedef enum fo_activity {
    FO_SPAN_H2D,
    FO_SPAN_D2H,
    FO_SPAN_SWAP_READ,
    FO_SPAN_SWAP_WRITE,
    FO_SPAN_GRADIENT, /* A worker adds a gradient or takes its norm. */
    FO_SPAN_UPDATE,
    FO_SPAN_KERNEL, /* The device does either. */
    FO_SPAN_D2D,
} fo_activity;

/* Work on one chunk, in nanoseconds of CLOCK_MONOTONIC. A transfer or a kernel starts when it is
 * queued. */
typedef struct fo_span {
    uint64_t start, end;
    uint32_t tensor;
    fo_activity activity;
} fo_span;

/* Move up to `capacity` of the spans recorded so far to `out`, oldest first, and return how many.
 * `*lost_count` gets the number that found no room since the last call. */
size_t fo_pipeline_take_spans(fo_pipeline *pipeline, fo_span *out, size_t capacity,
                              uint64_t *lost_count);
void fo_pipeline_stop_recording(fo_pipeline *pipeline); /* For good. What it has can be taken. */

/* ---- Blocks --------------------------------------------------------------------------------- */

/* A block is a run of a pipeline's tensors, such as a layer's, that share one device buffer. */
typedef struct fo_blocks fo_blocks;

#define FO_BUFFER_ALIGN 512 /* Of each weight in it, as torch aligns its own. */

/* Tensor i is in block block_of[i], and its weight has sizes[i] bytes. Both lists are copied.
 * Errors: -EINVAL unless the blocks count up from 0. */
FO_MUST_CHECK int fo_blocks_create(fo_blocks **out, fo_pipeline *pipeline, const size_t *block_of,
                                   const uint64_t *sizes, size_t tensor_count, fo_report *report);
void fo_blocks_destroy(fo_blocks *blocks);
size_t fo_blocks_count(const fo_blocks *blocks);

typedef struct fo_block_layout {
    const size_t *tensors;   /* To wait for. These two lists last as long as the blocks do. */
    const uint64_t *offsets; /* Of their weights in the buffer. */
    size_t count;
    uint64_t nbytes;
} fo_block_layout;

fo_block_layout fo_blocks_layout(const fo_blocks *blocks, size_t block); /* Empty if unknown. */

/* As fo_pipeline_fetch, into the buffer at `address`. */
FO_MUST_CHECK int fo_blocks_fetch(fo_blocks *blocks, size_t block, uint64_t address, void *stream,
                                  fo_report *report);

#define FO_RESIDENT (-1)       /* As a block's cost: it is stored on the device. */
#define FO_PREFETCH_HORIZON 16 /* The most blocks that are fetched ahead, with the one in use. */

typedef enum fo_pass {
    FO_PASS_INFERENCE,
    FO_PASS_FORWARD,
    FO_PASS_BACKWARD,
    FO_PASS_COUNT
} fo_pass;

/* Block i's buffer counts costs[i] bytes against `capacity`. One that has room apart costs 0. */
void fo_blocks_plan(fo_blocks *blocks, const int64_t *costs, uint64_t capacity);

/* Note that a pass has come to `block`, which is not resident, or with SIZE_MAX that a step begins.
 * Fills `window` with the blocks to have on the device, that one first, and returns their count. */
size_t fo_blocks_visit(fo_blocks *blocks, size_t block, fo_pass pass,
                       size_t window[FO_PREFETCH_HORIZON]);

/* As fo_pipeline_put_grads. The gradients join a queue, which bounds the memory that they hold. */
FO_MUST_CHECK int fo_blocks_queue_grads(fo_blocks *blocks, const size_t *tensors,
                                        const uint64_t *addresses, const uint64_t *counts,
                                        size_t count, void *stream, fo_report *report);

/* Fill `tensors`, which has room for all, with the oldest in the queue: those that are done, and
 * enough that the rest fit in `room` bytes or are one. A negative `room` takes all. Returns their
 * count. Wait for them, free their gradients, and retire them. */
size_t fo_blocks_due_grads(fo_blocks *blocks, int64_t room, size_t *tensors);
void fo_blocks_retire_grads(fo_blocks *blocks, const size_t *tensors, size_t count);

#ifdef __cplusplus
}
#endif
#endif
