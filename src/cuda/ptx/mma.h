/* A warp's matrix product (mma.sync). */
#ifndef FOVEA_PTX_MMA_H
#define FOVEA_PTX_MMA_H

#include "core/common.h"
#include "fovea.h"
#include "ptx/target.h"

#define MMA(depth, types)                                                                                   \
    __asm__("mma.sync.aligned.m16n8" depth ".row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}," \
            " {%8, %9}, {%0, %1, %2, %3};"                                                                  \
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/* D (16x8) += A (16x16) B (16x8), in F16 or, from sm_80, BF16. With g = lane / 4 and c = 2 (lane % 4):
 * a[i] is columns c + 8 (i / 2) and the next of row g + 8 (i % 2); b0 and b1 are rows c and c + 8, each
 * with the next, of column g; d[i] is column c + i % 2 of row g + 8 (i / 2). */
INLINE void mma_16x8x16(int dtype, float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
#if PTX_ARCH >= 800
    if (dtype == FOVEA_F16)
        MMA("k16", "f16.f16");
    else
        MMA("k16", "bf16.bf16");
#else
    if (dtype != FOVEA_F16) __trap();
    FOR_UNROLLED (i, 2)
        __asm__("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6},"
                " {%0, %1, %2, %3};"
                : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
#endif
}

/* D (16x8) += A (16x8) B (8x8) in TF32, from sm_80. A word is one element, where mma_16x8x16 has a pair. */
INLINE void mma_16x8x8_tf32(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
#if PTX_ARCH >= 800
    MMA("k8", "tf32.tf32");
#else
    __trap();
#endif
}

#endif
