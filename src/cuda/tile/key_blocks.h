/* Finding the blocks of keys that a tile visits, and those among them in which keys must be tested. A
 * whole warp calls these functions, and every lane gets the same result. */
#ifndef FOVEA_CUDA_TILE_KEY_BLOCKS_H
#define FOVEA_CUDA_TILE_KEY_BLOCKS_H

#include "core/rules/mask.h"
#include "cuda/tile/listed_blocks.h"
#include "cuda/tile/rows.h"

/* The blocks of keys at 32 consecutive places, a bit each. A place is a block's number or, with block lists,
 * its position in the tile's list; see listed_blocks.h. Places are visited from the last to the first: under
 * causality that deals with the edge first, and with ALiBi it finds the largest scores first. */
typedef struct {
    int32_t first; /* a multiple of 32 */
    uint32_t visit;
    uint32_t edges;  /* those in which some row does not see some key */
    uint32_t masked; /* the edges that need the mask as well as the rows' intervals */
} block_set;

/* Bits of the blocks from `first` that lie wholly inside `keys`. */
INLINE uint32_t blocks_within(fv_interval keys, int32_t first, int32_t size) {
    return bit_range(ceil_div(keys.begin, size) - first, keys.end / size - first);
}

/* Fills in a set row by row, for row ranges and masks, which follow no order. */
INLINE void classify_blocks(const fv_tiled *t, const fv_tile *tile, block_set *set) {
    int32_t size = block_keys(t);
    const fv_view *summary = &t->mask_summary;
    bool per_head = summary->stride[HEAD] != 0;
    uint32_t seen = 0, inside = ~0u, open = ~0u;
    NO_UNROLL for (int32_t i = lane_index(); i < tile->queries * (per_head ? t->tiling.pack : 1); i += 32) {
        tile_row row = find_row(t, tile, per_head ? i : i * t->tiling.pack);
        fv_interval keys = visible_keys(&t->problem, tile->sequence, row.query),
                    blocks = blocks_of(keys, size);
        uint32_t visible = bit_range(blocks.begin - set->first, blocks.end - set->first);
        inside &= blocks_within(keys, set->first, size);
        if (summary->dtype) {
            const uint32_t *words =
                (const uint32_t *)summary->data + offset_of_row(summary, tile, row) + set->first / 32 * 2;
            visible &= words[0];
            open &= words[1];
        }
        seen |= visible;
    }
    set->visit &= warp_or(seen);
    set->edges = ~warp_and(inside);
    if (summary->dtype) set->masked = ~warp_and(open);
}

/* Fills in the set of the 32 consecutive blocks from its `first`, by every rule but the lists. */
INLINE void apply_rules(const fv_tiled *t, const fv_tile *tile, block_set *set) {
    const fv_attention *a = &t->problem;
    int32_t size = block_keys(t);
    set->visit = bit_range(tile->blocks.begin - set->first, tile->blocks.end - set->first);
    if (V_TOP_K) return; /* its keys are tested as they are looked up */
    if (a->mask.dtype) set->masked = ~low_bits(mask_origin(a, tile->sequence) / size - set->first);
    if (!hides_keys_only_by(a, BAND_FEATURES | FEATURE_MASK | FEATURE_TREE_MASK | FEATURE_BLOCK_LISTS) ||
        t->mask_summary.dtype) {
        classify_blocks(t, tile, set);
    } else { /* all rows see from where the last one begins to where the first one ends */
        fv_interval common = band_union(a, tile->sequence, tile->query + tile->queries - 1, tile->query);
        set->edges = ~blocks_within(common, set->first, size);
    }
    set->edges |= set->masked;
}

/* ---- Block lists ---- */

/* The plan gives a tile only rows that share a list. */
INLINE fv_list list_of_tile(const fv_attention *a, const fv_tile *tile) {
    return find_list(a, tile->index, tile->sequence, tile->query, tile->head);
}

INLINE int32_t block_of_place(const fv_tiled *t, const fv_tile *tile, fv_list list, int32_t place) {
    return block_at(&t->problem.lists, list, tile->sequence, block_keys(t), place);
}

/* Fills in the set of the 32 places from its `first`, a lane for each. The other rules classify consecutive
 * blocks, so they are asked about each run of 32 that holds a listed one. */
INLINE void apply_list(const fv_tiled *t, const fv_tile *tile, fv_list list, block_set *set) {
    int32_t own = block_of_place(t, tile, list, set->first + lane_index());
    set->edges = set->masked = 0;
    NO_UNROLL for (uint32_t left = ballot(own >= tile->blocks.begin && own < tile->blocks.end); left;) {
        block_set run = {shuffle(own, 31 - leading_zeros(left)) & ~31, 0, 0, 0};
        apply_rules(t, tile, &run);
        uint32_t bit = (own & ~31) == run.first ? 1u << (own & 31) : 0;
        set->visit |= ballot(run.visit & bit);
        set->edges |= ballot(run.edges & bit);
        set->masked |= ballot(run.masked & bit);
        left &= ~ballot(bit);
    }
}

INLINE block_set find_listed_blocks(const fv_tiled *t, const fv_tile *tile, int32_t below) {
    fv_list list = list_of_tile(&t->problem, tile);
    block_set set = {min_i32(below, count_places(&t->problem.lists, list, block_keys(t))), 0, 0, 0};
    while (!set.visit && set.first > 0) {
        set.first = (set.first - 1) & ~31;
        apply_list(t, tile, list, &set);
    }
    return set;
}

/* ---- A tile's sets, from the last to the first ---- */

/* The last that starts before place `below`; nothing to visit if there is none. */
INLINE block_set find_blocks(const fv_tiled *t, const fv_tile *tile, int32_t below) {
    if (follows_lists(&t->problem)) return find_listed_blocks(t, tile, below);
    block_set set = {min_i32(below, tile->blocks.end), 0, 0, 0};
    while (!set.visit && set.first > tile->blocks.begin) {
        set.first = (set.first - 1) & ~31;
        apply_rules(t, tile, &set);
    }
    return set;
}

enum { NO_PLACE = -32 }; /* before any list */

/* A tile that sees nothing visits block_beyond, so that it needs no code of its own. */
INLINE block_set first_blocks(const fv_tiled *t, const fv_tile *tile) {
    block_set set = find_blocks(t, tile, INT32_MAX);
    int32_t place = follows_lists(&t->problem) ? NO_PLACE : block_beyond(tile->sequence, block_keys(t));
    if (V_TOP_K) place = ceil_div(most_listed_keys(&t->problem.lists), block_keys(t));
    block_set nothing = {place & ~31, 1u << place % 32, ~0u, 0};
    return set.visit ? set : nothing;
}

/* The set after `set`, which came from first_blocks or from here. */
INLINE block_set later_blocks(const fv_tiled *t, const fv_tile *tile, block_set set) {
    return find_blocks(t, tile, set.first);
}

/* Every lane has the same set already. The shuffles prove that to ptxas, which then keeps the loop's
 * state in uniform registers and compiles no second path for a diverged warp. */
INLINE block_set uniform_set(block_set set) {
    block_set same = {shuffle(set.first, 0), (uint32_t)shuffle((int32_t)set.visit, 0),
                      (uint32_t)shuffle((int32_t)set.edges, 0), (uint32_t)shuffle((int32_t)set.masked, 0)};
    return same;
}

/* Clears the highest bit of a word that has one, and returns its index. */
INLINE int32_t take_last(uint32_t *bits) {
    int32_t bit = 31 - leading_zeros(*bits);
    *bits ^= 1u << bit;
    return bit;
}

#endif
