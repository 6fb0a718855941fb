/* Vector types of LANES elements. Operators on them are a gcc and clang extension.
 *
 * A file per instruction set defines LANES, TARGET and KERNELS, includes this, defines
 *   vec_sqrt, vec_round (to nearest even), vec_widen, vec_load_u8, vec_load_u16, vec_load_i16,
 *   vec_store_16, vec_load_half, vec_store_half (which returns what it stored),
 *   vec_load_8 and vec_store_8 (a byte for each lane),
 *   vec_min, vec_max, vec_largest (of the lanes, in every lane),
 *   vec_unzip (two vectors into their even and their odd elements), vec_zip (back again),
 *   and, on each 16-bit half of a lane, which is at most 2^11, vec_pair_max, vec_pair_excess
 *   (a - b, or else 0) and vec_pair_largest,
 * and then includes body.h. gpu.c has a loop of its own in its place. */
#ifndef FO_KERNELS_VECTOR_H
#define FO_KERNELS_VECTOR_H

#include "kernels/task.h"

typedef float vf __attribute__((vector_size(LANES * 4)));
typedef int32_t vi __attribute__((vector_size(LANES * 4)));
typedef uint32_t vu __attribute__((vector_size(LANES * 4)));
typedef double vd __attribute__((vector_size(LANES * 4)));   /* Half as many elements. */
typedef uint16_t vh __attribute__((vector_size(LANES * 4))); /* Twice as many. */

#ifndef LINE_COUNT    /* A GPU's thread holds fewer. */
#define LINE_COUNT 32 /* Elements in a cache line of a 16-bit array. */
#define BLOCK_COUNT FO_SCALE_COUNT
#define PAIRS_ARE_FAST true /* One operation serves both 16-bit halves of a lane. */
#endif
#define LINE_VECTORS (LINE_COUNT / LANES)
#define BLOCK_VECTORS (BLOCK_COUNT / LANES)

/* Each element of `x`, as one of vector `type`. GCC has the built-in from version 9. */
#if defined(__clang__) || __GNUC__ >= 9
#define CONVERT(x, type) __builtin_convertvector(x, type)
#else
#define CONVERT(x, type)                                                                           \
    __extension__({                                                                                \
        __typeof__(x) given = (x);                                                                 \
        type converted = {0};                                                                      \
        for (size_t lane = 0; lane < sizeof given / sizeof given[0]; lane++)                       \
            converted[lane] = given[lane];                                                         \
        converted;                                                                                 \
    })
#endif

#define INLINE static inline __attribute__((always_inline)) TARGET

#endif
