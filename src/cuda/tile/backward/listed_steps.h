/* The steps of a tile in a call with block lists. Each lane may ask about another. */
#ifndef FOVEA_CUDA_TILE_BACKWARD_LISTED_STEPS_H
#define FOVEA_CUDA_TILE_BACKWARD_LISTED_STEPS_H

#include "cuda/tile/backward/walk.h"
#include "cuda/tile/listed_blocks.h"

/* A step that the lists ask for. The other rules may hide all of it; it is taken all the same, because the
 * ranks count it. */
typedef struct {
    int32_t first, head; /* its first query or key, and its query head */
    uint32_t halves; /* of the tile's keys or queries, that the lists bring to it; 0 if there is no step */
    int32_t rank;    /* as in fv_visit */
    bool is_last;    /* to add to its dQ */
} listed_step;

/* ---- A tile of keys follows its inversion ---- */

/* A visit stands for all of a list's blocks of QUERY_BLOCK queries, in each head that shares the list. */
INLINE uint32_t steps_per_head(const fv_backward_tiled *t) {
    return (uint32_t)t->problem.forward.lists.query_block / QUERY_BLOCK;
}

INLINE uint32_t steps_per_visit(const fv_backward_tiled *t) {
    return steps_per_head(t) * (uint32_t)(t->inversions.row_heads > 1 ? 1 : own_walk(t)->heads);
}

INLINE listed_step step_of_key_tile(const fv_backward_tiled *t, const backward_tile *tile, int32_t nth) {
    const fv_attention *a = &t->problem.forward;
    const fv_inversions *all = &t->inversions;
    uint32_t number = (uint32_t)nth / steps_per_visit(t),
             within = (uint32_t)nth - number * steps_per_visit(t);
    fv_visit visit = all->visits[tile->visits.begin + (int32_t)number];
    uint32_t row = visit.code >> HALF_BITS, later_lists = row / (uint32_t)all->row_heads;
    uint32_t head = within / steps_per_head(t);
    uint32_t list = (uint32_t)ceil_div(tile->sequence.q.length, a->lists.query_block) - 1 - later_lists;
    int32_t block = (int32_t)((list - head) * steps_per_head(t) + within);

    listed_step found = {block * QUERY_BLOCK, tile->head + (int32_t)head, visit.code & BOTH_HALVES,
                         visit.rank, visit.rank + 1 == all->rows[tile->first_row + (int32_t)row].visits};
    if (all->row_heads > 1)
        found.head = tile->kv_head * a->group + (int32_t)(row - later_lists * (uint32_t)all->row_heads);
    bool in_part = block >= tile->blocks.begin && block < tile->blocks.end && found.head >= tile->head &&
                   found.head < tile->head + own_walk(t)->heads;
    if (!in_part) found.halves = 0;
    return found;
}

/* ---- A tile of queries follows the list of each of its halves in turn, or the one that they share ---- */

INLINE bool halves_share_list(const fv_attention *a, const backward_tile *tile) {
    return (tile->first + QUERY_BLOCK) % a->lists.query_block != 0;
}

INLINE fv_list list_of_half(const fv_attention *a, const backward_tile *tile, int32_t half) {
    int32_t query = tile->first + half * QUERY_BLOCK;
    fv_list none = {NULL, 0};
    if (query >= tile->sequence.q.length || (half && halves_share_list(a, tile))) return none;
    return find_list(a, tile->index, tile->sequence, query, tile->head);
}

/* Two lists alternate, so that each warpgroup works while the other passes over a step. */
INLINE listed_step step_of_query_tile(const fv_attention *a, const backward_tile *tile, int32_t nth) {
    int32_t half = nth % 2;
    int32_t block = block_at(&a->lists, list_of_half(a, tile, half), tile->sequence, V_KEYS, nth / 2);
    listed_step found = {block * V_KEYS, tile->head, 0, 0, false};
    if (block >= tile->blocks.begin && block < tile->blocks.end)
        found.halves = halves_share_list(a, tile) ? (uint32_t)BOTH_HALVES : 1u << half;
    return found;
}

/* ---- Either ---- */

/* How many are to be looked at, over all of the tile's heads. */
INLINE int32_t count_listed_steps(const fv_backward_tiled *t, const backward_tile *tile) {
    const fv_attention *a = &t->problem.forward;
    if (HOLDS_KEYS) return (tile->visits.end - tile->visits.begin) * (int32_t)steps_per_visit(t);
    return 2 * max_i32(count_places(&a->lists, list_of_half(a, tile, 0), V_KEYS),
                       count_places(&a->lists, list_of_half(a, tile, 1), V_KEYS));
}

INLINE listed_step find_listed_step(const fv_backward_tiled *t, const backward_tile *tile, int32_t nth) {
    return HOLDS_KEYS ? step_of_key_tile(t, tile, nth) : step_of_query_tile(&t->problem.forward, tile, nth);
}

#endif
