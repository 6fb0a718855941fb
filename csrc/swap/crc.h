/* CRC-32C of pages, with no initial or final inversion, so that zeros sum to zero. */
#ifndef FO_SWAP_CRC_H
#define FO_SWAP_CRC_H

#include "fastoffload.h"

/* One sum for each of `count` pages of FO_IO_ALIGN bytes. */
void fo_crc_pages(const char *pages, size_t count, uint32_t *sums);
/* The same sums, for a CPU that has no instruction for them. */
void fo_crc_pages_portable(const char *pages, size_t count, uint32_t *sums);

#endif
