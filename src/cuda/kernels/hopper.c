/* Attention on Hopper for 16-bit inputs: prefill, decode and any mix of the two.
 *
 * The grid is persistent. In each block one warpgroup produces (hopper/producer.h) and the others
 * consume, 64 query rows each. A consumer's step issues S = Q K for the next block and O += P V for
 * the last one, then turns S into P while another consumer has its turn on the tensor cores. A tile's
 * first product is issued beside the last of the tile before, so there is no bubble between tiles. */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/hopper/pipeline.h"
#include "cuda/kernels/hopper/staging.h"
#include "cuda/tile/scores.h"

/* ---- Limits and shared memory ---- */

enum {
    GROUPS = V_ROWS / 64, /* of consumers */
    CONSUMER_WARPS = 4 * GROUPS,
    LOADER_WARPS = 2,
    PRODUCER_REGISTERS = GROUPS == 2 ? 40 : 32,
    CONSUMER_REGISTERS = GROUPS == 2 ? 232 : 160,

    Q_BYTES = TILE_BYTES(V_ROWS, V_DIM),
    K_BYTES = TILE_BYTES(V_KEYS, V_DIM),
    V_BYTES = TILE_BYTES(V_KEYS, V_DIM_V),
    BUFFER_BYTES = (V_SHARED_KB - 1) * 1024,
    /* Two blocks of K and V come first; then staging for the output, a second Q, and more blocks. */
    SPARE_BYTES = BUFFER_BYTES - Q_BYTES - 2 * (K_BYTES + V_BYTES),
    STAGING_FIT = SPARE_BYTES / TILE_BYTES(V_ROWS, 64),
    STAGED_PANELS = STAGING_FIT * 64 < V_DIM_V ? STAGING_FIT : (V_DIM_V + 63) / 64,
    LEFT_BYTES = SPARE_BYTES - STAGED_PANELS * TILE_BYTES(V_ROWS, 64),
    Q_DEPTH = LEFT_BYTES >= Q_BYTES ? 2 : 1,
    KV_DEPTH = LEFT_BYTES - (Q_DEPTH - 1) * Q_BYTES >= 2 * (K_BYTES + V_BYTES) ? 4 : 2,

    TURN_BARRIER = 1 /* and one more for each further group */
};

typedef struct {
    uint8_t q[Q_DEPTH][Q_BYTES], k[KV_DEPTH][K_BYTES], v[KV_DEPTH][V_BYTES];
    uint8_t staging[CONSUMER_WARPS][STAGED_PANELS * STAGED_PANEL_BYTES];
    pipeline control;
} shared_state;

static_assert(V_THREADS == 128 * (GROUPS + 1), "one producer warpgroup beside the consumers");
static_assert(128 * (PRODUCER_REGISTERS + GROUPS * CONSUMER_REGISTERS) <= 65536, "the register file");
static_assert(V_KEYS % 32 == 0 && V_KEYS <= 128, "a lane's visible columns fit a word");
static_assert(STAGED_PANELS >= 1, "two blocks of K and V, and some staging");
static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");

INLINE operand_rings find_rings(const shared_state *s) {
    operand_rings rings = {make_ring(&s->control.q, s->q, Q_BYTES, Q_DEPTH),
                           make_ring(&s->control.k, s->k, K_BYTES, KV_DEPTH),
                           make_ring(&s->control.v, s->v, V_BYTES, KV_DEPTH)};
    return rings;
}

/* ---- Consumer ---- */

typedef struct {
    float scores[V_KEYS / 2], out[V_DIM_V / 2];
    uint32_t weights[V_KEYS / 4];
    softmax_rows rows;
    score_rules rules;

    const fv_tiled *t;
    job_reader reader;
    operand_rings rings;
    int32_t group, warp_row;
} consumer;

INLINE void take_turn(const consumer *c) {
    named_sync(TURN_BARRIER + c->group, 256);
}

INLINE void pass_turn(const consumer *c) {
    named_arrive(TURN_BARRIER + (c->group == GROUPS - 1 ? 0 : c->group + 1), 256);
}

/* Q stays in shared memory. That measured 4% faster than registers, which are better spent on the
 * exponentials that start while P V still runs. */
INLINE void issue_scores(consumer *c) {
    await_full(&c->rings.k);
    take_turn(c);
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

INLINE void issue_values(consumer *c, bool accumulate) {
    await_full(&c->rings.v);
    uint32_t v = ring_buffer(&c->rings.v);
    pin_floats(c->out, V_DIM_V / 2);
    pin_words(c->weights, V_KEYS / 4);
    wgmma_fence();
    FOR_UNROLLED (i, V_KEYS / 16)
        WGMMA_RS(V_DIM_V, V_Q_TYPE, c->out, c->weights + 4 * i, key_slice(v, i), i > 0 || accumulate, 1);
    wgmma_commit();
}

INLINE key_block next_block(consumer *c) {
    return take_block(&c->reader, c->t, c->warp_row, V_KEYS);
}

/* Once a block's product is complete: frees its operands, and makes scores of it. */
INLINE void finish_scores(consumer *c, key_block block, bool ends_tile) {
    pin_floats(c->scores, V_KEYS / 2);
    release(&c->rings.k);
    if (ends_tile) release(&c->rings.q);
    if (V_NO_BIAS)
        shape_scores(c->scores, V_KEYS, block.first_key, &c->rules, &c->t->problem);
    else if (V_SCORED)
        modify_scores(c->scores, V_KEYS, block.first_key, &c->rules, c->t, &current_job(&c->reader)->tile,
                      c->warp_row);
    if (block.is_edge) hide_keys(c->scores, V_KEYS, block.visible);
}

INLINE void finish_values(consumer *c) {
    WGMMA_WAIT(0);
    pin_floats(c->out, V_DIM_V / 2);
    pin_words(c->weights, V_KEYS / 4);
    release(&c->rings.v);
}

INLINE key_block begin_tile(consumer *c) {
    c->rules = find_rules(c->t, &current_job(&c->reader)->tile, c->warp_row, c->t->problem.scale, V_SCORED);
    return next_block(c);
}

INLINE void begin_rows(consumer *c, key_block block) {
    finish_scores(c, block, !tile_has_blocks(&c->reader));
    softmax_begin(&c->rows, c->scores, V_KEYS);
}

INLINE void weigh_first(consumer *c) {
    softmax_first(&c->rows, c->weights, c->scores, V_KEYS, V_Q_TYPE, c->rules.unit * LOG2_E);
}

INLINE void issue_step(consumer *c, bool accumulate) {
    issue_scores(c);
    issue_values(c, accumulate);
    pass_turn(c);
}

INLINE void finish_step(consumer *c, key_block block, bool ends_tile) {
    WGMMA_WAIT(1);
    finish_scores(c, block, ends_tile);
    finish_values(c);
    softmax_next(&c->rows, c->weights, c->scores, V_KEYS, V_Q_TYPE, c->rules.unit * LOG2_E,
                 weight_limit(V_Q_TYPE, V_SCORED && c->t->problem.row_max.dtype), c->out, V_DIM_V);
}

/* The blocks of a tile after its first. Returns whether there were any, so that O holds a sum. Blocks
 * that need no test, nearly all, have a loop of their own, where every instruction counts; beside a
 * bias it would not be worth its length. */
INLINE bool run_blocks(consumer *c) {
    bool accumulate = false;
    while (c->reader.visit || continue_tile(&c->reader)) {
        uint32_t open = V_SCORED && !V_NO_BIAS ? 0 : take_open_blocks(&c->reader);
        int32_t first = current_job(&c->reader)->blocks.first, last = !tile_has_blocks(&c->reader);
        NO_UNROLL for (int32_t count = count_bits(open); count > 0; count--, accumulate = true) {
            key_block block = {V_SCORED ? (first + take_last(&open)) * V_KEYS : 0, false, {{0, 0}}};
            issue_step(c, accumulate);
            finish_step(c, block, count == last);
        }
        if (!c->reader.visit) continue;
        issue_step(c, accumulate);
        key_block block = next_block(c);
        finish_step(c, block, !tile_has_blocks(&c->reader));
        accumulate = true;
    }
    return accumulate;
}

INLINE row_targets finish_tile(consumer *c, const job_reader *done) {
    const fv_tile *tile = &current_job(done)->tile;
    if (c->t->tiling.bare && all_lanes(tile->partial < 0)) return finish_bare_rows(c->t, &c->rows);
    return finish_rows(c->t, tile, c->warp_row, &c->rows, c->rules.unit, 0, 1);
}

INLINE void store_tile(consumer *c, const fv_hopper *p, const shared_state *s, job_reader *done,
                       const row_targets *to) {
    if (p->tiled.tiling.staged && !to->partial)
        store_staged(p, &current_job(done)->tile, c->warp_row, to->factor, c->out, V_DIM_V, V_Q_TYPE,
                     shared_address(s->staging[c->warp_row / 16]), STAGED_PANELS);
    else
        store_rows(c->t, to, c->out, V_DIM_V);
    close_job(done);
}

INLINE void consume(const fv_hopper *p, const shared_state *s, int32_t warp) {
    consumer state, *c = &state;
    c->t = &p->tiled, c->reader = read_jobs(&s->control.queue), c->rings = find_rings(s);
    c->group = warp / 4, c->warp_row = 16 * warp;

    if (!open_job(&c->reader)) return;
    if (c->group == GROUPS - 1) pass_turn(c);
    key_block block = begin_tile(c);
    await_full(&c->rings.q);
    issue_scores(c);
    pass_turn(c);
    WGMMA_WAIT(0);
    begin_rows(c, block);
    weigh_first(c);

    for (;;) {
        bool accumulate = run_blocks(c);
        job_reader done = c->reader;
        advance(&c->reader.ring);
        if (!open_job(&c->reader)) {
            issue_values(c, accumulate);
            row_targets to = finish_tile(c, &done);
            finish_values(c);
            store_tile(c, p, s, &done, &to);
            tma_store_wait_read();
            if (c->group == 0) take_turn(c); /* leaves no arrival pending */
            return;
        }
        await_full(&c->rings.q);
        issue_step(c, accumulate);
        block = begin_tile(c);
        row_targets to = finish_tile(c, &done);
        WGMMA_WAIT(1);
        begin_rows(c, block);
        finish_values(c);
        store_tile(c, p, s, &done, &to);
        weigh_first(c);
    }
}

KERNEL(fv_hopper, p) {
    shared_state *s = (shared_state *)shared_memory();
    if (thread_index() == 0)
        init_pipeline(p, &s->control, CONSUMER_WARPS, CONSUMER_WARPS, CONSUMER_WARPS + LOADER_WARPS);
    int32_t warp = start_pipeline(&p->tiled, find_rings(s).q);
    if (warp < 4) {
        LOWER_REGISTERS(PRODUCER_REGISTERS);
        produce(p, &s->control, find_rings(s), warp, 1);
    } else {
        RAISE_REGISTERS(CONSUMER_REGISTERS);
        consume(p, s, warp - 4);
    }
}
