/* Blocking reads and writes, one thread per place in the queue. */
#include <errno.h>
#include <string.h>

#include "base/os.h"
#include "base/report.h"
#include "base/request.h"
#include "swap/io.h"

#define MAX_THREADS 256

struct fo_io {
    fo_inbox queued, finished;
    unsigned count;
    pthread_t threads[MAX_THREADS];
};

static void *transfer_blocks(void *context)
{
    fo_io *io = context;
    for (fo_link *link; (link = fo_inbox_take(&io->queued, true));) {
        fo_block *block = FO_CONTAINER_OF(link, fo_block, link);
        fo_jitter();
        block->result =
            fo_os_transfer(block->fd, block->write, block->buffer, block->nbytes, block->offset);
        fo_inbox_put(&io->finished, link);
    }
    return NULL;
}

static void threads_close(fo_io *io)
{
    fo_inbox_close(&io->queued);
    for (unsigned i = 0; i < io->count; i++)
        fo_os_thread_join(io->threads[i]);
    fo_os_free(io);
}

static int threads_open(fo_io **out, unsigned depth, fo_pool *buffers, fo_report *report)
{
    (void)buffers;
    fo_io *io = fo_os_calloc(1, sizeof *io);
    if (!io)
        return fo_fail_no_memory(report, "the swap threads");
    fo_inbox_init(&io->queued);
    fo_inbox_init(&io->finished);
    for (; io->count < fo_min(depth, MAX_THREADS); io->count++) {
        int rc = fo_os_thread_start(&io->threads[io->count], transfer_blocks, io, "fo-io", NULL);
        if (rc < 0) {
            threads_close(io);
            return fo_fail(report, rc, "cannot start %u swap threads (%s); lower swap_queue_depth",
                           depth, strerror(-rc));
        }
    }
    *out = io;
    return 0;
}

static void threads_queue(fo_io *io, fo_block *block)
{
    fo_inbox_put(&io->queued, &block->link);
}

static fo_block *threads_reap(fo_io *io)
{
    return FO_CONTAINER_OF(fo_inbox_take(&io->finished, true), fo_block, link);
}

const fo_io_ops fo_io_threads_ops = {"threads", threads_open, threads_queue, threads_reap,
                                     threads_close};
