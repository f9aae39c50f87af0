/* A head start for decoding. A thread block starts while the kernel before it is finishing, when memory
 * is mostly idle. It may not read its keys yet, but it may ask L2 for them. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_HEAD_START_H
#define FOVEA_CUDA_KERNELS_HOPPER_HEAD_START_H

#include "core/element.h"
#include "cuda/tile/walk.h"
#include "ptx/memory.h"

enum {
    LINE_BYTES = 128,
    PREFETCHED_KEYS = 2 * V_KEYS /* a few microseconds of a block's share of the bandwidth */
};

INLINE void prefetch_row(const fv_view *view, const fv_tile *tile, int32_t key) {
    int32_t bytes = dtype_bytes(V_K_TYPE);
    int64_t offset = row_offset(view, tile->sequence.kv.entry, tile->sequence.kv.first + key, tile->kv_head);
    NO_UNROLL for (int32_t at = 0; at < view->shape[CHANNEL] * bytes; at += LINE_BYTES)
        prefetch_to_l2((const uint8_t *)view->data + offset * bytes + at);
}

/* Under fv_tiling.head_start, the consumers ask for the keys that their first tile visits first. */
INLINE void prefetch_first_keys(const fv_tiled *t) {
    const fv_attention *a = &t->problem;
    fv_tile tile = find_tile(a, &t->tiling, &t->uniform, a->batch, first_item(t));
    int32_t end = min_i32(tile.blocks.end * V_KEYS, tile.sequence.kv.length);
    int32_t key = end - 1 - (thread_index() - 128);
    if (key >= max_i32(tile.blocks.begin * V_KEYS, end - PREFETCHED_KEYS))
        prefetch_row(&a->k, &tile, key), prefetch_row(&a->v, &tile, key);
}

#endif
