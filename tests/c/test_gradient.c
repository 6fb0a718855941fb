/* Adding gradients and taking their sum of squares. */
#include <float.h>
#include <math.h>

#include "adam/kernels.h"
#include "support/check.h"
#include "support/numbers.h"

#define MAX_COUNT 200
#define NBYTES (MAX_COUNT * 4 + 128)

static const fo_kernels *kernels_of(fo_isa isa)
{
    const fo_kernels *kernels = NULL;
    CHECK_OK(fo_kernels_select(&kernels, isa, NULL));
    return kernels;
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
        double actual =
            kernels_of(isa)->accumulate(dtype, grad + skew, add ? addend + 1 : NULL, count);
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
                CHECK(isfinite(kernels_of(isa)->accumulate(dtype, grad, NULL, COUNT)));
                set_value_at(dtype, grad, i, i % 2 ? NAN : -INFINITY);
                CHECK(!isfinite(kernels_of(isa)->accumulate(dtype, grad, NULL, COUNT)));
                set_value_at(dtype, grad, i, largest[dtype]);
            }
            CHECK(isinf(kernels_of(isa)->accumulate(dtype, grad, grad, COUNT)));
        }
    }
}

int main(void)
{
    RUN(test_every_isa_adds_as_torch_does_and_gives_the_same_sum_of_squares);
    RUN(test_the_sum_is_finite_exactly_when_every_element_is);
    return 0;
}
