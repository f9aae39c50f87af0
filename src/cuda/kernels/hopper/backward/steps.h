/* The planner warp of Hopper's backward kernels. It claims tiles, and turns every kind of mask into one list
 * of steps, which the other warps follow without knowing why a block is on it. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_BACKWARD_STEPS_H
#define FOVEA_CUDA_KERNELS_HOPPER_BACKWARD_STEPS_H

#include "cuda/kernels/hopper/backward/rows.h"
#include "cuda/kernels/hopper/pipeline/ring.h"
#include "cuda/tile/backward/gradients.h"
#include "cuda/tile/backward/listed_steps.h"
#include "cuda/tile/backward/visits.h"

enum {
    /* For the first warpgroup of consumers. The next bit is for the second. */
    STEP_EDGE = 1 << 0,
    STEP_HIDDEN = 1 << 2,
    STEP_BEGINS = 1 << 4, /* every step before it was hidden, since the tile was opened */
    STEP_UNLISTED =
        1 << 13, /* block lists hide it, which the other rules do not know if it is made an edge */
    BOTH_HIDDEN = 3 * STEP_HIDDEN,
    BOTH_BEGIN = 3 * STEP_BEGINS,

    /* A tile of more than fv_walk.sum_steps is closed and opened again, and then adds to what it wrote. */
    STEP_OPENS = 1 << 6,
    STEP_CLOSES = 1 << 7,
    STEP_ADDS = 1 << 8,
    STEP_ENDS_WORK = 1 << 9, /* it also opens, and is hidden from both */

    /* Where a step stands among those that add to its block's dQ. */
    STEP_STARTS_DQ = 1 << 10,
    STEP_STAGES_DQ = 1 << 11, /* the last, whose result leaves through the copy engine */
    STEP_STORES_DQ = 1 << 12, /* the last, whose result leaves from registers */
    STEP_ENDS_DQ = STEP_STAGES_DQ | STEP_STORES_DQ,

    TILE_SHIFT = 16 /* the bits from here are its place in step_board.tiles */
};

typedef struct __attribute__((aligned(16))) {
    uint32_t flags;
    int32_t first; /* query or key of the block */
    int32_t head;
    int32_t rank; /* how many tiles add to the block's dQ before this one */
} step;

/* The planner is at most STEPS_AHEAD ahead of the loader. The loader releases a step once it has a buffer for
 * it, which shows that the consumers are at most three behind. So they need not release steps, nor wait for
 * any but their operands. */
enum { STEPS_AHEAD = 4, STEPS_KEPT = 8 };

typedef struct {
    step steps[STEPS_KEPT];
    backward_tile tiles[STEPS_KEPT];
    ring_barriers barriers;
} step_board;

INLINE ring step_ring(const step_board *board) {
    return make_ring(&board->barriers, board->steps, 0, STEPS_AHEAD);
}

INLINE step await_step(const step_board *board, const ring *steps) {
    await_full(steps);
    return board->steps[steps->step % STEPS_KEPT];
}

INLINE const backward_tile *tile_of(const step_board *board, uint32_t flags) {
    return &board->tiles[flags >> TILE_SHIFT];
}

/* ---- What a tile does with a block ---- */

INLINE uint32_t group_flags(block_sight sight, int32_t tile_keys, int32_t key, int group) {
    visit_kind kind = classify_visit(sight, tile_keys, key, GROUP_ROWS);
    return (kind == HIDDEN ? STEP_HIDDEN : kind == EDGE ? STEP_EDGE : 0) << group;
}

INLINE void set_rank(const fv_backward_tiled *t, step *s, int32_t rank, bool is_last) {
    s->rank = rank;
    if (rank == 0) s->flags |= STEP_STARTS_DQ;
    if (is_last) s->flags |= t->dq_is_staged ? STEP_STAGES_DQ : STEP_STORES_DQ;
}

INLINE void rank_step(const fv_backward_tiled *t, const backward_tile *tile, block_sight sight, step *s) {
    int32_t number = tile->first / V_KEYS;
    int32_t below = count_visits(sight, V_KEYS, 0, number);
    int32_t above = count_visits(sight, V_KEYS, number + 1, MAX_EXTENT);
    set_rank(t, s, tile->upward ? above : below, (tile->upward ? below : above) == 0);
}

/* Fills in a step by every rule but the lists. */
INLINE void apply_rules(const fv_backward_tiled *t, const backward_tile *tile, step *s) {
    if (HOLDS_KEYS) {
        block_sight sight = find_sight(t, tile->sequence, tile->index, tile->kv_head, s->first);
        FOR_UNROLLED (group, 2)
            s->flags |= group_flags(sight, V_KEYS, tile->first + group * (V_KEYS - GROUP_ROWS), group);
        if (V_PASS == PASS_BACKWARD && t->dq_sums && !follows_lists(&t->problem.forward))
            rank_step(t, tile, sight, s);
    } else {
        FOR_UNROLLED (group, 2) {
            int32_t query = tile->first + group * GROUP_ROWS;
            if (query < tile->sequence.q.length)
                s->flags |= group_flags(find_sight(t, tile->sequence, tile->index, tile->kv_head, query),
                                        t->surveys.keys, s->first, group);
            else
                s->flags |= (uint32_t)STEP_HIDDEN << group;
        }
    }
}

/* Hides a step from a warpgroup that the lists do not bring to it. One that has a rank cannot be left out, so
 * if both are hidden the first takes it as an edge. */
INLINE void apply_lists(const fv_backward_tiled *t, listed_step listed, step *s) {
    uint32_t unlisted = ~listed.halves & BOTH_HALVES;
    s->flags = (s->flags & ~(unlisted * STEP_EDGE)) | unlisted * (STEP_HIDDEN | STEP_UNLISTED);
    if (V_PASS != PASS_BACKWARD || !t->dq_sums) return;
    set_rank(t, s, listed.rank, listed.is_last);
    if ((s->flags & BOTH_HIDDEN) == BOTH_HIDDEN) s->flags ^= STEP_HIDDEN | STEP_EDGE;
}

/* For the tile's `nth` block in the order of its walk, in its first head; or its `nth` listed step. */
INLINE step find_step(const fv_backward_tiled *t, const backward_tile *tile, int32_t nth) {
    int32_t block = tile->upward ? tile->blocks.begin + nth : tile->blocks.end - 1 - nth;
    listed_step listed = {block * GROUP_ROWS, tile->head, BOTH_HALVES, 0, false};
    if (follows_lists(&t->problem.forward)) listed = find_listed_step(t, tile, nth);
    step s = {listed.halves ? 0 : (uint32_t)BOTH_HIDDEN, listed.first, listed.head, 0};
    if (!listed.halves) return s;
    apply_rules(t, tile, &s);
    if (follows_lists(&t->problem.forward)) apply_lists(t, listed, &s);
    return s;
}

/* ---- The list ---- */

typedef struct {
    ring steps;
    uint32_t tiles; /* that have had a step */
    int32_t found;  /* steps of this tile since it was opened */
    step held_back; /* the last of them, until it is known whether it closes the tile */
} planner;

INLINE void publish_step(step_board *board, ring *steps, step s) {
    await_empty(steps);
    if (elect_one()) {
        board->steps[steps->step % STEPS_KEPT] = s;
        barrier_arrive(full_barrier(steps));
    }
    advance(steps);
}

/* STEP_HIDDEN for each warpgroup that has seen none of the tile's steps, up to the one with these flags. */
INLINE uint32_t idle_groups(uint32_t flags) {
    return flags & (flags & BOTH_BEGIN) / (STEP_BEGINS / STEP_HIDDEN);
}

/* An idle warpgroup takes the last step as an edge with nothing visible, which gives its sums their zeros. */
INLINE void close_tile(step *s) {
    uint32_t idle = idle_groups(s->flags);
    s->flags ^= STEP_CLOSES | idle | idle / (STEP_HIDDEN / STEP_EDGE);
}

INLINE void add_step(const fv_hopper_backward *p, step_board *board, planner *at, step s) {
    s.flags |= at->tiles % STEPS_KEPT << TILE_SHIFT;
    if (at->found) {
        s.flags |= (at->held_back.flags & STEP_ADDS) |
                   idle_groups(at->held_back.flags) * (STEP_BEGINS / STEP_HIDDEN);
        if (at->found == own_walk(&p->tiled)->sum_steps) {
            close_tile(&at->held_back);
            s.flags |= STEP_ADDS;
            at->found = 0;
        }
        publish_step(board, &at->steps, at->held_back);
    }
    if (at->found == 0) s.flags |= STEP_OPENS | BOTH_BEGIN;
    /* The buffers for a tile and its first steps come free too late to hide a trip to memory. */
    if (at->found < 2 && elect_one()) prefetch_rows(p, tile_of(board, s.flags), s.first, s.head, !at->found);
    at->held_back = s;
    at->found++;
}

/* A lane looks at each of 32 blocks. Listed steps have their heads already. */
INLINE void list_steps(const fv_hopper_backward *p, step_board *board, planner *at,
                       const backward_tile *tile) {
    const fv_walk *walk = own_walk(&p->tiled);
    bool listed = follows_lists(&p->tiled.problem.forward);
    int32_t count = listed ? count_listed_steps(&p->tiled, tile) : tile->blocks.end - tile->blocks.begin;
    int32_t heads = listed ? 1 : walk->heads, together = walk->heads_outermost ? 1 : heads;
    NO_UNROLL for (int32_t head = 0; head < heads; head += together) {
        NO_UNROLL for (int32_t done = 0; done < count; done += 32) {
            step own = {BOTH_HIDDEN, 0, 0, 0};
            if (done + lane_index() < count) own = find_step(&p->tiled, tile, done + lane_index());
            uint32_t visits = ballot((own.flags & BOTH_HIDDEN) != BOTH_HIDDEN);
            NO_UNROLL for (; visits; visits &= visits - 1) {
                int32_t lane = count_bits(~visits & (visits - 1));
                NO_UNROLL for (int32_t i = 0; i < together; i++) {
                    step s = {(uint32_t)shuffle((int32_t)own.flags, lane), shuffle(own.first, lane),
                              shuffle(own.head, lane) + head + i, shuffle(own.rank, lane)};
                    add_step(p, board, at, s);
                }
            }
        }
    }
}

/* The rows that a tile holds, from its `row`. */
INLINE gradient_rows rows_of_tile(const backward_tile *tile, int32_t row) {
    gradient_rows rows = {HOLDS_KEYS ? tile->sequence.kv : tile->sequence.q, tile->first + row,
                          HOLDS_KEYS ? tile->kv_head : tile->head, tile->part, 0};
    return rows;
}

INLINE void clear_tile(const fv_backward_tiled *t, const backward_tile *tile) {
    NO_UNROLL for (int i = 0; i < (HOLDS_KEYS ? 2 : 1); i++)
        clear_gradient(!HOLDS_KEYS ? &t->dq
                       : i         ? &t->dv
                                   : &t->dk,
                       rows_of_tile(tile, 0), HOLDS_KEYS ? V_KEYS : V_ROWS, lane_index(), 32);
}

INLINE void run_planner(const fv_hopper_backward *p, step_board *board) {
    planner at = {step_ring(board), 0, 0, {0, 0, 0, 0}};
    for (backward_tile claimed; claim_tile(&p->tiled, &claimed); at.found = 0) {
        backward_tile *tile = &board->tiles[at.tiles % STEPS_KEPT];
        await_empty(&at.steps);
        if (elect_one()) *tile = claimed;
        sync_warp();
        list_steps(p, board, &at, tile);
        if (at.found) {
            close_tile(&at.held_back);
            publish_step(board, &at.steps, at.held_back);
            at.tiles++;
        } else {
            clear_tile(&p->tiled, tile);
        }
    }
    const step end = {STEP_ENDS_WORK | STEP_OPENS | BOTH_HIDDEN, 0, 0, 0};
    NO_UNROLL for (int i = 0; i < 2; i++) publish_step(board, &at.steps, end); /* one for each adder */
}

#endif
