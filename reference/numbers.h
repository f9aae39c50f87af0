/* Element types, converted from their definitions and not as the library converts them. */
#ifndef REFERENCE_NUMBERS_H
#define REFERENCE_NUMBERS_H

#include <stdbool.h>
#include <stdint.h>

int type_bits(int dtype);
bool is_8_bit(int dtype); /* e4m3, e5m2 or i8 */
double largest_finite(int dtype);

/* For numeric types. Encoding rounds to nearest even, and saturates when the type has 8 bits. */
double decode(int dtype, uint32_t code);
uint32_t encode(int dtype, double value);
double rounded(int dtype, double value);

/* Whether `found` is what some value within `slack` of `expected` rounds to. NaN matches NaN. */
bool is_rounding_of(int dtype, double found, double expected, double slack);

/* For every type. */
double load(const void *data, int dtype, int64_t index);
void store(void *data, int dtype, int64_t index, double value);

#endif
