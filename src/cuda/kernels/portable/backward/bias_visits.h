/* From a thread block's tiles of d_bias to a list of the blocks of scores that sum to them. One warp does
 * this, a lane for each block. */
#ifndef FOVEA_CUDA_KERNELS_PORTABLE_BACKWARD_BIAS_VISITS_H
#define FOVEA_CUDA_KERNELS_PORTABLE_BACKWARD_BIAS_VISITS_H

#include "cuda/kernels/support/backward/slots.h"
#include "cuda/tile/backward/visits.h"
#include "cuda/tile/backward/weights.h"

typedef struct {
    fv_span rows; /* in the bias, from the tile's first to the last of its sequence */
    int32_t head, key, part;
} bias_tile;

typedef struct __attribute__((aligned(16))) {
    int64_t q, d_out, k, v; /* the offsets of its first rows */
    fv_interval live_keys;  /* counted from its first */
    int32_t queries;        /* from its first to the last of the sequence */
    int32_t block;          /* among fv_backward_tiled.blocks */
    patch at;
    bias_tile tile;
    visit_kind kind;
    float times;    /* that block lists name it; 1 without them */
    bool ends_tile; /* the only reason to list one that is hidden */
} visit;

/* How many blocks share a tile along each axis, at most. */
typedef struct {
    int32_t key_blocks, heads, query_blocks;
} sharer_counts;

INLINE sharer_counts count_sharers(const fv_backward_tiled *t) {
    const fv_attention *a = &t->problem.forward;
    const int32_t *shape = a->bias.shape;
    int32_t sequences = has_packed_bias(a) || shape[BATCH] > 1 ? 1 : a->batch;
    sharer_counts counts = {shape[CHANNEL] > 1 ? 1 : ceil_div(a->kv_seqs.capacity, V_KEYS),
                            shape[HEAD] > 1 ? 1 : a->heads,
                            shape[TOKEN] > 1 ? sequences : t->slots / shape[BATCH]};
    return counts;
}

/* The parts of a tile take turns among its sharers. */
INLINE int64_t count_turns(const fv_backward_tiled *t) {
    sharer_counts counts = count_sharers(t);
    return ceil_div_i64((int64_t)counts.key_blocks * counts.heads * counts.query_blocks,
                        max_i32(t->d_bias.parts, 1));
}

/* Items are in the order [part, tile of rows, head, tile of keys]. Returns the first slot that shares it. */
INLINE int32_t find_bias_tile(const fv_attention *a, int32_t item, bias_tile *tile) {
    const int32_t *shape = a->bias.shape;
    int32_t key_tiles = ceil_div(shape[CHANNEL], V_KEYS), row_tiles = (int32_t)count_bias_row_tiles(a);
    tile->key = item % key_tiles * V_KEYS;
    tile->head = item / key_tiles % shape[HEAD];
    item /= key_tiles * shape[HEAD];
    tile->part = item / row_tiles;
    item %= row_tiles;
    if (has_packed_bias(a)) {
        slot_owner owner = find_slot_owner(a, item);
        fv_span rows = {0, owner.sequence.q.first + owner.query, owner.sequence.q.length - owner.query};
        tile->rows = rows;
        return item;
    }
    int32_t blocks = ceil_div(shape[TOKEN], V_ROWS), first = item % blocks * V_ROWS;
    fv_span rows = {item / blocks, first, shape[TOKEN] - first};
    tile->rows = rows;
    return rows.entry * ceil_div(a->q_seqs.capacity, V_ROWS) + item % blocks;
}

/* The surveys may be of tiles half as wide. */
INLINE visit_kind classify_block(const fv_backward_tiled *t, const patch *at, int32_t kv_head) {
    block_sight sight = find_sight(t, at->sequence, at->index, kv_head, at->query);
    visit_kind first = classify_visit(sight, t->surveys.keys, at->key, V_KEYS / 2);
    return classify_visit(sight, t->surveys.keys, at->key + V_KEYS / 2, V_KEYS / 2) == first ? first : EDGE;
}

INLINE void find_visit(const fv_backward_tiled *t, int32_t item, int64_t turn, visit *v) {
    const fv_attention *a = &t->problem.forward;
    int32_t slot = find_bias_tile(a, item, &v->tile);
    sharer_counts counts = count_sharers(t);
    int64_t sharer = turn * max_i32(t->d_bias.parts, 1) + v->tile.part;
    int32_t pair = (int32_t)(sharer / counts.key_blocks), query_block = pair / counts.heads;
    v->kind = HIDDEN;
    if (query_block >= counts.query_blocks) return;

    slot += query_block * (a->bias.shape[TOKEN] > 1 ? ceil_div(a->q_seqs.capacity, V_ROWS) : 1);
    slot_owner owner = find_slot_owner(a, slot);
    fv_sequence s = owner.sequence;
    patch at = {s, owner.index, v->tile.head + pair % counts.heads, owner.query,
                v->tile.key + (int32_t)(sharer - (int64_t)pair * counts.key_blocks) * V_KEYS};
    if (at.query >= s.q.length) return;

    int32_t kv_head = at.head / a->group;
    fv_interval live = band_union(a, s, 0, s.q.length - 1);
    v->q = row_offset(&a->q, s.q.entry, s.q.first + at.query, at.head);
    v->d_out = row_offset(&t->problem.d_out, s.q.entry, s.q.first + at.query, at.head);
    v->k = row_offset(&a->k, s.kv.entry, s.kv.first + at.key, kv_head);
    v->v = row_offset(&a->v, s.kv.entry, s.kv.first + at.key, kv_head);
    v->live_keys.begin = live.begin - at.key;
    v->live_keys.end = live.end - at.key;
    v->queries = s.q.length - at.query;
    v->block = slot * a->heads + at.head;
    v->at = at;
    v->times = follows_lists(a)
                   ? (float)times_listed(&a->lists, find_list(a, at.index, s, at.query, at.head), at.key)
                   : 1;
    if (v->times > 0) v->kind = classify_block(t, &at, kv_head);
}

/* The thread blocks take turns among the items. This many visits of one are looked at. */
INLINE int64_t count_candidates(const fv_backward_tiled *t) {
    int32_t items = (int32_t)count_bias_tiles(&t->problem.forward, V_KEYS) * max_i32(t->d_bias.parts, 1);
    return ceil_div(items - block_index(), block_count()) * count_turns(t);
}

/* Looks at the 32 candidates from `first`, and returns how many it has listed. */
INLINE int32_t list_visits(const fv_backward_tiled *t, int64_t first, int64_t candidates, visit *list) {
    int64_t turns = count_turns(t), candidate = first + lane_index(), round = candidate / turns;
    visit own = {0};
    if (candidate < candidates) {
        find_visit(t, block_index() + (int32_t)round * block_count(), candidate - round * turns, &own);
        own.ends_tile = candidate + 1 == (round + 1) * turns;
    }
    bool is_listed = own.kind != HIDDEN || own.ends_tile;
    uint32_t listed = ballot(is_listed);
    if (is_listed) list[count_bits(listed & low_bits(lane_index()))] = own;
    return count_bits(listed);
}

#endif
