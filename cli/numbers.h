/* Element types, converted by arithmetic alone, so that a check shares no code with what it checks. */
#ifndef FOVEA_CLI_NUMBERS_H
#define FOVEA_CLI_NUMBERS_H

#include "cli.h"

#define I8_SCALE (1.0f / 32) /* what one step of an i8 stands for */

size_t element_bytes(int32_t dtype);

/* The relative error that attention on this type promises to stay within. */
double error_bound(int32_t dtype);

/* Stores the nearest value of the type, which must be within its range unless that is i8. */
void encode(void *elements, int32_t dtype, int64_t index, double value);
double decode(const void *elements, int32_t dtype, int64_t index);

/* Each advances the state of a seeded generator. */
uint64_t random_bits(uint64_t *state);
double random_normal(uint64_t *state);

#endif
