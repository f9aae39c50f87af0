/* Sums in global memory that several thread blocks add to. They stay in L2, and a thread's operations on one
 * address keep their order. Each function takes SUM_WIDTH floats, which are aligned to their size. */
#ifndef FOVEA_PTX_SUMS_H
#define FOVEA_PTX_SUMS_H

#include "core/common.h"
#include "ptx/target.h"

#if PTX_ARCH >= 900
enum { SUM_WIDTH = 4 };
#define WRITE_SUMS(instruction)                                                                       \
    __asm__ volatile(instruction ".v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(x[0]), "f"(x[1]), \
                     "f"(x[2]), "f"(x[3]))
#define READ_SUMS(instruction)                                        \
    __asm__ volatile(instruction ".v4.f32 {%0, %1, %2, %3}, [%4];"    \
                     : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3]) \
                     : "l"(sums)                                      \
                     : "memory")
#else
enum { SUM_WIDTH = 1 };
#define WRITE_SUMS(instruction) __asm__ volatile(instruction ".f32 [%0], %1;" ::"l"(sums), "f"(x[0]))
#define READ_SUMS(instruction) \
    __asm__ volatile(instruction ".f32 %0, [%1];" : "=f"(x[0]) : "l"(sums) : "memory")
#endif

INLINE void start_sums(float *sums, const float *x) {
    WRITE_SUMS("st.global");
}

INLINE void add_to_sums(float *sums, const float *x) {
    WRITE_SUMS("red.global.add");
}

INLINE void load_sums(float *x, const float *sums) {
    READ_SUMS("ld.relaxed.gpu.global");
}

#endif
