/* The swap queue: one thread cuts requests into blocks and keeps the back end's queue full. */
#include "swap/swap.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/os.h"
#include "base/report.h"
#include "swap/io.h"

#define DEFAULT_QUEUE_DEPTH 32
#define MAX_DEPTH 4096 /* Over all directories. */
#define MAX_BLOCK_NBYTES (1024 * FO_MIB)
#define MAX_FRUITLESS_TRIES 1000

typedef struct slot {
    fo_block block;
    fo_swap_request *request;
    const char *dir;
    unsigned fruitless_tries;
} slot;

struct fo_swap {
    fo_space space;
    const fo_io_ops *ops;
    fo_io *io;
    size_t block_nbytes;
    fo_inbox inbox;
    pthread_t thread;
    bool started;

    /* The rest belongs to the thread. */
    fo_swap_request *current; /* Partly issued. */
    fo_queue free_slots;
    unsigned outstanding;
    slot slots[];
};

static void issue_block(fo_swap *swap)
{
    fo_swap_request *request = swap->current;
    size_t start = request->issued_nbytes;
    fo_extent extent = fo_space_locate(&swap->space, request->offset + start);
    size_t nbytes = fo_min(fo_min(request->nbytes - start, extent.nbytes), swap->block_nbytes);
    slot *next = FO_CONTAINER_OF(fo_queue_pop(&swap->free_slots), slot, block.link);
    *next = (slot){.block = {.fd = extent.file->fd,
                             .write = request->write,
                             .buffer = request->buffer + start,
                             .nbytes = nbytes,
                             .offset = extent.offset},
                   .request = request,
                   .dir = extent.file->dir};
    request->issued_nbytes += nbytes;
    request->outstanding++;
    swap->outstanding++;
    if (request->issued_nbytes == request->nbytes)
        swap->current = NULL;
    fo_jitter();
    swap->ops->queue(swap->io, &next->block);
}

static void fill_queue(fo_swap *swap)
{
    while (swap->free_slots.head) {
        if (!swap->current) {
            fo_link *link = fo_inbox_take(&swap->inbox, swap->outstanding == 0);
            if (!link)
                return;
            swap->current = FO_CONTAINER_OF(link, fo_swap_request, request.link);
        }
        issue_block(swap);
    }
}

/* Returns the bytes of the block that are still to move, or a negative errno. */
static ssize_t advance(slot *busy)
{
    fo_block *block = &busy->block;
    if (block->result < 0 && block->result != -EINTR && block->result != -EAGAIN)
        return block->result;
    /* O_DIRECT can resume only at an aligned place, so a ragged end is moved again. */
    size_t moved = block->result > 0 ? (size_t)block->result / FO_IO_ALIGN * FO_IO_ALIGN : 0;
    busy->fruitless_tries = moved ? 0 : busy->fruitless_tries + 1;
    if (busy->fruitless_tries > MAX_FRUITLESS_TRIES)
        return block->result < 0 ? block->result : -EIO;
    block->buffer += moved;
    block->offset += moved;
    block->nbytes -= moved;
    return (ssize_t)block->nbytes;
}

static void complete(fo_swap_request *request)
{
    fo_report failure;
    if (request->rc < 0)
        fo_space_fail(request->failed_dir, request->write, request->rc, &failure);
    request->request.done(request->request.context, request->rc,
                          request->rc < 0 ? failure.error : NULL);
}

static void reap_block(fo_swap *swap)
{
    slot *busy = FO_CONTAINER_OF(swap->ops->reap(swap->io), slot, block);
    ssize_t left = advance(busy);
    if (left > 0) {
        swap->ops->queue(swap->io, &busy->block);
        return;
    }
    fo_swap_request *request = busy->request;
    if (left < 0 && request->rc == 0) {
        request->rc = (int)left;
        request->failed_dir = busy->dir;
    }
    fo_queue_push(&swap->free_slots, &busy->block.link);
    swap->outstanding--;
    if (--request->outstanding == 0 && request->issued_nbytes == request->nbytes)
        complete(request);
}

static void *serve(void *context)
{
    fo_swap *swap = context;
    for (fill_queue(swap); swap->outstanding; fill_queue(swap))
        reap_block(swap);
    return NULL;
}

static int open_backend(fo_swap *swap, const fo_swap_options *options, unsigned depth,
                        fo_report *report)
{
    if (options->backend != FO_IO_THREADS) {
        swap->ops = &fo_io_uring_ops;
        int rc = swap->ops->open(&swap->io, depth, options->buffers, report);
        if (rc == 0)
            return 0;
        char why[sizeof report->error];
        (void)snprintf(why, sizeof why, "%s", report ? report->error : "");
        if (options->backend == FO_IO_URING)
            return fo_fail(report, rc, "%s; use the 'auto' or 'threads' I/O back end", why);
        fo_report_fallback(report, "swap uses threads, because %s", why);
        fo_report_error(report, "%s", "");
    }
    swap->ops = &fo_io_threads_ops;
    return swap->ops->open(&swap->io, depth, options->buffers, report);
}

static int check_options(const fo_swap_options *options, uint64_t depth, fo_report *report)
{
    if (!options->dir_count || !options->nbytes || options->nbytes > INT64_MAX / 2)
        return fo_fail(report, -EINVAL, "swap of %llu bytes in %u directories: give both",
                       (unsigned long long)options->nbytes, options->dir_count);
    if (options->block_nbytes % FO_IO_ALIGN || options->block_nbytes > MAX_BLOCK_NBYTES)
        return fo_fail(report, -EINVAL,
                       "a swap block size of %zu bytes: use a multiple of %d, up to 1 GiB",
                       options->block_nbytes, FO_IO_ALIGN);
    if (depth > MAX_DEPTH)
        return fo_fail(report, -EINVAL,
                       "a swap queue depth of %llu over all directories: use at most %d",
                       (unsigned long long)depth, MAX_DEPTH);
    size_t sums_nbytes = fo_checksums_nbytes(options->nbytes);
    if (options->checksums && fo_pool_nbytes(options->checksums) < sums_nbytes)
        return fo_fail(report, -EINVAL, "the pool for checksums has %zu bytes and needs %zu",
                       fo_pool_nbytes(options->checksums), sums_nbytes);
    return 0;
}

int fo_swap_open(fo_swap **out, const fo_swap_options *options, fo_report *report)
{
    uint64_t depth = options->queue_depth ? options->queue_depth : DEFAULT_QUEUE_DEPTH;
    depth *= options->dir_count;
    int rc = check_options(options, depth, report);
    if (rc < 0)
        return rc;
    fo_swap *swap = fo_os_calloc(1, sizeof *swap + depth * sizeof(slot));
    if (!swap)
        return fo_fail_no_memory(report, "the swap queue");
    swap->block_nbytes = options->block_nbytes ? options->block_nbytes : FO_MIB;
    fo_inbox_init(&swap->inbox);
    for (size_t i = 0; i < depth; i++)
        fo_queue_push(&swap->free_slots, &swap->slots[i].block.link);

    rc = fo_space_open(&swap->space, options, report);
    if (rc < 0)
        goto close;
    rc = open_backend(swap, options, (unsigned)depth, report);
    if (rc < 0)
        goto close;
    rc = fo_os_thread_start(&swap->thread, serve, swap, "fo-swap", NULL);
    if (rc < 0) {
        fo_report_error(report, "cannot start the swap thread (%s); raise `ulimit -u`",
                        strerror(-rc));
        goto close;
    }
    swap->started = true;
    *out = swap;
    return 0;

close:
    fo_swap_close(swap);
    return rc;
}

void fo_swap_close(fo_swap *swap)
{
    if (!swap)
        return;
    fo_inbox_close(&swap->inbox);
    if (swap->started)
        fo_os_thread_join(swap->thread);
    if (swap->io)
        swap->ops->close(swap->io);
    fo_space_close(&swap->space);
    fo_os_free(swap);
}

void fo_swap_submit(fo_swap *swap, fo_swap_request *request)
{
    request->issued_nbytes = 0;
    request->outstanding = 0;
    request->rc = 0;
    fo_inbox_put(&swap->inbox, &request->request.link);
}

static int transfer(fo_swap *swap, bool write, void *buffer, size_t nbytes, uint64_t offset,
                    fo_report *report)
{
    int rc = fo_space_check_range(&swap->space, buffer, nbytes, offset, report);
    if (rc < 0 || nbytes == 0)
        return rc;
    if (write)
        fo_swap_seal(swap, buffer, nbytes, offset);
    fo_latch latch;
    fo_latch_init(&latch, 1, report);
    fo_swap_request request = {.request = {.done = fo_latch_done, .context = &latch},
                               .write = write,
                               .buffer = buffer,
                               .nbytes = nbytes,
                               .offset = offset};
    fo_swap_submit(swap, &request);
    rc = fo_latch_wait(&latch);
    return rc < 0 || write ? rc : fo_swap_verify(swap, buffer, nbytes, offset, report);
}

int fo_swap_read(fo_swap *swap, void *dst, size_t nbytes, uint64_t offset, fo_report *report)
{
    return transfer(swap, false, dst, nbytes, offset, report);
}

int fo_swap_write(fo_swap *swap, const void *src, size_t nbytes, uint64_t offset, fo_report *report)
{
    return transfer(swap, true, (void *)src, nbytes, offset, report);
}

const fo_space *fo_swap_space(const fo_swap *swap)
{
    return &swap->space;
}

const char *fo_swap_backend_name(const fo_swap *swap)
{
    return swap->ops->name;
}

void *fo_swap_view(const fo_swap *swap)
{
    return swap->space.view;
}

int fo_swap_sync_view(fo_swap *swap, fo_report *report)
{
    return fo_space_sync_view(&swap->space, report);
}
