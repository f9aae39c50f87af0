/* The dialect of code that both the C compiler and nvcc compile, and the arithmetic all of it needs. */
#ifndef FOVEA_CORE_COMMON_H
#define FOVEA_CORE_COMMON_H

#include <assert.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define INLINE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#else
#define INLINE static inline
#define UNROLL
#define NO_UNROLL
#endif

/* A loop whose index is a constant in each copy of its body, so that the arrays it indexes stay in
 * registers. */
#define FOR_UNROLLED(i, count) UNROLL for (int i = 0; i < (count); i++)

#define RARELY(condition) __builtin_expect(!!(condition), 0)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define LOG2_E 1.44269504088896341f
#define LN_2 0.693147180559945309f

INLINE int32_t min_i32(int32_t a, int32_t b) {
    return a < b ? a : b;
}

INLINE int32_t max_i32(int32_t a, int32_t b) {
    return a > b ? a : b;
}

INLINE int32_t clamp_i32(int32_t x, int32_t low, int32_t high) {
    return min_i32(max_i32(x, low), high);
}

INLINE int64_t min_i64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

INLINE int64_t max_i64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

/* For a >= 0 and b > 0. Unsigned, which divides faster and cannot overflow here. */
INLINE int32_t ceil_div(int32_t a, int32_t b) {
    return (int32_t)(((uint32_t)a + (uint32_t)b - 1) / (uint32_t)b);
}

INLINE int64_t ceil_div_i64(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

INLINE int64_t round_up(int64_t a, int64_t multiple) {
    return ceil_div_i64(a, multiple) * multiple;
}

#endif
