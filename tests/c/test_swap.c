/* Swap on a disk that works. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "base/request.h"
#include "support/check.h"
#include "support/fake_os.h"
#include "support/machine.h"
#include "support/numbers.h"
#include "support/scratch.h"

#define PAGE ((size_t)FO_IO_ALIGN)

static const char *dirs[3];

static fo_swap *open_swap(fo_swap_options options)
{
    options.dirs = dirs;
    options.dir_count = options.dir_count ? options.dir_count : 1;
    fo_report report = {0};
    fo_swap *swap = NULL;
    CHECK_THAT(fo_swap_open(&swap, &options, &report) == 0, "%s", report.error);
    return swap;
}

static struct stat status_of(int fd)
{
    struct stat status;
    CHECK_OK(fstat(fd, &status));
    return status;
}

static void check_random_transfers(fo_swap_options options)
{
    fake_os_heal();
    fo_swap *swap = open_swap(options);
    CHECK(strcmp(fo_swap_backend_name(swap),
                 options.backend == FO_IO_URING ? "io_uring" : "threads") == 0);
    size_t pages = fo_div_up(options.nbytes, PAGE);
    char *model = allocate_zeros(pages * PAGE);
    char *buffer = allocate_zeros(pages * PAGE);
    for (int round = 0; round < 8; round++) {
        size_t offset = random_bits() % pages * PAGE;
        size_t nbytes = (1 + random_bits() % (pages - offset / PAGE)) * PAGE;
        if (round % 2) {
            random_bytes(model + offset, nbytes);
            CHECK_OK(fo_swap_write(swap, model + offset, nbytes, offset, NULL));
        } else {
            memset(buffer, 0xEE, nbytes);
            CHECK_OK(fo_swap_read(swap, buffer, nbytes, offset, NULL));
            CHECK(memcmp(buffer, model + offset, nbytes) == 0);
        }
    }
    CHECK_OK(fo_swap_read(swap, buffer, pages * PAGE, 0, NULL));
    CHECK(memcmp(buffer, model, pages * PAGE) == 0);
    CHECK(fake_os_largest_transfer() <= (options.block_nbytes ? options.block_nbytes : FO_MIB));
    free(buffer);
    free(model);
    fo_swap_close(swap);
    CHECK_EQUAL(fake_os_live_resources(), 0);
}

static void test_reads_give_what_was_written_and_zeros_elsewhere(fo_io_backend backend)
{
    const fo_swap_options cases[] = {
        {.nbytes = 1},
        {.nbytes = 1, .dir_count = 3, .queue_depth = 1},
        {.nbytes = 37 * PAGE + 1, .block_nbytes = PAGE, .queue_depth = 1},
        {.nbytes = 3 * FO_MIB + PAGE, .queue_depth = 5},
        {.nbytes = 4 * FO_MIB - PAGE, .dir_count = 2, .block_nbytes = 7 * PAGE, .queue_depth = 3},
        {.nbytes = 7 * FO_MIB + PAGE, .dir_count = 3, .block_nbytes = 8 * FO_MIB, .queue_depth = 2},
    };
    for (size_t i = 0; i < FO_COUNT_OF(cases); i++) {
        fo_swap_options options = cases[i];
        options.backend = backend;
        check_random_transfers(options);
    }
}

static void test_directories_take_equal_shares_of_the_data(fo_io_backend backend)
{
    fo_swap *swap = open_swap((fo_swap_options){
        .nbytes = 6 * FO_MIB, .dir_count = 3, .queue_depth = 2, .backend = backend});
    char *buffer = memset(allocate_zeros(6 * FO_MIB), 1, 6 * FO_MIB);
    CHECK_OK(fo_swap_write(swap, buffer, 3 * FO_MIB, 0, NULL));
    for (unsigned i = 0; i < 3; i++) {
        int fd = fake_os_recent_file(2 - i);
        char link[32];
        char target[512] = "";
        snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
        CHECK(readlink(link, target, sizeof target - 1) > 0);
        CHECK_MENTIONS(target, strrchr(dirs[i], '/'));
        CHECK_EQUAL(pread(fd, buffer, 6 * FO_MIB, 0), 2 * FO_MIB);
        size_t written = 0;
        for (size_t at = 0; at < 2 * FO_MIB; at += PAGE)
            written += buffer[at] ? PAGE : 0;
        CHECK_EQUAL(written, FO_MIB);
    }
    free(buffer);
    fo_swap_close(swap);
}

static void check_view_is_coherent(fo_swap_options options)
{
    size_t nbytes = options.nbytes;
    fo_swap *swap = open_swap(options);
    char *view = fo_swap_view(swap);
    char *data = allocate_zeros(nbytes);
    char *buffer = allocate_zeros(nbytes);
    for (int round = 0; round < 2; round++) {
        CHECK(memcmp(view, data, nbytes) == 0);
        random_bytes(data + 5, nbytes - 9);
        memcpy(view + 5, data + 5, nbytes - 9);
        CHECK_OK(fo_swap_sync_view(swap, NULL));
        CHECK_OK(fo_swap_read(swap, buffer, nbytes, 0, NULL));
        CHECK(memcmp(buffer, data, nbytes) == 0);
        random_bytes(data, nbytes);
        CHECK_OK(fo_swap_write(swap, data, nbytes, 0, NULL));
    }
    CHECK(memcmp(view, data, nbytes) == 0);
    free(buffer);
    free(data);
    fo_swap_close(swap);
}

static void test_the_view_and_transfers_see_each_others_writes(fo_io_backend backend)
{
    for (unsigned dir_count = 1; dir_count <= 2; dir_count++)
        check_view_is_coherent((fo_swap_options){.nbytes = 3 * FO_MIB + PAGE,
                                                 .dir_count = dir_count,
                                                 .queue_depth = 2,
                                                 .backend = backend});
}

typedef struct caller {
    fo_swap *swap;
    size_t index;
    pthread_t thread;
} caller;

#define SHARE (20 * PAGE)

static void *write_and_read_own_share(void *context)
{
    const caller *self = context;
    char *data = allocate_zeros(2 * SHARE);
    for (size_t round = 0; round < 10; round++) {
        for (size_t at = 0; at < SHARE; at += PAGE)
            snprintf(data + at, PAGE, "%zu %zu %zu", self->index, round, at);
        CHECK_OK(fo_swap_write(self->swap, data, SHARE, self->index * SHARE, NULL));
        CHECK_OK(fo_swap_read(self->swap, data + SHARE, SHARE, self->index * SHARE, NULL));
        CHECK(memcmp(data, data + SHARE, SHARE) == 0);
    }
    free(data);
    return NULL;
}

static void test_concurrent_callers_share_the_queue(fo_io_backend backend)
{
    caller callers[4];
    fo_swap *swap = open_swap((fo_swap_options){
        .nbytes = 4 * SHARE, .block_nbytes = 3 * PAGE, .queue_depth = 4, .backend = backend});
    fo_jitter_set(100);
    for (size_t i = 0; i < 4; i++) {
        callers[i] = (caller){.swap = swap, .index = i};
        CHECK_OK(pthread_create(&callers[i].thread, NULL, write_and_read_own_share, &callers[i]));
    }
    for (size_t i = 0; i < 4; i++)
        CHECK_OK(pthread_join(callers[i].thread, NULL));
    fo_jitter_set(0);
    fo_swap_close(swap);
}

static void test_registered_buffers_serve_only_the_transfers_inside_them(void)
{
    if (!have_io_uring())
        return;
    fo_pool *pool = make_pool(4 * PAGE);
    fo_swap_options options = {
        .dirs = dirs, .dir_count = 1, .nbytes = FO_MIB, .backend = FO_IO_URING, .buffers = pool};
    fo_report report = {0};
    fo_swap *swap = NULL;
    CHECK_OK(fo_swap_open(&swap, &options, &report));
    bool registered = !strstr(report.fallbacks, "not registered");
    char *inside = fo_pool_base(pool);
    char *outside = allocate_zeros(2 * PAGE);
    long before = fake_os_fixed_transfer_count();
    random_bytes(inside, 2 * PAGE);
    CHECK_OK(fo_swap_write(swap, inside, 2 * PAGE, PAGE, NULL));
    CHECK_OK(fo_swap_read(swap, inside + 2 * PAGE, 2 * PAGE, PAGE, NULL));
    CHECK_OK(fo_swap_read(swap, outside, 2 * PAGE, PAGE, NULL));
    CHECK_EQUAL(fake_os_fixed_transfer_count() - before, registered ? 2 : 0);
    CHECK(memcmp(inside, outside, 2 * PAGE) == 0);
    CHECK(memcmp(inside + 2 * PAGE, outside, 2 * PAGE) == 0);
    free(outside);
    fo_swap_close(swap);
    fo_pool_destroy(pool);
}

static void test_files_are_nameless_and_private_with_or_without_o_tmpfile(void)
{
    mode_t mask = umask(0);
    for (int refused = 0; refused < 2; refused++) {
        fake_os_refuse(FAKE_TMPFILE, refused ? -EOPNOTSUPP : 0);
        fo_swap *swap = open_swap((fo_swap_options){.nbytes = FO_MIB, .queue_depth = 1});
        int fd = fake_os_recent_file(0);
        CHECK_EQUAL(status_of(fd).st_mode & 0777, 0600);
        CHECK_EQUAL(status_of(fd).st_nlink, 0);
        CHECK_EQUAL(fcntl(fd, F_GETFD), FD_CLOEXEC);
        CHECK_EQUAL(scratch_entry_count(dirs[0]), 0);
        fo_swap_close(swap);
    }
    fake_os_heal();
    umask(mask);
}

static void test_closing_frees_the_disk_though_a_descriptor_lives_on(void)
{
    fo_swap *swap = open_swap((fo_swap_options){.nbytes = FO_MIB, .queue_depth = 1});
    int inherited = dup(fake_os_recent_file(0));
    CHECK(inherited >= 0);
    CHECK_EQUAL(status_of(inherited).st_size, FO_MIB);
    fo_swap_close(swap);
    CHECK_EQUAL(status_of(inherited).st_size, 0);
    close(inherited);
}

static void test_a_killed_process_leaves_no_file(fo_io_backend backend)
{
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        fo_swap *swap = open_swap((fo_swap_options){
            .nbytes = 2 * FO_MIB, .dir_count = 2, .queue_depth = 1, .backend = backend});
        char *data = allocate_zeros(2 * FO_MIB);
        CHECK_OK(fo_swap_write(swap, data, 2 * FO_MIB, 0, NULL));
        raise(SIGKILL);
        _exit(1);
    }
    int status = 0;
    CHECK_EQUAL(waitpid(child, &status, 0), child);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    CHECK_EQUAL(scratch_entry_count(dirs[0]) + scratch_entry_count(dirs[1]), 0);
}

static void test_misaligned_and_out_of_range_transfers_are_refused(void)
{
    fo_swap *swap = open_swap((fo_swap_options){.nbytes = 4 * PAGE, .queue_depth = 1});
    char *buffer = allocate_zeros(8 * PAGE);
    const struct {
        size_t skew, nbytes;
        uint64_t offset;
    } cases[] = {{512, PAGE, 0},     {0, 512, 0},         {0, PAGE, 512},
                 {0, 5 * PAGE, 0},   {0, PAGE, 4 * PAGE}, {0, 2 * PAGE, 0 - (uint64_t)PAGE},
                 {0, 0 - PAGE, PAGE}};
    for (size_t i = 0; i < FO_COUNT_OF(cases); i++) {
        fo_report report = {0};
        char *at = buffer + cases[i].skew;
        CHECK_EQUAL(fo_swap_read(swap, at, cases[i].nbytes, cases[i].offset, &report), -EINVAL);
        CHECK_EQUAL(fo_swap_write(swap, at, cases[i].nbytes, cases[i].offset, NULL), -EINVAL);
        CHECK_MENTIONS(report.error, "multiples of 4096");
    }
    CHECK_OK(fo_swap_read(swap, buffer, 0, 4 * PAGE, NULL));
    CHECK_OK(fo_swap_read(swap, buffer, PAGE, 3 * PAGE, NULL));
    free(buffer);
    fo_swap_close(swap);
}

static void test_bad_options_are_refused(void)
{
    const fo_swap_options cases[] = {
        {.dirs = dirs, .nbytes = PAGE},
        {.dirs = dirs, .dir_count = 1},
        {.dirs = dirs, .dir_count = 1, .nbytes = UINT64_MAX},
        {.dirs = dirs, .dir_count = 1, .nbytes = PAGE, .block_nbytes = 512},
        {.dirs = dirs, .dir_count = 1, .nbytes = PAGE, .block_nbytes = 2048 * FO_MIB},
        {.dirs = dirs, .dir_count = 2, .nbytes = PAGE, .queue_depth = 1U << 31},
    };
    fo_swap *swap = NULL;
    for (size_t i = 0; i < FO_COUNT_OF(cases); i++) {
        fo_report report = {0};
        CHECK_EQUAL(fo_swap_open(&swap, &cases[i], &report), -EINVAL);
        CHECK(report.error[0] && !swap);
    }
    fo_swap_close(NULL);
}

int main(void)
{
    for (size_t i = 0; i < FO_COUNT_OF(dirs); i++)
        dirs[i] = scratch_dir();
    RUN_ON_EACH_BACKEND(test_reads_give_what_was_written_and_zeros_elsewhere);
    RUN_ON_EACH_BACKEND(test_directories_take_equal_shares_of_the_data);
    RUN_ON_EACH_BACKEND(test_the_view_and_transfers_see_each_others_writes);
    RUN_ON_EACH_BACKEND(test_concurrent_callers_share_the_queue);
    RUN(test_registered_buffers_serve_only_the_transfers_inside_them);
    RUN(test_files_are_nameless_and_private_with_or_without_o_tmpfile);
    RUN(test_closing_frees_the_disk_though_a_descriptor_lives_on);
    RUN_ON_EACH_BACKEND(test_a_killed_process_leaves_no_file);
    RUN(test_misaligned_and_out_of_range_transfers_are_refused);
    RUN(test_bad_options_are_refused);
    return 0;
}
