/* Generic vectors only: the compiler maps them to SSE2, NEON or scalar code. */
#include <math.h>
#include <string.h>

#define LANES 4
#define TARGET
#define KERNELS fo_kernels_portable
#include "kernels/vector.h"

typedef uint8_t vu8 __attribute__((vector_size(LANES * 2)));
typedef uint16_t vu16 __attribute__((vector_size(LANES * 2)));

INLINE vu choose(vi condition, vu yes, vu no)
{
    return (yes & (vu)condition) | (no & ~(vu)condition);
}

INLINE vf vec_sqrt(vf x)
{
    return (vf){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
}

/* pre: |x| < 2^22. Floats next to 1.5 * 2^23 are whole numbers, so the addition rounds. */
INLINE vi vec_round(vf x)
{
    return (vi)(x + 0x1.8p23F) - 0x4B400000;
}

INLINE void vec_widen(vf x, vd out[2])
{
    out[0] = (vd){x[0], x[1]};
    out[1] = (vd){x[2], x[3]};
}

INLINE vu vec_pair_max(vu a, vu b)
{
    return choose((vi)((vh)a > (vh)b), a, b);
}

INLINE vu vec_pair_excess(vu a, vu b)
{
    return vec_pair_max(a, b) - b;
}

INLINE vu vec_pair_largest(vu x)
{
    x = vec_pair_max(x, (vu){x[2], x[3], x[0], x[1]});
    return vec_pair_max(x, (vu){x[1], x[0], x[3], x[2]});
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

INLINE vh vec_load_u8(const void *at)
{
    vu8 narrow;
    memcpy(&narrow, at, sizeof narrow);
    return CONVERT(narrow, vh);
}

INLINE vu vec_load_u16(const void *at)
{
    vu16 narrow;
    memcpy(&narrow, at, sizeof narrow);
    return CONVERT(narrow, vu);
}

INLINE vi vec_load_i16(const void *at)
{
    return (vi)(vec_load_u16(at) << 16) >> 16;
}

INLINE void vec_store_16(void *at, vu x)
{
    vu16 narrow = CONVERT(x, vu16);
    memcpy(at, &narrow, sizeof narrow);
}

INLINE vf half_to_float(vu half)
{
    vi magnitude = (vi)(half & 0x7FFFU);
    vu shifted = (vu)magnitude << 13;
    vu subnormal = (vu)(CONVERT(magnitude, vf) * 0x1p-24F);
    vu bits = choose(magnitude < 0x0400, subnormal, shifted + (112U << 23));
    bits = choose(magnitude >= 0x7C00, shifted | 0x7F800000U, bits);
    return (vf)(bits | ((half & 0x8000U) << 16));
}

INLINE vf vec_load_half(const void *at)
{
    return half_to_float(vec_load_u16(at));
}

INLINE vf vec_store_half(void *at, vf x)
{
    const vu infinity = {0x7C00, 0x7C00, 0x7C00, 0x7C00};
    vu magnitude = (vu)x & 0x7FFFFFFFU;
    vu normal = (magnitude - (112U << 23) + 0x0FFFU + ((magnitude >> 13) & 1U)) >> 13;
    /* The last place of 0.5 is 2^-24, that of an fp16 subnormal, so the addition rounds. */
    vu subnormal = (vu)((vf)magnitude + 0.5F) - 0x3F000000U;
    vu half = choose((vi)magnitude < (113 << 23), subnormal, normal);
    half = choose((vi)magnitude >= (143 << 23), infinity, half);
    half = choose((vi)magnitude > 0x7F800000, ((magnitude >> 13) & 0x03FFU) | 0x7E00U, half);
    half |= ((vu)x >> 16) & 0x8000U;
    vec_store_16(at, half);
    return half_to_float(half);
}

#include "kernels/body.h"
