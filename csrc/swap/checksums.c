/* What each page of swap should hold. The sums stay in RAM, away from the disk that they vouch for,
 * so a page that is stale or in the wrong place fails like one with a flipped bit. */
#include <errno.h>

#include "base/os.h"
#include "base/report.h"
#include "swap/crc.h"
#include "swap/swap.h"

#define BATCH_PAGES 64
#define VIEW_PIECE_NBYTES (4 * FO_MIB)

size_t fo_checksums_nbytes(uint64_t swap_nbytes)
{
    return fo_round_up(fo_div_up(swap_nbytes, FO_IO_ALIGN) * sizeof(uint32_t), FO_IO_ALIGN);
}

void fo_swap_seal(const fo_swap *swap, const char *data, size_t nbytes, uint64_t offset)
{
    uint32_t *sums = fo_swap_space(swap)->sums;
    if (sums)
        fo_crc_pages(data, nbytes / FO_IO_ALIGN, sums + offset / FO_IO_ALIGN);
}

static int report_corruption(const fo_space *space, uint64_t offset, fo_report *report)
{
    fo_extent extent = fo_space_locate(space, offset);
    return fo_fail(report, -EBADMSG,
                   "swap_dir '%s' did not return what was written to it: the checksum fails at "
                   "byte %llu of the swap file; check that disk and the RAM, then resume from the "
                   "last checkpoint",
                   extent.file->dir, (unsigned long long)extent.offset);
}

int fo_swap_verify(const fo_swap *swap, const char *data, size_t nbytes, uint64_t offset,
                   fo_report *report)
{
    const fo_space *space = fo_swap_space(swap);
    size_t count = space->sums ? nbytes / FO_IO_ALIGN : 0;
    for (size_t first = 0; first < count; first += BATCH_PAGES) {
        uint32_t found[BATCH_PAGES];
        size_t batch = fo_min(count - first, BATCH_PAGES);
        fo_crc_pages(data + first * FO_IO_ALIGN, batch, found);
        for (size_t i = 0; i < batch; i++)
            if (found[i] != space->sums[offset / FO_IO_ALIGN + first + i])
                return report_corruption(space, offset + (first + i) * FO_IO_ALIGN, report);
    }
    return 0;
}

/* A piece is faulted in by a call that can fail, where a touch would raise SIGBUS. It is then left
 * to the page cache, so that a large range does not count as this process's memory. */
static int scan_view(fo_swap *swap, size_t nbytes, uint64_t offset, bool seal, fo_report *report)
{
    const fo_space *space = fo_swap_space(swap);
    int rc = fo_space_check_range(space, space->view, nbytes, offset, report);
    for (uint64_t at = offset; rc == 0 && space->sums && at < offset + nbytes;) {
        fo_extent extent = fo_space_locate(space, at);
        size_t piece = fo_min(fo_min(offset + nbytes - at, extent.nbytes), VIEW_PIECE_NBYTES);
        rc = fo_os_read_mapping(space->view + at, piece);
        if (rc < 0)
            return fo_space_fail(extent.file->dir, false, rc, report);
        if (seal)
            fo_swap_seal(swap, space->view + at, piece, at);
        else
            rc = fo_swap_verify(swap, space->view + at, piece, at, report);
        fo_os_leave_mapping(space->view + at, piece);
        at += piece;
    }
    return rc;
}

int fo_swap_verify_view(fo_swap *swap, size_t nbytes, uint64_t offset, fo_report *report)
{
    return scan_view(swap, nbytes, offset, false, report);
}

int fo_swap_seal_view(fo_swap *swap, size_t nbytes, uint64_t offset, fo_report *report)
{
    return scan_view(swap, nbytes, offset, true, report);
}
