/* The operations of vector.h that plain C has for any processor, with four lanes. */
#ifndef FO_KERNELS_GENERIC_H
#define FO_KERNELS_GENERIC_H

#include "kernels/vector.h"

typedef uint16_t vu16 __attribute__((vector_size(LANES * 2)));

INLINE vf vec_sqrt(vf x)
{
    return (vf){__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]),
                __builtin_sqrtf(x[3])};
}

/* pre: |x| < 2^22. Floats next to 1.5 * 2^23 are whole numbers, so the addition rounds. */
INLINE vi vec_round(vf x)
{
    return (vi)(x + 0x1.8p23F) - 0x4B400000;
}

INLINE vu vec_min(vu a, vu b)
{
    vu is_less = (vu)(a < b);
    return (a & is_less) | (b & ~is_less);
}

INLINE vu vec_max(vu a, vu b)
{
    vu is_more = (vu)(a > b);
    return (a & is_more) | (b & ~is_more);
}

INLINE vu largest_of_four(vu x)
{
    x = vec_max(x, (vu){x[2], x[3], x[0], x[1]});
    return vec_max(x, (vu){x[1], x[0], x[3], x[2]});
}

INLINE void vec_widen(vf x, vd out[2])
{
    out[0] = (vd){x[0], x[1]};
    out[1] = (vd){x[2], x[3]};
}

INLINE void vec_unzip(vf x[2])
{
    vf first = x[0];
    x[0] = (vf){first[0], first[2], x[1][0], x[1][2]};
    x[1] = (vf){first[1], first[3], x[1][1], x[1][3]};
}

INLINE void vec_zip(vf x[2])
{
    vf even = x[0];
    x[0] = (vf){even[0], x[1][0], even[1], x[1][1]};
    x[1] = (vf){even[2], x[1][2], even[3], x[1][3]};
}

INLINE vu vec_load_8(const void *at)
{
    uint32_t bytes = 0;
    __builtin_memcpy(&bytes, at, sizeof bytes);
    return (vu){bytes, bytes >> 8, bytes >> 16, bytes >> 24} & 0xFFU;
}

/* pre: each lane is below 2^8. */
INLINE void vec_store_8(void *at, vu x)
{
    uint32_t bytes = x[0] | x[1] << 8 | x[2] << 16 | x[3] << 24;
    __builtin_memcpy(at, &bytes, sizeof bytes);
}

INLINE vu vec_load_u16(const void *at)
{
    vu16 narrow;
    __builtin_memcpy(&narrow, at, sizeof narrow);
    return CONVERT(narrow, vu);
}

INLINE vi vec_load_i16(const void *at)
{
    return (vi)(vec_load_u16(at) << 16) >> 16;
}

INLINE void vec_store_16(void *at, vu x)
{
    vu16 narrow = CONVERT(x, vu16);
    __builtin_memcpy(at, &narrow, sizeof narrow);
}

#endif
