/* Describing this machine. */
#include <errno.h>
#include <sched.h>
#include <string.h>
#include <unistd.h>
#ifdef FO_HAVE_LIBNUMA
#include <numa.h>
#include <numaif.h>
#endif

#include "base/report.h"
#include "base/util.h"
#include "memory/textfile.h"

#ifdef FO_HAVE_LIBNUMA
/* libnuma's own figure leaves out the page cache, which fills any node that has been up a while. */
static uint64_t node_free_nbytes(int id)
{
    static const char *const keys[] = {"MemFree:", "Active(file):", "Inactive(file):"};
    char dir[64];
    (void)snprintf(dir, sizeof dir, "/sys/devices/system/node/node%d", id);
    uint64_t nbytes = 0;
    for (size_t i = 0; i < FO_COUNT_OF(keys); i++) {
        uint64_t kib = 0;
        fo_text_number(dir, "meminfo", keys[i], &kib);
        nbytes += kib << 10;
    }
    return nbytes;
}

/* Split the one node that `topology` starts as. Returns why not, if it cannot. */
static const char *split_into_nodes(fo_topology *topology)
{
    /* An older libnuma takes only ENOSYS for a refusal, and a seccomp filter gives EPERM. */
    if (numa_available() < 0 || get_mempolicy(NULL, NULL, 0, NULL, 0) < 0)
        return "this kernel or container denies NUMA calls (Docker needs --cap-add SYS_NICE)";
    const fo_node whole = topology->nodes[0];
    struct bitmask *cpus = numa_allocate_cpumask();
    struct bitmask *bound = numa_get_membind(); /* By numactl; all nodes otherwise. */
    unsigned count = 0;
    for (int id = 0; id <= numa_max_node() && count < FO_MAX_NODES; id++) {
        if (!numa_bitmask_isbitset(numa_nodes_ptr, (unsigned)id) || numa_node_to_cpus(id, cpus) < 0)
            continue;
        fo_node *node = &topology->nodes[count++];
        bool allowed = numa_bitmask_isbitset(numa_all_nodes_ptr, (unsigned)id) &&
                       numa_bitmask_isbitset(bound, (unsigned)id);
        *node = (fo_node){.id = id, .free_nbytes = allowed ? node_free_nbytes(id) : 0};
        for (unsigned cpu = 0; cpu < FO_MAX_CPUS; cpu++)
            if (numa_bitmask_isbitset(cpus, cpu))
                node->cpus[cpu / 64] |= whole.cpus[cpu / 64] & (UINT64_C(1) << (cpu % 64));
    }
    numa_free_nodemask(bound);
    numa_free_cpumask(cpus);
    if (!count)
        return "/sys/devices/system/node cannot be read";
    topology->node_count = count;
    for (unsigned i = 0; i < count; i++)
        for (unsigned j = 0; j < count; j++)
            topology->nodes[i].distance[j] =
                (uint8_t)numa_distance(topology->nodes[i].id, topology->nodes[j].id);
    return NULL;
}
#else
static const char *split_into_nodes(fo_topology *topology)
{
    (void)topology;
    if (access("/sys/devices/system/node/node1", F_OK) < 0)
        return NULL; /* With one node, nothing is lost. */
    return "fastoffload was built without libnuma (install libnuma-dev with apt, numactl-devel "
           "with dnf or libnuma with conda, then `pip install --force-reinstall --no-deps "
           "--no-cache-dir` fastoffload again)";
}
#endif

int fo_topology_detect(fo_topology *out, fo_report *report)
{
    fo_limits limits;
    int rc = fo_limits_read(&limits, NULL, report);
    if (rc < 0)
        return rc;
    fo_node whole = {.id = FO_ANY_NODE, .free_nbytes = limits.available_nbytes};
    if (sched_getaffinity(getpid(), sizeof whole.cpus, (cpu_set_t *)whole.cpus) < 0) {
        rc = -errno;
        return fo_fail(report, rc, "cannot read the CPU affinity (%s); at most %d CPUs are handled",
                       strerror(-rc), FO_MAX_CPUS);
    }
    *out = (fo_topology){.node_count = 1, .cpu_quota = limits.cpu_quota, .nodes = {whole}};
    const char *why_not = split_into_nodes(out);
    if (why_not)
        fo_report_fallback(report, "memory and threads are not placed by NUMA node: %s", why_not);
    return 0;
}
