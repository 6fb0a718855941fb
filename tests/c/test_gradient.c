/* Adding gradients and taking their sum of squares. */
#include <float.h>
#include <math.h>

#include "kernels/kernels.h"
#include "support/check.h"
#include "support/numbers.h"

#define MAX_COUNT 200
#define NBYTES (MAX_COUNT * 4 + 128)

static double run(fo_isa isa, unsigned kernel, fo_task task)
{
    const fo_kernel *kernels = NULL;
    CHECK_OK(fo_kernels_select(&kernels, isa, NULL));
    return kernels[kernel](task);
}

static double accumulate(fo_isa isa, fo_dtype dtype, void *grad, void *addend, size_t count)
{
    return run(isa, addend ? FO_KERNEL_ADD : FO_KERNEL_MEASURE,
               (fo_task){.arrays = {[FO_ADDEND] = addend, [FO_GRAD] = grad},
                         .count = count,
                         .dtype = dtype});
}

static void check_accumulate(fo_dtype dtype, size_t count, bool add,
                             void (*fill)(fo_dtype, void *, size_t))
{
    size_t skew = random_bits() % 64;
    size_t end = skew + count * fo_dtype_size(dtype);
    char before[NBYTES];
    char addend[NBYTES];
    char expected[NBYTES];
    random_bytes(before, NBYTES);
    fill(dtype, before + skew, count);
    fill(dtype, addend + 1, count);
    memcpy(expected, before, NBYTES);
    long double sum = 0;
    for (size_t i = 0; i < count; i++) {
        if (add) /* As torch does it: in fp32, then rounded to the dtype. */
            set_value_at(dtype, expected + skew, i,
                         (float)value_at(dtype, before + skew, i) +
                             (float)value_at(dtype, addend + 1, i));
        sum += powl(value_at(dtype, expected + skew, i), 2);
    }

    double portable = 0;
    for (fo_isa isa = FO_ISA_PORTABLE; isa <= fo_isa_best(); isa++) {
        char grad[NBYTES];
        memcpy(grad, before, NBYTES);
        double actual = accumulate(isa, dtype, grad + skew, add ? addend + 1 : NULL, count);
        CHECK_EQUAL(first_difference(dtype, grad + skew, expected + skew, count), count);
        CHECK(memcmp(grad, before, skew) == 0 &&
              memcmp(grad + end, before + end, NBYTES - end) == 0);
        portable = isa == FO_ISA_PORTABLE ? actual : portable;
        CHECK(actual == portable || (isnan(actual) && isnan(portable)));
        CHECK(isfinite(sum) ? fabsl(actual - sum) <= sum * 1e-14 : !isfinite(actual));
    }
}

static void test_every_isa_adds_as_torch_does_and_gives_the_same_sum_of_squares(void)
{
    for (fo_dtype dtype = FO_FP32; dtype <= FO_BF16; dtype++) {
        for (size_t count = 0; count <= MAX_COUNT; count++) {
            check_accumulate(dtype, count, false, random_values);
            check_accumulate(dtype, count, true, random_values);
            check_accumulate(dtype, count, false, random_awkward_values);
            check_accumulate(dtype, count, true, random_awkward_values);
        }
    }
}

static void test_the_sum_is_finite_exactly_when_every_element_is(void)
{
    enum { COUNT = 77 };
    const double largest[] = {[FO_FP32] = FLT_MAX, [FO_FP16] = 65504, [FO_BF16] = 0x1.FEp127};
    for (fo_isa isa = FO_ISA_PORTABLE; isa <= fo_isa_best(); isa++) {
        for (fo_dtype dtype = FO_FP32; dtype <= FO_BF16; dtype++) {
            float grad[COUNT];
            for (size_t i = 0; i < COUNT; i++)
                set_value_at(dtype, grad, i, largest[dtype]);
            for (size_t i = 0; i < COUNT; i++) {
                CHECK(isfinite(accumulate(isa, dtype, grad, NULL, COUNT)));
                set_value_at(dtype, grad, i, i % 2 ? NAN : -INFINITY);
                CHECK(!isfinite(accumulate(isa, dtype, grad, NULL, COUNT)));
                set_value_at(dtype, grad, i, largest[dtype]);
            }
            CHECK(isinf(accumulate(isa, dtype, grad, grad, COUNT)));
        }
    }
}

static void check_long_sum(fo_isa isa, fo_dtype dtype, size_t count,
                           void (*fill)(fo_dtype, void *, size_t))
{
    uint16_t grad[MAX_COUNT], addend[MAX_COUNT], high[MAX_COUNT];
    int16_t carry[MAX_COUNT], low[MAX_COUNT] = {0};
    fill(dtype, grad, count);
    memcpy(high, grad, 2 * count);
    random_bytes(carry, sizeof carry); /* What an earlier sum left. */
    fo_task task = {.arrays = {addend, NULL, grad, carry}, .count = count, .dtype = dtype};
    for (uint64_t extra = 0; extra < 4; extra++) {
        float exact[MAX_COUNT];
        fill(dtype, addend, count);
        fo_master_join(dtype, high, low, exact, count);
        for (size_t i = 0; i < count; i++)
            exact[i] += (float)value_at(dtype, addend, i);
        fo_master_split(dtype, exact, high, low, count);
        double sum = run(isa, fo_sum_kernel(dtype, fo_plain_sum_limit(dtype) + extra), task);
        CHECK_EQUAL(first_difference(dtype, grad, high, count), count);
        CHECK(memcmp(carry, low, 2 * count) == 0);
        double plain = accumulate(isa, dtype, high, NULL, count);
        CHECK(sum == plain || (isnan(sum) && isnan(plain)));
        for (size_t i = 0; i < count; i++)
            CHECK(isfinite(exact[i]) || !isfinite(value_at(dtype, grad, i)));
    }
}

static void test_from_the_limit_on_a_sum_is_kept_in_two_halves(void)
{
    CHECK(fo_plain_sum_limit(FO_BF16) == 8 && fo_plain_sum_limit(FO_FP16) == 64);
    CHECK_EQUAL(fo_sum_kernel(FO_FP32, 1000), FO_KERNEL_ADD);
    for (fo_isa isa = FO_ISA_PORTABLE; isa <= fo_isa_best(); isa++) {
        for (fo_dtype dtype = FO_FP16; dtype <= FO_BF16; dtype++) {
            CHECK_EQUAL(fo_sum_kernel(dtype, fo_plain_sum_limit(dtype) - 1), FO_KERNEL_ADD);
            for (size_t count = 0; count <= MAX_COUNT; count++)
                check_long_sum(isa, dtype, count,
                               count % 2 ? random_values : random_awkward_values);
        }
    }
}

int main(void)
{
    RUN(test_every_isa_adds_as_torch_does_and_gives_the_same_sum_of_squares);
    RUN(test_the_sum_is_finite_exactly_when_every_element_is);
    RUN(test_from_the_limit_on_a_sum_is_kept_in_two_halves);
    return 0;
}
