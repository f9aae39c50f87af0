/* Q K in fp32 for a block of FP8 operands. The 8-bit tensor cores keep about 13 bits of a sum, which is
 * enough for a weight but not for a score that is reported alone: as a row's maximum, or as the
 * log-sum-exp of a row with few keys. Here a warp widens both operands and uses mma.sync instead. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_BYTES_EXACT_SCORES_H
#define FOVEA_CUDA_KERNELS_HOPPER_BYTES_EXACT_SCORES_H

#include "cuda/kernels/hopper/pipeline/boxes.h"
#include "cuda/shared/this_variant.h"
#include "ptx/convert.h"
#include "ptx/memory.h"
#include "ptx/mma.h"
#include "ptx/thread.h"

/* A row that sees a whole block has a log-sum-exp far above its scores' errors, unless it is lowered. */
INLINE bool needs_exact_scores(const fv_attention *a, bool is_edge) {
    if (V_SCORED && (a->row_max.dtype || (a->lse.dtype && (a->alibi_slopes.dtype || a->bias.dtype))))
        return true;
    return V_SERVES(FEATURE_LSE) && is_edge && a->lse.dtype;
}

/* Two of the four channels in a word. */
INLINE uint32_t widen_half(uint32_t word, int half) {
    return widen_pair(FOVEA_F16, V_Q_TYPE, half_of(word, half));
}

/* For the warp's 16 rows of the tile `q`, 16 channels at a time, as few registers are free. Both operands
 * have those channels in the same wrong order. */
INLINE void find_exact_scores(float *scores, uint32_t q, uint32_t k, int32_t warp_row) {
    uint32_t lane = (uint32_t)lane_index();
    FOR_UNROLLED (i, V_KEYS / 2) scores[i] = 0;
    NO_UNROLL for (uint32_t chunk = 0; chunk < V_DIM / 16; chunk++) {
        uint32_t panel = chunk / 8 * PANEL_BYTES, words[4], left[4];
        load_matrix_x4(words, chunk_address(q + panel * V_ROWS, (uint32_t)warp_row + lane % 16, chunk % 8));
        FOR_UNROLLED (i, 4) left[i] = widen_half(words[i % 2], i / 2);
        FOR_UNROLLED (n, V_KEYS / 32) {
            load_matrix_x4(words, chunk_address(k + panel * V_KEYS, lane, chunk % 8) + n * 32 * PANEL_BYTES);
            FOR_UNROLLED (i, 4)
                mma_16x8x16(FOVEA_F16, scores + 16 * n + 4 * i, left, widen_half(words[i], 0),
                            widen_half(words[i], 1));
        }
    }
}

#endif
