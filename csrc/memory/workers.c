/* Threads for arithmetic, in one crew per NUMA node, so that work runs beside its data. */
#include "memory/workers.h"

#include <errno.h>
#include <fenv.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

#include "base/os.h"
#include "base/report.h"
#include "memory/topology.h"

typedef struct node_crew {
    fo_workers *workers;
    fo_queue tasks;
    unsigned task_count;
    unsigned idle_count; /* Of members that have no task, whether or not they sleep yet. */
    pthread_cond_t called;
} node_crew;

struct fo_workers {
    fo_topology topology;
    pthread_mutex_t lock; /* Guards the crews and `closed`. */
    bool closed;
    node_crew crews[FO_MAX_NODES]; /* These three are by position in the topology. */
    unsigned shares[FO_MAX_NODES];
    unsigned nearest_crew[FO_MAX_NODES];
    atomic_uint turn;
    unsigned count;
    struct {
        pthread_t thread;
        unsigned crew;
    } members[];
};

static bool needs_help(const node_crew *crew)
{
    return crew->task_count > crew->idle_count;
}

/* If some crew has more tasks than idle members, wake a member of each crew that has fewer. */
static void call_for_help(fo_workers *workers)
{
    bool is_needed = false;
    for (unsigned i = 0; i < workers->topology.node_count; i++)
        is_needed |= needs_help(&workers->crews[i]);
    for (unsigned i = 0; is_needed && i < workers->topology.node_count; i++)
        if (workers->crews[i].idle_count > workers->crews[i].task_count)
            pthread_cond_signal(&workers->crews[i].called);
}

/* Its own crew's first. Remote memory is slower than local, but faster than an idle core. */
static fo_link *take_task(node_crew *own)
{
    fo_workers *workers = own->workers;
    node_crew *from = own->task_count ? own : NULL;
    for (unsigned i = 0; !from && i < workers->topology.node_count; i++)
        if (needs_help(&workers->crews[i]))
            from = &workers->crews[i];
    if (!from)
        return NULL;
    from->task_count--;
    own->idle_count--;
    call_for_help(workers);
    return fo_queue_pop(&from->tasks);
}

static void *work(void *context)
{
    node_crew *own = context;
    fo_workers *workers = own->workers;
    /* The creator may flush subnormals to zero, and results must not depend on who that was. */
    fesetenv(FE_DFL_ENV);
    fo_os_thread_give_way(); /* To the training thread, and to those that feed PCIe. */
    pthread_mutex_lock(&workers->lock);
    for (;;) {
        fo_link *link = take_task(own);
        if (!link && workers->closed)
            break;
        if (!link) {
            pthread_cond_wait(&own->called, &workers->lock);
            continue;
        }
        pthread_mutex_unlock(&workers->lock);
        fo_request *task = FO_CONTAINER_OF(link, fo_request, link);
        fo_jitter();
        task->done(task->context, 0, NULL);
        pthread_mutex_lock(&workers->lock);
        own->idle_count++;
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

static unsigned find_nearest_crew(const fo_workers *workers, unsigned from)
{
    if (workers->shares[from])
        return from;
    const uint8_t *distance = workers->topology.nodes[from].distance;
    unsigned best = from;
    for (unsigned i = 0; i < workers->topology.node_count; i++)
        if (workers->shares[i] && (best == from || distance[i] < distance[best]))
            best = i;
    return best;
}

/* Where a crew is smaller than its node, it stays off the CPU that the creator is running on. */
static void spare_creators_cpu(fo_node *node, unsigned share)
{
    unsigned cpu_count = 0;
    for (size_t i = 0; i < FO_MAX_CPUS / 64; i++)
        cpu_count += (unsigned)__builtin_popcountll(node->cpus[i]);
    int cpu = sched_getcpu();
    if (share < cpu_count && cpu >= 0 && cpu < FO_MAX_CPUS)
        node->cpus[cpu / 64] &= ~(UINT64_C(1) << cpu % 64);
}

int fo_workers_create(fo_workers **out, const fo_topology *topology, unsigned count,
                      fo_report *report)
{
    if (topology->node_count < 1 || topology->node_count > FO_MAX_NODES || count > FO_MAX_CPUS)
        return fo_fail(report, -EINVAL, "%u threads on %u nodes: use up to %d, on 1 to %d nodes",
                       count, topology->node_count, FO_MAX_CPUS, FO_MAX_NODES);
    count = count ? count : fo_topology_cpu_count(topology);
    fo_workers *workers = fo_os_calloc(1, sizeof *workers + count * sizeof workers->members[0]);
    if (!workers)
        return fo_fail_no_memory(report, "%u workers", count);
    workers->topology = *topology;
    workers->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    fo_topology_share_threads(topology, count, workers->shares);
    for (unsigned crew = 0; crew < topology->node_count; crew++) {
        workers->crews[crew] = (node_crew){.workers = workers,
                                           .idle_count = workers->shares[crew],
                                           .called = PTHREAD_COND_INITIALIZER};
        workers->nearest_crew[crew] = find_nearest_crew(workers, crew);
        spare_creators_cpu(&workers->topology.nodes[crew], workers->shares[crew]);
    }
    for (unsigned crew = 0; crew < topology->node_count; crew++) {
        for (unsigned i = 0; i < workers->shares[crew]; i++) {
            int rc = fo_os_thread_start(&workers->members[workers->count].thread, work,
                                        &workers->crews[crew], "fo-worker",
                                        workers->topology.nodes[crew].cpus);
            if (rc < 0) {
                fo_workers_destroy(workers);
                return fo_fail(report, rc,
                               "cannot start %u workers (%s); lower threads or raise `ulimit -u`",
                               count, strerror(-rc));
            }
            workers->members[workers->count++].crew = crew;
        }
    }
    *out = workers;
    return 0;
}

void fo_workers_destroy(fo_workers *workers)
{
    if (!workers)
        return;
    pthread_mutex_lock(&workers->lock);
    workers->closed = true;
    for (unsigned crew = 0; crew < workers->topology.node_count; crew++)
        pthread_cond_broadcast(&workers->crews[crew].called);
    pthread_mutex_unlock(&workers->lock);
    for (unsigned i = 0; i < workers->count; i++)
        fo_os_thread_join(workers->members[i].thread);
    fo_os_free(workers);
}

unsigned fo_workers_count(const fo_workers *workers)
{
    return workers->count;
}

int fo_workers_node(const fo_workers *workers, unsigned index)
{
    return workers->topology.nodes[workers->members[index].crew].id;
}

void fo_workers_submit(fo_workers *workers, int node, fo_request *task)
{
    int index = fo_topology_index(&workers->topology, node);
    unsigned crew = 0;
    if (index >= 0)
        crew = workers->nearest_crew[index];
    else
        crew = workers->members[atomic_fetch_add(&workers->turn, 1) % workers->count].crew;
    pthread_mutex_lock(&workers->lock);
    fo_queue_push(&workers->crews[crew].tasks, &task->link);
    workers->crews[crew].task_count++;
    pthread_cond_signal(&workers->crews[crew].called);
    call_for_help(workers);
    pthread_mutex_unlock(&workers->lock);
}

typedef struct loop {
    void (*fn)(void *context, size_t index);
    void *context;
    size_t count;
    atomic_size_t next;
    fo_latch finished;
} loop;

static void run_loop(void *context, int rc, const char *error)
{
    loop *shared = context;
    for (size_t i; (i = atomic_fetch_add(&shared->next, 1)) < shared->count;)
        shared->fn(shared->context, i);
    fo_latch_done(&shared->finished, rc, error);
}

void fo_workers_run(fo_workers *workers, int node, void (*fn)(void *context, size_t index),
                    void *context, size_t count)
{
    fo_request tasks[FO_MAX_CPUS];
    size_t task_count = fo_min(count, workers->count);
    loop shared = {.fn = fn, .context = context, .count = count};
    fo_latch_init(&shared.finished, task_count, NULL);
    for (size_t i = 0; i < task_count; i++) {
        tasks[i] = (fo_request){.done = run_loop, .context = &shared};
        fo_workers_submit(workers, node, &tasks[i]);
    }
    fo_latch_wait(&shared.finished);
}
