/* Simulated twin of src/cuda/ptx/math.h. */
#ifndef FOVEA_SIM_PTX_MATH_H
#define FOVEA_SIM_PTX_MATH_H

#include <float.h>

#include "core/rules/element.h"

INLINE float flush_subnormal(float x) {
    return fabsf(x) < FLT_MIN ? copysignf(0.0f, x) : x;
}

INLINE float fast_exp2(float x) {
    return x < -126.0f ? 0.0f : exp2f(x);
}

INLINE float fast_log2(float x) {
    return log2f(flush_subnormal(x));
}

INLINE float fast_tanh(float x) {
    return tanhf(x);
}

INLINE float fast_reciprocal(float x) {
    return flush_subnormal(1.0f / flush_subnormal(x));
}

INLINE float rounded_product(float x, float y) {
    volatile float product = x * y;
    return product;
}

INLINE uint32_t float_bits(float x) {
    return float_to_bits(x);
}

INLINE float bits_float(uint32_t bits) {
    return bits_to_float(bits);
}

INLINE uint16_t half_of(uint32_t word, int half) {
    return (uint16_t)(word >> 16 * half);
}

INLINE uint32_t largest_signed(uint32_t x, uint32_t y, uint32_t z) {
    return (uint32_t)max_i32(max_i32((int32_t)x, (int32_t)y), (int32_t)z);
}

INLINE uint32_t least_unsigned(uint32_t x, uint32_t y, uint32_t z) {
    return (uint32_t)min_i64(min_i64(x, y), z);
}

INLINE uint32_t note_nans(uint32_t witness, float x, float y) {
    return witness || isnan(x) || isnan(y);
}

INLINE bool saw_nan(uint32_t witness) {
    return witness;
}

INLINE uint32_t select_bits(uint32_t mask, uint32_t x, uint32_t y) {
    return (x & mask) | (y & ~mask);
}

INLINE uint32_t byte_permute(uint32_t low, uint32_t high, uint32_t selector) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t word = 0;
    for (int i = 0; i < 4; i++) word |= (uint32_t)(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return word;
}

#endif
