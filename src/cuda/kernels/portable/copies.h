/* Copies of Q, K and V to shared memory. Eight lanes copy 128 consecutive bytes of a row. Dead keys and
 * channels past the last are not read, and arrive as zeros. */
#ifndef FOVEA_CUDA_KERNELS_PORTABLE_COPIES_H
#define FOVEA_CUDA_KERNELS_PORTABLE_COPIES_H

#include "cuda/kernels/portable/layout.h"
#include "ptx/memory.h"

/* `row` is the address of the lane's first chunk: an integer, as it points nowhere unless `wanted`. */
INLINE void copy_row(uint32_t to, const fv_view *view, uintptr_t row, bool wanted) {
    int32_t channels = view->shape[CHANNEL] - lane_index() % 8 * 16 / ELEMENT_BYTES;
    FOR_UNROLLED (line, KV_PITCH / 128) {
        int32_t channel = line * 128 / ELEMENT_BYTES;
        copy_async_16(to + 128 * line, (const void *)(row + 128 * (uintptr_t)line),
                      wanted && channel < channels);
    }
}

INLINE uintptr_t lane_address(const fv_view *view, int64_t offset) {
    return (uintptr_t)view->data + (uintptr_t)(offset * ELEMENT_BYTES + lane_index() % 8 * (int64_t)16);
}

/* For a Q of the same type as K. */
INLINE void copy_queries(const fv_tiled *t, const fv_tile *tile, uint32_t to) {
    const fv_view *q = &t->problem.q;
    NO_UNROLL for (int32_t row = thread_index() / 8; row < V_ROWS; row += V_THREADS / 8)
        copy_row(to + chunk_offset(row, lane_index() % 8, Q_PITCH), q,
                 lane_address(q, offset_of_row(q, tile, find_row(t, tile, row))), true);
}

INLINE int64_t shuffle_offset(int64_t offset, int32_t lane) {
    uint64_t low = (uint32_t)shuffle((int32_t)offset, lane),
             high = (uint32_t)shuffle((int32_t)(offset >> 32), lane);
    return (int64_t)(high << 32 | low);
}

/* The address of the same chunk, a multiple of 4 rows further down. */
INLINE uint32_t lower_row(uint32_t address, int rows) {
    return (address ^ rows % 8 * 16) + rows * KV_PITCH;
}

/* Each warp copies consecutive keys of a block. Unless they are all live and evenly spaced, each lane
 * finds one of them for the whole warp, so that every page size costs the same. */
INLINE void copy_block(const fv_attention *a, const job *j, bool values, int32_t block, uint32_t buffer) {
    enum { SHARE = V_KEYS / WARPS };
    const fv_view *view = values ? &a->v : &a->k;
    const int32_t *pages = values ? a->kv_seqs.v_pages : a->kv_seqs.k_pages;
    int32_t lane = lane_index(), row = thread_index() / 32 * SHARE, first_key = block * V_KEYS + row;
    uint32_t to = buffer + chunk_offset(row + lane / 8, lane % 8, KV_PITCH);
    fv_interval live = {j->live.begin - first_key, j->live.end - first_key};

    if (!pages && all_lanes(live.begin <= 0 && live.end >= SHARE)) {
        uintptr_t from = lane_address(view, (values ? j->v_start : j->k_start) +
                                                (first_key + lane / 8) * view->stride[TOKEN]);
        FOR_UNROLLED (i, SHARE / 4) {
            copy_row(lower_row(to, 4 * i), view, from, true);
            from += (uintptr_t)(view->stride[TOKEN] * 4 * ELEMENT_BYTES);
        }
        return;
    }
    int64_t offset = 0;
    if (lane % SHARE >= live.begin && lane % SHARE < live.end) {
        fv_place place = find_token(&a->kv_seqs, pages, j->tile.sequence.kv, first_key + lane % SHARE);
        offset = row_offset(view, place.entry, place.token, j->tile.kv_head);
    }
    FOR_UNROLLED (i, SHARE / 4) {
        int32_t key = lane / 8 + 4 * i;
        copy_row(lower_row(to, 4 * i), view, lane_address(view, shuffle_offset(offset, key)),
                 key >= live.begin && key < live.end);
    }
}

#endif
