/* An fp32 value as a 16-bit high half and a remainder: master weights, and long sums of
 * gradients; see vector.h. */
#ifndef FO_KERNELS_FORMAT_MASTER_H
#define FO_KERNELS_FORMAT_MASTER_H

#include "kernels/format_float.h"

/* The exponent field that fixes an fp16 weight's last place: subnormals share that of 2^-14. */
INLINE vu half_exponent(vf weight)
{
    return vec_max((vu)weight & EXPONENT, (vu){0} + (113U << 23));
}

INLINE vf load_master(fo_dtype dtype, const void *weight, const int16_t *low, size_t i)
{
    vf high = load(dtype, weight, i);
    if (dtype == FO_FP32)
        return high;
    vi rest = vec_load_i16(low + i);
    if (dtype == FO_FP16) { /* `rest` counts 2^-15 of the last place. Subtracting keeps a -0. */
        vf unit = (vf)(half_exponent(high) - (25U << 23));
        return high - CONVERT(-rest, vf) * unit;
    }
    /* A weight zeroed from outside must not borrow from its sign and become a NaN. */
    rest &= ~((high == 0) & (rest < 0));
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
        vu bits = bits_with_quiet_nan(master);
        vec_store_16(element(weight, i, 2), (bits + 0x8000U) >> 16);
        vec_store_16(low + i, bits);
    }
}

/* What store_master() turns into the same halves again. The remainder of a tiny fp16 value can
 * round to exactly half a last place. Beside an odd weight that is a tie which would go to the
 * neighbour, so the value moves one fp32 step towards the weight. */
INLINE vf load_master_reversibly(fo_dtype dtype, const void *weight, const int16_t *low, size_t i)
{
    vf master = load_master(dtype, weight, low, i);
    if (dtype != FO_FP16)
        return master;
    vu high = vec_load_u16(element(weight, i, 2));
    vi rest = vec_load_i16(low + i);
    vu is_tie = (vu)(((rest == 0x4000) | (rest == -0x4000)) & ((high & 1U) != 0));
    vu points_outward = (vu)((vi)(high << 16 ^ (vu)rest) >= 0);
    return (vf)((vu)master + (is_tie & (points_outward | 1U)));
}

#endif
