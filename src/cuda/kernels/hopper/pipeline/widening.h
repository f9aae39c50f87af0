/* 16-bit queries on an FP8 cache. The loaders bring K and V as they are stored, and a warpgroup of its own
 * widens each block once, for all consumers. A thread takes one key.
 *
 * K becomes Q's type. V becomes F16, which takes a quarter of the instructions that BF16 does. Both are
 * exact. The scales are left to the scores and the output, so they must be the same for a whole sequence. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_WIDENING_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_WIDENING_H

#include "cuda/kernels/hopper/pipeline/pipeline.h"
#include "cuda/tile/output.h"
#include "cuda/tile/scores.h"
#include "ptx/steering.h"

enum { WIDENING_WARPS = V_WIDENS ? 4 : 0, STORED_BYTES = V_WIDENS ? V_KEYS * PANEL_BYTES : 0 };

static_assert(!V_WIDENS || (V_KEYS == 32 * WIDENING_WARPS && V_DIM <= PANEL_BYTES && V_DIM_V <= PANEL_BYTES),
              "a stored key is one thread's row of one panel");

/* Chunk `chunk` of a stored row becomes two of the widened one. */
INLINE void widen_chunk(uint32_t block, uint32_t key, int chunk, const uint32_t *words, int to, int from) {
    FOR_UNROLLED (half, 2) {
        uint32_t x[4];
        FOR_UNROLLED (i, 4) x[i] = widen_pair(to, from, half_of(words[2 * half + i / 2], i % 2));
        store_shared_128(chunk_address(block + (uint32_t)(chunk / 4 * V_KEYS * PANEL_BYTES), key,
                                       (uint32_t)(chunk % 4 * 2 + half)),
                         x[0], x[1], x[2], x[3]);
    }
}

INLINE void widen_block(ring *stored, ring *widened, int channels, int to, int from) {
    enum { BURST = 4 }; /* chunks that are loaded together */
    uint32_t key = opaque((uint32_t)thread_index() % V_KEYS);
    await_full(stored);
    await_empty(widened);
    FOR_UNROLLED (burst, channels / 16 / BURST) {
        uint32_t words[BURST][4];
        FOR_UNROLLED (i, BURST)
            load_shared_128(words[i], chunk_address(ring_buffer(stored), key, (uint32_t)(burst * BURST + i)));
        FOR_UNROLLED (i, BURST) widen_chunk(ring_buffer(widened), key, burst * BURST + i, words[i], to, from);
    }
    fence_async_proxy();
    sync_warp();
    barrier_arrive_elected(full_barrier(widened));
    advance(widened);
    release(stored);
}

/* In the consumers' order, in which V is a block behind K. */
INLINE void run_widener(const job_board *board, operand_rings stored, operand_rings widened) {
    job_reader reader = read_jobs(board);
    bool owes_v = false;
    for (; open_job(&reader); close_job(&reader)) {
        NO_UNROLL for (int32_t left = count_bits(reader.visit); left > 0; left--, owes_v = true) {
            widen_block(&stored.k, &widened.k, V_DIM, V_Q_TYPE, V_K_TYPE);
            if (owes_v) widen_block(&stored.v, &widened.v, V_DIM_V, FOVEA_F16, V_V_TYPE);
        }
    }
    if (owes_v) widen_block(&stored.v, &widened.v, V_DIM_V, FOVEA_F16, V_V_TYPE);
}

/* finish_rows, with the scales of the tile's own sequence and head. */
INLINE row_targets finish_widened_rows(const fv_tiled *t, const fv_tile *tile, int32_t warp_row,
                                       const softmax_rows *rows) {
    float factor = factor_of_sequence(&t->problem, &t->problem.v_scale, tile);
    row_targets to = finish_rows(t, tile, warp_row, rows, find_rules(t, tile, warp_row).unit, 0);
    FOR_UNROLLED (r, 2) to.factor[r] *= factor;
    return to;
}

#endif
