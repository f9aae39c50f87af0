/* Bringing rows of Q, d_out, K and V into shared memory, with zeros for the dead ones. One thread calls each
 * of these. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_BACKWARD_ROWS_H
#define FOVEA_CUDA_KERNELS_HOPPER_BACKWARD_ROWS_H

#include "cuda/kernels/hopper/pipeline/boxes.h"
#include "cuda/tile/backward/walk.h"
#include "ptx/bulk.h"

enum {
    GROUP_ROWS = 64, /* of a warpgroup's products; also the queries or keys of a step */
    Q_BYTES = TILE_BYTES(V_ROWS, V_DIM),
    D_OUT_BYTES = TILE_BYTES(V_ROWS, V_DIM_V),
    K_BYTES = TILE_BYTES(V_KEYS, V_DIM),
    V_BYTES = TILE_BYTES(V_KEYS, V_DIM_V)
};

static_assert(GROUP_ROWS == (int)QUERY_BLOCK, "a warpgroup meets one block of queries at a time");

/* The start of an fv_query_block. */
typedef struct {
    fv_row_terms terms;
    fv_dropout_row dropout[QUERY_BLOCK];
} block_header;

static_assert(offsetof(block_header, dropout) == offsetof(fv_query_block, dropout), "one copy brings both");

INLINE uint32_t header_bytes(const fv_attention *a) {
    return (uint32_t)(V_SCORED && has_dropout(a) ? sizeof(block_header) : sizeof(fv_row_terms));
}

INLINE void load_header(uint32_t to, uint32_t barrier, const fv_backward_tiled *t, const backward_tile *tile,
                        int32_t query, int32_t head) {
    bulk_load(to, block_of_query(t, tile->sequence, tile->index, head, query),
              header_bytes(&t->problem.forward), barrier, EVICT_NORMAL);
}

/* The box from token `first`, cut at its sequence's end. */
INLINE box_corner corner_in_span(const fv_map *map, fv_span span, int32_t first, int32_t head) {
    fv_place place = {span.entry, span.first + first};
    fv_interval wanted = {0, span.length - first};
    return find_corner(map, place, head, wanted);
}

INLINE void load_queries(uint32_t to, uint32_t barrier, const fv_map *map, int channels,
                         const backward_tile *tile, int32_t query, int32_t head, uint64_t policy) {
    load_box(to, barrier, map, make_layout(0, V_ROWS, channels, 2),
             corner_in_span(map, tile->sequence.q, query, head), policy);
}

INLINE void load_keys(uint32_t to, uint32_t barrier, const fv_attention *a, const fv_key_maps *maps,
                      int channels, const backward_tile *tile, int32_t key, uint64_t policy) {
    fv_sequence s = tile->sequence;
    fv_interval live = readable_keys(a, tile);
    bool cut_twice = live.begin > key && live.end < key + V_KEYS; /* a box cannot be, so go row by row */
    const fv_map *map = cut_twice ? &maps->rows : &maps->boxes;
    NO_UNROLL for (int32_t row = 0; row < (cut_twice ? V_KEYS : 1); row++) {
        fv_place place = {s.kv.entry, s.kv.first + key + row};
        fv_interval wanted = {live.begin - key, live.end - key};
        if (cut_twice) {
            wanted.end = wanted.begin <= row && row < wanted.end;
            wanted.begin = 0;
        }
        load_box(to + (uint32_t)row * PANEL_BYTES, barrier, map, make_layout(0, V_KEYS, channels, 2),
                 find_corner(map, place, tile->kv_head, wanted), policy);
    }
}

INLINE void prefetch_box(const fv_map *map, int channels, fv_span span, int32_t first, int32_t head) {
    prefetch_panels(map, channels, corner_in_span(map, span, first, head));
}

/* Asks L2 for the block from `first`, and perhaps for the rows that the tile holds. */
INLINE void prefetch_rows(const fv_hopper_backward *p, const backward_tile *tile, int32_t first, int32_t head,
                          bool with_tile) {
    if (with_tile || !HOLDS_KEYS) {
        prefetch_box(&p->k.boxes, V_DIM, tile->sequence.kv, HOLDS_KEYS ? tile->first : first, tile->kv_head);
        prefetch_box(&p->v.boxes, V_DIM_V, tile->sequence.kv, HOLDS_KEYS ? tile->first : first,
                     tile->kv_head);
    }
    if (with_tile || HOLDS_KEYS) {
        prefetch_box(&p->q, V_DIM, tile->sequence.q, HOLDS_KEYS ? first : tile->first, head);
        prefetch_box(&p->d_out, V_DIM_V, tile->sequence.q, HOLDS_KEYS ? first : tile->first, head);
    }
}

#endif
