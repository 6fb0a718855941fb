/* The CPU's loop around a unit, and the table of kernels for one instruction set; see vector.h. */
#include <string.h>

#include "base/util.h"
#include "kernels/kernels.h"
#include "kernels/unit.h"

#define PREFETCH_COUNT 512
#define INTO_L2 2 /* It can have more misses in flight than L1. */

/* Element i is always added to sum i % FO_SUM_COUNT, whatever the vector width. */
typedef union line_sums {
    vd vectors[LINE_VECTORS][2];
    double scalars[FO_SUM_COUNT];
} line_sums;

_Static_assert(LINE_COUNT == FO_SUM_COUNT, "a line adds one element to each sum");

INLINE void run_and_sum(fo_dtype dtype, unsigned kernel, const fo_task *t, size_t start,
                        line_sums *sums)
{
    vf summed[LINE_VECTORS];
    run_unit(dtype, kernel, has_low(kernel, t), t, start, summed);
    if (!fo_kernel_sums(kernel))
        return;
#pragma GCC unroll 8
    for (size_t k = 0; k < LINE_VECTORS; k++) {
        vd wide[2];
        vec_widen(summed[k], wide);
        sums->vectors[k][0] += wide[0] * wide[0];
        sums->vectors[k][1] += wide[1] * wide[1];
    }
}

/* An update has more streams than the hardware prefetcher follows across page boundaries. */
INLINE void prefetch(fo_dtype dtype, unsigned kernel, const fo_task *t, size_t start)
{
    FOR_EACH_ARRAY(a) {
        use of = use_of(dtype, kernel, a);
        if (!of.reads || of.item_count == FO_SCALE_COUNT || (a == FO_LOW && !has_low(kernel, t)))
            continue;
        const char *from = element(t->arrays[a], start / of.item_count, of.item_nbytes);
        for (size_t k = 0; k < unit_count(kernel) / of.item_count * of.item_nbytes; k += 64)
            __builtin_prefetch(from + k, 0, INTO_L2);
    }
}

/* Over the task's whole units. */
INLINE void loop_typed(fo_dtype dtype, unsigned kernel, const fo_task *t, line_sums *out)
{
    if (dtype == FO_FP32 && kernel >= FO_KERNEL_START_CARRY && kernel <= FO_KERNEL_JOIN)
        return; /* It has no halves. */
    const size_t unit = unit_count(kernel);
    line_sums sums = *out;
    for (size_t i = 0; i + unit <= t->count; i += unit) {
        if (kernel >= FO_KERNEL_RULES && i + PREFETCH_COUNT + unit <= t->count)
            prefetch(dtype, kernel, t, i + PREFETCH_COUNT);
        run_and_sum(dtype, kernel, t, i, &sums);
    }
    *out = sums;
}

typedef void loop_fn(fo_task task, line_sums *sums);

/* The last, partial unit runs on zero-padded copies. */
static TARGET void run_tail(unsigned kernel, loop_fn *loop, const fo_task *t, size_t start,
                            line_sums *sums)
{
    float copies[FO_ARRAY_COUNT][BLOCK_COUNT] = {0};
    fo_task tail = *t;
    tail.count = unit_count(kernel);
    tail.first_index += start;
    for (size_t a = 0; a < FO_ARRAY_COUNT; a++) {
        use of = use_of(t->dtype, kernel, a);
        tail.arrays[a] = t->arrays[a] ? copies[a] : NULL;
        if (of.reads && t->arrays[a])
            memcpy(copies[a], element(t->arrays[a], start / of.item_count, of.item_nbytes),
                   fo_div_up(t->count - start, of.item_count) * of.item_nbytes);
    }
    loop(tail, sums);
    for (size_t a = 0; a < FO_ARRAY_COUNT; a++) {
        use of = use_of(t->dtype, kernel, a);
        if (of.writes && t->arrays[a])
            memcpy(element(t->arrays[a], start / of.item_count, of.item_nbytes), copies[a],
                   fo_div_up(t->count - start, of.item_count) * of.item_nbytes);
    }
}

static TARGET __attribute__((noinline)) double run(unsigned kernel, loop_fn *loop, const fo_task *t)
{
    line_sums sums = {0};
    loop(*t, &sums);
    size_t rest = t->count % unit_count(kernel);
    if (rest)
        run_tail(kernel, loop, t, t->count - rest, &sums);
    double total = 0;
    for (size_t k = 0; k < FO_SUM_COUNT; k++)
        total += sums.scalars[k];
    return total;
}

#define DEFINE(name)                                                                               \
    static TARGET __attribute__((noinline)) void loop_##name(fo_task task, line_sums *sums)        \
    {                                                                                              \
        SPECIALISE(task.dtype, loop_typed, KERNEL_##name, &task, sums);                            \
    }                                                                                              \
    static double run_##name(fo_task task)                                                         \
    {                                                                                              \
        return run(KERNEL_##name, loop_##name, &task);                                             \
    }
#define LIST(name) run_##name,

FO_KERNELS(DEFINE)

const fo_kernel KERNELS[] = {FO_KERNELS(LIST)};
