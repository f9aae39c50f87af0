/* Conversions between the element types and float, which give the same bits everywhere. */
#ifndef FOVEA_CORE_RULES_ELEMENT_H
#define FOVEA_CORE_RULES_ELEMENT_H

#include <string.h>

#include "core/dtypes.h"

INLINE uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float bits_to_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The value of a narrow format's finite, unsigned `code`. No step makes a subnormal float, so the
 * result does not depend on whether the processor flushes them. */
INLINE float decode_magnitude(uint32_t code, int fraction_bits, uint32_t bias) {
    if (code >> fraction_bits) return bits_to_float((code << (23 - fraction_bits)) + ((127 - bias) << 23));
    return (float)code * bits_to_float((128 - bias - (uint32_t)fraction_bits) << 23);
}

/* The nearest code, ties to even, for a magnitude within the narrow format's range. */
INLINE uint32_t encode_magnitude(float magnitude, int fraction_bits, uint32_t bias) {
    int dropped = 23 - fraction_bits;
    uint32_t bits = float_to_bits(magnitude), smallest_normal = (128 - bias) << 23;
    if (bits < smallest_normal) {
        /* The last place of `anchor` is the format's smallest step, so the addition rounds. */
        uint32_t anchor = smallest_normal + ((uint32_t)dropped << 23);
        return float_to_bits(magnitude + bits_to_float(anchor)) - anchor;
    }
    bits -= (127 - bias) << 23;
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

INLINE float bf16_to_float(uint16_t code) {
    return bits_to_float((uint32_t)code << 16);
}

INLINE float f16_to_float(uint16_t code) {
    uint32_t magnitude = code & 0x7fffu, sign = (code & 0x8000u) << 16;
    if (magnitude >= 0x7c00) return bits_to_float(sign | 0x7f800000u | magnitude << 13);
    return bits_to_float(sign | float_to_bits(decode_magnitude(magnitude, 10, 15)));
}

INLINE float e5m2_to_float(uint8_t code) {
    return f16_to_float((uint16_t)(code << 8));
}

INLINE float e4m3_to_float(uint8_t code) {
    uint32_t magnitude = code & 0x7fu, sign = (code & 0x80u) << 24;
    return magnitude == 0x7f ? NAN : bits_to_float(sign | float_to_bits(decode_magnitude(magnitude, 3, 7)));
}

INLINE uint16_t float_to_bf16(float value) {
    uint32_t bits = float_to_bits(value);
    return (uint16_t)(isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

INLINE uint16_t float_to_f16(float value) {
    if (isnan(value)) return 0x7fff;
    /* 65536 encodes as infinity. */
    float magnitude = fabsf(value) < 65536.0f ? fabsf(value) : 65536.0f;
    return (uint16_t)((float_to_bits(value) >> 16 & 0x8000) | encode_magnitude(magnitude, 10, 15));
}

INLINE uint8_t float_to_fp8(float value, float largest, int fraction_bits, uint32_t bias) {
    if (isnan(value)) return 0x7f;
    float magnitude = fabsf(value) < largest ? fabsf(value) : largest;
    return (uint8_t)((float_to_bits(value) >> 24 & 0x80) | encode_magnitude(magnitude, fraction_bits, bias));
}

INLINE uint8_t float_to_e4m3(float value) {
    return float_to_fp8(value, dtype_largest(FOVEA_E4M3), 3, 7);
}

INLINE uint8_t float_to_e5m2(float value) {
    return float_to_fp8(value, dtype_largest(FOVEA_E5M2), 2, 15);
}

/* The type has no NaN, which becomes 0 as it does on the GPU. */
INLINE int8_t float_to_i8(float value) {
    if (isnan(value)) return 0;
    return (int8_t)(value < -128.0f ? -128.0f : value > 127.0f ? 127.0f : rintf(value));
}

/* These switches have no default, so the compiler names them when a type is added. */
INLINE float load_element(const void *data, int dtype, int64_t index) {
    switch ((fovea_dtype)dtype) {
    case FOVEA_F32: return ((const float *)data)[index];
    case FOVEA_F16: return f16_to_float(((const uint16_t *)data)[index]);
    case FOVEA_BF16: return bf16_to_float(((const uint16_t *)data)[index]);
    case FOVEA_E4M3: return e4m3_to_float(((const uint8_t *)data)[index]);
    case FOVEA_E5M2: return e5m2_to_float(((const uint8_t *)data)[index]);
    case FOVEA_I8: return (float)((const int8_t *)data)[index];
    case FOVEA_I32:
    case FOVEA_BOOL:
    case FOVEA_BIT:
    case FOVEA_I4:
    case FOVEA_I4_BIASED:
    case FOVEA_E2M1:
    case FOVEA_E8M0: break; /* not in TYPES_NUMERIC */
    }
    return NAN;
}

INLINE void store_element(void *data, int dtype, int64_t index, float value) {
    switch ((fovea_dtype)dtype) {
    case FOVEA_F32: ((float *)data)[index] = value; break;
    case FOVEA_F16: ((uint16_t *)data)[index] = float_to_f16(value); break;
    case FOVEA_BF16: ((uint16_t *)data)[index] = float_to_bf16(value); break;
    case FOVEA_E4M3: ((uint8_t *)data)[index] = float_to_e4m3(value); break;
    case FOVEA_E5M2: ((uint8_t *)data)[index] = float_to_e5m2(value); break;
    case FOVEA_I8: ((int8_t *)data)[index] = float_to_i8(value); break;
    case FOVEA_I32:
    case FOVEA_BOOL:
    case FOVEA_BIT:
    case FOVEA_I4:
    case FOVEA_I4_BIASED:
    case FOVEA_E2M1:
    case FOVEA_E8M0: break; /* not in TYPES_NUMERIC */
    }
}

/* Keeps every bit, a NaN's included. */
INLINE void copy_element(void *to, int64_t to_index, const void *from, int64_t from_index, int dtype) {
    if (dtype_bits(dtype) == 32) ((float *)to)[to_index] = ((const float *)from)[from_index];
    if (dtype_bits(dtype) == 16) ((uint16_t *)to)[to_index] = ((const uint16_t *)from)[from_index];
    if (dtype_bits(dtype) == 8) ((uint8_t *)to)[to_index] = ((const uint8_t *)from)[from_index];
}

/* What to store for a real value. A scale of 0 can only stand for zeros. */
INLINE float divide_by_scale(float value, float scale) {
    return scale == 0 ? 0.0f : value / scale;
}

/* Calls function(dtype, ...) with an 8-bit type that is a constant. */
#define WITH_BYTE_TYPE(dtype, function, ...)   \
    do {                                       \
        if ((dtype) == FOVEA_E4M3)             \
            function(FOVEA_E4M3, __VA_ARGS__); \
        else if ((dtype) == FOVEA_E5M2)        \
            function(FOVEA_E5M2, __VA_ARGS__); \
        else                                   \
            function(FOVEA_I8, __VA_ARGS__);   \
    } while (0)

#endif
