/* A ring's transfers do not pass through os.h. This takes the place of io_uring.c at link time, and
 * subjects them to the same faults as the thread back end's. */
#include "fake_os.h"
#include "swap/io.h"

#ifdef FO_HAVE_LIBURING
#include <liburing.h>

#define NOT_FORCED INT32_MIN

/* A block's result is unused while it is in flight, so it carries the verdict to the completion. */
static void judge_entry(struct io_uring_sqe *sqe, fo_block *block)
{
    bool fixed = sqe->opcode == IORING_OP_READ_FIXED || sqe->opcode == IORING_OP_WRITE_FIXED;
    fake_verdict verdict = fake_os_judge_transfer(block->fd, block->nbytes, fixed);
    sqe->len = (unsigned)verdict.nbytes;
    block->result = verdict.forced ? verdict.result : NOT_FORCED;
    io_uring_sqe_set_data(sqe, block);
}

static fo_block *apply_verdict(struct io_uring_cqe *cqe)
{
    fo_block *block = io_uring_cqe_get_data(cqe);
    if (block->result != NOT_FORCED)
        cqe->res = (int)block->result;
    return block;
}

static int submit_unless_refused(struct io_uring *ring)
{
    int rc = fake_os_refusal(FAKE_RING_SUBMIT);
    return rc ? rc : io_uring_submit(ring);
}

#define io_uring_sqe_set_data judge_entry
#define io_uring_cqe_get_data apply_verdict
#define io_uring_submit submit_unless_refused
#endif

#include "swap/io_uring.c" // NOLINT(bugprone-suspicious-include)
