/* Between arrays of fp32, fp16 or bf16 and vectors of fp32; see vector.h. */
#ifndef FO_KERNELS_FORMAT_FLOAT_H
#define FO_KERNELS_FORMAT_FLOAT_H

#include "kernels/task.h"

#define EXPONENT 0x7F800000U
#define MAGNITUDE 0x7FFFFFFFU
#define QUIET_NAN 0x7FC00000U

INLINE void *element(const void *array, size_t index, size_t size)
{
    return (char *)array + index * size;
}

INLINE vf load(fo_dtype dtype, const void *array, size_t i)
{
    const void *at = element(array, i, fo_dtype_size(dtype));
    if (dtype == FO_FP16)
        return vec_load_half(at);
    if (dtype == FO_BF16)
        return (vf)(vec_load_u16(at) << 16);
    vf value;
    __builtin_memcpy(&value, at, sizeof value);
    return value;
}

/* Rounding a NaN's bits could carry into the sign and leave a zero. */
INLINE vu bits_with_quiet_nan(vf value)
{
    vu is_nan = (vu)(value != value);
    return ((vu)value & ~is_nan) | (is_nan & QUIET_NAN);
}

/* Round to nearest even, as torch does, and return what was stored. */
INLINE vf store(fo_dtype dtype, void *array, size_t i, vf value)
{
    void *at = element(array, i, fo_dtype_size(dtype));
    if (dtype == FO_FP16)
        return vec_store_half(at, value);
    if (dtype == FO_BF16) {
        vu bits = bits_with_quiet_nan(value);
        bits = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
        vec_store_16(at, bits);
        return (vf)(bits << 16);
    }
    __builtin_memcpy(at, &value, sizeof value);
    return value;
}

#endif
