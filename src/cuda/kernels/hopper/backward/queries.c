/* dQ on Hopper, for heads too wide for fused.c; keys.c makes dK and dV. See docs/dev/backward.md.
 *
 * Each warpgroup has 64 of the tile's queries, and their dQ in registers, so nothing is summed in memory.
 * One's arithmetic overlaps the other's products. */
#include "cuda/kernels/hopper/backward/split_producers.h"

static_assert(V_ROWS == 2 * GROUP_ROWS && V_KEYS == GROUP_ROWS, "a warpgroup for each half of the queries");

typedef struct {
    float dq[V_DIM / 2];
    operands o;
    uint32_t group;
    int32_t row; /* the warp's first in the tile */
} consumer;

INLINE void take_step(consumer *c, const fv_backward_tiled *t, const step_board *board, uint32_t number,
                      uint32_t flags) {
    const fv_attention *a = &t->problem.forward;
    bool edge = flags & STEP_EDGE << c->group;
    float s[PATCH_FLOATS], dp[PATCH_FLOATS], minus_delta[LANE_TERMS];
    uint32_t ds[PATCH_WORDS];
    weighing w;
    begin_weighing(&w, a, board, number, header_address(c->group), c->row, edge);
    load_minus_delta(minus_delta, header_address(c->group), c->row);
    multiply_side(s, &c->o, S_SIDE, c->group * GROUP_PANEL_BYTES);
    release_held(&c->o, S_SIDE, flags);
    find_weights(s, &w, t, edge);

    await_side(&c->o, DP_SIDE, flags);
    multiply_side(dp, &c->o, DP_SIDE, c->group * GROUP_PANEL_BYTES);
    release(&c->o.walked[DP_SIDE]);
    release_held(&c->o, DP_SIDE, flags);
    differentiate(dp, s, minus_delta, w.kept, a);
    pack_patch(ds, dp);

    MULTIPLY_SUM(V_DIM, c->dq, ds, ring_buffer(&c->o.walked[S_SIDE]), !(flags & STEP_BEGINS << c->group));
}

/* For a block that only the other warpgroup sees. */
INLINE void skip_step(consumer *c, uint32_t flags) {
    release_held(&c->o, S_SIDE, flags);
    await_side(&c->o, DP_SIDE, flags);
    release(&c->o.walked[DP_SIDE]);
    release_held(&c->o, DP_SIDE, flags);
}

INLINE void make_dq(const fv_backward_tiled *t, const step_board *board, int32_t warp) {
    consumer c = {.o = first_operands(), .group = (uint32_t)warp / 4, .row = 16 * warp};
    NO_UNROLL for (uint32_t number = 0, flags; !((flags = await_flags(&c.o, number)) & STEP_ENDS_WORK);
                   number++) {
        await_side(&c.o, S_SIDE, flags);
        if (flags & STEP_HIDDEN << c.group)
            skip_step(&c, flags);
        else
            take_step(&c, t, board, number, flags);
        release(&c.o.walked[S_SIDE]);
        if (flags & STEP_CLOSES)
            store_tile_rows(&t->dq, board, flags, c.row, c.dq, V_DIM, t->problem.forward.scale);
    }
}

KERNEL(fv_hopper_backward, p) {
    shared_state *s = (shared_state *)shared_memory();
    int32_t warp = run_producers(p, s);
    if (warp < 0) return;
    RAISE_REGISTERS(CONSUMER_REGISTERS);
    make_dq(&p->tiled, &s->board, warp);
}
