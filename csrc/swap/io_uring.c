#include <errno.h>
#include <string.h>

#include "base/os.h"
#include "base/report.h"
#include "swap/io.h"

#ifdef FO_HAVE_LIBURING
#include <liburing.h>
#include <unistd.h>

#define FIXED_NBYTES ((size_t)1 << 30) /* The kernel's limit for one registered buffer. */
#define MAX_FIXED 64

struct fo_io {
    struct io_uring ring;
    uintptr_t fixed_base;
    size_t fixed_nbytes;
    fo_queue unsent;    /* In the order of their submission entries. */
    unsigned in_kernel; /* Sent and not yet reaped. */
    int broken;         /* Why the ring takes no more, as a negative errno. */
};

static void register_buffers(fo_io *io, fo_pool *buffers, fo_report *report)
{
    char *base = fo_pool_base(buffers);
    size_t nbytes = fo_min(fo_pool_nbytes(buffers), MAX_FIXED * FIXED_NBYTES);
    struct iovec pieces[MAX_FIXED];
    unsigned count = 0;
    for (size_t at = 0; at < nbytes; at += FIXED_NBYTES)
        pieces[count++] = (struct iovec){base + at, fo_min(FIXED_NBYTES, nbytes - at)};
    int rc = fo_os_ring_register(&io->ring, pieces, count);
    if (rc < 0) {
        fo_report_fallback(report,
                           "swap buffers are not registered with io_uring (%s), which costs some "
                           "CPU time; raise `ulimit -l` above %zu KiB",
                           strerror(-rc), nbytes >> 10);
        return;
    }
    io->fixed_base = (uintptr_t)base;
    io->fixed_nbytes = nbytes;
}

static const char *why_no_ring(int rc)
{
    if (rc == -ENOMEM) /* An older kernel counts the ring itself as locked memory. */
        return "raise `ulimit -l`, or lower the queue depth";
    if (rc == -EMFILE || rc == -ENFILE)
        return "raise `ulimit -n`";
    return "it needs Linux 5.6 and kernel.io_uring_disabled=0, and Docker's default seccomp "
           "profile blocks it";
}

static int uring_open(fo_io **out, unsigned depth, fo_pool *buffers, fo_report *report)
{
    fo_io *io = fo_os_calloc(1, sizeof *io);
    int rc = io ? fo_os_ring_open(&io->ring, depth) : -ENOMEM;
    if (rc < 0) {
        fo_os_free(io);
        return fo_fail(report, rc, "io_uring is not available (%s): %s", strerror(-rc),
                       why_no_ring(rc));
    }
    if (buffers)
        register_buffers(io, buffers, report);
    *out = io;
    return 0;
}

/* The registered buffer that holds all of `block`, or -1. */
static int fixed_index(const fo_io *io, const fo_block *block)
{
    uintptr_t start = (uintptr_t)block->buffer - io->fixed_base;
    uintptr_t last = start + block->nbytes - 1;
    bool inside = start < io->fixed_nbytes && last < io->fixed_nbytes;
    return inside && start / FIXED_NBYTES == last / FIXED_NBYTES ? (int)(start / FIXED_NBYTES) : -1;
}

static void uring_queue(fo_io *io, fo_block *block)
{
    fo_queue_push(&io->unsent, &block->link);
    if (io->broken)
        return;
    struct io_uring_sqe *sqe = io_uring_get_sqe(&io->ring);
    unsigned nbytes = (unsigned)block->nbytes;
    int fixed = fixed_index(io, block);
    if (fixed >= 0 && block->write)
        io_uring_prep_write_fixed(sqe, block->fd, block->buffer, nbytes, block->offset, fixed);
    else if (fixed >= 0)
        io_uring_prep_read_fixed(sqe, block->fd, block->buffer, nbytes, block->offset, fixed);
    else if (block->write)
        io_uring_prep_write(sqe, block->fd, block->buffer, nbytes, block->offset);
    else
        io_uring_prep_read(sqe, block->fd, block->buffer, nbytes, block->offset);
    io_uring_sqe_set_data(sqe, block);
}

static void send_queued(fo_io *io)
{
    int sent = io_uring_submit(&io->ring);
    if (sent < 0 && sent != -EINTR && sent != -EAGAIN && sent != -EBUSY)
        io->broken = sent;
    for (; sent > 0; sent--, io->in_kernel++)
        fo_queue_pop(&io->unsent);
}

static fo_block *uring_reap(fo_io *io)
{
    for (;;) {
        if (io->unsent.head && !io->broken)
            send_queued(io);
        if (io->unsent.head && io->broken) {
            fo_block *block = FO_CONTAINER_OF(fo_queue_pop(&io->unsent), fo_block, link);
            block->result = io->broken;
            return block;
        }
        /* What the kernel has taken must be waited for, whatever happens: it owns the buffer. */
        struct io_uring_cqe *cqe = NULL;
        if (io->in_kernel && io_uring_wait_cqe(&io->ring, &cqe) == 0) {
            fo_block *block = io_uring_cqe_get_data(cqe);
            block->result = cqe->res;
            io_uring_cqe_seen(&io->ring, cqe);
            io->in_kernel--;
            return block;
        }
        usleep(100);
    }
}

static void uring_close(fo_io *io)
{
    fo_os_ring_close(&io->ring);
    fo_os_free(io);
}

const fo_io_ops fo_io_uring_ops = {"io_uring", uring_open, uring_queue, uring_reap, uring_close};

#else

static int uring_open(fo_io **out, unsigned depth, fo_pool *buffers, fo_report *report)
{
    (void)out, (void)depth, (void)buffers;
    return fo_fail(report, -ENOSYS,
                   "io_uring is not available: fastoffload was built without liburing (install "
                   "liburing-dev with apt, liburing-devel with dnf or liburing with conda, then "
                   "`pip install --force-reinstall --no-deps --no-cache-dir` fastoffload again)");
}

const fo_io_ops fo_io_uring_ops = {.name = "io_uring", .open = uring_open}; /* It never opens. */

#endif
