/* Prefetching a decode's first keys. A thread block starts while the kernel before it is finishing, when
 * memory is mostly idle. It may not read its keys yet, but it may ask L2 for them. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_L2_PREFETCH_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_L2_PREFETCH_H

#include "core/rules/element.h"
#include "cuda/tile/key_blocks.h"
#include "ptx/memory.h"

enum { PREFETCHED_KEYS = 3 * V_KEYS }; /* about as much as L2 keeps for every multiprocessor */

INLINE void prefetch_key(const fv_attention *a, const fv_view *view, const int32_t *pages,
                         const fv_tile *tile, int32_t key) {
    int32_t bytes = dtype_bytes(V_UNPACKS ? view->dtype : V_K_TYPE);
    if (V_TOP_K && !view->shape[CHANNEL]) return;
    fv_place place = V_TOP_K ? find_key(a, pages, tile->sequence, key)
                             : find_token(&a->kv_seqs, pages, tile->sequence.kv, key);
    int64_t row = row_offset(view, place.entry, place.token, tile->kv_head);
    prefetch_to_l2((const uint8_t *)view->data + row * bytes, view->shape[CHANNEL] * bytes);
}

/* The consumers ask for the keys that a tile visits first. The tile may be speculative, and its list or the
 * page table out of date: the addresses are inside the tensors all the same. */
INLINE void prefetch_first_keys(const fv_attention *a, const fv_tile *tile) {
    int32_t end = min_i32(tile->blocks.end * V_KEYS, V_TOP_K ? INT32_MAX : tile->sequence.kv.length);
    int32_t begin = max_i32(tile->blocks.begin * V_KEYS, end - PREFETCHED_KEYS);
    NO_UNROLL for (int32_t at = end - 1 - (thread_index() - 128); at >= begin; at -= V_THREADS - 128) {
        int32_t key = V_TOP_K ? listed_key(&a->lists, list_of_tile(a, tile), at,
                                           visible_keys(a, tile->sequence, tile->query))
                              : at;
        if (V_TOP_K && key < 0) continue;
        prefetch_key(a, &a->k, a->kv_seqs.k_pages, tile, key);
        prefetch_key(a, &a->v, a->kv_seqs.v_pages, tile, key);
    }
}

#endif
