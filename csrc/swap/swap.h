#ifndef FO_SWAP_SWAP_H
#define FO_SWAP_SWAP_H

#include "base/request.h"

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
uint64_t fo_swap_nbytes(const fo_swap *swap);

#endif
