/* What the swap queue, the copy streams and the workers share: work that is queued now and
 * reports back later, from another thread. */
#ifndef FO_BASE_REQUEST_H
#define FO_BASE_REQUEST_H

#include <pthread.h>
#include <time.h>

#include "base/util.h"
#include "fastoffload.h"

typedef struct fo_request {
    fo_link link;
    /* Called once, with no lock held and never from within the submitting call. `error` is NULL
     * on success and lasts only for the call. The request may be reused from here on. */
    void (*done)(void *context, int rc, const char *error);
    void *context;
} fo_request;

/* The inbox of one or more service threads. */
typedef struct fo_inbox {
    pthread_mutex_t lock;
    pthread_cond_t filled;
    fo_queue queue;
    bool closed;
} fo_inbox;

void fo_inbox_init(fo_inbox *inbox);
void fo_inbox_put(fo_inbox *inbox, fo_link *link);
/* NULL when empty and either `block` is false or the inbox is closed. */
fo_link *fo_inbox_take(fo_inbox *inbox, bool block);
void fo_inbox_close(fo_inbox *inbox);

struct timespec fo_time_after(clockid_t clock, int milliseconds);

/* Turns requests into a blocking call: pass fo_latch_done and the latch as their callback. */
typedef struct fo_latch {
    pthread_mutex_t lock;
    pthread_cond_t opened;
    size_t pending;
    int rc;
    fo_report *report;
} fo_latch;

void fo_latch_init(fo_latch *latch, size_t pending, fo_report *report);
void fo_latch_done(void *context, int rc, const char *error);
bool fo_latch_opens_within(fo_latch *latch, int milliseconds);
int fo_latch_wait(fo_latch *latch); /* Returns the first failure. */

/* For race hunts: make every copy, transfer and task in the process sleep a random time of up to
 * `microseconds` before it touches memory. 0 turns that off. */
void fo_jitter_set(unsigned microseconds);
void fo_jitter(void);

#endif
