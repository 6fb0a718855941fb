#ifndef FO_SWAP_SWAP_H
#define FO_SWAP_SWAP_H

#include "base/request.h"
#include "swap/space.h"

typedef struct fo_swap_request {
    fo_request request;
    bool write;
    char *buffer;
    size_t nbytes;
    uint64_t offset;

    /* The rest belongs to the swap thread. */
    size_t issued_nbytes;
    unsigned outstanding;
    int rc;
    const char *failed_dir;
} fo_swap_request;

/* pre: `nbytes` > 0, and the request meets the conditions of fo_swap_read. */
void fo_swap_submit(fo_swap *swap, fo_swap_request *request);
const fo_space *fo_swap_space(const fo_swap *swap);

/* Whoever submits seals before a write and verifies after a read, on a thread of its choice: the
 * queue's one thread could not keep up with several disks. */
void fo_swap_seal(const fo_swap *swap, const char *data, size_t nbytes, uint64_t offset);
int fo_swap_verify(const fo_swap *swap, const char *data, size_t nbytes, uint64_t offset,
                   fo_report *report);

#endif
