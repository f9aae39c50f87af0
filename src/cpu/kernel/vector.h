/* Vectors of LANES elements, and the few operations that each instruction set spells in its own way.
 *
 * A file in isa/ defines ARCHITECTURE and these constants:
 *
 *     LANES, REGISTERS   floats in a vector, and vector registers
 *     PACK               elements in a packet of a product's operands; see products/product.h
 *     PANEL_VECTORS      the most vectors of rows that go through the inner loops together
 *     KEY_BLOCK          the most keys in one step of the online softmax
 *
 * It includes this header, defines the functions declared under "Primitives", chooses its products, and
 * includes entries.h. The rest is the vector extension that GCC and Clang share. */
#ifndef FOVEA_CPU_KERNEL_VECTOR_H
#define FOVEA_CPU_KERNEL_VECTOR_H

#include <string.h>

#include "core/common.h"

/* For functions whose loop bounds are constants only at the call. */
#ifdef ROLLED_LOOPS /* for a model, which should rather compile quickly than run quickly */
#define FORCE_INLINE static inline
#else
#define FORCE_INLINE static inline __attribute__((always_inline))
#endif
/* For inner loops, which should have the registers to themselves. */
#define OUT_OF_LINE static __attribute__((noinline))

/* Arrays of vectors stay in registers only if their loops unroll completely. Given a count, Clang would
 * unroll partly, before inlining has made the bound a constant. */
#undef UNROLL
#if defined(ROLLED_LOOPS)
#define UNROLL
#elif defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));

enum { PANEL_ROWS = PANEL_VECTORS * LANES };

/* Calls function(width, ...) with `width` as a constant, if it is a whole number of vectors. */
#define WITH_WIDE_WIDTH(width, function, ...)                                            \
    do {                                                                                 \
        if ((width) == PANEL_ROWS) function(PANEL_ROWS, __VA_ARGS__);                    \
        if ((width) == 3 * LANES && PANEL_VECTORS > 3) function(3 * LANES, __VA_ARGS__); \
        if ((width) == 2 * LANES && PANEL_VECTORS > 2) function(2 * LANES, __VA_ARGS__); \
        if ((width) == LANES) function(LANES, __VA_ARGS__);                              \
    } while (0)
static_assert(PANEL_VECTORS >= 2 && PANEL_VECTORS <= 4, "every width is listed");

/* ---- Primitives ---- */

FORCE_INLINE vec multiply_add(vec a, vec b, vec c);
/* NaN if `b` is. If only `a` is, either operand. */
FORCE_INLINE vec maximum(vec a, vec b);
/* `then` where a < b, which is false for NaN, and elsewhere `otherwise`. */
FORCE_INLINE vec if_less(vec a, vec b, vec then, vec otherwise);
/* Every second lane of `a`, then of `b`. */
FORCE_INLINE vec even_lanes(vec a, vec b);
FORCE_INLINE vec odd_lanes(vec a, vec b);
/* Both extend the sign. */
FORCE_INLINE ivec load_signed_bytes(const void *from);
FORCE_INLINE hvec load_bytes_as_halves(const void *from);
FORCE_INLINE uvec widen(hvec x);
FORCE_INLINE vec from_f16(hvec x);
FORCE_INLINE hvec to_f16(vec x);

/* ---- Common to all ---- */

FORCE_INLINE vec splat(float x) {
    return x - (vec){0}; /* unlike adding zero, this is exact for -0, so it compiles to a broadcast */
}

FORCE_INLINE vec load(const void *from) {
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

FORCE_INLINE hvec load_halves(const void *from) {
    hvec x;
    memcpy(&x, from, sizeof x);
    return x;
}

FORCE_INLINE void store(void *to, vec x) {
    memcpy(to, &x, sizeof x);
}

FORCE_INLINE vec to_floats(ivec x) {
    return __builtin_convertvector(x, vec);
}

/* `mask` is the result of a comparison. */
FORCE_INLINE vec blend(ivec mask, vec then, vec otherwise) {
    return (vec)((mask & (ivec)then) | (~mask & (ivec)otherwise));
}

FORCE_INLINE vec magnitude(vec x) {
    return (vec)((ivec)x & INT32_MAX);
}

/* Lane i of the result is the sum of the lanes of x[i]. Overwrites x. */
FORCE_INLINE vec sum_each(vec x[LANES]) {
    FOR_UNROLLED (round, __builtin_ctz(LANES)) {
        FOR_UNROLLED (i, LANES / 2) {
            if (i < LANES / 2 >> round)
                x[i] = even_lanes(x[2 * i], x[2 * i + 1]) + odd_lanes(x[2 * i], x[2 * i + 1]);
        }
    }
    return x[0];
}

/* Transposes a square of LANES by LANES floats. Each round rotates the bits of an element's index by one. */
static void transpose(const float *from, int64_t from_pitch, float *to, int64_t to_pitch) {
    vec x[LANES], y[LANES];
    FOR_UNROLLED (i, LANES) x[i] = load(from + i * from_pitch);
    FOR_UNROLLED (round, __builtin_ctz(LANES)) {
        FOR_UNROLLED (i, LANES / 2) {
            y[i] = even_lanes(x[2 * i], x[2 * i + 1]);
            y[LANES / 2 + i] = odd_lanes(x[2 * i], x[2 * i + 1]);
        }
        FOR_UNROLLED (i, LANES) x[i] = y[i];
    }
    FOR_UNROLLED (i, LANES) store(to + i * to_pitch, x[i]);
}

#endif
