/* Simulated twin of src/cuda/ptx/convert.h. */
#ifndef FOVEA_SIM_PTX_CONVERT_H
#define FOVEA_SIM_PTX_CONVERT_H

#include "core/rules/element.h"
#include "ptx/math.h"

INLINE uint32_t pack_pair(int dtype, float low, float high) {
    if (dtype == FOVEA_F16) return float_to_f16(low) | (uint32_t)float_to_f16(high) << 16;
    return float_to_bf16(low) | (uint32_t)float_to_bf16(high) << 16;
}

INLINE float unpack_pair(int dtype, uint32_t pair, int half) {
    uint16_t code = (uint16_t)(pair >> 16 * half);
    return dtype == FOVEA_BF16 ? bf16_to_float(code) : f16_to_float(code);
}

INLINE uint32_t subtract_pairs(uint32_t x, uint32_t y) {
    return pack_pair(FOVEA_F16, unpack_pair(FOVEA_F16, x, 0) - unpack_pair(FOVEA_F16, y, 0),
                     unpack_pair(FOVEA_F16, x, 1) - unpack_pair(FOVEA_F16, y, 1));
}

INLINE uint32_t multiply_pairs(uint32_t x, uint32_t y) {
    return pack_pair(FOVEA_F16, unpack_pair(FOVEA_F16, x, 0) * unpack_pair(FOVEA_F16, y, 0),
                     unpack_pair(FOVEA_F16, x, 1) * unpack_pair(FOVEA_F16, y, 1));
}

INLINE uint32_t finite_bf16_pair(uint32_t pair) {
    uint32_t low = pair & 0x7fffu, high = pair & 0x7fff0000u;
    return (pair & 0x80008000u) | (low < 0x7f7fu ? low : 0x7f7fu) | (high < 0x7f7f0000u ? high : 0x7f7f0000u);
}

INLINE uint8_t float_to_byte(int dtype, float x) {
    if (dtype == FOVEA_I8) return (uint8_t)float_to_i8(x);
    return dtype == FOVEA_E4M3 ? float_to_e4m3(x) : float_to_e5m2(x);
}

INLINE uint16_t pack_bytes(int dtype, float low, float high) {
    return (uint16_t)(float_to_byte(dtype, low) | float_to_byte(dtype, high) << 8);
}

INLINE uint32_t pack_e4m3_word(const float *x) {
    return pack_bytes(FOVEA_E4M3, x[0], x[1]) | (uint32_t)pack_bytes(FOVEA_E4M3, x[2], x[3]) << 16;
}

INLINE uint32_t pack_unsigned_word(const float *x) {
    uint32_t word = 0;
    for (int i = 0; i < 4; i++) word |= (uint32_t)rintf(fminf(fmaxf(x[i], 0), 255)) << 8 * i;
    return word;
}

INLINE float byte_to_float(int dtype, uint8_t code) {
    if (dtype == FOVEA_I8) return (float)(int8_t)code;
    return dtype == FOVEA_E4M3 ? e4m3_to_float(code) : e5m2_to_float(code);
}

INLINE uint32_t widen_pair(int to, int from, uint16_t bytes) {
    return pack_pair(to, byte_to_float(from, (uint8_t)bytes), byte_to_float(from, (uint8_t)(bytes >> 8)));
}

#endif
