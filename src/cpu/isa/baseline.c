/* The kernel for any processor, in whatever instructions the compiler's default target has. */
#define ARCHITECTURE "baseline"
enum { LANES = 4, REGISTERS = 16, KEY_BLOCK = 64 };

#include "core/rules/element.h"
#include "cpu/kernel/vector.h"

FORCE_INLINE vec multiply_add(vec a, vec b, vec c) {
    return a * b + c;
}

FORCE_INLINE vec maximum(vec a, vec b) {
    return blend(a > b, a, b);
}

FORCE_INLINE vec if_less(vec a, vec b, vec then, vec otherwise) {
    return blend(a < b, then, otherwise);
}

FORCE_INLINE vec even_lanes(vec a, vec b) {
    return (vec){a[0], a[2], b[0], b[2]};
}

FORCE_INLINE vec odd_lanes(vec a, vec b) {
    return (vec){a[1], a[3], b[1], b[3]};
}

FORCE_INLINE ivec load_signed_bytes(const void *from) {
    const int8_t *bytes = from;
    return (ivec){bytes[0], bytes[1], bytes[2], bytes[3]};
}

FORCE_INLINE uvec widen(hvec x) {
    return __builtin_convertvector(x, uvec);
}

FORCE_INLINE vec from_f16(hvec x) {
    return (vec){f16_to_float(x[0]), f16_to_float(x[1]), f16_to_float(x[2]), f16_to_float(x[3])};
}

FORCE_INLINE hvec to_f16(vec x) {
    return (hvec){float_to_f16(x[0]), float_to_f16(x[1]), float_to_f16(x[2]), float_to_f16(x[3])};
}

#include "cpu/kernel/tile.h"

const fv_cpu_kernel fv_kernel_baseline = KERNEL_ENTRIES;
