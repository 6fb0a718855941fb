/* The random bits by which moments and weights are rounded; see vector.h.
 *
 * They are a hash of index and step, so placement changes none of them. An evenly spread sequence
 * would be less noisy but is biased: it correlates with the values that it has chosen. */
#ifndef FO_KERNELS_NOISE_H
#define FO_KERNELS_NOISE_H

#include "kernels/task.h"

/* The hash ends by multiplying with one of these, so that the two round independently. */
#define FOR_MOMENTS 0x2C1B3C6DU
#define FOR_WEIGHTS 0x846CA68BU

/* For every `stride`th element from `i` on. The high bits are the most random. */
INLINE vu noise(const fo_task *t, size_t i, uint32_t stride, uint32_t purpose)
{
    vu bits;
    for (uint32_t lane = 0; lane < LANES; lane++)
        bits[lane] = stride * lane * 0xC13FA9A9U;
    bits += (uint32_t)(t->first_index + i) * 0xC13FA9A9U + t->coef.step * 0x9E3779B9U;
    return (bits ^ (bits >> 15)) * purpose;
}

#endif
