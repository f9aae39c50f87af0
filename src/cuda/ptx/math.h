/* The special-function unit, and operations on bits. Subnormal numbers count as zero. */
#ifndef FOVEA_PTX_MATH_H
#define FOVEA_PTX_MATH_H

#include "core/common.h"

INLINE float fast_exp2(float x) {
    __asm__("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float fast_log2(float x) {
    __asm__("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Only good to a relative error of 2^-11. */
INLINE float fast_tanh(float x) {
    __asm__("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float fast_reciprocal(float x) {
    __asm__("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Never fused with a later addition. */
INLINE float rounded_product(float x, float y) {
    return __fmul_rn(x, y);
}

INLINE uint32_t float_bits(float x) {
    return __float_as_uint(x);
}

INLINE float bits_float(uint32_t bits) {
    return __uint_as_float(bits);
}

/* Half 0 (low) or 1 of a word. Unlike a shift, this folds into the instruction that uses it. */
INLINE uint16_t half_of(uint32_t word, int half) {
    uint16_t low, high;
    __asm__("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
    return half ? high : low;
}

/* One instruction each from sm_90. */
INLINE uint32_t largest_signed(uint32_t x, uint32_t y, uint32_t z) {
    return (uint32_t)__vimax3_s32((int)x, (int)y, (int)z);
}

INLINE uint32_t least_unsigned(uint32_t x, uint32_t y, uint32_t z) {
    return __vimin3_u32(x, y, z);
}

/* Looks for NaN among results of arithmetic, two at a time, starting from a witness of 0. The NaN that an
 * instruction gives is the largest signed integer. */
INLINE uint32_t note_nans(uint32_t witness, float x, float y) {
    return largest_signed(witness, float_bits(x), float_bits(y));
}

INLINE bool saw_nan(uint32_t witness) {
    return witness == INT32_MAX;
}

/* The bits of `x` that `mask` has, and the others of `y`. From C, this may take two instructions. */
INLINE uint32_t select_bits(uint32_t mask, uint32_t x, uint32_t y) {
    __asm__("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(x) : "r"(mask), "r"(y));
    return x;
}

/* Nibble i of `selector` picks byte i of the result: 0 to 3 from `low`, 4 to 7 from `high`. */
INLINE uint32_t byte_permute(uint32_t low, uint32_t high, uint32_t selector) {
    return __byte_perm(low, high, selector);
}

#endif
