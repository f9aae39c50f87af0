/* From the tiles that a thread block claims to lists of steps. One warp does this, a lane for each step. */
#ifndef FOVEA_CUDA_KERNELS_PORTABLE_BACKWARD_JOBS_H
#define FOVEA_CUDA_KERNELS_PORTABLE_BACKWARD_JOBS_H

#include "cuda/kernels/portable/backward/layout.h"
#include "cuda/tile/backward/listed_steps.h"
#include "cuda/tile/backward/visits.h"

/* Number `index` among a tile's `blocks` blocks of each head, short of its rank. */
INLINE listed_step step_of_band(const fv_walk *walk, const backward_tile *tile, int32_t blocks,
                                int32_t index) {
    int32_t inner = walk->heads_outermost ? blocks : walk->heads, outer = index / inner;
    int32_t block = walk->heads_outermost ? index - outer * inner : outer;
    listed_step found = {V_ROWS * (tile->upward ? tile->blocks.begin + block : tile->blocks.end - 1 - block),
                         tile->head + (walk->heads_outermost ? outer : index - outer * inner), BOTH_HALVES, 0,
                         false};
    return found;
}

/* False if the tile takes no step there. */
INLINE bool find_step(const fv_backward_tiled *t, const backward_tile *tile, int32_t blocks, int32_t index,
                      step *found) {
    bool listed = follows_lists(&t->problem.forward);
    listed_step at =
        listed ? find_listed_step(t, tile, index) : step_of_band(own_walk(t), tile, blocks, index);
    if (!at.halves) return false;
    block_sight sight = find_sight(t, tile->sequence, tile->index, tile->kv_head, at.first);
    visit_kind kind = classify_visit(sight, V_KEYS, tile->first, V_KEYS);
    if (!listed) {
        if (kind == HIDDEN) return false;
        int32_t number = tile->first / V_KEYS;
        int32_t below = count_visits(sight, V_KEYS, 0, number),
                above = count_visits(sight, V_KEYS, number + 1, MAX_EXTENT);
        at.rank = tile->upward ? above : below;
        at.is_last = (tile->upward ? below : above) == 0;
    }
    found->query = at.first;
    found->head = at.head;
    found->block = (int32_t)(block_of_query(t, tile->sequence, tile->index, at.head, at.first) - t->blocks);
    found->turn = (uint32_t)at.rank;
    found->is_last = at.is_last;
    found->is_edge = kind != OPEN || at.halves != BOTH_HALVES;
    found->halves = at.halves;
    return true;
}

/* `last` is the job before, or null. */
INLINE void post_job(const fv_backward_tiled *t, const job *last, job *next) {
    const fv_walk *walk = own_walk(t);
    bool starts = !last || last->ends;
    backward_tile tile;
    if (!starts) {
        tile = last->tile;
    } else if (!claim_tile(t, &tile)) {
        if (lane_index() == 0) next->count = NO_WORK;
        return;
    }
    int32_t blocks = max_i32(tile.blocks.end - tile.blocks.begin, 0);
    int32_t all = follows_lists(&t->problem.forward) ? count_listed_steps(t, &tile) : blocks * walk->heads;
    int32_t before = starts ? 0 : last->looked_at, looked_at = before;
    uint32_t visits = 0;
    NO_UNROLL for (; !visits && looked_at < all; looked_at += 32) {
        step own;
        int32_t index = looked_at + lane_index();
        bool visited = index < all && find_step(t, &tile, blocks, index, &own);
        visits = ballot(visited);
        if (visited) next->steps[count_bits(visits & low_bits(lane_index()))] = own;
    }
    if (lane_index() != 0) return;
    next->tile = tile;
    next->count = count_bits(visits);
    next->looked_at = looked_at;
    next->starts = starts;
    next->ends = looked_at >= all;
    next->adds = before >= walk->sum_steps;
    next->stores = next->ends || looked_at / walk->sum_steps != before / walk->sum_steps;
}

#endif
