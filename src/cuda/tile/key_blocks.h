/* Finding the blocks of keys that a tile visits, and those among them in which keys must be tested. A
 * whole warp calls these functions, and every lane gets the same result. */
#ifndef FOVEA_CUDA_TILE_KEY_BLOCKS_H
#define FOVEA_CUDA_TILE_KEY_BLOCKS_H

#include "core/rules/mask.h"
#include "cuda/tile/rows.h"

/* 32 consecutive blocks of keys, a bit each. They are visited from the last to the first: under
 * causality that deals with the edge first, and with ALiBi it finds the largest scores first. */
typedef struct {
    int32_t first;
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

/* The last of a tile's sets that starts before block `below`; nothing to visit if there is none. */
INLINE block_set find_blocks(const fv_tiled *t, const fv_tile *tile, int32_t below) {
    const fv_attention *a = &t->problem;
    int32_t size = block_keys(t);
    block_set set = {below, 0, 0, 0};
    while (!set.visit && set.first > tile->blocks.begin) {
        set.first = (set.first - 1) & ~31;
        set.visit = bit_range(tile->blocks.begin - set.first, tile->blocks.end - set.first);
        if (a->mask.dtype) set.masked = ~low_bits(mask_origin(a, tile->sequence) / size - set.first);
        if (!hides_keys_only_by(a, BAND_FEATURES | FEATURE_MASK | FEATURE_TREE_MASK) ||
            t->mask_summary.dtype) {
            classify_blocks(t, tile, &set);
        } else { /* all rows see from where the last one begins to where the first one ends */
            fv_interval common = band_union(a, tile->sequence, tile->query + tile->queries - 1, tile->query);
            set.edges = ~blocks_within(common, set.first, size);
        }
        set.edges |= set.masked;
    }
    return set;
}

/* A tile that sees nothing visits the block after its sequence's end, where nothing is loaded and
 * every key is hidden, so that it needs no code of its own. */
INLINE block_set first_blocks(const fv_tiled *t, const fv_tile *tile) {
    block_set set = find_blocks(t, tile, tile->blocks.end);
    int32_t beyond = ceil_div(tile->sequence.kv.length, block_keys(t));
    block_set nothing = {beyond & ~31, 1u << beyond % 32, ~0u, 0};
    return set.visit ? set : nothing;
}

/* The set after `set`, which came from first_blocks or from here. */
INLINE block_set later_blocks(const fv_tiled *t, const fv_tile *tile, block_set set) {
    return find_blocks(t, tile, min_i32(set.first, tile->blocks.end));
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
