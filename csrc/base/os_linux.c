#include "base/os.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <linux/memfd.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#ifdef FO_HAVE_LIBNUMA
#include <numaif.h>
#endif
#ifdef FO_HAVE_LIBURING
#include <liburing.h>
#endif

#include "base/util.h"
#include "fastoffload.h"

#ifndef MADV_POPULATE_WRITE /* Linux 5.14; older C libraries lack the names. */
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

static int checked(int rc)
{
    return rc < 0 ? -errno : rc;
}

void *fo_os_calloc(size_t count, size_t size)
{
    return calloc(count ? count : 1, size);
}

void fo_os_free(void *memory)
{
    free(memory);
}

int fo_os_thread_start(pthread_t *out, void *(*fn)(void *), void *arg, const char *name,
                       const uint64_t *cpus)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int rc = pthread_create(out, NULL, fn, arg);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (rc)
        return -rc;
    pthread_setname_np(*out, name);
    if (cpus)
        pthread_setaffinity_np(*out, FO_MAX_CPUS / CHAR_BIT, (const cpu_set_t *)cpus);
    return 0;
}

void fo_os_thread_join(pthread_t thread)
{
    pthread_join(thread, NULL);
}

/* A batch thread preempts nobody. Since Linux 6.12 it may also ask for a long time slice, and is
 * then preempted at once by threads with the usual one. Older kernels do that anyway. */
void fo_os_thread_give_way(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t slice_ns, deadline, period;
    } wish = {.size = sizeof wish,
              .policy = SCHED_BATCH,
              .nice = getpriority(PRIO_PROCESS, 0),
              .slice_ns = 20000000};
    if (syscall(SYS_sched_setattr, 0, &wish, 0) < 0)
        pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){0});
}

uint64_t fo_os_nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

size_t fo_os_page_size(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

static int map_aligned(void **out, size_t nbytes, int protection)
{
    size_t padded = nbytes + FO_HUGE_PAGE;
    char *raw = mmap(NULL, padded, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (raw == MAP_FAILED)
        return -errno;
    size_t lead = fo_round_up((uintptr_t)raw, FO_HUGE_PAGE) - (uintptr_t)raw;
    if (lead)
        munmap(raw, lead);
    munmap(raw + lead + nbytes, FO_HUGE_PAGE - lead);
    madvise(raw + lead, nbytes, MADV_DONTFORK);
    *out = raw + lead;
    return 0;
}

int fo_os_map(void **out, size_t nbytes)
{
    return map_aligned(out, nbytes, PROT_READ | PROT_WRITE);
}

int fo_os_reserve(void **out, size_t nbytes)
{
    return map_aligned(out, nbytes, PROT_NONE);
}

int fo_os_map_file(void *at, size_t nbytes, int fd, uint64_t offset)
{
    if (mmap(at, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, (off_t)offset) ==
        MAP_FAILED)
        return -errno;
    madvise(at, nbytes, MADV_DONTFORK);
    return 0;
}

void fo_os_unmap(void *base, size_t nbytes)
{
    munmap(base, nbytes);
}

int fo_os_use_huge_pages(void *base, size_t nbytes)
{
    return checked(madvise(base, nbytes, MADV_HUGEPAGE));
}

int fo_os_prefer_node(void *base, size_t nbytes, int node)
{
#ifdef FO_HAVE_LIBNUMA
    enum { WORD_BITS = sizeof(unsigned long) * CHAR_BIT, MASK_BITS = 1024 };
    unsigned long mask[MASK_BITS / WORD_BITS] = {0};
    if (node < 0 || node >= MASK_BITS)
        return -EINVAL;
    mask[node / WORD_BITS] = 1UL << (node % WORD_BITS);
    /* Preferred, not bound: a full node then spills over instead of waking the OOM killer. */
    return checked((int)mbind(base, nbytes, MPOL_PREFERRED, mask, MASK_BITS + 1, 0));
#else
    (void)base, (void)nbytes, (void)node;
    return -ENOSYS;
#endif
}

/* `start` may lie within a page, where pages are larger than FO_IO_ALIGN. */
static int advise(void *start, size_t nbytes, int advice)
{
    size_t lead = (uintptr_t)start % fo_os_page_size();
    int rc = 0;
    do
        rc = checked(madvise((char *)start - lead, lead + nbytes, advice));
    while (rc == -EINTR);
    return rc;
}

int fo_os_populate(void *base, size_t nbytes)
{
    int rc = advise(base, nbytes, MADV_POPULATE_WRITE);
    if (rc != -EINVAL)
        return rc;
    size_t page = fo_os_page_size();
    for (size_t at = 0; at < nbytes; at += page)
        ((volatile char *)base)[at] = 0;
    return 0;
}

int fo_os_read_mapping(void *start, size_t nbytes)
{
    int rc = advise(start, nbytes, MADV_POPULATE_READ);
    if (rc == -EINVAL) /* An older kernel leaves it to the first touch. */
        return 0;
    return rc == -EFAULT ? -EIO : rc; /* Where that touch would have raised SIGBUS. */
}

void fo_os_leave_mapping(void *start, size_t nbytes)
{
    advise(start, nbytes, MADV_DONTNEED);
}

int fo_os_flush_mapping(void *base, size_t nbytes)
{
    int rc = checked(msync(base, nbytes, MS_SYNC));
    return rc < 0 ? rc : checked(madvise(base, nbytes, MADV_DONTNEED));
}

void fo_os_wait_word(_Atomic uint32_t *word, uint32_t seen, int timeout_ms)
{
    struct timespec timeout = {timeout_ms / 1000, timeout_ms % 1000 * 1000000L};
    syscall(SYS_futex, word, FUTEX_WAIT, seen, &timeout, NULL, 0);
}

void fo_os_wake_word(_Atomic uint32_t *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* Old C libraries have no wrapper for this call. */
int fo_os_create_memfd(const char *label, uint64_t nbytes)
{
    int fd = checked((int)syscall(SYS_memfd_create, label, MFD_CLOEXEC));
    if (fd < 0)
        return fd;
    fchmod(fd, 0600); /* It starts open to all, guarded only by /proc's own permissions. */
    int rc = fo_os_truncate(fd, nbytes);
    if (rc < 0)
        close(fd);
    return rc < 0 ? rc : fd;
}

int fo_os_open_scratch(const char *dir)
{
    int fd = checked(open(dir, O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600));
    if (fd != -EOPNOTSUPP && fd != -EISDIR)
        return fd;
    /* NFS and some overlays lack O_TMPFILE. The name lives only until the next call. */
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/fastoffload-XXXXXX", dir) >= (int)sizeof path)
        return -ENAMETOOLONG;
    fd = checked(mkostemp(path, O_CLOEXEC));
    if (fd >= 0)
        unlink(path);
    return fd;
}

int fo_os_allocate(int fd, uint64_t nbytes)
{
    int rc = 0;
    do
        rc = checked(fallocate(fd, 0, 0, (off_t)nbytes));
    while (rc == -EINTR);
    return rc;
}

int fo_os_truncate(int fd, uint64_t nbytes)
{
    return checked(ftruncate(fd, (off_t)nbytes));
}

/* A file may take the flag and still want a larger alignment, or go through the page cache. Linux
 * 6.1 tells. Older headers lack the fields, so `struct statx` is read as words. */
static bool rules_out_direct_io(int fd)
{
    enum { DIOALIGN = 0x2000, MASK = 0, MEMORY_ALIGN = 38, OFFSET_ALIGN = 39 };
    uint32_t words[64] = {0};
    if (syscall(SYS_statx, fd, "", AT_EMPTY_PATH, DIOALIGN, words) < 0 || !(words[MASK] & DIOALIGN))
        return false;
    return !words[OFFSET_ALIGN] || words[OFFSET_ALIGN] > FO_IO_ALIGN ||
           words[MEMORY_ALIGN] > FO_IO_ALIGN;
}

int fo_os_use_direct_io(int fd)
{
    if (rules_out_direct_io(fd))
        return -EINVAL;
    int flags = checked(fcntl(fd, F_GETFL));
    return flags < 0 ? flags : checked(fcntl(fd, F_SETFL, flags | O_DIRECT));
}

void fo_os_drop_cache(int fd)
{
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
}

ssize_t fo_os_transfer(int fd, bool write, void *buffer, size_t nbytes, uint64_t offset)
{
    ssize_t moved = write ? pwrite(fd, buffer, nbytes, (off_t)offset)
                          : pread(fd, buffer, nbytes, (off_t)offset);
    return moved < 0 ? -errno : moved;
}

void fo_os_close(int fd)
{
    close(fd);
}

#ifdef FO_HAVE_LIBURING
int fo_os_ring_open(struct io_uring *ring, unsigned depth)
{
    int rc = io_uring_queue_init(depth, ring, 0);
    if (rc < 0)
        return rc;
    /* Linux 5.1 to 5.5 have rings but neither plain reads and writes nor this probe. Its memory is
     * ours, because liburing may have an allocator of its own and old releases cannot free it. */
    enum { OP_COUNT = IORING_OP_WRITE + 1 };
    struct io_uring_probe *probe = calloc(1, sizeof *probe + OP_COUNT * sizeof probe->ops[0]);
    bool usable = probe && io_uring_register_probe(ring, probe, OP_COUNT) == 0 &&
                  io_uring_opcode_supported(probe, IORING_OP_WRITE);
    free(probe);
    if (usable)
        return 0;
    io_uring_queue_exit(ring);
    return -ENOSYS;
}

int fo_os_ring_register(struct io_uring *ring, const struct iovec *buffers, unsigned count)
{
    return io_uring_register_buffers(ring, buffers, count);
}

void fo_os_ring_close(struct io_uring *ring)
{
    /* A forked child may still hold the ring, and would keep its buffers locked. */
    io_uring_unregister_buffers(ring);
    io_uring_queue_exit(ring);
}
#endif
