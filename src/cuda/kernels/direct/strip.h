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
    int32_t query[2];       /* of the lane's rows */
    fv_interval hull, core; /* the keys that some row of its team sees, and that all do */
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
    s->x.dim = a->dim, s->x.dim_v = a->dim_v;
    s->is_empty = true;
    s->rows = empty_rows();
    FOR_UNROLLED (i, V_DIM / 2) s->x.out[i] = 0;
    tile_row rows[2];
    FOR_UNROLLED (r, 2) {
        rows[r] = find_run_row(p, own, lane_row(row, r));
        s->query[r] = rows[r].query;
    }
    /* The warps of a team must run the same copy of each product, so these are the team's. */
    int32_t first = find_run_row(p, own, row & -V_ROWS).query,
            last = find_run_row(p, own, row | (V_ROWS - 1)).query;
    s->hull = keys_between(own, first, last);
    s->core = keys_between(own, last, first);
    s->has_wide_bias = false;
    if (p->work.bias_by_row) {
        int bytes = a->bias.dtype == FOVEA_F32 ? 4 : 2;
        FOR_UNROLLED (r, 2) s->bias[r] = run_row_start(&p->bias, own, rows[r]) + lane_key() * bytes;
        /* Past the end of a row there is a gap or another row, unless it is one of the last. */
        tile_row furthest = {last, own->tile.head + a->group - 1, true};
        int32_t loaded = p->work.bias_is_aligned ? V_KEYS : V_KEYS + LANE_KEYS;
        uintptr_t reach = 2 * (uintptr_t)(uint32_t)(((s->hull.end - 1) & -V_KEYS) + loaded);
        s->has_wide_bias = !FLOATS && (LANE_KEYS == 8 || p->work.bias_is_aligned) &&
                           (uintptr_t)run_row_start(&p->bias, own, furthest) + reach <= p->work.wide_bias_end;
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

/* The same for eight keys, as loaded: in the aligned chunks of 16 bytes that hold them. L1 takes as long for
 * a warp's load of single elements as for one of chunks, because each touches eight rows. */
typedef struct {
    uint32_t words[2][8];
} bias_chunks;

INLINE void load_bias_chunks(bias_chunks *chunks, const strip *s, const fv_direct *p, int32_t first_key) {
    FOR_UNROLLED (r, 2) {
        const uint8_t *from =
            (const uint8_t *)((uintptr_t)s->bias[r] & ~(uintptr_t)15) + 2 * (int64_t)first_key;
        load_global_128(chunks->words[r], from);
        FOR_UNROLLED (j, 4) chunks->words[r][4 + j] = 0;
        if (!p->work.bias_is_aligned) load_global_128(chunks->words[r] + 4, from + 16);
    }
}

INLINE wide_bias align_bias(bias_chunks chunks, const strip *s, const fv_direct *p) {
    wide_bias bias;
    FOR_UNROLLED (r, 2) {
        if (p->work.bias_is_aligned) break;
        uint32_t lead = (uint32_t)(uintptr_t)s->bias[r], *words = chunks.words[r];
        FOR_UNROLLED (j, 6) words[j] = lead & 8 ? words[j + 2] : words[j];
        FOR_UNROLLED (j, 5) words[j] = lead & 4 ? words[j + 1] : words[j];
        FOR_UNROLLED (j, 4) words[j] = byte_permute(words[j], words[j + 1], lead & 2 ? 0x5432 : 0x3210);
    }
    FOR_UNROLLED (r, 2)
        FOR_UNROLLED (j, 4) bias.pairs[r][j] = chunks.words[r][j];
    return bias;
}

INLINE void load_wide_bias(wide_bias *bias, const strip *s, const fv_direct *p, int32_t first_key) {
    FOR_UNROLLED (r, 2)
        FOR_UNROLLED (j, 4) bias->pairs[r][j] = 0;
    if (!s->has_wide_bias) return;
    if (LANE_KEYS < 8) {
        FOR_UNROLLED (r, 2)
            FOR_UNROLLED (j, LANE_KEYS / 2)
                bias->pairs[r][j] = ((const uint32_t *)(s->bias[r] + 2 * (int64_t)first_key))[j];
        return;
    }
    bias_chunks chunks;
    load_bias_chunks(&chunks, s, p, first_key);
    *bias = align_bias(chunks, s, p);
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

/* Keys with a bias of -inf are not shown, so no NaN comes of it. */
INLINE void add_key_bias(float *scores, uint32_t address, float scale) {
    uint32_t bias[LANE_KEYS];
    FOR_UNROLLED (i, LANE_KEYS / 4)
        load_shared_128(bias + 4 * i, address + 4 * (uint32_t)lane_key() + 16 * i);
    FOR_UNROLLED (i, V_KEYS / 2) scores[i] = fmaf(scores[i], scale, bits_float(bias[key_of(i)]));
}

/* ---- One step ---- */

/* A slab in shared memory. */
typedef struct {
    uint32_t address;
    int32_t first_key;
    uint32_t shown; /* of an edge: a bit for each key, which is clear if no row of the run sees it */
    bool is_edge;   /* its keys must be tested */
    uint32_t bias;  /* with work.bias_by_key, the address of a float for each key */
} held_slab;

/* What turns a slab's products into scores. It does not depend on them, so it is loaded while they run. */
typedef struct {
    wide_bias bias;
    uint32_t visible[2]; /* of an edge; see is_visible */
} slab_rules;

INLINE bool has_narrow_bias(const strip *s, const fv_direct *p) {
    return p->work.bias_by_row && !s->has_wide_bias;
}

INLINE bool is_edge(const strip *s, int32_t first_key, uint32_t shown) {
    return (first_key < s->core.begin) | (first_key + V_KEYS > s->core.end) | (shown != low_bits(V_KEYS));
}

/* Whether all slabs count as edges. */
INLINE bool tests_every_key(const strip *s, const fv_direct *p) {
    return p->work.mask_by_row || has_narrow_bias(s, p) || uses(&p->problem, FEATURE_DROPOUT);
}

/* Here and below, `is_bare` is a constant; see has_bare_scores. */
INLINE slab_rules find_slab_rules(const strip *s, const fv_direct *p, const run *own, held_slab slab,
                                  bool is_bare) {
    int32_t key = slab.first_key;
    slab_rules rules;
    if (!is_bare) load_wide_bias(&rules.bias, s, p, key);
    rules.visible[0] = rules.visible[1] = 0;
    if (!slab.is_edge) return rules;
    FOR_UNROLLED (r, 2) {
        fv_interval seen = keys_between(own, s->query[r], s->query[r]);
        rules.visible[r] = (slab.shown & bit_range(seen.begin - key, seen.end - key)) >> lane_key();
    }
    if (!is_bare && p->work.mask_by_row) apply_mask(s, p, own, rules.visible, key);
    return rules;
}

INLINE void apply_slab_rules(const strip *s, const fv_direct *p, held_slab slab, const slab_rules *rules,
                             float *scores, bool is_bare) {
    const fv_attention *a = &p->problem;
    if (!is_bare && V_FAMILY != FAMILY_STEP && p->work.bias_by_key) add_key_bias(scores, slab.bias, a->scale);
    if (!is_bare && s->has_wide_bias) add_wide_bias(scores, &rules->bias, a->scale);
    if (!slab.is_edge) return;
    if (is_bare || !has_narrow_bias(s, p)) {
        FOR_UNROLLED (i, V_KEYS / 2)
            if (!is_visible(rules->visible, i)) scores[i] = -INFINITY;
    } else if (FLOATS || a->bias.dtype == FOVEA_F32) {
        add_visible_bias(s, scores, slab.first_key, a->scale, FOVEA_F32, rules->visible);
    } else {
        add_visible_bias(s, scores, slab.first_key, a->scale, V_Q_TYPE, rules->visible);
    }
}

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

/* All that lies between a step's two products. */
INLINE void make_weights(strip *s, const fv_direct *p, held_slab slab, const slab_rules *rules, float *scores,
                         bool is_bare) {
    const fv_attention *a = &p->problem;
    apply_slab_rules(s, p, slab, rules, scores, is_bare);
    weigh_scores(s, scores, (is_bare ? a->scale : score_unit(a)) * LOG2_E);
    if (!is_bare && RARELY(uses(a, FEATURE_DROPOUT)))
        drop_shuffled_weights(s, a, s->x.weights, slab.first_key);
}

#if V_ROWS == 16
INLINE void take_step(strip *s, const fv_direct *p, const run *own, held_slab slab, bool is_bare) {
    float scores[V_KEYS / 2];
    slab_rules rules = find_slab_rules(s, p, own, slab, is_bare);
    multiply_keys(&s->x, scores, slab.address);
    make_weights(s, p, slab, &rules, scores, is_bare);
    multiply_values(&s->x, slab.address);
}
#endif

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
