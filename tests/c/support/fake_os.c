/* Takes the place of os_linux.c at link time, and wraps it under other names. */
#include "fake_os.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>

#include "base/os.h"

static int open_unless_refused(const char *path, int flags, mode_t mode)
{
    int rc = (flags & O_TMPFILE) == O_TMPFILE ? fake_os_refusal(FAKE_TMPFILE) : 0;
    if (rc == 0)
        return open(path, flags, mode);
    errno = -rc;
    return -1;
}

#ifdef FO_HAVE_LIBURING
#include <liburing.h>
/* A liburing built without libc returns memory that free() crashes on. Other builds hide that. */
#pragma GCC poison io_uring_get_probe io_uring_get_probe_ring
#endif

#define open open_unless_refused
#define fo_os_calloc real_calloc
#define fo_os_free real_free
#define fo_os_thread_start real_thread_start
#define fo_os_thread_join real_thread_join
#define fo_os_map real_map
#define fo_os_reserve real_reserve
#define fo_os_map_file real_map_file
#define fo_os_unmap real_unmap
#define fo_os_use_huge_pages real_use_huge_pages
#define fo_os_prefer_node real_prefer_node
#define fo_os_populate real_populate
#define fo_os_read_mapping real_read_mapping
#define fo_os_flush_mapping real_flush_mapping
#define fo_os_open_scratch real_open_scratch
#define fo_os_allocate real_allocate
#define fo_os_use_direct_io real_use_direct_io
#define fo_os_transfer real_transfer
#define fo_os_close real_close
#define fo_os_ring_open real_ring_open
#define fo_os_ring_register real_ring_register
#define fo_os_ring_close real_ring_close
#include "base/os_linux.c" // NOLINT(bugprone-suspicious-include)
#undef open
#undef fo_os_calloc
#undef fo_os_free
#undef fo_os_thread_start
#undef fo_os_thread_join
#undef fo_os_map
#undef fo_os_reserve
#undef fo_os_map_file
#undef fo_os_unmap
#undef fo_os_use_huge_pages
#undef fo_os_prefer_node
#undef fo_os_populate
#undef fo_os_read_mapping
#undef fo_os_flush_mapping
#undef fo_os_open_scratch
#undef fo_os_allocate
#undef fo_os_use_direct_io
#undef fo_os_transfer
#undef fo_os_close
#undef fo_os_ring_open
#undef fo_os_ring_register
#undef fo_os_ring_close

/* Relaxed, so that the bookkeeping orders no threads and hides no race from the sanitizer. */
#define ADD(counter, amount) atomic_fetch_add_explicit(&(counter), amount, memory_order_relaxed)
#define GET(variable) atomic_load_explicit(&(variable), memory_order_relaxed)

static atomic_long live, calls, transfers, fixed_transfers, doomed_call, doomed_transfer;
static atomic_int fault_rc, refusals[FAKE_CALL_COUNT], broken_result, preferred_node;
static atomic_int broken_fd = -1;
static atomic_bool fired, stuttering, persistent;
static atomic_size_t largest_transfer;
static int files[16];
static unsigned file_count;

void fake_os_heal(void)
{
    doomed_call = 0;
    doomed_transfer = 0;
    broken_fd = -1;
    stuttering = false;
    persistent = false;
    largest_transfer = 0;
    for (size_t i = 0; i < FAKE_CALL_COUNT; i++)
        refusals[i] = 0;
}

void fake_os_fail_call(unsigned nth, int rc)
{
    fired = false;
    fault_rc = rc;
    doomed_call = calls + nth;
}

void fake_os_fail_transfer(unsigned nth, int rc)
{
    fired = false;
    fault_rc = rc;
    doomed_transfer = transfers + nth;
}

void fake_os_persist(void)
{
    persistent = true;
}

bool fake_os_fault_fired(void)
{
    return fired;
}

void fake_os_refuse(fake_call call, int rc)
{
    refusals[call] = rc;
}

void fake_os_break_file(int fd, int result)
{
    broken_result = result;
    broken_fd = fd;
}

void fake_os_stutter(void)
{
    stuttering = true;
}

long fake_os_live_resources(void)
{
    return live;
}

long fake_os_call_count(void)
{
    return calls;
}

long fake_os_fixed_transfer_count(void)
{
    return fixed_transfers;
}

size_t fake_os_largest_transfer(void)
{
    return largest_transfer;
}

int fake_os_preferred_node(void)
{
    return preferred_node;
}

int fake_os_recent_file(unsigned age)
{
    return files[(file_count - 1 - age) % FO_COUNT_OF(files)];
}

int fake_os_refusal(fake_call call)
{
    return GET(refusals[call]);
}

static bool is_doomed(long number, long doomed)
{
    return number == doomed || (doomed && number > doomed && GET(persistent));
}

static int fire(void)
{
    fired = true;
    return fault_rc;
}

fake_verdict fake_os_judge_transfer(int fd, size_t nbytes, bool fixed)
{
    long number = ADD(transfers, 1) + 1;
    ADD(fixed_transfers, fixed);
    if (nbytes > GET(largest_transfer))
        largest_transfer = nbytes;
    if (is_doomed(number, GET(doomed_transfer))) {
        int rc = fire();
        return rc > 0 ? (fake_verdict){.nbytes = fo_min(nbytes, (size_t)rc)}
                      : (fake_verdict){.forced = true, .result = rc};
    }
    if (fd == GET(broken_fd))
        return (fake_verdict){.forced = true, .result = broken_result};
    size_t half = nbytes / 2 / FO_IO_ALIGN * FO_IO_ALIGN;
    const fake_verdict stutters[] = {
        {.nbytes = nbytes},
        {.forced = true, .result = -EINTR},
        {.nbytes = half},
        {.forced = true, .result = -EAGAIN},
        {.nbytes = half, .forced = true, .result = (ssize_t)half + 512},
    };
    return stutters[GET(stuttering) ? (size_t)number % FO_COUNT_OF(stutters) : 0];
}

static int fault(fake_call call)
{
    return is_doomed(ADD(calls, 1) + 1, GET(doomed_call)) ? fire() : fake_os_refusal(call);
}

static int acquired(int rc, size_t amount)
{
    if (rc >= 0)
        ADD(live, (long)amount);
    return rc;
}

void *fo_os_calloc(size_t count, size_t size)
{
    void *memory = fault(FAKE_OTHER) ? NULL : real_calloc(count, size);
    ADD(live, memory != NULL);
    return memory;
}

void fo_os_free(void *memory)
{
    ADD(live, -(memory != NULL));
    real_free(memory);
}

int fo_os_thread_start(pthread_t *out, void *(*fn)(void *), void *arg, const char *name,
                       const uint64_t *cpus)
{
    int rc = fault(FAKE_OTHER);
    return rc ? rc : acquired(real_thread_start(out, fn, arg, name, cpus), 1);
}

void fo_os_thread_join(pthread_t thread)
{
    ADD(live, -1);
    real_thread_join(thread);
}

int fo_os_map(void **out, size_t nbytes)
{
    int rc = fault(FAKE_OTHER);
    return rc ? rc : acquired(real_map(out, nbytes), nbytes);
}

int fo_os_reserve(void **out, size_t nbytes)
{
    int rc = fault(FAKE_OTHER);
    return rc ? rc : acquired(real_reserve(out, nbytes), nbytes);
}

int fo_os_map_file(void *at, size_t nbytes, int fd, uint64_t offset)
{
    int rc = fault(FAKE_OTHER);
    return rc ? rc : real_map_file(at, nbytes, fd, offset);
}

void fo_os_unmap(void *base, size_t nbytes)
{
    ADD(live, -(long)nbytes);
    real_unmap(base, nbytes);
}

int fo_os_use_huge_pages(void *base, size_t nbytes)
{
    int rc = fault(FAKE_HUGE_PAGES);
    return rc ? rc : real_use_huge_pages(base, nbytes);
}

int fo_os_prefer_node(void *base, size_t nbytes, int node)
{
    preferred_node = node;
    int rc = fault(FAKE_PREFER_NODE);
    return rc ? rc : real_prefer_node(base, nbytes, node);
}

int fo_os_populate(void *base, size_t nbytes)
{
    int rc = fault(FAKE_OTHER);
    return rc ? rc : real_populate(base, nbytes);
}

int fo_os_read_mapping(void *start, size_t nbytes)
{
    int rc = fault(FAKE_OTHER);
    return rc ? rc : real_read_mapping(start, nbytes);
}

int fo_os_flush_mapping(void *base, size_t nbytes)
{
    int rc = fault(FAKE_FLUSH);
    return rc ? rc : real_flush_mapping(base, nbytes);
}

int fo_os_open_scratch(const char *dir)
{
    int rc = fault(FAKE_OTHER);
    int fd = rc ? rc : acquired(real_open_scratch(dir), 1);
    files[file_count++ % FO_COUNT_OF(files)] = fd;
    return fd;
}

int fo_os_allocate(int fd, uint64_t nbytes)
{
    int rc = fault(FAKE_ALLOCATE);
    return rc ? rc : real_allocate(fd, nbytes);
}

int fo_os_use_direct_io(int fd)
{
    int rc = fault(FAKE_DIRECT_IO);
    return rc ? rc : real_use_direct_io(fd);
}

ssize_t fo_os_transfer(int fd, bool write, void *buffer, size_t nbytes, uint64_t offset)
{
    fake_verdict verdict = fake_os_judge_transfer(fd, nbytes, false);
    ssize_t moved = real_transfer(fd, write, buffer, verdict.nbytes, offset);
    return verdict.forced ? verdict.result : moved;
}

void fo_os_close(int fd)
{
    ADD(live, -1);
    real_close(fd);
}

#ifdef FO_HAVE_LIBURING
int fo_os_ring_open(struct io_uring *ring, unsigned depth)
{
    int rc = fault(FAKE_RING_OPEN);
    return rc ? rc : acquired(real_ring_open(ring, depth), 1);
}

int fo_os_ring_register(struct io_uring *ring, const struct iovec *buffers, unsigned count)
{
    int rc = fault(FAKE_RING_REGISTER);
    return rc ? rc : real_ring_register(ring, buffers, count);
}

void fo_os_ring_close(struct io_uring *ring)
{
    ADD(live, -1);
    real_ring_close(ring);
}
#endif
