/* A 16-bit weight that has no low half; see vector.h.
 *
 * Most steps are far below its last place, so rounding to nearest would undo them. It goes to one
 * of its two neighbours at random instead, with the odds that make it right on average. */
#ifndef FO_KERNELS_FORMAT_ROUNDED_H
#define FO_KERNELS_FORMAT_ROUNDED_H

#include "kernels/unzipped.h"

/* Bits whose high half is the bf16. A NaN's could carry into the sign, and are left. */
INLINE vu bf16_at_random(vf value, vu random)
{
    return (vu)value + (random >> 16 & (vu)(value == value));
}

/* A value that fp16 holds exactly, unless it overflows. Subnormals are lifted by 2^-14 meanwhile,
 * which puts their last place at the same bit as all others have it. */
INLINE vf fp16_at_random(vf value, vu random)
{
    const uint32_t least_normal = 113U << 23;
    vu size = (vu)value & MAGNITUDE;
    vf lift = (vf)((vu)((vi)size < (int32_t)least_normal) & least_normal);
    vu lifted = vec_min((vu)((vf)size + lift), (vu){0} + QUIET_NAN);
    vf rounded = (vf)((lifted + (random >> 19)) & ~0x1FFFU) - lift;
    return (vf)((vu)rounded | ((vu)value & ~MAGNITUDE));
}

INLINE void store_at_random(fo_dtype dtype, void *weight, size_t i, vf value, vu random)
{
    if (dtype == FO_FP16)
        store(dtype, weight, i, fp16_at_random(value, random));
    else
        vec_store_16(element(weight, i, 2), bf16_at_random(value, random) >> 16);
}

INLINE void store_unzipped_at_random(fo_dtype dtype, void *weight, size_t i, const vf value[2],
                                     const vu random[2])
{
    if (dtype == FO_FP16) {
        vf rounded[2] = {fp16_at_random(value[0], random[0]), fp16_at_random(value[1], random[1])};
        vec_zip(rounded);
        store(dtype, weight, i, rounded[0]);
        store(dtype, weight, i + LANES, rounded[1]);
        return;
    }
    vu both = bf16_at_random(value[0], random[0]) >> 16 |
              (bf16_at_random(value[1], random[1]) & HIGH_HALF);
    __builtin_memcpy(element(weight, i, 2), &both, sizeof both);
}

#endif
