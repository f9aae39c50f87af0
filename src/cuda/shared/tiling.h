/* The shape of a tile: some consecutive queries of a few heads that share a KV head. A tile visits its
 * keys in blocks. */
#ifndef FOVEA_CUDA_SHARED_TILING_H
#define FOVEA_CUDA_SHARED_TILING_H

#include "core/rules/sequence.h"

enum {
    DECODE_ROWS = 16,     /* the rows of one warp's product, and so of the smallest tile */
    SUMMED_KEYS = 1 << 14 /* in one accumulation, at a fifth of fp16's bound; see tile/long_sums.h */
};

typedef struct {
    int32_t keys;         /* per block */
    int32_t pack;         /* heads per tile; row r is query r / pack and head r % pack */
    int32_t pack_inverse; /* ceil(2^16 / pack) */
    int32_t queries;      /* per tile */
    int32_t group_tiles;  /* tiles that cover the heads of one KV head */
    int32_t box_keys;     /* divides a block, into runs of keys that never cross a page; or GATHERED */
} fv_tiling;

enum { GATHERED = 0 }; /* Hopper's keys come row by row; see kernels/hopper/pipeline/gatherer.h */

/* In top-k attention a tile is one query's heads, and its blocks are cut from that query's list, read as one
 * run of keys: block b has those at the positions from b * fv_tiling.keys. Whoever loads a block looks its
 * keys up. One that the query cannot see is not read, and its score is hidden. */
INLINE bool is_top_k(const fv_attention *a) {
    return a->features & FEATURE_QUERY_LISTS;
}

INLINE fv_interval blocks_of(fv_interval keys, int32_t size) {
    fv_interval blocks = {0, 0};
    if (keys.begin < keys.end) {
        blocks.begin = keys.begin / size;
        blocks.end = ceil_div(keys.end, size);
    }
    return blocks;
}

/* The blocks of `keys` keys that any query of a sequence sees. */
INLINE fv_interval live_blocks(const fv_attention *a, fv_sequence s, int32_t keys) {
    return blocks_of(band_union(a, s, 0, s.q.length - 1), keys);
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

#endif
