/* A warp's state in a tile of the forward kernel, and how it turns products into weights. */
#ifndef FOVEA_CUDA_KERNELS_PORTABLE_WARP_H
#define FOVEA_CUDA_KERNELS_PORTABLE_WARP_H

#include "cuda/kernels/portable/copies.h"
#include "cuda/kernels/portable/listed_scores.h"
#include "cuda/kernels/portable/products.h"
#include "cuda/tile/long_sums.h"
#include "cuda/tile/masking.h"
#include "cuda/tile/next_tile.h"
#include "cuda/tile/output.h"
#include "cuda/tile/scores.h"

#if PLANES
#include "cuda/kernels/portable/planes.h"
#elif V_DECODES
#include "cuda/kernels/portable/scaled_products.h"
#endif

/* A warp's part in a tile. */
typedef struct {
    strip_out out[STRIPS];
    softmax_rows rows[STRIPS];
    score_rules rules[STRIPS];
    int32_t reach; /* none of its rows sees this key or a later one */
    float k_scale;
    value_units units;

    copier copies;
    fragment_addresses fragments;
    const fv_tiled *t;
    shared_state *s;
    const job *job;
    int32_t row, key, column; /* its first, in a tile, in a block and in V */
} warp_state;

/* A block of keys, with its bits from a block_set. */
typedef struct {
    int32_t index; /* NO_BLOCK after a tile's last */
    uint32_t edge, masked;
    int32_t key; /* in top-k attention, the lane's among its warp's; see portable/listed_scores.h */
} listed_block;

enum { NO_BLOCK = -1 };

/* ---- Starting a tile ---- */

INLINE void post_job(const fv_tiled *t, cursor *work, job *next) {
    const fv_attention *a = &t->problem;
    fv_tile tile;
    if (!find_tile(t, work, &tile)) {
        next->blocks.visit = 0;
        return;
    }
    block_set blocks = first_blocks(t, &tile);
    if (lane_index() != 0) return;
    next->tile = tile;
    next->blocks = blocks;
    next->live = V_TOP_K ? visible_keys(a, tile.sequence, tile.query)
                         : band_union(a, tile.sequence, 0, tile.sequence.q.length - 1);
    if (V_TOP_K || follows_lists(a)) next->list = list_of_tile(a, &tile);
    if (follows_lists(a) && blocks.first == NO_PLACE) next->live.end = 0; /* its scales may be dead too */
}

INLINE void begin_rows(warp_state *w) {
    const fv_attention *a = &w->t->problem;
    const fv_tile *tile = &w->job->tile;
    int32_t last_query = find_row(w->t, tile, w->row + 16 * STRIPS - 1).query;
    int32_t end = V_TOP_K ? INT32_MAX : band_keys(a, tile->sequence, last_query).end;
    w->reach = w->row < tile->queries * w->t->tiling.pack ? end : 0;
    w->reach = shuffle(w->reach, 0);
    FOR_UNROLLED (strip, STRIPS) {
        w->rules[strip] = find_rules(w->t, tile, w->row + 16 * strip);
        w->rows[strip] = empty_rows();
        FOR_UNROLLED (i, WARP_COLUMNS / 2) w->out[strip][i] = 0;
    }
    if (BYTES) {
        w->k_scale = scale_of_sequence(&a->k_scale, w->job);
        w->units.unit = scale_of_sequence(&a->v_scale, w->job);
        w->units.largest = 0;
    }
}

/* ---- From products to weights ---- */

INLINE void find_scores(const warp_state *w, strip_scores *scores, int32_t first_key, listed_block block) {
    const fv_tile *tile = &w->job->tile;
    if (V_TOP_K) {
        make_listed_scores(scores[0], block.key, &w->rules[0], w->t, tile, w->row);
        return;
    }
    if (V_SCORED) {
        FOR_UNROLLED (strip, STRIPS)
            modify_scores(scores[strip], WARP_KEYS, first_key, &w->rules[strip], w->t, tile,
                          w->row + 16 * strip);
    }
    if (!RARELY(block.edge)) return;
    FOR_UNROLLED (strip, STRIPS)
        hide_keys(scores[strip], WARP_KEYS,
                  find_visible(w->t, tile, w->row + 16 * strip, first_key, WARP_KEYS, block.masked));
}

INLINE bool has_huge_values(const warp_state *w, int32_t first_key) {
    const fv_scale *scale = &w->t->problem.v_scale;
    bool huge = false;
    FOR_UNROLLED (group, WARP_KEYS / SCALE_KEYS)
        huge |=
            scale_of_keys(scale, w->job, first_key + group * SCALE_KEYS, w->units.unit) > HUGE_VALUE_FACTOR;
    return huge;
}

INLINE void weigh_products(warp_state *w, strip_weights *weights, strip_scores *scores, int32_t first_key,
                           listed_block block) {
    find_scores(w, scores, first_key, block);
    bool exact_maxima = (V_SCORED && w->t->problem.row_max.dtype) || (BYTES && has_huge_values(w, first_key));
    float limit = weight_limit(MMA_TYPE, exact_maxima), rate = w->rules[0].unit * LOG2_E;
    FOR_UNROLLED (strip, STRIPS) {
        if (V_FLOAT_WEIGHTS)
            weigh_floats(&w->rows[strip], weights[strip], scores[strip], WARP_KEYS, rate, w->out[strip],
                         WARP_COLUMNS);
        else
            softmax_next(&w->rows[strip], weights[strip], scores[strip], WARP_KEYS, MMA_TYPE, rate, limit,
                         w->out[strip], WARP_COLUMNS);
    }
    FOR_UNROLLED (strip, STRIPS) {
        if (V_TOP_K)
            drop_listed_weights(weights[strip], block.key, &w->rules[strip], &w->t->problem);
        else
            drop_weights(weights[strip], WARP_KEYS, first_key, &w->rules[strip], &w->t->problem);
    }
}

/* ---- Long sums ---- */

/* Multiplies the accumulators by their unit. */
INLINE void apply_value_unit(warp_state *w) {
    float unit[2] = {w->units.unit, w->units.unit};
    FOR_UNROLLED (strip, STRIPS) scale_rows(w->out[strip], WARP_COLUMNS, unit);
}

typedef float strip_aside[ASIDE_FLOATS(WARP_COLUMNS)];

/* What is set aside has no unit. The zeros that it leaves behind may keep theirs. */
INLINE void move_warp_sums(warp_state *w, uint32_t moves, strip_aside *aside) {
    if (BYTES) apply_value_unit(w);
    if (BYTES && !(moves & SET_ASIDE)) w->units.unit = 1;
    FOR_UNROLLED (strip, STRIPS)
        move_sums(moves, aside[strip], &w->rows[strip], w->out[strip], WARP_COLUMNS,
                  w->rules[0].unit * LOG2_E);
}

#endif
