/* 16-bit queries on an 8-bit cache. The loaders bring K and V as they are stored, and a warpgroup of its own
 * widens each block once, for all consumers. That is in place, as in pipeline/unpacking.h, and a thread takes
 * one line of one key.
 *
 * Both become F16, which is exact and takes a quarter of the instructions that BF16 does. Queries of BF16
 * follow them there. So one kernel serves every type. A tensor's scale is left to the scores or the output,
 * and must be the same for a whole sequence. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_WIDENING_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_WIDENING_H

#include "cuda/kernels/hopper/pipeline/pipeline.h"
#include "cuda/kernels/hopper/pipeline/row_scales.h"
#include "cuda/tile/output.h"
#include "cuda/tile/scores.h"
#include "ptx/steering.h"

enum { WIDENING_WARPS = V_WIDENS ? 4 : 0, LINE_HALVES = V_DIM > PANEL_BYTES / 2 ? 2 : 1 };

static_assert(!V_WIDENS || (V_KEYS * STORED_LINES == 32 * WIDENING_WARPS && V_DIM == V_DIM_V),
              "a block has a line for each thread");
static_assert(!V_ROW_SCALES || LINE_HALVES == 2, "a ninth chunk needs a second panel");

INLINE void widen_line(int dtype, uint32_t line, uint32_t lead) {
    /* Unrolled, both halves would be loaded at once, into more registers than there are. */
    NO_UNROLL for (int half = LINE_HALVES - 1; half >= 0; half--) {
        uint32_t words[20];
        load_half_line(words, line, half);
        if (V_ROW_SCALES) drop_lead(words, line, half, lead);
        store_half_line(dtype, line, half, words, NULL);
    }
}

INLINE void widen_block(int dtype, ring *widened, const key_notes *notes) {
    uint32_t thread = opaque((uint32_t)thread_index()), key = thread % V_KEYS;
    await_loaded(*widened);
    uint32_t at = line_address(ring_buffer(widened), thread / V_KEYS % STORED_LINES, key);
    uint32_t lead = V_ROW_SCALES ? notes[ring_stage(widened)].leads[key] : 0;
    WITH_BYTE_TYPE(dtype, widen_line, at, lead);
    pass_widened(widened);
    advance(widened);
}

INLINE void run_widener(const fv_attention *a, const job_board *board, operand_rings rings,
                        const key_notes *k_notes, const key_notes *v_notes) {
    job_reader reader = read_jobs(board);
    for (; open_job(&reader); close_job(&reader)) {
        NO_UNROLL for (int32_t left = count_bits(reader.visit); left > 0; left--) {
            widen_block(a->k.dtype, &rings.k, k_notes);
            widen_block(a->v.dtype, &rings.v, v_notes);
        }
    }
}

/* Makes F16 of a warp's rows of Q, and gives their units. The group's next turn orders that before its
 * product. */
INLINE void narrow_queries(const fv_attention *a, uint32_t q, int32_t warp_row, float *units) {
    units[0] = units[1] = 1;
    if (a->q.dtype == FOVEA_F16) return;
    FOR_UNROLLED (r, 2) units[r] = narrow_query(q, V_DIM / 64, warp_row, r);
    fence_async_proxy();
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
