/* Hiding keys in a block of scores. Only an edge of a block_set needs it, behind a warp-uniform branch.
 *
 * Which keys are visible does not depend on the scores, so a kernel finds that out, loads included,
 * while the product is still in flight. It keeps no state between blocks. */
#ifndef FOVEA_CUDA_TILE_MASKING_H
#define FOVEA_CUDA_TILE_MASKING_H

#include "cuda/tile/fragment.h"
#include "cuda/tile/key_blocks.h"

/* For each of the lane's rows, a bit for each of its columns, in order. */
typedef struct {
    uint32_t row[2];
} visibility;

/* A block of keys as a warp sees it. */
typedef struct {
    int32_t first_key;
    bool is_edge;
    visibility visible; /* only of an edge */
} key_block;

/* The lane's columns before column `end` of the block. */
INLINE uint32_t columns_before(int32_t end) {
    int32_t own = end - lane_column();
    return low_bits((own >> 3) * 2 + min_i32(own & 7, 2));
}

/* Those among 32 keys that have a bit each, as eight bits. */
INLINE uint32_t columns_in_word(uint32_t word) {
    return (word >> lane_column() & 0x03030303u) * 0x01041040u >> 24; /* gathers the four pairs */
}

/* Those that a row of the mask allows. Each lane of a quad reads 32 keys for all four. */
INLINE uint32_t columns_in_mask(const fv_tiled *t, const fv_tile *tile, tile_row row, int32_t first_key,
                                int keys) {
    const fv_attention *a = &t->problem;
    int32_t column = first_key - mask_origin(a, tile->sequence) + lane_index() % 4 * 32 % keys;
    uint32_t word = mask_word(&a->mask, offset_of_row(&a->mask, tile, row), column);
    uint32_t columns = 0;
    FOR_UNROLLED (i, keys / 32)
        columns |= columns_in_word((uint32_t)shuffle((int32_t)word, (lane_index() & ~3) + i)) << 8 * i;
    return columns;
}

/* `keys` is a multiple of 32, up to 128; `masked` is the block's bit in its set. */
INLINE visibility find_visible(const fv_tiled *t, const fv_tile *tile, int32_t warp_row, int32_t first_key,
                               int keys, bool masked) {
    visibility visible;
    FOR_UNROLLED (r, 2) {
        tile_row row = find_row(t, tile, lane_row(warp_row, r));
        fv_interval seen = visible_keys(&t->problem, tile->sequence, row.query);
        visible.row[r] = columns_before(seen.end - first_key) & ~columns_before(seen.begin - first_key);
        if (masked) visible.row[r] &= columns_in_mask(t, tile, row, first_key, keys);
    }
    return visible;
}

/* Without chunks or row ranges, a tile's query i sees from begin + i to the lesser of end + i and
 * bound. Found once for a tile, this makes an edge block a few dozen instructions. */
typedef struct __attribute__((aligned(16))) {
    int32_t begin, end, bound;
    int32_t last_query; /* negative when the tile has no such band */
} sloped_band;

INLINE sloped_band find_band(const fv_attention *a, const fv_tile *tile) {
    int32_t position = query_position(a, tile->sequence, tile->query), bound = key_bound(a, tile->sequence);
    sloped_band band = {
        max_i32(position - a->window_left, -tile->queries), min_i32(position + a->window_right + 1, bound),
        bound,
        hides_keys_only_by(a, WINDOW_FEATURES | FEATURE_MASK | FEATURE_TREE_MASK | FEATURE_BLOCK_LISTS)
            ? tile->queries - 1
            : -1};
    return band;
}

INLINE visibility visible_in_band(const fv_tiling *tiling, sloped_band band, int32_t warp_row,
                                  int32_t first_key) {
    visibility visible;
    FOR_UNROLLED (r, 2) {
        int32_t query = min_i32(lane_row(warp_row, r) * tiling->pack_inverse >> 16, band.last_query);
        visible.row[r] = columns_before(min_i32(band.end + query, band.bound) - first_key) &
                         ~columns_before(band.begin + query - first_key);
    }
    return visible;
}

/* Sets the scores of hidden keys to -inf, whatever they were. */
INLINE void hide_keys(float *scores, int keys, visibility visible) {
    FOR_UNROLLED (r, 2)
        FOR_UNROLLED (j, keys / 4)
            if (!(visible.row[r] & 1u << j)) scores[j / 2 * 4 + 2 * r + j % 2] = -INFINITY;
}

#endif
