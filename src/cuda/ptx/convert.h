/* Conversions between element types, two values at a time, rounding to nearest even. */
#ifndef FOVEA_PTX_CONVERT_H
#define FOVEA_PTX_CONVERT_H

#include "fovea.h"
#include "ptx/math.h"
#include "ptx/target.h"

#if PTX_ARCH < 890
#include "core/rules/element.h"
#endif

/* To F16 or BF16. */
INLINE uint32_t pack_pair(int dtype, float low, float high) {
    uint32_t pair;
#if PTX_ARCH >= 800
    if (dtype == FOVEA_F16)
        __asm__("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        __asm__("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    if (dtype == FOVEA_F16)
        __asm__("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
                : "=r"(pair)
                : "f"(low), "f"(high));
    else
        pair = float_to_bf16(low) | (uint32_t)float_to_bf16(high) << 16;
#endif
    return pair;
}

/* Half 0 (low) or 1 of a pair of F16 or BF16. */
INLINE float unpack_pair(int dtype, uint32_t pair, int half) {
    if (dtype == FOVEA_BF16) return bits_float(half ? pair & 0xffff0000u : pair << 16);
    float x;
    __asm__("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((uint16_t)(pair >> 16 * half)));
    return x;
}

/* These two take and give pairs of F16, and keep subnormal numbers. */
INLINE uint32_t subtract_pairs(uint32_t x, uint32_t y) {
    __asm__("sub.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
    return x;
}

INLINE uint32_t multiply_pairs(uint32_t x, uint32_t y) {
    __asm__("mul.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
    return x;
}

/* Replaces an infinity or NaN in a pair of BF16 with a value of the largest magnitude, from sm_80. */
INLINE uint32_t finite_bf16_pair(uint32_t pair) {
#if PTX_ARCH >= 860
    __asm__("min.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x7f7f7f7fu));
#elif PTX_ARCH >= 800
    __asm__("min.bf16x2 %0, %0, %1; max.bf16x2 %0, %0, %2;"
            : "+r"(pair)
            : "r"(0x7f7f7f7fu), "r"(0xff7fff7fu));
#else
    __trap();
#endif
    return pair;
}

/* To E4M3, E5M2 or I8, saturating. */
INLINE uint16_t pack_bytes(int dtype, float low, float high) {
    uint16_t pair;
    if (dtype == FOVEA_I8) {
        uint32_t word;
        __asm__("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;"
                : "=r"(word)
                : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
        return (uint16_t)word;
    }
#if PTX_ARCH >= 890
    if (dtype == FOVEA_E4M3)
        __asm__("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else
        __asm__("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#else
    if (dtype == FOVEA_E4M3)
        pair = (uint16_t)(float_to_e4m3(low) | float_to_e4m3(high) << 8);
    else
        pair = (uint16_t)(float_to_e5m2(low) | float_to_e5m2(high) << 8);
#endif
    return pair;
}

/* Four values to E4M3, saturating, from sm_89. Joined this way, the halves cost no instruction. */
INLINE uint32_t pack_e4m3_word(const float *x) {
    uint32_t word;
    __asm__("mov.b32 %0, {%1, %2};"
            : "=r"(word)
            : "h"(pack_bytes(FOVEA_E4M3, x[0], x[1])), "h"(pack_bytes(FOVEA_E4M3, x[2], x[3])));
    return word;
}

/* Four values to unsigned bytes, saturating; NaN becomes 0. From sm_86, ptxas makes two instructions of it.
 */
INLINE uint32_t pack_unsigned_word(const float *x) {
    uint32_t word;
    __asm__("{.reg .s32 a, b, c, d; .reg .b32 high;"
            "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
            "cvt.pack.sat.u8.s32.b32 high, d, c, 0; cvt.pack.sat.u8.s32.b32 %0, b, a, high;}"
            : "=r"(word)
            : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
    return word;
}

INLINE uint32_t e4m3_pair_to_f16(uint16_t bytes) {
    uint32_t pair;
#if PTX_ARCH >= 890
    __asm__("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
#else
    /* Moved into F16's fields, a value is 2^8 too small. Only NaN carries into the top exponent bit
     * when 1 is added, and setting that bit makes it F16's NaN. */
    uint32_t tops = byte_permute(bytes, 0, 0x1404), magnitudes = tops >> 1 & 0x3f803f80u;
    pair = (tops & 0x80008000u) | magnitudes | ((magnitudes + 0x00800080u) & 0x40004000u);
    pair = multiply_pairs(pair, 0x5c005c00u);
#endif
    return pair;
}

INLINE uint32_t i8_pair_to_f16(uint16_t bytes) {
    /* Under the high byte 0x64, a low byte b reads as 1024 + b. */
    return subtract_pairs(byte_permute(bytes, 0x64u, 0x4140) ^ 0x00800080u, 0x64806480u);
}

/* From E4M3, E5M2 or I8 to F16 or BF16, exactly. F16 is much the cheaper. */
INLINE uint32_t widen_pair(int to, int from, uint16_t bytes) {
    uint32_t pair = from == FOVEA_E4M3 ? e4m3_pair_to_f16(bytes)
                    : from == FOVEA_I8 ? i8_pair_to_f16(bytes)
                                       : byte_permute(bytes, 0, 0x1404);
    if (to == FOVEA_F16) return pair;
    return byte_permute(float_bits(unpack_pair(FOVEA_F16, pair, 0)),
                        float_bits(unpack_pair(FOVEA_F16, pair, 1)), 0x7632);
}

#endif
