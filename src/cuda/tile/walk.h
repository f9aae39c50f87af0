/* Finding work: a thread block's next tile, and the key blocks that the tile visits. A whole warp
 * calls these functions, and every lane gets the same result. */
#ifndef FOVEA_CUDA_TILE_WALK_H
#define FOVEA_CUDA_TILE_WALK_H

#include "core/rules/mask.h"
#include "cuda/tile/stream_k.h"

/* One row of a tile. A row past the tile's end repeats the last query and head, so that it reads
 * valid memory and tests no block that the others would not; it is never stored. */
typedef struct {
    int32_t query, head;
    bool valid;
} tile_row;

/* 32 consecutive blocks of keys, a bit each. They are visited from the last to the first: under
 * causality that deals with the edge first, and with ALiBi it finds the largest scores first. */
typedef struct {
    int32_t first;
    uint32_t visit;
    uint32_t edges;  /* those in which some row does not see some key */
    uint32_t masked; /* the edges that need the mask as well as the rows' intervals */
} block_set;

INLINE tile_row find_row(const fv_tiled *t, const fv_tile *tile, int32_t row) {
    int32_t query = row * t->tiling.pack_inverse >> 16, head = row - query * t->tiling.pack;
    tile_row found = {tile->query + min_i32(query, tile->queries - 1),
                      tile->head + min_i32(head, tile->heads - 1),
                      query < tile->queries && head < tile->heads};
    return found;
}

/* A row's offset in a view that has a row for each row of Q. */
INLINE int64_t offset_of_row(const fv_view *view, const fv_tile *tile, tile_row row) {
    return row_offset(view, tile->sequence.q.entry, tile->sequence.q.first + row.query, row.head);
}

/* Where a thread block is in its work.
 *
 * A block finds its first tile while the kernel before may still be running. Under fv_tiling.guesses that
 * tile is only a guess, and is found again after the wait. Whatever the guess reads, it stays inside the
 * tensors. It fetches this code, which takes longer than running it, and serves the head start. */
typedef struct {
    int32_t at;            /* the number of an item or, with shares, a position on the line */
    int32_t end, lane_end; /* of the share, and as in work_line */
} cursor;

enum { STAND_IN = -1 }; /* the item of a guess that would need entries, which are not written yet */

/* The number of the item after `item`, or one past the last. */
INLINE int32_t claim_item(const fv_tiled *t, int32_t item) {
    if (t->tiling.paired) return item % 2 ? item - 1 + 2 * block_count() : item + 1;
    if (!t->claims) return item + block_count();
    bool from_back = block_index() >= t->claims->front_slots;
    if (lane_index() == 0) {
        uint64_t counts = atomic_add(&t->claims->counts, from_back ? (uint64_t)1 << 32 : 1);
        int32_t front = block_count() + (int32_t)(uint32_t)counts,
                back = t->claims->items - 1 - (int32_t)(counts >> 32);
        item = front > back ? (int32_t)MAX_EXTENT : from_back ? back : front;
    }
    return shuffle(item, 0);
}

/* Comes before find_tile. A block's turns count from 0, and a guess is turn -1. */
INLINE void move_cursor(const fv_tiled *t, cursor *c, int32_t turn) {
    if (t->sharing.gang) { /* find_tile moves along a share */
        if (turn > 0) return;
        work_line line = measure_line(t);
        fv_interval share = find_share(t, line, block_index());
        c->at = share.begin, c->end = share.end, c->lane_end = line.lane_end;
    } else if (turn <= 0) {
        c->at = turn < 0 && t->entries ? STAND_IN : block_index() << t->tiling.paired;
    } else {
        c->at = claim_item(t, c->at);
    }
}

/* The entry that holds item `index`, or row `index` of those to be combined; past the end, the last
 * entry. Each round leaves a 32nd of the candidates. */
INLINE fv_entry find_entry(const fv_tiled *t, int64_t index, bool of_rows) {
    if (!t->entries) return t->uniform;
    int32_t first = 0, last = t->problem.batch - 1;
    for (int32_t count = last + 1, step; count > 1; count = step) {
        step = ceil_div(count, 32);
        const fv_entry *probe = &t->entries[min_i32(first + (lane_index() + 1) * step - 1, last)];
        int32_t passed = count_bits(ballot((of_rows ? probe->end_row : probe->end_item) <= index));
        first = min_i32(first + step * passed, last);
    }
    return t->entries[first];
}

/* Narrows a tile's blocks to those that its row ranges reach. */
INLINE void narrow_to_ranges(const fv_tiled *t, fv_tile *tile) {
    fv_interval hull = {MAX_EXTENT, 0};
    NO_UNROLL for (int32_t i = lane_index(); i < tile->queries; i += 32) {
        fv_interval keys = visible_keys(&t->problem, tile->sequence, tile->query + i);
        if (keys.begin == keys.end) continue;
        hull.begin = min_i32(hull.begin, keys.begin), hull.end = max_i32(hull.end, keys.end);
    }
    hull.begin = warp_min(hull.begin), hull.end = warp_max(hull.end);
    hull = blocks_of(hull, block_keys(&t->tiling));
    tile->blocks.begin = max_i32(tile->blocks.begin, hull.begin);
    tile->blocks.end = min_i32(tile->blocks.end, hull.end);
}

INLINE bool find_listed_item(const fv_tiled *t, int32_t number, fv_item *item) {
    fv_entry entry = number == STAND_IN ? t->uniform : find_entry(t, number, false);
    if (number >= entry.end_item) return false;
    *item = find_item(&t->problem, &t->tiling, &entry, t->entries ? 1 : t->problem.batch, max_i32(number, 0));
    return true;
}

INLINE bool find_shared_item(const fv_tiled *t, cursor *c, fv_item *item) {
    fv_interval rest = {c->at, c->end};
    if (rest.begin + RUN_OVERHEAD >= rest.end) return false;
    run next = find_run(t, c->lane_end, rest.begin);
    *item = item_of_run(t, &next, rest, block_index());
    c->at = next.place.end;
    return true;
}

/* False when none is left. */
INLINE bool find_tile(const fv_tiled *t, cursor *c, fv_tile *tile) {
    fv_item item;
    if (!(t->sharing.gang ? find_shared_item(t, c, &item) : find_listed_item(t, c->at, &item))) return false;
    *tile = make_tile(&t->problem, &t->tiling, item);
    if (has_row_ranges(&t->problem)) narrow_to_ranges(t, tile);
    return true;
}

/* Bits of the blocks from `first` that lie wholly inside `keys`. */
INLINE uint32_t blocks_within(fv_interval keys, int32_t first, int32_t size) {
    return bit_range(ceil_div(keys.begin, size) - first, keys.end / size - first);
}

/* Fills in a set row by row, for row ranges and masks, which follow no order. */
INLINE void classify_blocks(const fv_tiled *t, const fv_tile *tile, block_set *set) {
    int32_t size = block_keys(&t->tiling);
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
    int32_t size = block_keys(&t->tiling);
    block_set set = {below, 0, 0, 0};
    while (!set.visit && set.first > tile->blocks.begin) {
        set.first = (set.first - 1) & ~31;
        set.visit = bit_range(tile->blocks.begin - set.first, tile->blocks.end - set.first);
        if (a->mask.dtype) set.masked = ~low_bits(mask_origin(a, tile->sequence) / size - set.first);
        if (has_row_ranges(a) || t->mask_summary.dtype) {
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
    int32_t beyond = ceil_div(tile->sequence.kv.length, block_keys(&t->tiling));
    block_set nothing = {beyond & ~31, 1u << beyond % 32, ~0u, 0};
    return set.visit ? set : nothing;
}

/* The set after `set`, which came from first_blocks or from here. */
INLINE block_set later_blocks(const fv_tiled *t, const fv_tile *tile, block_set set) {
    return find_blocks(t, tile, min_i32(set.first, tile->blocks.end));
}

/* Clears the highest bit of a word that has one, and returns its index. */
INLINE int32_t take_last(uint32_t *bits) {
    int32_t bit = 31 - leading_zeros(*bits);
    *bits ^= 1u << bit;
    return bit;
}

#endif
