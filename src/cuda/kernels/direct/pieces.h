/* Merging what the warps of a block, and then the blocks of a strip, have summed. Both go in a fixed order,
 * which keeps the bits repeatable. */
#ifndef FOVEA_CUDA_KERNELS_DIRECT_PIECES_H
#define FOVEA_CUDA_KERNELS_DIRECT_PIECES_H

#include "cuda/kernels/direct/strip.h"
#include "cuda/tile/output.h"

enum {
    MOST_WARPS = V_THREADS / 32,
    MERGED_TOGETHER = 16 /* partial results whose loads are in flight at once */
};

typedef struct {
    float out[STRIP_ROWS][V_DIM + 8]; /* the padding spreads rows over the banks */
    fv_statistics statistics[STRIP_ROWS];
} warp_result;

/* Four channels of a row, summed over some of its keys. */
typedef struct {
    fv_statistics statistics;
    uint32_t sums[4];
} piece;

INLINE piece empty_piece(void) {
    piece empty = {{-INFINITY, 0}, {0, 0, 0, 0}};
    return empty;
}

INLINE piece merge_pieces(const piece *parts, int count) {
    piece merged = empty_piece();
    fv_statistics *whole = &merged.statistics;
    FOR_UNROLLED (i, count) whole->reference = fmaxf(whole->reference, parts[i].statistics.reference);
    FOR_UNROLLED (i, count) {
        float weight = weight_below(parts[i].statistics.reference, whole->reference);
        whole->sum = fmaf(parts[i].statistics.sum, weight, whole->sum);
        FOR_UNROLLED (c, 4)
            merged.sums[c] =
                float_bits(fmaf(bits_float(parts[i].sums[c]), weight, bits_float(merged.sums[c])));
    }
    return merged;
}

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
        load_shared_128(parts[i].sums, shared_address(&results[i].out[row][channel]));
    }
    return merge_pieces(parts, MOST_WARPS);
}

/* From the thread block of one split to that of the next. */
INLINE int32_t split_pitch(const fv_direct *p) {
    return p->work.kv_heads.value * p->work.parts.value;
}

INLINE int32_t first_split_block(const fv_direct *p, const run *own) {
    return block_index() - own->split * split_pitch(p);
}

/* Partial results are [block, row, channel]. */
INLINE void store_partial(const fv_direct *p, int32_t row, int32_t channel, const piece *part) {
    int32_t at = block_index() * p->work.partial_rows + row;
    store_if_64(channel == 0, p->partial_statistics + at, float_bits(part->statistics.reference),
                float_bits(part->statistics.sum));
    store_if_128(true, p->partial_out + at * p->problem.dim_v + channel, part->sums[0], part->sums[1],
                 part->sums[2], part->sums[3]);
}

INLINE piece merge_splits(const fv_direct *p, const run *own, int32_t row, int32_t channel, int32_t splits) {
    int32_t rows = split_pitch(p) * p->work.partial_rows,
            at = first_split_block(p, own) * p->work.partial_rows + row;
    const fv_statistics *statistics = p->partial_statistics + at;
    const float *sums = p->partial_out + at * p->problem.dim_v + channel;
    piece parts[MERGED_TOGETHER + 1];
    parts[MERGED_TOGETHER] = empty_piece();
    NO_UNROLL for (int32_t first = 0; first < splits; first += MERGED_TOGETHER) {
        FOR_UNROLLED (i, MERGED_TOGETHER) {
            parts[i] = empty_piece();
            if (i >= splits - first) continue;
            int32_t down = (first + i) * rows;
            parts[i].statistics = statistics[down];
            load_global_128(parts[i].sums, sums + down * p->problem.dim_v);
        }
        parts[MERGED_TOGETHER] = merge_pieces(parts, MERGED_TOGETHER + 1);
    }
    return parts[MERGED_TOGETHER];
}

INLINE void store_piece(const fv_direct *p, const run *own, tile_row row, int32_t channel,
                        const piece *whole) {
    float x[4], factor = finish_row(&p->problem, &own->tile, row, whole->statistics, channel == 0);
    FOR_UNROLLED (c, 4) x[c] = bits_float(whole->sums[c]) * factor;
    uint8_t *to = run_row_start(&p->out, own, row) + ELEMENT_BYTES * channel;
    if (FLOATS)
        FOR_UNROLLED (i, 2) store_if_64(true, to + 8 * i, float_bits(x[2 * i]), float_bits(x[2 * i + 1]));
    else
        store_if_64(true, to, pack_pair(V_Q_TYPE, x[0], x[1]), pack_pair(V_Q_TYPE, x[2], x[3]));
}

/* Merges the block's warps, or with `of_splits` the strip's blocks. A thread takes one piece at a time. */
INLINE void merge_rows(const fv_direct *p, const run *own, int32_t first_row, const warp_result *results,
                       int32_t splits, bool of_splits) {
    uint32_t end = (uint32_t)min_i32(own->rows - first_row, STRIP_ROWS) * V_DIM;
    NO_UNROLL for (uint32_t i = 4 * (uint32_t)thread_index(); i < end; i += 4 * (uint32_t)thread_count()) {
        int32_t row = (int32_t)(i / V_DIM), channel = (int32_t)(i % V_DIM);
        if (channel >= p->problem.dim_v) continue;
        piece whole =
            of_splits ? merge_splits(p, own, row, channel, splits) : merge_warps(results, row, channel);
        if (of_splits || splits == 1)
            store_piece(p, own, find_run_row(p, own, first_row + row), channel, &whole);
        else
            store_partial(p, row, channel, &whole);
    }
}

#endif
