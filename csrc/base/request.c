#include "base/request.h"

#include <stdatomic.h>
#include <unistd.h>

#include "base/report.h"

void fo_inbox_init(fo_inbox *inbox)
{
    *inbox = (fo_inbox){.lock = PTHREAD_MUTEX_INITIALIZER, .filled = PTHREAD_COND_INITIALIZER};
}

void fo_inbox_put(fo_inbox *inbox, fo_link *link)
{
    pthread_mutex_lock(&inbox->lock);
    fo_queue_push(&inbox->queue, link);
    pthread_cond_signal(&inbox->filled);
    pthread_mutex_unlock(&inbox->lock);
}

fo_link *fo_inbox_take(fo_inbox *inbox, bool block)
{
    pthread_mutex_lock(&inbox->lock);
    while (block && !inbox->queue.head && !inbox->closed)
        pthread_cond_wait(&inbox->filled, &inbox->lock);
    fo_link *link = fo_queue_pop(&inbox->queue);
    pthread_mutex_unlock(&inbox->lock);
    return link;
}

void fo_inbox_close(fo_inbox *inbox)
{
    pthread_mutex_lock(&inbox->lock);
    inbox->closed = true;
    pthread_cond_broadcast(&inbox->filled);
    pthread_mutex_unlock(&inbox->lock);
}

struct timespec fo_time_after(clockid_t clock, int milliseconds)
{
    struct timespec time;
    clock_gettime(clock, &time);
    int64_t nanoseconds = time.tv_nsec + (int64_t)milliseconds * 1000000;
    return (struct timespec){time.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

void fo_latch_init(fo_latch *latch, size_t pending, fo_report *report)
{
    *latch = (fo_latch){.lock = PTHREAD_MUTEX_INITIALIZER,
                        .opened = PTHREAD_COND_INITIALIZER,
                        .pending = pending,
                        .report = report};
}

void fo_latch_done(void *context, int rc, const char *error)
{
    fo_latch *latch = context;
    pthread_mutex_lock(&latch->lock);
    if (rc < 0 && latch->rc == 0)
        latch->rc = fo_fail(latch->report, rc, "%s", error);
    if (--latch->pending == 0)
        pthread_cond_broadcast(&latch->opened);
    pthread_mutex_unlock(&latch->lock);
}

bool fo_latch_opens_within(fo_latch *latch, int milliseconds)
{
    struct timespec deadline = fo_time_after(CLOCK_REALTIME, milliseconds);
    pthread_mutex_lock(&latch->lock);
    if (latch->pending && milliseconds > 0)
        pthread_cond_timedwait(&latch->opened, &latch->lock, &deadline);
    bool is_open = !latch->pending;
    pthread_mutex_unlock(&latch->lock);
    return is_open;
}

int fo_latch_wait(fo_latch *latch)
{
    pthread_mutex_lock(&latch->lock);
    while (latch->pending)
        pthread_cond_wait(&latch->opened, &latch->lock);
    pthread_mutex_unlock(&latch->lock);
    pthread_cond_destroy(&latch->opened);
    pthread_mutex_destroy(&latch->lock);
    return latch->rc;
}

static atomic_uint jitter_microseconds;
static _Atomic uint64_t jitter_sequence;

void fo_jitter_set(unsigned microseconds)
{
    atomic_store(&jitter_microseconds, microseconds);
}

void fo_jitter(void)
{
    unsigned most = atomic_load_explicit(&jitter_microseconds, memory_order_relaxed);
    if (!most)
        return;
    uint64_t draw = atomic_fetch_add_explicit(&jitter_sequence, 1, memory_order_relaxed);
    draw *= 0x9E3779B97F4A7C15U;
    draw = (draw ^ (draw >> 31)) * 0xBF58476D1CE4E5B9U;
    if (draw >> 63) /* Half go straight through, which is what reorders them. */
        usleep((useconds_t)((draw >> 32) % most));
}
