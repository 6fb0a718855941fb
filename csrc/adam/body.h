/* The only copy of the arithmetic; see vector.h. Every operation is a single IEEE operation in a
 * fixed order (the build turns contraction off), so all instruction sets give the same bits. */
#include "adam/formats.h"
#include "adam/moments_8bit.h"

#define LINE_COUNT 32 /* Elements in a cache line of a 16-bit array: the unit of most loops. */
#define PREFETCH_COUNT 512
#define INTO_L2 2 /* It can have more misses in flight than L1. */

/* Call `fn` with its dtype as a constant, so that each gets a loop of its own. */
#define SPECIALISE(dtype, fn, ...)                                                                 \
    ((dtype) == FO_FP32   ? fn(FO_FP32, __VA_ARGS__)                                               \
     : (dtype) == FO_FP16 ? fn(FO_FP16, __VA_ARGS__)                                               \
                          : fn(FO_BF16, __VA_ARGS__))

/* This many streams are more than the hardware prefetcher follows across page boundaries. */
INLINE void prefetch(const void *array, size_t start, size_t count, size_t size)
{
    for (size_t offset = 0; offset < count * size; offset += 64)
        __builtin_prefetch((char *)element(array, start, size) + offset, 0, INTO_L2);
}

INLINE void adam_lanes(const fo_adam_coef *c, vf g, vf *p, vf *m, vf *v)
{
    g = g * c->grad_scale;
    if (c->l2 != 0)
        g = g + *p * c->l2;
    *m = *m + (g - *m) * c->one_minus_beta1;
    *v = *v * c->beta2 + g * c->one_minus_beta2 * g;
    *p = *p * c->decay - *m / (vec_sqrt(*v) * c->inv_sqrt_bias2 + c->eps) * c->step_size;
}

INLINE size_t unit_count(bool in_8_bits)
{
    return in_8_bits ? FO_SCALE_COUNT : LINE_COUNT;
}

/* Several short loops, not one long one: a single chain from load through division to store is
 * more than the CPU can overlap with the next. */
INLINE void adam_line(fo_dtype dtype, const fo_adam_coef *c, const fo_adam_span *s, size_t start)
{
    vf p[LINE_COUNT / LANES];
    for (size_t k = 0; k < LINE_COUNT / LANES; k++)
        p[k] = load_master(dtype, s->weight, s->low, start + k * LANES);
    for (size_t k = 0, i = start; k < LINE_COUNT / LANES; k++, i += LANES) {
        vf m = load(FO_FP32, s->exp_avg, i);
        vf v = load(FO_FP32, s->exp_avg_sq, i);
        adam_lanes(c, load(dtype, s->grad, i), &p[k], &m, &v);
        store(FO_FP32, s->exp_avg, i, m);
        store(FO_FP32, s->exp_avg_sq, i, v);
    }
    for (size_t k = 0; k < LINE_COUNT / LANES; k++)
        store_master(dtype, s->weight, s->low, start + k * LANES, p[k]);
}

/* With 8-bit moments it is the count of operations that bounds a core, not the RAM. */
INLINE void adam_block(fo_dtype dtype, const fo_adam_coef *c, const fo_adam_span *s, size_t start)
{
    vf p[BLOCK_VECTORS];
    for (size_t k = 0; k < BLOCK_VECTORS; k += 2)
        load_master_unzipped(dtype, s->weight, s->low, start + k * LANES, &p[k]);
    moments block;
    load_moments(&block, s, start);
    for (size_t k = 0, i = start; k < BLOCK_VECTORS; k += 2, i += 2 * LANES) {
        vf g[2];
        load_unzipped(dtype, s->grad, i, g);
        for (size_t odd = 0, j = k; odd < 2; odd++, j++) {
            adam_lanes(c, g[odd], &p[j], &block.m[j], &block.v[j]);
            /* Here, so that the integer units have work while the divider has its own. */
            vu random = noise((uint32_t)(s->first_index + i + odd), c->step);
            block.levels[j] = levels_of(block.m[j], block.v[j], random);
        }
    }
    store_moments(&block, s, start);
    for (size_t k = 0; k < BLOCK_VECTORS; k += 2)
        store_master_unzipped(dtype, s->weight, s->low, start + k * LANES, &p[k]);
}

INLINE void adam_unit(fo_dtype dtype, bool in_8_bits, const fo_adam_coef *c, const fo_adam_span *s,
                      size_t start)
{
    if (in_8_bits)
        adam_block(dtype, c, s, start);
    else
        adam_line(dtype, c, s, start);
}

INLINE void adam_tail(fo_dtype dtype, bool in_8_bits, const fo_adam_coef *coef,
                      const fo_adam_span *s, size_t i)
{
    const size_t size = fo_dtype_size(dtype);
    const size_t moment_size = in_8_bits ? 1 : 4;
    int16_t *low = dtype == FO_FP32 ? NULL : s->low;
    void *m = in_8_bits ? (void *)s->exp_avg_8bit : s->exp_avg;
    void *v = in_8_bits ? (void *)s->exp_avg_sq_8bit : s->exp_avg_sq;
    padded copies[5];
    fo_adam_span tail = {.weight = pad(&copies[0], s->weight, i, s->count, size),
                         .low = pad(&copies[1], low, i, s->count, 2),
                         .exp_avg = pad(&copies[2], m, i, s->count, moment_size),
                         .exp_avg_sq = pad(&copies[3], v, i, s->count, moment_size),
                         .grad = pad(&copies[4], s->grad, i, s->count, size),
                         .exp_avg_8bit = (uint8_t *)&copies[2],
                         .exp_avg_sq_8bit = (uint8_t *)&copies[3],
                         .scales = in_8_bits ? s->scales + i / FO_SCALE_COUNT : NULL,
                         .first_index = s->first_index + i};
    adam_unit(dtype, in_8_bits, coef, &tail, 0);
    unpad(&copies[0], s->weight, i, s->count, size);
    unpad(&copies[1], low, i, s->count, 2);
    unpad(&copies[2], m, i, s->count, moment_size);
    unpad(&copies[3], v, i, s->count, moment_size);
}

INLINE void adam_typed(fo_dtype dtype, bool in_8_bits, const fo_adam_coef *coef,
                       const fo_adam_span *s)
{
    const size_t unit = unit_count(in_8_bits);
    size_t i = 0;
    for (; i + unit <= s->count; i += unit) {
        size_t ahead = i + PREFETCH_COUNT;
        if (ahead + unit <= s->count) {
            prefetch(s->weight, ahead, unit, fo_dtype_size(dtype));
            prefetch(s->grad, ahead, unit, fo_dtype_size(dtype));
            if (dtype != FO_FP32)
                prefetch(s->low, ahead, unit, 2);
            if (in_8_bits) {
                prefetch(s->exp_avg_8bit, ahead, unit, 1);
                prefetch(s->exp_avg_sq_8bit, ahead, unit, 1);
            } else {
                prefetch(s->exp_avg, ahead, unit, 4);
                prefetch(s->exp_avg_sq, ahead, unit, 4);
            }
        }
        adam_unit(dtype, in_8_bits, coef, s, i);
    }
    if (i < s->count)
        adam_tail(dtype, in_8_bits, coef, s, i);
}

static TARGET void adam(fo_adam_coef coef, fo_adam_span span)
{
    if (span.scales)
        SPECIALISE(span.dtype, adam_typed, true, &coef, &span);
    else
        SPECIALISE(span.dtype, adam_typed, false, &coef, &span);
}

/* Element i is always added to sum i % LINE_COUNT, whatever the vector width. */
typedef union line_sums {
    vd vectors[LINE_COUNT / LANES][2];
    double scalars[LINE_COUNT];
} line_sums;

INLINE void accumulate_line(fo_dtype dtype, void *grad, const void *addend, size_t start,
                            line_sums *sums)
{
#pragma GCC unroll 8
    for (size_t k = 0; k < LINE_COUNT / LANES; k++) {
        size_t i = start + k * LANES;
        vf g = load(dtype, grad, i);
        if (addend)
            g = store(dtype, grad, i, g + load(dtype, addend, i));
        vd wide[2];
        vec_widen(g, wide);
        sums->vectors[k][0] += wide[0] * wide[0];
        sums->vectors[k][1] += wide[1] * wide[1];
    }
}

INLINE double accumulate_typed(fo_dtype dtype, void *grad, const void *addend, size_t count)
{
    const size_t size = fo_dtype_size(dtype);
    line_sums sums = {0};
    size_t i = 0;
    for (; i + LINE_COUNT <= count; i += LINE_COUNT)
        accumulate_line(dtype, grad, addend, i, &sums);
    if (i < count) {
        padded copies[2];
        accumulate_line(dtype, pad(&copies[0], grad, i, count, size),
                        pad(&copies[1], addend, i, count, size), 0, &sums);
        if (addend)
            unpad(&copies[0], grad, i, count, size);
    }
    double total = 0;
    for (size_t k = 0; k < LINE_COUNT; k++)
        total += sums.scalars[k];
    return total;
}

static TARGET double accumulate(fo_dtype dtype, void *grad, const void *addend, size_t count)
{
    return SPECIALISE(dtype, accumulate_typed, grad, addend, count);
}

INLINE void split_line(fo_dtype dtype, const float *master, void *weight, int16_t *low,
                       size_t start)
{
    for (size_t i = start; i < start + LINE_COUNT; i += LANES)
        store_master(dtype, weight, low, i, load(FO_FP32, master, i));
}

static TARGET void split(fo_dtype dtype, const float *master, void *weight, int16_t *low,
                         size_t count)
{
    size_t i = 0;
    for (; i + LINE_COUNT <= count; i += LINE_COUNT)
        split_line(dtype, master, weight, low, i);
    if (i == count)
        return;
    padded source;
    padded high;
    int16_t rest[LINE_COUNT];
    split_line(dtype, pad(&source, master, i, count, 4), &high, rest, 0);
    unpad(&high, weight, i, count, 2);
    memcpy(low + i, rest, (count - i) * 2);
}

INLINE void join_line(fo_dtype dtype, const void *weight, const int16_t *low, float *master,
                      size_t start)
{
    for (size_t i = start; i < start + LINE_COUNT; i += LANES)
        store(FO_FP32, master, i, load_master(dtype, weight, low, i));
}

static TARGET void join(fo_dtype dtype, const void *weight, const int16_t *low, float *master,
                        size_t count)
{
    size_t i = 0;
    for (; i + LINE_COUNT <= count; i += LINE_COUNT)
        join_line(dtype, weight, low, master, i);
    if (i == count)
        return;
    padded copies[3];
    join_line(dtype, pad(&copies[0], weight, i, count, 2), pad(&copies[1], low, i, count, 2),
              copies[2].data, 0);
    unpad(&copies[2], master, i, count, 4);
}

const fo_kernels KERNELS = {.adam = adam, .accumulate = accumulate, .split = split, .join = join};
