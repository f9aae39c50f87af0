/* Merging what the warps of a step kernel's thread block have summed. */
#ifndef FOVEA_CUDA_KERNELS_DIRECT_WARPS_H
#define FOVEA_CUDA_KERNELS_DIRECT_WARPS_H

#include "cuda/kernels/direct/pieces.h"
#include "cuda/kernels/direct/strip.h"

enum { MOST_WARPS = V_THREADS / 32 };

typedef struct {
    float out[STRIP_ROWS][V_DIM + 8]; /* the padding spreads rows over the banks */
    fv_statistics statistics[STRIP_ROWS];
} warp_result;

INLINE void publish_strip(const strip *s, const fv_direct *p, const run *own, warp_result *result) {
    FOR_UNROLLED (r, 2) {
        if (s->row + 8 * r >= own->rows) break;
        fv_statistics statistics = strip_statistics(s, &p->problem, r);
        if (lane_column() == 0) result->statistics[lane_row(0, r)] = statistics;
        FOR_UNROLLED (i, V_DIM / 2)
            if (row_of(i) == r) result->out[lane_row(0, r)][lane_column() + column_of(i)] = s->x.out[i];
    }
}

INLINE piece merge_warps(const warp_result *results, int32_t row, int32_t channel) {
    piece parts[MOST_WARPS];
    FOR_UNROLLED (i, MOST_WARPS) {
        parts[i] = empty_piece();
        if (32 * i >= thread_count()) continue;
        parts[i].statistics = results[i].statistics[row];
        FOR_UNROLLED (j, PIECE_CHUNKS)
            load_shared_128(parts[i].sums[j],
                            shared_address(&results[i].out[row][channel + j * CHUNK_PITCH]));
    }
    piece whole = empty_piece();
    add_pieces(&whole, parts, thread_count() / 32, MOST_WARPS);
    return whole;
}

/* A thread takes one piece at a time. */
INLINE void merge_rows(const fv_direct *p, const run *own, int32_t first_row, const warp_result *results) {
    uint32_t end = (uint32_t)min_i32(own->rows - first_row, STRIP_ROWS) * ROW_PIECES;
    NO_UNROLL for (uint32_t i = (uint32_t)thread_index(); i < end; i += (uint32_t)thread_count()) {
        int32_t row = (int32_t)(i / ROW_PIECES), channel = (int32_t)(i % ROW_PIECES * 4);
        if (channel >= p->problem.dim_v) continue;
        piece whole = merge_warps(results, row, channel);
        if (own->splits == 1)
            store_piece(p, own, find_run_row(p, own, first_row + row), channel, &whole, V_Q_TYPE);
        else
            store_partial(p, row, channel, &whole);
    }
}

#endif
