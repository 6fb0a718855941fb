/* What the pipeline computes and moves: wherever arrays live, the bits of Adam on plain arrays. */
#include <math.h>
#include <pthread.h>

#include "base/request.h"
#include "support/check.h"
#include "support/fake_os.h"
#include "support/machine.h"
#include "support/mock_cuda.h"
#include "support/numbers.h"
#include "support/rig.h"

#define COMBINATIONS 243 /* Three tiers for each of five arrays. */

static void check_all(rig *r)
{
    CHECK_THAT(rig_wait(r) == 0, "%s", r->report.error);
    rig_check_sums(r);
    rig_check_fetched(r);
    rig_check_places(r);
}

/* The three kinds of step between them make every call, each as deep in the queue as it goes. */
static void train(rig *r, uint64_t step)
{
    for (size_t i = r->count; i--;) {
        if (step % 3 == 0) {
            rig_overwrite(r, i, GRAD);
            CHECK_OK(fo_pipeline_measure_grads(r->pipeline, &i, 1, r->stream, NULL));
        } else {
            CHECK_OK(rig_put_grad(r, i, 0));
        }
        if (step % 3 == 1)
            CHECK_OK(rig_put_grad(r, i, 1));
    }
    if (step % 3 != 1)
        CHECK_OK(fo_pipeline_read_ahead(r->pipeline, r->all, r->count, NULL));
    CHECK_OK(rig_update(r, step));
    CHECK_OK(rig_fetch(r));
    check_all(r);
}

static void train_with_jitter(rig_options options, uint64_t steps, unsigned microseconds)
{
    rig *r = rig_create(options);
    for (uint64_t step = 1; step <= steps; step++) {
        fo_jitter_set(microseconds);
        train(r, step);
    }
    fo_jitter_set(0);
    rig_destroy(r);
}

static void test_every_combination_of_tiers_gives_the_bits_of_plain_arrays(void)
{
    const size_t counts[] = {1, 33, 2047, 2048, 2049, 4100};
    char tiers[COMBINATIONS][ARRAY_COUNT];
    for (size_t i = 0; i < COMBINATIONS; i++)
        for (size_t array = 0, rest = i; array < ARRAY_COUNT; array++, rest /= 3)
            tiers[i][array] = "hds"[rest % 3];
    const rig_options setups[] = {{.buffer_count = 1, .backend = FO_IO_AUTO},
                                  {.buffer_count = 40, .backend = FO_IO_THREADS},
                                  {.buffer_count = 7, .cuda = true, .stream_nbytes = FO_MIB}};
    for (size_t k = 0; k < FO_COUNT_OF(setups); k++) {
        rig_spec specs[COMBINATIONS];
        for (size_t i = 0; i < COMBINATIONS; i++) /* Over the setups, each meets every dtype. */
            specs[i] = (rig_spec){(fo_dtype)((i / 3 + k) % 3),
                                  counts[random_bits() % FO_COUNT_OF(counts)], tiers[i]};
        rig_options options = setups[k];
        options.specs = specs;
        options.count = COMBINATIONS;
        train_with_jitter(options, 3, k ? 50 : 0);
    }
}

static void test_tensors_of_several_chunks_or_none_give_the_bits_of_plain_arrays(void)
{
    const rig_spec specs[] = {
        {FO_FP16, 2 * FO_CHUNK_COUNT + 77, "hhssh"},
        {FO_BF16, FO_CHUNK_COUNT + 1, "ssdhs"},
        {FO_FP32, FO_CHUNK_COUNT + 2049, "d-hdd"},
        {FO_BF16, FO_CHUNK_COUNT + 65, "shddd"},
        {FO_FP16, 0, "sssss"},
        {FO_BF16, 0, "ddddd"},
        {FO_FP32, 0, "h-hhh"},
    };
    rig_options options = {.specs = specs, .count = FO_COUNT_OF(specs), .buffer_count = 1};
    train_with_jitter(options, 1, 500);
    options.buffer_count = 6;
    options.cuda = true;
    train_with_jitter(options, 2, 500);
}

static void test_a_streamed_update_has_the_same_bits_in_pieces_of_any_size(void)
{
    const rig_spec specs[] = {{FO_FP16, 2 * FO_CHUNK_COUNT + 77, "hhhhh"},
                              {FO_BF16, 3 * FO_CHUNK_COUNT + 1, "dhhdd"},
                              {FO_FP32, 0, "h-hhh"}};
    rig_options options = {.specs = specs, .count = FO_COUNT_OF(specs), .cuda = true};
    for (size_t buffers = 1; buffers < 20; buffers *= 4) {
        options.stream_nbytes = buffers * fo_staging_nbytes(FO_CHUNK_COUNT);
        train_with_jitter(options, 1, 100);
    }
}

static void test_one_call_takes_the_gradients_of_several_tensors(void)
{
    const rig_spec specs[] = {{FO_FP16, FO_CHUNK_COUNT + 77, "hhhhh"},
                              {FO_BF16, 2049, "hhhhs"},
                              {FO_FP32, 33, "d-ddd"},
                              {FO_FP16, 0, "hhhhh"}};
    rig *r = rig_create((rig_options){.specs = specs, .count = FO_COUNT_OF(specs), .cuda = true});
    CHECK_OK(rig_put_grads(r, 0));
    CHECK_OK(rig_put_grads(r, 1));
    CHECK_OK(rig_fetch(r));
    check_all(r);
    for (size_t i = 0; i < r->count; i++)
        rig_overwrite(r, i, GRAD);
    CHECK_OK(fo_pipeline_measure_grads(r->pipeline, r->all, r->count, r->stream, NULL));
    check_all(r);
    rig_destroy(r);
}

static void test_a_long_sum_keeps_its_carry_in_any_tier(void)
{
    const rig_spec specs[] = {{FO_BF16, FO_CHUNK_COUNT + 77, "h---s"},
                              {FO_BF16, 2049, "h---h"},
                              {FO_BF16, 33, "h---d"},
                              {FO_FP16, 2049, "h---s"},
                              {FO_FP16, 99, "h---d"},
                              {FO_FP32, 99, "h---h"}};
    rig *r = rig_create((rig_options){.specs = specs, .count = FO_COUNT_OF(specs), .cuda = true});
    CHECK_OK(rig_fetch(r));
    const uint64_t counts[] = {0, 7, 8, 9, 63, 64, 65, 0, 8, 64};
    for (size_t i = 0; i < FO_COUNT_OF(counts); i++) {
        CHECK_OK(rig_put_grads(r, counts[i]));
        check_all(r);
    }
    rig_destroy(r);
}

static void test_frozen_tensors_of_any_dtype_are_fetched_from_any_tier(void)
{
    const rig_spec specs[] = {
        {FO_BYTES, 2 * FO_CHUNK_COUNT + 3, "s----"}, {FO_BYTES, FO_CHUNK_COUNT + 1, "d----"},
        {FO_BYTES, FO_CHUNK_COUNT + 1, "h----"},     {FO_BYTES, 1, "s----"},
        {FO_FP32, FO_CHUNK_COUNT, "s----"},          {FO_BF16, 5, "d----"},
    };
    rig *r = rig_create((rig_options){.specs = specs, .count = FO_COUNT_OF(specs), .cuda = true});
    CHECK_OK(rig_fetch(r));
    check_all(r);
    rig_destroy(r);
}

static void test_a_fetch_does_not_overwrite_a_slot_that_compute_still_reads(void)
{
    const rig_spec specs[] = {
        {FO_FP16, 64, "h----"}, {FO_FP16, 64, "s----"}, {FO_FP16, 64, "d----"}};
    rig *r = rig_create((rig_options){.specs = specs, .count = 3, .cuda = true});
    for (size_t i = 0; i < 3; i++) {
        char previous[128];
        char seen[128] = "";
        void *slot = fo_pointer(r->tensors[i].fetched);
        random_bytes(previous, sizeof previous);
        memcpy(slot, previous, sizeof previous);
        mock_cuda_launch_copy(seen, slot, sizeof seen);
        CHECK_OK(fo_pipeline_fetch(r->pipeline, &i, &r->tensors[i].fetched, 1, r->stream, NULL));
        CHECK_OK(rig_wait(r));
        CHECK(memcmp(seen, previous, sizeof seen) == 0);
    }
    rig_check_fetched(r);
    rig_destroy(r);
}

static void test_one_infinite_element_shows_in_the_sum_until_the_next_gradient(void)
{
    const rig_spec spec = {FO_FP16, FO_CHUNK_COUNT + 5, "h---h"};
    rig *r = rig_create((rig_options){.specs = &spec, .count = 1});
    uint64_t address = r->tensors[0].incoming[0];
    set_value_at(FO_FP16, fo_pointer(address), 0, 3);
    set_value_at(FO_FP16, fo_pointer(address), spec.count - 1, INFINITY);
    CHECK_OK(fo_pipeline_put_grads(r->pipeline, r->all, &address, (uint64_t[]){0}, 1, NULL, NULL));
    CHECK_OK(rig_wait(r));
    CHECK(isinf(fo_pipeline_grad_sum_squares(r->pipeline, 0)));
    set_value_at(FO_FP16, fo_pointer(address), spec.count - 1, -4);
    CHECK_OK(fo_pipeline_put_grads(r->pipeline, r->all, &address, (uint64_t[]){0}, 1, NULL, NULL));
    CHECK_OK(rig_wait(r));
    CHECK(fo_pipeline_grad_sum_squares(r->pipeline, 0) == 25);
    rig_destroy(r);
}

#define CHECK_TRAFFIC(r, h2d, d2h, read, written)                                                  \
    do {                                                                                           \
        CHECK_OK(rig_wait(r));                                                                     \
        fo_traffic traffic = fo_pipeline_traffic((r)->pipeline);                                   \
        CHECK_EQUAL(traffic.h2d_nbytes, h2d);                                                      \
        CHECK_EQUAL(traffic.d2h_nbytes, d2h);                                                      \
        CHECK_EQUAL(traffic.swap_read_nbytes, read);                                               \
        CHECK_EQUAL(traffic.swap_write_nbytes, written);                                           \
    } while (0)

#define N ((size_t)4096) /* Elements: every array is then a whole number of I/O blocks. */

static void test_each_byte_crosses_the_link_or_the_disk_only_when_it_must(void)
{
    const rig_spec specs[] = {{FO_FP16, N, "hhhhh"}, {FO_FP16, N, "sssss"}};
    rig *r = rig_create((rig_options){.specs = specs, .count = 2});
    CHECK_OK(rig_put_grad(r, 0, 0));
    CHECK_TRAFFIC(r, 0, 2 * N, 0, 0);
    CHECK_OK(rig_put_grad(r, 1, 0));
    CHECK_TRAFFIC(r, 0, 4 * N, 0, 2 * N);
    CHECK_OK(rig_put_grad(r, 1, 1));
    CHECK_TRAFFIC(r, 0, 6 * N, 2 * N, 4 * N);
    CHECK_OK(rig_update(r, 1));
    CHECK_TRAFFIC(r, 0, 6 * N, 16 * N, 16 * N);
    CHECK_OK(rig_fetch(r));
    CHECK_TRAFFIC(r, 4 * N, 6 * N, 18 * N, 16 * N);
    rig_destroy(r);
}

static const rig_spec swapped_moments[] = {
    {FO_BF16, N, "hhhhh"}, {FO_BF16, N, "hhssh"}, {FO_BF16, N, "hhssh"}, {FO_BF16, N, "hhssh"}};

static void test_read_ahead_fills_half_the_buffers_and_nothing_is_read_twice(void)
{
    rig *r = rig_create((rig_options){.specs = swapped_moments, .count = 4, .buffer_count = 5});
    for (uint64_t done = 0; done < 3; done++) {
        CHECK_OK(fo_pipeline_read_ahead(r->pipeline, r->all, 4, NULL));
        if (done != 1) /* The second time, the update finds the reads still in flight. */
            CHECK_TRAFFIC(r, 0, 0, (24 * done + 16) * N, 24 * done * N);
        CHECK_OK(rig_update(r, done + 1));
        CHECK_TRAFFIC(r, 0, 0, 24 * (done + 1) * N, 24 * (done + 1) * N);
    }
    rig_check_places(r);
    rig_destroy(r);
}

static void test_reading_none_ahead_lets_the_update_see_state_that_was_changed(void)
{
    rig *r = rig_create((rig_options){.specs = swapped_moments, .count = 4, .buffer_count = 8});
    fo_jitter_set(300);
    for (uint64_t step = 1; step <= 6; step++) {
        CHECK_OK(fo_pipeline_read_ahead(r->pipeline, r->all, 4, NULL));
        if (step % 2)
            CHECK_OK(rig_wait(r));
        CHECK_OK(fo_pipeline_read_ahead(r->pipeline, NULL, 0, NULL));
        CHECK_OK(rig_wait(r));
        for (size_t i = 0; i < 4; i++)
            rig_overwrite(r, i, EXP_AVG);
        CHECK_OK(rig_update(r, step));
        CHECK_OK(rig_wait(r));
        rig_check_places(r);
    }
    fo_jitter_set(0);
    rig_destroy(r);
}

static void test_read_ahead_between_two_updates_sees_the_first(void)
{
    rig *r = rig_create((rig_options){.specs = swapped_moments, .count = 4, .buffer_count = 2});
    fo_jitter_set(300);
    for (uint64_t step = 1; step < 20; step += 2) {
        for (size_t i = 0; i < 4; i++)
            rig_overwrite(r, i, GRAD);
        for (uint64_t k = 0; k < 2; k++) {
            CHECK_OK(fo_pipeline_read_ahead(r->pipeline, r->all + step % 3, 2, NULL));
            CHECK_OK(rig_update(r, step + k));
        }
        CHECK_OK(rig_wait(r));
        rig_check_places(r);
    }
    fo_jitter_set(0);
    rig_destroy(r);
}

typedef struct fetcher {
    rig *r;
    size_t tensor;
    pthread_t thread;
} fetcher;

static void *fetch_repeatedly(void *context)
{
    const fetcher *self = context;
    const rig_tensor *t = &self->r->tensors[self->tensor];
    for (int round = 0; round < 50; round++) {
        memset(fo_pointer(t->fetched), 0, 2 * N);
        CHECK_OK(fo_pipeline_fetch(self->r->pipeline, &self->tensor, &t->fetched, 1, NULL, NULL));
        CHECK_OK(fo_pipeline_wait(self->r->pipeline, &self->tensor, 1, -1, NULL));
        CHECK(memcmp(fo_pointer(t->fetched), t->expected[WEIGHT], 2 * N) == 0);
    }
    return NULL;
}

static void test_several_threads_may_submit_and_wait_at_once(void)
{
    const rig_spec specs[] = {{FO_FP16, N, "h----"}, {FO_FP16, N, "s----"}, {FO_FP16, N, "d----"}};
    rig *r = rig_create((rig_options){.specs = specs, .count = 3});
    fetcher fetchers[3];
    for (size_t i = 0; i < 3; i++) {
        fetchers[i] = (fetcher){.r = r, .tensor = i};
        CHECK_OK(pthread_create(&fetchers[i].thread, NULL, fetch_repeatedly, &fetchers[i]));
    }
    for (size_t i = 0; i < 3; i++)
        CHECK_OK(pthread_join(fetchers[i].thread, NULL));
    rig_destroy(r);
}

static void test_the_device_works_on_what_lives_there_and_only_the_rest_is_streamed(void)
{
    const rig_spec specs[] = {{FO_FP16, N, "ddddd"}, {FO_BF16, N, "hdddd"}, {FO_FP32, N, "d-hhd"}};
    rig *r = rig_create(
        (rig_options){.specs = specs, .count = 3, .cuda = true, .stream_nbytes = FO_MIB});
    const uint64_t counts[] = {0, 1, 64, 65};
    for (size_t i = 0; i < FO_COUNT_OF(counts); i++) {
        CHECK_OK(rig_put_grads(r, counts[i]));
        CHECK_TRAFFIC(r, 0, 0, 0, 0);
        rig_check_sums(r);
    }
    CHECK_OK(rig_update(r, 1));
    CHECK_TRAFFIC(r, 10 * N, 10 * N, 0, 0);
    CHECK_OK(rig_fetch(r));
    CHECK_TRAFFIC(r, 12 * N, 10 * N, 0, 0);
    CHECK_EQUAL(fo_pipeline_traffic(r->pipeline).d2d_nbytes, 6 * N);
    rig_check_places(r);
    rig_destroy(r);
}

static void test_the_device_measures_a_gradient_that_it_will_update_from_ram(void)
{
    const rig_spec specs[] = {{FO_BF16, N, "dhhhh"}};
    rig *r = rig_create(
        (rig_options){.specs = specs, .count = 1, .cuda = true, .stream_nbytes = FO_MIB});
    long launches = mock_cuda_launch_count();
    CHECK_OK(rig_put_grads(r, 0));
    CHECK_TRAFFIC(r, 0, 2 * N, 0, 0);
    CHECK_EQUAL(mock_cuda_launch_count(), launches + 1);
    rig_check_sums(r);
    rig_check_places(r);
    rig_destroy(r);
}

static void test_an_update_on_the_device_waits_for_compute_and_shares_its_launches(void)
{
    rig_spec specs[41];
    for (size_t i = 0; i < FO_COUNT_OF(specs); i++)
        specs[i] = (rig_spec){(fo_dtype)(i % 3), 1 + 97 * i, "ddddd"};
    rig *r = rig_create((rig_options){.specs = specs, .count = FO_COUNT_OF(specs), .cuda = true});
    const rig_tensor *last = &r->tensors[40];
    char before[64];
    char seen[sizeof before] = "";
    memcpy(before, last->expected[WEIGHT], sizeof before);
    mock_cuda_stall();
    CHECK_OK(rig_put_grad(r, 0, 0));
    mock_cuda_await_stalled_thread();
    long launches = mock_cuda_launch_count();
    mock_cuda_launch_copy(seen, fo_pointer(last->given.places[FO_WEIGHT].address), sizeof seen);
    CHECK_OK(rig_update(r, 1));
    mock_cuda_resume();
    CHECK_OK(rig_wait(r));
    CHECK_EQUAL(mock_cuda_launch_count() - launches, 2);
    CHECK(memcmp(seen, before, sizeof seen) == 0);
    rig_check_places(r);
    rig_destroy(r);
}

static void test_the_workers_step_in_where_the_kernels_cannot_work(void)
{
    const rig_spec specs[] = {{FO_FP16, FO_CHUNK_COUNT + 5, "hdddd"}, {FO_FP32, 77, "d-ddd"}};
    mock_cuda_fail("cuModuleLoadData", 1, CUDA_ERROR_INVALID_PTX);
    rig *r = rig_create(
        (rig_options){.specs = specs, .count = 2, .cuda = true, .stream_nbytes = 16 * FO_MIB});
    long launches = mock_cuda_launch_count();
    train(r, 1);
    CHECK_EQUAL(mock_cuda_launch_count(), launches);
    rig_destroy(r);
}

static void test_a_step_allocates_nothing(fo_io_backend backend)
{
    const rig_spec specs[] = {{FO_FP16, N, "hhhhh"}, {FO_FP16, N, "sssss"}, {FO_FP32, N, "d-ddd"}};
    rig *r = rig_create(
        (rig_options){.specs = specs, .count = 3, .buffer_count = 4, .backend = backend});
    long before = fake_os_call_count();
    for (uint64_t step = 1; step <= 3; step++)
        train(r, step);
    CHECK_EQUAL(fake_os_call_count(), before);
    rig_destroy(r);
}

int main(void)
{
    RUN(test_every_combination_of_tiers_gives_the_bits_of_plain_arrays);
    RUN(test_tensors_of_several_chunks_or_none_give_the_bits_of_plain_arrays);
    RUN(test_a_streamed_update_has_the_same_bits_in_pieces_of_any_size);
    RUN(test_one_call_takes_the_gradients_of_several_tensors);
    RUN(test_a_long_sum_keeps_its_carry_in_any_tier);
    RUN(test_frozen_tensors_of_any_dtype_are_fetched_from_any_tier);
    RUN(test_a_fetch_does_not_overwrite_a_slot_that_compute_still_reads);
    RUN(test_one_infinite_element_shows_in_the_sum_until_the_next_gradient);
    RUN(test_each_byte_crosses_the_link_or_the_disk_only_when_it_must);
    RUN(test_read_ahead_fills_half_the_buffers_and_nothing_is_read_twice);
    RUN(test_reading_none_ahead_lets_the_update_see_state_that_was_changed);
    RUN(test_read_ahead_between_two_updates_sees_the_first);
    RUN(test_several_threads_may_submit_and_wait_at_once);
    RUN(test_the_device_works_on_what_lives_there_and_only_the_rest_is_streamed);
    RUN(test_the_device_measures_a_gradient_that_it_will_update_from_ram);
    RUN(test_an_update_on_the_device_waits_for_compute_and_shares_its_launches);
    RUN(test_the_workers_step_in_where_the_kernels_cannot_work);
    RUN_ON_EACH_BACKEND(test_a_step_allocates_nothing);
    return 0;
}
