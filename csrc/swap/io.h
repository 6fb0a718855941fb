/* An I/O back end moves single blocks. Only swap.c splits requests and resumes short transfers. */
#ifndef FO_SWAP_IO_H
#define FO_SWAP_IO_H

#include <sys/types.h>

#include "base/util.h"
#include "fastoffload.h"

typedef struct fo_block {
    fo_link link; /* The back end's, between queue() and reap(). */
    int fd;
    bool write;
    char *buffer;
    size_t nbytes;
    uint64_t offset;
    ssize_t result; /* Bytes moved, or a negative errno. */
} fo_block;

typedef struct fo_io fo_io;

/* Every slot is mandatory. One thread makes all calls between open and close. */
typedef struct fo_io_ops {
    const char *name;
    int (*open)(fo_io **out, unsigned depth, fo_pool *buffers, fo_report *report);
    void (*queue)(fo_io *io, fo_block *block); /* pre: fewer than `depth` are outstanding. */
    fo_block *(*reap)(fo_io *io);              /* Starts what is queued. pre: one is outstanding. */
    void (*close)(fo_io *io);                  /* pre: none is outstanding. */
} fo_io_ops;

extern const fo_io_ops fo_io_uring_ops, fo_io_threads_ops;

#endif
