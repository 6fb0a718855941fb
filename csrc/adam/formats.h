/* Between arrays of any dtype and vectors of fp32; see vector.h. */
#ifndef FO_ADAM_FORMATS_H
#define FO_ADAM_FORMATS_H

#include <string.h>

#include "adam/kernels.h"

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
    memcpy(&value, at, sizeof value);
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
    memcpy(at, &value, sizeof value);
    return value;
}

/* The exponent field that fixes an fp16 weight's last place: subnormals share that of 2^-14. */
INLINE vu half_exponent(vf weight)
{
    return vec_pair_max((vu)weight & EXPONENT, (vu){0} + (113U << 23));
}

INLINE vf load_master(fo_dtype dtype, const void *weight, const int16_t *low, size_t i)
{
    vf high = load(dtype, weight, i);
    if (dtype == FO_FP32)
        return high;
    vi rest = vec_load_i16(low + i);
    if (dtype == FO_FP16) { /* `rest` counts 2^-15 of the last place. Subtracting keeps a -0. */
        vf unit = (vf)(half_exponent(high) - (25U << 23));
        return high - __builtin_convertvector(-rest, vf) * unit;
    }
    /* A weight zeroed from outside must not borrow from its sign and become a NaN. */
    rest &= ~((high == 0) & (rest < 0));
    return (vf)((vu)high + (vu)rest);
}

INLINE void store_master(fo_dtype dtype, void *weight, int16_t *low, size_t i, vf master)
{
    if (dtype == FO_FP32) {
        store(dtype, weight, i, master);
    } else if (dtype == FO_FP16) {
        vf high = store(dtype, weight, i, master);
        vu exponent = half_exponent(high);
        vf units = (master - high) * (vf)((279U << 23) - exponent);
        vu is_finite = (vu)(exponent != EXPONENT);
        vec_store_16(low + i, (vu)vec_round((vf)((vu)units & is_finite)));
    } else {
        vu bits = bits_with_quiet_nan(master);
        vec_store_16(element(weight, i, 2), (bits + 0x8000U) >> 16);
        vec_store_16(low + i, bits);
    }
}

/* The last, partial unit of a loop runs on zero-padded copies. */
typedef struct padded {
    float data[FO_SCALE_COUNT];
} padded;

INLINE void *pad(padded *copy, const void *array, size_t start, size_t count, size_t size)
{
    if (!array)
        return NULL;
    *copy = (padded){0};
    return memcpy(copy->data, element(array, start, size), (count - start) * size);
}

INLINE void unpad(const padded *copy, void *array, size_t start, size_t count, size_t size)
{
    if (array)
        memcpy(element(array, start, size), copy->data, (count - start) * size);
}

#endif
