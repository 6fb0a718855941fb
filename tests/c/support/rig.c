#include "rig.h"

#include <stdlib.h>

#include "base/util.h"
#include "check.h"
#include "fake_os.h"
#include "kernels/kernels.h"
#include "machine.h"
#include "mock_cuda.h"
#include "numbers.h"
#include "scratch.h"

fo_place *rig_place(rig_tensor *t, int array)
{
    const size_t numbers[] = {FO_WEIGHT, FO_LOW, FO_STATE, FO_STATE + 1, FO_GRAD, FO_CARRY};
    return &t->given.places[numbers[array]];
}

static size_t nbytes_of(const rig_tensor *t, int array)
{
    size_t size = fo_dtype_size(t->given.dtype);
    const size_t sizes[] = {size, 2, 4, 4, size, 2};
    return t->given.count * sizes[array];
}

static size_t padded(size_t nbytes)
{
    return fo_round_up(nbytes, FO_IO_ALIGN);
}

/* Each array is an allocation of its exact size, so that the sanitizer sees any overrun. */
static uint64_t device_alloc(const rig *r, size_t nbytes)
{
    uint64_t address = 0;
    CHECK_OK(fo_device_alloc(r->parts.device, &address, nbytes ? nbytes : 1, NULL));
    return address;
}

static void house(rig *r, rig_tensor *t, const rig_spec *spec, uint64_t *swap_nbytes)
{
    t->given = (fo_tensor){.dtype = spec->dtype,
                           .count = spec->count,
                           .rule = spec->tiers[EXP_AVG] == '-' ? NULL : fo_rule_named("adam")};
    for (int array = 0; array <= CARRY; array++) {
        char letter = spec->tiers[array == CARRY ? GRAD : array];
        if (letter == '-' || ((array == LOW || array == CARRY) && spec->dtype == FO_FP32))
            continue;
        size_t nbytes = nbytes_of(t, array);
        fo_place *place = rig_place(t, array);
        t->expected[array] = allocate_zeros(padded(nbytes));
        if (letter == 'h') {
            *place = (fo_place){.tier = FO_TIER_HOST,
                                .node = FO_ANY_NODE,
                                .address = (uintptr_t)allocate_zeros(nbytes)};
        } else if (letter == 'd') {
            *place = (fo_place){.tier = FO_TIER_DEVICE, .address = device_alloc(r, nbytes)};
        } else {
            *place = (fo_place){.tier = FO_TIER_SWAP, .address = *swap_nbytes};
            *swap_nbytes += padded(nbytes);
        }
    }
    t->fetched = device_alloc(r, nbytes_of(t, WEIGHT));
    for (size_t i = 0; i < 2; i++) {
        t->incoming[i] = device_alloc(r, nbytes_of(t, GRAD));
        t->produced[i] = allocate_zeros(nbytes_of(t, GRAD));
    }
}

static void open_swap(rig *r, fo_io_backend backend, uint64_t nbytes)
{
    static const char *dir;
    dir = dir ? dir : scratch_dir();
    r->dir = dir;
    r->checksums = make_pool(fo_checksums_nbytes(fo_max(nbytes, 1)));
    fo_swap_options options = {.dirs = (const char *[]){dir, dir},
                               .dir_count = 2,
                               .nbytes = fo_max(nbytes, 1),
                               .queue_depth = 3,
                               .backend = backend,
                               .buffers = r->parts.staging,
                               .checksums = r->checksums};
    CHECK_THAT(fo_swap_open(&r->parts.swap, &options, &r->report) == 0, "%s", r->report.error);
}

rig *rig_create(rig_options options)
{
    rig *r = allocate_zeros(sizeof *r);
    fo_tensor *given = allocate_zeros(options.count * sizeof *given);
    *r = (rig){.cuda = options.cuda,
               .count = options.count,
               .tensors = allocate_zeros(options.count * sizeof(rig_tensor)),
               .all = allocate_zeros(options.count * sizeof(size_t)),
               .stream = options.cuda ? mock_cuda_compute_stream() : NULL,
               .parts = {.tensors = given,
                         .tensor_count = options.count,
                         .names = options.names,
                         .span_capacity = options.span_capacity,
                         .workers = start_workers(options.worker_count ? options.worker_count : 3),
                         .device = open_device(options.cuda ? 0 : FO_HOST_DEVICE)}};
    uint64_t swap_nbytes = 0;
    size_t largest = 0;
    for (size_t i = 0; i < options.count; i++) {
        house(r, &r->tensors[i], &options.specs[i], &swap_nbytes);
        r->tensors[i].given.streams_update = options.stream_nbytes > 0;
        given[i] = r->tensors[i].given;
        r->all[i] = i;
        largest = fo_max(largest, options.specs[i].count);
    }
    r->parts.staging = make_pool(fo_max(options.buffer_count, 1) * fo_staging_nbytes(largest));
    memset(fo_pool_base(r->parts.staging), 0xFF, fo_pool_nbytes(r->parts.staging)); /* NaNs. */
    CHECK(fo_device_pin(r->parts.device, r->parts.staging, NULL));
    r->parts.stream_nbytes = options.stream_nbytes;
    r->parts.stream_address = device_alloc(r, options.stream_nbytes);
    open_swap(r, options.backend, swap_nbytes);
    for (size_t i = 0; i < options.count; i++)
        rig_overwrite(r, i, WEIGHT);
    CHECK_THAT(fo_pipeline_create(&r->pipeline, &r->parts, &r->report) == 0, "%s", r->report.error);
    return r;
}

static void release(const rig *r, rig_tensor *t)
{
    for (int array = 0; array <= CARRY; array++) {
        const fo_place *place = rig_place(t, array);
        if (place->tier == FO_TIER_HOST)
            free(fo_pointer(place->address));
        if (place->tier == FO_TIER_DEVICE)
            fo_device_free(r->parts.device, place->address);
        free(t->expected[array]);
    }
    fo_device_free(r->parts.device, t->fetched);
    for (size_t i = 0; i < 2; i++) {
        fo_device_free(r->parts.device, t->incoming[i]);
        free(t->produced[i]);
    }
}

void rig_destroy(rig *r)
{
    fo_pipeline_destroy(r->pipeline);
    CHECK_EQUAL(mock_cuda_unfinished_copy_count(), 0);
    mock_cuda_forget_kernels();
    for (size_t i = 0; i < r->count; i++)
        release(r, &r->tensors[i]);
    fo_device_free(r->parts.device, r->parts.stream_address);
    fo_swap_close(r->parts.swap);
    fo_pool_destroy(r->checksums);
    fo_device_unpin(r->parts.device, r->parts.staging);
    fo_pool_destroy(r->parts.staging);
    fo_device_close(r->parts.device);
    fo_workers_destroy(r->parts.workers);
    free((void *)r->parts.tensors);
    free(r->all);
    free(r->tensors);
    free(r);
    CHECK_EQUAL(fake_os_live_resources(), 0);
    CHECK_EQUAL(mock_cuda_live_resources(), 0);
}

/* The kernel has tests of its own. What matters here is the order: chunk by chunk. */
static void model_gradient(rig_tensor *t, unsigned kernel, void *addend)
{
    const fo_kernel *kernels = NULL;
    CHECK_OK(fo_kernels_select(&kernels, FO_ISA_AUTO, NULL));
    char *arrays[] = {
        [FO_ADDEND] = addend, [FO_GRAD] = t->expected[GRAD], [FO_CARRY] = t->expected[CARRY]};
    t->sum_squares = 0;
    for (size_t start = 0; start < t->given.count; start += FO_CHUNK_COUNT) {
        fo_task task = {.count = fo_min(t->given.count - start, FO_CHUNK_COUNT),
                        .dtype = t->given.dtype};
        for (size_t i = 0; i < FO_COUNT_OF(arrays); i++)
            task.arrays[i] = arrays[i] ? arrays[i] + start * fo_dtype_size(task.dtype) : NULL;
        t->sum_squares += kernels[kernel](task);
    }
}

void rig_overwrite(rig *r, size_t tensor, int array)
{
    rig_tensor *t = &r->tensors[tensor];
    const fo_place *place = rig_place(t, array);
    size_t nbytes = nbytes_of(t, array);
    if (array == LOW || t->given.dtype == FO_BYTES)
        random_bytes(t->expected[array], nbytes);
    else
        random_values(array == EXP_AVG ? FO_FP32 : t->given.dtype, t->expected[array],
                      t->given.count);
    if (array == GRAD)
        model_gradient(t, FO_KERNEL_MEASURE, NULL);
    if (place->tier == FO_TIER_SWAP)
        CHECK_OK(
            fo_swap_write(r->parts.swap, t->expected[array], padded(nbytes), place->address, NULL));
    else
        memcpy(fo_pointer(place->address), t->expected[array], nbytes);
}

static uint64_t produce_grad(rig *r, size_t tensor, bool accumulate)
{
    rig_tensor *t = &r->tensors[tensor];
    void *grad = t->produced[accumulate];
    uint64_t address = t->incoming[accumulate];
    random_values(t->given.dtype, grad, t->given.count);
    if (r->cuda)
        mock_cuda_launch_copy(fo_pointer(address), grad, nbytes_of(t, GRAD));
    else
        memcpy(fo_pointer(address), grad, nbytes_of(t, GRAD));
    return address;
}

static void model_put_grad(rig_tensor *t, uint64_t count)
{
    model_gradient(t, fo_sum_kernel(t->given.dtype, count), t->produced[count > 0]);
}

int rig_put_grad(rig *r, size_t tensor, uint64_t count)
{
    uint64_t address = produce_grad(r, tensor, count > 0);
    int rc =
        fo_pipeline_put_grads(r->pipeline, &tensor, &address, &count, 1, r->stream, &r->report);
    if (rc == 0)
        model_put_grad(&r->tensors[tensor], count);
    return rc;
}

int rig_put_grads(rig *r, uint64_t count)
{
    uint64_t *addresses = allocate_zeros(2 * r->count * sizeof *addresses);
    uint64_t *counts = addresses + r->count;
    for (size_t i = 0; i < r->count; i++) {
        addresses[i] = produce_grad(r, i, count > 0);
        counts[i] = count;
    }
    int rc = fo_pipeline_put_grads(r->pipeline, r->all, addresses, counts, r->count, r->stream,
                                   &r->report);
    for (size_t i = 0; rc == 0 && i < r->count; i++)
        model_put_grad(&r->tensors[i], count);
    free(addresses);
    return rc;
}

int rig_update(rig *r, uint64_t step)
{
    size_t *trained = allocate_zeros(r->count * sizeof *trained);
    fo_adam *adams = allocate_zeros(r->count * sizeof *adams);
    fo_step *steps = allocate_zeros(r->count * sizeof *steps);
    size_t count = 0;
    for (size_t i = 0; i < r->count; i++) {
        if (!r->tensors[i].expected[EXP_AVG])
            continue;
        trained[count] = i;
        steps[count] = (fo_step){
            {1e-3 * (double)(1 + i % 7), 0.9, 0.99, 1e-8, 0.1, (double)(i % 2)}, 0.5, step};
        adams[count++] = (fo_adam){.lr = 1e-3 * (double)(1 + i % 7),
                                   .beta1 = 0.9,
                                   .beta2 = 0.99,
                                   .eps = 1e-8,
                                   .weight_decay = 0.1,
                                   .grad_scale = 0.5,
                                   .step = step,
                                   .decoupled = i % 2};
    }
    int rc = fo_pipeline_update(r->pipeline, trained, steps, count, r->stream, &r->report);
    for (size_t i = 0; rc == 0 && i < count; i++) {
        const rig_tensor *t = &r->tensors[trained[i]];
        fo_adam_span span = {.dtype = t->given.dtype,
                             .count = t->given.count,
                             .weight = t->expected[WEIGHT],
                             .low = t->expected[LOW],
                             .exp_avg = t->expected[EXP_AVG],
                             .exp_avg_sq = t->expected[EXP_AVG_SQ],
                             .grad = t->expected[GRAD]};
        CHECK_OK(fo_adam_update(&adams[i], &span, FO_ISA_AUTO, NULL, NULL));
    }
    free(steps);
    free(adams);
    free(trained);
    return rc;
}

int rig_fetch(rig *r)
{
    uint64_t *addresses = allocate_zeros(r->count * sizeof *addresses);
    for (size_t i = 0; i < r->count; i++)
        addresses[i] = r->tensors[i].fetched;
    int rc = fo_pipeline_fetch(r->pipeline, r->all, addresses, r->count, r->stream, &r->report);
    free(addresses);
    return rc;
}

int rig_wait(rig *r)
{
    return fo_pipeline_wait(r->pipeline, NULL, 0, -1, &r->report);
}

void rig_check_places(rig *r)
{
    for (size_t i = 0; i < r->count; i++) {
        rig_tensor *t = &r->tensors[i];
        for (int array = 0; array <= CARRY; array++) {
            const fo_place *place = rig_place(t, array);
            size_t nbytes = nbytes_of(t, array);
            if (place->tier == FO_TIER_NONE)
                continue;
            void *copy = place->tier == FO_TIER_SWAP ? allocate_zeros(padded(nbytes)) : NULL;
            if (copy)
                CHECK_OK(fo_swap_read(r->parts.swap, copy, padded(nbytes), place->address, NULL));
            const void *actual = copy ? copy : fo_pointer(place->address);
            CHECK_THAT(memcmp(actual, t->expected[array], nbytes) == 0,
                       "tensor %zu, array %d, tier %d", i, array, place->tier);
            free(copy);
        }
    }
}

void rig_check_fetched(const rig *r)
{
    for (size_t i = 0; i < r->count; i++) {
        const rig_tensor *t = &r->tensors[i];
        CHECK_THAT(memcmp(fo_pointer(t->fetched), t->expected[WEIGHT], nbytes_of(t, WEIGHT)) == 0,
                   "tensor %zu", i);
    }
}

void rig_check_sums(const rig *r)
{
    for (size_t i = 0; i < r->count; i++)
        CHECK_THAT(fo_pipeline_grad_sum_squares(r->pipeline, i) == r->tensors[i].sum_squares,
                   "tensor %zu", i);
}
