/* The only copy of the arithmetic; see vector.h. Every operation is a single IEEE operation in a
 * fixed order (the build turns contraction off), so all instruction sets give the same bits. */
#include <string.h>

#include "adam/kernels.h"

#define EXPONENT 0x7F800000U
#define MAGNITUDE 0x7FFFFFFFU
#define LINE_COUNT 32 /* Elements in a cache line of a 16-bit array: the unit of every loop. */
#ifndef PREFETCH_COUNT
#define PREFETCH_COUNT 512
#endif
#ifndef PREFETCH_HINT
#define PREFETCH_HINT 2
#endif

/* Call `fn` with its dtype as a constant, so that each gets a loop of its own. */
#define SPECIALISE(dtype, fn, ...)                                                                 \
    ((dtype) == FO_FP32   ? fn(FO_FP32, __VA_ARGS__)                                               \
     : (dtype) == FO_FP16 ? fn(FO_FP16, __VA_ARGS__)                                               \
                          : fn(FO_BF16, __VA_ARGS__))

INLINE void *element(const void *array, size_t index, size_t size)
{
    return (char *)array + index * size;
}

INLINE vf load(fo_dtype dtype, const void *array, size_t i)
{
    const void *at = element(array, i, fo_dtype_size(dtype));
    if (dtype == FO_FP16)
        return vec_load_half(at);
    if (dtype == FO_BF16)
        return (vf)(vec_load_u16(at) << 16);
    vf value;
    memcpy(&value, at, sizeof value);
    return value;
}

/* Rounding a NaN's bits could carry into the sign and leave a zero. */
INLINE vu bits_for_bf16(vf value)
{
    vu is_nan = (vu)((vi)((vu)value & MAGNITUDE) > (int32_t)EXPONENT);
    return ((vu)value & ~is_nan) | (is_nan & 0x7FC00000U);
}

/* Round to nearest even, as torch does, and return what was stored. */
INLINE vf store(fo_dtype dtype, void *array, size_t i, vf value)
{
    void *at = element(array, i, fo_dtype_size(dtype));
    if (dtype == FO_FP16)
        return vec_store_half(at, value);
    if (dtype == FO_BF16) {
        vu bits = bits_for_bf16(value);
        bits = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
        vec_store_16(at, bits);
        return (vf)(bits << 16);
    }
    memcpy(at, &value, sizeof value);
    return value;
}

/* The exponent field that fixes an fp16 weight's last place: subnormals share that of 2^-14. */
INLINE vu half_exponent(vf weight)
{
    vu exponent = (vu)weight & EXPONENT;
    vu is_subnormal = (vu)((vi)exponent < (113 << 23));
    return (exponent & ~is_subnormal) | (is_subnormal & (113U << 23));
}

INLINE vf load_master(fo_dtype dtype, const void *weight, const int16_t *low, size_t i)
{
    vf high = load(dtype, weight, i);
    if (dtype == FO_FP32)
        return high;
    vi rest = vec_load_i16(low + i);
    if (dtype == FO_FP16) { /* `rest` counts 2^-15 of the last place. Subtracting keeps a -0. */
        vf unit = (vf)(half_exponent(high) - (25U << 23));
        return high - __builtin_convertvector(-rest, vf) * unit;
    }
    /* A weight zeroed from outside must not borrow from its sign and become a NaN. */
    rest &= ~((((vu)high & MAGNITUDE) == 0) & (rest < 0));
    return (vf)((vu)high + (vu)rest);
}

INLINE void store_master(fo_dtype dtype, void *weight, int16_t *low, size_t i, vf master)
{
    if (dtype == FO_FP32) {
        store(dtype, weight, i, master);
    } else if (dtype == FO_FP16) {
        vf high = store(dtype, weight, i, master);
        vu exponent = half_exponent(high);
        vf units = (master - high) * (vf)((279U << 23) - exponent);
        vu is_finite = (vu)(exponent != EXPONENT);
        vec_store_16(low + i, (vu)vec_round((vf)((vu)units & is_finite)));
    } else {
        vu bits = bits_for_bf16(master);
        vec_store_16(element(weight, i, 2), (bits + 0x8000U) >> 16);
        vec_store_16(low + i, bits);
    }
}

/* The last, partial line of a loop runs on zero-padded copies. */
typedef struct padded {
    float data[LINE_COUNT];
} padded;

INLINE void *pad(padded *copy, const void *array, size_t start, size_t count, size_t size)
{
    if (!array)
        return NULL;
    *copy = (padded){0};
    return memcpy(copy->data, element(array, start, size), (count - start) * size);
}

INLINE void unpad(const padded *copy, void *array, size_t start, size_t count, size_t size)
{
    if (array)
        memcpy(element(array, start, size), copy->data, (count - start) * size);
}

/* Five streams are more than the hardware prefetcher follows across page boundaries. */
INLINE void prefetch_line(const void *array, size_t i, size_t size)
{
    for (size_t offset = 0; offset < LINE_COUNT * size; offset += 64)
        __builtin_prefetch((char *)element(array, i, size) + offset, 0, PREFETCH_HINT);
}

/* Three short loops, not one long one: a single chain from load through division to store is more
 * than the CPU can overlap with the next. */
INLINE void adam_line(fo_dtype dtype, const fo_adam_coef *c, const fo_adam_span *s, size_t start)
{
    vf p[LINE_COUNT / LANES];
    for (size_t k = 0; k < LINE_COUNT / LANES; k++)
        p[k] = load_master(dtype, s->weight, s->low, start + k * LANES);
    for (size_t k = 0; k < LINE_COUNT / LANES; k++) {
        size_t i = start + k * LANES;
        vf g = load(dtype, s->grad, i) * c->grad_scale;
        vf m = load(FO_FP32, s->exp_avg, i);
        vf v = load(FO_FP32, s->exp_avg_sq, i);
        if (c->l2 != 0)
            g = g + p[k] * c->l2;
        m = m + (g - m) * c->one_minus_beta1;
        v = v * c->beta2 + g * c->one_minus_beta2 * g;
        p[k] = p[k] * c->decay - m / (vec_sqrt(v) * c->inv_sqrt_bias2 + c->eps) * c->step_size;
        store(FO_FP32, s->exp_avg, i, m);
        store(FO_FP32, s->exp_avg_sq, i, v);
    }
    for (size_t k = 0; k < LINE_COUNT / LANES; k++)
        store_master(dtype, s->weight, s->low, start + k * LANES, p[k]);
}

INLINE void adam_typed(fo_dtype dtype, const fo_adam_coef *coef, const fo_adam_span *s)
{
    const size_t size = fo_dtype_size(dtype);
    size_t i = 0;
    for (; i + LINE_COUNT <= s->count; i += LINE_COUNT) {
        size_t ahead = i + PREFETCH_COUNT;
        if (PREFETCH_COUNT && ahead + LINE_COUNT <= s->count) {
            prefetch_line(s->weight, ahead, size);
            prefetch_line(s->grad, ahead, size);
            prefetch_line(s->exp_avg, ahead, 4);
            prefetch_line(s->exp_avg_sq, ahead, 4);
            if (dtype != FO_FP32)
                prefetch_line(s->low, ahead, 2);
        }
        adam_line(dtype, coef, s, i);
    }
    if (i == s->count)
        return;
    int16_t *low = dtype == FO_FP32 ? NULL : s->low;
    padded copies[5];
    fo_adam_span tail = {.weight = pad(&copies[0], s->weight, i, s->count, size),
                         .low = pad(&copies[1], low, i, s->count, 2),
                         .exp_avg = pad(&copies[2], s->exp_avg, i, s->count, 4),
                         .exp_avg_sq = pad(&copies[3], s->exp_avg_sq, i, s->count, 4),
                         .grad = pad(&copies[4], s->grad, i, s->count, size)};
    adam_line(dtype, coef, &tail, 0);
    unpad(&copies[0], s->weight, i, s->count, size);
    unpad(&copies[1], low, i, s->count, 2);
    unpad(&copies[2], s->exp_avg, i, s->count, 4);
    unpad(&copies[3], s->exp_avg_sq, i, s->count, 4);
}

static TARGET void adam(fo_adam_coef coef, fo_adam_span span)
{
    SPECIALISE(span.dtype, adam_typed, &coef, &span);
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
