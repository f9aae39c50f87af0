/* Online softmax with 8-bit weights, which have too little range to share a row's reference.
 *
 * Each row of each block is weighed against its own largest score, so that it fills the type. The
 * block's product with V is then multiplied by the block's weight, an fp32 factor. That has range to spare:
 * the row's reference moves only when a score outgrows it by far. References are in true scores. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_BYTES_WEIGHTS_H
#define FOVEA_CUDA_KERNELS_HOPPER_BYTES_WEIGHTS_H

#include "cuda/kernels/hopper/bytes/factors.h"
#include "cuda/tile/softmax.h"

enum {
    SPAN_SCORES = V_SCALE_KEYS / 2, /* a lane's registers for one span */
    SLICE_KEYS = 32,                /* that one instruction of P V sums over */
    SLICES = V_KEYS / SLICE_KEYS
};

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

/* Weights are unsigned bytes up to 255 beside integer values, and otherwise E4M3 up to 256. */
#define LOG2_OF_LARGEST_WEIGHT (V_V_TYPE == FOVEA_I8 ? 7.99435344f : 8.0f)

INLINE uint32_t pack_unsigned_word(const float *w) {
    uint32_t rounded[4]; /* adding 2^23 leaves the nearest integer in the low byte */
    FOR_UNROLLED (i, 4) rounded[i] = float_bits(w[i] + 0x1p23f);
    return byte_permute(byte_permute(rounded[0], rounded[1], 0x40),
                        byte_permute(rounded[2], rounded[3], 0x40), 0x5410);
}

/* The largest or least of row r's scores in a span, by the order of their bits as integers. */
INLINE uint32_t extreme_bits(const float *scores, int r, bool largest) {
    uint32_t found = float_bits(scores[2 * r]);
    FOR_UNROLLED (j, V_SCALE_KEYS / 8) {
        uint32_t x = float_bits(scores[4 * j + 2 * r]), y = float_bits(scores[4 * j + 2 * r + 1]);
        found = largest ? largest_signed(found, x, y) : least_unsigned(found, x, y);
    }
    return found;
}

/* An integer maximum takes three operands, and is right unless all of the scores are negative. Their
 * bits then have the opposite order. */
INLINE void find_lane_maxima(float largest[2][SPANS], const float *scores) {
    uint32_t signs = 0;
    FOR_UNROLLED (r, 2)
        FOR_UNROLLED (s, SPANS) {
            largest[r][s] = bits_float(extreme_bits(scores + s * SPAN_SCORES, r, true));
            signs |= float_bits(largest[r][s]);
        }
    if (!any_lane(signs >> 31)) return;
    FOR_UNROLLED (r, 2)
        FOR_UNROLLED (s, SPANS)
            largest[r][s] =
                fmaxf(largest[r][s], bits_float(extreme_bits(scores + s * SPAN_SCORES, r, false)));
}

/* Fills in all but the units. */
INLINE void find_levels(block_levels *b, const float *scores, const block_factors *f) {
    float maxima[2][SPANS];
    find_lane_maxima(maxima, scores);
    FOR_UNROLLED (r, 2) {
        float peak = -INFINITY, level = -INFINITY;
        FOR_UNROLLED (s, SPANS) {
            float largest = maxima[r][s] * b->unit[r][s];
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

/* The rare work before a block can be weighed. `out` has `columns` columns and follows the references. */
INLINE void prepare_rows(softmax_rows *rows, block_levels *b, float *scores, float headroom, float *out,
                         int columns) {
    bool outgrown[2], huge = is_huge(b, 0) | is_huge(b, 1);
    FOR_UNROLLED (r, 2) outgrown[r] = b->peak[r] > rows->reference[r] + headroom;
    if (!RARELY(any_lane(outgrown[0] | outgrown[1] | huge))) return;
    if (any_lane(huge)) subtract_huge_peaks(b, scores);
    float factor[2];
    FOR_UNROLLED (r, 2) {
        factor[r] = move_reference(rows, r, outgrown[r] ? b->peak[r] : rows->reference[r], LOG2_E);
        rows->sum[r] *= factor[r];
    }
    scale_rows(out, columns, factor);
}

/* Packs the weights of a slice of keys as the left operand of P V, in the order of transpose.h.
 * `sum` runs over the slices of a block. */
INLINE void weigh_slice(uint32_t *weights, float *sum, const float *scores, const block_levels *b,
                        const block_factors *f, int slice) {
    int span = slice * SLICE_KEYS / V_SCALE_KEYS;
    float part[2];
    FOR_UNROLLED (i, 4) {
        int r = i % 2;
        const float *x = scores + slice * SLICE_KEYS / 2 + i / 2 * 8 + 2 * r;
        float shift = SPANS > 1 ? f->log_ratio[span] - b->origin[r] : -b->origin[r];
        float offset = fmaf(shift, LOG2_E, LOG2_OF_LARGEST_WEIGHT), w[4];
        FOR_UNROLLED (j, 4) {
            w[j] = fast_exp2(fmaf(x[j / 2 * 4 + j % 2], b->unit[r][span] * LOG2_E, offset));
            part[r] = i < 2 && j == 0 ? w[j] : part[r] + w[j];
        }
        weights[4 * slice + i] = V_V_TYPE == FOVEA_I8 ? pack_unsigned_word(w) : pack_e4m3_word(w);
    }
    FOR_UNROLLED (r, 2) {
        if (SPANS > 1) part[r] *= f->inverse_ratio[span];
        sum[r] = slice == 0 ? part[r] : sum[r] + part[r];
    }
}

/* Adds a weighed block to its rows' sums, and gives the factor for its product with V. */
INLINE void count_block(softmax_rows *rows, float *block_weight, const float *sum, const block_levels *b,
                        const block_factors *f) {
    FOR_UNROLLED (r, 2) {
        float exponent = fmaf(b->level[r] - rows->reference[r], LOG2_E, -LOG2_OF_LARGEST_WEIGHT);
        float weight = fast_exp2(fmaxf(exponent, -INFINITY)); /* NaN if the row has seen nothing */
        rows->sum[r] = fmaf(sum[r], weight, rows->sum[r]);
        block_weight[r] = weight * f->v;
    }
}

#endif
