/* dK and dV on Hopper, for heads too wide for fused.c; queries.c makes dQ. See docs/dev/backward.md.
 *
 * A warpgroup has the registers for only one of the two gradients of 64 keys. So both hold the same keys:
 * the first makes S, P and dV, and the second dP, dS and dK, with the first one's P. One's arithmetic
 * overlaps the other's products. */
#include "cuda/kernels/hopper/backward/split_producers.h"

enum { WEIGHTS_STORED = 1, WEIGHTS_READ }; /* named barriers */

static_assert(V_ROWS == GROUP_ROWS && V_KEYS == GROUP_ROWS, "a step is one patch");

INLINE uint32_t weights_address(int i) {
    return AT(weights) + 16 * (uint32_t)(thread_index() % 128 + 128 * i);
}

INLINE uint32_t kept_address(void) {
    return AT(kept) + 4 * (uint32_t)(thread_index() % 128);
}

INLINE void make_dv(const fv_backward_tiled *t, const step_board *board, int32_t row) {
    const fv_attention *a = &t->problem.forward;
    operands o = first_operands();
    float dv[V_DIM_V / 2] = {0};
    NO_UNROLL for (uint32_t number = 0, flags; !((flags = await_flags(&o, number)) & STEP_ENDS_WORK);
                   number++) {
        float s[PATCH_FLOATS];
        uint32_t p[PATCH_WORDS];
        weighing w;
        begin_weighing(&w, a, board, number, header_address(ring_stage(&o.walked[S_SIDE])), row,
                       flags & STEP_EDGE);
        await_side(&o, S_SIDE, flags);
        multiply_side(s, &o, S_SIDE, 0);
        release(&o.walked[S_SIDE]);
        release_held(&o, S_SIDE, flags);

        named_sync(WEIGHTS_READ, 256);
        find_weights(s, &w, t, flags & STEP_EDGE);
        FOR_UNROLLED (i, PATCH_FLOATS / 4) store_shared_floats(weights_address(i), s + 4 * i);
        if (V_SCORED) store_shared_32(kept_address(), w.kept);
        named_arrive(WEIGHTS_STORED, 256);
        pack_weights(p, s, &w);

        await_full(&o.walked[DP_SIDE]);
        MULTIPLY_SUM(V_DIM_V, dv, p, ring_buffer(&o.walked[DP_SIDE]), !(flags & STEP_OPENS));
        release(&o.walked[DP_SIDE]);
        if (flags & STEP_CLOSES) store_tile_rows(&t->dv, board, flags, row, dv, V_DIM_V, dropout_gain(a));
    }
    named_sync(WEIGHTS_READ, 256);
}

INLINE void make_dk(const fv_backward_tiled *t, const step_board *board, int32_t row) {
    const fv_attention *a = &t->problem.forward;
    operands o = first_operands();
    float dk[V_DIM / 2] = {0};
    named_arrive(WEIGHTS_READ, 256);
    NO_UNROLL for (uint32_t number = 0, flags; !((flags = await_flags(&o, number)) & STEP_ENDS_WORK);
                   number++) {
        float dp[PATCH_FLOATS], weights[PATCH_FLOATS], minus_delta[LANE_TERMS];
        uint32_t ds[PATCH_WORDS];
        load_minus_delta(minus_delta, header_address(ring_stage(&o.walked[S_SIDE])), row);
        await_side(&o, DP_SIDE, flags);
        multiply_side(dp, &o, DP_SIDE, 0);
        release(&o.walked[DP_SIDE]);
        release_held(&o, DP_SIDE, flags);

        named_sync(WEIGHTS_STORED, 256);
        FOR_UNROLLED (i, PATCH_FLOATS / 4) load_shared_floats(weights + 4 * i, weights_address(i));
        differentiate(dp, weights, minus_delta, V_SCORED ? load_shared_32(kept_address()) : ~0u, a);
        named_arrive(WEIGHTS_READ, 256);
        pack_patch(ds, dp);

        MULTIPLY_SUM(V_DIM, dk, ds, ring_buffer(&o.walked[S_SIDE]), !(flags & STEP_OPENS));
        release(&o.walked[S_SIDE]);
        if (flags & STEP_CLOSES) store_tile_rows(&t->dk, board, flags, row, dk, V_DIM, a->scale);
    }
}

KERNEL(fv_hopper_backward, p) {
    shared_state *s = (shared_state *)shared_memory();
    int32_t warp = run_producers(p, s);
    if (warp < 0) return;
    RAISE_REGISTERS(CONSUMER_REGISTERS);
    if (warp < 4)
        make_dv(&p->tiled, &s->board, warp % 4 * 16);
    else
        make_dk(&p->tiled, &s->board, warp % 4 * 16);
}
