/* The worker threads. Two of this machine's CPUs stand in for two nodes. */
#include <errno.h>
#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>

#include "base/util.h"
#include "support/check.h"
#include "support/fake_os.h"
#include "support/machine.h"

static int cpus[2];

/* Nodes 10 and 11 have a CPU each. Node 12 has none, and is nearer to 11. */
static bool describe_two_cpus(fo_topology *topology)
{
    cpu_set_t allowed;
    CHECK_OK(sched_getaffinity(0, sizeof allowed, &allowed));
    if (CPU_COUNT(&allowed) < 2) {
        REPORT_SKIP("confining workers to nodes needs two CPUs");
        return false;
    }
    *topology = (fo_topology){.node_count = 3,
                              .nodes = {{.id = 10, .distance = {10, 20, 30}},
                                        {.id = 11, .distance = {20, 10, 15}},
                                        {.id = 12, .distance = {30, 15, 10}}}};
    for (int cpu = 0, found = 0; found < 2; cpu++) {
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        topology->nodes[found].cpus[cpu / 64] = UINT64_C(1) << (cpu % 64);
        cpus[found++] = cpu;
    }
    return true;
}

static void check_confined(void *cpu, size_t index)
{
    (void)index;
    cpu_set_t allowed;
    CHECK_OK(sched_getaffinity(0, sizeof allowed, &allowed));
    CHECK_EQUAL(CPU_COUNT(&allowed), 1);
    CHECK_EQUAL(sched_getcpu(), *(int *)cpu);
}

static void test_work_runs_on_its_nodes_cpus_or_the_nearest_nodes(void)
{
    fo_topology topology;
    if (!describe_two_cpus(&topology))
        return;
    for (int node = 10; node <= 12; node++) { /* No more tasks than its workers, so none helps. */
        fo_topology copy = topology;
        fo_workers *workers = NULL;
        CHECK_OK(fo_workers_create(&workers, &copy, 4, NULL));
        memset(&copy, 0, sizeof copy);
        fo_workers_run(workers, node, check_confined, &cpus[node > 10], 2);
        fo_workers_destroy(workers);
    }
}

static void test_a_node_that_the_quota_leaves_without_workers_borrows_them(void)
{
    fo_topology topology;
    if (!describe_two_cpus(&topology))
        return;
    topology.cpu_quota = 1;
    fo_workers *workers = NULL;
    CHECK_OK(fo_workers_create(&workers, &topology, 0, NULL));
    CHECK_EQUAL(fo_workers_count(workers), 1);
    fo_workers_run(workers, 11, check_confined, &cpus[0], 10);
    fo_workers_destroy(workers);
}

static void check_one_cpu(void *context, size_t index)
{
    (void)context, (void)index;
    cpu_set_t allowed;
    CHECK_OK(sched_getaffinity(0, sizeof allowed, &allowed));
    CHECK_THAT(CPU_COUNT(&allowed) == 1 && CPU_ISSET(cpus[0], &allowed), "it may use others");
}

static void test_workers_with_a_cpu_to_spare_leave_their_creators_alone(void)
{
    fo_topology topology;
    if (!describe_two_cpus(&topology))
        return;
    topology.node_count = 1;
    topology.nodes[0].cpus[cpus[1] / 64] |= UINT64_C(1) << (cpus[1] % 64);
    cpu_set_t before;
    cpu_set_t second;
    CHECK_OK(sched_getaffinity(0, sizeof before, &before));
    CPU_ZERO(&second);
    CPU_SET(cpus[1], &second);
    CHECK_OK(sched_setaffinity(0, sizeof second, &second));
    fo_workers *workers = NULL;
    CHECK_OK(fo_workers_create(&workers, &topology, 1, NULL));
    CHECK_OK(sched_setaffinity(0, sizeof before, &before));
    fo_workers_run(workers, 10, check_one_cpu, NULL, 1);
    fo_workers_destroy(workers);
}

static void meet(void *barrier, size_t index)
{
    (void)index;
    pthread_barrier_wait(barrier);
}

static void test_work_for_any_node_reaches_every_worker_despite_omp_num_threads(void)
{
    fo_topology topology;
    if (!describe_two_cpus(&topology))
        return;
    CHECK_OK(setenv("OMP_NUM_THREADS", "1", 1));
    fo_workers *workers = NULL;
    CHECK_OK(fo_workers_create(&workers, &topology, 0, NULL));
    CHECK_EQUAL(fo_workers_count(workers), 2);
    pthread_barrier_t barrier;
    CHECK_OK(pthread_barrier_init(&barrier, NULL, 2));
    fo_workers_run(workers, FO_ANY_NODE, meet, &barrier, 2);
    pthread_barrier_destroy(&barrier);
    fo_workers_destroy(workers);
}

static void test_idle_workers_of_other_nodes_help_a_busy_one(void)
{
    fo_topology topology;
    if (!describe_two_cpus(&topology))
        return;
    fo_workers *workers = NULL;
    CHECK_OK(fo_workers_create(&workers, &topology, 6, NULL));
    pthread_barrier_t barrier; /* It opens only while all six are at work. */
    CHECK_OK(pthread_barrier_init(&barrier, NULL, 6));
    for (int round = 0; round < 300; round++)
        fo_workers_run(workers, 10 + round % 3, meet, &barrier, 6);
    pthread_barrier_destroy(&barrier);
    fo_workers_destroy(workers);
}

static void count_visit(void *visits, size_t index)
{
    ((int *)visits)[index]++;
}

static void *visit_many(void *workers)
{
    for (size_t count = 0; count < 100; count++) {
        int visits[100] = {0};
        fo_workers_run(workers, FO_ANY_NODE, count_visit, visits, count);
        for (size_t i = 0; i < FO_COUNT_OF(visits); i++)
            CHECK_EQUAL(visits[i], i < count);
    }
    return NULL;
}

static void test_each_index_runs_once_with_several_callers_at_a_time(void)
{
    fo_workers *workers = start_workers(5);
    pthread_t callers[3];
    for (size_t i = 0; i < FO_COUNT_OF(callers); i++)
        CHECK_OK(pthread_create(&callers[i], NULL, visit_many, workers));
    for (size_t i = 0; i < FO_COUNT_OF(callers); i++)
        CHECK_OK(pthread_join(callers[i], NULL));
    fo_workers_destroy(workers);
}

static void check_environment(void *context, size_t index)
{
    (void)context, (void)index;
    sigset_t blocked;
    CHECK_OK(pthread_sigmask(SIG_BLOCK, NULL, &blocked));
    CHECK(sigismember(&blocked, SIGINT) && sigismember(&blocked, SIGTERM));
    CHECK_EQUAL(fegetround(), FE_TONEAREST);
}

static void test_workers_take_neither_signals_nor_their_creators_rounding(void)
{
    CHECK_OK(fesetround(FE_UPWARD));
    fo_workers *workers = start_workers(2);
    CHECK_OK(fesetround(FE_TONEAREST));
    fo_workers_run(workers, FO_ANY_NODE, check_environment, NULL, 8);
    fo_workers_destroy(workers);
}

static void test_impossible_counts_are_refused(void)
{
    fo_workers *workers = NULL;
    fo_topology topology = {0};
    CHECK_EQUAL(fo_workers_create(&workers, &topology, 1, NULL), -EINVAL);
    topology.node_count = FO_MAX_NODES + 1;
    CHECK_EQUAL(fo_workers_create(&workers, &topology, 1, NULL), -EINVAL);
    topology.node_count = 1;
    CHECK_EQUAL(fo_workers_create(&workers, &topology, FO_MAX_CPUS + 1, NULL), -EINVAL);
    CHECK(!workers);
    fo_workers_destroy(NULL);
}

static void test_nothing_leaks_whichever_call_fails(void)
{
    fo_topology topology;
    CHECK_OK(fo_topology_detect(&topology, NULL));
    fo_workers *workers = NULL;
    for (unsigned nth = 1; !workers; nth++) {
        fo_report report = {0};
        fake_os_fail_call(nth, -ENOMEM);
        int rc = fo_workers_create(&workers, &topology, 3, &report);
        CHECK(fake_os_fault_fired() ? rc == -ENOMEM && report.error[0] && !workers : nth > 4);
        fo_workers_destroy(workers);
        CHECK_EQUAL(fake_os_live_resources(), 0);
    }
    fake_os_heal();
}

int main(void)
{
    RUN(test_work_runs_on_its_nodes_cpus_or_the_nearest_nodes);
    RUN(test_a_node_that_the_quota_leaves_without_workers_borrows_them);
    RUN(test_workers_with_a_cpu_to_spare_leave_their_creators_alone);
    RUN(test_work_for_any_node_reaches_every_worker_despite_omp_num_threads);
    RUN(test_idle_workers_of_other_nodes_help_a_busy_one);
    RUN(test_each_index_runs_once_with_several_callers_at_a_time);
    RUN(test_workers_take_neither_signals_nor_their_creators_rounding);
    RUN(test_impossible_counts_are_refused);
    RUN(test_nothing_leaks_whichever_call_fails);
    return 0;
}
