/* Attention on Hopper for values of up to 512 channels: latent attention (MLA), and plain heads.
 *
 * So wide an output does not fit one warpgroup's registers, so two share a tile of 64 rows and own half
 * of the columns each. The leader computes the scores and the weights. It hands the weights, thread to
 * thread, to the follower, and both multiply them by their half of V.
 *
 * Only two blocks of V fit, and a latent one is held from its first product to its last. So each half
 * is loaded and freed on its own: the leader's is needed first, and is free first. */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/hopper/pipeline/pipeline.h"
#include "cuda/tile/output.h"
#include "cuda/tile/scores.h"

/* ---- Limits and shared memory ---- */

#define HALF 256 /* the columns of one warpgroup */

enum {
    PRODUCER_REGISTERS = 56,
    CONSUMER_REGISTERS = 224,
    Q_BYTES = TILE_BYTES(V_ROWS, V_DIM + (V_LATENT ? V_DIM_V : 0)),
    K_BYTES = TILE_BYTES(V_KEYS, V_DIM),
    V_BYTES = TILE_BYTES(V_KEYS, V_DIM_V),
    KV_DEPTH = 2,
    LOADER_WARPS = 3,
    /* A thread hands over its weights, then its references and sums, in pieces of 16 bytes. */
    WEIGHT_PIECES = V_KEYS / 16,
    PIECE_PITCH = 128 * 16
};

typedef struct {
    uint8_t q[Q_BYTES], k[KV_DEPTH][K_BYTES], v[KV_DEPTH][V_BYTES];
    uint8_t handover[WEIGHT_PIECES + 1][PIECE_PITCH];
    ring_barriers handover_barriers;
    ring_barriers follower_v; /* control.v is for the leader's half */
    pipeline control;
} shared_state;

static_assert(V_THREADS == 3 * 128 && V_ROWS == 64 && V_DIM_V == 2 * HALF, "two consumers share a tile");
static_assert(V_DIM % 64 == 0, "q_v starts on a panel");
static_assert(128 * (PRODUCER_REGISTERS + 2 * CONSUMER_REGISTERS) <= 65536, "the register file");
static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");

INLINE operand_rings find_rings(const shared_state *s, bool of_follower) {
    operand_rings rings = {make_ring(&s->control.q, s->q, Q_BYTES, 1),
                           make_ring(&s->control.k, s->k, K_BYTES, KV_DEPTH),
                           make_ring(of_follower ? &s->follower_v : &s->control.v, s->v, V_BYTES, KV_DEPTH)};
    return rings;
}

/* ---- Consumers ---- */

typedef struct {
    float out[HALF / 2];
    uint32_t weights[V_KEYS / 4];
    softmax_rows rows;
    score_rules rules;

    const fv_tiled *t;
    job_reader reader;
    operand_rings rings;
    ring handover;
    ring follower_v; /* as the leader sees it; the follower frees it, having waited for the leader */
    int32_t warp_row;
} consumer;

INLINE uint32_t own_piece(const consumer *c, int piece) {
    return ring_buffer(&c->handover) + (uint32_t)(piece * PIECE_PITCH + thread_index() % 128 * 16);
}

/* Adds q_v times one half of V. */
INLINE void issue_latent_scores(consumer *c, float *scores, const ring *v, int half) {
    await_full(v);
    wgmma_fence();
    UNROLL for (int i = half * HALF / 16; i < (half + 1) * HALF / 16; i++)
        WGMMA_SS(V_KEYS, V_Q_TYPE, scores, channel_slice(ring_buffer(&c->rings.q), V_ROWS, V_DIM / 16 + i),
                 channel_slice(ring_buffer(v), V_KEYS, i), true, 0);
    wgmma_commit();
}

INLINE void issue_scores(consumer *c, float *scores) {
    uint32_t q = ring_buffer(&c->rings.q), k = ring_buffer(&c->rings.k);
    await_full(&c->rings.k);
    wgmma_fence();
    FOR_UNROLLED (i, V_DIM / 16)
        WGMMA_SS(V_KEYS, V_Q_TYPE, scores, channel_slice(q, V_ROWS, i), channel_slice(k, V_KEYS, i), i > 0,
                 0);
    wgmma_commit();
    if (!V_LATENT) return;
    issue_latent_scores(c, scores, &c->rings.v, 0);
    issue_latent_scores(c, scores, &c->follower_v, 1);
    advance(&c->follower_v);
}

INLINE void send_weights(consumer *c) {
    const uint32_t *w = c->weights;
    await_empty(&c->handover);
    FOR_UNROLLED (i, WEIGHT_PIECES)
        store_shared_128(own_piece(c, i), w[4 * i], w[4 * i + 1], w[4 * i + 2], w[4 * i + 3]);
    store_shared_128(own_piece(c, WEIGHT_PIECES), float_bits(c->rows.reference[0]),
                     float_bits(c->rows.reference[1]), float_bits(c->rows.sum[0]),
                     float_bits(c->rows.sum[1]));
    barrier_arrive(full_barrier(&c->handover));
    advance(&c->handover);
}

INLINE void receive_weights(consumer *c) {
    uint32_t state[4];
    take_last(&c->reader.visit);
    await_full(&c->handover);
    FOR_UNROLLED (i, WEIGHT_PIECES) load_shared_128(c->weights + 4 * i, own_piece(c, i));
    load_shared_128(state, own_piece(c, WEIGHT_PIECES));
    barrier_arrive(empty_barrier(&c->handover));
    advance(&c->handover);

    float factor[2];
    FOR_UNROLLED (r, 2) {
        factor[r] = move_reference(&c->rows, r, bits_float(state[r]), c->rules.unit * LOG2_E);
        c->rows.sum[r] = bits_float(state[2 + r]);
    }
    if (any_lane(factor[0] != 1 || factor[1] != 1)) scale_rows(c->out, HALF, factor);
}

INLINE void add_values(consumer *c, int32_t first_column) {
    uint32_t v = ring_buffer(&c->rings.v) + (uint32_t)TILE_BYTES(V_KEYS, first_column);
    await_full(&c->rings.v);
    pin_floats(c->out, HALF / 2);
    pin_words(c->weights, V_KEYS / 4);
    wgmma_fence();
    FOR_UNROLLED (i, V_KEYS / 16)
        WGMMA_RS(HALF, V_Q_TYPE, c->out, c->weights + 4 * i, key_slice(v, i), true, 1);
    wgmma_commit();
    WGMMA_WAIT(0);
    pin_floats(c->out, HALF / 2);
    pin_words(c->weights, V_KEYS / 4);
    release(&c->rings.v);
}

INLINE void finish_scores(consumer *c, float *scores, bool ends_tile) {
    WGMMA_WAIT(0);
    pin_floats(scores, V_KEYS / 2);
    release(&c->rings.k);
    if (ends_tile) release(&c->rings.q);
}

INLINE void weigh_block(consumer *c, float *scores, bool exact_maxima) {
    softmax_next(&c->rows, c->weights, scores, V_KEYS, V_Q_TYPE, c->rules.unit * LOG2_E,
                 weight_limit(V_Q_TYPE, exact_maxima), c->out, HALF);
}

INLINE void hand_over_block(consumer *c) {
    send_weights(c);
    add_values(c, 0);
}

/* The tensor cores are idle during the softmax, so blocks that need no test have a loop without branches. */
INLINE void lead_open_blocks(consumer *c) {
    int32_t count = count_bits(take_open_blocks(&c->reader)), last = !tile_has_blocks(&c->reader);
    NO_UNROLL for (; count > 0; count--) {
        float scores[V_KEYS / 2];
        issue_scores(c, scores);
        finish_scores(c, scores, count == last);
        weigh_block(c, scores, false);
        hand_over_block(c);
    }
}

INLINE void lead_block(consumer *c) {
    float scores[V_KEYS / 2];
    issue_scores(c, scores);
    key_block block = take_block(&c->reader, c->t, c->warp_row, V_KEYS);
    finish_scores(c, scores, !tile_has_blocks(&c->reader));
    make_scores(scores, V_KEYS, block, &c->rules, c->t, &current_job(&c->reader)->tile, c->warp_row);
    weigh_block(c, scores, c->t->problem.row_max.dtype);
    drop_weights(c->weights, V_KEYS, block.first_key, &c->rules, &c->t->problem);
    hand_over_block(c);
}

INLINE bool has_blocks(consumer *c, float *aside) {
    return continue_sums(&c->reader, aside, &c->rows, c->out, HALF, c->rules.unit * LOG2_E);
}

INLINE void lead(consumer *c, float *aside) {
    await_full(&c->rings.q);
    while (has_blocks(c, aside)) {
        if (uses_only(&c->t->problem, BASIC_FEATURES | FEATURE_LATENT)) lead_open_blocks(c);
        if (c->reader.visit) lead_block(c);
    }
}

INLINE void follow(consumer *c, float *aside) {
    while (has_blocks(c, aside)) {
        receive_weights(c);
        add_values(c, HALF);
    }
}

INLINE void consume(const fv_hopper *p, const shared_state *s, int32_t warp) {
    consumer state, *c = &state;
    bool leads = warp < 4;
    c->t = &p->tiled;
    c->reader = read_jobs(&s->control.board);
    c->rings = find_rings(s, !leads);
    c->follower_v = find_rings(s, true).v;
    c->handover = make_ring(&s->handover_barriers, s->handover, sizeof s->handover, 1);
    c->warp_row = warp % 4 * 16;

    for (; open_job(&c->reader); close_job(&c->reader)) {
        c->rules = find_rules(c->t, &current_job(&c->reader)->tile, c->warp_row);
        c->rows = empty_rows();
        FOR_UNROLLED (i, HALF / 2) c->out[i] = 0;
        float aside[ASIDE_FLOATS(HALF)];
        if (leads)
            lead(c, aside);
        else
            follow(c, aside);
        row_targets to = finish_rows(c->t, &current_job(&c->reader)->tile, c->warp_row, &c->rows,
                                     c->rules.unit, leads ? 0 : HALF);
        store_rows(c->t, &to, c->out, HALF);
    }
}

KERNEL(fv_hopper, p) {
    shared_state *s = (shared_state *)shared_memory();
    if (thread_index() == 0) {
        init_pipeline(p, &s->control, 4, 4, 4, 8 + LOADER_WARPS);
        init_ring(&s->follower_v, 1, 4);
        init_ring(&s->handover_barriers, 128, 128);
    }
    int32_t warp = start_pipeline(&p->tiled, &s->control, find_rings(s, false).q);
    if (warp < 4) {
        LOWER_REGISTERS(PRODUCER_REGISTERS);
        produce(p, &s->control, find_rings(s, warp == 3), warp, 2);
    } else {
        RAISE_REGISTERS(CONSUMER_REGISTERS);
        consume(p, s, warp - 4);
    }
}
