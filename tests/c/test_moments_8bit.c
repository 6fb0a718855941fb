/* Adam with 8-bit moments. */
#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "kernels/kernels.h"
#include "support/check.h"
#include "support/machine.h"
#include "support/numbers.h"

static size_t scales_nbytes(size_t count)
{
    return fo_div_up(count, FO_SCALE_COUNT) * sizeof(uint32_t);
}

/* Each array has its exact size, so that the sanitizer sees any overrun. */
static void *zeros(size_t nbytes)
{
    void *array = calloc(nbytes, 1);
    CHECK(array);
    return array;
}

static fo_adam_span make_span(fo_dtype dtype, size_t count, const void *grad)
{
    return (fo_adam_span){.dtype = dtype,
                          .count = count,
                          .weight = zeros(count * fo_dtype_size(dtype)),
                          .low = zeros(count * sizeof(int16_t)),
                          .grad = grad,
                          .exp_avg_8bit = zeros(count),
                          .exp_avg_sq_8bit = zeros(count),
                          .scales = zeros(scales_nbytes(count))};
}

static void free_span(const fo_adam_span *span)
{
    free(span->weight);
    free(span->low);
    free(span->exp_avg_8bit);
    free(span->exp_avg_sq_8bit);
    free(span->scales);
}

static void run_steps(const fo_adam_span *span, fo_isa isa, fo_workers *workers, uint64_t steps)
{
    fo_adam adam = {1e-2, 0.9, 0.999, 1e-8, 0.1, 0.37, 1, true};
    for (; adam.step <= steps; adam.step++)
        CHECK_OK(fo_adam_update(&adam, span, isa, workers, NULL));
}

static void check_same_bits(fo_dtype dtype, size_t count, fo_workers *workers)
{
    void *grad = zeros(count * fo_dtype_size(dtype));
    (count % 2 ? random_values : random_awkward_values)(dtype, grad, count);
    fo_adam_span expected = make_span(dtype, count, grad);
    run_steps(&expected, FO_ISA_PORTABLE, NULL, 3);
    for (fo_isa isa = FO_ISA_PORTABLE; isa <= FO_ISA_AVX512; isa++) {
        if (!fo_isa_supported(isa))
            continue;
        fo_adam_span actual = make_span(dtype, count, grad);
        run_steps(&actual, isa, workers, 3);
        CHECK_THAT(first_difference(dtype, actual.weight, expected.weight, count) == count &&
                       memcmp(actual.low, expected.low, count * sizeof(int16_t)) == 0 &&
                       memcmp(actual.exp_avg_8bit, expected.exp_avg_8bit, count) == 0 &&
                       memcmp(actual.exp_avg_sq_8bit, expected.exp_avg_sq_8bit, count) == 0 &&
                       memcmp(actual.scales, expected.scales, scales_nbytes(count)) == 0,
                   "%s, dtype %d, %zu elements", fo_isa_name(isa), dtype, count);
        free_span(&actual);
    }
    free_span(&expected);
    free(grad);
}

static void test_every_isa_and_thread_count_gives_the_same_bits(void)
{
    fo_workers *workers = start_workers(3);
    for (fo_dtype dtype = FO_FP32; dtype <= FO_BF16; dtype++) {
        for (size_t count = 1; count <= 200; count++)
            check_same_bits(dtype, count, workers);
        check_same_bits(dtype, 70001, workers);
    }
    fo_workers_destroy(workers);
}

static void test_codes_mean_what_the_header_says(void)
{
    enum { COUNT = 1000 };
    float grad[COUNT];
    random_values(FO_FP32, grad, COUNT);
    fo_adam_span span = make_span(FO_FP32, COUNT, grad);
    run_steps(&span, FO_ISA_AUTO, NULL, 1);
    for (size_t i = 0; i < COUNT; i++) {
        uint32_t scale = span.scales[i / FO_SCALE_COUNT];
        uint32_t code = span.exp_avg_8bit[i];
        double m =
            float_from_bits(((scale & 0xFFFF) + (code & 127)) << 20) * (code > 127 ? -1. : 1.);
        double v = float_from_bits(((scale >> 16) + span.exp_avg_sq_8bit[i]) << 20);
        double g = grad[i] * 0.37;
        CHECK(fabs(m / (0.1 * g) - 1) <= 0.125);
        CHECK(fabs(v / (0.001 * g * g) - 1) <= 0.125);
    }
    free_span(&span);
}

int main(void)
{
    RUN(test_every_isa_and_thread_count_gives_the_same_bits);
    RUN(test_codes_mean_what_the_header_says);
    return 0;
}
