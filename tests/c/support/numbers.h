/* Repeatable random data, and 16-bit formats worked out from their definitions. */
#ifndef TESTS_NUMBERS_H
#define TESTS_NUMBERS_H

#include "fastoffload.h"

uint32_t random_bits(void); /* The same sequence in every run. Threads: one. */
void random_bytes(void *out, size_t nbytes);
/* Finite values of either sign, between 2^-8 and 1 in magnitude. */
void random_values(fo_dtype dtype, void *out, size_t count);
/* Those, mixed with zeros, subnormals, extremes, infinities and NaNs. */
void random_awkward_values(fo_dtype dtype, void *out, size_t count);

float float_from_bits(uint32_t bits);
uint32_t bits_from_float(float value);

/* Element `index` of an array at any alignment. Storing rounds to nearest even. */
double value_at(fo_dtype dtype, const void *array, size_t index);
void set_value_at(fo_dtype dtype, void *array, size_t index, double value);

/* The first index where the bits differ, or `count`. Any NaN equals any other. */
size_t first_difference(fo_dtype dtype, const void *a, const void *b, size_t count);

void *allocate_zeros(size_t nbytes); /* Aligned for I/O. Release with free(). */

#endif
