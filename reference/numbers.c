/* One encoder and one decoder for every binary floating-point format. */
#include "reference/numbers.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "fovea.h"

static const struct {
    int bits, fraction_bits, min_exponent;
    uint32_t largest_code;
    double largest;
} formats[] = {
    [FOVEA_F32] = {32, 23, -126, 0x7f7fffff, FLT_MAX},
    [FOVEA_F16] = {16, 10, -14, 0x7bff, 65504},
    [FOVEA_BF16] = {16, 7, -126, 0x7f7f, 0x1.fep127},
    [FOVEA_E4M3] = {8, 3, -6, 0x7e, 448},
    [FOVEA_E5M2] = {8, 2, -14, 0x7b, 57344},
    [FOVEA_I8] = {.bits = 8, .largest = 127},
    [FOVEA_I32] = {.bits = 32},
    [FOVEA_BOOL] = {.bits = 8},
    [FOVEA_BIT] = {.bits = 1},
};

int type_bits(int dtype) {
    return formats[dtype].bits;
}

bool is_8_bit(int dtype) {
    return dtype == FOVEA_E4M3 || dtype == FOVEA_E5M2 || dtype == FOVEA_I8;
}

double largest_finite(int dtype) {
    return formats[dtype].largest;
}

/* ldexp and ilogb would take most of the tests' time. */
static double power_of_two(int exponent) {
    uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double power;
    memcpy(&power, &bits, sizeof power);
    return power;
}

static int exponent_of(double magnitude) {
    uint64_t bits;
    memcpy(&bits, &magnitude, sizeof bits);
    return (int)(bits >> 52) - 1023;
}

double decode(int dtype, uint32_t code) {
    if (dtype == FOVEA_I8) return (int8_t)code;
    if (dtype == FOVEA_I32) return (int32_t)code;
    int fraction_bits = formats[dtype].fraction_bits;
    uint32_t sign_bit = 1u << (formats[dtype].bits - 1), rest = code & (sign_bit - 1);
    double sign = 1 - 2.0 * (code != rest);
    if (rest > formats[dtype].largest_code)
        return dtype != FOVEA_E4M3 && rest == formats[dtype].largest_code + 1 ? sign * INFINITY : NAN;

    /* Subnormal numbers and the first normal binade have the same step. */
    uint32_t field = rest >> fraction_bits, binade = field ? field - 1 : 0;
    double steps = rest - (binade << fraction_bits);
    return sign * steps * power_of_two(formats[dtype].min_exponent + (int)binade - fraction_bits);
}

uint32_t encode(int dtype, double value) {
    if (dtype == FOVEA_I32) return (uint32_t)(int32_t)value;
    if (dtype == FOVEA_I8)
        return isnan(value) ? 0 : (uint8_t)lrint(value < -128 ? -128 : value > 127 ? 127 : value);
    int fraction_bits = formats[dtype].fraction_bits, min_exponent = formats[dtype].min_exponent;
    uint32_t sign_bit = 1u << (formats[dtype].bits - 1), sign = (signbit(value) != 0) * sign_bit;
    if (isnan(value)) return sign_bit - 1;

    double magnitude = fabs(value) < 0x1p128 ? fabs(value) : 0x1p128;
    int exponent = exponent_of(magnitude) > min_exponent ? exponent_of(magnitude) : min_exponent;
    int64_t steps = lrint(magnitude * power_of_two(fraction_bits - exponent));
    int64_t code = ((int64_t)(exponent - min_exponent) << fraction_bits) + steps;
    uint32_t limit = formats[dtype].largest_code + !is_8_bit(dtype);
    return sign | (code < limit ? (uint32_t)code : limit);
}

double rounded(int dtype, double value) {
    return decode(dtype, encode(dtype, value));
}

bool is_rounding_of(int dtype, double found, double expected, double slack) {
    if (isnan(expected)) return isnan(found) || dtype == FOVEA_I8;
    if (isinf(expected)) slack = 0;
    return found >= rounded(dtype, expected - slack) && found <= rounded(dtype, expected + slack);
}

double load(const void *data, int dtype, int64_t index) {
    const uint8_t *bytes = data;
    if (dtype == FOVEA_BIT) return bytes[index >> 3] >> (index & 7) & 1;
    if (dtype == FOVEA_BOOL) return bytes[index];
    if (type_bits(dtype) == 8) return decode(dtype, bytes[index]);
    if (type_bits(dtype) == 16) return decode(dtype, ((const uint16_t *)data)[index]);
    return decode(dtype, ((const uint32_t *)data)[index]);
}

void store(void *data, int dtype, int64_t index, double value) {
    uint8_t *bytes = data;
    if (dtype == FOVEA_BIT)
        bytes[index >> 3] =
            (uint8_t)((bytes[index >> 3] & ~(1 << (index & 7))) | (value != 0) << (index & 7));
    else if (dtype == FOVEA_BOOL)
        bytes[index] = (uint8_t)value;
    else if (type_bits(dtype) == 8)
        bytes[index] = (uint8_t)encode(dtype, value);
    else if (type_bits(dtype) == 16)
        ((uint16_t *)data)[index] = (uint16_t)encode(dtype, value);
    else
        ((uint32_t *)data)[index] = encode(dtype, value);
}
