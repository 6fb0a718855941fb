/* The split master weight: a 16-bit weight and a remainder that together hold an fp32 value. */
#include <math.h>

#include "base/util.h"
#include "kernels/kernels.h"
#include "support/check.h"
#include "support/numbers.h"

#define COUNT 65536

static float masters[COUNT], joined[COUNT];
static uint16_t highs[COUNT];
static int16_t lows[COUNT];

/* Around the places where fp16 (bit 12 and, for subnormals, above) and bf16 (bit 15) round. */
static const uint16_t boundaries[] = {0,      1,      0x0FFF, 0x1000, 0x1001, 0x2000, 0x3000,
                                      0x4000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000, 0xFFFF};

static fo_task task_of(fo_dtype dtype, void *weight, void *low, void *master)
{
    return (fo_task){.arrays = {weight, low, master}, .count = COUNT, .dtype = dtype};
}

/* Every upper half of an fp32 value, with each boundary below it and then with random bits. */
static void for_each_batch(fo_dtype dtype, void (*check)(size_t i))
{
    for (size_t batch = 0; batch < FO_COUNT_OF(boundaries) + 4; batch++) {
        for (uint32_t i = 0; i < COUNT; i++) {
            uint32_t rest = batch < FO_COUNT_OF(boundaries) ? boundaries[batch] : random_bits();
            masters[i] = float_from_bits(i << 16 | (rest & 0xFFFF));
        }
        fo_master_split(dtype, masters, highs, lows, COUNT);
        fo_master_join(dtype, highs, lows, joined, COUNT);
        for (size_t i = 0; i < COUNT; i++)
            check(i);
        static uint16_t highs_again[COUNT];
        static int16_t lows_again[COUNT];
        fo_master_split(dtype, joined, highs_again, lows_again, COUNT);
        CHECK_EQUAL(first_difference(dtype, highs, highs_again, COUNT), COUNT);
        CHECK(memcmp(lows, lows_again, sizeof lows) == 0);

        for (fo_isa isa = FO_ISA_PORTABLE; isa < fo_isa_best(); isa++) {
            static float other_joined[COUNT];
            static uint16_t other_highs[COUNT];
            static int16_t other_lows[COUNT];
            const fo_kernel *kernels = NULL;
            CHECK_OK(fo_kernels_select(&kernels, isa, NULL));
            kernels[FO_KERNEL_SPLIT](task_of(dtype, other_highs, other_lows, masters));
            kernels[FO_KERNEL_JOIN](task_of(dtype, highs, lows, other_joined));
            CHECK_EQUAL(first_difference(dtype, highs, other_highs, COUNT), COUNT);
            CHECK_EQUAL(first_difference(FO_FP32, joined, other_joined, COUNT), COUNT);
            CHECK(memcmp(lows, other_lows, sizeof lows) == 0);
        }
    }
}

static void check_bf16(size_t i)
{
    uint32_t bits = bits_from_float(masters[i]);
    if (isnan(masters[i])) {
        CHECK(isnan(value_at(FO_BF16, highs, i)) && isnan(joined[i]));
        return;
    }
    CHECK_EQUAL(highs[i], (bits >> 16) + ((bits & 0xFFFF) >= 0x8000));
    CHECK_EQUAL(bits_from_float(joined[i]), bits);
}

static void test_bf16_rounds_ties_away_and_joins_exactly_on_every_isa(void)
{
    for_each_batch(FO_BF16, check_bf16);
}

static void check_fp16(size_t i)
{
    float master = masters[i];
    uint16_t nearest = 0;
    set_value_at(FO_FP16, &nearest, 0, master);
    if (isnan(master)) {
        CHECK(isnan(value_at(FO_FP16, highs, i)) && isnan(joined[i]));
        return;
    }
    CHECK_EQUAL(highs[i], nearest);
    if (fabsf(master) >= 65520)
        CHECK(joined[i] == copysignf(INFINITY, master));
    else if (fabsf(master) >= 0x1p-16F || master == 0)
        CHECK_EQUAL(bits_from_float(joined[i]), bits_from_float(master));
    else
        CHECK(fabs((double)joined[i] - master) <= 0x1p-40);
}

/* Where the CPU has F16C, this also holds the portable conversion to the hardware's. */
static void test_fp16_rounds_ties_to_even_and_joins_within_its_bound_on_every_isa(void)
{
    for_each_batch(FO_FP16, check_fp16);
}

static void test_any_weight_with_no_remainder_is_its_own_master_on_every_isa(void)
{
    memset(lows, 0, sizeof lows);
    for (fo_dtype dtype = FO_FP16; dtype <= FO_BF16; dtype++) {
        for (size_t i = 0; i < COUNT; i++) {
            highs[i] = (uint16_t)i;
            masters[i] = (float)value_at(dtype, highs, i);
        }
        for (fo_isa isa = FO_ISA_PORTABLE; isa <= fo_isa_best(); isa++) {
            const fo_kernel *kernels = NULL;
            CHECK_OK(fo_kernels_select(&kernels, isa, NULL));
            kernels[FO_KERNEL_JOIN](task_of(dtype, highs, lows, joined));
            CHECK_EQUAL(first_difference(FO_FP32, joined, masters, COUNT), COUNT);
        }
    }
}

static void test_a_weight_zeroed_from_outside_stays_near_zero_whatever_its_remainder(void)
{
    for (size_t i = 0; i < COUNT; i++) {
        highs[i] = random_bits() & 0x8000;
        lows[i] = (int16_t)((int)i - 32768);
    }
    for (fo_dtype dtype = FO_FP16; dtype <= FO_BF16; dtype++) {
        fo_master_join(dtype, highs, lows, joined, COUNT);
        for (size_t i = 0; i < COUNT; i++)
            CHECK(fabsf(joined[i]) <= 0x1p-24F);
    }
}

static void test_any_length_converts_that_many_elements_and_no_more(void)
{
    for (fo_dtype dtype = FO_FP16; dtype <= FO_BF16; dtype++) {
        for (size_t count = 0; count <= 200; count++) {
            random_values(FO_FP32, masters, 256);
            for (size_t i = 0; i < 256; i++) {
                highs[i] = 77;
                lows[i] = 77;
                joined[i] = 77;
            }
            fo_master_split(dtype, masters + 1, highs + 1, lows + 1, count);
            fo_master_join(dtype, highs + 1, lows + 1, joined + 1, count);
            for (size_t i = 0; i < 256; i++)
                CHECK(i >= 1 && i <= count ? joined[i] == masters[i]
                                           : highs[i] == 77 && lows[i] == 77 && joined[i] == 77);
        }
    }
}

int main(void)
{
    RUN(test_bf16_rounds_ties_away_and_joins_exactly_on_every_isa);
    RUN(test_fp16_rounds_ties_to_even_and_joins_within_its_bound_on_every_isa);
    RUN(test_any_weight_with_no_remainder_is_its_own_master_on_every_isa);
    RUN(test_a_weight_zeroed_from_outside_stays_near_zero_whatever_its_remainder);
    RUN(test_any_length_converts_that_many_elements_and_no_more);
    return 0;
}
