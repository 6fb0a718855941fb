/* The real system calls, counted, and made to fail on request. */
#ifndef TESTS_FAKE_OS_H
#define TESTS_FAKE_OS_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

typedef enum fake_call {
    FAKE_OTHER,
    FAKE_HUGE_PAGES,
    FAKE_PREFER_NODE,
    FAKE_TMPFILE, /* open() with O_TMPFILE. */
    FAKE_ALLOCATE,
    FAKE_DIRECT_IO,
    FAKE_FLUSH,
    FAKE_RING_OPEN,
    FAKE_RING_REGISTER,
    FAKE_RING_SUBMIT,
    FAKE_CALL_COUNT,
} fake_call;

void fake_os_heal(void); /* Cancel every fault below. */

/* The `nth` call from now that can fail, transfers aside, returns `rc`. */
void fake_os_fail_call(unsigned nth, int rc);
/* The `nth` transfer from now returns `rc`, or if that is positive moves no more bytes than it. */
void fake_os_fail_transfer(unsigned nth, int rc);
void fake_os_persist(void);     /* So do all that follow it. */
bool fake_os_fault_fired(void); /* Whether the last of those two has happened. */

void fake_os_refuse(fake_call call, int rc); /* Every time. */
void fake_os_break_file(int fd, int result); /* Every transfer returns `result`, which may be 0. */
void fake_os_stutter(void);                  /* Most transfers are cut short or interrupted. */

long fake_os_live_resources(void); /* Allocations, threads, mapped bytes, files and rings. */
long fake_os_call_count(void);     /* Calls that can fail, transfers aside. */
long fake_os_fixed_transfer_count(void);
size_t fake_os_largest_transfer(void); /* Since fake_os_heal(). */
int fake_os_preferred_node(void);      /* The last one asked for. */
int fake_os_recent_file(unsigned age); /* The descriptor of a scratch file; 0 is the newest. */

/* What becomes of a transfer. Shared with fake_ring.c. */
typedef struct fake_verdict {
    size_t nbytes; /* To really move. */
    bool forced;
    ssize_t result; /* To report, if forced. */
} fake_verdict;

fake_verdict fake_os_judge_transfer(int fd, size_t nbytes, bool fixed);
int fake_os_refusal(fake_call call);

#endif
