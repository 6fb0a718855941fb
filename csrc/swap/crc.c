#include "swap/crc.h"

#include <pthread.h>
#include <string.h>
#ifdef __x86_64__
#include <nmmintrin.h>
#endif

#define POLYNOMIAL 0x82F63B78U

/* tables[n][b] is the sum of byte b followed by n zeros. */
static uint32_t tables[8][256];

static void fill_tables(void)
{
    for (unsigned byte = 0; byte < 256; byte++) {
        uint32_t sum = byte;
        for (unsigned bit = 0; bit < 64; bit++) {
            sum = sum >> 1 ^ (sum & 1 ? POLYNOMIAL : 0);
            tables[bit / 8][byte] = sum;
        }
    }
}

void fo_crc_pages_portable(const char *pages, size_t count, uint32_t *sums)
{
    static pthread_once_t filled = PTHREAD_ONCE_INIT;
    pthread_once(&filled, fill_tables);
    const uint8_t *bytes = (const uint8_t *)pages;
    for (size_t page = 0; page < count; page++) {
        uint64_t sum = 0;
        for (size_t at = 0; at < FO_IO_ALIGN; at += 8, bytes += 8) {
            uint32_t next = 0;
            for (unsigned i = 0; i < 8; i++)
                next ^= tables[7 - i][(uint8_t)(sum >> 8 * i) ^ bytes[i]];
            sum = next;
        }
        sums[page] = (uint32_t)sum;
    }
}

#ifdef __x86_64__
/* The instruction takes three cycles and can start on every one, so pages go several abreast. */
#define ABREAST 4

static inline
    __attribute__((always_inline, target("sse4.2"))) void sum_abreast(const char *pages,
                                                                      size_t count, uint32_t *sums)
{
    uint64_t running[ABREAST] = {0};
    for (size_t at = 0; at < FO_IO_ALIGN; at += sizeof(uint64_t)) {
        for (size_t i = 0; i < count; i++) {
            uint64_t word = 0;
            memcpy(&word, pages + i * FO_IO_ALIGN + at, sizeof word);
            running[i] = _mm_crc32_u64(running[i], word);
        }
    }
    for (size_t i = 0; i < count; i++)
        sums[i] = (uint32_t)running[i];
}

__attribute__((target("sse4.2"))) static void sum_by_instruction(const char *pages, size_t count,
                                                                 uint32_t *sums)
{
    size_t page = 0;
    for (; count - page >= ABREAST; page += ABREAST)
        sum_abreast(pages + page * FO_IO_ALIGN, ABREAST, sums + page);
    for (; page < count; page++)
        sum_abreast(pages + page * FO_IO_ALIGN, 1, sums + page);
}
#endif

void fo_crc_pages(const char *pages, size_t count, uint32_t *sums)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("sse4.2")) {
        sum_by_instruction(pages, count, sums);
        return;
    }
#endif
    fo_crc_pages_portable(pages, count, sums);
}
