/* Every rule, with a low half and without, and the codes of 8-bit moments. */
#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "kernels/kernels.h"
#include "support/check.h"
#include "support/machine.h"
#include "support/numbers.h"

/* Each array has its exact size, so that the sanitizer sees any overrun. */
static void *zeros(size_t nbytes)
{
    void *array = calloc(nbytes, 1);
    CHECK(array);
    return array;
}

static fo_task make_task(const fo_rule *rule, fo_dtype dtype, size_t count, bool with_low)
{
    fo_task task = {.dtype = dtype, .count = count};
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++)
        if (fo_update_needs(dtype, rule, i) || (i == FO_LOW && with_low))
            task.arrays[i] = zeros(fo_max(fo_array_nbytes(dtype, rule, i, count), 1));
    return task;
}

static void free_task(const fo_task *task)
{
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++)
        free(task->arrays[i]);
}

static void run_steps(const fo_rule *rule, const fo_task *task, fo_isa isa, fo_workers *workers)
{
    fo_step step = {{1e-2, rule->state[0].name ? 0.9 : 0, 0.999, 1e-8, 0.1, 1}, 0.37, 1};
    for (; step.step <= 3; step.step++)
        CHECK_OK(fo_update_in_ram(rule, &step, *task, isa, workers, NULL));
}

static bool are_alike(const fo_rule *rule, const fo_task *a, const fo_task *b)
{
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++) {
        size_t nbytes = fo_array_nbytes(a->dtype, rule, i, a->count);
        fo_dtype dtype = i == FO_WEIGHT ? a->dtype : FO_FP32;
        bool is_float = i == FO_WEIGHT || (i >= FO_STATE && nbytes &&
                                           !strcmp(rule->state[i - FO_STATE].item_type, "float32"));
        if (is_float ? first_difference(dtype, a->arrays[i], b->arrays[i], a->count) < a->count
                     : a->arrays[i] && memcmp(a->arrays[i], b->arrays[i], nbytes) != 0)
            return false;
    }
    return true;
}

static void check_same_bits(const fo_rule *rule, fo_dtype dtype, size_t count, fo_workers *workers)
{
    const bool with_low = count % 3 == 0;
    fo_task expected = make_task(rule, dtype, count, with_low);
    (count % 2 ? random_values : random_awkward_values)(dtype, expected.arrays[FO_GRAD], count);
    run_steps(rule, &expected, FO_ISA_PORTABLE, NULL);
    for (fo_isa isa = FO_ISA_PORTABLE; isa <= FO_ISA_AVX512; isa++) {
        if (!fo_isa_supported(isa))
            continue;
        fo_task actual = make_task(rule, dtype, count, with_low);
        memcpy(actual.arrays[FO_GRAD], expected.arrays[FO_GRAD], count * fo_dtype_size(dtype));
        run_steps(rule, &actual, isa, workers);
        CHECK_THAT(are_alike(rule, &actual, &expected), "%s, %s, dtype %d, %zu elements",
                   rule->name, fo_isa_name(isa), dtype, count);
        free_task(&actual);
    }
    free_task(&expected);
}

static void test_every_isa_and_thread_count_gives_the_same_bits(void)
{
    fo_workers *workers = start_workers(3);
    for (size_t i = 0; fo_rule_at(i); i++) {
        for (fo_dtype dtype = FO_FP32; dtype <= FO_BF16; dtype++) {
            for (size_t count = 1; count <= 200; count++)
                check_same_bits(fo_rule_at(i), dtype, count, workers);
            for (size_t count = 70001; count <= 70002; count++)
                check_same_bits(fo_rule_at(i), dtype, count, workers);
        }
    }
    fo_workers_destroy(workers);
}

static void test_8bit_codes_mean_what_the_header_says(void)
{
    enum { COUNT = 1000 };
    float grad[COUNT];
    random_values(FO_FP32, grad, COUNT);
    float weight[COUNT] = {0};
    uint8_t first[COUNT] = {0}, second[COUNT] = {0};
    uint32_t scales[COUNT / FO_SCALE_COUNT + 1] = {0};
    const fo_adam adam = {1e-2, 0.9, 0.999, 1e-8, 0.1, 0.37, 1, true};
    const fo_adam_span span = {.count = COUNT,
                               .weight = weight,
                               .grad = grad,
                               .exp_avg_8bit = first,
                               .exp_avg_sq_8bit = second,
                               .scales = scales};
    CHECK_OK(fo_adam_update(&adam, &span, FO_ISA_AUTO, NULL, NULL));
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
}

int main(void)
{
    RUN(test_every_isa_and_thread_count_gives_the_same_bits);
    RUN(test_8bit_codes_mean_what_the_header_says);
    return 0;
}
