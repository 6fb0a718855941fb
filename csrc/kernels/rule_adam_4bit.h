/* Adam with a 4-bit first moment and an 8-bit second; see rules.h. */
#ifndef FO_KERNELS_RULE_ADAM_4BIT_H
#define FO_KERNELS_RULE_ADAM_4BIT_H

#include "kernels/rule_adam.h"

static const fo_rule adam_4bit_rule = {
    .name = "adam_4bit",
    .settings = {ADAM_SETTINGS},
    .state = {{"exp_avg_4bit", "uint8", 1, 2},
              {"exp_avg_sq_8bit", "uint8", 1, 1},
              {"scales_4bit", "int32", 4, FO_SCALE_COUNT}},
};

#define adam_4bit_prepare adam_prepare

#ifdef LANES
#include "kernels/format_4bit.h"
#include "kernels/noise.h"

INLINE void adam_4bit_update(fo_dtype dtype, const fo_task *t, size_t start, vf *p)
{
    moments block;
    vu random[BLOCK_VECTORS];
    load_moments_4bit(&block, packed_moments_of(t), start);
    for (size_t k = 0, i = start; k < BLOCK_VECTORS; k += 2, i += 2 * LANES) {
        vf g[2];
        load_unzipped(dtype, t->arrays[FO_GRAD], i, g);
        for (size_t odd = 0, j = k; odd < 2; odd++, j++) {
            adam_lanes(&t->coef, g[odd], &p[j], &block.m[j], &block.v[j]);
            random[j] = noise(t, i + odd, 2, FOR_MOMENTS);
            block.levels[j] = with_noise(block.v[j], random[j]);
        }
    }
    store_moments_4bit(&block, random, packed_moments_of(t), start);
}
#endif

#endif
