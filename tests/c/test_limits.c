/* RAM and CPU limits, read from /proc and cgroup trees that the tests write. */
#include <errno.h>
#include <inttypes.h>

#include "fastoffload.h"
#include "support/check.h"
#include "support/scratch.h"

#define GIB (UINT64_C(1) << 30)
#define DISK_MOUNT "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
#define V2_MOUNT "30 22 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
#define V1_UNLIMITED "9223372036854771712\n"

static const char *root;

/* 256 GiB, of which 200 are available. */
static void make_machine(const char *groups, const char *mounts)
{
    root = scratch_dir();
    scratch_write(root, "proc/meminfo",
                  "MemTotal:       268435456 kB\nMemFree:         1048576 kB\n"
                  "MemAvailable:   209715200 kB\n");
    if (groups) {
        scratch_write(root, "proc/self/cgroup", groups);
        scratch_write(root, "proc/self/mountinfo", mounts);
    }
}

static void write_gib(const char *path, uint64_t gib)
{
    char text[32];
    snprintf(text, sizeof text, "%" PRIu64 "\n", gib * GIB);
    scratch_write(root, path, text);
}

#define CHECK_LIMITS(total_gib, available_gib, cpus)                                               \
    do {                                                                                           \
        fo_limits limits;                                                                          \
        CHECK_OK(fo_limits_read(&limits, root, NULL));                                             \
        CHECK_EQUAL(limits.total_nbytes, GIB * (total_gib));                                       \
        CHECK_EQUAL(limits.available_nbytes, GIB * (available_gib));                               \
        CHECK_EQUAL(limits.cpu_quota, cpus);                                                       \
    } while (0)

static void test_without_cgroups_the_limits_are_the_machines(void)
{
    make_machine(NULL, NULL);
    CHECK_LIMITS(256, 200, 0);
}

static void test_zfs_cache_above_its_minimum_is_available_within_the_cgroups_limit(void)
{
    make_machine("0::/\n", DISK_MOUNT V2_MOUNT);
    const char *path = "proc/spl/kstat/zfs/arcstats";
    scratch_write(root, path,
                  "13 1 0x01 123 33456 1 2\nname      type data\nc_min     4    2147483648\n"
                  "size      4    34359738368\nhdr_size  4    1073741824\n");
    CHECK_LIMITS(256, 230, 0);
    write_gib("cg/memory.max", 64);
    CHECK_LIMITS(64, 64, 0);
    write_gib("cg/memory.max", 1000);
    scratch_write(root, path, "c_min 4 2147483648\nsize 4 1073741824\n");
    CHECK_LIMITS(256, 200, 0);
    scratch_write(root, path, "c_min 4 0\nsize 4 1099511627776\n");
    CHECK_LIMITS(256, 256, 0);
}

static void test_v2_max_is_no_limit(void)
{
    make_machine("0::/user\n", DISK_MOUNT V2_MOUNT);
    scratch_write(root, "cg/user/memory.max", "max\n");
    scratch_write(root, "cg/user/memory.high", "max\n");
    scratch_write(root, "cg/user/cpu.max", "max 100000\n");
    write_gib("cg/user/memory.current", 30);
    CHECK_LIMITS(256, 200, 0);
    write_gib("cg/user/memory.max", 1000);
    CHECK_LIMITS(256, 200, 0);
}

static void test_v2_counts_page_cache_as_available_but_not_shared_memory(void)
{
    make_machine("0::/\n", DISK_MOUNT V2_MOUNT);
    write_gib("cg/memory.max", 64);
    write_gib("cg/memory.current", 60);
    CHECK_LIMITS(64, 4, 0);
    scratch_write(root, "cg/memory.stat",
                  "anon 1073741824\nfile 10737418240\nshmem 4294967296\n"
                  "inactive_file 4294967296\nactive_file 2147483648\n");
    CHECK_LIMITS(64, 10, 0);
}

static void test_v2_high_is_a_limit_and_usage_beyond_it_leaves_nothing(void)
{
    make_machine("0::/\n", V2_MOUNT);
    write_gib("cg/memory.max", 64);
    write_gib("cg/memory.high", 32);
    write_gib("cg/memory.current", 33);
    CHECK_LIMITS(32, 0, 0);
}

static void test_v2_takes_the_tightest_of_slurms_levels(void)
{
    make_machine("0::/slurm/job_7/step_0/task_0\n", DISK_MOUNT V2_MOUNT);
    scratch_write(root, "cg/slurm/job_7/step_0/task_0/memory.max", "max\n");
    scratch_write(root, "cg/slurm/job_7/step_0/cpu.max", "1600000 100000\n");
    scratch_write(root, "cg/slurm/job_7/cpu.max", "400000 50000\n");
    write_gib("cg/slurm/job_7/memory.max", 48);
    write_gib("cg/slurm/job_7/memory.current", 8);
    write_gib("cg/slurm/job_8/memory.max", 1);
    CHECK_LIMITS(48, 40, 8);
    write_gib("cg/slurm/memory.max", 240); /* Looser, but other jobs have nearly filled it. */
    write_gib("cg/slurm/memory.current", 235);
    CHECK_LIMITS(48, 5, 8);
}

static void test_a_quota_is_rounded_up_to_whole_cpus(void)
{
    make_machine("0::/\n", V2_MOUNT);
    scratch_write(root, "cg/cpu.max", "250000 100000\n");
    CHECK_LIMITS(256, 200, 3);
    scratch_write(root, "cg/cpu.max", "100000 100000\n");
    CHECK_LIMITS(256, 200, 1);
    scratch_write(root, "cg/cpu.max", "1000 100000\n");
    CHECK_LIMITS(256, 200, 1);
}

static void test_v1_follows_each_controller_up_its_own_hierarchy(void)
{
    make_machine("5:cpuset:/other\n4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/batch/a\n0::/\n",
                 "30 22 0:26 / /cg/unified rw - cgroup2 cgroup2 rw\n"
                 "31 22 0:27 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
                 "32 22 0:28 / /cg/memory rw shared:9 - cgroup cgroup rw,memory\n"
                 "33 22 0:29 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n");
    scratch_write(root, "cg/memory/slurm/job_7/step_0/memory.limit_in_bytes", V1_UNLIMITED);
    scratch_write(root, "cg/cpu,cpuacct/batch/a/cpu.cfs_quota_us", "-1\n");
    scratch_write(root, "cg/cpu,cpuacct/batch/a/cpu.cfs_period_us", "100000\n");
    scratch_write(root, "cg/cpu,cpuacct/other/cpu.cfs_quota_us", "100000\n");
    scratch_write(root, "cg/cpu,cpuacct/other/cpu.cfs_period_us", "100000\n");
    CHECK_LIMITS(256, 200, 0);

    write_gib("cg/memory/slurm/job_7/memory.limit_in_bytes", 48);
    write_gib("cg/memory/slurm/job_7/memory.usage_in_bytes", 20);
    scratch_write(root, "cg/memory/slurm/job_7/memory.stat",
                  "inactive_file 0\nactive_file 0\n"
                  "total_inactive_file 4294967296\ntotal_active_file 1073741824\n");
    scratch_write(root, "cg/cpu,cpuacct/batch/cpu.cfs_quota_us", "600000\n");
    scratch_write(root, "cg/cpu,cpuacct/batch/cpu.cfs_period_us", "100000\n");
    CHECK_LIMITS(48, 33, 6);
}

static void test_a_container_sees_its_own_group_at_the_mount_point(void)
{
    const char *mount = "32 22 0:28 /docker/abc /cg/memory ro - cgroup cgroup rw,memory\n";
    const char *groups[] = {"4:memory:/docker/abc\n", "4:memory:/\n", "4:memory:/docker/abc/in\n"};
    for (size_t i = 0; i < 3; i++) {
        make_machine(groups[i], mount);
        write_gib("cg/memory/memory.limit_in_bytes", 16);
        write_gib("cg/memory/in/memory.limit_in_bytes", 8);
        write_gib("cg/memory.limit_in_bytes", 1); /* Above the mount point, so no cgroup's. */
        CHECK_LIMITS(i < 2 ? 16 : 8, i < 2 ? 16 : 8, 0);
    }
}

static void test_lines_that_make_no_sense_are_passed_over(void)
{
    make_machine("\nnonsense\n1:one colon\n0::/\n", "\n - \n1 2 3\n" V2_MOUNT);
    write_gib("cg/memory.max", 4);
    scratch_write(root, "cg/memory.current", "");
    scratch_write(root, "cg/cpu.max", "100000\n");
    CHECK_LIMITS(4, 4, 0);
}

static void test_a_missing_proc_is_an_error_that_names_the_file(void)
{
    fo_limits limits = {.cpu_quota = 77};
    fo_report report = {0};
    CHECK_EQUAL(fo_limits_read(&limits, scratch_dir(), &report), -ENOENT);
    CHECK_MENTIONS(report.error, "proc/meminfo");
    CHECK_EQUAL(limits.cpu_quota, 77);
}

int main(void)
{
    RUN(test_without_cgroups_the_limits_are_the_machines);
    RUN(test_zfs_cache_above_its_minimum_is_available_within_the_cgroups_limit);
    RUN(test_v2_max_is_no_limit);
    RUN(test_v2_counts_page_cache_as_available_but_not_shared_memory);
    RUN(test_v2_high_is_a_limit_and_usage_beyond_it_leaves_nothing);
    RUN(test_v2_takes_the_tightest_of_slurms_levels);
    RUN(test_a_quota_is_rounded_up_to_whole_cpus);
    RUN(test_v1_follows_each_controller_up_its_own_hierarchy);
    RUN(test_a_container_sees_its_own_group_at_the_mount_point);
    RUN(test_lines_that_make_no_sense_are_passed_over);
    RUN(test_a_missing_proc_is_an_error_that_names_the_file);
    return 0;
}
