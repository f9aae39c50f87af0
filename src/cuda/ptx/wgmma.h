/* A warpgroup's asynchronous matrix product (wgmma), on sm_90a. */
#ifndef FOVEA_PTX_WGMMA_H
#define FOVEA_PTX_WGMMA_H

#include "core/common.h"
#include "fovea.h"
#include "ptx/descriptor.h"
#include "ptx/wgmma_operands.h"

INLINE void wgmma_fence(void) {
    __asm__ volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

INLINE void wgmma_commit(void) {
    __asm__ volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Returns when at most n committed groups are pending. */
#define WGMMA_WAIT(n) __asm__ volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(n) : "memory")

/* clang-format off */

/* D (64 x n) = A (64 x k) B (k x n), plus D if `accumulate`, where k elements are 32 bytes. A is a
 * descriptor (SS) or four words in mma.sync's layout (RS). B is stored with k contiguous, or with n
 * contiguous if `transpose_b`, which only 16-bit types allow. `n` expands to a literal that
 * wgmma_operands.h lists; the types and `transpose_b` are constants. */
#define WGMMA_SS(n, dtype, d, a, b, accumulate, transpose_b) \
    WGMMA_FLOAT(FORM_SS, n, dtype, dtype, d, a, b, accumulate, transpose_b)
#define WGMMA_RS(n, dtype, d, a, b, accumulate, transpose_b) \
    WGMMA_FLOAT(FORM_RS, n, dtype, dtype, d, a, b, accumulate, transpose_b)

/* For 16-bit types, with m contiguous in A and n contiguous in B. */
#define WGMMA_SS_TRANSPOSED(n, dtype, d, a, b, accumulate)                                     \
    do {                                                                                       \
        if ((dtype) == FOVEA_F16)                                                              \
            NUMBERED(n, FORM_SS, "k16.f32.f16.f16", "+f", TAIL_BOTH, d, a, b, accumulate, 1);   \
        else                                                                                   \
            NUMBERED(n, FORM_SS, "k16.f32.bf16.bf16", "+f", TAIL_BOTH, d, a, b, accumulate, 1); \
    } while (0)

/* One FP8 type for A and another for B. */
#define WGMMA_SS_MIXED(n, a_type, b_type, d, a, b, accumulate) \
    WGMMA_FLOAT(FORM_SS, n, a_type, b_type, d, a, b, accumulate, 0)
#define WGMMA_RS_MIXED(n, a_type, b_type, d, a, b, accumulate) \
    WGMMA_FLOAT(FORM_RS, n, a_type, b_type, d, a, b, accumulate, 0)

/* Signed bytes into int32_t accumulators; in the U8 form, A is unsigned. */
#define WGMMA_SS_I8(n, ...) NUMBERED(n, FORM_SS, "k32.s32.s8.s8", "+r", TAIL_INT, __VA_ARGS__, 0)
#define WGMMA_RS_I8(n, ...) NUMBERED(n, FORM_RS, "k32.s32.s8.s8", "+r", TAIL_INT, __VA_ARGS__, 0)
#define WGMMA_RS_U8(n, ...) NUMBERED(n, FORM_RS, "k32.s32.u8.s8", "+r", TAIL_INT, __VA_ARGS__, 0)

#define WGMMA_FLOAT(form, n, a_type, b_type, ...)                                \
    do {                                                                         \
        if ((a_type) == FOVEA_F16)                                               \
            NUMBERED(n, form, "k16.f32.f16.f16", "+f", TAIL_16, __VA_ARGS__);    \
        else if ((a_type) == FOVEA_BF16)                                         \
            NUMBERED(n, form, "k16.f32.bf16.bf16", "+f", TAIL_16, __VA_ARGS__);  \
        else if ((a_type) == FOVEA_E4M3 && (b_type) == FOVEA_E4M3)               \
            NUMBERED(n, form, "k32.f32.e4m3.e4m3", "+f", TAIL_FP8, __VA_ARGS__); \
        else if ((a_type) == FOVEA_E4M3)                                         \
            NUMBERED(n, form, "k32.f32.e4m3.e5m2", "+f", TAIL_FP8, __VA_ARGS__); \
        else if ((b_type) == FOVEA_E4M3)                                         \
            NUMBERED(n, form, "k32.f32.e5m2.e4m3", "+f", TAIL_FP8, __VA_ARGS__); \
        else                                                                     \
            NUMBERED(n, form, "k32.f32.e5m2.e5m2", "+f", TAIL_FP8, __VA_ARGS__); \
    } while (0)

#define NUMBERED(n, ...) NUMBER_##n(__VA_ARGS__)

/* The immediates that end an instruction: the signs of A and B, then which of them are transposed. */
#define TAIL_16(transposes) ", 1, 1, " transposes
#define TAIL_BOTH(transposes) ", 1, 1, 1, 1"
#define TAIL_FP8(transposes) ", 1, 1"
#define TAIL_INT(transposes) ""

#define WGMMA_TEXT(n, types, accumulate, operands, tail)                                    \
    "{.reg .pred p; setp.ne.b32 p, %" #accumulate ", 0; wgmma.mma_async.sync.aligned.m64n" \
    #n types " {" NAMES_##n "}, " operands ", p" tail ";}"

#define FORM_SS(n, i0, i1, i2, i3, i4, i5, i6, types, as, tail, d, a, b, accumulate, transpose_b) \
    __asm__ volatile(WGMMA_TEXT(n, types, i2, "%" #i0 ", %" #i1, tail("0, %" #i3))                \
                     : BIND_##n(as, d)                                                            \
                     : "l"(a), "l"(b), "r"((int)(accumulate)), "n"((int)(transpose_b)))

#define FORM_RS(n, i0, i1, i2, i3, i4, i5, i6, types, as, tail, d, a, b, accumulate, transpose_b)     \
    __asm__ volatile(WGMMA_TEXT(n, types, i5, "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4,      \
                                tail("%" #i6))                                                        \
                     : BIND_##n(as, d)                                                                \
                     : "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "l"(b), "r"((int)(accumulate)), \
                       "n"((int)(transpose_b)))

/* clang-format on */

#endif
