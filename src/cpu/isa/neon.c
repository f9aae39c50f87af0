/* The kernel for 64-bit Arm. */
#include <arm_neon.h>

#define ARCHITECTURE "neon"
enum { LANES = 4, REGISTERS = 32, PACK = 1, PANEL_VECTORS = 3, KEY_BLOCK = 64 };

#include "cpu/kernel/vector.h"

FORCE_INLINE vec multiply_add(vec a, vec b, vec c) {
    return vfmaq_f32(c, a, b);
}

FORCE_INLINE vec maximum(vec a, vec b) {
    return vmaxq_f32(a, b);
}

FORCE_INLINE vec if_less(vec a, vec b, vec then, vec otherwise) {
    return vbslq_f32(vcltq_f32(a, b), then, otherwise);
}

FORCE_INLINE vec even_lanes(vec a, vec b) {
    return vuzp1q_f32(a, b);
}

FORCE_INLINE vec odd_lanes(vec a, vec b) {
    return vuzp2q_f32(a, b);
}

FORCE_INLINE hvec load_bytes_as_halves(const void *from) {
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (hvec)vget_low_s16(vmovl_s8(vcreate_s8(bytes)));
}

FORCE_INLINE ivec load_signed_bytes(const void *from) {
    return vmovl_s16((int16x4_t)load_bytes_as_halves(from));
}

FORCE_INLINE uvec widen(hvec x) {
    return vmovl_u16(x);
}

FORCE_INLINE vec from_f16(hvec x) {
    return vcvt_f32_f16(vreinterpret_f16_u16(x));
}

FORCE_INLINE hvec to_f16(vec x) {
    return vreinterpret_u16_f16(vcvt_f16_f32(x));
}

#include "cpu/products/f32.h"
#include "cpu/products/strips.h"

#include "cpu/kernel/entries.h"

const fv_cpu_kernel fv_kernel_neon = KERNEL_ENTRIES;
