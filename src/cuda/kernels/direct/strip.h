/* A warp's attention for a strip, on keys that are in slabs. */
#ifndef FOVEA_CUDA_KERNELS_DIRECT_STRIP_H
#define FOVEA_CUDA_KERNELS_DIRECT_STRIP_H

#include "core/rules/dropout.h"
#include "core/rules/mask.h"
#include "cuda/kernels/direct/products.h"
#include "cuda/tile/long_sums.h"
#include "cuda/tile/scores.h"

typedef struct {
    operands x;
    softmax_rows rows;
    fv_interval seen[2];    /* by the lane's rows, as far as the band goes */
    fv_interval hull, core; /* the keys that some row of its team sees, and that all of its own do */
    const uint8_t *bias[2]; /* the lane's first key in its rows */
    bool has_wide_bias;     /* a lane may load its keys' bias at once, whether they are visible or not */
    fv_dropout_row dropout[2];
    bool is_empty; /* it has taken no step yet */
    int32_t row;   /* its first, in the run */
} strip;

/* See tile/scores.h. */
INLINE float score_unit(const fv_attention *a) {
    return uses(a, FEATURE_BIAS) ? 1 : a->scale;
}

/* Whether a step has nothing to do between its products but the softmax, and hiding keys at an edge. */
INLINE bool has_bare_scores(const fv_direct *p) {
    return !uses(&p->problem, FEATURE_BIAS | FEATURE_DROPOUT) && !p->work.mask_by_row;
}

/* ---- Starting a strip ---- */

INLINE void begin_strip(strip *s, const fv_direct *p, const run *own, int32_t row) {
    const fv_attention *a = &p->problem;
    s->row = row;
    s->is_empty = true;
    s->rows = empty_rows();
    FOR_UNROLLED (i, V_DIM / 2) s->x.out[i] = 0;
    tile_row rows[2];
    FOR_UNROLLED (r, 2) {
        rows[r] = find_run_row(p, own, lane_row(row, r));
        s->seen[r] = keys_between(own, rows[r].query, rows[r].query);
    }
    int32_t first = find_run_row(p, own, row).query, last = find_run_row(p, own, row + STRIP_ROWS - 1).query;
    s->hull = keys_of_rows(p, own, row & -V_ROWS, min_i32((row & -V_ROWS) + V_ROWS, own->rows));
    s->core = keys_between(own, last, first);
    s->has_wide_bias = false;
    if (uses(a, FEATURE_BIAS)) {
        int bytes = a->bias.dtype == FOVEA_F32 ? 4 : 2;
        FOR_UNROLLED (r, 2) s->bias[r] = run_row_start(&p->bias, own, rows[r]) + lane_key() * bytes;
        /* Past the end of a row there is a gap or another row, unless it is one of the last. */
        int32_t loaded = p->work.bias_is_aligned ? LANE_KEYS : 2 * LANE_KEYS;
        uintptr_t reach = 2 * (uintptr_t)(uint32_t)(((s->hull.end - 1) & -V_KEYS) + loaded);
        s->has_wide_bias = !FLOATS && (LANE_KEYS == 8 || p->work.bias_is_aligned) &&
                           all_lanes((uintptr_t)s->bias[0] + reach <= p->work.wide_bias_end &&
                                     (uintptr_t)s->bias[1] + reach <= p->work.wide_bias_end);
    }
    if (RARELY(uses(a, FEATURE_DROPOUT))) {
        uint64_t stream = dropout_stream(&a->dropout);
        FOR_UNROLLED (r, 2) s->dropout[r] = dropout_row(stream, own->tile.index, rows[r].head, rows[r].query);
    }
}

/* ---- From products to scores ---- */

/* `visible` has a word for each of the lane's rows, with a bit for each of its keys. */
INLINE bool is_visible(const uint32_t *visible, int i) {
    return visible[row_of(i)] & 1u << key_of(i);
}

/* Only a key that is visible so far is sure to have a column. */
INLINE void apply_mask(const strip *s, const fv_direct *p, const run *own, uint32_t *visible,
                       int32_t first_key) {
    const uint8_t *rows[2];
    uint32_t shown[V_KEYS / 2];
    FOR_UNROLLED (r, 2)
        rows[r] =
            run_row_start(&p->mask, own, find_run_row(p, own, lane_row(s->row, r))) + first_key + lane_key();
    FOR_UNROLLED (i, V_KEYS / 2) shown[i] = is_visible(visible, i) ? rows[row_of(i)][key_of(i)] : 0;
    FOR_UNROLLED (i, V_KEYS / 2)
        if (!shown[i]) visible[row_of(i)] &= ~(1u << key_of(i));
}

/* A bias of -inf hides even a NaN, which is seldom there. */
INLINE void scale_and_add(float *scores, float scale, const float *bias) {
    uint32_t witness = 0;
    FOR_UNROLLED (i, V_KEYS / 2) scores[i] = fmaf(scores[i], scale, bias[i]);
    FOR_UNROLLED (i, V_KEYS / 4) witness = note_nans(witness, scores[2 * i], scores[2 * i + 1]);
    if (!RARELY(any_lane(saw_nan(witness)))) return;
    FOR_UNROLLED (i, V_KEYS / 2)
        if (bias[i] == -INFINITY) scores[i] = -INFINITY;
}

/* The bias of the lane's keys, in each of its rows. */
typedef struct {
    uint32_t pairs[2][4];
} wide_bias;

/* Eight elements from any even address, out of the two aligned chunks that hold them. L1 takes as long for a
 * warp's load of single elements as for one of chunks, because each touches eight rows. */
INLINE void load_unaligned_128(uint32_t *pairs, const uint8_t *from) {
    uint32_t lead = (uint32_t)(uintptr_t)from % 16, words[8];
    FOR_UNROLLED (i, 2) load_global_128(words + 4 * i, from - lead + 16 * i);
    FOR_UNROLLED (j, 6) words[j] = lead & 8 ? words[j + 2] : words[j];
    FOR_UNROLLED (j, 5) words[j] = lead & 4 ? words[j + 1] : words[j];
    FOR_UNROLLED (j, 4) pairs[j] = byte_permute(words[j], words[j + 1], lead & 2 ? 0x5432 : 0x3210);
}

INLINE void load_wide_bias(wide_bias *bias, const strip *s, const fv_direct *p, int32_t first_key) {
    FOR_UNROLLED (r, 2)
        FOR_UNROLLED (j, 4) bias->pairs[r][j] = 0;
    if (!s->has_wide_bias) return;
    const uint8_t *from[2] = {s->bias[0] + 2 * (int64_t)first_key, s->bias[1] + 2 * (int64_t)first_key};
    if (LANE_KEYS < 8)
        FOR_UNROLLED (r, 2)
            FOR_UNROLLED (j, LANE_KEYS / 2) bias->pairs[r][j] = ((const uint32_t *)from[r])[j];
    else if (p->work.bias_is_aligned)
        FOR_UNROLLED (r, 2) load_global_128(bias->pairs[r], from[r]);
    else
        FOR_UNROLLED (r, 2) load_unaligned_128(bias->pairs[r], from[r]);
}

INLINE void add_wide_bias(float *scores, const wide_bias *bias, float scale) {
    float terms[V_KEYS / 2];
    FOR_UNROLLED (i, V_KEYS / 2) terms[i] = unpack_pair(V_Q_TYPE, bias->pairs[row_of(i)][i / 4], i % 2);
    scale_and_add(scores, scale, terms);
}

/* A hidden key gets a bias of -inf, and its column is not read. */
INLINE void add_visible_bias(const strip *s, float *scores, int32_t first_key, float scale, int dtype,
                             const uint32_t *visible) {
    uint32_t hidden = dtype == FOVEA_F32 ? 0xff800000u : dtype == FOVEA_BF16 ? 0xff80u : 0xfc00u;
    uint32_t bits[V_KEYS / 2];
    FOR_UNROLLED (i, V_KEYS / 2) {
        const uint8_t *row = s->bias[row_of(i)] + (int64_t)first_key * dtype_bytes(dtype);
        bits[i] = !is_visible(visible, i) ? hidden
                  : dtype == FOVEA_F32    ? ((const uint32_t *)row)[key_of(i)]
                                          : ((const uint16_t *)row)[key_of(i)];
    }
    float terms[V_KEYS / 2];
    FOR_UNROLLED (i, V_KEYS / 2)
        terms[i] = dtype == FOVEA_F32 ? bits_float(bits[i]) : unpack_pair(dtype, bits[i], 0);
    scale_and_add(scores, scale, terms);
}

/* `is_bare` is a constant; see has_bare_scores. */
INLINE void hide_and_bias(const strip *s, const fv_direct *p, const run *own, float *scores,
                          int32_t first_key, uint32_t shown, bool is_bare) {
    const fv_attention *a = &p->problem;
    bool is_masked = !is_bare && p->work.mask_by_row;
    bool lacks_bias = !is_bare && uses(a, FEATURE_BIAS) && !s->has_wide_bias;
    bool is_open =
        first_key >= s->core.begin && first_key + V_KEYS <= s->core.end && shown == low_bits(V_KEYS);
    if (is_open && !is_masked && !lacks_bias) return;

    uint32_t visible[2];
    FOR_UNROLLED (r, 2)
        visible[r] =
            (shown & bit_range(s->seen[r].begin - first_key, s->seen[r].end - first_key)) >> lane_key();
    if (is_masked) apply_mask(s, p, own, visible, first_key);
    if (!lacks_bias) {
        FOR_UNROLLED (i, V_KEYS / 2)
            if (!is_visible(visible, i)) scores[i] = -INFINITY;
    } else if (FLOATS || a->bias.dtype == FOVEA_F32) {
        add_visible_bias(s, scores, first_key, a->scale, FOVEA_F32, visible);
    } else {
        add_visible_bias(s, scores, first_key, a->scale, V_Q_TYPE, visible);
    }
}

/* ---- One step ---- */

INLINE void drop_shuffled_weights(const strip *s, const fv_attention *a, uint32_t *weights,
                                  int32_t first_key) {
    FOR_UNROLLED (i, V_KEYS / 2) {
        uint32_t code = dropout_code(first_key + lane_key() + key_of(i));
        if (!dropout_keeps(a->dropout.threshold, s->dropout[row_of(i)], code)) clear_weight(weights, i);
    }
}

INLINE void weigh_scores(strip *s, float *scores, float rate) {
    uint32_t *weights = s->x.weights;
    if (FLOATS) {
        weigh_floats(&s->rows, weights, scores, V_KEYS, rate, s->x.out, V_DIM);
    } else if (s->is_empty) {
        softmax_begin(&s->rows, scores, V_KEYS);
        softmax_first(&s->rows, weights, scores, V_KEYS, V_Q_TYPE, rate);
        s->is_empty = false;
    } else {
        softmax_next(&s->rows, weights, scores, V_KEYS, V_Q_TYPE, rate, weight_limit(V_Q_TYPE, false),
                     s->x.out, V_DIM);
    }
}

/* `shown` has a bit for each key, which is clear if no row of the run sees it. */
INLINE void take_step(strip *s, const fv_direct *p, const run *own, uint32_t slab, int32_t first_key,
                      uint32_t shown, bool is_bare) {
    const fv_attention *a = &p->problem;
    float scores[V_KEYS / 2];
    wide_bias bias;
    if (!is_bare) load_wide_bias(&bias, s, p, first_key);
    multiply_keys(&s->x, scores, slab);
    if (!is_bare && s->has_wide_bias) add_wide_bias(scores, &bias, a->scale);
    hide_and_bias(s, p, own, scores, first_key, shown, is_bare);
    weigh_scores(s, scores, (is_bare ? a->scale : score_unit(a)) * LOG2_E);
    if (!is_bare && RARELY(uses(a, FEATURE_DROPOUT))) drop_shuffled_weights(s, a, s->x.weights, first_key);
    multiply_values(&s->x, slab);
}

/* Comes before a strip's next `keys` keys; see tile/long_sums.h. */
INLINE void bound_sums(strip *s, const fv_attention *a, sum_length *summed, float *aside, int32_t keys,
                       bool are_last) {
    uint32_t moves = plan_moves(summed, keys, are_last);
    if (RARELY(moves)) move_sums(moves, aside, &s->rows, s->x.out, V_DIM, score_unit(a) * LOG2_E);
}

INLINE fv_statistics strip_statistics(const strip *s, const fv_attention *a, int r) {
    fv_statistics statistics = {s->rows.reference[r] * score_unit(a), quad_sum(s->rows.sum[r])};
    return statistics;
}

#endif
