/* Host pools. */
#include <errno.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "base/util.h"
#include "support/check.h"
#include "support/fake_os.h"
#include "support/machine.h"
#include "support/numbers.h"

static size_t page_nbytes(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

static bool is_mapped(void *page)
{
    unsigned char resident = 0;
    return mincore(page, 1, &resident) == 0;
}

static void test_a_pool_is_resident_zeros_rounded_up_to_a_page_and_no_further(void)
{
    const size_t page = page_nbytes();
    size_t sizes[40] = {1, page, page + 1, 2 * FO_MIB, 17 * FO_MIB + 5};
    for (size_t i = 0; i < FO_COUNT_OF(sizes); i++) {
        if (!sizes[i])
            sizes[i] = 1 + random_bits() % (1U << random_bits() % 24);
        fo_pool *pool = make_pool(sizes[i]);
        char *base = fo_pool_base(pool);
        size_t nbytes = fo_pool_nbytes(pool);
        CHECK(nbytes >= sizes[i] && nbytes < sizes[i] + page && nbytes % page == 0);
        CHECK_EQUAL((uintptr_t)base % (2 * FO_MIB), 0);
        for (size_t at = 0; at < nbytes; at += page) {
            unsigned char resident = 0;
            CHECK(mincore(base + at, page, &resident) == 0 && resident & 1);
        }
        CHECK(base[0] == 0 && memcmp(base, base + 1, nbytes - 1) == 0);
        memset(base, 1, nbytes);
        fo_pool_destroy(pool);
        CHECK(!is_mapped(base) && !is_mapped(base + nbytes - page));
    }
    CHECK_EQUAL(fake_os_live_resources(), 0);
}

static void test_a_forked_child_does_not_inherit_the_memory(void)
{
    fo_pool *pool = make_pool(3 * FO_MIB);
    char *base = fo_pool_base(pool);
    char *last = base + 3 * FO_MIB - page_nbytes();
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0)
        _exit(is_mapped(base) || is_mapped(last));
    int status = -1;
    CHECK_EQUAL(waitpid(child, &status, 0), child);
    CHECK_EQUAL(status, 0);
    CHECK(is_mapped(base) && is_mapped(last));
    fo_pool_destroy(pool);
}

static void test_policies_that_are_refused_are_reported_once_and_do_not_fail(void)
{
    fo_workers *workers = start_workers(2);
    fake_os_refuse(FAKE_HUGE_PAGES, -EINVAL);
    fake_os_refuse(FAKE_PREFER_NODE, -EPERM);
    fo_report report = {0};
    for (int i = 0; i < 3; i++) {
        fo_pool *pool = NULL;
        CHECK_OK(fo_pool_create(&pool, FO_MIB, 5, workers, &report));
        fo_pool_destroy(pool);
    }
    CHECK_EQUAL(fake_os_preferred_node(), 5);
    CHECK_MENTIONS(report.fallbacks, "huge pages");
    CHECK_MENTIONS(report.fallbacks, "NUMA node 5");
    int lines = 0;
    for (const char *at = report.fallbacks; *at; at++)
        lines += *at == '\n';
    CHECK_EQUAL(lines, 2);
    fake_os_heal();
    fo_workers_destroy(workers);
}

static void test_impossible_sizes_are_refused(void)
{
    fo_workers *workers = start_workers(1);
    fo_pool *pool = NULL;
    CHECK_EQUAL(fo_pool_create(&pool, 0, FO_ANY_NODE, workers, NULL), -EINVAL);
    CHECK_EQUAL(fo_pool_create(&pool, SIZE_MAX, FO_ANY_NODE, workers, NULL), -EINVAL);
    CHECK(!pool);
    fo_pool_destroy(NULL);
    fo_workers_destroy(workers);
}

static void test_nothing_leaks_whichever_call_fails(void)
{
    fo_workers *workers = start_workers(2);
    long baseline = fake_os_live_resources();
    unsigned failures = 0;
    bool fired = true;
    for (unsigned nth = 1; fired; nth++) {
        fo_pool *pool = NULL;
        fo_report report = {0};
        fake_os_fail_call(nth, -ENOMEM);
        int rc = fo_pool_create(&pool, 9 * FO_MIB, 0, workers, &report);
        fired = fake_os_fault_fired();
        if (rc < 0) {
            CHECK(fired && rc == -ENOMEM && !pool);
            CHECK_MENTIONS(report.error, "9 MiB");
            failures++;
        } else {
            CHECK(!fired || report.fallbacks[0]);
        }
        fo_pool_destroy(pool);
        CHECK_EQUAL(fake_os_live_resources(), baseline);
    }
    CHECK(failures >= 3);
    fake_os_heal();
    fo_workers_destroy(workers);
}

/* qemu-user answers any advice with success, even one that does not exist, and takes none. */
static bool advice_is_taken(void)
{
    void *page = mmap(NULL, page_nbytes(), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    bool taken = madvise(page, page_nbytes(), -1) < 0;
    munmap(page, page_nbytes());
    return taken;
}

int main(void)
{
    if (advice_is_taken()) {
        RUN(test_a_pool_is_resident_zeros_rounded_up_to_a_page_and_no_further);
        RUN(test_a_forked_child_does_not_inherit_the_memory);
    } else {
        REPORT_SKIP("madvise() has no effect");
    }
    RUN(test_policies_that_are_refused_are_reported_once_and_do_not_fail);
    RUN(test_impossible_sizes_are_refused);
    RUN(test_nothing_leaks_whichever_call_fails);
    return 0;
}
