/* The primitives in plain C, for any number of lanes. */
#ifndef FOVEA_CPU_ISA_GENERIC_H
#define FOVEA_CPU_ISA_GENERIC_H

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

/* Returns a vector of `type` whose lane i is `value`. */
#define RETURN_LANES(type, value)               \
    type lanes = {0};                           \
    FOR_UNROLLED (i, LANES) lanes[i] = (value); \
    return lanes

FORCE_INLINE vec even_lanes(vec a, vec b) {
    RETURN_LANES(vec, (2 * i < LANES ? a : b)[2 * i % LANES]);
}

FORCE_INLINE vec odd_lanes(vec a, vec b) {
    RETURN_LANES(vec, (2 * i < LANES ? a : b)[2 * i % LANES + 1]);
}

FORCE_INLINE ivec load_signed_bytes(const void *from) {
    RETURN_LANES(ivec, (int32_t)((const int8_t *)from)[i]);
}

FORCE_INLINE hvec load_bytes_as_halves(const void *from) {
    RETURN_LANES(hvec, (uint16_t)((const int8_t *)from)[i]);
}

FORCE_INLINE uvec widen(hvec x) {
    return __builtin_convertvector(x, uvec);
}

FORCE_INLINE vec from_f16(hvec x) {
    RETURN_LANES(vec, f16_to_float(x[i]));
}

FORCE_INLINE hvec to_f16(vec x) {
    RETURN_LANES(hvec, float_to_f16(x[i]));
}

#endif
