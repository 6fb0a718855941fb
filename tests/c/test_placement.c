/* Where memory and threads go, on machines that are described by hand. */
#include <sched.h>
#include <stdlib.h>

#include "memory/topology.h"
#include "support/check.h"

#define GIB (UINT64_C(1) << 30)

/* Sockets in a ring, with 100 GiB each. Their ids are 0, 2, 4, ..., so that an id taken for a
 * position shows. */
static fo_topology ring_of(unsigned count, const unsigned *cpu_counts)
{
    fo_topology topology = {.node_count = count};
    unsigned cpu = 0;
    for (unsigned i = 0; i < count; i++) {
        fo_node *node = &topology.nodes[i];
        *node = (fo_node){.id = 2 * (int)i, .free_nbytes = 100 * GIB};
        for (unsigned k = 0; k < cpu_counts[i]; k++, cpu++)
            node->cpus[cpu / 64] |= UINT64_C(1) << (cpu % 64);
        for (unsigned j = 0; j < count; j++) {
            unsigned hops = (j + count - i) % count;
            node->distance[j] = (uint8_t)(10 + 11 * (2 * hops > count ? count - hops : hops));
        }
    }
    return topology;
}

static void test_memory_fills_the_gpus_node_before_the_other(void)
{
    fo_topology two = ring_of(2, (unsigned[]){8, 8});
    two.nodes[0].free_nbytes = 500 * GIB;
    CHECK_EQUAL(fo_topology_place(&two, 2, 60 * GIB), 2);
    CHECK_EQUAL(fo_topology_place(&two, 2, 60 * GIB), 0);
    CHECK_EQUAL(fo_topology_place(&two, 2, 40 * GIB), 2);
    CHECK_EQUAL(fo_topology_place(&two, 2, 1), 0);
    CHECK_EQUAL(two.nodes[0].free_nbytes, 440 * GIB - 1);
    CHECK_EQUAL(two.nodes[1].free_nbytes, 0);
}

static void test_memory_spills_to_the_nearest_node_before_an_emptier_one(void)
{
    fo_topology four = ring_of(4, (unsigned[]){8, 8, 8, 8});
    four.nodes[0].free_nbytes = 900 * GIB;
    const int expected[] = {4, 2, 6, 0, 0};
    for (size_t i = 0; i < 5; i++)
        CHECK_EQUAL(fo_topology_place(&four, 4, 80 * GIB), expected[i]);
}

static void test_the_gpus_node_comes_first_even_where_distances_are_unknown(void)
{
    fo_topology two = ring_of(2, (unsigned[]){8, 8});
    memset(two.nodes[1].distance, 0, sizeof two.nodes[1].distance);
    CHECK_EQUAL(fo_topology_place(&two, 2, GIB), 2);
}

static void test_what_fits_nowhere_or_is_near_nothing_goes_to_the_emptiest(void)
{
    fo_topology four = ring_of(4, (unsigned[]){8, 8, 8, 8});
    four.nodes[3].free_nbytes = 150 * GIB;
    four.nodes[1].free_nbytes = 120 * GIB;
    CHECK_EQUAL(fo_topology_place(&four, 0, 200 * GIB), 6);
    CHECK_EQUAL(four.nodes[3].free_nbytes, 0);
    CHECK_EQUAL(fo_topology_place(&four, FO_ANY_NODE, GIB), 2);
    CHECK_EQUAL(fo_topology_place(&four, 5, GIB), 2);
}

static void test_a_node_without_cpus_takes_memory_but_no_threads(void)
{
    fo_topology four = ring_of(4, (unsigned[]){0, 6, 0, 2});
    unsigned shares[FO_MAX_NODES];
    fo_topology_share_threads(&four, 8, shares);
    CHECK(shares[0] == 0 && shares[1] == 6 && shares[2] == 0 && shares[3] == 2);
    CHECK_EQUAL(fo_topology_place(&four, 4, GIB), 4);
}

static void test_threads_are_shared_in_proportion_to_cpus(void)
{
    const unsigned cpu_counts[] = {96, 48, 24, 24};
    fo_topology four = ring_of(4, cpu_counts);
    for (unsigned count = 1; count <= 400; count++) {
        unsigned shares[FO_MAX_NODES];
        fo_topology_share_threads(&four, count, shares);
        CHECK_EQUAL(shares[0] + shares[1] + shares[2] + shares[3], count);
        for (size_t i = 0; i < 4; i++) {
            CHECK(shares[i] >= count * cpu_counts[i] / 192);
            CHECK(count > 192 || shares[i] <= cpu_counts[i]);
        }
    }
}

static void test_the_cpu_count_is_capped_by_the_quota_and_is_at_least_one(void)
{
    fo_topology two = ring_of(2, (unsigned[]){70, 70});
    CHECK_EQUAL(fo_topology_cpu_count(&two), 140);
    two.cpu_quota = 12;
    CHECK_EQUAL(fo_topology_cpu_count(&two), 12);
    two.cpu_quota = 500;
    CHECK_EQUAL(fo_topology_cpu_count(&two), 140);
    fo_topology none = ring_of(1, (unsigned[]){0});
    CHECK_EQUAL(fo_topology_cpu_count(&none), 1);
}

static void check_detects(const cpu_set_t *allowed)
{
    CHECK_OK(sched_setaffinity(0, sizeof *allowed, allowed));
    fo_topology topology;
    CHECK_OK(fo_topology_detect(&topology, NULL));
    for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        uint64_t owners = 0;
        for (unsigned i = 0; i < topology.node_count; i++)
            owners += topology.nodes[i].cpus[cpu / 64] >> (cpu % 64) & 1;
        CHECK_EQUAL(owners, CPU_ISSET(cpu, allowed) != 0);
    }
    unsigned count = (unsigned)CPU_COUNT(allowed);
    CHECK_EQUAL(fo_topology_cpu_count(&topology),
                topology.cpu_quota && topology.cpu_quota < count ? topology.cpu_quota : count);
}

static void test_detection_follows_the_affinity_and_not_omp_num_threads(void)
{
    CHECK_OK(setenv("OMP_NUM_THREADS", "1", 1));
    cpu_set_t all;
    cpu_set_t one;
    CHECK_OK(sched_getaffinity(0, sizeof all, &all));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    check_detects(&one);
    check_detects(&all);
}

int main(void)
{
    RUN(test_memory_fills_the_gpus_node_before_the_other);
    RUN(test_memory_spills_to_the_nearest_node_before_an_emptier_one);
    RUN(test_the_gpus_node_comes_first_even_where_distances_are_unknown);
    RUN(test_what_fits_nowhere_or_is_near_nothing_goes_to_the_emptiest);
    RUN(test_a_node_without_cpus_takes_memory_but_no_threads);
    RUN(test_threads_are_shared_in_proportion_to_cpus);
    RUN(test_the_cpu_count_is_capped_by_the_quota_and_is_at_least_one);
    RUN(test_detection_follows_the_affinity_and_not_omp_num_threads);
    return 0;
}
