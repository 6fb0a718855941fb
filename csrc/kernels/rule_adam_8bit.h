/* Adam with 8-bit moments; see rules.h. */
#ifndef FO_KERNELS_RULE_ADAM_8BIT_H
#define FO_KERNELS_RULE_ADAM_8BIT_H

#include "kernels/rule_adam.h"

static const fo_rule adam_8bit_rule = {
    .name = "adam_8bit",
    .settings = {ADAM_SETTINGS},
    .state = {{"exp_avg_8bit", "uint8", 1, 1},
              {"exp_avg_sq_8bit", "uint8", 1, 1},
              {"scales_8bit", "int32", 4, FO_SCALE_COUNT}},
};

#define adam_8bit_prepare adam_prepare

#ifdef LANES
#include "kernels/format_8bit.h"
#include "kernels/noise.h"

/* Here it is the count of operations that bounds a core, not the RAM. */
INLINE void adam_8bit_update(fo_dtype dtype, const fo_task *t, size_t start, vf *p)
{
    const packed_moments packed = packed_moments_of(t);
    moments block;
    load_moments(&block, packed, start);
    for (size_t k = 0, i = start; k < BLOCK_VECTORS; k += 2, i += 2 * LANES) {
        vf g[2];
        load_unzipped(dtype, t->arrays[FO_GRAD], i, g);
        for (size_t odd = 0, j = k; odd < 2; odd++, j++) {
            adam_lanes(&t->coef, g[odd], &p[j], &block.m[j], &block.v[j]);
            /* Here, so that the integer units have work while the divider has its own. */
            vu random = noise(t, i + odd, 2, FOR_MOMENTS);
            block.levels[j] = levels_of(block.m[j], block.v[j], random);
        }
    }
    store_moments(&block, packed, start);
}
#endif

#endif
