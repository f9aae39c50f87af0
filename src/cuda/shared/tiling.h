/* The shape of a tile: some consecutive queries of a few heads that share a KV head. A tile visits its
 * keys in blocks. */
#ifndef FOVEA_CUDA_SHARED_TILING_H
#define FOVEA_CUDA_SHARED_TILING_H

#include "core/rules/sequence.h"

enum { DECODE_ROWS = 16 }; /* the rows of one warp's product, and so of the smallest tile */

typedef struct {
    int32_t keys;            /* per block */
    int32_t pack;            /* heads per tile; row r is query r / pack and head r % pack */
    int32_t pack_inverse;    /* ceil(2^16 / pack) */
    int32_t queries;         /* per tile */
    int32_t group_tiles;     /* tiles that cover the heads of one KV head */
    int32_t workers;         /* thread blocks that run at once */
    int32_t via_partials;    /* the kernels cannot address `out`, so the combine kernel writes all of it */
    int32_t staged;          /* the copy engine can write `out` */
    int32_t simple_epilogue; /* staged, and rows have no statistics, sinks or scales of their own */
    int32_t paired;          /* workers take two items at a time, a long and a short; see find_item */
    int32_t speculative_first_tile; /* see tile/next_tile.h */
    int32_t l2_prefetch;            /* see kernels/hopper/pipeline/l2_prefetch.h */
    int32_t sorted_items;           /* about how many at the end of a sequence's items go longest first */
} fv_tiling;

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

#endif
