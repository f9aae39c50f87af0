/* How the forward kernel loads a block of keys and multiplies it. Each of the three ways defines
 * load_first_block and run_block. */
#ifndef FOVEA_CUDA_KERNELS_PORTABLE_BLOCKS_H
#define FOVEA_CUDA_KERNELS_PORTABLE_BLOCKS_H

#include "cuda/kernels/portable/warp.h"

/* ---- Finding and loading blocks ---- */

INLINE listed_block next_block(const warp_state *w, block_set *set) {
    listed_block block = {NO_BLOCK, 1, 0, -1};
    if (!set->visit) *set = uniform_set(later_blocks(w->t, &w->job->tile, *set));
    if (!set->visit) return block;
    int32_t bit = take_last(&set->visit);
    block.index = set->first + bit, block.edge = set->edges >> bit & 1, block.masked = set->masked >> bit & 1;
    if (follows_lists(&w->t->problem))
        block.index = shuffle(block_of_place(w->t, &w->job->tile, w->job->list, block.index), 0);
    if (V_TOP_K)
        block.key = listed_key(&w->t->problem.lists, w->job->list,
                               block.index * V_KEYS + w->key + lane_index(), w->job->live);
    return block;
}

/* From the buffer of one block's K to that of the next. */
INLINE uint32_t next_stage(uint32_t stage) {
    if (DEPTH == 2) return V_LATENT ? stage ^ 1 : 0;
    return stage == 0 ? 2 : stage - 1;
}

/* A block that is no edge holds only live keys. */
INLINE bool is_plain(const warp_state *w, listed_block block) {
    return !V_DECODES && !V_TOP_K && !block.edge && !w->t->problem.kv_seqs.k_pages;
}

/* Comes before the wait that precedes a block's copy of K, which hides the page table's latency. */
INLINE void prepare(warp_state *w, listed_block block) {
    const fv_attention *a = &w->t->problem;
    if (V_TOP_K) w->copies.listed = shuffle(block.key, own_key() % 32);
    if (!is_plain(w, block) && block.index != NO_BLOCK)
        look_up_block(a, w->job, &w->copies, a->kv_seqs.k_pages, block.index);
}

#if !V_DECODES
INLINE void refill(warp_state *w, bool values, listed_block block, uint32_t buffer) {
    if (is_plain(w, block))
        copy_plain_block(&w->t->problem, &w->copies, values, block.index, buffer);
    else if (block.index != NO_BLOCK)
        copy_found_block(&w->t->problem, w->job, &w->copies, values, block.index, buffer);
    copy_commit();
}
#endif

#if PLANES

/* ---- A block of fp32 on wgmma ---- */

/* Between two blocks, the next one's K is in its planes and its V on the way to the only buffer. */
INLINE void split_keys(warp_state *w, listed_block block) {
    if (block.index != NO_BLOCK) split_block(&w->copies, shared_address(w->s->k_planes));
    refill(w, true, block, 0);
}

INLINE void load_first_block(warp_state *w, listed_block block) {
    refill(w, false, block, 0);
    split_queries(w->t, &w->job->tile, shared_address(w->s->q));
    split_keys(w, block);
}

/* Each product runs while the warps split the other's next operand. */
INLINE void run_block(warp_state *w, listed_block block, listed_block next, uint32_t stage) {
    strip_scores scores[STRIPS];
    strip_weights weights[STRIPS];
    plane_product product;
    (void)stage;

    prepare(w, next);
    await_planes();
    issue_plane_scores(scores[0], shared_address(w->s->q) + (uint32_t)(w->row & -64) * 128,
                       shared_address(w->s->k_planes));
    split_block(&w->copies, shared_address(w->s->v_planes));
    refill(w, false, next, 0);
    WGMMA_WAIT(0);
    pin_floats(scores[0], V_KEYS / 2);
    weigh_products(w, weights, scores, block.index * V_KEYS, block);
    split_weights(&product, weights[0]);

    await_planes();
    issue_plane_values(&product, shared_address(w->s->v_planes));
    split_keys(w, next);
    finish_plane_values(&product, w->out[0]);
}

#elif V_DECODES

/* ---- A block of a scaled cache ---- */

INLINE void load_first_block(warp_state *w, listed_block block) {
    (void)block;
    narrow_queries(w->t, &w->job->tile, w->s);
    sync_block();
}

/* Warps that divide the keys read only those that they have decoded themselves. */
INLINE void sync_sharers(void) {
    if (SPLIT_KEYS)
        sync_warp();
    else
        sync_block();
}

INLINE void add_remainders(const warp_state *w, float *scores, bool latent) {
    const fv_attention *a = &w->t->problem;
    const fv_tile *tile = &w->job->tile;
    query_remainders q = {latent ? &a->q_v : &a->q, {0, 0}, {0, 0}};
    FOR_UNROLLED (r, 2) {
        q.rows[r] = offset_of_row(q.view, tile, find_row(w->t, tile, lane_row(w->row, r)));
        q.inverse_units[r] = inverse_power(w->s->row_factors[lane_row(w->row, r)]);
    }
    add_scaled_keys(scores, w->s, find_cache(a, latent), w->fragments, w->key, &q);
}

INLINE void find_weights(warp_state *w, strip_weights *weights, int32_t first_key, listed_block block) {
    strip_scores scores[STRIPS] = {{0}};
    if (RARELY(w->t->problem.q.dtype == FOVEA_F32)) {
        FOR_UNROLLED (i, 1 + V_LATENT) add_remainders(w, scores[0], i == 1);
    }
    FOR_UNROLLED (i, 1 + V_LATENT)
        add_scaled_keys(scores[0], w->s, find_cache(&w->t->problem, i == 1), w->fragments, w->key, NULL);
    float factor[2];
    FOR_UNROLLED (r, 2) factor[r] = w->s->row_factors[lane_row(w->row, r)];
    scale_rows(scores[0], WARP_KEYS, factor);
    weigh_products(w, weights, scores, first_key, block);
}

/* V takes K's place in the only buffer, unless that is latent and holds both. */
INLINE void run_block(warp_state *w, listed_block block, listed_block next, uint32_t stage) {
    const fv_attention *a = &w->t->problem;
    int32_t first_key = block.index * V_KEYS + w->key;
    bool works = first_key < w->reach;
    strip_weights weights[STRIPS];
    (void)stage;

    sync_sharers();
    decode_block(a, w->job, &w->copies, w->s, false, block.index);
    if (!V_LATENT) {
        sync_sharers();
        if (works) find_weights(w, weights, first_key, block);
        sync_sharers();
    }
    decode_block(a, w->job, &w->copies, w->s, true, block.index);
    prepare(w, next);
    sync_sharers();
    if (!works) return;
    if (V_LATENT) find_weights(w, weights, first_key, block);
    add_scaled_values(w->out[0], weights[0], w->s, find_cache(a, true), w->fragments, w->key, w->column);
}

#else

/* ---- A block on mma.sync ---- */

INLINE void dequantize_scores(const warp_state *w, strip_scores *scores, int32_t first_key) {
    FOR_UNROLLED (group, WARP_KEYS / SCALE_KEYS) {
        float scale =
            scale_of_keys(&w->t->problem.k_scale, w->job, first_key + group * SCALE_KEYS, w->k_scale);
        FOR_UNROLLED (strip, STRIPS) {
            float factor[2];
            FOR_UNROLLED (r, 2) factor[r] = scale * w->s->row_factors[lane_row(w->row + 16 * strip, r)];
            scale_rows(scores[strip] + group * SCALE_KEYS / 2, SCALE_KEYS, factor);
        }
    }
}

INLINE void find_products(const warp_state *w, strip_scores *scores, uint32_t buffer, int32_t first_key) {
    uint32_t q = w->fragments.q, k = w->fragments.k + buffer;
    if (BYTES) {
        WITH_BYTE_TYPE(w->t->problem.k.dtype, multiply_keys, scores, q, k);
        dequantize_scores(w, scores, first_key);
    } else if (FLOATS) {
        /* Column warps take the lines of channels in turn. */
        int32_t first = w->column / WARP_COLUMNS;
        float_rows queries = {q + 128 * (uint32_t)first, Q_PITCH, 128 * COLUMN_WARPS};
        float_rows keys = {k + 128 * (uint32_t)first, KV_PITCH, 128 * COLUMN_WARPS};
        int32_t lines = ceil_div(ceil_div(w->t->problem.dim, 32) - first, COLUMN_WARPS);
        multiply_float_keys((float *)scores, STRIPS, WARP_KEYS, 32 * lines, queries, keys);
    } else {
        multiply_keys(MMA_TYPE, scores, q, k);
    }
}

/* Gives each column warp the sum of their products, in a fixed order. They meet in K's buffer. */
INLINE void add_column_warps(const warp_state *w, float *scores, uint32_t buffer, bool works) {
    typedef float warp_scores[WARP_KEYS / 2][32];
    warp_scores *own = (warp_scores *)(w->s->ring[0] + buffer) + thread_index() / 32;
    const warp_scores *first = own - w->column / WARP_COLUMNS;
    sync_block();
    if (works)
        FOR_UNROLLED (i, WARP_KEYS / 2) (*own)[i][lane_index()] = scores[i];
    sync_block();
    if (!works) return;
    FOR_UNROLLED (i, WARP_KEYS / 2) {
        scores[i] = first[0][i][lane_index()];
        FOR_UNROLLED (other, COLUMN_WARPS - 1) scores[i] += first[1 + other][i][lane_index()];
    }
}

INLINE void find_weights(warp_state *w, strip_weights *weights, uint32_t buffer, int32_t first_key,
                         listed_block block, bool works) {
    strip_scores scores[STRIPS];
    bool shares = FLOATS && COLUMN_WARPS > 1;
    if (!works && !shares) return;
    if (works) find_products(w, scores, buffer, first_key);
    if (shares) add_column_warps(w, scores[0], buffer, works);
    if (works) weigh_products(w, weights, scores, first_key, block);
}

/* Moves the accumulators to the unit of V from `first_key`; false if those keys add nothing. */
INLINE bool adopt_value_scale(warp_state *w, int32_t first_key) {
    float scale = scale_of_keys(&w->t->problem.v_scale, w->job, first_key, w->units.unit);
    if (scale == w->units.unit) return true;
    float ratio = change_unit(&w->units, scale), factor[2] = {ratio, ratio};
    if (ratio == 0) return false;
    FOR_UNROLLED (strip, STRIPS) scale_rows(w->out[strip], WARP_COLUMNS, factor);
    return true;
}

INLINE void add_values(warp_state *w, strip_weights *weights, uint32_t buffer, int32_t first_key) {
    uint32_t v = w->fragments.v + buffer;
    float_rows floats = {v, KV_PITCH, 128};
    FOR_UNROLLED (group, WARP_KEYS / SCALE_KEYS) {
        if (FLOATS) /* which have a single group */
            multiply_float_values((float *)w->out, STRIPS, WARP_KEYS, WARP_COLUMNS,
                                  w->t->problem.dim_v - w->column, (uint32_t *)weights, floats);
        else if (!BYTES)
            multiply_values(MMA_TYPE, w->out, weights, v, group * SCALE_KEYS);
        else if (!w->t->problem.v_scale.block ||
                 any_lane(adopt_value_scale(w, first_key + group * SCALE_KEYS)))
            WITH_BYTE_TYPE(w->t->problem.v.dtype, multiply_values, w->out, weights, v, group * SCALE_KEYS);
    }
}

/* The offset of the buffer `ahead` places after number `stage`. */
INLINE uint32_t ring_buffer(uint32_t stage, uint32_t ahead) {
    return (stage + ahead >= DEPTH ? stage + ahead - DEPTH : stage + ahead) * BUFFER_BYTES;
}

INLINE void load_first_block(warp_state *w, listed_block block) {
    refill(w, false, block, ring_buffer(0, 0));
    if (V_LATENT || DEPTH == 3) refill(w, true, block, ring_buffer(0, !V_LATENT));
    if (BYTES) stage_queries(w->t, &w->job->tile, w->s);
}

/* Afterwards the oldest operand is complete, and no warp still reads the one before. */
INLINE void await_operand(void) {
    COPY_WAIT(DEPTH - 2);
    sync_block();
}

INLINE void run_block_in_halves(warp_state *w, listed_block block, listed_block next, uint32_t stage) {
    int32_t first_key = block.index * V_KEYS + w->key;
    bool works = first_key < w->reach;
    strip_weights weights[STRIPS];

    if (DEPTH == 3) prepare(w, next);
    await_operand();
    refill(w, DEPTH == 2, DEPTH == 2 ? block : next, ring_buffer(stage, DEPTH - 1));
    find_weights(w, weights, ring_buffer(stage, 0), first_key, block, works);

    if (DEPTH == 2) prepare(w, next);
    await_operand();
    refill(w, DEPTH == 3, next, ring_buffer(stage, 0));
    if (works) add_values(w, weights, ring_buffer(stage, 1), first_key);
}

/* One buffer holds a latent block's K and V, and serves both products. */
INLINE void run_latent_block(warp_state *w, listed_block block, listed_block next, uint32_t stage) {
    int32_t first_key = block.index * V_KEYS;
    strip_weights weights[STRIPS];
    prepare(w, next);
    await_operand();
    FOR_UNROLLED (i, 2) refill(w, i == 1, next, ring_buffer(stage, 1));
    find_weights(w, weights, ring_buffer(stage, 0), first_key, block, true);
    add_values(w, weights, ring_buffer(stage, 0), first_key);
}

/* `stage` is the buffer of the block's K. */
INLINE void run_block(warp_state *w, listed_block block, listed_block next, uint32_t stage) {
    if (V_LATENT)
        run_latent_block(w, block, next, stage);
    else
        run_block_in_halves(w, block, next, stage);
}

#endif

#endif
