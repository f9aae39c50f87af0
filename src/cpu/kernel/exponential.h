/* exp and tanh on vectors. Both pass NaN on. */
#ifndef FOVEA_CPU_KERNEL_EXPONENTIAL_H
#define FOVEA_CPU_KERNEL_EXPONENTIAL_H

#include "cpu/kernel/vector.h"

/* Below this, exp gives 0 rather than a subnormal number, on which many processors are slow. */
#define EXP_UNDERFLOW (-87.0f)

/* Splits exp(x * unit) into `power` * 2^`fraction`, with |fraction| <= 1/2. The exponent must lie in
 * [EXP_UNDERFLOW, 0]. */
FORCE_INLINE void split_exp(vec x, float unit, vec *power, vec *fraction) {
    /* Adding this rounds to a whole number, and leaves that number's biased exponent in the low bits. */
    vec rounder = splat(0x1.8p23f + 127), factor = splat(unit * LOG2_E);
    vec rounded = multiply_add(x, factor, rounder);
    *power = (vec)((uvec)rounded << 23);
    *fraction = multiply_add(x, factor, rounder - rounded);
}

/* Coefficients start with the constant one. */
FORCE_INLINE vec polynomial(vec x, const float *coefficients, int count) {
    vec y = splat(coefficients[count - 1]);
    FOR_UNROLLED (i, count - 1) y = multiply_add(y, x, splat(coefficients[count - 2 - i]));
    return y;
}

/* exp(x * unit) for x <= 0 < unit. It is exactly 1 at 0, and exactly 0 at -inf. A `rough` one is within
 * 1.1e-4, which serves a result that will be rounded to bf16. */
FORCE_INLINE vec exp_nonpositive(vec x, float unit, bool rough) {
    /* The minimax fits of 2^f by relative error, with the constant held at 1. */
    static const float FINE[] = {
        1, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f};
    static const float ROUGH[] = {1, 0.693282932f, 0.242210959f, 0.0550089311f};
    vec power, fraction;
    split_exp(x, unit, &power, &fraction);
    vec y = rough ? polynomial(fraction, ROUGH, COUNT_OF(ROUGH)) : polynomial(fraction, FINE, COUNT_OF(FINE));
    return if_less(x, splat(EXP_UNDERFLOW / unit), splat(0), power * y);
}

/* tanh|x| = -e / (2 + e), where e = exp(-2|x|) - 1. A large softcap magnifies any absolute error near
 * 0, so e is summed without its constant term rather than found by subtraction. */
FORCE_INLINE vec hyperbolic_tangent(vec x) {
    static const float TAYLOR[] = {1, 1.0f / 2, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040};
    vec exponent = -2 * magnitude(x), lowest = splat(EXP_UNDERFLOW), power, fraction;
    split_exp(if_less(exponent, lowest, lowest, exponent), 1, &power, &fraction);
    vec rest = fraction * LN_2;
    vec e = multiply_add(power, rest * polynomial(rest, TAYLOR, COUNT_OF(TAYLOR)), power - 1);
    return (vec)((ivec)magnitude(e / (2 + e)) | ((ivec)x & INT32_MIN));
}

#endif
