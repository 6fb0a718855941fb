/* What the pipeline refuses, and how it behaves when work stalls or fails. */
#include <errno.h>
#include <math.h>

#include "base/request.h"
#include "support/check.h"
#include "support/fake_os.h"
#include "support/machine.h"
#include "support/mock_cuda.h"
#include "support/rig.h"

static const rig_spec mixed[] = {{FO_FP16, 3000, "hhssh"},
                                 {FO_BF16, 100, "sssss"},
                                 {FO_FP32, 70, "d-dhd"},
                                 {FO_FP16, 5, "hhhhh"},
                                 {FO_BF16, 8, "sdddd"}};

static const fo_step adam = {.settings = {0.1, 0, 0, 1e-8}, .grad_scale = 1, .step = 1};
static const uint64_t zeros[2];

static rig *mixed_rig(bool cuda, fo_io_backend backend)
{
    return rig_create((rig_options){.specs = mixed,
                                    .count = FO_COUNT_OF(mixed),
                                    .cuda = cuda,
                                    .stream_nbytes = cuda * FO_MIB,
                                    .backend = backend,
                                    .buffer_count = 2});
}

static int submit_weights(rig *r)
{
    int rc = rig_fetch(r);
    for (size_t i = 0; rc == 0 && i < r->count; i++)
        rc = fo_pipeline_put_weight(r->pipeline, &i, &r->tensors[i].fetched, 1, r->stream,
                                    &r->report);
    return rc;
}

/* Stops at the first call that fails, and does not wait. */
static int submit_step(rig *r)
{
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < r->count; i++)
        rc = rig_put_grad(r, i, 1);
    rc = rc ? rc : fo_pipeline_read_ahead(r->pipeline, r->all, r->count, &r->report);
    rc = rc ? rc : rig_update(r, 1);
    return rc ? rc : rig_fetch(r);
}

static void test_a_call_with_one_bad_tensor_queues_nothing(void)
{
    const rig_spec specs[] = {{FO_FP16, 9, "sssss"}, {FO_FP16, 9, "h----"}, {FO_FP16, 9, "h---h"}};
    rig *r = rig_create((rig_options){.specs = specs, .count = 3, .buffer_count = 2});
    fo_pipeline *p = r->pipeline;
    const uint64_t slots[] = {r->tensors[0].fetched, r->tensors[1].fetched};
    const size_t unknown[] = {0, 3};
    const size_t repeated[] = {0, 0};
    fo_step adams[] = {adam, adam};

    CHECK_EQUAL(fo_pipeline_fetch(p, unknown, slots, 2, NULL, &r->report), -EINVAL);
    CHECK_MENTIONS(r->report.error, "no tensor 3");
    CHECK_EQUAL(fo_pipeline_fetch(p, repeated, slots, 2, NULL, &r->report), -EINVAL);
    CHECK_MENTIONS(r->report.error, "twice");
    CHECK_EQUAL(fo_pipeline_read_ahead(p, unknown, 2, NULL), -EINVAL);
    CHECK_EQUAL(fo_pipeline_put_grads(p, r->all + 1, slots, zeros, 1, NULL, NULL), -EINVAL);
    CHECK_EQUAL(fo_pipeline_measure_grads(p, r->all + 1, 1, NULL, NULL), -EINVAL);
    CHECK_EQUAL(fo_pipeline_put_grads(p, r->all, slots, zeros, 2, NULL, NULL), -EINVAL);
    CHECK_EQUAL(fo_pipeline_put_grads(p, repeated, slots, zeros, 2, NULL, NULL), -EINVAL);
    CHECK_EQUAL(fo_pipeline_measure_grads(p, r->all, 2, NULL, NULL), -EINVAL);
    CHECK_EQUAL(fo_pipeline_update(p, (size_t[]){0, 1}, adams, 2, NULL, NULL), -EINVAL);
    CHECK_EQUAL(fo_pipeline_update(p, (size_t[]){0, 2}, adams, 2, NULL, NULL), -EINVAL);
    adams[0].step = 0;
    CHECK_EQUAL(fo_pipeline_update(p, r->all, adams, 1, NULL, NULL), -EINVAL);
    CHECK_EQUAL(fo_pipeline_wait(p, unknown, 2, -1, NULL), -EINVAL);
    CHECK(isnan(fo_pipeline_grad_sum_squares(p, 3)));

    CHECK_OK(fo_pipeline_wait(p, NULL, 0, 0, NULL));
    fo_traffic traffic = fo_pipeline_traffic(p);
    CHECK_EQUAL(traffic.h2d_nbytes + traffic.d2h_nbytes + traffic.swap_read_nbytes, 0);
    rig_check_places(r);
    rig_destroy(r);
}

static void test_tensors_that_cannot_work_are_refused_at_creation(void)
{
    rig *r = mixed_rig(false, FO_IO_AUTO);
    const fo_tensor good = r->tensors[0].given;
    fo_tensor bad[13];
    for (size_t i = 0; i < FO_COUNT_OF(bad); i++)
        bad[i] = good;
    bad[0].places[FO_WEIGHT].tier = FO_TIER_NONE;
    bad[1].rule = NULL;
    bad[2].places[FO_STATE].tier = FO_TIER_NONE;
    bad[3].places[FO_STATE + 1].tier = FO_TIER_NONE;
    bad[4].places[FO_STATE + 2] = good.places[FO_WEIGHT];
    bad[5].places[FO_WEIGHT].address = 0;
    bad[6].places[FO_STATE].address = 512;
    bad[7].places[FO_STATE].address = 0 - (uint64_t)FO_IO_ALIGN;
    bad[8].dtype = FO_BYTES;
    bad[9].dtype = FO_FP32;
    bad[10].count = UINT64_C(1) << 63; /* Every size in bytes wraps to 0. */
    bad[11].count = 1 << 20;           /* Past the end of the swap. */
    const fo_rule imitation = *good.rule;
    bad[12].rule = &imitation;
    fo_pipeline *pipeline = NULL;
    fo_pipeline_options options = r->parts;
    options.tensor_count = 1;
    for (size_t i = 0; i < FO_COUNT_OF(bad); i++) {
        fo_report report = {0};
        options.tensors = &bad[i];
        CHECK_THAT(fo_pipeline_create(&pipeline, &options, &report) == -EINVAL, "case %zu", i);
        CHECK_MENTIONS(report.error, "tensor 0 cannot be used");
    }
    CHECK(!pipeline);
    rig_destroy(r);
}

static void test_a_tensor_may_lack_arrays_and_only_work_that_needs_them_is_refused(void)
{
    rig *r = mixed_rig(false, FO_IO_AUTO);
    const fo_tensor whole = r->tensors[0].given;
    for (size_t array = FO_GRAD; array <= FO_STATE; array++) {
        fo_tensor lacking = whole;
        lacking.places[array].tier = FO_TIER_NONE;
        if (array == FO_STATE)
            lacking.places[FO_STATE + 1].tier = FO_TIER_NONE;
        CHECK_OK(fo_pipeline_relocate(r->pipeline, 0, &lacking, NULL));
        CHECK_EQUAL(rig_update(r, 1), array == FO_CARRY ? 0 : -EINVAL);
        CHECK_EQUAL(rig_put_grad(r, 0, 64), array == FO_CARRY || array == FO_GRAD ? -EINVAL : 0);
        CHECK_OK(rig_wait(r));
    }
    fo_tensor frozen = {.dtype = whole.dtype,
                        .count = whole.count,
                        .places = {whole.places[FO_WEIGHT], whole.places[FO_LOW]}};
    CHECK_OK(fo_pipeline_relocate(r->pipeline, 0, &frozen, NULL));
    CHECK_EQUAL(rig_update(r, 1), -EINVAL);
    rig_check_places(r);
    rig_destroy(r);
}

static void test_missing_parts_are_refused_at_creation(void)
{
    rig *r = mixed_rig(false, FO_IO_AUTO);
    fo_pool *small = make_pool(fo_staging_nbytes(3000) / 2);
    fo_pipeline_options bad[] = {r->parts, r->parts, r->parts, r->parts, r->parts};
    bad[0].workers = NULL;
    bad[1].device = NULL;
    bad[2].swap = NULL;
    bad[3].staging = NULL;
    bad[4].staging = small;
    fo_pipeline *pipeline = NULL;
    for (size_t i = 0; i < FO_COUNT_OF(bad); i++)
        if (bad[i].staging != small || fo_pool_nbytes(small) < fo_staging_nbytes(3000))
            CHECK_EQUAL(fo_pipeline_create(&pipeline, &bad[i], NULL), -EINVAL);
    fo_pool_destroy(small);
    rig_destroy(r);
}

static void test_a_full_queue_says_try_again_and_recovers(void)
{
    rig *r = mixed_rig(true, FO_IO_AUTO);
    mock_cuda_stall();
    uint64_t accepted = 0;
    int rc = 0;
    while ((rc = rig_fetch(r)) == 0)
        CHECK(++accepted < 100);
    CHECK(rc == -EAGAIN && accepted >= 4);
    CHECK_EQUAL(rig_update(r, 1), -EAGAIN);
    mock_cuda_resume();
    CHECK_OK(rig_wait(r));
    CHECK_EQUAL(fo_pipeline_traffic(r->pipeline).h2d_nbytes +
                    fo_pipeline_traffic(r->pipeline).d2d_nbytes,
                accepted * (6000 + 200 + 280 + 10 + 16));
    CHECK_OK(submit_step(r));
    CHECK_OK(rig_wait(r));
    rig_check_places(r);
    rig_destroy(r);
}

static void test_a_wait_times_out_only_for_tensors_that_are_held_up(void)
{
    rig *r = mixed_rig(true, FO_IO_AUTO);
    const size_t held = 0;
    const size_t unaffected = 3;
    mock_cuda_stall();
    CHECK_OK(rig_put_grad(r, held, 0));
    CHECK_OK(fo_pipeline_measure_grads(r->pipeline, &unaffected, 1, r->stream, NULL));
    CHECK_OK(fo_pipeline_wait(r->pipeline, &unaffected, 1, -1, NULL));
    CHECK_EQUAL(fo_pipeline_wait(r->pipeline, &held, 1, 0, NULL), -ETIMEDOUT);
    CHECK_EQUAL(fo_pipeline_wait(r->pipeline, NULL, 0, 20, NULL), -ETIMEDOUT);
    mock_cuda_resume();
    CHECK_OK(fo_pipeline_wait(r->pipeline, &held, 1, INT32_MAX, NULL));
    rig_check_places(r);
    rig_destroy(r);
}

static void check_failure_is_final(rig *r, int rc, const char *words)
{
    fo_pipeline *p = r->pipeline;
    fo_report reports[6] = {0};
    uint64_t slot = r->tensors[0].fetched;
    CHECK_EQUAL(fo_pipeline_wait(p, NULL, 0, -1, &reports[0]), rc);
    CHECK_EQUAL(fo_pipeline_fetch(p, r->all, &slot, 1, r->stream, &reports[1]), rc);
    CHECK_EQUAL(fo_pipeline_put_grads(p, r->all, &slot, zeros, 1, r->stream, &reports[2]), rc);
    CHECK_EQUAL(fo_pipeline_measure_grads(p, r->all, 1, r->stream, &reports[3]), rc);
    CHECK_EQUAL(fo_pipeline_read_ahead(p, r->all, 1, &reports[4]), rc);
    CHECK_EQUAL(fo_pipeline_update(p, r->all, &adam, 1, r->stream, &reports[5]), rc);
    for (size_t i = 0; i < FO_COUNT_OF(reports); i++)
        CHECK_MENTIONS(reports[i].error, words);
}

static void fail_each_transfer(fo_io_backend backend, int (*submit)(rig *), unsigned least)
{
    bool fired = true;
    for (unsigned nth = 1; fired; nth++) {
        rig *r = mixed_rig(false, backend);
        fake_os_fail_transfer(nth, -ENOSPC);
        int submitted = submit(r);
        int rc = rig_wait(r);
        fired = fake_os_fault_fired();
        fake_os_heal();
        CHECK(submitted == 0 || submitted == rc);
        if (fired) {
            check_failure_is_final(r, -ENOSPC, r->dir);
        } else {
            CHECK(rc == 0 && nth > least);
            rig_check_fetched(r);
            rig_check_places(r);
        }
        rig_destroy(r);
    }
}

static void test_whichever_swap_transfer_fails_it_is_final_and_nothing_hangs(fo_io_backend backend)
{
    fail_each_transfer(backend, submit_step, 10);
    fail_each_transfer(backend, submit_weights, 2);
}

static void fail_each_call(const char *call, int (*submit)(rig *), unsigned least)
{
    bool fired = true;
    for (unsigned nth = 1; fired; nth++) {
        rig *r = mixed_rig(true, FO_IO_AUTO);
        mock_cuda_fail(call, nth, CUDA_ERROR_INVALID_VALUE);
        int submitted = submit(r);
        int rc = rig_wait(r);
        fired = mock_cuda_fault_fired();
        mock_cuda_fail("", 0, CUDA_SUCCESS);
        CHECK(submitted == 0 || submitted == rc);
        if (fired)
            check_failure_is_final(r, -EIO, call);
        else
            CHECK(rc == 0 && nth > least);
        rig_destroy(r);
    }
}

static void test_whichever_copy_or_kernel_fails_it_is_final_and_nothing_hangs(void)
{
    const char *calls[] = {"cuMemcpy", "cuStreamWaitEvent", "cuEventSynchronize"};
    for (size_t i = 0; i < FO_COUNT_OF(calls); i++) {
        fail_each_call(calls[i], submit_step, 4);
        fail_each_call(calls[i], submit_weights, 4);
    }
    fail_each_call("cuLaunchKernel", submit_step, 3);
}

static void test_a_transfer_that_times_out_is_not_taken_for_a_wait_that_did(void)
{
    rig *r = mixed_rig(false, FO_IO_AUTO);
    fake_os_fail_transfer(1, -ETIMEDOUT); /* As on a network file system. */
    CHECK_OK(rig_fetch(r));
    check_failure_is_final(r, -EIO, strerror(ETIMEDOUT));
    fake_os_heal();
    rig_destroy(r);
}

static void test_abandoning_is_final_and_keeps_the_first_reason(void)
{
    rig *r = mixed_rig(true, FO_IO_AUTO);
    CHECK_OK(submit_step(r));
    fo_pipeline_abandon(r->pipeline, "the first");
    fo_pipeline_abandon(r->pipeline, "the second");
    check_failure_is_final(r, -ECANCELED, "the first");
    rig_destroy(r);
}

static void test_a_fence_that_cannot_be_recorded_fails_only_its_call(void)
{
    rig *r = mixed_rig(true, FO_IO_AUTO);
    mock_cuda_fail("cuEventCreate", 1, CUDA_ERROR_OUT_OF_MEMORY);
    CHECK_EQUAL(rig_fetch(r), -ENOMEM);
    mock_cuda_fail("cuEventCreate", 1, CUDA_ERROR_OUT_OF_MEMORY);
    CHECK_EQUAL(rig_put_grad(r, 0, 0), -ENOMEM);
    CHECK_OK(submit_weights(r));
    CHECK_OK(rig_fetch(r));
    CHECK_OK(rig_wait(r));
    rig_check_fetched(r);
    rig_check_places(r);
    rig_destroy(r);
}

static void test_destroying_finishes_the_work_in_flight(void)
{
    for (int round = 0; round < 10; round++) {
        rig *r = mixed_rig(round % 2, FO_IO_AUTO);
        fo_jitter_set(round < 4 ? 0 : 1000);
        CHECK_OK(round % 3 ? submit_step(r) : submit_weights(r));
        fo_pipeline_destroy(r->pipeline);
        r->pipeline = NULL;
        fo_jitter_set(0);
        rig_check_fetched(r);
        rig_check_places(r);
        rig_destroy(r);
    }
}

static void test_nothing_leaks_whichever_allocation_fails(void)
{
    rig *r = mixed_rig(false, FO_IO_AUTO);
    long baseline = fake_os_live_resources();
    fo_pipeline *pipeline = NULL;
    for (unsigned nth = 1; !pipeline; nth++) {
        fo_report report = {0};
        fake_os_fail_call(nth, -ENOMEM);
        int rc = fo_pipeline_create(&pipeline, &r->parts, &report);
        CHECK(fake_os_fault_fired() ? rc == -ENOMEM && report.error[0] && !pipeline : nth > 1);
        fo_pipeline_destroy(pipeline);
        CHECK_EQUAL(fake_os_live_resources(), baseline);
    }
    fake_os_heal();
    rig_destroy(r);
}

int main(void)
{
    RUN(test_a_call_with_one_bad_tensor_queues_nothing);
    RUN(test_tensors_that_cannot_work_are_refused_at_creation);
    RUN(test_a_tensor_may_lack_arrays_and_only_work_that_needs_them_is_refused);
    RUN(test_missing_parts_are_refused_at_creation);
    RUN(test_a_full_queue_says_try_again_and_recovers);
    RUN(test_a_wait_times_out_only_for_tensors_that_are_held_up);
    RUN_ON_EACH_BACKEND(test_whichever_swap_transfer_fails_it_is_final_and_nothing_hangs);
    RUN(test_whichever_copy_or_kernel_fails_it_is_final_and_nothing_hangs);
    RUN(test_a_transfer_that_times_out_is_not_taken_for_a_wait_that_did);
    RUN(test_abandoning_is_final_and_keeps_the_first_reason);
    RUN(test_a_fence_that_cannot_be_recorded_fails_only_its_call);
    RUN(test_destroying_finishes_the_work_in_flight);
    RUN(test_nothing_leaks_whichever_allocation_fails);
    return 0;
}
