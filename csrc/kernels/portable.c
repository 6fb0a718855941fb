/* Generic vectors only: the compiler maps them to SSE2, NEON or scalar code. */
#define LANES 4
#define TARGET
#define KERNELS fo_kernels_portable
#include "kernels/generic.h"

INLINE vu choose(vi condition, vu yes, vu no)
{
    return (yes & (vu)condition) | (no & ~(vu)condition);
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

INLINE vu vec_largest(vu x)
{
    return largest_of_four(x);
}

typedef uint8_t vu8 __attribute__((vector_size(LANES * 2)));

INLINE vh vec_load_u8(const void *at)
{
    vu8 narrow;
    __builtin_memcpy(&narrow, at, sizeof narrow);
    return CONVERT(narrow, vh);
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
