/* 8-bit moments, in the format that fastoffload.h describes; see vector.h.
 *
 * Levels are the same in every block and only the window moves, so decoding and encoding are
 * integer additions, and a block whose window moves loses nothing that is still inside it. */
#ifndef FO_KERNELS_FORMAT_8BIT_H
#define FO_KERNELS_FORMAT_8BIT_H

#include "kernels/unzipped.h"

#define LEVEL_SHIFT 20
#define TWICE(half) ((half) * 0x10001U)

typedef struct packed_moments {
    uint8_t *first, *second;
    void *scales;
} packed_moments;

/* Unzipped: see unzipped.h. */
typedef struct moments {
    vf m[BLOCK_VECTORS], v[BLOCK_VECTORS];
    vu levels[BLOCK_VECTORS]; /* Of the updated ones, as each format lays them out. */
} moments;

INLINE vu halves_that_are_set(vu x)
{
    if (PAIRS_ARE_FAST)
        return (vu)((vh)x != 0);
    return (x - vec_pair_excess(x, (vu){0} + TWICE(1))) * 0xFFFFU;
}

INLINE packed_moments packed_moments_of(const fo_task *t)
{
    return (packed_moments){t->arrays[FO_STATE], t->arrays[FO_STATE + 1], t->arrays[FO_STATE + 2]};
}

INLINE uint32_t load_scale(packed_moments s, size_t start)
{
    uint32_t scale = 0;
    __builtin_memcpy(&scale, element(s.scales, start / FO_SCALE_COUNT, sizeof scale), sizeof scale);
    return scale;
}

INLINE void store_scale(packed_moments s, size_t start, uint32_t scale)
{
    __builtin_memcpy(element(s.scales, start / FO_SCALE_COUNT, sizeof scale), &scale, sizeof scale);
}

INLINE void load_second_moments(vf out[2], const uint8_t *codes, uint32_t scale)
{
    vu level = (vu)vec_load_u8(codes) + TWICE(scale >> 16);
    from_halves((vh)(level << (LEVEL_SHIFT - 16)), (vh){0}, out);
}

/* A sign and a level are the top bits of a bf16. */
INLINE void load_moments(moments *out, packed_moments s, size_t start)
{
    const uint32_t scale = load_scale(s, start);
    for (size_t k = 0; k < BLOCK_VECTORS; k += 2) {
        vu code = (vu)vec_load_u8(s.first + start + k * LANES);
        vu size = code & TWICE(0x7F);
        vu level = (size + TWICE(scale & 0xFFFF)) & halves_that_are_set(size);
        vu signs = code << 8 & TWICE(0x8000);
        from_halves((vh)(level << (LEVEL_SHIFT - 16) | signs), (vh){0}, &out->m[k]);
        load_second_moments(&out->v[k], s.second + start + k * LANES, scale);
    }
}

/* The levels of both moments, the second's in the high half, as in a scale. With beta2 = 0.999 a
 * step moves the second moment by a hundredth of a level, so rounding to nearest would freeze it.
 * The high half of `random` is the second's fraction of a level, and the XOR of its halves the
 * first's. A NaN's payload differs between instruction sets, and is dropped. */
INLINE vu levels_of(vf m, vf v, vu random)
{
    const uint32_t fraction = 0xFFFFU << (LEVEL_SHIFT - 16);
    vu upper = random >> (32 - LEVEL_SHIFT);
    vu first = ((vu)m & MAGNITUDE) + ((random << (LEVEL_SHIFT - 16) ^ upper) & fraction);
    vu second = ((vu)v & MAGNITUDE) + (upper & fraction);
    vu levels = first >> LEVEL_SHIFT | ((second >> (LEVEL_SHIFT - 16)) & 0xFFFF0000U);
    return levels - vec_pair_excess(levels, (vu){0} + TWICE(QUIET_NAN >> LEVEL_SHIFT));
}

INLINE vu codes_of(const moments *in, size_t k, vu offsets)
{
    vu is_negative = (vu)((vi)in->m[k] <= (int32_t)(EXPONENT | ~MAGNITUDE)); /* And no NaN. */
    return vec_pair_excess(in->levels[k], offsets) | (is_negative & 0x80U);
}

INLINE void store_moments(const moments *in, packed_moments s, size_t start)
{
    const vu top_codes = (vu){0} + (127U | 255U << 16);
    vu largest = in->levels[0];
    for (size_t k = 1; k < BLOCK_VECTORS; k++)
        largest = vec_pair_max(largest, in->levels[k]);
    vu offsets = vec_pair_excess(vec_pair_largest(largest), top_codes);
    for (size_t k = 0; k < BLOCK_VECTORS; k += 2) {
        vu codes = codes_of(in, k, offsets) | codes_of(in, k + 1, offsets) << 8;
        vec_store_16(s.first + start + k * LANES, codes);
        vec_store_16(s.second + start + k * LANES, codes >> 16);
    }
    store_scale(s, start, offsets[0]);
}

#endif
