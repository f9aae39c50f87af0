/* How a batch is cut into work for the matrix kernels, and in which order the work is handed out.
 *
 * A tile is some consecutive queries of a few heads that share a KV head. An item is a tile, or one
 * split of its keys. An entry describes the items of one sequence. The host computes a single entry
 * for the whole batch when it knows the lengths; otherwise kernels/schedule.c computes one for each
 * sequence, with these same functions. A batch that only decodes has no entries: see tile/shares.h. */
#ifndef FOVEA_CUDA_SHARED_WORK_H
#define FOVEA_CUDA_SHARED_WORK_H

#include "core/rules/sequence.h"

enum {
    MAX_CHOSEN_SPLITS = 64,
    LEAST_SPLIT_KEYS = 256,
    /* Splitting aims at up to this many full waves of items, so it bounds the partial results. */
    MAX_SPLIT_WAVES = 5,
    /* Batch-invariant splitting treats a sequence as if it were alone on this many multiprocessors, but
     * cuts no finer than a full batch can afford, and leaves sequences of more queries than this whole. */
    INVARIANT_SLOTS = 128,
    INVARIANT_SPLIT_KEYS = 1024,
    INVARIANT_QUERIES = 8
};

typedef struct {
    int32_t keys;         /* per block */
    int32_t pack;         /* heads per tile; row r is query r / pack and head r % pack */
    int32_t pack_inverse; /* ceil(2^16 / pack) */
    int32_t queries;      /* per tile */
    int32_t group_tiles;  /* tiles that cover the heads of one KV head */
    int32_t slots;        /* thread blocks that run at once */
    int32_t via_partials; /* the kernels cannot address `out`, so kernels/combine.c writes all of it */
    int32_t staged;       /* the copy engine can write `out`; see kernels/hopper/staging.h */
    int32_t bare;         /* staged, and rows have no statistics, sinks or scales of their own */
    int32_t paired;       /* slots take two items at a time, a long and a short; see find_item */
    int32_t guesses;      /* finding a tile reads what the kernel before may be writing; see tile/walk.h */
    int32_t head_start;   /* decoding, from keys that kernels/hopper/head_start.h can find */
    int32_t sorted_items; /* about how many at the end of an entry go longest first */
} fv_tiling;

typedef struct {
    fv_sequence sequence;
    int32_t index;  /* of the sequence */
    int32_t splits; /* split s is `split_blocks` blocks from origin + s * split_blocks */
    int32_t origin, split_blocks;
    int32_t lane_items, sorted_lanes; /* see find_item */
    int32_t first_item, end_item;
    int64_t end_row;       /* output rows to be combined, up to and including this entry's */
    int64_t first_partial; /* its first row of partial results, which are [split, query, head] */
} fv_entry;

typedef struct {
    fv_sequence sequence;
    int32_t index;
    int32_t head_tile, rank; /* rank 0 has the last queries */
    fv_interval split;       /* the blocks that it may visit */
    int64_t partial;
} fv_item;

/* An item, in queries, heads and the blocks that they see. */
typedef struct {
    fv_sequence sequence;
    int32_t index;
    int32_t query, queries; /* the first and the count; no queries means no more work */
    int32_t head, heads;
    int32_t kv_head;
    fv_interval blocks;
    int64_t partial; /* where its partial results are counted from; -1 to write `out` */
} fv_tile;

/* A sequence, and the blocks of keys that its tiles visit. */
typedef struct {
    fv_sequence sequence;
    int32_t longest;   /* in one tile */
    float mean, steps; /* estimates, for one tile and for all */
} fv_work;

/* Sums of fv_work.steps over a batch. */
typedef struct {
    float steps;
    float long_steps; /* of the sequences with a tile that is more than the work of one slot */
} fv_load;

/* A matrix kernel knows this as a constant, by which it divides several times faster. */
INLINE int32_t block_keys(const fv_tiling *tiling) {
#ifdef V_KEYS
    if (V_KEYS) return V_KEYS;
#endif
    return tiling->keys;
}

/* For a divisor that is usually 1: a division takes a GPU's thread as long as thirty other instructions. */
INLINE uint32_t quotient(uint32_t x, uint32_t divisor) {
    return RARELY(divisor != 1) ? x / divisor : x;
}

INLINE fv_interval blocks_of(fv_interval keys, int32_t size) {
    fv_interval blocks = {0, 0};
    if (keys.begin < keys.end) blocks.begin = keys.begin / size, blocks.end = ceil_div(keys.end, size);
    return blocks;
}

INLINE fv_interval live_blocks(const fv_attention *a, const fv_tiling *tiling, fv_sequence s) {
    return blocks_of(band_union(a, s, 0, s.q.length - 1), block_keys(tiling));
}

/* The most keys, dividing a block, that are always together in one page. */
INLINE int32_t keys_per_box(const fv_sequences *seqs, int32_t keys) {
    if (!seqs->k_pages) return keys;
    if (seqs->starts) return 1; /* blocks may start anywhere in a page */
    int32_t both = keys | seqs->page_size;
    return both & -both;
}

INLINE int32_t head_tiles(const fv_attention *a, const fv_tiling *tiling) {
    return a->kv_heads * tiling->group_tiles;
}

INLINE int32_t query_tiles(const fv_tiling *tiling, int32_t queries) {
    return ceil_div(queries, tiling->queries);
}

/* The rows of a sequence's fullest tile. */
INLINE int32_t filled_rows(const fv_tiling *tiling, int32_t queries) {
    return tiling->pack * min_i32(queries, tiling->queries);
}

/* Whether one tile holds all the rows that read a KV head, as in decoding: memory is then the limit. */
INLINE bool reads_keys_once(const fv_tiling *tiling, fv_sequence s) {
    return s.q.length <= tiling->queries && tiling->group_tiles == 1;
}

/* Blocks that the tile starting at `query` visits. */
INLINE int32_t tile_steps(const fv_attention *a, const fv_tiling *tiling, fv_sequence s, int32_t query) {
    int32_t last = min_i32(query + tiling->queries, s.q.length) - 1;
    fv_interval blocks = blocks_of(band_union(a, s, query, last), block_keys(tiling));
    return max_i32(blocks.end - blocks.begin, 1);
}

INLINE fv_work measure_work(const fv_attention *a, const fv_tiling *tiling, fv_sequence s) {
    fv_work work = {s, tile_steps(a, tiling, s, max_i32(s.q.length - tiling->queries, 0)), 0, 0};
    work.mean = 0.5f * (float)(tile_steps(a, tiling, s, 0) + work.longest);
    work.steps = work.mean * (float)query_tiles(tiling, s.q.length) * (float)head_tiles(a, tiling);
    return work;
}

/* The fewest splits that fill whole waves to `fill`, for a tile that is `quotas` times the work that
 * falls to one slot. Rounding down keeps the items within those waves. */
INLINE int32_t balanced_splits(float quotas, float fill) {
    for (int32_t waves = 1; waves <= MAX_SPLIT_WAVES; waves++) {
        float ideal = fminf(quotas * (float)waves, (float)MAX_CHOSEN_SPLITS);
        if (floorf(ideal) >= fill * ideal) return (int32_t)ideal;
    }
    return 1;
}

/* A split reads several times the bytes that it writes as partial results. */
INLINE int32_t least_split_blocks(const fv_tiling *tiling, int32_t queries) {
    return ceil_div(max_i32(LEAST_SPLIT_KEYS, 8 * filled_rows(tiling, queries)), block_keys(tiling));
}

INLINE int32_t choose_splits(const fv_attention *a, const fv_tiling *tiling, fv_work work, int32_t blocks,
                             fv_load load) {
    fv_sequence s = work.sequence;
    if (a->splits) return a->splits;
    if (a->flags & FOVEA_BATCH_INVARIANT) {
        if (s.q.length > INVARIANT_QUERIES) return 1;
        int32_t least_keys = max_i32(INVARIANT_SPLIT_KEYS, 16 * min_i32(a->group, 128) * s.q.length);
        int32_t most = min_i32(INVARIANT_SLOTS / a->kv_heads, MAX_CHOSEN_SPLITS);
        return min_i32(most, blocks / ceil_div(least_keys, block_keys(tiling)));
    }
    /* The mean tile, so that all of the batch's items together fit the waves. */
    float quotas = work.mean * (float)tiling->slots / load.steps;
    /* Short tiles cost more than their steps. Where they are many, the long ones end early and help. Long
     * ones need at most 4 waves, so this keeps within MAX_SPLIT_WAVES. */
    if (quotas >= 1 && load.long_steps <= 0.75f * load.steps) quotas *= 1.25f;
    /* With few rows memory is the limit, and the slots that have work take the bandwidth of the others. */
    float fill = filled_rows(tiling, s.q.length) <= 16 ? 0.7f : 0.8f;
    /* With a tile for every slot already, splitting only evens out the last wave, and has less to gain. */
    int32_t least = least_split_blocks(tiling, s.q.length) * (quotas < 1 ? 2 : 1);
    return min_i32(balanced_splits(quotas, fill), work.longest / least);
}

INLINE bool has_partials(const fv_tiling *tiling, const fv_entry *entry) {
    return entry->splits > 1 || tiling->via_partials;
}

/* The entry of a sequence as if it were the first: its items and rows count from 0. */
INLINE fv_entry make_entry(const fv_attention *a, const fv_tiling *tiling, fv_work work, int32_t index,
                           fv_load load) {
    fv_sequence s = work.sequence;
    fv_entry entry = {s, index, 1, 0, MAX_EXTENT, 0, 0, 0, 0, 0, 0};
    if (s.q.length == 0) return entry;

    fv_interval live = live_blocks(a, tiling, s);
    int32_t blocks = live.end - live.begin;
    int32_t splits = min_i32(choose_splits(a, tiling, work, blocks, load), blocks);
    if (splits > 1) {
        entry.origin = live.begin;
        entry.split_blocks = ceil_div(blocks, splits);
        if (a->flags & FOVEA_BATCH_INVARIANT) { /* cut at multiples of a power of two */
            int32_t size = 1;
            while (ceil_div(live.end, size) - live.begin / size > splits) size *= 2;
            entry.origin = live.begin / size * size;
            entry.split_blocks = size;
        }
        entry.splits = ceil_div(live.end - entry.origin, entry.split_blocks);
    }
    entry.lane_items = query_tiles(tiling, s.q.length) * entry.splits;
    entry.sorted_lanes = ceil_div(tiling->sorted_items, entry.lane_items);
    entry.end_item = entry.lane_items * head_tiles(a, tiling);
    entry.end_row = has_partials(tiling, &entry) ? (int64_t)s.q.length * a->heads : 0;
    return entry;
}

/* Item `number` of an entry that stands for `count` sequences of equal lengths.
 *
 * A lane is one sequence's tiles of the same heads. Most lanes are handed out one after the other,
 * which keeps few keys in L2 at a time and mixes short tiles, bound by memory, with long ones. The
 * last few are interleaved, longest tile first, so that all slots finish together. Or a lane's tiles
 * are paired from both ends, which under causality makes equal work that needs no claims. */
INLINE fv_item find_item(const fv_attention *a, const fv_tiling *tiling, const fv_entry *entry, int32_t count,
                         int32_t number) {
    uint32_t length = (uint32_t)entry->sequence.q.length, splits = (uint32_t)entry->splits;
    uint32_t lane_items = (uint32_t)entry->lane_items;
    uint32_t sequence_lanes = (uint32_t)head_tiles(a, tiling), lanes = (uint32_t)count * sequence_lanes;
    uint32_t sorted = (uint32_t)min_i32((int32_t)lanes, entry->sorted_lanes);

    uint32_t at = (uint32_t)(number - entry->first_item), lane = at / lane_items, rank = at % lane_items;
    if (lane >= lanes - sorted) {
        at -= (lanes - sorted) * lane_items;
        lane = lanes - sorted + at % sorted;
        rank = at / sorted;
    }

    if (tiling->paired) rank = rank % 2 ? lane_items - 1 - rank / 2 : rank / 2;

    uint32_t tile = quotient(rank, splits);
    int32_t later = (int32_t)(lane / sequence_lanes), split = (int32_t)(rank - tile * splits);
    int32_t first = entry->origin + split * entry->split_blocks;
    int64_t partial = entry->first_partial + ((int64_t)later * splits + split) * length * a->heads;
    fv_item item = {entry->sequence,
                    entry->index + later,
                    (int32_t)(lane % sequence_lanes),
                    (int32_t)tile,
                    {first, first + entry->split_blocks},
                    has_partials(tiling, entry) ? partial : -1};
    item.sequence.q.entry += later;
    item.sequence.kv.entry += later;
    return item;
}

INLINE fv_tile make_tile(const fv_attention *a, const fv_tiling *tiling, fv_item item) {
    fv_tile tile;
    tile.sequence = item.sequence, tile.index = item.index, tile.partial = item.partial;
    tile.kv_head = (int32_t)quotient((uint32_t)item.head_tile, (uint32_t)tiling->group_tiles);
    int32_t in_group = (item.head_tile - tile.kv_head * tiling->group_tiles) * tiling->pack;
    tile.head = tile.kv_head * a->group + in_group;
    tile.heads = min_i32(tiling->pack, a->group - in_group);

    /* Tiles start on the edges of key blocks where they can. If not, they are laid from the last
     * query, so that the partial tile is the one that sees the fewest keys under causality. */
    int32_t length = item.sequence.q.length, size = tiling->queries;
    int32_t end = (size & (size - 1) ? length : (length + size - 1) & -size) - item.rank * size;
    tile.query = max_i32(end - size, 0);
    tile.queries = min_i32(end, length) - tile.query;

    tile.blocks = blocks_of(band_union(a, tile.sequence, tile.query, tile.query + tile.queries - 1),
                            block_keys(tiling));
    tile.blocks.begin = max_i32(tile.blocks.begin, item.split.begin);
    tile.blocks.end = min_i32(tile.blocks.end, item.split.end);
    return tile;
}

#endif
