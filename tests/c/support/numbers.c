#include "numbers.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "check.h"
#include "kernels/kernels.h"

typedef struct format {
    int fraction_bits, bias;
} format;

static const format formats[] = {[FO_FP32] = {23, 127}, [FO_FP16] = {10, 15}, [FO_BF16] = {7, 127}};

static uint32_t sign_bit(fo_dtype dtype)
{
    return dtype == FO_FP32 ? 0x80000000U : 0x8000U;
}

static uint32_t infinity_bits(fo_dtype dtype)
{
    return (uint32_t)(2 * formats[dtype].bias + 1) << formats[dtype].fraction_bits;
}

static uint32_t bits_at(fo_dtype dtype, const void *array, size_t index)
{
    uint32_t wide = 0;
    uint16_t narrow = 0;
    if (dtype == FO_FP32)
        memcpy(&wide, (const char *)array + index * 4, 4);
    else
        memcpy(&narrow, (const char *)array + index * 2, 2);
    return wide | narrow;
}

static void set_bits_at(fo_dtype dtype, void *array, size_t index, uint32_t bits)
{
    if (dtype == FO_FP32)
        memcpy((char *)array + index * 4, &bits, 4);
    else
        memcpy((char *)array + index * 2, &(uint16_t){(uint16_t)bits}, 2);
}

static uint64_t next_random(uint64_t *state)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return *state ^ (*state >> 32);
}

uint32_t random_bits(void)
{
    static uint64_t state = 1;
    return (uint32_t)(next_random(&state) >> 16);
}

void random_bytes(void *out, size_t nbytes)
{
    uint64_t state = random_bits();
    uint64_t word = 0;
    size_t at = 0;
    for (; at + sizeof word <= nbytes; at += sizeof word) {
        word = next_random(&state);
        memcpy((char *)out + at, &word, sizeof word);
    }
    memcpy((char *)out + at, &state, nbytes - at);
}

void random_values(fo_dtype dtype, void *out, size_t count)
{
    const format f = formats[dtype];
    uint32_t least = (uint32_t)(f.bias - 8) << f.fraction_bits;
    uint32_t eight_binades = (8U << f.fraction_bits) - 1;
    uint64_t state = random_bits();
    for (size_t i = 0; i < count; i++) {
        uint32_t draw = (uint32_t)(next_random(&state) >> 16);
        set_bits_at(dtype, out, i, (least + (draw & eight_binades)) | (draw & sign_bit(dtype)));
    }
}

void random_awkward_values(fo_dtype dtype, void *out, size_t count)
{
    uint32_t normal = 1U << formats[dtype].fraction_bits;
    uint32_t infinity = infinity_bits(dtype);
    const uint32_t awkward[] = {
        0, 1, normal - 1, normal, infinity - 1, infinity, infinity + 1, sign_bit(dtype) - 1};
    random_values(dtype, out, count);
    for (size_t i = 0; i < count; i++) {
        uint32_t kind = random_bits() % 40;
        if (kind < FO_COUNT_OF(awkward))
            set_bits_at(dtype, out, i, awkward[kind] | (random_bits() & sign_bit(dtype)));
        else if (kind < 16)
            set_bits_at(dtype, out, i, random_bits());
    }
}

float float_from_bits(uint32_t bits)
{
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

uint32_t bits_from_float(float value)
{
    return bits_at(FO_FP32, &value, 0);
}

double value_at(fo_dtype dtype, const void *array, size_t index)
{
    CHECK((unsigned)dtype <= FO_BF16);
    const format f = formats[dtype];
    uint32_t bits = bits_at(dtype, array, index);
    uint32_t magnitude = bits & (sign_bit(dtype) - 1);
    int exponent = (int)(magnitude >> f.fraction_bits);
    uint32_t units = magnitude % (1U << f.fraction_bits) + (exponent ? 1U << f.fraction_bits : 0);
    double value = ldexp(units, (exponent ? exponent : 1) - f.bias - f.fraction_bits);
    if (magnitude >= infinity_bits(dtype))
        value = magnitude == infinity_bits(dtype) ? INFINITY : NAN;
    return bits & sign_bit(dtype) ? -value : value;
}

void set_value_at(fo_dtype dtype, void *array, size_t index, double value)
{
    const format f = formats[dtype];
    uint64_t magnitude = infinity_bits(dtype) + (isnan(value) != 0);
    if (isfinite(value)) {
        int exponent = fabs(value) < ldexp(1, 1 - f.bias) ? 1 - f.bias : ilogb(value);
        uint64_t units = (uint64_t)nearbyint(ldexp(fabs(value), f.fraction_bits - exponent));
        /* The leading one, and a carry out of the fraction, both add to the exponent field. */
        magnitude = fo_min(((uint64_t)(exponent + f.bias - 1) << f.fraction_bits) + units,
                           infinity_bits(dtype));
    }
    set_bits_at(dtype, array, index, (uint32_t)magnitude | (signbit(value) ? sign_bit(dtype) : 0));
}

size_t first_difference(fo_dtype dtype, const void *a, const void *b, size_t count)
{
    if (memcmp(a, b, count * fo_dtype_size(dtype)) == 0)
        return count;
    for (size_t i = 0; i < count; i++)
        if (bits_at(dtype, a, i) != bits_at(dtype, b, i) &&
            !(isnan(value_at(dtype, a, i)) && isnan(value_at(dtype, b, i))))
            return i;
    return count;
}

void *allocate_zeros(size_t nbytes)
{
    void *memory = NULL;
    CHECK_OK(posix_memalign(&memory, FO_IO_ALIGN, nbytes ? nbytes : 1));
    return memset(memory, 0, nbytes);
}
