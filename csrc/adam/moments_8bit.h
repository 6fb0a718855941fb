/* 8-bit moments, in the format that fastoffload.h describes; see vector.h.
 *
 * Levels are the same in every block and only the window moves, so decoding and encoding are
 * integer additions, and a block whose window moves loses nothing that is still inside it. */
#ifndef FO_ADAM_MOMENTS_8BIT_H
#define FO_ADAM_MOMENTS_8BIT_H

#include "adam/formats.h"

#define BLOCK_VECTORS (FO_SCALE_COUNT / LANES)
#define LEVEL_SHIFT 20

typedef struct moments {
    vf m[BLOCK_VECTORS], v[BLOCK_VECTORS];
} moments;

INLINE void load_moments(moments *out, const fo_adam_span *s, size_t start)
{
    uint32_t scale = 0;
    memcpy(&scale, element(s->scales, start / FO_SCALE_COUNT, sizeof scale), sizeof scale);
    for (size_t k = 0; k < BLOCK_VECTORS; k++) {
        vu code = vec_load_u8(s->exp_avg_8bit + start + k * LANES);
        vu size = code & 0x7FU;
        vu level = (size + (scale & 0xFFFFU)) & (vu)(size != 0);
        out->m[k] = (vf)(level << LEVEL_SHIFT | (code & 0x80U) << 24);
        code = vec_load_u8(s->exp_avg_sq_8bit + start + k * LANES);
        out->v[k] = (vf)((code + (scale >> 16)) << LEVEL_SHIFT);
    }
}

/* With beta2 = 0.999 a step moves the second moment by a hundredth of a level, so rounding to
 * nearest would freeze it. It is rounded at random instead, by a hash of index and step. An evenly
 * spread sequence would be less noisy but is biased: it correlates with the levels it has chosen.
 */
INLINE vu noise(uint32_t index, uint32_t step)
{
    vu bits;
    for (uint32_t lane = 0; lane < LANES; lane++)
        bits[lane] = lane * 0xC13FA9A9U;
    bits += index * 0xC13FA9A9U + step * 0x9E3779B9U;
    bits = (bits ^ (bits >> 15)) * 0x2C1B3C6DU;
    return bits ^ (bits >> 16);
}

/* `fraction` has 16 bits. A NaN's payload differs between instruction sets, and is dropped. */
INLINE vi level_of(vf value, vu fraction)
{
    vu magnitude = bits_with_quiet_nan(value) & MAGNITUDE;
    return (vi)((magnitude + (fraction << (LEVEL_SHIFT - 16))) >> LEVEL_SHIFT);
}

INLINE void store_moments(const moments *in, const fo_adam_span *s, size_t start, uint32_t step)
{
    enum { TOP_M = 127, TOP_V = 255 };
    vi m[BLOCK_VECTORS];
    vi v[BLOCK_VECTORS];
    vi largest_m = (vi){0} + TOP_M;
    vi largest_v = (vi){0} + TOP_V;
    for (size_t k = 0; k < BLOCK_VECTORS; k++) {
        vu random = noise((uint32_t)(s->first_index + start + k * LANES), step);
        m[k] = level_of(in->m[k], random & 0xFFFFU);
        v[k] = level_of(in->v[k], random >> 16);
        largest_m = vec_max(largest_m, m[k]);
        largest_v = vec_max(largest_v, v[k]);
    }
    int32_t m_offset = vec_largest(largest_m) - TOP_M;
    int32_t v_offset = vec_largest(largest_v) - TOP_V;
    for (size_t k = 0; k < BLOCK_VECTORS; k++) {
        vu sign = (bits_with_quiet_nan(in->m[k]) >> 24) & 0x80U;
        vec_store_8(s->exp_avg_8bit + start + k * LANES,
                    (vu)vec_max(m[k] - m_offset, (vi){0}) | sign);
        vec_store_8(s->exp_avg_sq_8bit + start + k * LANES, (vu)vec_max(v[k] - v_offset, (vi){0}));
    }
    uint32_t scale = (uint32_t)m_offset | (uint32_t)v_offset << 16;
    memcpy(element(s->scales, start / FO_SCALE_COUNT, sizeof scale), &scale, sizeof scale);
}

#endif
