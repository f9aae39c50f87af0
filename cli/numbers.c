/* Element types and random numbers. */
#include "numbers.h"

#include <math.h>
#include <string.h>

static const struct {
    int exponent_bits, fraction_bits;
    double error_bound;
} formats[] = {
    [FOVEA_F32] = {8, 23, 1e-5}, [FOVEA_F16] = {5, 10, 4e-4}, [FOVEA_BF16] = {8, 7, 3e-3},
    [FOVEA_E4M3] = {4, 3, 4e-2}, [FOVEA_E5M2] = {5, 2, 8e-2}, [FOVEA_I8] = {0, 7, 4e-2},
};

size_t element_bytes(int32_t dtype) {
    return (size_t)(1 + formats[dtype].exponent_bits + formats[dtype].fraction_bits) / 8;
}

double error_bound(int32_t dtype) {
    return formats[dtype].error_bound;
}

/* The exponent of the smallest normal number, which subnormal ones share. */
static int least_exponent(int32_t dtype) {
    return 2 - (1 << (formats[dtype].exponent_bits - 1));
}

void encode(void *elements, int32_t dtype, int64_t index, double value) {
    if (dtype == FOVEA_I8) {
        ((int8_t *)elements)[index] = (int8_t)fmax(-127, fmin(127, rint(value / I8_SCALE)));
        return;
    }
    int fraction_bits = formats[dtype].fraction_bits;
    int exponent = (int)fmax(logb(value), least_exponent(dtype));
    /* The significand's leading one carries into the exponent field, as does rounding up. */
    uint32_t bits = ((uint32_t)(exponent - least_exponent(dtype)) << fraction_bits) +
                    (uint32_t)rint(ldexp(fabs(value), fraction_bits - exponent));
    if (value < 0) bits |= 1U << (formats[dtype].exponent_bits + fraction_bits);
    memcpy((char *)elements + index * element_bytes(dtype), &bits, element_bytes(dtype));
}

double decode(const void *elements, int32_t dtype, int64_t index) {
    if (dtype == FOVEA_I8) return ((const int8_t *)elements)[index] * (double)I8_SCALE;
    uint32_t bits = 0;
    memcpy(&bits, (const char *)elements + index * element_bytes(dtype), element_bytes(dtype));

    int fraction_bits = formats[dtype].fraction_bits, exponent_bits = formats[dtype].exponent_bits;
    uint32_t one = 1U << fraction_bits, top_field = (1U << exponent_bits) - 1;
    uint32_t field = bits >> fraction_bits & top_field, fraction = bits & (one - 1);
    if (field == top_field && (dtype != FOVEA_E4M3 || fraction == one - 1)) return NAN; /* or infinite */
    double magnitude = ldexp(field ? one + fraction : fraction,
                             (field ? (int)field - 1 : 0) + least_exponent(dtype) - fraction_bits);
    return bits >> (exponent_bits + fraction_bits) ? -magnitude : magnitude;
}

/* SplitMix64. */
uint64_t random_bits(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

/* The Box-Muller transform. */
double random_normal(uint64_t *state) {
    uint64_t bits = random_bits(state);
    double radius = sqrt(-2 * log(((double)(bits >> 32) + 1) * 0x1p-32));
    return radius * cos(2 * M_PI * (uint32_t)bits * 0x1p-32);
}
