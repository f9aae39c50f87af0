/* A head start for decoding. A thread block starts while the kernel before it is finishing, when memory
 * is mostly idle. It may not read its keys yet, but it may ask L2 for them. */
#ifndef FOVEA_CUDA_TILE_PREFETCH_H
#define FOVEA_CUDA_TILE_PREFETCH_H

#include "core/element.h"
#include "cuda/tile/walk.h"
#include "ptx/memory.h"

enum {
    LINE_BYTES = 128,
    PREFETCHED_BYTES = 128 << 10 /* by a thread block: a few microseconds of its share of the bandwidth */
};

INLINE int32_t row_bytes(const fv_view *view) {
    return view->shape[CHANNEL] * dtype_bytes(view->dtype);
}

/* How many keys prefetch_keys takes at most. */
INLINE int32_t prefetched_keys(const fv_attention *a) {
    return PREFETCHED_BYTES / (row_bytes(&a->k) + row_bytes(&a->v));
}

INLINE void prefetch_row(const fv_view *view, const fv_tile *tile, int32_t key) {
    int64_t offset = row_offset(view, tile->sequence.kv.entry, tile->sequence.kv.first + key, tile->kv_head);
    const uint8_t *row = (const uint8_t *)view->data + offset * dtype_bytes(view->dtype);
    NO_UNROLL for (int32_t at = 0; at < row_bytes(view); at += LINE_BYTES) prefetch_to_l2(row + at);
}

/* The keys that a tile visits first. `threads` threads share them, and this one is number `thread`. */
INLINE void prefetch_keys(const fv_tiled *t, const fv_tile *tile, int32_t thread, int32_t threads) {
    const fv_attention *a = &t->problem;
    if (a->kv_seqs.k_pages || keys_are_contiguous(&a->v) || !reads_keys_once(&t->tiling, tile->sequence))
        return;
    int32_t end = min_i32(tile->blocks.end * t->tiling.keys, tile->sequence.kv.length);
    int32_t begin = max_i32(tile->blocks.begin * t->tiling.keys, end - prefetched_keys(a));
    NO_UNROLL for (int32_t key = end - 1 - thread; key >= begin; key -= threads)
        prefetch_row(&a->k, tile, key),
        prefetch_row(&a->v, tile, key);
}

#endif
