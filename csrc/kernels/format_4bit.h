/* A 4-bit first moment and an 8-bit second, in the format that fastoffload.h describes; see
 * vector.h.
 *
 * The first moments of a block span many octaves, but their ratios to the roots of the second,
 * which are Adam's steps, span few. So it is the ratios that get even levels. A power of two stands
 * in for each root, which spares a division and rounds nothing. */
#ifndef FO_KERNELS_FORMAT_4BIT_H
#define FO_KERNELS_FORMAT_4BIT_H

#include "kernels/format_8bit.h"

#define TOP_CODE 7
#define LEAST_RATIO (96U << 23) /* 2^-31, of a block's largest. Smaller ones die out. */
#define HUGE_RATIO (191U << 23) /* 2^64. A block with such a gradient, or a NaN, gets zeros. */

/* The bits of a power of two that is within a factor of 1.5 of the root of `v`. */
INLINE vu rough_root(vu v)
{
    return (v >> 1 & EXPONENT) + (64U << 23);
}

/* Four bits at `shift`, in two's complement. They become the units of a float and need no shift. */
INLINE vf code_at(vu codes, unsigned shift)
{
    const vu eight = (vu){0} + ((150U - shift) << 23 | 8U << shift);
    return (vf)((codes & 15U << shift) ^ eight) - (vf)eight;
}

INLINE void load_moments_4bit(moments *out, packed_moments s, size_t start)
{
    const uint32_t scale = load_scale(s, start);
    const vf unit = (vf)((vu){0} + (scale << 16)) * (1.0F / TOP_CODE);
    for (size_t k = 0, i = start; k < BLOCK_VECTORS; k += 2, i += 2 * LANES) {
        load_second_moments(&out->v[k], s.second + i, scale);
        vu codes = vec_load_8(s.first + i / 2);
        out->m[k] = code_at(codes, 0) * unit * (vf)rough_root((vu)out->v[k]);
        out->m[k + 1] = code_at(codes, 4) * unit * (vf)rough_root((vu)out->v[k + 1]);
    }
}

/* A second moment, whose bits above LEVEL_SHIFT are its level once it is rounded at random. A NaN's
 * sign and payload differ between instruction sets, and are dropped. */
INLINE vu with_noise(vf v, vu random)
{
    return vec_min((vu)v, (vu){0} + QUIET_NAN) + (random >> (32 - LEVEL_SHIFT));
}

/* `levels` come from with_noise(), and are raised into the window. Returns the level of code 0. */
INLINE uint32_t store_second_moments(vu *levels, uint8_t *codes)
{
    vu largest = (vu){0} + (255U << LEVEL_SHIFT);
    for (size_t k = 0; k < BLOCK_VECTORS; k++)
        largest = vec_max(largest, levels[k]);
    const vu offset = (vec_largest(largest) >> LEVEL_SHIFT) - 255;
    for (size_t k = 0; k < BLOCK_VECTORS; k++)
        levels[k] = vec_max(levels[k], offset << LEVEL_SHIFT);
    for (size_t k = 0; k < BLOCK_VECTORS; k += 2) {
        vu both = (levels[k] >> LEVEL_SHIFT) + (levels[k + 1] >> LEVEL_SHIFT << 8);
        vec_store_16(codes + k * LANES, both - offset - (offset << 8));
    }
    return offset[0];
}

/* Returns a code in bits 16 to 19. `gain` makes the largest ratio TOP_CODE * 2^16 at most. */
INLINE vu code_of(vf ratio, float gain, vu random)
{
    return (vu)(ratio * gain + 0x1.8p23F) + ((random ^ random >> (32 - LEVEL_SHIFT)) & 0xFFFFU);
}

/* A first moment is measured by the root of the second as that is stored, since loading has no
 * other. */
INLINE void store_moments_4bit(moments *in, const vu *random, packed_moments s, size_t start)
{
    const uint32_t offset = store_second_moments(in->levels, s.second + start);
    vf ratios[BLOCK_VECTORS];
    vu largest = (vu){0} + LEAST_RATIO;
    for (size_t k = 0; k < BLOCK_VECTORS; k++) {
        ratios[k] = in->m[k] * (vf)((254U << 23) - rough_root(in->levels[k]));
        largest = vec_max(largest, (vu)ratios[k] & MAGNITUDE);
    }
    largest = vec_min(vec_largest(largest), (vu){0} + HUGE_RATIO);
    const vu code_mask = (vu)(largest != HUGE_RATIO) & 15U;
    const vu bound = (largest | ~HIGH_HALF) + 1; /* The next bf16 up. */
    const float gain = TOP_CODE * 0x1p16F / ((vf)bound)[0];
    for (size_t k = 0; k < BLOCK_VECTORS; k += 2) {
        vu even = code_of(ratios[k], gain, random[k]);
        vu odd = code_of(ratios[k + 1], gain, random[k + 1]);
        vec_store_8(s.first + (start + k * LANES) / 2,
                    (even >> 16 & code_mask) | (odd >> 12 & code_mask << 4));
    }
    store_scale(s, start, bound[0] >> 16 | offset << 16);
}

#endif
