/* One range of offsets, striped over a nameless file per directory. */
#ifndef FO_SWAP_SPACE_H
#define FO_SWAP_SPACE_H

#include "fastoffload.h"

typedef struct fo_swap_file {
    int fd;
    char dir[256]; /* For messages only. */
} fo_swap_file;

typedef struct fo_space {
    uint64_t nbytes, stripe_nbytes;
    unsigned file_count;
    bool borrows_files;
    fo_swap_file *files;
    char *view;
    uint32_t *sums; /* Of each FO_IO_ALIGN bytes, or NULL. */
} fo_space;

/* Where `offset` lies, and how far the file runs on from there. */
typedef struct fo_extent {
    const fo_swap_file *file;
    uint64_t offset, nbytes;
} fo_extent;

/* `space` starts zeroed, and needs closing even after a failure. */
int fo_space_open(fo_space *space, const fo_swap_options *options, fo_report *report);
void fo_space_close(fo_space *space);
fo_extent fo_space_locate(const fo_space *space, uint64_t offset);
int fo_space_check_range(const fo_space *space, const void *buffer, size_t nbytes, uint64_t offset,
                         fo_report *report);
/* Report that a transfer in `dir` failed with `rc`, and return that. */
int fo_space_fail(const char *dir, bool write, int rc, fo_report *report);
int fo_space_sync_view(const fo_space *space, fo_report *report);

#endif
