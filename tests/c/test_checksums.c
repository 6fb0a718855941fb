/* A disk that returns other bytes than it was given. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

#include "base/util.h"
#include "support/check.h"
#include "support/fake_os.h"
#include "support/machine.h"
#include "support/numbers.h"
#include "support/rig.h"
#include "support/scratch.h"
#include "swap/crc.h"

#define PAGE ((size_t)FO_IO_ALIGN)
#define NBYTES (4 * FO_MIB)

static const char *dirs[2];
static char *data, *buffer;

typedef struct checked {
    fo_swap *swap;
    fo_pool *sums;
} checked;

static checked open_checked(fo_io_backend backend, uint64_t nbytes)
{
    checked c = {.sums = make_pool(fo_checksums_nbytes(nbytes))};
    fo_swap_options options = {
        .dirs = dirs, .dir_count = 2, .nbytes = nbytes, .backend = backend, .checksums = c.sums};
    CHECK_OK(fo_swap_open(&c.swap, &options, NULL));
    return c;
}

static void close_checked(checked c)
{
    fo_swap_close(c.swap);
    fo_pool_destroy(c.sums);
    CHECK_EQUAL(fake_os_live_resources(), 0);
}

static uint32_t crc_by_definition(uint32_t sum, const void *bytes, size_t nbytes)
{
    for (size_t i = 0; i < nbytes; i++) {
        sum ^= ((const uint8_t *)bytes)[i];
        for (int bit = 0; bit < 8; bit++)
            sum = sum & 1 ? sum >> 1 ^ 0x82F63B78U : sum >> 1;
    }
    return sum;
}

static void test_both_ways_of_summing_give_crc32c(void)
{
    CHECK_EQUAL(~crc_by_definition(~0U, "123456789", 9), 0xE3069283U); /* Its published check. */
    for (size_t count = 0; count < 10; count++) {
        uint32_t fast[10] = {0};
        uint32_t portable[10] = {0};
        random_bytes(data, 11 * PAGE);
        fo_crc_pages(data + count, count, fast);
        fo_crc_pages_portable(data + count, count, portable);
        for (size_t i = 0; i < FO_COUNT_OF(fast); i++) {
            uint32_t expected = i < count ? crc_by_definition(0, data + count + i * PAGE, PAGE) : 0;
            CHECK(fast[i] == expected && portable[i] == expected);
        }
    }
}

/* The view without a seal stands for the disk changing by itself. */
static void put_behind_its_back(fo_swap *swap, uint64_t offset, const void *bytes, size_t nbytes)
{
    memcpy((char *)fo_swap_view(swap) + offset, bytes, nbytes);
    CHECK_OK(fo_swap_sync_view(swap, NULL));
}

static void check_only_this_page_fails(fo_swap *swap, size_t offset)
{
    fo_report reports[2] = {0};
    CHECK_EQUAL(fo_swap_read(swap, buffer, NBYTES, 0, &reports[0]), -EBADMSG);
    CHECK_EQUAL(fo_swap_verify_view(swap, NBYTES, 0, &reports[1]), -EBADMSG);
    for (size_t i = 0; i < 2; i++)
        CHECK_MENTIONS(reports[i].error, dirs[offset / FO_MIB % 2]);
    CHECK_OK(fo_swap_sync_view(swap, NULL));
    CHECK_OK(fo_swap_read(swap, buffer, offset, 0, NULL));
    CHECK_OK(fo_swap_read(swap, buffer, NBYTES - offset - PAGE, offset + PAGE, NULL));
    CHECK_OK(fo_swap_write(swap, data + offset, PAGE, offset, NULL));
}

static void test_a_flipped_stale_misplaced_or_lost_page_is_caught(fo_io_backend backend)
{
    checked c = open_checked(backend, NBYTES);
    CHECK_OK(fo_swap_read(c.swap, buffer, NBYTES, 0, NULL)); /* Zeros, never written. */
    random_bytes(data, NBYTES);
    CHECK_OK(fo_swap_write(c.swap, data, NBYTES, 0, NULL));
    for (int round = 0; round < 12; round++) {
        size_t offset = random_bits() % (NBYTES / PAGE) * PAGE;
        char wrong[PAGE];
        memcpy(wrong, data + offset, PAGE);
        if (round % 4 == 0) {
            ((uint8_t *)wrong)[random_bits() % PAGE] ^= (uint8_t)(1U << random_bits() % 8);
        } else if (round % 4 == 1) {
            random_bytes(data + offset, PAGE);
            CHECK_OK(fo_swap_write(c.swap, data + offset, PAGE, offset, NULL));
        } else if (round % 4 == 2) {
            memcpy(wrong, data + (offset + PAGE) % NBYTES, PAGE);
        } else {
            memset(wrong, 0, PAGE);
        }
        put_behind_its_back(c.swap, offset, wrong, PAGE);
        check_only_this_page_fails(c.swap, offset);
    }
    close_checked(c);
}

static void test_what_is_written_through_the_view_and_sealed_reads_back(void)
{
    checked c = open_checked(FO_IO_AUTO, NBYTES);
    random_bytes(data, NBYTES);
    memcpy(fo_swap_view(c.swap), data, NBYTES);
    CHECK_OK(fo_swap_seal_view(c.swap, NBYTES, 0, NULL));
    CHECK_OK(fo_swap_verify_view(c.swap, NBYTES, 0, NULL));
    CHECK_OK(fo_swap_sync_view(c.swap, NULL));
    CHECK_OK(fo_swap_read(c.swap, buffer, NBYTES, 0, NULL));
    CHECK(memcmp(buffer, data, NBYTES) == 0);
    CHECK_EQUAL(fo_swap_seal_view(c.swap, NBYTES, PAGE, NULL), -EINVAL);
    CHECK_EQUAL(fo_swap_verify_view(c.swap, 1, 0, NULL), -EINVAL);
    close_checked(c);
}

/* Sparse, so that the test needs no room on the disk. */
static void test_awkward_ranges_on_both_sides_of_4_and_8_gib_keep_apart(fo_io_backend backend)
{
    const uint64_t four_gib = UINT64_C(1) << 32;
    int fds[2];
    for (size_t i = 0; i < 2; i++) {
        fds[i] = open(dirs[i], O_TMPFILE | O_RDWR, 0600);
        CHECK_OK(ftruncate(fds[i], (off_t)(2 * four_gib)));
    }
    checked c = {.sums = make_pool(fo_checksums_nbytes(3 * four_gib))};
    fo_swap_options options = {.dirs = dirs,
                               .dir_count = 2,
                               .nbytes = 3 * four_gib,
                               .block_nbytes = 7 * PAGE,
                               .backend = backend,
                               .fds = fds,
                               .checksums = c.sums};
    CHECK_OK(fo_swap_open(&c.swap, &options, NULL));
    for (int round = 0; round < 6; round++) {
        /* Ranges that a 32-bit offset, in the space or in a file, would lay over each other. */
        size_t nbytes = (2 + random_bits() % 200) * PAGE;
        size_t before = (1 + random_bits() % (nbytes / PAGE - 1)) * PAGE;
        const uint64_t offsets[] = {0, four_gib - before, 2 * four_gib - before,
                                    3 * four_gib - nbytes};
        random_bytes(data, 4 * nbytes);
        for (size_t i = 0; i < 4; i++)
            CHECK_OK(fo_swap_write(c.swap, data + i * nbytes, nbytes, offsets[i], NULL));
        for (size_t i = 0; i < 4; i++) {
            CHECK_OK(fo_swap_read(c.swap, buffer, nbytes, offsets[i], NULL));
            CHECK(memcmp(buffer, data + i * nbytes, nbytes) == 0);
            CHECK(memcmp((char *)fo_swap_view(c.swap) + offsets[i], buffer, nbytes) == 0);
        }
        CHECK_OK(fo_swap_sync_view(c.swap, NULL));
    }
    close_checked(c);
    close(fds[0]);
    close(fds[1]);
}

static void test_too_small_a_pool_for_the_sums_is_refused(void)
{
    fo_swap *swap = NULL;
    fo_swap_options options = {
        .dirs = dirs, .dir_count = 1, .nbytes = 1024 * FO_MIB, .checksums = make_pool(FO_MIB / 2)};
    CHECK_EQUAL(fo_swap_open(&swap, &options, NULL), -EINVAL);
    fo_pool_destroy(options.checksums);
}

static void test_the_pipeline_names_the_tensor_whichever_array_is_damaged(void)
{
    const rig_spec specs[] = {{FO_FP16, 50, "hhhhh"}, {FO_BF16, 5000, "sssss"}};
    const char *const names[] = {"sound", "damaged"};
    for (int turn = 0; turn < 2 * ARRAY_COUNT + 1; turn++) {
        rig *r = rig_create(
            (rig_options){.specs = specs, .count = 2, .buffer_count = 2, .names = names});
        uint64_t address = rig_place(&r->tensors[1], turn % ARRAY_COUNT)->address;
        ((uint8_t *)fo_swap_view(r->parts.swap))[address + 9999] ^= 4;
        CHECK_OK(fo_swap_sync_view(r->parts.swap, NULL));
        if (turn / ARRAY_COUNT == 1)
            CHECK_OK(fo_pipeline_read_ahead(r->pipeline, r->all, 2, NULL));
        int rc = turn / ARRAY_COUNT == 2 ? rig_fetch(r) : rig_update(r, 1);
        CHECK(rc == 0 || rc == -EBADMSG);
        CHECK_EQUAL(rig_wait(r), -EBADMSG);
        CHECK_MENTIONS(r->report.error, "damaged: ");
        CHECK_MENTIONS(r->report.error, r->dir);
        rig_destroy(r);
    }
}

int main(void)
{
    dirs[0] = scratch_dir();
    dirs[1] = scratch_dir();
    data = allocate_zeros(NBYTES);
    buffer = allocate_zeros(NBYTES);
    RUN(test_both_ways_of_summing_give_crc32c);
    RUN_ON_EACH_BACKEND(test_a_flipped_stale_misplaced_or_lost_page_is_caught);
    RUN(test_what_is_written_through_the_view_and_sealed_reads_back);
    RUN_ON_EACH_BACKEND(test_awkward_ranges_on_both_sides_of_4_and_8_gib_keep_apart);
    RUN(test_too_small_a_pool_for_the_sums_is_refused);
    RUN(test_the_pipeline_names_the_tensor_whichever_array_is_damaged);
    free(buffer);
    free(data);
    return 0;
}
