/* Online softmax with 8-bit weights, which have too little range to share a row's reference.
 *
 * Each row of each block is weighed against its own largest score, so that it fills the type. The
 * block's product with V is then multiplied by the block's weight, an fp32 factor. That has range to spare:
 * the row's reference moves only when a score outgrows it by far. References are in true scores.
 *
 * An E4M3 byte, read as an integer, is nearly 8 times the binary logarithm of its value. A linear kernel
 * therefore takes no exponential: a multiply-add and a rounding to an integer give the byte (ExpCast, arXiv
 * 2609.15810). That interpolates linearly between powers of two. The row's sum must then be of those
 * values, so it comes from the tensor cores too. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_BYTES_WEIGHTS_H
#define FOVEA_CUDA_KERNELS_HOPPER_BYTES_WEIGHTS_H

#include "cuda/kernels/hopper/bytes/factors.h"
#include "cuda/tile/softmax.h"

enum {
    SPAN_SCORES = V_SCALE_KEYS / 2, /* a lane's registers for one span */
    SLICE_KEYS = 32,                /* that one instruction of P V sums over */
    SLICES = V_KEYS / SLICE_KEYS
};

static_assert(!V_LINEAR || (SPANS == 1 && V_V_TYPE != FOVEA_I8),
              "all of a block's weights are alike, in E4M3");

/* Up to here, a score and its origin may be subtracted by a fused multiply-add; see tile/softmax.h. */
#define LARGEST_FUSED 0x1p9f

/* The largest weight is 255 as an unsigned byte beside integer values, and otherwise 256 in E4M3. A linear
 * kernel's is 448, the byte 126, where the error of interpolating equals its mean. */
#define LOG2_OF_LARGEST_WEIGHT (V_LINEAR ? 8.80735492f : V_V_TYPE == FOVEA_I8 ? 7.99435344f : 8.0f)
#define LARGEST_BYTE 126.0f

/* A block's rows, ready to be weighed. */
typedef struct {
    float unit[2][SPANS]; /* passes unit_is_safe; turns a register into a score */
    float origin[2];      /* the score that gets the largest weight, with the ratio of its span's V */
    float height[2];      /* how far that is above the row's reference */
} block_levels;

/* The largest or least of row r's registers in a span, by the order of their bits as integers. */
INLINE float extreme_bits(const float *scores, int r, bool largest) {
    uint32_t found = float_bits(scores[2 * r]);
    FOR_UNROLLED (j, V_SCALE_KEYS / 8) {
        uint32_t x = float_bits(scores[4 * j + 2 * r]), y = float_bits(scores[4 * j + 2 * r + 1]);
        found = largest ? largest_signed(found, x, y) : least_unsigned(found, x, y);
    }
    FOR_UNROLLED (i, 2) {
        uint32_t other = shuffle_xor(found, 1 << i);
        found = largest ? largest_signed(found, other, other) : least_unsigned(found, other, other);
    }
    return bits_float(found);
}

INLINE bool has_sign(float x) {
    return float_bits(x) >> 31;
}

INLINE float largest_top(const float *tops) {
    float peak = tops[0];
    FOR_UNROLLED (s, SPANS - 1) peak = fmaxf(peak, tops[s + 1]);
    return peak;
}

/* `tops` are row r's largest scores in each span, from which `subtracted` is still to be taken. */
INLINE void set_level(block_levels *b, int r, const float *tops, float subtracted, float reference,
                      const block_factors *f) {
    float lifted[SPANS];
    FOR_UNROLLED (s, SPANS)
        lifted[s] = SPANS > 1 ? tops[s] - subtracted + f->log_ratio[s] : tops[s] - subtracted;
    b->origin[r] = largest_top(lifted);
    b->height[r] = b->origin[r] - (reference - subtracted);
}

/* Subtracts `peak` from row r's scores if it is `huge`, which is exact for the largest. Other rows keep
 * their bits. */
INLINE void subtract_peak(block_levels *b, float *scores, int r, float peak, bool huge) {
    FOR_UNROLLED (j, V_KEYS / 4) {
        int i = j / 2 * 4 + 2 * r + j % 2;
        float below = rounded_product(scores[i], b->unit[r][i / SPAN_SCORES]) - peak;
        scores[i] = huge ? below : scores[i];
    }
    FOR_UNROLLED (s, SPANS) b->unit[r][s] = huge ? 1 : b->unit[r][s];
}

/* What find_levels leaves out: rows whose scores are all negative or hidden, huge, or far above the
 * reference. Negative numbers have the opposite order to their bits. */
INLINE void correct_levels(block_levels *b, softmax_rows *rows, float tops[2][SPANS], bool any_sign,
                           float *scores, const block_factors *f, float *out) {
    if (any_lane(any_sign)) {
        FOR_UNROLLED (r, 2)
            FOR_UNROLLED (s, SPANS) {
                float least = extreme_bits(scores + s * SPAN_SCORES, r, false);
                if (has_sign(tops[r][s])) tops[r][s] = rounded_product(least, b->unit[r][s]);
            }
    }
    float peak[2];
    bool outgrown[2], huge[2];
    FOR_UNROLLED (r, 2) {
        peak[r] = largest_top(tops[r]);
        outgrown[r] = peak[r] - rows->reference[r] > f->headroom;
        huge[r] = fabsf(peak[r]) > LARGEST_FUSED && peak[r] != -INFINITY;
    }
    if (any_lane(outgrown[0] | outgrown[1] | huge[0] | huge[1])) {
        if (any_lane(huge[0] | huge[1])) {
            FOR_UNROLLED (r, 2) subtract_peak(b, scores, r, peak[r], huge[r]);
        }
        float factor[2];
        FOR_UNROLLED (r, 2) {
            factor[r] = move_reference(rows, r, outgrown[r] ? peak[r] : rows->reference[r], LOG2_E);
            rows->sum[r] *= factor[r];
        }
        scale_rows(out, V_DIM_V, factor);
    }
    FOR_UNROLLED (r, 2) {
        set_level(b, r, tops[r], huge[r] ? peak[r] : 0, rows->reference[r], f);
        if (peak[r] != -INFINITY) continue;
        b->origin[r] = 0;
        b->height[r] = -INFINITY;
    }
}

/* Fills in all but the units. `out` follows the references. An integer maximum takes three operands, and
 * one vote covers all that is unusual, since a step is a chain of latencies. */
INLINE void find_levels(block_levels *b, softmax_rows *rows, float *scores, const block_factors *f,
                        float *out) {
    float tops[2][SPANS];
    bool any_sign = false, usual = true;
    FOR_UNROLLED (r, 2) {
        FOR_UNROLLED (s, SPANS) {
            tops[r][s] = rounded_product(extreme_bits(scores + s * SPAN_SCORES, r, true), b->unit[r][s]);
            any_sign |= has_sign(tops[r][s]);
        }
        float peak = largest_top(tops[r]);
        usual &= (peak - rows->reference[r] <= f->headroom) & (peak <= LARGEST_FUSED);
        set_level(b, r, tops[r], 0, rows->reference[r], f);
    }
    if (RARELY(any_lane(any_sign | !usual))) correct_levels(b, rows, tops, any_sign, scores, f, out);
}

/* Packs the weights of a slice of keys as the left operand of P V, in the order of transpose.h.
 * `sum` runs over the slices of a block, except in a linear kernel. */
INLINE void weigh_slice(uint32_t *weights, float *sum, const float *scores, const block_levels *b,
                        const block_factors *f, int slice) {
    const float rate = V_LINEAR ? 8 * LOG2_E : LOG2_E,
                largest = V_LINEAR ? LARGEST_BYTE : LOG2_OF_LARGEST_WEIGHT;
    int span = slice * SLICE_KEYS / V_SCALE_KEYS;
    float part[2];
    FOR_UNROLLED (i, 4) {
        int r = i % 2;
        const float *x = scores + slice * SLICE_KEYS / 2 + i / 2 * 8 + 2 * r;
        float shift = SPANS > 1 ? f->log_ratio[span] - b->origin[r] : -b->origin[r];
        float offset = fmaf(shift, rate, largest), w[4];
        FOR_UNROLLED (j, 4) {
            w[j] = fmaf(x[j / 2 * 4 + j % 2], b->unit[r][span] * rate, offset);
            if (!V_LINEAR) w[j] = fast_exp2(w[j]);
            part[r] = i < 2 && j == 0 ? w[j] : part[r] + w[j];
        }
        weights[4 * slice + i] = V_LINEAR || V_V_TYPE == FOVEA_I8 ? pack_unsigned_word(w) : pack_e4m3_word(w);
    }
    FOR_UNROLLED (r, V_LINEAR ? 0 : 2) {
        if (SPANS > 1) part[r] *= f->inverse_ratio[span];
        sum[r] = slice == 0 ? part[r] : sum[r] + part[r];
    }
}

/* What row r's weights in the block are multiplied by, to count from the row's reference. */
INLINE float block_weight(const block_levels *b, int r) {
    return fast_exp2(fmaf(b->height[r], LOG2_E, -LOG2_OF_LARGEST_WEIGHT));
}

#endif
