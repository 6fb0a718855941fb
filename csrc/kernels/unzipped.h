/* Two vectors' worth of an array, as its even and its odd elements; see vector.h.
 *
 * In that order 16-bit values are the two halves of a lane. They widen and narrow without shuffles,
 * and one integer operation serves twice as many. */
#ifndef FO_KERNELS_UNZIPPED_H
#define FO_KERNELS_UNZIPPED_H

#include "kernels/format_master.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "an even element is a lane's low half");

#define HIGH_HALF 0xFFFF0000U

INLINE vh load_halves(const void *array, size_t i)
{
    vh halves;
    __builtin_memcpy(&halves, element(array, i, 2), sizeof halves);
    return halves;
}

INLINE void from_halves(vh high, vh low, vf out[2])
{
    out[0] = (vf)((vu)high << 16 | ((vu)low & ~HIGH_HALF));
    out[1] = (vf)(((vu)high & HIGH_HALF) | (vu)low >> 16);
}

INLINE void load_unzipped(fo_dtype dtype, const void *array, size_t i, vf out[2])
{
    if (dtype == FO_BF16) {
        from_halves(load_halves(array, i), (vh){0}, out);
        return;
    }
    out[0] = load(dtype, array, i);
    out[1] = load(dtype, array, i + LANES);
    vec_unzip(out);
}

INLINE void load_master_unzipped(fo_dtype dtype, const void *weight, const int16_t *low, size_t i,
                                 vf out[2])
{
    if (dtype == FO_BF16 && PAIRS_ARE_FAST) { /* As in load_master(), a zero does not borrow. */
        vh high = load_halves(weight, i);
        vh rest = load_halves(low, i);
        rest &= ~((vh)((high & 0x7FFF) == 0) & (vh)(rest > 0x7FFF));
        from_halves(high - (rest >> 15), rest, out);
        return;
    }
    out[0] = load_master(dtype, weight, low, i);
    out[1] = load_master(dtype, weight, low, i + LANES);
    vec_unzip(out);
}

INLINE void store_master_unzipped(fo_dtype dtype, void *weight, int16_t *low, size_t i,
                                  vf master[2])
{
    if (dtype == FO_BF16 && PAIRS_ARE_FAST) {
        vu even = bits_with_quiet_nan(master[0]);
        vu odd = bits_with_quiet_nan(master[1]);
        vh rest = (vh)((even & ~HIGH_HALF) | odd << 16);
        vh high = (vh)(even >> 16 | (odd & HIGH_HALF)) + (rest >> 15);
        __builtin_memcpy(element(weight, i, 2), &high, sizeof high);
        __builtin_memcpy(low + i, &rest, sizeof rest);
        return;
    }
    vec_zip(master);
    store_master(dtype, weight, low, i, master[0]);
    store_master(dtype, weight, low, i + LANES, master[1]);
}

#endif
