/* Runs after a step kernel that has split keys, with the same grid. The thread blocks of a strip divide its
 * pieces among them, and a few lanes divide the splits of a piece. So all partial results are loaded at once.
 */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/direct/pieces.h"

enum { LANE_SPLITS = 4 };

static_assert(MOST_STEP_SPLITS <= 32 * LANE_SPLITS, "a warp holds all splits of a piece");

/* Every `stride`-th split from `first`. */
INLINE piece load_splits(const fv_direct *p, const run *own, int32_t row, int32_t channel, int32_t first,
                         int32_t stride) {
    piece parts[LANE_SPLITS], whole = empty_piece();
    FOR_UNROLLED (i, LANE_SPLITS) {
        int32_t split = first + i * stride;
        int32_t at = (first_split_block(p, own) + split * split_pitch(p)) * p->work.partial_rows + row;
        parts[i] = empty_piece();
        if (split >= own->splits) continue;
        parts[i].statistics = p->partial_statistics[at];
        load_global_128(parts[i].sums[0], p->partial_out + at * p->problem.dim_v + channel);
    }
    add_pieces(&whole, parts, LANE_SPLITS, LANE_SPLITS);
    return whole;
}

INLINE void add_other_lane(piece *whole, int32_t distance) {
    piece other = {{shuffle_xor_float(whole->statistics.reference, distance),
                    shuffle_xor_float(whole->statistics.sum, distance)},
                   {{0}}};
    FOR_UNROLLED (c, 4) other.sums[0][c] = shuffle_xor(whole->sums[0][c], distance);
    add_pieces(whole, &other, 1, 1);
}

INLINE void combine_strip(const fv_direct *p, const run *own, int32_t first_row) {
    int32_t shift = 32 - leading_zeros((uint32_t)(own->splits - 1) / LANE_SPLITS), lanes = 1 << shift;
    int32_t row_pieces = p->problem.dim_v / 4,
            pieces = min_i32(own->rows - first_row, STRIP_ROWS) * row_pieces;
    NO_UNROLL for (int32_t thread = own->split * V_THREADS + thread_index(); (thread & -32) >> shift < pieces;
                   thread += own->splits * V_THREADS) {
        int32_t number = min_i32(thread >> shift, pieces - 1), row = number / row_pieces;
        int32_t channel = 4 * (number - row * row_pieces), own_lane = thread & (lanes - 1);
        tile_row target = find_run_row(p, own, first_row + row);
        await_earlier_kernels();
        piece whole = load_splits(p, own, row, channel, own_lane, lanes);
        NO_UNROLL for (int32_t distance = 1; distance < lanes; distance *= 2)
            add_other_lane(&whole, distance);
        if (own_lane == 0 && thread >> shift < pieces)
            store_piece(p, own, target, channel, &whole, p->problem.out.dtype);
    }
}

KERNEL(fv_direct, p) {
    /* The step kernel let this one start only after everything before it had finished. Only its partial
     * results need waiting for. */
    release_later_kernels();
    run own = find_run(p, true);
    if (own.splits > 1 && own.part * STRIP_ROWS < own.rows) combine_strip(p, &own, own.part * STRIP_ROWS);
    await_earlier_kernels(); /* what follows in the stream waits for this kernel alone */
}
