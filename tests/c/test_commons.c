/* Pipelines that share their weights, as the processes of one machine do. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "base/os.h"
#include "base/request.h"
#include "support/check.h"
#include "support/fake_os.h"
#include "support/machine.h"
#include "support/numbers.h"
#include "support/scratch.h"

enum { MEMBERS = 3, TENSORS = 2, CHUNKS = 3, IN_RAM = 0, IN_SWAP = 1 };
#define NBYTES (CHUNKS * FO_CHUNK_COUNT)
static const size_t all[TENSORS] = {IN_RAM, IN_SWAP};

typedef struct files {
    int commons, weights, swap;
    size_t commons_nbytes;
    const char *dir;
} files;

typedef struct member {
    fo_pipeline_options parts;
    fo_tensor tensors[TENSORS];
    fo_pool *weights;
    fo_pipeline *pipeline;
    uint64_t slots[TENSORS];
    fo_report report;
} member;

static int memory_file(size_t nbytes)
{
    int fd = memfd_create("test", MFD_CLOEXEC);
    CHECK_OK(ftruncate(fd, (off_t)nbytes));
    return fd;
}

static files make_files(size_t cached_chunks)
{
    files f = {.commons_nbytes =
                   fo_commons_nbytes(TENSORS, MEMBERS) + cached_chunks * FO_CHUNK_COUNT,
               .weights = memory_file(NBYTES),
               .dir = scratch_dir()};
    f.commons = memory_file(f.commons_nbytes);
    f.swap = fo_os_open_scratch(f.dir);
    return f;
}

static void close_files(const files *f)
{
    close(f->commons);
    close(f->weights);
    fo_os_close(f->swap);
    CHECK_EQUAL(fake_os_live_resources(), 0);
}

static void join(member *m, const files *f, unsigned index)
{
    *m = (member){.parts = {.tensors = m->tensors,
                            .tensor_count = TENSORS,
                            .workers = start_workers(1),
                            .device = open_device(FO_HOST_DEVICE),
                            .staging = make_pool(4 * fo_staging_nbytes(NBYTES)),
                            .member = index,
                            .member_count = MEMBERS}};
    CHECK_OK(
        fo_pool_share(&m->parts.commons, f->commons, f->commons_nbytes, FO_ANY_NODE, NULL, NULL));
    CHECK_OK(fo_pool_share(&m->weights, f->weights, NBYTES, FO_ANY_NODE, NULL, NULL));
    fo_swap *swap = NULL;
    fo_swap_options options = {.dirs = &f->dir, .dir_count = 1, .nbytes = NBYTES, .fds = &f->swap};
    CHECK_OK(fo_swap_open(&swap, &options, NULL));
    const fo_place places[] = {
        {.tier = FO_TIER_HOST, .address = (uintptr_t)fo_pool_base(m->weights)},
        {.tier = FO_TIER_SWAP, .swap = swap}};
    for (size_t i = 0; i < TENSORS; i++) {
        m->tensors[i] = (fo_tensor){.dtype = FO_BYTES, .count = NBYTES, .places = {places[i]}};
        m->slots[i] = (uintptr_t)allocate_zeros(NBYTES);
    }
    CHECK_THAT(fo_pipeline_create(&m->pipeline, &m->parts, &m->report) == 0, "%s", m->report.error);
}

static void leave(member *m)
{
    fo_pipeline_destroy(m->pipeline);
    for (size_t i = 0; i < TENSORS; i++)
        free(fo_pointer(m->slots[i]));
    fo_swap_close(m->tensors[IN_SWAP].places[FO_WEIGHT].swap);
    fo_pool_destroy(m->weights);
    fo_pool_destroy(m->parts.commons);
    fo_pool_destroy(m->parts.staging);
    fo_device_close(m->parts.device);
    fo_workers_destroy(m->parts.workers);
}

static void follow_and_fetch(member *m, uint64_t writer)
{
    CHECK_OK(fo_pipeline_follow(m->pipeline, all, (uint64_t[]){writer, writer}, TENSORS, NULL));
    CHECK_OK(fo_pipeline_fetch(m->pipeline, all, m->slots, TENSORS, NULL, NULL));
}

static void write_weights(member *m, unsigned step)
{
    for (size_t i = 0; i < TENSORS; i++)
        for (size_t chunk = 0; chunk < CHUNKS; chunk++)
            memset((char *)fo_pointer(m->slots[i]) + chunk * FO_CHUNK_COUNT,
                   (int)(16 * (size_t)step + 4 * i + chunk), FO_CHUNK_COUNT);
    CHECK_OK(fo_pipeline_put_weight(m->pipeline, all, m->slots, TENSORS, NULL, NULL));
    CHECK_OK(fo_pipeline_publish(m->pipeline, all, TENSORS, NULL));
}

/* Returns the bytes that all members together read from the disk in each step. */
static uint64_t take_turns_writing(size_t cached_chunks)
{
    enum { STEPS = 9 };
    files f = make_files(cached_chunks);
    member members[MEMBERS];
    for (unsigned i = 0; i < MEMBERS; i++)
        join(&members[i], &f, i);
    fo_jitter_set(300);
    for (unsigned step = 0; step < STEPS; step++) {
        member *writer = &members[step % MEMBERS];
        for (member *m = members; m < members + MEMBERS; m++)
            if (m != writer) {
                follow_and_fetch(m, step % MEMBERS);
                CHECK_EQUAL(fo_pipeline_wait(m->pipeline, NULL, 0, 1, NULL), -ETIMEDOUT);
            }
        write_weights(writer, step);
        for (member *m = members; m < members + MEMBERS; m++) {
            CHECK_OK(fo_pipeline_wait(m->pipeline, NULL, 0, -1, NULL));
            for (size_t i = 0; i < TENSORS; i++)
                CHECK_OK(memcmp(fo_pointer(m->slots[i]), fo_pointer(writer->slots[i]), NBYTES));
        }
    }
    fo_jitter_set(0);
    uint64_t read_nbytes = 0;
    for (member *m = members; m < members + MEMBERS; m++) {
        read_nbytes += fo_pipeline_traffic(m->pipeline).swap_read_nbytes;
        leave(m);
    }
    close_files(&f);
    return read_nbytes / STEPS;
}

static void test_followers_see_each_version_and_read_it_once(void)
{
    CHECK_EQUAL(take_turns_writing(CHUNKS), NBYTES);
}

static void test_a_small_cache_or_none_costs_only_reads(void)
{
    CHECK(take_turns_writing(1) <= (MEMBERS - 1) * NBYTES);
    CHECK_EQUAL(take_turns_writing(0), (MEMBERS - 1) * NBYTES);
}

static void check_stranded(member *m)
{
    CHECK_EQUAL(fo_pipeline_wait(m->pipeline, NULL, 0, -1, &m->report), -EPIPE);
    CHECK_MENTIONS(m->report.error, "another rank");
    leave(m);
}

static void test_a_writer_that_fails_or_leaves_fails_its_followers(void)
{
    files f = make_files(CHUNKS);
    member members[MEMBERS];
    for (unsigned i = 0; i < MEMBERS; i++)
        join(&members[i], &f, i);
    follow_and_fetch(&members[1], 0);
    follow_and_fetch(&members[2], 1);
    fake_os_break_file(f.swap, -EIO);
    CHECK_OK(
        fo_pipeline_put_weight(members[0].pipeline, all, members[0].slots, TENSORS, NULL, NULL));
    CHECK_EQUAL(fo_pipeline_wait(members[0].pipeline, NULL, 0, -1, NULL), -EIO);
    check_stranded(&members[1]);
    check_stranded(&members[2]);
    fake_os_heal();
    leave(&members[0]);
    close_files(&f);
}

/* Forked before this process has any thread. */
static void test_a_writer_that_is_killed_fails_its_followers(void)
{
    void *head = NULL;
    size_t nbytes = 0;
    if (syscall(SYS_get_robust_list, 0, &head, &nbytes) < 0 && errno == ENOSYS) {
        REPORT_SKIP("there are no robust futexes"); /* As under qemu-user. */
        return;
    }
    files f = make_files(CHUNKS);
    member m;
    pid_t child = fork();
    if (child == 0) {
        join(&m, &f, 0);
        (void)raise(SIGKILL);
    }
    CHECK_EQUAL(waitpid(child, NULL, 0), child);
    join(&m, &f, 1);
    CHECK_OK(fo_pipeline_follow(m.pipeline, all, (uint64_t[]){0, 0}, TENSORS, NULL));
    check_stranded(&m);
    close_files(&f);
}

static void test_misuse_is_refused(void)
{
    files f = make_files(0);
    member m;
    join(&m, &f, 0);
    fo_pipeline *second = NULL;
    CHECK_EQUAL(fo_pipeline_create(&second, &m.parts, &m.report), -EINVAL);
    CHECK_MENTIONS(m.report.error, "has joined");
    m.parts.member = MEMBERS;
    CHECK_EQUAL(fo_pipeline_create(&second, &m.parts, NULL), -EINVAL);
    CHECK_EQUAL(fo_pipeline_follow(m.pipeline, all, (uint64_t[]){0}, 1, NULL), -EINVAL);
    CHECK_EQUAL(fo_pipeline_follow(m.pipeline, all, (uint64_t[]){MEMBERS}, 1, NULL), -EINVAL);
    CHECK_EQUAL(fo_pipeline_relocate(m.pipeline, IN_RAM, &m.tensors[IN_SWAP], &m.report), -EINVAL);
    CHECK_MENTIONS(m.report.error, "shared");
    fo_pool *pool = NULL;
    CHECK_EQUAL(fo_pool_share(&pool, f.weights, NBYTES + 1, FO_ANY_NODE, NULL, NULL), -EINVAL);

    fo_pipeline_options alone = m.parts;
    alone.commons = NULL;
    CHECK_OK(fo_pipeline_create(&second, &alone, NULL));
    CHECK_EQUAL(fo_pipeline_publish(second, all, 1, NULL), -EINVAL);
    memset(fo_pool_base(m.weights), 7, NBYTES);
    CHECK_OK(fo_pipeline_relocate(second, IN_SWAP, &m.tensors[IN_RAM], NULL));
    CHECK_OK(fo_pipeline_fetch(second, &all[IN_SWAP], m.slots, 1, NULL, NULL));
    CHECK_OK(fo_pipeline_wait(second, NULL, 0, -1, NULL));
    CHECK_OK(memcmp(fo_pointer(m.slots[0]), fo_pool_base(m.weights), NBYTES));
    fo_pipeline_destroy(second);
    leave(&m);
    close_files(&f);
}

int main(void)
{
    RUN(test_a_writer_that_is_killed_fails_its_followers);
    RUN(test_followers_see_each_version_and_read_it_once);
    RUN(test_a_small_cache_or_none_costs_only_reads);
    RUN(test_a_writer_that_fails_or_leaves_fails_its_followers);
    RUN(test_misuse_is_refused);
    return 0;
}
