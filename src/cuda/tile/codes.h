/* From the codes of a narrow cache to pairs of F16, which holds every value of 8 or 4 bits exactly and is the
 * cheapest type to widen to. Wider values join them as F16 times a power of two. */
#ifndef FOVEA_CUDA_TILE_CODES_H
#define FOVEA_CUDA_TILE_CODES_H

#include "ptx/convert.h"

/* A pair whose halves both have these bits. */
INLINE uint32_t twice(uint32_t half) {
    return half * 0x10001u;
}

/* Each of `count` words of an 8-bit type becomes two pairs, in the order of its bytes. E5M2 is the high byte
 * of an F16. Under the high byte 0x64, a low byte b reads as 1024 + b. */
INLINE void widen_words(int dtype, uint32_t *pairs, const uint32_t *words, int count) {
    FOR_UNROLLED (i, 2 * count) {
        uint32_t word = words[i / 2];
        if (dtype == FOVEA_E5M2)
            pairs[i] = byte_permute(word, 0, i % 2 ? 0x3424 : 0x1404);
        else if (dtype == FOVEA_I8)
            pairs[i] = subtract_pairs(byte_permute(word ^ 0x80808080u, 0x64, i % 2 ? 0x4342 : 0x4140),
                                      twice(0x6480));
        else
            pairs[i] = widen_pair(FOVEA_F16, dtype, half_of(word, i % 2));
    }
}

/* In this function and the next, pair i of four has nibbles i and i + 4, which are 16 bits apart already.
 *
 * `dtype` is I4 or I4_BIASED, and need not be a constant. A byte's low nibble n is read as 1024 + n, and its
 * high one, where it lies, as 64 + n. */
INLINE void widen_integer_nibbles(int dtype, uint32_t *pairs, uint32_t word) {
    uint32_t sign = dtype == FOVEA_I4 ? 8 : 0;
    FOR_UNROLLED (i, 4) {
        uint32_t place = i % 2 * 4, base = i % 2 ? 0x5400 : 0x6400;
        uint32_t biased = (word >> i / 2 * 8 & twice(15u << place)) ^ twice(base | sign << place);
        pairs[i] = subtract_pairs(biased, twice(base | 8u << place));
    }
}

/* Moved into F16's fields, a value of E2M1 is this many times too small. */
#define E2M1_UNIT 0x1p14f

INLINE void widen_e2m1(uint32_t *pairs, uint32_t word) {
    uint32_t bytes[2] = {select_bits(0x80808080u, word << 4, word << 1),
                         select_bits(0x80808080u, word, word >> 3)};
    FOR_UNROLLED (i, 4) pairs[i] = bytes[i % 2] << (i < 2 ? 8 : 0) & twice(0x8e00);
}

/* The power of two that leaves `largest` just below the top of F16's range. What is up to 2^28 times smaller
 * then keeps all of F16's precision. */
INLINE float unit_for_f16(float largest) {
    return bits_float((uint32_t)max_i32((int32_t)(float_bits(largest) >> 23) - 14, 1) << 23);
}

INLINE float inverse_power(float power) {
    return bits_float((254u << 23) - float_bits(power));
}

#endif
