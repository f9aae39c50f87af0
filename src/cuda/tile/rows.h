/* The rows of a tile, and the size of its blocks of keys. */
#ifndef FOVEA_CUDA_TILE_ROWS_H
#define FOVEA_CUDA_TILE_ROWS_H

#include "cuda/shared/this_variant.h"
#include "cuda/shared/work.h"

/* One row of a tile. A row past the tile's end repeats the last query and head, so that it reads
 * valid memory and tests no block that the others would not; it is never stored. */
typedef struct {
    int32_t query, head;
    bool valid;
} tile_row;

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

/* A matrix kernel knows this as a constant, by which it divides several times faster. */
INLINE int32_t block_keys(const fv_tiled *t) {
    return V_KEYS ? V_KEYS : t->tiling.keys;
}

#endif
