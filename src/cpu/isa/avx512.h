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

/* A normal number's fields only move, and its exponent gets the larger bias. The eight subnormal codes and
 * the NaN follow each other, modulo 128, and are looked up by their low five bits. */
FORCE_INLINE vec e4m3_to_packets(const void *from) {
    typedef uint16_t halves __attribute__((vector_size(64)));
    static const uint16_t SPECIAL[] = {0,      0x3b00, 0x3b80, 0x3bc0,       0x3c00,
                                       0x3c20, 0x3c40, 0x3c60, [31] = 0x7fc0};
    halves code = (halves)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
    halves next = (code + 1) & 0x7f, normal = (next << 4) + (((127 - 7) << 7) - (1 << 4));
    __mmask32 special = _mm512_cmple_epu16_mask((__m512i)next, _mm512_set1_epi16(8));
    __m512i magnitudes =
        _mm512_mask_permutexvar_epi16((__m512i)normal, special, (__m512i)code, (__m512i)load(SPECIAL));
    return (vec)((halves)magnitudes | (code & 0x8000));
}
#endif

#endif
