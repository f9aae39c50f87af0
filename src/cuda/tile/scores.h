/* From products to scores: scale, softcap, ALiBi and bias. Dropout is here too, since a row's rules hold
 * its random numbers.
 *
 * Registers hold a score divided by a positive `unit`, which softmax multiplies back in for free. In
 * the plain case the unit is the scale and the products are left alone. */
#ifndef FOVEA_CUDA_TILE_SCORES_H
#define FOVEA_CUDA_TILE_SCORES_H

#include "core/rules/dropout.h"
#include "cuda/tile/masking.h"
#include "ptx/convert.h"
#include "ptx/math.h"

typedef struct {
    float scale;
    float unit;
    float cap_factor; /* scale / softcap */
    float slope[2];   /* ALiBi's, negated, in units */
    int32_t position[2];
    fv_dropout_row dropout[2];
} score_rules;

/* The factor of K or V, where it has no blocks. That of a sequence without live keys may be NaN. */
INLINE float factor_of_sequence(const fv_attention *a, const fv_scale *scale, const fv_tile *tile) {
    fv_interval live = band_union(a, tile->sequence, 0, tile->sequence.q.length - 1);
    return live.begin < live.end ? scale_at(scale, tile->index, 0, tile->kv_head) : 1;
}

INLINE score_rules find_rules(const fv_tiled *t, const fv_tile *tile, int32_t warp_row) {
    const fv_attention *a = &t->problem;
    float scale = V_WIDENS ? a->scale * factor_of_sequence(a, &a->k_scale, tile) : a->scale;
    score_rules rules = {scale, scale, 0, {0, 0}, {0, 0}, {{0, 0}, {0, 0}}};
    if (uses(a, FEATURE_SOFTCAP)) {
        rules.unit = a->softcap;
        rules.cap_factor = scale * fast_reciprocal(a->softcap);
    }
    /* A bias may be as large as a float, so it must not be divided. */
    if (V_STREAMS_BIAS || uses(a, FEATURE_BIAS)) rules.unit = 1;
    if ((V_WIDENS || uses(a, FEATURE_ODD_SCALE | FEATURE_SOFTCAP)) && !unit_is_safe(rules.unit))
        rules.unit = 1;
    if (uses(a, FEATURE_ALIBI)) {
        FOR_UNROLLED (r, 2) {
            tile_row row = find_row(t, tile, lane_row(warp_row, r));
            const float *slopes = (const float *)a->alibi_slopes.data;
            rules.slope[r] =
                -slopes[row_offset(&a->alibi_slopes, tile->index, 0, row.head)] * fast_reciprocal(rules.unit);
            rules.position[r] = query_position(a, tile->sequence, row.query) - lane_column();
        }
    }
    if (uses(a, FEATURE_DROPOUT)) {
        uint64_t stream = dropout_stream(&a->dropout);
        FOR_UNROLLED (r, 2) {
            tile_row row = find_row(t, tile, lane_row(warp_row, r));
            rules.dropout[r] = dropout_row(stream, tile->index, row.head, row.query);
        }
    }
    return rules;
}

INLINE float biased(float score, float bias) {
    return bias == -INFINITY ? bias : score + bias; /* hides even a NaN */
}

/* `dtype` is the bias's, and spares a branch where it is a constant. */
INLINE float load_bias(const fv_view *bias, int dtype, int64_t at) {
    if (dtype == FOVEA_F32) return ((const float *)bias->data)[at];
    return unpack_pair(dtype, ((const uint16_t *)bias->data)[at], 0);
}

/* Columns past the last read the last: those keys are hidden afterwards. */
INLINE void add_bias(float *scores, int keys, int32_t first_key, const fv_tiled *t, const fv_tile *tile,
                     int32_t warp_row) {
    const fv_view *bias = &t->problem.bias;
    int32_t first = first_key + lane_column(), last = bias->shape[CHANNEL] - 1;
    int64_t row[2];
    FOR_UNROLLED (r, 2) row[r] = offset_of_row(bias, tile, find_row(t, tile, lane_row(warp_row, r)));
    if (last < 0) return;
    if (bias->dtype == FOVEA_F32) {
        FOR_UNROLLED (i, keys / 2) {
            int64_t at = row[row_of(i)] + min_i32(first + column_of(i), last) * bias->stride[CHANNEL];
            scores[i] = biased(scores[i], load_bias(bias, FOVEA_F32, at));
        }
    } else {
        FOR_UNROLLED (i, keys / 2) {
            int64_t at = row[row_of(i)] + min_i32(first + column_of(i), last) * bias->stride[CHANNEL];
            scores[i] = biased(scores[i], load_bias(bias, bias->dtype, at));
        }
    }
}

INLINE void cap_scores(float *scores, int keys, const score_rules *rules) {
    FOR_UNROLLED (i, keys / 2) {
        float x = scores[i] * rules->cap_factor;
        scores[i] = V_K_TYPE == FOVEA_F32 ? tanhf(x) : fast_tanh(x);
    }
}

/* Whether cap_scores is all that modify_scores would do. */
INLINE bool is_only_capped(const fv_attention *a) {
    return uses_only(a, BASIC_FEATURES | FEATURE_SOFTCAP | FEATURE_ROW_MAX |
                            (V_WIDENS ? FEATURE_SCALED_CACHE : 0)) &&
           unit_is_safe(a->softcap);
}

/* What is the same for every key: the scale and the softcap. */
INLINE void scale_scores(float *scores, int keys, const score_rules *rules, const fv_attention *a) {
    float held = rules->scale; /* what the registers still have to be multiplied by */
    if (uses(a, FEATURE_SOFTCAP)) {
        cap_scores(scores, keys, rules);
        held = a->softcap;
    }
    if (V_SERVES(FEATURE_SOFTCAP | FEATURE_BIAS | FEATURE_ODD_SCALE) &&
        held != rules->unit) { /* the unit is 1 */
        FOR_UNROLLED (i, keys / 2) scores[i] *= held;
    }
}

/* All but the bias. */
INLINE void shape_scores(float *scores, int keys, int32_t first_key, const score_rules *rules,
                         const fv_attention *a) {
    scale_scores(scores, keys, rules, a);
    if (uses(a, FEATURE_ALIBI)) {
        float distance[2] = {(float)(rules->position[0] - first_key),
                             (float)(rules->position[1] - first_key)};
        FOR_UNROLLED (i, keys / 2)
            scores[i] =
                fmaf(rules->slope[row_of(i)], fabsf(distance[row_of(i)] - (float)column_of(i)), scores[i]);
    }
}

INLINE void modify_scores(float *scores, int keys, int32_t first_key, const score_rules *rules,
                          const fv_tiled *t, const fv_tile *tile, int32_t warp_row) {
    shape_scores(scores, keys, first_key, rules, &t->problem);
    if (uses(&t->problem, FEATURE_BIAS)) add_bias(scores, keys, first_key, t, tile, warp_row);
}

/* Turns a block's products into scores, with -inf for hidden keys. It modifies `step` keys at a time, which
 * bounds the registers that a bias is loaded into. */
INLINE void make_scores(float *scores, int step, key_block block, const score_rules *rules, const fv_tiled *t,
                        const fv_tile *tile, int32_t warp_row) {
    if (V_SCORED && !V_STREAMS_BIAS) { /* a streamed bias is added with the scale, and excludes the rest */
        FOR_UNROLLED (i, V_KEYS / step)
            modify_scores(scores + i * step / 2, step, block.first_key + i * step, rules, t, tile, warp_row);
    }
    if (block.is_edge) hide_keys(scores, V_KEYS, block.visible);
}

/* Weight i of fp32, or of pairs of 16 bits. */
INLINE void clear_weight(uint32_t *weights, int i) {
    if (V_FLOAT_WEIGHTS)
        weights[i] = 0;
    else
        weights[i / 2] &= i % 2 ? 0x0000ffffu : 0xffff0000u;
}

INLINE void drop_weight(uint32_t *weights, int i, int32_t key, const score_rules *rules,
                        const fv_attention *a) {
    if (!dropout_keeps(a->dropout.threshold, rules->dropout[row_of(i)], dropout_code(key)))
        clear_weight(weights, i);
}

/* Zeroes the weights that dropout does not keep, once their rows have summed them. The plan puts the
 * gain into the output's scale. */
INLINE void drop_weights(uint32_t *weights, int keys, int32_t first_key, const score_rules *rules,
                         const fv_attention *a) {
    if (!uses(a, FEATURE_DROPOUT)) return;
    FOR_UNROLLED (i, keys / 2) drop_weight(weights, i, first_key + lane_column() + column_of(i), rules, a);
}

#endif
