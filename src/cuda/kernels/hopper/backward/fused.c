/* The backward pass on Hopper in five products, for heads of up to 128 channels; see docs/dev/backward.md.
 *
 * Each warpgroup of consumers has 64 of the tile's keys, with their dK and dV. They make the dQ of alternate
 * steps, and strictly alternate on the tensor cores, across tiles too. In step n each takes these turns:
 *
 *     S(n) dK(n-1)  |  dP(n) dV(n)  |  in every other step, dQ(n-1)
 *     S(n) dP(n) dK(n-1) dV(n-1)    |  in every other step, dQ(n-1)      with ONE_TURN
 *
 * The arithmetic needs only a turn's first half, so it overlaps the second half and the other's turn. The
 * turns also order every use of the buffers for dS. */
#include "cuda/kernels/hopper/backward/fused_producers.h"

typedef struct {
    float dk[V_DIM / 2], dv[V_DIM_V / 2];
    uint32_t p[PATCH_WORDS], ds[PATCH_WORDS];
    uint32_t k[V_DIM / 4], v[V_DIM_V / 4]; /* with ONE_TURN */
    const step_board *board;
    uint32_t group, warp;
    uint32_t ds_address; /* the lane's, in the first buffer */
    pool buffers;
    uint32_t number, flags, next_flags; /* of this step, and of the next once it has arrived */
    struct {
        uint32_t flags, queries, k;
    } before; /* the step before, and its buffers */
    uint32_t v_phase, fetched_phase;
} consumer;

enum { TURN_BARRIER = 1 }; /* and the next */

INLINE void take_turn(uint32_t group) {
    named_sync(TURN_BARRIER + (int32_t)group, 256);
}

INLINE void pass_turn(uint32_t group) {
    named_arrive(TURN_BARRIER + 1 - (int32_t)group, 256);
}

/* Most steps are routine: in the middle of a tile and open, after a step that leaves nothing unusual to do.
 * They have a loop of their own, in which `routine` is a constant that removes every test. With score options
 * on narrow heads that loses as much as it gains. */
INLINE bool is_routine(const consumer *c) {
    if (V_SCORED && V_DIM <= 64) return false;
    return !(c->flags & (STEP_CLOSES | (STEP_EDGE | STEP_HIDDEN | STEP_BEGINS) << c->group)) &&
           !(c->before.flags & (BOTH_HIDDEN | STEP_STORES_DQ));
}

INLINE bool has(const consumer *c, bool routine, uint32_t flag) {
    return !routine && c->flags & flag;
}

INLINE bool has_dq_turn(const consumer *c) {
    return c->number % 2 != c->group;
}

INLINE int32_t warp_row(const consumer *c) {
    return (int32_t)(c->group * GROUP_ROWS + c->warp * 16);
}

INLINE uint32_t await_operands(consumer *c, uint32_t number) {
    await_full(&c->buffers.stages);
    return read_flags(AT(board), number);
}

INLINE void await_v(consumer *c) {
    barrier_wait(AT(v_full), c->v_phase);
    c->v_phase ^= 1;
}

/* ---- dK and dV ---- */

/* Hands on the dS and any dQ of the step before. The fence waits for their stores, so it comes late. */
INLINE void publish(const consumer *c) {
    fence_async_proxy();
    barrier_arrive_elected_if(!has_dq_turn(c) && c->number > 1, AT(dq_full) + 8 * c->group);
}

/* Ends a step's first turn with the products that the step before left. */
INLINE void issue_rest(consumer *c) {
    uint32_t queries = buffer_address(c->before.queries);
    bool adds = !(c->before.flags & STEP_OPENS);
    publish(c);
    ISSUE_SUM(V_DIM, c->dk, c->ds, queries, adds);
    if (ONE_TURN) ISSUE_SUM(V_DIM_V, c->dv, c->p, queries + Q_BYTES, adds);
    wgmma_commit();
    pass_turn(c->group);
}

INLINE void pin_rest(consumer *c) {
    pin_floats(c->dk, V_DIM / 2);
    pin_words(c->ds, PATCH_WORDS);
    if (!ONE_TURN) return;
    pin_floats(c->dv, V_DIM_V / 2);
    pin_words(c->p, PATCH_WORDS);
}

INLINE void rest_alone(consumer *c) {
    take_turn(c->group);
    wgmma_fence();
    issue_rest(c);
    WGMMA_WAIT(0);
}

INLINE void end_rest(consumer *c, bool routine) {
    pin_rest(c);
    barrier_arrive_elected_if(routine || c->number, buffer_barrier(c->before.queries));
}

INLINE void store_dk(const consumer *c, const fv_backward_tiled *t) {
    store_tile_rows(&t->dk, c->board, c->before.flags, warp_row(c), c->dk, V_DIM, t->problem.forward.scale);
}

INLINE void store_dv(const consumer *c, const fv_backward_tiled *t, uint32_t flags) {
    store_tile_rows(&t->dv, c->board, flags, warp_row(c), c->dv, V_DIM_V, dropout_gain(&t->problem.forward));
}

/* ---- dQ ---- */

INLINE void multiply_dq(consumer *c, float *dq, uint32_t first_key, int keys) {
    uint32_t ds = opaque(AT(ds) + (c->number - 1) % DS_BUFFERS * DS_BYTES + first_key * PANEL_BYTES);
    uint32_t k = opaque(buffer_address(c->before.k) + first_key * PANEL_BYTES);
    take_turn(c->group);
    wgmma_fence();
    FOR_UNROLLED (i, keys / 16)
        WGMMA_SS_TRANSPOSED(V_DIM, V_Q_TYPE, dq, row_slice(ds, V_KEYS, i), row_slice(k, V_KEYS, i), i > 0);
    wgmma_commit();
    pass_turn(c->group);
    await_dq_free(c->number - 1);
    WGMMA_WAIT(0);
}

INLINE void add_fetched_sum(consumer *c, float *dq, uint32_t own) {
    barrier_wait(AT(dq_fetched) + 8 * c->group, c->fetched_phase);
    c->fetched_phase ^= 1;
    FOR_UNROLLED (i, V_DIM / 8) {
        float x[4];
        load_shared_floats(x, own + 512 * (uint32_t)i);
        FOR_UNROLLED (j, 4) dq[4 * i + j] += x[j];
    }
    sync_warp();
}

INLINE void stage_dq(const float *dq, uint32_t quarter, float scale) {
    FOR_UNROLLED (i, V_DIM / 16) {
        uint32_t words[4];
        FOR_UNROLLED (j, 4)
            words[j] = pack_pair(V_Q_TYPE, dq[8 * i + 2 * j] * scale, dq[8 * i + 2 * j + 1] * scale);
        store_matrix_x4(matrix_address(quarter, i), words);
    }
}

/* For the step before. Sums are kept in the order of the registers. */
INLINE void make_dq(consumer *c, const fv_backward_tiled *t, bool routine) {
    uint32_t flags = c->before.flags;
    float dq[V_DIM / 2], scale = t->problem.forward.scale;
    if (!routine && flags & BOTH_HIDDEN)
        multiply_dq(c, dq, flags & STEP_HIDDEN ? GROUP_ROWS : 0, GROUP_ROWS);
    else
        multiply_dq(c, dq, 0, V_KEYS);
    pin_floats(dq, V_DIM / 2);

    uint32_t quarter = AT(dq) + c->warp * (DQ_BYTES / 4), own = quarter + 16 * (uint32_t)lane_index();
    if (!(flags & STEP_ENDS_DQ)) {
        FOR_UNROLLED (i, V_DIM / 8) store_shared_floats(own + 512 * (uint32_t)i, dq + 4 * i);
        return;
    }
    if (!(flags & STEP_STARTS_DQ)) add_fetched_sum(c, dq, own);
    if (routine || flags & STEP_STAGES_DQ) {
        stage_dq(dq, quarter, scale);
    } else {
        patch at = find_patch(c->board, c->number - 1, 0);
        gradient_rows rows = {at.sequence.q, at.query + 16 * (int32_t)c->warp, at.head, 0, 0};
        store_gradient(&t->dq, rows, dq, V_DIM, V_Q_TYPE, scale, false);
    }
}

/* ---- A step ---- */

/* Ends a step's last turn. Packing must not start sooner: it reuses the registers that the products read. */
INLINE void end_products(consumer *c, const fv_hopper_backward *p, bool routine) {
    if (routine) /* while there is time */
        c->next_flags = await_operands(c, c->number + 1);
    else
        end_basic_block(p->zero);
    WGMMA_WAIT(0);
    end_basic_block(p->zero);
}

INLINE void share_ds(consumer *c, float *ds) {
    uint32_t rows = opaque(c->ds_address) + c->number % DS_BUFFERS * DS_BYTES;
    pack_patch(c->ds, ds);
    FOR_UNROLLED (i, GROUP_ROWS / 16) store_matrix_x4(rows ^ 32 * (uint32_t)i, c->ds + 4 * i);
}

INLINE void take_two_turns(consumer *c, const fv_hopper_backward *p, bool routine, uint32_t queries) {
    const fv_backward_tiled *t = &p->tiled;
    bool hidden = has(c, routine, STEP_HIDDEN << c->group), edge = has(c, routine, STEP_EDGE << c->group);
    bool opens = has(c, routine, STEP_OPENS), closes = has(c, routine, STEP_CLOSES);
    uint32_t own_keys = c->group * GROUP_PANEL_BYTES, header = header_address(c->number);
    weighing w;
    float s[PATCH_FLOATS], dp[PATCH_FLOATS], minus_delta[LANE_TERMS];
    if (hidden) {
        rest_alone(c);
        clear_floats(s, PATCH_FLOATS); /* left undefined, these would stay live all round the loop */
        clear_floats(w.addends, PATCH_FLOATS);
        w.kept = 0;
    } else {
        begin_weighing(&w, &t->problem.forward, c->board, c->number, header, warp_row(c), edge);
        take_turn(c->group);
        wgmma_fence();
        issue_patch(s, buffer_address(c->buffers.k) + own_keys, queries, V_DIM);
        wgmma_commit();
        issue_rest(c);
        WGMMA_WAIT(1);
        find_weights(s, &w, t, edge);
        end_basic_block(p->zero);
        WGMMA_WAIT(0);
    }
    load_minus_delta(minus_delta, header, 0);
    end_rest(c, routine);
    if (opens && c->number) store_dk(c, t);
    if (opens && !(c->flags & STEP_ENDS_WORK)) await_v(c);

    if (hidden) {
        take_turn(c->group);
        pass_turn(c->group);
        barrier_arrive_elected_if(closes, AT(v_empty));
        clear_words(c->ds, PATCH_WORDS);
        return;
    }
    pack_weights(c->p, s, &w);
    pin_floats(c->dv, V_DIM_V / 2);
    pin_words(c->p, PATCH_WORDS);
    take_turn(c->group);
    wgmma_fence();
    issue_patch(dp, AT(v) + own_keys, queries + Q_BYTES, V_DIM_V);
    wgmma_commit();
    ISSUE_SUM(V_DIM_V, c->dv, c->p, queries + Q_BYTES, !has(c, routine, STEP_BEGINS << c->group));
    wgmma_commit();
    pass_turn(c->group);
    WGMMA_WAIT(1);
    if (!routine) barrier_arrive_elected_if(closes, AT(v_empty));
    differentiate(dp, s, minus_delta, w.kept, &t->problem.forward);
    end_products(c, p, routine);
    pin_floats(c->dv, V_DIM_V / 2);
    pin_words(c->p, PATCH_WORDS);
    share_ds(c, dp);
}

INLINE void issue_held_patch(float *x, const uint32_t *held, uint32_t block) {
    block = opaque(block);
    FOR_UNROLLED (i, V_DIM / 16)
        WGMMA_RS(64, V_Q_TYPE, x, held + 4 * i, channel_slice(block, GROUP_ROWS, i), i > 0, 0);
    wgmma_commit();
}

INLINE void hold_tile(consumer *c) {
    uint32_t rows = (uint32_t)warp_row(c) * PANEL_BYTES;
    await_v(c);
    FOR_UNROLLED (i, V_DIM / 16) {
        load_matrix_x4(c->k + 4 * i, matrix_address(buffer_address(c->buffers.k) + rows, i));
        load_matrix_x4(c->v + 4 * i, matrix_address(AT(v) + rows, i));
    }
    barrier_arrive_elected(AT(v_empty));
}

INLINE void take_one_turn(consumer *c, const fv_hopper_backward *p, bool routine, uint32_t queries) {
    const fv_backward_tiled *t = &p->tiled;
    bool edge = has(c, routine, STEP_EDGE << c->group), opens = has(c, routine, STEP_OPENS);
    float s[PATCH_FLOATS], dp[PATCH_FLOATS], minus_delta[LANE_TERMS];
    uint32_t header = header_address(c->number);
    if (opens && !(c->flags & STEP_ENDS_WORK)) hold_tile(c);
    if (has(c, routine, STEP_HIDDEN << c->group)) {
        rest_alone(c);
        clear_floats(s, PATCH_FLOATS);
        clear_floats(dp, PATCH_FLOATS);
    } else {
        weighing w;
        begin_weighing(&w, &t->problem.forward, c->board, c->number, header, warp_row(c), edge);
        take_turn(c->group);
        wgmma_fence();
        issue_held_patch(s, c->k, queries);
        issue_held_patch(dp, c->v, queries + Q_BYTES);
        issue_rest(c);
        load_minus_delta(minus_delta, header, 0);
        WGMMA_WAIT(2);
        find_weights(s, &w, t, edge);
        end_basic_block(p->zero);
        WGMMA_WAIT(1);
        differentiate(dp, s, minus_delta, w.kept, &t->problem.forward);
        end_products(c, p, routine);
    }
    end_rest(c, routine);
    pack_patch(c->p, s);
    share_ds(c, dp);
    if (opens && c->number) {
        store_dv(c, t, c->before.flags);
        store_dk(c, t);
    }
}

INLINE void take_step(consumer *c, const fv_hopper_backward *p, bool routine) {
    pool *b = &c->buffers;
    bool opens = has(c, routine, STEP_OPENS);
    c->before.k = b->k;
    if (opens) b->k = rotate(b, b->k);
    uint32_t queries = rotate(b, b->line[0]);
    advance(&b->stages);

    pin_rest(c);
    if (ONE_TURN)
        take_one_turn(c, p, routine, buffer_address(queries));
    else
        take_two_turns(c, p, routine, buffer_address(queries));
    if (has_dq_turn(c) && (routine || c->number)) make_dq(c, &p->tiled, routine);
    if (!routine) barrier_arrive_elected_if(opens, buffer_barrier(c->before.k));
    if (!ONE_TURN && has(c, routine, STEP_CLOSES)) store_dv(c, &p->tiled, c->flags);

    c->before.flags = c->flags;
    c->before.queries = queries;
    c->number++;
}

INLINE void consume(const fv_hopper_backward *p, const step_board *board, uint32_t warp) {
    consumer c = {.board = board, .group = warp / 4, .warp = warp % 4, .buffers = first_pool()};
    c.ds_address = matrix_address(AT(ds) + warp * WARP_PANEL_BYTES, 0);
    if (c.group) pass_turn(c.group);
    NO_UNROLL while (!(c.flags & STEP_ENDS_WORK)) {
        c.flags = await_operands(&c, c.number);
        NO_UNROLL for (; is_routine(&c); c.flags = c.next_flags) take_step(&c, p, true);
        take_step(&c, p, false);
    }
    publish(&c);
    if (has_dq_turn(&c)) take_turn(c.group); /* the last that was passed */
}

KERNEL(fv_hopper_backward, p) {
    shared_state *s = (shared_state *)shared_memory();
    if (thread_index() == 0) init_barriers(s);
    int32_t warp = start_roles(p);
    if (warp < 4) {
        LOWER_REGISTERS(PRODUCER_REGISTERS);
        if (warp == 0)
            run_planner(p, &s->board);
        else if (warp == 1 && elect_one())
            run_loader(p, &s->board);
        else if (warp > 1 && elect_one())
            run_adder(p, &s->board, (uint32_t)warp - 2);
    } else {
        RAISE_REGISTERS(CONSUMER_REGISTERS);
        consume(p, &s->board, (uint32_t)warp - 4);
    }
}
