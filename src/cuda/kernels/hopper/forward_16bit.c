/* Attention on Hopper for 16-bit queries: prefill, decode and any mix of the two.
 *
 * The grid is persistent. In each block one warpgroup produces (pipeline/producer.h) and the others
 * consume, 64 query rows each. A consumer's step issues S = Q K for the next block and O += P V for
 * the last one, then turns S into P while another consumer has its turn on the tensor cores. A tile's
 * first product is issued beside the last of the tile before, so there is no bubble between tiles. */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/hopper/pipeline/bias.h"
#include "cuda/kernels/hopper/pipeline/groups.h"
#include "cuda/kernels/hopper/pipeline/pipeline.h"
#include "cuda/kernels/hopper/pipeline/staging.h"
#include "cuda/kernels/hopper/pipeline/widening.h"
#include "cuda/tile/scores.h"

/* ---- Limits and shared memory ---- */

enum {
    LOADER_WARPS = 2 + V_STREAMS_BIAS,
    SLICES = V_KEYS / 16,
    Q_BYTES = TILE_BYTES(V_ROWS, V_DIM),
    K_BYTES = TILE_BYTES(V_KEYS, V_DIM),
    V_BYTES = TILE_BYTES(V_KEYS, V_DIM_V),
    BUFFER_BYTES = (V_SHARED_KB - 1) * 1024,
    /* Two blocks of K and V come first, and one of the bias. Then staging for the output, a second Q, a
     * second block of the bias, and more of K and V. */
    BIAS_BYTES = V_STREAMS_BIAS ? V_ROWS * BIAS_PITCH : 0,
    SPARE_BYTES = BUFFER_BYTES - Q_BYTES - 2 * (K_BYTES + V_BYTES) - BIAS_BYTES,
    STAGING_FIT = V_WIDENS ? 0 : SPARE_BYTES / TILE_BYTES(V_ROWS, 64),
    STAGED_PANELS = STAGING_FIT * 64 < V_DIM_V ? STAGING_FIT : (V_DIM_V + 63) / 64,
    AFTER_STAGING = SPARE_BYTES - STAGED_PANELS * TILE_BYTES(V_ROWS, 64),
    Q_DEPTH = (V_WIDENS ? V_DIM <= 64 : AFTER_STAGING >= Q_BYTES) ? 2 : 1,
    AFTER_Q = AFTER_STAGING - (Q_DEPTH - 1) * Q_BYTES,
    BIAS_DEPTH = AFTER_Q >= BIAS_BYTES ? 2 : 1,
    USUAL_DEPTH = AFTER_Q - (BIAS_DEPTH - 1) * BIAS_BYTES >= 2 * (K_BYTES + V_BYTES) ? 4 : 2,
    /* A block that is widened holds its buffer for longer. So such a kernel spends its room on those, and
     * stores its output from registers. */
    WIDENED_FIT =
        (BUFFER_BYTES - Q_DEPTH * Q_BYTES) / (K_BYTES + (V_ROW_SCALES ? (int)sizeof(key_notes) : 0)),
    WIDENED_BLOCKS = WIDENED_FIT < 2 * MAX_DEPTH ? WIDENED_FIT : 2 * MAX_DEPTH,
    K_DEPTH = V_WIDENS ? WIDENED_BLOCKS / 2 : USUAL_DEPTH,
    V_DEPTH = V_WIDENS ? WIDENED_BLOCKS - K_DEPTH : USUAL_DEPTH
};

typedef struct {
    uint8_t q[Q_DEPTH][Q_BYTES], k[K_DEPTH][K_BYTES], v[V_DEPTH][V_BYTES];
    union {
        uint8_t staging[CONSUMER_WARPS][V_WIDENS ? 1 : STAGED_PANELS * STAGED_PANEL_BYTES];
        key_notes notes[V_ROW_SCALES ? K_DEPTH + V_DEPTH : 1]; /* K's, and then V's */
    };
    uint8_t bias[GROUPS][V_STREAMS_BIAS ? BIAS_DEPTH * BIAS_BYTES / GROUPS : 16];
    pipeline control;
    union {
        ring_barriers bias_barriers[GROUPS];
        ring_barriers widened[2]; /* K and V; only the full ones are used */
    };
} shared_state;

static_assert(V_KEYS % 32 == 0 && V_KEYS <= 128, "a lane's visible columns fit a word");
static_assert(!V_WIDENS || !V_STREAMS_BIAS, "the two share their barriers' memory");
static_assert(!V_LISTED || !(V_WIDENS || V_STREAMS_BIAS), "their warps take places for blocks");
static_assert(V_WIDENS || STAGED_PANELS >= 1, "two blocks of K and V, and some staging");
static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");

/* What the loaders fill. */
INLINE operand_rings loaded_rings(const shared_state *s) {
    operand_rings rings = {make_ring(&s->control.q, s->q, Q_BYTES, Q_DEPTH),
                           make_ring(&s->control.k, s->k, K_BYTES, K_DEPTH),
                           make_ring(&s->control.v, s->v, V_BYTES, V_DEPTH)};
    return rings;
}

/* What the consumers read. */
INLINE operand_rings find_rings(const shared_state *s) {
    operand_rings rings = loaded_rings(s);
    if (V_WIDENS) {
        rings.k.detour = offsetof(shared_state, widened[0]) - offsetof(shared_state, control.k);
        rings.v.detour = offsetof(shared_state, widened[1]) - offsetof(shared_state, control.v);
    }
    return rings;
}

INLINE ring bias_ring(const shared_state *s, int32_t group) {
    return make_ring(&s->bias_barriers[group], s->bias[group], BIAS_BYTES / GROUPS, BIAS_DEPTH);
}

/* ---- Consumer ---- */

typedef struct {
    float scores[V_KEYS / 2], out[V_DIM_V / 2];
    uint32_t weights[V_KEYS / 4];
    softmax_rows rows;
    score_rules rules;
    int32_t first_key; /* of the block that is being weighed */
    bias_reader bias;

    /* With widening. */
    float q_units[2];
    bool modifies_scores; /* by those, or by the rules */
    bool has_huge_values;
    float out_units[2]; /* with row scales; see tile/scaled_weights.h */
    const key_notes *notes;

    const fv_tiled *t;
    job_reader reader;
    operand_rings rings;
    int32_t group, warp_row;
} consumer;

/* Q stays in shared memory. That measured 4% faster than registers, which are better spent on the
 * exponentials that start while P V still runs. */
INLINE void issue_scores(consumer *c) {
    await_full(&c->rings.k);
    take_turn(c->group);
    uint32_t q = ring_buffer(&c->rings.q) + (uint32_t)c->group * 64 * PANEL_BYTES,
             k = ring_buffer(&c->rings.k);
    /* Or the compiler keeps every slice's descriptor across the loop, and runs out of uniform registers. */
    q = (uint32_t)shuffle((int32_t)q, 0);
    wgmma_fence();
    FOR_UNROLLED (i, V_DIM / 16)
        WGMMA_SS(V_KEYS, V_Q_TYPE, c->scores, channel_slice(q, V_ROWS, i), channel_slice(k, V_KEYS, i), i > 0,
                 0);
    wgmma_commit();
}

/* One instruction must fit the registers that a thread starts with, which are 128 beside wideners. */
#if V_WIDENS && V_DIM_V > 128
#define PART 128
#else
#define PART V_DIM_V
#endif

INLINE void issue_slice(consumer *c, int i, bool accumulate) {
    FOR_UNROLLED (part, V_DIM_V / PART) {
        uint32_t v = ring_buffer(&c->rings.v) + (uint32_t)(part * TILE_BYTES(V_KEYS, PART));
        WGMMA_RS(PART, V_Q_TYPE, c->out + part * PART / 2, c->weights + 4 * i, key_slice(v, i), accumulate,
                 1);
    }
}

/* The first `slices` of P V, of 16 keys each. */
INLINE void issue_values(consumer *c, int slices, bool accumulate) {
    await_full(&c->rings.v);
    pin_floats(c->out, V_DIM_V / 2);
    pin_words(c->weights, V_KEYS / 4);
    wgmma_fence();
    FOR_UNROLLED (i, slices) issue_slice(c, i, i > 0 || accumulate);
    wgmma_commit();
}

INLINE key_block next_block(consumer *c) {
    return take_block(&c->reader, c->t, c->warp_row, V_KEYS);
}

INLINE void release_operands(consumer *c, bool ends_tile) {
    release(&c->rings.k);
    if (ends_tile) release(&c->rings.q);
}

/* Once a block's product is complete: frees its operands, and makes scores of it. */
INLINE void finish_scores(consumer *c, key_block block, bool ends_tile) {
    pin_floats(c->scores, V_KEYS / 2);
    if (V_ROW_SCALES) {
        scale_columns(c->scores, c->notes + ring_stage(&c->rings.k));
        sync_warp();
    }
    release_operands(c, ends_tile);
    c->first_key = block.first_key;
    if (V_WIDENS) { /* the wideners compete for instructions, so one branch stands for all that is rare */
        if (RARELY(any_lane(c->modifies_scores))) {
            scale_rows(c->scores, V_KEYS, c->q_units);
            shape_scores(c->scores, V_KEYS, block.first_key, &c->rules, &c->t->problem);
        }
        if (block.is_edge) hide_keys(c->scores, V_KEYS, block.visible);
        return;
    }
    if (V_STREAMS_BIAS) {
        if (c->t->bias_is_aligned)
            scale_and_add_bias(&c->bias, c->scores, c->t->problem.scale, true);
        else
            scale_and_add_bias(&c->bias, c->scores, c->t->problem.scale, false);
        hide_by_bias(c->scores, block.first_key, c->t, &current_job(&c->reader)->tile, c->warp_row);
    }
    make_scores(c->scores, V_KEYS, block, &c->rules, c->t, &current_job(&c->reader)->tile, c->warp_row);
}

INLINE void finish_values(consumer *c) {
    WGMMA_WAIT(0);
    pin_floats(c->out, V_DIM_V / 2);
    pin_words(c->weights, V_KEYS / 4);
    release(&c->rings.v);
}

INLINE void await_queries(consumer *c) {
    await_full(&c->rings.q);
    if (V_WIDENS) narrow_queries(&c->t->problem, ring_buffer(&c->rings.q), c->warp_row, c->q_units);
}

INLINE key_block begin_tile(consumer *c) {
    c->rules = find_rules(c->t, &current_job(&c->reader)->tile, c->warp_row);
    if (V_STREAMS_BIAS) find_bias_rows(&c->bias, c->t, &current_job(&c->reader)->tile, c->warp_row);
    c->has_huge_values = V_WIDENS && factor_of_sequence(&c->t->problem, &c->t->problem.v_scale,
                                                        &current_job(&c->reader)->tile) > HUGE_VALUE_FACTOR;
    c->modifies_scores =
        V_WIDENS && (c->q_units[0] != 1 || c->q_units[1] != 1 || c->rules.unit != c->rules.scale ||
                     uses(&c->t->problem, FEATURE_SOFTCAP | FEATURE_ALIBI));
    return next_block(c);
}

/* With row scales, weighing has two halves. This one leaves the last weights alone, which may be in use. */
INLINE void weigh_in_place(consumer *c) {
    FOR_UNROLLED (r, 2)
        weigh_row(&c->rows, c->out_units, r, c->scores, c->scores, V_KEYS, c->rules.unit * LOG2_E);
}

INLINE void scale_weights(consumer *c) {
    await_full(&c->rings.v);
    pack_scaled_weights(c->weights, c->scores, c->notes + K_DEPTH + ring_stage(&c->rings.v), c->out_units,
                        c->out);
}

INLINE void begin_rows(consumer *c, key_block block) {
    finish_scores(c, block, !tile_has_blocks(&c->reader));
    if (V_ROW_SCALES) {
        c->rows = empty_rows();
        c->out_units[0] = c->out_units[1] = 0;
        weigh_in_place(c);
    } else {
        softmax_begin(&c->rows, c->scores, V_KEYS);
    }
}

INLINE void weigh_first(consumer *c) {
    if (V_ROW_SCALES)
        scale_weights(c);
    else
        softmax_first(&c->rows, c->weights, c->scores, V_KEYS, V_Q_TYPE, c->rules.unit * LOG2_E);
    drop_weights(c->weights, V_KEYS, c->first_key, &c->rules, &c->t->problem);
}

INLINE void issue_step(consumer *c, bool accumulate) {
    issue_scores(c);
    issue_values(c, SLICES, accumulate);
    pass_turn(c->group);
}

INLINE void weigh_next(consumer *c) {
    if (V_ROW_SCALES) weigh_in_place(c);
    finish_values(c);
    if (V_ROW_SCALES) {
        scale_weights(c);
        return;
    }
    bool exact_maxima = uses(&c->t->problem, FEATURE_ROW_MAX) || (V_WIDENS && c->has_huge_values);
    softmax_next(&c->rows, c->weights, c->scores, V_KEYS, V_Q_TYPE, c->rules.unit * LOG2_E,
                 weight_limit(V_Q_TYPE, exact_maxima), c->out, V_DIM_V);
}

INLINE void finish_step(consumer *c, key_block block, bool ends_tile) {
    WGMMA_WAIT(1);
    finish_scores(c, block, ends_tile);
    weigh_next(c);
    drop_weights(c->weights, V_KEYS, c->first_key, &c->rules, &c->t->problem);
}

/* Softcap keeps the special-function unit as busy as the tensor cores. A warp is held while it issues
 * P V, so it takes its tanh between the slices, and its exponentials during the other group's Q K. */
INLINE void run_capped_step(consumer *c, bool accumulate, bool ends_tile) {
    enum { AHEAD = SLICES > 4 ? 4 : 3 }; /* slices that keep the tensor cores busy until the scores arrive */
    issue_scores(c);
    issue_values(c, AHEAD, accumulate);
    WGMMA_WAIT(1);
    pin_floats(c->scores, V_KEYS / 2);
    release_operands(c, ends_tile);
    if (V_WIDENS && RARELY(any_lane(c->q_units[0] != 1 || c->q_units[1] != 1)))
        scale_rows(c->scores, V_KEYS, c->q_units);
    FOR_UNROLLED (i, SLICES) {
        if (i + AHEAD < SLICES) {
            wgmma_fence();
            issue_slice(c, i + AHEAD, true);
        }
        if (i + AHEAD == SLICES - 1) {
            wgmma_commit();
            pass_turn(c->group);
        }
        cap_scores(c->scores + 8 * i, 16, &c->rules);
        pin_floats(c->scores + 8 * i, 8);
    }
    weigh_next(c);
}

/* An open block with an aligned bias. A NaN shows in the sum of the weights, so nothing else looks for it. */
INLINE void run_biased_step(consumer *c, int32_t first_key, bool accumulate, bool ends_tile) {
    const float limit = weight_limit(V_Q_TYPE, false);
    float sum[2];
    issue_step(c, accumulate);
    WGMMA_WAIT(1);
    pin_floats(c->scores, V_KEYS / 2);
    release_operands(c, ends_tile);
    scale_and_add_bias(&c->bias, c->scores, c->t->problem.scale, true);
    finish_values(c);
    if (RARELY(!try_weights(&c->rows, c->weights, sum, c->scores, V_KEYS, V_Q_TYPE, LOG2_E, limit))) {
        hide_by_bias(c->scores, first_key, c->t, &current_job(&c->reader)->tile, c->warp_row);
        correct_weights(&c->rows, c->weights, sum, c->scores, V_KEYS, V_Q_TYPE, LOG2_E, limit, c->out,
                        V_DIM_V);
    }
    FOR_UNROLLED (r, 2) c->rows.sum[r] += sum[r];
    drop_weights(c->weights, V_KEYS, first_key, &c->rules, &c->t->problem);
}

/* Blocks that need no test, nearly all, have a loop of their own, where every instruction counts. */
INLINE void run_open_blocks(consumer *c, bool *accumulate, bool only_capped) {
    uint32_t open = take_open_blocks(&c->reader);
    const job *current = current_job(&c->reader);
    int32_t first = current->blocks.first, last = !tile_has_blocks(&c->reader);
    NO_UNROLL for (int32_t count = count_bits(open); count > 0; count--, *accumulate = true) {
        if (only_capped) {
            run_capped_step(c, *accumulate, count == last);
        } else if (V_STREAMS_BIAS) {
            run_biased_step(c, key_at(current, first + take_last(&open)), *accumulate, count == last);
        } else {
            bool needs_keys = V_SERVES(FEATURE_ALIBI | FEATURE_DROPOUT);
            key_block block = {needs_keys ? key_at(current, first + take_last(&open)) : 0, false, {{0, 0}}};
            issue_step(c, *accumulate);
            finish_step(c, block, count == last);
        }
    }
}

/* A group that has no rows in a tile only keeps step, and leaves the tensor cores and shared memory to the
 * other. Without that, a decoding tile would be too slow for the half as many bytes of an 8-bit cache. */
INLINE bool passes_blocks(consumer *c) {
    int32_t first_query = 64 * c->group * c->t->tiling.pack_inverse >> 16;
    if (!any_lane(first_query >= current_job(&c->reader)->tile.queries)) return false;
    NO_UNROLL while (c->reader.visit || continue_tile(&c->reader)) {
        take_last(&c->reader.visit);
        await_full(&c->rings.k);
        take_turn(c->group);
        pass_turn(c->group);
        release_operands(c, !tile_has_blocks(&c->reader));
        await_full(&c->rings.v);
        release(&c->rings.v);
    }
    return true;
}

/* The blocks of a tile after its first. Returns whether there were any, so that O holds a sum. */
INLINE bool run_blocks(consumer *c) {
    bool accumulate = false;
    float aside[ASIDE_FLOATS(V_DIM_V)];
    if (V_WIDENS && passes_blocks(c)) return false;
    while (continue_sums(&c->reader, aside, &c->rows, c->out, V_ROW_SCALES ? c->out_units : NULL, V_DIM_V,
                         c->rules.unit * LOG2_E)) {
        if (V_SERVES(FEATURE_SOFTCAP) && !V_ROW_SCALES && is_only_capped(&c->t->problem))
            run_open_blocks(c, &accumulate, true);
        else if (V_STREAMS_BIAS ? c->t->bias_is_aligned
                                : !V_SERVES(FEATURE_BIAS)) /* or not worth its length */
            run_open_blocks(c, &accumulate, false);
        if (!c->reader.visit) continue;
        issue_step(c, accumulate);
        key_block block = next_block(c);
        finish_step(c, block, !tile_has_blocks(&c->reader));
        accumulate = true;
    }
    return accumulate;
}

INLINE row_targets find_targets(const consumer *c, const job_reader *done) {
    if (V_WIDENS) {
        row_targets to = finish_widened_rows(c->t, &current_job(done)->tile, c->warp_row, &c->rows);
        FOR_UNROLLED (r, V_ROW_SCALES ? 2 : 0) to.factor[r] *= c->out_units[r];
        return to;
    }
    return finish_tile(c->t, &current_job(done)->tile, c->warp_row, &c->rows, c->rules.unit);
}

INLINE void end_tile(consumer *c, const fv_hopper *p, const shared_state *s, job_reader *done,
                     const row_targets *to) {
    if (V_WIDENS)
        store_rows(c->t, to, c->out, V_DIM_V);
    else
        store_tile(p, &current_job(done)->tile, c->warp_row, to, c->out, V_Q_TYPE,
                   shared_address(s->staging[c->warp_row / 16]), STAGED_PANELS);
    close_job(done);
}

INLINE void consume(const fv_hopper *p, const shared_state *s, int32_t warp) {
    consumer state, *c = &state;
    c->t = &p->tiled;
    c->reader = read_jobs(&s->control.board);
    c->rings = find_rings(s);
    c->group = warp / 4;
    c->warp_row = 16 * warp;
    c->bias.ring = bias_ring(s, c->group);
    c->notes = s->notes;
    define_accumulator(c->out, V_DIM_V / 2);

    if (!open_job(&c->reader)) return;
    start_turns(c->group);
    if (V_WIDENS) await_queries(c); /* begin_tile needs their units */
    key_block block = begin_tile(c);
    if (!V_WIDENS) await_queries(c);
    issue_scores(c);
    pass_turn(c->group);
    WGMMA_WAIT(0);
    begin_rows(c, block);
    weigh_first(c);

    for (;;) {
        bool accumulate = run_blocks(c);
        job_reader done = c->reader;
        advance(&c->reader.ring);
        if (!open_job(&c->reader)) {
            issue_values(c, SLICES, accumulate);
            row_targets to = find_targets(c, &done);
            finish_values(c);
            end_tile(c, p, s, &done, &to);
            tma_store_wait_read();
            end_turns(c->group);
            return;
        }
        await_queries(c);
        issue_step(c, accumulate);
        block = begin_tile(c);
        row_targets to = find_targets(c, &done);
        WGMMA_WAIT(1);
        begin_rows(c, block);
        finish_values(c);
        end_tile(c, p, s, &done, &to);
        weigh_first(c);
    }
}

KERNEL(fv_hopper, p) {
    shared_state *s = (shared_state *)shared_memory();
    if (thread_index() == 0) {
        init_pipeline(p, &s->control, CONSUMER_WARPS, CONSUMER_WARPS, CONSUMER_WARPS,
                      CONSUMER_WARPS + LOADER_WARPS + WIDENING_WARPS);
        FOR_UNROLLED (i, V_WIDENS ? 2 : 0) init_ring(&s->widened[i], WIDENING_WARPS, 1);
        if (V_STREAMS_BIAS) {
            FOR_UNROLLED (group, GROUPS) init_bias_ring(&s->bias_barriers[group], &p->tiled);
        }
    }
    int32_t warp = start_pipeline(&p->tiled, &s->control, find_rings(s).q);
    if (warp < 4) {
        LOWER_REGISTERS(PRODUCER_REGISTERS);
        if (!V_ROW_SCALES || warp == 0) produce(p, &s->control, loaded_rings(s), warp, 1, NULL);
        if (V_ROW_SCALES && warp == 1)
            run_scaled_loader(p, &s->control.board, loaded_rings(s).k, s->notes, true);
        if (V_ROW_SCALES && warp == 2)
            run_scaled_loader(p, &s->control.board, loaded_rings(s).v, s->notes + K_DEPTH, false);
        if (V_STREAMS_BIAS && warp == 3) run_bias_loader(p, &s->control.board, bias_ring(s, 0));
    } else if (V_WIDENS && warp >= 4 + CONSUMER_WARPS) {
        LOWER_REGISTERS(PRODUCER_REGISTERS);
        run_widener(&p->tiled.problem, &s->control.board, find_rings(s), s->notes,
                    s->notes + (V_ROW_SCALES ? K_DEPTH : 0));
    } else {
        RAISE_REGISTERS(CONSUMER_REGISTERS);
        consume(p, s, warp - 4);
    }
}
