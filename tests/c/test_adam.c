/* The fused Adam pass over arrays in host memory. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "kernels/kernels.h"
#include "support/check.h"
#include "support/machine.h"
#include "support/numbers.h"

#define MARGIN 128 /* Bytes either side of an array: more than any vector. */
#define CANARY 0xA5

enum { WEIGHT, LOW, EXP_AVG, EXP_AVG_SQ, GRAD, ARRAY_COUNT };

/* In the order of fo_adam's fields. */
static const fo_adam settings[] = {
    {1e-3, 0.9, 0.999, 1e-8, 0, 1, 1, true},
    {1e-2, 0.9, 0.95, 1e-6, 0.1, 0.37, 7, true},
    {1e-2, 0.8, 0.99, 1e-8, 0.1, -1.0 / 1024, 100000, false},
    {0.5, 0, 0, 1e-3, 0, 1, 2, false},
};

/* A span whose arrays start `skew` bytes past an aligned place, between canaries. */
typedef struct state {
    fo_adam_span span;
    size_t skew, nbytes[ARRAY_COUNT];
    unsigned char *blocks[ARRAY_COUNT];
} state;

static void *array_of(const state *s, int array)
{
    return s->blocks[array] + MARGIN + s->skew;
}

static state make_state(fo_dtype dtype, size_t count, size_t skew)
{
    size_t size = fo_dtype_size(dtype);
    size_t low_nbytes = dtype == FO_FP32 ? 0 : count * 2;
    state s = {.skew = skew,
               .nbytes = {count * size, low_nbytes, count * 4, count * 4, count * size}};
    for (int array = 0; array < ARRAY_COUNT; array++) {
        size_t nbytes = MARGIN + skew + s.nbytes[array] + MARGIN;
        s.blocks[array] = memset(allocate_zeros(nbytes), CANARY, nbytes);
        memset(array_of(&s, array), 0, s.nbytes[array]);
    }
    s.span = (fo_adam_span){.dtype = dtype,
                            .count = count,
                            .weight = array_of(&s, WEIGHT),
                            .low = dtype == FO_FP32 ? NULL : array_of(&s, LOW),
                            .exp_avg = array_of(&s, EXP_AVG),
                            .exp_avg_sq = array_of(&s, EXP_AVG_SQ),
                            .grad = array_of(&s, GRAD)};
    return s;
}

static state random_state(fo_dtype dtype, size_t count, void (*fill)(fo_dtype, void *, size_t))
{
    state s = make_state(dtype, count, 0);
    fill(dtype, s.span.weight, count);
    fill(dtype, array_of(&s, GRAD), count);
    fill(FO_FP32, s.span.exp_avg, count);
    fill(FO_FP32, s.span.exp_avg_sq, count);
    random_bytes(array_of(&s, LOW), s.nbytes[LOW]);
    for (size_t i = 0; i < count; i++)
        s.span.exp_avg_sq[i] = fabsf(s.span.exp_avg_sq[i]);
    return s;
}

static state copy_state(const state *from, size_t skew)
{
    state s = make_state(from->span.dtype, from->span.count, skew);
    for (int array = 0; array < ARRAY_COUNT; array++)
        memcpy(array_of(&s, array), array_of(from, array), s.nbytes[array]);
    return s;
}

/* Every test ends here, so every test also shows that nothing outside the span was written. */
static void check_margins_and_free(const state *s)
{
    for (int array = 0; array < ARRAY_COUNT; array++) {
        const unsigned char *start = array_of(s, array);
        for (size_t i = 0; i < MARGIN; i++)
            CHECK_THAT(*(start - 1 - i) == CANARY && start[s->nbytes[array] + i] == CANARY,
                       "array %d of %zu elements", array, s->span.count);
        free(s->blocks[array]);
    }
}

static bool same_bits(const state *a, const state *b)
{
    size_t count = a->span.count;
    return first_difference(a->span.dtype, a->span.weight, b->span.weight, count) == count &&
           first_difference(FO_FP32, a->span.exp_avg, b->span.exp_avg, count) == count &&
           first_difference(FO_FP32, a->span.exp_avg_sq, b->span.exp_avg_sq, count) == count &&
           memcmp(array_of(a, LOW), array_of(b, LOW), a->nbytes[LOW]) == 0 &&
           memcmp(a->span.grad, b->span.grad, a->nbytes[GRAD]) == 0;
}

static void check_isas_agree(fo_dtype dtype, size_t count, const fo_adam *adam)
{
    state before = random_state(dtype, count, random_awkward_values);
    state expected = copy_state(&before, 0);
    CHECK_OK(fo_adam_update(adam, &expected.span, FO_ISA_PORTABLE, NULL, NULL));
    CHECK(memcmp(expected.span.grad, before.span.grad, before.nbytes[GRAD]) == 0);
    for (fo_isa isa = FO_ISA_PORTABLE; isa <= FO_ISA_AVX512; isa++) {
        if (!fo_isa_supported(isa))
            continue;
        state actual = copy_state(&before, random_bits() % 64);
        CHECK_OK(fo_adam_update(adam, &actual.span, isa, NULL, NULL));
        CHECK_THAT(same_bits(&actual, &expected), "%s, dtype %d, %zu elements", fo_isa_name(isa),
                   dtype, count);
        check_margins_and_free(&actual);
    }
    check_margins_and_free(&expected);
    check_margins_and_free(&before);
}

static void test_every_isa_gives_the_portable_bits_at_any_length_and_alignment(void)
{
    for (fo_dtype dtype = FO_FP32; dtype <= FO_BF16; dtype++) {
        for (size_t i = 0; i < FO_COUNT_OF(settings); i++) {
            for (size_t count = 0; count <= 200; count++)
                check_isas_agree(dtype, count, &settings[i]);
            check_isas_agree(dtype, 20011, &settings[i]); /* Long enough to prefetch. */
        }
    }
}

static double master_at(const state *s, size_t i)
{
    if (s->span.dtype == FO_FP32)
        return value_at(FO_FP32, s->span.weight, i);
    float master = 0;
    fo_master_join(s->span.dtype, (uint16_t *)s->span.weight + i, s->span.low + i, &master, 1);
    return master;
}

/* The algorithm as the documentation of torch.optim.Adam and AdamW states it. Each tolerance is a
 * few fp32 roundings of the terms that went in, since those may cancel. */
static void check_element(const fo_adam *a, const state *before, const state *after, size_t i)
{
    const double roundings = 8 * 0x1p-24;
    double p = master_at(before, i);
    double g = value_at(before->span.dtype, before->span.grad, i) * a->grad_scale;
    double l2 = a->decoupled ? 0 : a->weight_decay * p;
    double g_size = fabs(g) + fabs(l2);
    double m_size = g_size + fabsf(before->span.exp_avg[i]);
    g += l2;
    double m = a->beta1 * before->span.exp_avg[i] + (1 - a->beta1) * g;
    double v = a->beta2 * before->span.exp_avg_sq[i] + (1 - a->beta2) * g * g;
    CHECK(fabs(after->span.exp_avg[i] - m) <= roundings * m_size);
    CHECK(fabs(after->span.exp_avg_sq[i] - v) <= roundings * (v + g_size * g_size));

    double v_hat = v / (1 - pow(a->beta2, (double)a->step));
    double rate = a->lr / (1 - pow(a->beta1, (double)a->step)) / (sqrt(v_hat) + a->eps);
    double expected = (a->decoupled ? p * (1 - a->lr * a->weight_decay) : p) - rate * m;
    CHECK_THAT(fabs(master_at(after, i) - expected) <= roundings * (fabs(p) + rate * m_size),
               "%.9g, not %.9g", master_at(after, i), expected);
}

static void test_each_element_is_adam_in_double_precision_within_rounding(void)
{
    for (fo_dtype dtype = FO_FP32; dtype <= FO_BF16; dtype++) {
        for (size_t k = 0; k < FO_COUNT_OF(settings); k++) {
            state before = random_state(dtype, 3001, random_values);
            state after = copy_state(&before, 0);
            CHECK_OK(fo_adam_update(&settings[k], &after.span, FO_ISA_AUTO, NULL, NULL));
            for (size_t i = 0; i < before.span.count; i++)
                check_element(&settings[k], &before, &after, i);
            check_margins_and_free(&after);
            check_margins_and_free(&before);
        }
    }
}

static void test_steps_too_small_for_16_bits_add_up_as_in_fp32(void)
{
    for (fo_dtype dtype = FO_FP16; dtype <= FO_BF16; dtype++) {
        state narrow = make_state(dtype, 100, 0);
        state wide = make_state(FO_FP32, 100, 0);
        random_values(dtype, narrow.span.weight, 100);
        random_values(dtype, array_of(&narrow, GRAD), 100);
        for (size_t i = 0; i < 100; i++) {
            set_value_at(FO_FP32, wide.span.weight, i, value_at(dtype, narrow.span.weight, i));
            set_value_at(FO_FP32, array_of(&wide, GRAD), i, value_at(dtype, narrow.span.grad, i));
        }
        double start = master_at(&wide, 0);
        fo_adam adam = settings[0];
        for (adam.lr = 5e-7; adam.step <= 200; adam.step++) {
            CHECK_OK(fo_adam_update(&adam, &narrow.span, FO_ISA_AUTO, NULL, NULL));
            CHECK_OK(fo_adam_update(&adam, &wide.span, FO_ISA_AUTO, NULL, NULL));
        }
        CHECK(fabs(fabs(master_at(&narrow, 0) - start) - 1e-4) < 1e-5);
        for (size_t i = 0; i < 100; i++)
            CHECK(master_at(&narrow, i) == master_at(&wide, i));
        check_margins_and_free(&wide);
        check_margins_and_free(&narrow);
    }
}

static void test_any_thread_count_gives_the_same_bits(void)
{
    const size_t counts[] = {
        [FO_FP32] = 32769, [FO_FP16] = FO_CHUNK_COUNT + 33, [FO_BF16] = 200003};
    const unsigned thread_counts[] = {1, 2, 7};
    for (fo_dtype dtype = FO_FP32; dtype <= FO_BF16; dtype++) {
        state before = random_state(dtype, counts[dtype], random_values);
        state expected = copy_state(&before, 0);
        CHECK_OK(fo_adam_update(&settings[1], &expected.span, FO_ISA_AUTO, NULL, NULL));
        for (size_t i = 0; i < FO_COUNT_OF(thread_counts); i++) {
            fo_workers *workers = start_workers(thread_counts[i]);
            state actual = copy_state(&before, i);
            CHECK_OK(fo_adam_update(&settings[1], &actual.span, FO_ISA_AUTO, workers, NULL));
            CHECK(same_bits(&actual, &expected));
            check_margins_and_free(&actual);
            fo_workers_destroy(workers);
        }
        check_margins_and_free(&expected);
        check_margins_and_free(&before);
    }
}

static void test_bad_arguments_are_refused_and_change_nothing(void)
{
    state s = random_state(FO_BF16, 40, random_values);
    state before = copy_state(&s, 0);
    fo_report report = {0};

    fo_adam adams[] = {settings[0], settings[0], settings[0]};
    adams[0].step = 0;
    adams[1].beta1 = 1;
    adams[2].beta2 = NAN;
    for (size_t i = 0; i < FO_COUNT_OF(adams); i++) {
        CHECK_EQUAL(fo_adam_update(&adams[i], &s.span, FO_ISA_AUTO, NULL, &report), -EINVAL);
        CHECK_MENTIONS(report.error, i ? "betas" : "step");
    }

    fo_adam_span spans[] = {s.span, s.span, s.span, s.span, s.span};
    spans[0].weight = NULL;
    spans[1].exp_avg = NULL;
    spans[2].exp_avg_sq = NULL;
    spans[3].grad = NULL;
    spans[4].dtype = FO_BYTES;
    for (size_t i = 0; i < FO_COUNT_OF(spans); i++)
        CHECK_EQUAL(fo_adam_update(&settings[0], &spans[i], FO_ISA_AUTO, NULL, NULL), -EINVAL);

    for (fo_isa isa = FO_ISA_AVX2; isa <= FO_ISA_AVX512; isa++) {
        if (fo_isa_supported(isa))
            continue;
        CHECK_EQUAL(fo_adam_update(&settings[0], &s.span, isa, NULL, &report), -ENOTSUP);
        CHECK_MENTIONS(report.error, fo_isa_name(isa));
    }
    CHECK(same_bits(&s, &before));
    check_margins_and_free(&before);
    check_margins_and_free(&s);
}

int main(void)
{
    RUN(test_every_isa_gives_the_portable_bits_at_any_length_and_alignment);
    RUN(test_each_element_is_adam_in_double_precision_within_rounding);
    RUN(test_steps_too_small_for_16_bits_add_up_as_in_fp32);
    RUN(test_any_thread_count_gives_the_same_bits);
    RUN(test_bad_arguments_are_refused_and_change_nothing);
    return 0;
}
