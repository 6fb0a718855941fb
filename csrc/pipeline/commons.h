/* What the pipelines of one machine's processes share: a version for each weight, and a cache that
 * lets one read of a swapped chunk serve them all. No process ever holds a lock that another needs,
 * so one that dies blocks nobody: those that wait for it are told. */
#ifndef FO_PIPELINE_COMMONS_H
#define FO_PIPELINE_COMMONS_H

#include <stdatomic.h>

#include "base/request.h"

#define FO_MAX_MEMBERS 1023

typedef struct fo_commons fo_commons;

/* A wait for `member` to change the `mask` bits of `word` from `value`. */
typedef struct fo_watch {
    fo_request request;
    const _Atomic uint64_t *word;
    uint64_t mask, value;
    unsigned member;
} fo_watch;

/* A place in the cache, which stays as it is until it is returned. */
typedef struct fo_loan {
    char *memory;   /* NULL: the place is in use, so read the chunk elsewhere. */
    bool must_fill; /* Read the chunk into it, then call fo_commons_filled(). */
    bool must_wait; /* It is being filled: give `watch` a request and submit it. */
    fo_watch watch;
    _Atomic uint64_t *state;
} fo_loan;

/* `chunk_nbytes` is the most that one chunk of a swapped weight takes, or 0. */
int fo_commons_join(fo_commons **out, const fo_pipeline_options *options, size_t chunk_nbytes,
                    fo_report *report);
void fo_commons_leave(fo_commons *commons); /* pre: no watch is open. */
/* Fail every wait for this member, now and later. */
void fo_commons_give_up(fo_commons *commons);

void fo_commons_publish(fo_commons *commons, size_t tensor, uint64_t version);
/* pre: the version before `version` has been published. */
fo_watch fo_commons_version_watch(fo_commons *commons, size_t tensor, uint64_t version,
                                  unsigned writer);
void fo_commons_submit(fo_commons *commons, fo_watch *watch);

/* Chunks are numbered over all swapped weights, alike in every member. */
fo_loan fo_commons_borrow(fo_commons *commons, uint64_t chunk, uint64_t version);
void fo_commons_filled(fo_commons *commons, const fo_loan *loan);
void fo_commons_return(const fo_loan *loan);

#endif
