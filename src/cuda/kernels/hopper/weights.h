/* Online softmax with 8-bit weights, which have too little range to share a row's reference.
 *
 * Each row of each block is weighed against its own largest score, so that it fills the type. The
 * block's product with V then counts for a `share`, which is an fp32 factor. That has range to spare:
 * the row's reference moves only when a score outgrows it by far. References are in true scores. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_WEIGHTS_H
#define FOVEA_CUDA_KERNELS_HOPPER_WEIGHTS_H

#include "cuda/kernels/hopper/factors.h"
#include "cuda/tile/softmax.h"

enum { SPAN_SCORES = V_SCALE_KEYS / 2 }; /* a lane's registers for one span */

/* How far a score may exceed its row's reference. */
#define HEADROOM 20.0f
/* Up to here, a score and its level may be subtracted by a fused multiply-add; see tile/softmax.h. */
#define LARGEST_FUSED 0x1p9f

typedef struct {
    float unit[2][SPANS]; /* positive; turns a register into a score */
    float peak[2];        /* the row's largest score in the block */
    float level[2];       /* the same with the ratios of V's factors: what gets the largest weight */
    float origin[2];      /* what remains to be subtracted from the scores */
} block_levels;

/* Weights are unsigned bytes beside integer values, and otherwise E4M3. The largest is exact in both. */
INLINE float log2_of_largest_weight(int v_type) {
    return v_type == FOVEA_I8 ? 7.99435344f /* 255 */ : 8;
}

INLINE uint32_t pack_weights(int v_type, const float *w) {
    if (v_type != FOVEA_I8) return pack_e4m3_word(w);
    uint32_t rounded[4]; /* adding 2^23 leaves the nearest integer in the low byte */
    FOR_UNROLLED (i, 4) rounded[i] = float_bits(w[i] + 0x1p23f);
    return byte_permute(byte_permute(rounded[0], rounded[1], 0x40),
                        byte_permute(rounded[2], rounded[3], 0x40), 0x5410);
}

/* Fills in all but the units. */
INLINE void find_levels(block_levels *b, const float *scores, const block_factors *f) {
    FOR_UNROLLED (r, 2) {
        float peak = -INFINITY, level = -INFINITY;
        FOR_UNROLLED (s, SPANS) {
            float largest = largest_in_lane(scores + s * SPAN_SCORES, V_SCALE_KEYS, r) * b->unit[r][s];
            peak = fmaxf(peak, largest);
            if (SPANS > 1) level = fmaxf(level, largest + f->log_ratio[s]);
        }
        b->peak[r] = quad_max(peak);
        b->level[r] = SPANS > 1 ? quad_max(level) : b->peak[r];
        b->origin[r] = b->peak[r] == -INFINITY ? 0 : b->level[r];
    }
}

INLINE bool is_huge(const block_levels *b, int r) {
    return fabsf(b->origin[r]) > LARGEST_FUSED;
}

/* Subtracts the peak of a huge row from its scores, which is exact for the largest. Other rows keep
 * their bits. */
INLINE void subtract_huge_peaks(block_levels *b, float *scores) {
    FOR_UNROLLED (r, 2) {
        bool huge = is_huge(b, r);
        FOR_UNROLLED (j, V_KEYS / 4) {
            int i = j / 2 * 4 + 2 * r + j % 2;
            float below = rounded_product(scores[i], b->unit[r][i / SPAN_SCORES]) - b->peak[r];
            scores[i] = huge ? below : scores[i];
        }
        FOR_UNROLLED (s, SPANS) b->unit[r][s] = huge ? 1 : b->unit[r][s];
        b->level[r] = huge ? b->peak[r] : b->level[r];
        b->origin[r] = huge ? 0 : b->origin[r];
    }
}

/* The rare work before a block can be weighed. `out`, and the `share` of a product that is still to be
 * added to it, follow the references; a tile's first block has no `columns` of either. */
INLINE void prepare_rows(softmax_rows *rows, block_levels *b, float *scores, float headroom, float *out,
                         int columns, float *share) {
    bool outgrown[2], huge = is_huge(b, 0) || is_huge(b, 1);
    FOR_UNROLLED (r, 2) {
        if (!columns) rows->reference[r] = b->peak[r], rows->sum[r] = 0;
        outgrown[r] = columns && b->peak[r] > rows->reference[r] + headroom;
    }
    if (__builtin_expect(!any_lane(outgrown[0] || outgrown[1] || huge), 1)) return;
    if (any_lane(huge)) subtract_huge_peaks(b, scores);
    if (!columns) return;
    float factor[2];
    FOR_UNROLLED (r, 2) {
        factor[r] = move_reference(rows, r, outgrown[r] ? b->peak[r] : rows->reference[r], LOG2_E);
        rows->sum[r] *= factor[r];
        share[r] *= factor[r];
    }
    scale_rows(out, columns, factor);
}

/* Packs the weights as the left operand of P V, for keys in the order of hopper/transpose.h, and gives
 * the share of that product. */
INLINE void weigh_block(softmax_rows *rows, uint32_t *weights, float *share, const float *scores,
                        const block_levels *b, const block_factors *f, int v_type) {
    float top = log2_of_largest_weight(v_type), sum[2] = {0, 0};
    FOR_UNROLLED (s, SPANS) {
        float span_sum[2];
        FOR_UNROLLED (i, SPAN_SCORES / 4) {
            int r = i % 2;
            const float *x = scores + s * SPAN_SCORES + i / 2 * 8 + 2 * r;
            float offset = fmaf(SPANS > 1 ? f->log_ratio[s] - b->origin[r] : -b->origin[r], LOG2_E, top),
                  w[4];
            FOR_UNROLLED (j, 4) {
                w[j] = fast_exp2(fmaf(x[j / 2 * 4 + j % 2], b->unit[r][s] * LOG2_E, offset));
                span_sum[r] = i < 2 && j == 0 ? w[j] : span_sum[r] + w[j];
            }
            weights[s * SPAN_SCORES / 4 + i] = pack_weights(v_type, w);
        }
        FOR_UNROLLED (r, 2) sum[r] = SPANS > 1 ? fmaf(span_sum[r], f->inverse_ratio[s], sum[r]) : span_sum[r];
    }
    FOR_UNROLLED (r, 2) {
        /* fmaxf also turns the NaN of a row that has seen nothing into -inf. */
        float weight = fast_exp2(fmaxf(fmaf(b->level[r] - rows->reference[r], LOG2_E, -top), -INFINITY));
        rows->sum[r] = fmaf(sum[r], weight, rows->sum[r]);
        share[r] = weight * f->v;
    }
}

#endif
