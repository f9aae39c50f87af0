/* Finding a worker's next tile. A whole warp calls these functions, and every lane gets the same result. */
#ifndef FOVEA_CUDA_TILE_NEXT_TILE_H
#define FOVEA_CUDA_TILE_NEXT_TILE_H

#include "cuda/tile/key_blocks.h"
#include "cuda/tile/stream_k.h"

/* A worker is a thread block, or in a narrow kernel a warp. */
INLINE int32_t worker_index(void) {
    if (V_FAMILY != FAMILY_NARROW) return block_index();
    return block_index() * (V_THREADS / 32) + shuffle(thread_index() / 32, 0);
}

INLINE int32_t worker_count(void) {
    return block_count() * (V_FAMILY == FAMILY_NARROW ? V_THREADS / 32 : 1);
}

/* Where a worker is in its work.
 *
 * A worker looks for its first tile while the kernel before it may still be running. If that kernel may
 * be writing the lengths or masks, the tile is speculative: it is thrown away, and found again after the
 * wait. Whatever it reads, it stays inside the tensors. The attempt is worth making because it brings
 * this code into the instruction cache, which takes longer than running it, and tells the L2 prefetch
 * which keys will probably come first. */
typedef struct {
    int32_t at;            /* the number of an item or, with stream-K, a position on the line */
    int32_t end, lane_end; /* with stream-K: the end of the range, and work_line.lane_end */
} cursor;

enum { STAND_IN = -1 }; /* the speculative item when the schedule is not written yet */

/* The next item from the counter, or one past the last. */
INLINE int32_t claim_item(const fv_tiled *t) {
    bool from_back = worker_index() >= t->claims->front_workers;
    int32_t item = 0;
    if (lane_index() == 0) {
        uint64_t counts = atomic_add(&t->claims->counts, from_back ? (uint64_t)1 << 32 : 1);
        int32_t front = worker_count() + (int32_t)(uint32_t)counts,
                back = t->claims->items - 1 - (int32_t)(counts >> 32);
        item = front > back ? (int32_t)MAX_EXTENT : from_back ? back : front;
    }
    return shuffle(item, 0);
}

INLINE bool has_item_order(const fv_tiled *t) {
    return follows_lists(&t->problem) && t->item_order;
}

INLINE void start_cursor(const fv_tiled *t, cursor *c, bool speculative) {
    if (t->distribution.kind == STREAM_K) {
        work_line line = measure_line(t);
        fv_interval range = find_key_range(t, line, worker_index());
        c->at = range.begin;
        c->end = range.end;
        c->lane_end = line.lane_end;
    } else {
        c->at = speculative && (t->schedule || has_item_order(t))
                    ? STAND_IN
                    : worker_index() << (t->distribution.kind == PAIRED);
    }
}

/* Comes before find_tile. A worker's turns count from 0, and a speculative tile is turn -1. With stream-K
 * find_tile itself moves along the range. */
INLINE void move_cursor(const fv_tiled *t, cursor *c, int32_t turn) {
    fv_distribution_kind kind = t->distribution.kind;
    if (turn <= 0)
        start_cursor(t, c, turn < 0);
    else if (kind == ROUND_ROBIN)
        c->at += worker_count();
    else if (kind == PAIRED)
        c->at += c->at % 2 ? 2 * worker_count() - 1 : 1;
    else if (kind == CLAIMED)
        c->at = claim_item(t);
}

/* The sequence that holds item `index`, or row `index` of those to be combined; past the end, the last
 * one. Each round leaves a 32nd of the candidates. */
INLINE fv_sequence_work find_sequence_work(const fv_tiled *t, int64_t index, bool of_rows) {
    if (!t->schedule) return t->uniform;
    int32_t first = 0, last = t->problem.batch - 1;
    for (int32_t count = last + 1, step; count > 1; count = step) {
        step = ceil_div(count, 32);
        const fv_sequence_work *probe = &t->schedule[min_i32(first + (lane_index() + 1) * step - 1, last)];
        int32_t passed = count_bits(ballot((of_rows ? probe->end_row : probe->end_item) <= index));
        first = min_i32(first + step * passed, last);
    }
    return t->schedule[first];
}

/* Narrows a tile's blocks to those that its row ranges reach. */
INLINE void narrow_to_ranges(const fv_tiled *t, fv_tile *tile) {
    fv_interval hull = {MAX_EXTENT, 0};
    NO_UNROLL for (int32_t i = lane_index(); i < tile->queries; i += 32) {
        fv_interval keys = visible_keys(&t->problem, tile->sequence, tile->query + i);
        if (keys.begin == keys.end) continue;
        hull.begin = min_i32(hull.begin, keys.begin);
        hull.end = max_i32(hull.end, keys.end);
    }
    hull.begin = warp_min(hull.begin);
    hull.end = warp_max(hull.end);
    hull = blocks_of(hull, block_keys(t));
    tile->blocks.begin = max_i32(tile->blocks.begin, hull.begin);
    tile->blocks.end = min_i32(tile->blocks.end, hull.end);
}

/* Gives a top-k tile the blocks of `split` that its list reaches. Its work does not depend on the sequence's
 * keys, so the host may not have known where they are. */
INLINE void narrow_to_list(const fv_tiled *t, fv_tile *tile, fv_interval split) {
    const fv_attention *a = &t->problem;
    int32_t positions = list_of_tile(a, tile).count * a->lists.key_block;
    tile->sequence.kv = find_span(&a->kv_seqs, tile->index);
    tile->blocks.begin = split.begin;
    tile->blocks.end = min_i32(split.end, ceil_div(positions, block_keys(t)));
}

INLINE bool find_listed_item(const fv_tiled *t, int32_t number, fv_item *item) {
    if (has_item_order(t) && number != STAND_IN && number >= first_ordered_item(t) &&
        number < t->claims->items)
        number = t->item_order[number - first_ordered_item(t)];
    fv_sequence_work work = number == STAND_IN ? t->uniform : find_sequence_work(t, number, false);
    if (number >= work.end_item) return false;
    *item = find_item(t, &work, t->schedule ? 1 : t->problem.batch, max_i32(number, 0));
    return true;
}

INLINE bool find_stream_k_item(const fv_tiled *t, cursor *c, fv_item *item) {
    fv_interval rest = {c->at, c->end};
    if (rest.begin + SEGMENT_OVERHEAD >= rest.end) return false;
    segment next = find_segment(t, c->lane_end, rest.begin);
    *item = item_of_segment(t, &next, rest, worker_index());
    c->at = next.place.end;
    return true;
}

/* False when none is left. */
INLINE bool find_tile(const fv_tiled *t, cursor *c, fv_tile *tile) {
    fv_item item;
    if (!(t->distribution.kind == STREAM_K ? find_stream_k_item(t, c, &item)
                                           : find_listed_item(t, c->at, &item)))
        return false;
    *tile = make_tile(&t->problem, &t->tiling, block_keys(t), item);
    if (V_TOP_K)
        narrow_to_list(t, tile, item.split);
    else if (has_row_ranges(&t->problem))
        narrow_to_ranges(t, tile);
    return true;
}

#endif
