/* Copies of Q, K and V to shared memory. Eight lanes copy 128 consecutive bytes of a row. Dead keys and
 * channels past the last are not read, and arrive as zeros. */
#ifndef FOVEA_CUDA_KERNELS_PORTABLE_COPIES_H
#define FOVEA_CUDA_KERNELS_PORTABLE_COPIES_H

#include "cuda/kernels/portable/layout.h"
#include "cuda/tile/fragment.h"
#include "ptx/memory.h"

/* A row of K or Q, or with `values` one of V or q_v. `row` is the address of the lane's first chunk: an
 * integer, as it points nowhere unless `wanted`. */
INLINE void copy_row(uint32_t to, const fv_view *view, bool values, uintptr_t row, bool wanted) {
    int32_t channels = view->shape[CHANNEL] - lane_index() % 8 * 16 / ELEMENT_BYTES;
    FOR_UNROLLED (line, (values ? V_DIM_V : V_DIM) * ELEMENT_BYTES / 128) {
        int32_t channel = line * 128 / ELEMENT_BYTES;
        copy_async_16(to + (values ? 0 : LATENT_BYTES) + 128 * line,
                      (const void *)(row + 128 * (uintptr_t)line), wanted && channel < channels);
    }
}

INLINE uintptr_t lane_address(const fv_view *view, int64_t offset) {
    return (uintptr_t)view->data + (uintptr_t)(offset * ELEMENT_BYTES + lane_index() % 8 * (int64_t)16);
}

/* For a Q of the same type as K. */
INLINE void copy_queries(const fv_tiled *t, const fv_tile *tile, uint32_t to) {
    NO_UNROLL for (int32_t row = thread_index() / 8; row < V_ROWS; row += V_THREADS / 8) {
        FOR_UNROLLED (i, 1 + V_LATENT) {
            const fv_view *q = i ? &t->problem.q_v : &t->problem.q;
            copy_row(to + chunk_offset(row, lane_index() % 8, Q_PITCH), q, i,
                     lane_address(q, offset_of_row(q, tile, find_row(t, tile, row))), true);
        }
    }
}

/* The address of the same chunk, a multiple of 4 rows further down. */
INLINE uint32_t lower_row(uint32_t address, int rows) {
    return (address ^ rows % 8 * 16) + rows * KV_PITCH;
}

/* Each warp copies this many consecutive keys of a block, four at a time. */
enum { COPIED_KEYS = V_KEYS / WARPS };

/* A lane's part in copying the blocks of a tile. */
typedef struct {
    uint32_t to;       /* its first chunk, in the ring's first buffer */
    uintptr_t from[2]; /* that chunk of K and of V in block 0, when there are no pages */
    fv_place place;    /* of one key of the latest block that was looked up; entry -1 if it is dead */
    int32_t listed;    /* that key, in top-k attention */
} copier;

INLINE copier start_copies(const fv_attention *a, const fv_tile *tile, uint32_t ring) {
    int32_t lane = lane_index(), key = thread_index() / 32 * COPIED_KEYS + lane / 8;
    copier c = {kept(ring + chunk_offset(key, lane % 8, KV_PITCH)), {0, 0}, {0, 0}, 0};
    FOR_UNROLLED (i, 2) {
        const fv_view *view = i ? &a->v : &a->k;
        int64_t offset =
            row_offset(view, tile->sequence.kv.entry, tile->sequence.kv.first + key, tile->kv_head);
        c.from[i] = (uintptr_t)shuffle_wide((int64_t)lane_address(view, offset), lane); /* see kept */
    }
    return c;
}

/* For a block whose keys are all live, and evenly spaced. */
INLINE void copy_plain_block(const fv_attention *a, const copier *c, bool values, int32_t block,
                             uint32_t buffer) {
    const fv_view *view = values ? &a->v : &a->k;
    uintptr_t pitch = (uintptr_t)view->stride[TOKEN] * ELEMENT_BYTES;
    uintptr_t from = c->from[values] + (uint32_t)block * (V_KEYS * pitch);
    FOR_UNROLLED (i, COPIED_KEYS / 4)
        copy_row(lower_row(c->to + buffer, 4 * i), view, values, from + 4 * pitch * (uintptr_t)i, true);
}

/* The row of a block that the lane looks up, and the key that is there. */
INLINE int32_t own_key(void) {
    return (int32_t)((uint32_t)thread_index() / 32) * COPIED_KEYS + lane_index() % COPIED_KEYS;
}

INLINE int32_t key_of_lane(const copier *c, int32_t block) {
    return V_TOP_K ? c->listed : block * V_KEYS + own_key();
}

/* In any other block, each lane finds one key for the whole warp, so every page size costs the same. */
INLINE void look_up_block(const fv_attention *a, const job *j, copier *c, const int32_t *pages,
                          int32_t block) {
    int32_t key = key_of_lane(c, block);
    c->place.entry = -1;
    if (key >= j->live.begin && key < j->live.end)
        c->place = V_TOP_K ? find_key(a, pages, j->tile.sequence, key)
                           : find_token(&a->kv_seqs, pages, j->tile.sequence.kv, key);
}

/* Follows look_up_block with K's pages. */
INLINE void copy_found_block(const fv_attention *a, const job *j, copier *c, bool values, int32_t block,
                             uint32_t buffer) {
    const fv_view *view = values ? &a->v : &a->k;
    if (values && a->kv_seqs.v_pages != a->kv_seqs.k_pages) look_up_block(a, j, c, a->kv_seqs.v_pages, block);
    /* Strides are not negative, so the sign can mark a dead key. */
    int64_t own = c->place.entry < 0 ? -1 : row_offset(view, c->place.entry, c->place.token, j->tile.kv_head);
    FOR_UNROLLED (i, COPIED_KEYS / 4) {
        int64_t offset = shuffle_wide(own, lane_index() / 8 + 4 * i);
        copy_row(lower_row(c->to + buffer, 4 * i), view, values, lane_address(view, offset), offset >= 0);
    }
}

#endif
