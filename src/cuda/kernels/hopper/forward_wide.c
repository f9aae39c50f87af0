/* Attention on Hopper for values of up to 512 channels: latent attention (MLA), and plain heads.
 *
 * So wide an output does not fit one warpgroup's registers, so two share a tile of 64 rows and own half
 * of the columns each. The leader computes the scores and the weights. It hands the weights, thread to
 * thread, to the follower, and both multiply them by their half of V.
 *
 * Only two blocks of V fit, and a latent one is held from its first product to its last. So each half
 * is loaded and freed on its own: the leader's is needed first, and is free first.
 *
 * The same kernel serves top-k attention (shared/tiling.h) and 8-bit caches (pipeline/unpacking.h). */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/hopper/pipeline/pipeline.h"
#include "cuda/tile/output.h"
#include "cuda/tile/scores.h"

/* ---- Limits and shared memory ---- */

#define HALF 256 /* the columns of one warpgroup */

/* Those of one instruction, which ptxas holds to the registers that a thread starts with. */
#if V_UNPACKS
#define PRODUCT_COLUMNS 128
#else
#define PRODUCT_COLUMNS HALF
#endif

enum {
    PRODUCER_REGISTERS = V_UNPACKS ? 64 : 56,
    UNPACKER_REGISTERS = 48,
    CONSUMER_REGISTERS = V_UNPACKS ? 200 : 224,
    Q_BYTES = TILE_BYTES(V_ROWS, V_DIM + (V_LATENT ? V_DIM_V : 0)),
    K_BYTES = TILE_BYTES(V_KEYS, V_DIM),
    V_BYTES = TILE_BYTES(V_KEYS, V_DIM_V),
    KV_DEPTH = 2,
    LOADER_WARPS = 3,
    WIDE_TYPE = V_UNPACKS ? FOVEA_F16 : V_Q_TYPE, /* in every product but a latent kernel's Q K */
    /* The follower holds its product back until the leader's next softmax, when the tensor cores would be
     * idle. That halves the time in which its half must be loaded, so it is for keys that come from L2. */
    STAGGERS = V_TOP_K && !V_UNPACKS,
    TURN_BARRIER = 1,
    QUERY_BARRIER = 2,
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
    uint64_t unpacked[LOADER_WARPS][KV_DEPTH]; /* full barriers, for K and for each half of V */
    block_notes notes[KV_DEPTH];
} shared_state;

static_assert(V_THREADS == (3 + V_UNPACKS) * 128 && V_ROWS == 64 && V_DIM_V == 2 * HALF,
              "two consumers share a tile");
static_assert(V_LATENT || !STAGGERS,
              "two turns are kept apart by the follower's half, which the scores need");
static_assert(!V_UNPACKS || V_LATENT || V_KEYS == 32, "a block of K has a line for each unpacking thread");
static_assert(V_DIM % 64 == 0, "q_v starts on a panel");
static_assert(128 * (PRODUCER_REGISTERS + V_UNPACKS * UNPACKER_REGISTERS + 2 * CONSUMER_REGISTERS) <= 65536,
              "the register file");
static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");

/* What the loaders fill. */
INLINE operand_rings loaded_rings(const shared_state *s, bool of_follower) {
    operand_rings rings = {make_ring(&s->control.q, s->q, Q_BYTES, 1),
                           make_ring(&s->control.k, s->k, K_BYTES, KV_DEPTH),
                           make_ring(of_follower ? &s->follower_v : &s->control.v, s->v, V_BYTES, KV_DEPTH)};
    return rings;
}

/* What the consumers read. */
INLINE operand_rings find_rings(const shared_state *s, bool of_follower) {
    operand_rings rings = loaded_rings(s, of_follower);
    if (V_UNPACKS) {
        rings.k.detour = shared_address(s->unpacked[0]) - rings.k.barriers;
        rings.v.detour = shared_address(s->unpacked[1 + of_follower]) - rings.v.barriers;
    }
    return rings;
}

/* ---- Consumers ---- */

typedef struct {
    float out[HALF / 2];
    uint32_t weights[V_KEYS / 4];
    softmax_rows rows;
    score_rules rules;
    bool follower_waits; /* for the leader's next scores to be issued */
    const block_notes *notes;

    /* With unpacking. */
    float unit;           /* of `out` */
    float row_factors[2]; /* of the products with Q's F16, short of a block's unit */
    float rotary_factor;  /* K's scale, in a latent kernel */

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
    UNROLL for (int i = half * HALF / 16; i < (half + 1) * HALF / 16; i++) WGMMA_SS(
        V_KEYS, (int)WIDE_TYPE, scores, channel_slice(ring_buffer(&c->rings.q), V_ROWS, V_DIM / 16 + i),
        channel_slice(ring_buffer(v), V_KEYS, i), true, 0);
    wgmma_commit();
}

INLINE void scale_out(consumer *c, float factor) {
    const float both[2] = {factor, factor};
    scale_rows(c->out, HALF, both);
}

/* Moves the sums to the unit of a half of V, which must have come. */
INLINE void adopt_unit(consumer *c, int half) {
    float unit = c->notes[ring_stage(&c->rings.v)].units[VALUE_UNIT + half];
    if (RARELY(any_lane(unit != c->unit))) scale_out(c, c->unit * inverse_power(unit));
    c->unit = unit;
}

/* The factors that make true products of those with an unpacked block. */
INLINE void find_block_factors(const consumer *c, float *factors) {
    if (V_LATENT) await_full(&c->rings.v);
    float unit = c->notes[ring_stage(&c->rings.k)].units[V_LATENT ? VALUE_UNIT : KEY_UNIT];
    FOR_UNROLLED (r, 2) factors[r] = c->row_factors[r] * unit;
}

/* The rotary product shares its accumulators with those that follow, so it must take their factors. Below
 * the least factor those count for nothing, and this one would overflow. */
INLINE void divide_rotary_scores(const consumer *c, float *scores, float *factors) {
    const float least = 0x1p-80f;
    float inverse[2];
    FOR_UNROLLED (r, 2) {
        if (fabsf(factors[r]) < least) factors[r] = least;
        inverse[r] = c->rotary_factor * fast_reciprocal(factors[r]);
    }
    WGMMA_WAIT(0);
    pin_floats(scores, V_KEYS / 2);
    scale_rows(scores, V_KEYS, inverse);
    pin_floats(scores, V_KEYS / 2);
}

/* A block's products, which are complete after finish_scores. */
typedef struct {
    float scores[V_KEYS / 2];
    float factors[2]; /* with unpacking */
} block_products;

INLINE void issue_scores(consumer *c, block_products *x) {
    uint32_t q = ring_buffer(&c->rings.q), k = ring_buffer(&c->rings.k);
    await_full(&c->rings.k);
    wgmma_fence();
    FOR_UNROLLED (i, V_DIM / 16)
        WGMMA_SS(V_KEYS, V_LATENT ? (int)V_Q_TYPE : (int)WIDE_TYPE, x->scores, channel_slice(q, V_ROWS, i),
                 channel_slice(k, V_KEYS, i), i > 0, 0);
    wgmma_commit();
    if (V_UNPACKS) find_block_factors(c, x->factors);
    if (!V_LATENT) return;
    if (V_UNPACKS) {
        divide_rotary_scores(c, x->scores, x->factors);
        adopt_unit(c, 0);
    }
    issue_latent_scores(c, x->scores, &c->rings.v, 0);
    issue_latent_scores(c, x->scores, &c->follower_v, 1);
    advance(&c->follower_v);
    if (STAGGERS && c->follower_waits) named_arrive(TURN_BARRIER, 256);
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
    if (!V_LATENT || first_column) { /* a latent kernel's leader has done this for its scores */
        await_full(&c->rings.v);
        if (V_UNPACKS) adopt_unit(c, first_column / HALF);
    }
    pin_floats(c->out, HALF / 2);
    pin_words(c->weights, V_KEYS / 4);
    wgmma_fence();
    FOR_UNROLLED (i, V_KEYS / 16)
        FOR_UNROLLED (j, HALF / PRODUCT_COLUMNS)
            WGMMA_RS(PRODUCT_COLUMNS, (int)WIDE_TYPE, c->out + j * PRODUCT_COLUMNS / 2, c->weights + 4 * i,
                     key_slice(v + j * TILE_BYTES(V_KEYS, PRODUCT_COLUMNS), i), true, 1);
    wgmma_commit();
    WGMMA_WAIT(0);
    pin_floats(c->out, HALF / 2);
    pin_words(c->weights, V_KEYS / 4);
    release(&c->rings.v);
}

INLINE void finish_scores(consumer *c, block_products *x, bool ends_tile) {
    WGMMA_WAIT(0);
    pin_floats(x->scores, V_KEYS / 2);
    release(&c->rings.k);
    if (ends_tile) release(&c->rings.q);
    if (V_UNPACKS) scale_rows(x->scores, V_KEYS, x->factors);
}

/* softmax_next, without the attempt that exact maxima would fail. */
INLINE void weigh_block(consumer *c, float *scores, bool exact_maxima) {
    float rate = c->rules.unit * LOG2_E, limit = weight_limit(WIDE_TYPE, exact_maxima), sum[2] = {0, 0};
    if (RARELY(exact_maxima ||
               !try_weights(&c->rows, c->weights, sum, scores, V_KEYS, WIDE_TYPE, rate, limit)))
        correct_weights(&c->rows, c->weights, sum, scores, V_KEYS, WIDE_TYPE, rate, limit, c->out, HALF);
    FOR_UNROLLED (r, 2) c->rows.sum[r] += sum[r];
}

INLINE void hand_over_block(consumer *c) {
    send_weights(c);
    c->follower_waits = true;
    add_values(c, 0);
}

/* The tensor cores are idle during the softmax, so blocks that need no test have a loop without branches. */
INLINE void lead_open_blocks(consumer *c) {
    int32_t count = count_bits(take_open_blocks(&c->reader)), last = !tile_has_blocks(&c->reader);
    NO_UNROLL for (; count > 0; count--) {
        block_products x;
        issue_scores(c, &x);
        finish_scores(c, &x, count == last);
        weigh_block(c, x.scores, false);
        hand_over_block(c);
    }
}

/* Takes a list's next block, of which the gatherer has noted the visible keys. */
INLINE key_block take_listed_block(consumer *c) {
    const block_notes *notes = &c->notes[ring_stage(&c->rings.k)];
    uint32_t columns = 0;
    take_last(&c->reader.visit);
    FOR_UNROLLED (i, LANE_KEYS) columns |= columns_in_word(notes->live[i]) << 8 * i;
    key_block block = {0, any_lane(columns != low_bits(V_KEYS / 4)), {{columns, columns}}};
    return block;
}

INLINE void lead_block(consumer *c) {
    const fv_attention *a = &c->t->problem;
    block_products x;
    issue_scores(c, &x);
    key_block block = V_TOP_K ? take_listed_block(c) : take_block(&c->reader, c->t, c->warp_row, V_KEYS);
    finish_scores(c, &x, !tile_has_blocks(&c->reader));
    if (!V_TOP_K || RARELY(block.is_edge || uses(a, SCORE_FEATURES)))
        make_scores(x.scores, V_KEYS, block, &c->rules, c->t, &current_job(&c->reader)->tile, c->warp_row);
    weigh_block(c, x.scores, uses(a, FEATURE_ROW_MAX));
    drop_weights(c->weights, V_KEYS, block.first_key, &c->rules, a);
    hand_over_block(c);
}

/* Sums that are set aside between two jobs have no unit. */
INLINE bool has_blocks(consumer *c, float *aside) {
    bool drops_unit = V_UNPACKS && !c->reader.visit && tile_has_blocks(&c->reader);
    if (RARELY(drops_unit)) scale_out(c, c->unit);
    bool has = continue_sums(&c->reader, aside, &c->rows, c->out, NULL, HALF, c->rules.unit * LOG2_E);
    if (RARELY(drops_unit)) scale_out(c, inverse_power(c->unit));
    return has;
}

/* Makes F16 of the channels of Q that meet unpacked ones, and finds the factors of a tile's products. */
INLINE void prepare_queries(consumer *c) {
    const fv_attention *a = &c->t->problem;
    const fv_tile *tile = &current_job(&c->reader)->tile;
    c->rotary_factor = factor_of_sequence(a, &a->k_scale, tile);
    float factor = V_LATENT ? factor_of_sequence(a, &a->v_scale, tile) : c->rotary_factor;
    FOR_UNROLLED (r, 2) c->row_factors[r] = factor;
    await_full(&c->rings.q);
    if (V_Q_TYPE == FOVEA_F16) return;
    uint32_t first = ring_buffer(&c->rings.q) + (V_LATENT ? TILE_BYTES(V_ROWS, V_DIM) : 0);
    FOR_UNROLLED (r, 2) c->row_factors[r] *= narrow_query(first, V_DIM_V / 64, c->warp_row, r);
    fence_async_proxy();
    named_sync(QUERY_BARRIER, 128);
}

INLINE void lead(consumer *c, float *aside) {
    const int32_t open_features = BASIC_FEATURES | FEATURE_LATENT | FEATURE_SCALED_CACHE;
    if (V_UNPACKS)
        prepare_queries(c);
    else
        await_full(&c->rings.q);
    c->follower_waits = false;
    while (has_blocks(c, aside)) {
        if (V_TOP_K) {
            NO_UNROLL do lead_block(c);
            while (c->reader.visit)
                ;
            continue;
        }
        if (uses_only(&c->t->problem, open_features)) lead_open_blocks(c);
        if (c->reader.visit) lead_block(c);
    }
}

INLINE void follow(consumer *c, float *aside) {
    while (has_blocks(c, aside)) {
        receive_weights(c);
        if (STAGGERS && tile_has_blocks(&c->reader)) named_sync(TURN_BARRIER, 256);
        add_values(c, HALF);
    }
}

/* V's scale may be NaN for rows that see no key. */
INLINE void apply_unit(const consumer *c, row_targets *to) {
    const fv_attention *a = &c->t->problem;
    float factor = c->unit * factor_of_sequence(a, &a->v_scale, &current_job(&c->reader)->tile);
    FOR_UNROLLED (r, 2) to->factor[r] *= c->rows.reference[r] == -INFINITY ? 0 : factor;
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
    c->notes = s->notes;

    for (; open_job(&c->reader); close_job(&c->reader)) {
        c->rules = find_rules(c->t, &current_job(&c->reader)->tile, c->warp_row);
        c->rows = empty_rows();
        c->unit = 0;
        FOR_UNROLLED (i, HALF / 2) c->out[i] = 0;
        float aside[ASIDE_FLOATS(HALF)];
        if (leads)
            lead(c, aside);
        else
            follow(c, aside);
        row_targets to = finish_rows(c->t, &current_job(&c->reader)->tile, c->warp_row, &c->rows,
                                     c->rules.unit, leads ? 0 : HALF);
        if (V_UNPACKS) apply_unit(c, &to);
        store_rows(c->t, &to, c->out, HALF);
    }
}

INLINE void init_unpacking(shared_state *s) {
    FOR_UNROLLED (stage, KV_DEPTH)
        FOR_UNROLLED (i, LOADER_WARPS) {
            barrier_init(shared_address(&s->unpacked[i][stage]), i ? HALF_UNPACKERS : UNPACKING_WARPS);
            s->notes[stage].units[i] = 1;
        }
}

KERNEL(fv_hopper, p) {
    shared_state *s = (shared_state *)shared_memory();
    if (thread_index() == 0) {
        init_pipeline(p, &s->control, 4, 4, 4, 8 + LOADER_WARPS + UNPACKING_WARPS);
        init_ring(&s->follower_v, 1, 4);
        init_ring(&s->handover_barriers, 128, 128);
        if (V_UNPACKS) init_unpacking(s);
    }
    int32_t warp = start_pipeline(&p->tiled, &s->control, find_rings(s, false).q);
    if (warp < 4) {
        LOWER_REGISTERS(PRODUCER_REGISTERS);
        produce(p, &s->control, loaded_rings(s, warp == 3), warp, 2, s->notes);
    } else if (V_UNPACKS && warp >= 12) {
        LOWER_REGISTERS(UNPACKER_REGISTERS);
        ring halves[2] = {find_rings(s, false).v, find_rings(s, true).v};
        run_unpacker(&p->tiled.problem, &s->control.board, find_rings(s, false).k, halves, s->notes);
    } else {
        RAISE_REGISTERS(CONSUMER_REGISTERS);
        consume(p, s, warp - 4);
    }
}
