/* The kernel for x86-64 with AVX2, FMA and F16C. */
#include <immintrin.h>

#define ARCHITECTURE "avx2"
enum { LANES = 8, REGISTERS = 16, PACK = 1, PANEL_VECTORS = 3, KEY_BLOCK = 128 };

#include "cpu/kernel/vector.h"

FORCE_INLINE vec multiply_add(vec a, vec b, vec c) {
    return _mm256_fmadd_ps(a, b, c);
}

FORCE_INLINE vec maximum(vec a, vec b) {
    return _mm256_max_ps(a, b);
}

FORCE_INLINE vec if_less(vec a, vec b, vec then, vec otherwise) {
    return blend(a < b, then, otherwise);
}

/* A shuffle works within each half of a register, which leaves the middle quarters swapped. */
FORCE_INLINE vec swap_middle(vec x) {
    return (vec)_mm256_permute4x64_pd((__m256d)x, _MM_SHUFFLE(3, 1, 2, 0));
}

FORCE_INLINE vec even_lanes(vec a, vec b) {
    return swap_middle(_mm256_shuffle_ps(a, b, _MM_SHUFFLE(2, 0, 2, 0)));
}

FORCE_INLINE vec odd_lanes(vec a, vec b) {
    return swap_middle(_mm256_shuffle_ps(a, b, _MM_SHUFFLE(3, 1, 3, 1)));
}

FORCE_INLINE ivec load_signed_bytes(const void *from) {
    return (ivec)_mm256_cvtepi8_epi32(_mm_loadu_si64(from));
}

FORCE_INLINE hvec load_bytes_as_halves(const void *from) {
    return (hvec)_mm_cvtepi8_epi16(_mm_loadu_si64(from));
}

FORCE_INLINE uvec widen(hvec x) {
    return (uvec)_mm256_cvtepu16_epi32((__m128i)x);
}

FORCE_INLINE vec from_f16(hvec x) {
    return _mm256_cvtph_ps((__m128i)x);
}

FORCE_INLINE hvec to_f16(vec x) {
    return (hvec)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

#include "cpu/products/f32.h"
#include "cpu/products/strips.h"

#include "cpu/kernel/entries.h"

const fv_cpu_kernel fv_kernel_avx2 = KERNEL_ENTRIES;
