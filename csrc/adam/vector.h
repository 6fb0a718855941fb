/* Vector types of LANES elements. Operators on them are a gcc and clang extension.
 *
 * A file per instruction set defines LANES, TARGET and KERNELS, includes this, defines
 *   vec_sqrt, vec_round (to nearest even), vec_widen, vec_load_u8, vec_load_u16, vec_load_i16,
 *   vec_store_16, vec_load_half, vec_store_half (which returns what it stored),
 *   vec_unzip (two vectors into their even and their odd elements), vec_zip (back again),
 *   and, on each 16-bit half of a lane, vec_pair_max, vec_pair_excess (a - b, or else 0) and
 *   vec_pair_largest (of the lanes, in every lane),
 * and then includes body.h. */
#ifndef FO_ADAM_VECTOR_H
#define FO_ADAM_VECTOR_H

#include <stdint.h>

typedef float vf __attribute__((vector_size(LANES * 4)));
typedef int32_t vi __attribute__((vector_size(LANES * 4)));
typedef uint32_t vu __attribute__((vector_size(LANES * 4)));
typedef double vd __attribute__((vector_size(LANES * 4)));   /* Half as many elements. */
typedef uint16_t vh __attribute__((vector_size(LANES * 4))); /* Twice as many. */

#define INLINE static inline __attribute__((always_inline)) TARGET

#endif
