/* The primitives of AVX-512 F, BW, DQ and VL, which three kernels share. */
#ifndef FOVEA_CPU_ISA_AVX512_H
#define FOVEA_CPU_ISA_AVX512_H

#include <immintrin.h>

enum { LANES = 16, REGISTERS = 32 };

#include "cpu/kernel/vector.h"

static const ivec EVEN = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};

FORCE_INLINE vec multiply_add(vec a, vec b, vec c) {
    return _mm512_fmadd_ps(a, b, c);
}

FORCE_INLINE vec maximum(vec a, vec b) {
    return _mm512_max_ps(a, b);
}

FORCE_INLINE vec if_less(vec a, vec b, vec then, vec otherwise) {
    return _mm512_mask_mov_ps(then, _mm512_cmp_ps_mask(a, b, _CMP_NLT_UQ), otherwise);
}

FORCE_INLINE vec even_lanes(vec a, vec b) {
    return _mm512_permutex2var_ps(a, (__m512i)EVEN, b);
}

FORCE_INLINE vec odd_lanes(vec a, vec b) {
    return _mm512_permutex2var_ps(a, (__m512i)(EVEN + 1), b);
}

FORCE_INLINE ivec load_signed_bytes(const void *from) {
    return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

FORCE_INLINE hvec load_bytes_as_halves(const void *from) {
    return (hvec)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
}

FORCE_INLINE uvec widen(hvec x) {
    return (uvec)_mm512_cvtepu16_epi32((__m256i)x);
}

FORCE_INLINE vec from_f16(hvec x) {
    return _mm512_cvtph_ps((__m256i)x);
}

FORCE_INLINE hvec to_f16(vec x) {
    return (hvec)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
}

#ifdef __AVX512BF16__
FORCE_INLINE vec round_to_packets(vec a, vec b) {
    return (vec)_mm512_cvtne2ps_pbh(b, a);
}

typedef uint8_t bvec __attribute__((vector_size(64)));
typedef uint16_t wvec __attribute__((vector_size(64)));

static const bvec BYTE_NUMBERS = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                  16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31,
                                  32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47,
                                  48, 49, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63};

FORCE_INLINE void mix_packets(vec x[PACK]) {
    wvec i = (wvec)_mm512_cvtepu8_epi16(_mm512_castsi512_si256((__m512i)BYTE_NUMBERS)),
         order = i / 2 + i % 2 * 32;
    __m512i a = (__m512i)x[0], b = (__m512i)x[1];
    x[0] = (vec)_mm512_permutex2var_epi16(a, (__m512i)order, b);
    x[1] = (vec)_mm512_permutex2var_epi16(a, (__m512i)(order + 16), b);
}

/* Each byte of `codes`, without its top bit, chooses one of the table's 128. */
FORCE_INLINE bvec look_up(const bvec table[2], bvec codes) {
    return (bvec)_mm512_permutex2var_epi8((__m512i)table[0], (__m512i)codes, (__m512i)table[1]);
}

/* The low and the high bytes of the bf16 come from tables, which the compiler works out. */
FORCE_INLINE void e4m3_to_packets(const void *a, const void *b, bool mixes, vec x[PACK]) {
    /* A normal number's fields move up by four bits, and its exponent gets the larger bias. */
    static const uint16_t SUBNORMAL[] = {0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60};
    const bvec i = BYTE_NUMBERS;
    bvec low[] = {i << 4, i << 4}, high[] = {(i >> 4) + 0x3c, (i >> 4) + 0x40};
    FOR_UNROLLED (code, 8) {
        low[0][code] = (uint8_t)SUBNORMAL[code];
        high[0][code] = (uint8_t)(SUBNORMAL[code] >> 8);
    }
    high[1][63] = 0x7f; /* NaN */

    /* Unpacking sends eight bytes at a time to x[0] and x[1] in turn: byte i becomes this one of their bf16.
     */
    bvec place = (i & 8) * 4 + i / 16 * 8 + i % 8, order = mixes ? place / 2 + place % 2 * 32 : place;
    __m512i both =
        _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256(a)), _mm256_loadu_si256(b), 1);
    bvec codes = (bvec)_mm512_permutexvar_epi8((__m512i)order, both);
    __m512i lows = (__m512i)look_up(low, codes), highs = (__m512i)(look_up(high, codes) | (codes & 0x80));
    x[0] = (vec)_mm512_unpacklo_epi8(lows, highs);
    x[1] = (vec)_mm512_unpackhi_epi8(lows, highs);
}
#endif

#endif
