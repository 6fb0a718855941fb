#include "pipeline/commons.h"

#include <errno.h>
#include <string.h>

#include "base/os.h"
#include "base/report.h"

#define MAX_PLACES 4096
#define PULSE_MS 100 /* A death rings no bell, so a waiter looks for one this often. */

/* The state of a place in the cache, from the top: chunk, version, who is filling it, borrowers.
 * The chunk and the filler count from 1, so that zeros are an empty cache. */
#define FIELD_BITS 10
#define VERSION_BITS 18
#define BORROWERS UINT64_C(0x3FF)
#define FILLER (BORROWERS << FIELD_BITS)
#define TAG (~(FILLER | BORROWERS))

typedef struct member {
    pthread_mutex_t pulse; /* Robust, and held by its watcher: the kernel reports its death. */
    atomic_bool joined, gone;
} member;

/* The shared pool holds this, the members, the versions and then the cache. */
typedef struct board {
    _Atomic uint32_t bell;
    _Atomic uint64_t places[MAX_PLACES];
    member members[];
} board;

struct fo_commons {
    board *board;
    _Atomic uint64_t *versions;
    char *cache;
    size_t place_count, place_nbytes;
    unsigned self;
    fo_inbox inbox;
    fo_latch started;
    pthread_t watcher;
};

size_t fo_commons_nbytes(size_t tensor_count, unsigned member_count)
{
    return fo_round_up(sizeof(board) + member_count * sizeof(member) +
                           tensor_count * sizeof(uint64_t),
                       FO_IO_ALIGN);
}

static void ring(fo_commons *commons)
{
    atomic_fetch_add(&commons->board->bell, 1);
    fo_os_wake_word(&commons->board->bell);
}

static bool is_gone(member *peer)
{
    if (peer->joined && !peer->gone && pthread_mutex_trylock(&peer->pulse) == EOWNERDEAD) {
        peer->gone = true;
        pthread_mutex_unlock(&peer->pulse);
    }
    return peer->gone;
}

/* False if it must go on waiting. */
static bool settle(fo_commons *commons, fo_watch *watch)
{
    /* Asked first: a member may do what it owes and then leave. */
    bool gone = is_gone(&commons->board->members[watch->member]);
    bool changed = (*watch->word & watch->mask) != watch->value;
    if (changed)
        watch->request.done(watch->request.context, 0, NULL);
    else if (gone)
        watch->request.done(watch->request.context, -EPIPE,
                            "another rank on this machine has failed or ended before it wrote "
                            "the weights that this one waits for; see that rank's error, then "
                            "resume from the last checkpoint");
    return changed || gone;
}

static void *watch_board(void *context)
{
    fo_commons *commons = context;
    member *self = &commons->board->members[commons->self];
    pthread_mutex_lock(&self->pulse);
    self->joined = true;
    fo_latch_done(&commons->started, 0, NULL);

    fo_queue waiting = {0};
    for (;;) {
        uint32_t rung = commons->board->bell;
        fo_queue due = waiting;
        for (fo_link *link; (link = fo_inbox_take(&commons->inbox, !due.head));)
            fo_queue_push(&due, link);
        if (!due.head)
            break;
        waiting = (fo_queue){0};
        for (fo_link *link; (link = fo_queue_pop(&due));)
            if (!settle(commons, FO_CONTAINER_OF(link, fo_watch, request.link)))
                fo_queue_push(&waiting, link);
        if (waiting.head)
            fo_os_wait_word(&commons->board->bell, rung, PULSE_MS);
    }
    fo_commons_give_up(commons);
    pthread_mutex_unlock(&self->pulse);
    return NULL;
}

static int check_options(const fo_pipeline_options *options, fo_report *report)
{
    if (options->member >= options->member_count || options->member_count > FO_MAX_MEMBERS)
        return fo_fail(report, -EINVAL, "member %u of %u: count from 0, and have at most %d",
                       options->member, options->member_count, FO_MAX_MEMBERS);
    size_t needed = fo_commons_nbytes(options->tensor_count, options->member_count);
    if (fo_pool_nbytes(options->commons) < needed)
        return fo_fail(report, -EINVAL, "the commons pool has %zu bytes and needs %zu",
                       fo_pool_nbytes(options->commons), needed);
    const board *shared = fo_pool_base(options->commons);
    if (shared->members[options->member].joined)
        return fo_fail(report, -EINVAL, "member %u has joined these commons before; use new ones",
                       options->member);
    return 0;
}

int fo_commons_join(fo_commons **out, const fo_pipeline_options *options, size_t chunk_nbytes,
                    fo_report *report)
{
    int rc = check_options(options, report);
    if (rc < 0)
        return rc;
    fo_commons *commons = fo_os_calloc(1, sizeof *commons);
    if (!commons)
        return fo_fail_no_memory(report, "sharing weights");
    board *shared = fo_pool_base(options->commons);
    size_t head_nbytes = fo_commons_nbytes(options->tensor_count, options->member_count);
    size_t cache_nbytes = fo_pool_nbytes(options->commons) - head_nbytes;
    *commons = (fo_commons){
        .board = shared,
        .versions = (void *)&shared->members[options->member_count],
        .cache = (char *)shared + head_nbytes,
        .place_count = chunk_nbytes ? fo_min(cache_nbytes / chunk_nbytes, MAX_PLACES) : 0,
        .place_nbytes = chunk_nbytes,
        .self = options->member,
    };
    pthread_mutexattr_t robust;
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&shared->members[options->member].pulse, &robust);
    pthread_mutexattr_destroy(&robust);
    fo_inbox_init(&commons->inbox);
    fo_latch_init(&commons->started, 1, NULL);
    rc = fo_os_thread_start(&commons->watcher, watch_board, commons, "fo-watch", NULL);
    if (rc < 0) {
        fo_commons_give_up(commons);
        fo_os_free(commons);
        return fo_fail(report, rc, "cannot start the watcher thread (%s); raise `ulimit -u`",
                       strerror(-rc));
    }
    fo_latch_wait(&commons->started);
    *out = commons;
    return 0;
}

void fo_commons_leave(fo_commons *commons)
{
    if (!commons)
        return;
    fo_inbox_close(&commons->inbox);
    fo_os_thread_join(commons->watcher);
    fo_os_free(commons);
}

void fo_commons_give_up(fo_commons *commons)
{
    commons->board->members[commons->self].gone = true;
    ring(commons);
}

void fo_commons_publish(fo_commons *commons, size_t tensor, uint64_t version)
{
    commons->versions[tensor] = version;
    ring(commons);
}

fo_watch fo_commons_version_watch(fo_commons *commons, size_t tensor, uint64_t version,
                                  unsigned writer)
{
    return (fo_watch){.word = &commons->versions[tensor],
                      .mask = UINT64_MAX,
                      .value = version - 1,
                      .member = writer};
}

void fo_commons_submit(fo_commons *commons, fo_watch *watch)
{
    fo_inbox_put(&commons->inbox, &watch->request.link);
    ring(commons);
}

/* Direct-mapped: members read the same chunks in the same order, so the cache is a ring that the
 * one in front fills. A member that falls a whole ring behind reads for itself. */
fo_loan fo_commons_borrow(fo_commons *commons, uint64_t chunk, uint64_t version)
{
    if (!commons->place_count || (chunk + 1) >> (64 - VERSION_BITS - 2 * FIELD_BITS))
        return (fo_loan){0};
    size_t place = chunk % commons->place_count;
    _Atomic uint64_t *state = &commons->board->places[place];
    uint64_t tag = ((chunk + 1) << VERSION_BITS | version % (1U << VERSION_BITS)) << 2 * FIELD_BITS;
    uint64_t seen = *state;
    uint64_t wanted = 0;
    do {
        if ((seen & TAG) == tag && (seen & BORROWERS) < BORROWERS)
            wanted = seen + 1;
        else if ((seen & BORROWERS) == 0)
            wanted = tag | (uint64_t)(commons->self + 1) << FIELD_BITS | 1;
        else
            return (fo_loan){0};
    } while (!atomic_compare_exchange_weak(state, &seen, wanted));

    bool found = (seen & TAG) == tag;
    return (fo_loan){.memory = commons->cache + place * commons->place_nbytes,
                     .must_fill = !found,
                     .must_wait = found && (seen & FILLER),
                     .watch = {.word = state,
                               .mask = FILLER,
                               .value = seen & FILLER,
                               .member = (unsigned)((seen & FILLER) >> FIELD_BITS) - 1},
                     .state = state};
}

void fo_commons_filled(fo_commons *commons, const fo_loan *loan)
{
    if ((atomic_fetch_and(loan->state, ~FILLER) & BORROWERS) > 1)
        ring(commons);
}

void fo_commons_return(const fo_loan *loan)
{
    atomic_fetch_sub(loan->state, 1);
}
