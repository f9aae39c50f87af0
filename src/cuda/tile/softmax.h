/* Online softmax that seldom looks for the maximum.
 *
 * A row weighs its keys against a reference: the largest score of the first block in which it sees a
 * key. Later blocks go straight to the exponential. Their sums are needed anyway, and a sum bounds its
 * terms, so one vote shows whether a weight has grown too large for its type. Only then does the warp
 * take maxima, raise the reference of the rows at fault, and weigh the block again. No row's bits
 * depend on another row.
 *
 * `rate` turns a difference of scores into a power of two: it is the scores' unit times log2(e). */
#ifndef FOVEA_CUDA_TILE_SOFTMAX_H
#define FOVEA_CUDA_TILE_SOFTMAX_H

#include "cuda/tile/fragment.h"
#include "ptx/convert.h"
#include "ptx/math.h"

typedef struct {
    float reference[2]; /* -inf until the row sees a key */
    /* The weight of a score is 2^(score * rate + offset). It is +inf, which fails every vote, for a
     * row that has no reference yet or one too large for that fused form. */
    float offset[2];
    float sum[2]; /* of this lane's columns */
} softmax_rows;

/* Rows that have seen nothing, ready for softmax_next. */
INLINE softmax_rows empty_rows(void) {
    softmax_rows rows = {{-INFINITY, -INFINITY}, {INFINITY, INFINITY}, {0, 0}};
    return rows;
}

/* Beside a larger factor of V, a weight far above 1 could overflow the output's sums. */
#define HUGE_VALUE_FACTOR 0x1p60f

/* The largest sum of a lane's weights in one block. When the maxima are wanted, nothing passes. */
INLINE float weight_limit(int dtype, bool exact_maxima) {
    return exact_maxima ? -1.0f : dtype == FOVEA_F16 ? 0x1p15f : 0x1p30f;
}

INLINE float largest_score(const float *scores, int keys, int r) {
    float even = scores[2 * r], odd = scores[2 * r + 1];
    FOR_UNROLLED (j, keys / 8 - 1) {
        even = fmaxf(even, scores[4 * j + 4 + 2 * r]);
        odd = fmaxf(odd, scores[4 * j + 5 + 2 * r]);
    }
    return quad_max(fmaxf(even, odd));
}

/* Packs the weights as the left operand of the next product, and leaves the scores as they were. */
INLINE void weigh(uint32_t *weights, float *sum, const float *scores, int keys, int dtype, float rate,
                  const float *offset) {
    FOR_UNROLLED (i, keys / 4) {
        float low = fast_exp2(fmaf(scores[2 * i], rate, offset[i % 2]));
        float high = fast_exp2(fmaf(scores[2 * i + 1], rate, offset[i % 2]));
        sum[i % 2] = i < 2 ? low + high : sum[i % 2] + low + high;
        weights[i] = pack_pair(dtype, low, high);
    }
}

/* Weighs a block after the references have changed. The rounding of reference * rate grows with it,
 * so beyond 2^10 the reference is subtracted from the scores instead, which is exact for the largest. */
INLINE void weigh_anew(softmax_rows *rows, uint32_t *weights, float *sum, float *scores, int keys, int dtype,
                       float rate) {
    float offset[2], shift[2];
    FOR_UNROLLED (r, 2) {
        float product = rows->reference[r] * rate;
        bool fused = fabsf(product) <= 0x1p10f;
        rows->offset[r] = fused ? -product : INFINITY;
        offset[r] = fused ? -product : 0;
        shift[r] = fused || rows->reference[r] == -INFINITY ? 0 : rows->reference[r];
    }
    if (any_lane(shift[0] != 0 || shift[1] != 0)) {
        FOR_UNROLLED (i, keys / 2) scores[i] -= shift[row_of(i)];
    }
    weigh(weights, sum, scores, keys, dtype, rate, offset);
}

/* A tile's first block, in two halves: the first does not touch the weights, which may be in use. */
INLINE void softmax_begin(softmax_rows *rows, const float *scores, int keys) {
    FOR_UNROLLED (r, 2) rows->reference[r] = fmaxf(largest_score(scores, keys, r), -INFINITY);
}

INLINE void softmax_first(softmax_rows *rows, uint32_t *weights, float *scores, int keys, int dtype,
                          float rate) {
    weigh_anew(rows, weights, rows->sum, scores, keys, dtype, rate);
}

/* The factor by which weights change when their reference does. */
INLINE float weight_change(float from, float to, float rate) {
    return to == from ? 1 : fast_exp2((from - to) * rate);
}

/* Returns the factor that makes up for the move in what row r has accumulated. */
INLINE float move_reference(softmax_rows *rows, int r, float to, float rate) {
    float from = rows->reference[r];
    rows->reference[r] = to;
    return weight_change(from, to, rate);
}

/* Raises the references of the rows whose `sum` is over the limit. The others' factor is 1. */
INLINE void raise_references(softmax_rows *rows, float *factor, const float *sum, float limit,
                             const float *scores, int keys, float rate) {
    FOR_UNROLLED (r, 2) {
        float largest = fmaxf(largest_score(scores, keys, r), rows->reference[r]);
        factor[r] =
            move_reference(rows, r, quad_any(!(sum[r] <= limit)) ? largest : rows->reference[r], rate);
        rows->sum[r] *= factor[r];
    }
}

/* Weighs a later block against the references as they stand. False if some row of the warp cannot keep them.
 */
INLINE bool try_weights(const softmax_rows *rows, uint32_t *weights, float *sum, const float *scores,
                        int keys, int dtype, float rate, float limit) {
    weigh(weights, sum, scores, keys, dtype, rate, rows->offset);
    return !any_lane(!(sum[0] <= limit && sum[1] <= limit));
}

/* What must follow then. `out` is the accumulated product with V, of `columns` columns. */
INLINE void correct_weights(softmax_rows *rows, uint32_t *weights, float *sum, float *scores, int keys,
                            int dtype, float rate, float limit, float *out, int columns) {
    float factor[2];
    raise_references(rows, factor, sum, limit, scores, keys, rate);
    scale_rows(out, columns, factor);
    weigh_anew(rows, weights, sum, scores, keys, dtype, rate);
}

INLINE void softmax_next(softmax_rows *rows, uint32_t *weights, float *scores, int keys, int dtype,
                         float rate, float limit, float *out, int columns) {
    float sum[2];
    if (RARELY(!try_weights(rows, weights, sum, scores, keys, dtype, rate, limit)))
        correct_weights(rows, weights, sum, scores, keys, dtype, rate, limit, out, columns);
    FOR_UNROLLED (r, 2) rows->sum[r] += sum[r];
}

#endif
