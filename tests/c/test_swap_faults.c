/* Swap on disks and kernels that refuse, stumble or fail. */
#include <errno.h>
#include <stdlib.h>

#include "base/util.h"
#include "support/check.h"
#include "support/fake_os.h"
#include "support/machine.h"
#include "support/numbers.h"
#include "support/scratch.h"

#define NBYTES (2 * FO_MIB)

static const char *dirs[2];
static char *data, *buffer;

static fo_swap_options options_for(fo_io_backend backend)
{
    return (fo_swap_options){.dirs = dirs,
                             .dir_count = 2,
                             .nbytes = NBYTES,
                             .block_nbytes = FO_MIB / 4,
                             .queue_depth = 2,
                             .backend = backend};
}

static fo_swap *open_swap(fo_swap_options options, fo_report *report)
{
    fo_swap *swap = NULL;
    CHECK_OK(fo_swap_open(&swap, &options, report));
    return swap;
}

static void check_round_trip(fo_swap *swap)
{
    random_bytes(data, NBYTES);
    CHECK_OK(fo_swap_write(swap, data, NBYTES, 0, NULL));
    CHECK_OK(fo_swap_read(swap, buffer, NBYTES, 0, NULL));
    CHECK(memcmp(buffer, data, NBYTES) == 0);
}

static void test_short_and_interrupted_transfers_are_resumed(fo_io_backend backend)
{
    fo_swap *swap = open_swap(options_for(backend), NULL);
    fake_os_stutter();
    for (int round = 0; round < 3; round++)
        check_round_trip(swap);
    fake_os_heal();
    CHECK(memcmp(fo_swap_view(swap), data, NBYTES) == 0);
    fo_swap_close(swap);
}

static void test_a_failing_disk_is_named_with_the_cause(fo_io_backend backend)
{
    fo_swap *swap = open_swap(options_for(backend), NULL);
    for (unsigned bad = 0; bad < 2; bad++) {
        fo_report report = {0};
        fake_os_break_file(fake_os_recent_file(1 - bad), -ENOSPC);
        CHECK_EQUAL(fo_swap_write(swap, data, NBYTES, 0, &report), -ENOSPC);
        CHECK_MENTIONS(report.error, dirs[bad]);
        CHECK_MENTIONS(report.error, "cannot write");
        CHECK_MENTIONS(report.error, strerror(ENOSPC));

        fake_os_break_file(fake_os_recent_file(1 - bad), -EIO);
        CHECK_EQUAL(fo_swap_read(swap, buffer, NBYTES, 0, &report), -EIO);
        CHECK_MENTIONS(report.error, dirs[bad]);
        CHECK_MENTIONS(report.error, "cannot read");
    }
    fake_os_heal();
    fo_swap_close(swap);
}

static void test_any_one_failed_block_fails_its_request_and_no_other(fo_io_backend backend)
{
    fo_swap *swap = open_swap(options_for(backend), NULL);
    for (unsigned nth = 1; nth <= 8; nth++) {
        fake_os_fail_transfer(nth, -EIO);
        CHECK_EQUAL(fo_swap_read(swap, buffer, NBYTES, 0, NULL), -EIO);
    }
    check_round_trip(swap);
    fo_swap_close(swap);
}

static void test_a_transfer_that_never_advances_fails_in_the_end(fo_io_backend backend)
{
    fo_swap *swap = open_swap(options_for(backend), NULL);
    fake_os_break_file(fake_os_recent_file(1), 0);
    CHECK_EQUAL(fo_swap_read(swap, buffer, FO_IO_ALIGN, 0, NULL), -EIO);
    fake_os_break_file(fake_os_recent_file(1), -EAGAIN);
    CHECK_EQUAL(fo_swap_write(swap, data, FO_IO_ALIGN, 0, NULL), -EAGAIN);
    fake_os_heal();
    fo_swap_close(swap);
}

static void test_a_ring_that_stops_taking_work_fails_every_transfer(void)
{
    if (!have_io_uring())
        return;
    fo_swap *swap = open_swap(options_for(FO_IO_URING), NULL);
    fake_os_refuse(FAKE_RING_SUBMIT, -EBADF);
    CHECK_EQUAL(fo_swap_write(swap, data, NBYTES, 0, NULL), -EBADF);
    fake_os_heal();
    /* Its stale entries name buffers that have been given back, so it must never start again. */
    CHECK_EQUAL(fo_swap_read(swap, buffer, NBYTES, 0, NULL), -EBADF);
    fo_swap_close(swap);
}

static void test_without_io_uring_auto_uses_threads_and_insisting_fails(void)
{
    fake_os_refuse(FAKE_RING_OPEN, -EPERM);
    fo_report report = {0};
    fo_swap *swap = NULL;
    fo_swap_options insisting = options_for(FO_IO_URING);
    CHECK(fo_swap_open(&swap, &insisting, &report) < 0 && !swap);
    CHECK_MENTIONS(report.error, "io_uring is not available");

    swap = open_swap(options_for(FO_IO_AUTO), &report);
    CHECK(strcmp(fo_swap_backend_name(swap), "threads") == 0);
    CHECK_MENTIONS(report.fallbacks, "swap uses threads, because io_uring is not available");
    check_round_trip(swap);
    fo_swap_close(swap);
    fake_os_heal();
}

static void check_falls_back(fo_swap_options options, fake_call call, int rc, const char *words)
{
    fo_report report = {0};
    fake_os_refuse(call, rc);
    fo_swap *swap = open_swap(options, &report);
    CHECK_MENTIONS(report.fallbacks, words);
    check_round_trip(swap);
    CHECK(memcmp(fo_swap_view(swap), data, NBYTES) == 0);
    fo_swap_close(swap);
    fake_os_heal();
}

static void test_a_file_system_that_lacks_a_feature_is_reported_and_works(fo_io_backend backend)
{
    check_falls_back(options_for(backend), FAKE_DIRECT_IO, -EINVAL, "refuses O_DIRECT");
    check_falls_back(options_for(backend), FAKE_ALLOCATE, -EOPNOTSUPP, "cannot preallocate");
}

static void test_buffers_that_cannot_be_registered_are_reported_and_work(void)
{
    if (!have_io_uring())
        return;
    fo_swap_options options = options_for(FO_IO_URING);
    options.buffers = make_pool(NBYTES);
    char *own = buffer;
    buffer = fo_pool_base(options.buffers);
    check_falls_back(options, FAKE_RING_REGISTER, -ENOMEM, "ulimit -l");
    buffer = own;
    fo_pool_destroy(options.buffers);
}

static void test_a_directory_that_is_missing_or_too_small_is_named(void)
{
    char missing[300];
    snprintf(missing, sizeof missing, "%s/missing", dirs[1]);
    fo_swap_options options = options_for(FO_IO_AUTO);
    options.dirs = (const char *[]){dirs[0], missing};
    fo_report report = {0};
    fo_swap *swap = NULL;
    CHECK_EQUAL(fo_swap_open(&swap, &options, &report), -ENOENT);
    CHECK_MENTIONS(report.error, missing);

    /* The refusal must come before fallocate(), which is blocked here in case it does not. */
    fake_os_refuse(FAKE_ALLOCATE, -EPERM);
    options.nbytes = UINT64_C(1) << 61;
    CHECK_EQUAL(fo_swap_open(&swap, &options, &report), -ENOSPC);
    CHECK_MENTIONS(report.error, dirs[0]);
    CHECK_MENTIONS(report.error, "MiB free");
    fake_os_heal();
    CHECK_EQUAL(fake_os_live_resources(), 0);
}

static void test_a_view_that_cannot_be_written_out_is_an_error(void)
{
    fo_swap *swap = open_swap(options_for(FO_IO_AUTO), NULL);
    fo_report report = {0};
    fake_os_refuse(FAKE_FLUSH, -EIO);
    CHECK_EQUAL(fo_swap_sync_view(swap, &report), -EIO);
    CHECK_MENTIONS(report.error, dirs[0]);
    fake_os_heal();
    fo_swap_close(swap);
}

static void test_nothing_leaks_whichever_call_fails(void)
{
    fo_pool *pool = make_pool(FO_IO_ALIGN);
    long baseline = fake_os_live_resources();
    for (fo_io_backend backend = FO_IO_AUTO; backend <= FO_IO_THREADS; backend++) {
        if (backend == FO_IO_URING && !have_io_uring())
            continue;
        fo_swap_options options = options_for(backend);
        options.buffers = pool;
        bool fired = true;
        for (unsigned nth = 1; fired; nth++) {
            fo_report report = {0};
            fo_swap *swap = NULL;
            fake_os_fail_call(nth, -ENOMEM);
            int rc = fo_swap_open(&swap, &options, &report);
            fired = fake_os_fault_fired();
            if (rc < 0)
                CHECK(fired && rc == -ENOMEM && report.error[0] && !swap);
            else
                CHECK(fired ? report.fallbacks[0] != '\0' : nth > 10);
            fo_swap_close(swap);
            CHECK_EQUAL(fake_os_live_resources(), baseline);
        }
    }
    fake_os_heal();
    fo_pool_destroy(pool);
}

int main(void)
{
    dirs[0] = scratch_dir();
    dirs[1] = scratch_dir();
    data = allocate_zeros(NBYTES);
    buffer = allocate_zeros(NBYTES);
    RUN_ON_EACH_BACKEND(test_short_and_interrupted_transfers_are_resumed);
    RUN_ON_EACH_BACKEND(test_a_failing_disk_is_named_with_the_cause);
    RUN_ON_EACH_BACKEND(test_any_one_failed_block_fails_its_request_and_no_other);
    RUN_ON_EACH_BACKEND(test_a_transfer_that_never_advances_fails_in_the_end);
    RUN(test_a_ring_that_stops_taking_work_fails_every_transfer);
    RUN(test_without_io_uring_auto_uses_threads_and_insisting_fails);
    RUN_ON_EACH_BACKEND(test_a_file_system_that_lacks_a_feature_is_reported_and_works);
    RUN(test_buffers_that_cannot_be_registered_are_reported_and_work);
    RUN(test_a_directory_that_is_missing_or_too_small_is_named);
    RUN(test_a_view_that_cannot_be_written_out_is_an_error);
    RUN(test_nothing_leaks_whichever_call_fails);
    free(buffer);
    free(data);
    return 0;
}
