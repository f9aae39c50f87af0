/* The order of the backward pass's tiles, and the blocks that a tile visits.
 *
 * Runs are taken in sections, whose runs alternate tile by tile. A narrow section keeps few rows in L2, and a
 * wide one spaces out the tiles of a run, which add to dQ one after the other. The last section of a bundle
 * is wide and has its longest tiles first, so that all workers finish together.
 *
 * The tiles of a run add to dQ in the order in which they are claimed. So a tile waits only for tiles that
 * already run, and a single multiprocessor would finish the work. */
#ifndef FOVEA_CUDA_TILE_BACKWARD_WALK_H
#define FOVEA_CUDA_TILE_BACKWARD_WALK_H

#include "cuda/shared/backward.h"
#include "cuda/shared/this_variant.h"
#include "ptx/thread.h"

#define HOLDS_KEYS (V_PASS == PASS_BACKWARD || V_PASS == PASS_BACKWARD_KEYS)

typedef struct {
    fv_sequence sequence;
    int32_t index;
    int32_t first; /* key or query */
    int32_t head;  /* the first of fv_walk.heads */
    int32_t kv_head, part;
    fv_interval blocks; /* of V_ROWS queries or V_KEYS keys, within the band */
    bool upward;        /* it walks from its first block, and the run's later keys add to dQ first */
    /* For a tile of keys with block lists; see cuda/shared/inversion.h. */
    uint8_t halves;
    int32_t first_row;
    fv_interval visits;
} backward_tile;

INLINE const fv_walk *own_walk(const fv_backward_tiled *t) {
    return &t->walks[HOLDS_KEYS ? KEY_TILES : QUERY_TILES];
}

/* Consecutive places of the schedule, each with the same number of items. */
typedef struct {
    int32_t first, sequences;
    int32_t tiles, first_item;
} bundle;

/* The bundle that holds an item; past the end, the last one. */
INLINE bundle find_bundle(const fv_backward_tiled *t, int32_t item) {
    const fv_attention *a = &t->problem.forward;
    const fv_walk *walk = own_walk(t);
    if (!walk->schedule) {
        bundle all = {
            0, a->batch,
            HOLDS_KEYS ? ceil_div(a->kv_seqs.capacity, V_KEYS) : ceil_div(a->q_seqs.capacity, V_ROWS), 0};
        return all;
    }
    int32_t first = 0, last = a->batch - 1;
    for (int32_t count = a->batch, step; count > 1; count = step) { /* each round leaves a 32nd */
        step = ceil_div(count, 32);
        int32_t end = walk->schedule[min_i32(first + (lane_index() + 1) * step - 1, last)].end_item;
        first = min_i32(first + step * count_bits(ballot(end <= item)), last);
    }
    first &= -walk->bundle;
    fv_scheduled longest = walk->schedule[first];
    bundle found = {first, min_i32(walk->bundle, a->batch - first), longest.tiles,
                    longest.end_item - longest.tiles * walk->runs};
    return found;
}

INLINE int32_t runs_for_items(int32_t items, int32_t tiles) {
    return max_i32((items + tiles / 2) / tiles, 1);
}

INLINE fv_interval blocks_of_tile(const fv_attention *a, const fv_walk *walk, const backward_tile *tile) {
    fv_sequence s = tile->sequence;
    fv_interval blocks =
        HOLDS_KEYS
            ? blocks_of(band_queries(a, s, tile->first, tile->first + V_KEYS - 1), V_ROWS)
            : blocks_of(band_union(a, s, tile->first, min_i32(tile->first + V_ROWS, s.q.length) - 1), V_KEYS);
    int32_t all = HOLDS_KEYS ? ceil_div(s.q.length, V_ROWS) : ceil_div(s.kv.length, V_KEYS);
    if (HOLDS_KEYS && follows_lists(a)) blocks.begin = 0, blocks.end = all; /* see listed_step */
    if (walk->ranges == 1) return blocks;
    int32_t size = ceil_div(all, walk->ranges), begin = tile->part % walk->ranges * size;
    blocks.begin = max_i32(blocks.begin, begin);
    blocks.end = min_i32(blocks.end, begin + size);
    return blocks;
}

/* Where an item stands in the order of the walk. */
typedef struct {
    int32_t place, run; /* in the schedule, and among the runs from there on */
    int32_t number;     /* of the tile */
    bool upward;
} walk_item;

/* False past the last item. */
INLINE bool find_walk_item(const fv_backward_tiled *t, int32_t item, walk_item *found) {
    const fv_walk *walk = own_walk(t);
    bundle b = find_bundle(t, item);
    int32_t runs = b.sequences * walk->runs, at = item - b.first_item;
    if (at >= runs * b.tiles) return false;

    int32_t section = runs_for_items(walk->section_items, b.tiles);
    int32_t tail = max_i32(runs - runs_for_items(walk->tail_items, b.tiles), 0);
    int32_t first = at >= tail * b.tiles ? tail : at / (b.tiles * section) * section;
    int32_t width = first == tail ? runs - first : min_i32(section, tail - first);
    at -= first * b.tiles;
    found->place = b.first;
    found->run = first + at % width;
    found->upward = walk->upward && first != tail;
    found->number = HOLDS_KEYS && !found->upward ? at / width : b.tiles - 1 - at / width;
    return true;
}

INLINE walk_item find_early_item(const fv_walk *walk, int32_t item) {
    walk_item found = {0, walk->first_early_run + item / walk->early_tiles, item % walk->early_tiles, false};
    return found;
}

/* The tile may lie past its sequence's end. */
INLINE void find_backward_tile(const fv_backward_tiled *t, walk_item item, backward_tile *tile) {
    const fv_attention *a = &t->problem.forward;
    const fv_walk *walk = own_walk(t);
    int32_t run = item.run % walk->runs;
    tile->index = scheduled_sequence(walk, item.place + item.run / walk->runs);
    tile->sequence = find_sequence(a, tile->index);
    tile->upward = item.upward;
    tile->first = item.number * (HOLDS_KEYS ? V_KEYS : V_ROWS);
    tile->head = run / walk->ranges * walk->heads;
    tile->kv_head = tile->head / a->group;
    tile->part = run % walk->parts;
}

/* With block lists, the inversion says which tile of keys is claimed in each place. Its first places have
 * both an early item and an ordinary one; this is false for the one that is not meant. */
INLINE bool look_up_tile(const fv_backward_tiled *t, bool is_early, backward_tile *tile) {
    const fv_inversions *all = &t->inversions;
    fv_inversion own =
        find_inversion(&t->problem.forward, all, V_KEYS, tile->sequence, tile->index, tile->kv_head);
    int32_t place = tile->first / V_KEYS;
    if (is_early != (place < all->early_tiles[own.number])) return false;
    fv_listed_tile listed = all->tiles[own.first_tile + place];
    tile->first = listed.number * V_KEYS;
    tile->visits = listed.visits;
    tile->halves = (uint8_t)listed.halves;
    tile->first_row = own.first_row;
    return true;
}

/* The keys that a tile may read. The others of its sequence may hold NaN. */
INLINE fv_interval readable_keys(const fv_attention *a, const backward_tile *tile) {
    fv_interval live = band_union(a, tile->sequence, 0, tile->sequence.q.length - 1);
    if (!HOLDS_KEYS || V_KEYS <= HALF_KEYS || !follows_lists(a)) return live;
    if (!(tile->halves & FIRST_HALF)) live.begin = max_i32(live.begin, tile->first + HALF_KEYS);
    if (!(tile->halves & SECOND_HALF)) live.end = min_i32(live.end, tile->first + HALF_KEYS);
    return live;
}

/* A whole warp calls this, and every lane gets the next tile; false when none is left. Every row of the tile
 * that is in its sequence must be written, even if it visits nothing. */
INLINE bool claim_tile(const fv_backward_tiled *t, backward_tile *tile) {
    const fv_walk *walk = own_walk(t);
    bool listed = HOLDS_KEYS && follows_lists(&t->problem.forward);
    for (bool found = false; !found;) {
        int32_t number = 0;
        if (lane_index() == 0)
            number = (int32_t)atomic_add(&t->claims[HOLDS_KEYS ? KEY_TILES : QUERY_TILES], 1);
        number = shuffle(number, 0);
        bool is_early = RARELY(number < walk->early_items);
        walk_item item;
        if (is_early)
            item = find_early_item(walk, number);
        else if (!find_walk_item(t, number - walk->early_items, &item))
            return false;
        find_backward_tile(t, item, tile);
        found = tile->first < (HOLDS_KEYS ? tile->sequence.kv.length : tile->sequence.q.length);
        if (found && listed) found = look_up_tile(t, is_early, tile);
    }
    tile->blocks = blocks_of_tile(&t->problem.forward, walk, tile);
    return true;
}

#endif
