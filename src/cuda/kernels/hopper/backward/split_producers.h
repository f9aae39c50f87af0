/* The shared memory and the loader of keys.c and queries.c, which mirror each other: one holds K and V and
 * walks over Q and d_out, and the other does the reverse. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_BACKWARD_SPLIT_PRODUCERS_H
#define FOVEA_CUDA_KERNELS_HOPPER_BACKWARD_SPLIT_PRODUCERS_H

#include "cuda/kernels/hopper/backward/groups.h"

/* S is the product of the held and the walked operand of one side, Q and K. dP is that of the other side. */
enum { S_SIDE, DP_SIDE, SIDES };

enum {
    HELD_S_BYTES = HOLDS_KEYS ? K_BYTES : Q_BYTES,
    HELD_DP_BYTES = HOLDS_KEYS ? V_BYTES : D_OUT_BYTES,
    WALKED_S_BYTES = HOLDS_KEYS ? Q_BYTES : K_BYTES,
    WALKED_DP_BYTES = HOLDS_KEYS ? D_OUT_BYTES : V_BYTES,
    /* At 256 channels, a tile of queries leaves room for three blocks. V is needed for the shortest time. */
    S_DEPTH = V_DIM + V_DIM_V <= 320 ? 3 : 2,
    DP_DEPTH = S_DEPTH == 2 && !HOLDS_KEYS ? 1 : S_DEPTH
};

typedef struct {
    uint8_t held_s[HELD_S_BYTES], held_dp[HELD_DP_BYTES];
    uint8_t walked_s[S_DEPTH][WALKED_S_BYTES], walked_dp[DP_DEPTH][WALKED_DP_BYTES];
#if HOLDS_KEYS
    float weights[PATCH_FLOATS * 128]; /* on their way from one warpgroup to the other, in the lanes' order */
    uint32_t kept[128];
#endif
    block_header
        headers[HOLDS_KEYS ? S_DEPTH : 2]; /* one for each 64 rows of Q, with which it comes and goes */
    step_board board;
    ring_barriers held[SIDES], walked[SIDES];
} shared_state;

static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");

typedef struct {
    ring held[SIDES], walked[SIDES];
} operands;

INLINE operands first_operands(void) {
    const uint32_t next = sizeof(ring_barriers);
    operands o = {
        {{AT(held), AT(held_s), HELD_S_BYTES, 1, 0}, {AT(held) + next, AT(held_dp), HELD_DP_BYTES, 1, 0}},
        {{AT(walked), AT(walked_s), WALKED_S_BYTES, S_DEPTH, 0},
         {AT(walked) + next, AT(walked_dp), WALKED_DP_BYTES, DP_DEPTH, 0}}};
    return o;
}

INLINE uint32_t header_address(uint32_t index) {
    return AT(headers) + index * (uint32_t)sizeof(block_header);
}

/* ---- The loader ---- */

/* Q, with the headers of its blocks from `header` on, or d_out. */
INLINE void fill_with_queries(const fv_hopper_backward *p, const ring *r, int side, const backward_tile *tile,
                              int32_t query, int32_t head, uint64_t policy) {
    int32_t headers = side == DP_SIDE                                               ? 0
                      : !HOLDS_KEYS && query + GROUP_ROWS < tile->sequence.q.length ? 2
                                                                                    : 1;
    barrier_expect(full_barrier(r), r->bytes + (uint32_t)headers * header_bytes(&p->tiled.problem.forward));
    load_queries(ring_buffer(r), full_barrier(r), side == S_SIDE ? &p->q : &p->d_out,
                 side == S_SIDE ? V_DIM : V_DIM_V, tile, query, head, policy);
    NO_UNROLL for (int32_t i = 0; i < headers; i++)
        load_header(header_address(ring_stage(r) + (uint32_t)i), full_barrier(r), &p->tiled, tile,
                    query + i * GROUP_ROWS, head);
}

INLINE void fill_with_keys(const fv_hopper_backward *p, const ring *r, int side, const backward_tile *tile,
                           int32_t key, uint64_t policy) {
    barrier_expect(full_barrier(r), r->bytes);
    load_keys(ring_buffer(r), full_barrier(r), &p->tiled.problem.forward, side == S_SIDE ? &p->k : &p->v,
              side == S_SIDE ? V_DIM : V_DIM_V, tile, key, policy);
}

INLINE void fill(const fv_hopper_backward *p, ring *r, int side, bool is_held, const backward_tile *tile,
                 step s) {
    int32_t first = is_held ? tile->first : s.first;
    uint64_t policy = is_held ? EVICT_FIRST : EVICT_NORMAL;
    await_empty(r);
    if (is_held == HOLDS_KEYS)
        fill_with_keys(p, r, side, tile, first, policy);
    else
        fill_with_queries(p, r, side, tile, first, s.head, policy);
    advance(r);
}

/* It waits for buffers in the order in which they come free. */
INLINE void run_loader(const fv_hopper_backward *p, const step_board *board) {
    operands o = first_operands();
    for (ring steps = step_ring(board);; advance(&steps)) {
        step s = await_step(board, &steps);
        if (s.flags & STEP_ENDS_WORK) break;
        FOR_UNROLLED (side, SIDES) {
            fill(p, &o.walked[side], side, false, tile_of(board, s.flags), s);
            if (side == S_SIDE) barrier_arrive(empty_barrier(&steps));
            if (s.flags & STEP_OPENS) fill(p, &o.held[side], side, true, tile_of(board, s.flags), s);
        }
    }
    await_empty(&o.walked[S_SIDE]);
    barrier_arrive(full_barrier(&o.walked[S_SIDE]));
}

/* Every thread calls this. Returns a consumer warp's index among them; a producer gets a negative number,
 * when its work is done. */
INLINE int32_t run_producers(const fv_hopper_backward *p, shared_state *s) {
    if (thread_index() == 0) {
        init_ring(&s->board.barriers, 1, 1);
        FOR_UNROLLED (side, SIDES) {
            init_ring(&s->held[side], 1, HOLDS_KEYS ? CONSUMER_WARPS / 2 : CONSUMER_WARPS);
            init_ring(&s->walked[side], 1, CONSUMER_WARPS);
        }
    }
    int32_t warp = start_roles(p);
    if (warp < 4) {
        LOWER_REGISTERS(PRODUCER_REGISTERS);
        if (warp == 0) run_planner(p, &s->board);
        if (warp == 1 && elect_one()) run_loader(p, &s->board);
    }
    return warp - 4;
}

/* ---- For the consumers ---- */

/* The flags of step `number`, once its block for S has arrived. */
INLINE uint32_t await_flags(const operands *o, uint32_t number) {
    await_full(&o->walked[S_SIDE]);
    return read_flags(AT(board), number);
}

INLINE void await_side(const operands *o, int side, uint32_t flags) {
    if (flags & STEP_OPENS) await_full(&o->held[side]);
    if (side == DP_SIDE) await_full(&o->walked[side]);
}

/* S or dP, from the held rows that start at byte `own` of each panel. */
INLINE void multiply_side(float *x, const operands *o, int side, uint32_t own) {
    wgmma_fence();
    issue_patch(x, ring_buffer(&o->held[side]) + own, ring_buffer(&o->walked[side]),
                side == S_SIDE ? V_DIM : V_DIM_V);
    wgmma_commit();
    WGMMA_WAIT(0);
}

INLINE void release_held(operands *o, int side, uint32_t flags) {
    barrier_arrive_elected_if(flags & STEP_CLOSES, empty_barrier(&o->held[side]));
    o->held[side].step += (flags & STEP_CLOSES) != 0;
}

/* ISSUE_SUM, and the wait for it. */
#define MULTIPLY_SUM(channels, sum, words, block, adds) \
    do {                                                \
        pin_floats(sum, (channels) / 2);                \
        pin_words(words, PATCH_WORDS);                  \
        wgmma_fence();                                  \
        ISSUE_SUM(channels, sum, words, block, adds);   \
        wgmma_commit();                                 \
        WGMMA_WAIT(0);                                  \
        pin_floats(sum, (channels) / 2);                \
        pin_words(words, PATCH_WORDS);                  \
    } while (0)

#endif
