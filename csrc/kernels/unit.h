/* What each kernel does to one unit of elements, and which arrays it touches; see vector.h.
 *
 * This and the headers that it includes are the only copy of the arithmetic. Every operation is a
 * single IEEE operation in a fixed order (the build turns contraction off), so all processors give
 * the same bits. `kernel` and `dtype` are constants wherever these functions are inlined. */
#ifndef FO_KERNELS_UNIT_H
#define FO_KERNELS_UNIT_H

#include "kernels/format_master.h"
#include "kernels/format_rounded.h"
#include "kernels/noise.h"
#include "kernels/rules.h"
#include "kernels/unzipped.h"

#define KERNEL_NUMBER(name) KERNEL_##name,
enum { FO_KERNELS(KERNEL_NUMBER) };
_Static_assert(KERNEL_join + 1 == FO_KERNEL_RULES, "FO_KERNELS follows the enum in task.h");

/* Call `fn` with its dtype as a constant, so that each gets code of its own. */
#define SPECIALISE(dtype, fn, ...)                                                                 \
    ((dtype) == FO_FP32   ? fn(FO_FP32, __VA_ARGS__)                                               \
     : (dtype) == FO_FP16 ? fn(FO_FP16, __VA_ARGS__)                                               \
                          : fn(FO_BF16, __VA_ARGS__))

#define FOR_EACH_ARRAY(a) _Pragma("GCC unroll 8") for (size_t a = 0; (a) < FO_ARRAY_COUNT; (a)++)

/* A kernel's use of one array. */
typedef struct use {
    size_t item_nbytes, item_count; /* As in fo_state. */
    bool reads, writes;
} use;

INLINE fo_state state_of(unsigned kernel, size_t index)
{
#define RULE_STATE(name)                                                                           \
    if (kernel == KERNEL_##name)                                                                   \
        return name##_rule.state[index];
    FO_RULES(RULE_STATE)
    return (fo_state){0};
}

INLINE use use_of(fo_dtype dtype, unsigned kernel, size_t array)
{
    if (array >= FO_STATE) {
        fo_state state = state_of(kernel, array - FO_STATE);
        bool exists = state.item_count > 0;
        return (use){state.item_nbytes, exists ? state.item_count : 1, exists, exists};
    }
    const size_t size = fo_dtype_size(dtype);
    const bool is_split = fo_dtype_is_split(dtype);
    if (kernel >= FO_KERNEL_RULES) {
        bool is_master = array == FO_WEIGHT || (array == FO_LOW && is_split);
        return (use){size, 1, is_master || array == FO_GRAD, is_master};
    }
    if (kernel >= FO_KERNEL_SPLIT) {
        bool splits = kernel == FO_KERNEL_SPLIT;
        if (array == FO_MASTER)
            return (use){sizeof(float), 1, splits, !splits};
        bool is_half = array == FO_WEIGHT || (array == FO_LOW && is_split);
        return (use){size, 1, is_half && !splits, is_half && splits};
    }
    if (array == FO_GRAD)
        return (use){size, 1, kernel != FO_KERNEL_REPLACE, kernel != FO_KERNEL_MEASURE};
    if (array == FO_CARRY && is_split)
        return (use){size, 1, kernel == FO_KERNEL_CARRY, kernel >= FO_KERNEL_START_CARRY};
    return (use){size, 1, array == FO_ADDEND && kernel != FO_KERNEL_MEASURE, false};
}

INLINE bool works_by_block(unsigned kernel)
{
    bool found = false;
    FOR_EACH_ARRAY(a)
        found |= use_of(FO_FP32, kernel, a).item_count == FO_SCALE_COUNT;
    return found;
}

INLINE size_t unit_count(unsigned kernel)
{
    return works_by_block(kernel) ? BLOCK_COUNT : LINE_COUNT;
}

/* Returns the gradient as it is stored, without its carry. */
INLINE vf sum_lanes(fo_dtype dtype, unsigned kernel, const fo_task *t, size_t i)
{
    void *grad = t->arrays[FO_GRAD];
    if (kernel == FO_KERNEL_MEASURE)
        return load(dtype, grad, i);
    vf addend = load(dtype, t->arrays[FO_ADDEND], i);
    if (kernel == FO_KERNEL_REPLACE)
        return store(dtype, grad, i, addend);
    if (kernel == FO_KERNEL_ADD)
        return store(dtype, grad, i, load(dtype, grad, i) + addend);
    int16_t *carry = t->arrays[FO_CARRY];
    vf sum = kernel == FO_KERNEL_CARRY ? load_master(dtype, grad, carry, i) : load(dtype, grad, i);
    store_master(dtype, grad, carry, i, sum + addend);
    return load(dtype, grad, i);
}

/* An update may do without the low half. That is decided at run time, which is cheaper than twice
 * as many kernels. */
INLINE bool has_low(unsigned kernel, const fo_task *t)
{
    return kernel < FO_KERNEL_RULES || t->arrays[FO_LOW];
}

INLINE void load_weights(fo_dtype dtype, unsigned kernel, bool is_master, const fo_task *t,
                         size_t start, vf *p)
{
    const void *weight = t->arrays[FO_WEIGHT];
    const int16_t *low = t->arrays[FO_LOW];
    if (works_by_block(kernel) && is_master)
        for (size_t k = 0; k < BLOCK_VECTORS; k += 2)
            load_master_unzipped(dtype, weight, low, start + k * LANES, &p[k]);
    else if (works_by_block(kernel))
        for (size_t k = 0; k < BLOCK_VECTORS; k += 2)
            load_unzipped(dtype, weight, start + k * LANES, &p[k]);
    else if (is_master)
        for (size_t k = 0; k < LINE_VECTORS; k++)
            p[k] = load_master(dtype, weight, low, start + k * LANES);
    else
        for (size_t k = 0; k < LINE_VECTORS; k++)
            p[k] = load(dtype, weight, start + k * LANES);
}

INLINE void store_weights(fo_dtype dtype, unsigned kernel, bool is_master, const fo_task *t,
                          size_t start, vf *p)
{
    void *weight = t->arrays[FO_WEIGHT];
    int16_t *low = t->arrays[FO_LOW];
    if (works_by_block(kernel) && is_master)
        for (size_t k = 0; k < BLOCK_VECTORS; k += 2)
            store_master_unzipped(dtype, weight, low, start + k * LANES, &p[k]);
    else if (works_by_block(kernel))
        for (size_t k = 0, i = start; k < BLOCK_VECTORS; k += 2, i += 2 * LANES) {
            const vu random[2] = {noise(t, i, 2, FOR_WEIGHTS), noise(t, i + 1, 2, FOR_WEIGHTS)};
            store_unzipped_at_random(dtype, weight, i, &p[k], random);
        }
    else if (is_master)
        for (size_t k = 0; k < LINE_VECTORS; k++)
            store_master(dtype, weight, low, start + k * LANES, p[k]);
    else
        for (size_t k = 0, i = start; k < LINE_VECTORS; k++, i += LANES)
            store_at_random(dtype, weight, i, p[k], noise(t, i, 1, FOR_WEIGHTS));
}

/* Several short loops, not one long one: a single chain from load through division to store is
 * more than the CPU can overlap with the next. */
INLINE void update_unit(fo_dtype dtype, unsigned kernel, bool is_master, const fo_task *t,
                        size_t start)
{
    vf p[BLOCK_VECTORS];
    load_weights(dtype, kernel, is_master, t, start, p);
#define RULE_UPDATE(name)                                                                          \
    if (kernel == KERNEL_##name)                                                                   \
        name##_update(dtype, t, start, p);
    FO_RULES(RULE_UPDATE)
    store_weights(dtype, kernel, is_master, t, start, p);
}

/* A gradient's kernel leaves its LINE_VECTORS results in `summed`. */
INLINE void run_unit(fo_dtype dtype, unsigned kernel, bool with_low, const fo_task *t, size_t start,
                     vf *summed)
{
    if (kernel >= FO_KERNEL_RULES) {
        update_unit(dtype, kernel, with_low || dtype == FO_FP32, t, start);
        return;
    }
    void *const *arrays = t->arrays;
#pragma GCC unroll 8
    for (size_t k = 0; k < LINE_VECTORS; k++) {
        size_t i = start + k * LANES;
        if (kernel == FO_KERNEL_SPLIT)
            store_master(dtype, arrays[FO_WEIGHT], arrays[FO_LOW], i,
                         load(FO_FP32, arrays[FO_MASTER], i));
        else if (kernel == FO_KERNEL_JOIN)
            store(FO_FP32, arrays[FO_MASTER], i,
                  load_master_reversibly(dtype, arrays[FO_WEIGHT], arrays[FO_LOW], i));
        else
            summed[k] = sum_lanes(dtype, kernel, t, i);
    }
}

#endif
