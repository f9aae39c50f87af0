/* Merging what the warps of a block, and then the blocks of a strip, have summed. Both go in a fixed order,
 * which keeps the bits repeatable. */
#ifndef FOVEA_CUDA_KERNELS_DIRECT_PIECES_H
#define FOVEA_CUDA_KERNELS_DIRECT_PIECES_H

#include "cuda/kernels/direct/strip.h"
#include "cuda/tile/output.h"

enum {
    MOST_WARPS = V_THREADS / 32,
    /* Where few threads have many channels, a piece has several chunks of four. They share the weights of a
     * merge, which cost more than a chunk's products, and one wait for memory. */
    PIECE_CHUNKS = V_DIM > V_THREADS ? 4 : 1,
    ROW_PIECES = V_DIM / 4 / PIECE_CHUNKS,
    CHUNK_PITCH = 4 * ROW_PIECES,                /* in channels */
    MERGED_TOGETHER = PIECE_CHUNKS == 1 ? 16 : 8 /* partial results whose loads are in flight at once */
};

typedef struct {
    float out[STRIP_ROWS][V_DIM + 8]; /* the padding spreads rows over the banks */
    fv_statistics statistics[STRIP_ROWS];
} warp_result;

/* Some channels of a row, summed over some of its keys. */
typedef struct {
    fv_statistics statistics;
    uint32_t sums[PIECE_CHUNKS][4];
} piece;

INLINE piece empty_piece(void) {
    piece empty = {{-INFINITY, 0}, {{0}}};
    return empty;
}

/* Adds `count` parts, or `most` if that is fewer, which is a constant. */
INLINE void add_pieces(piece *whole, const piece *parts, int32_t count, int most) {
    float reference = whole->statistics.reference;
    FOR_UNROLLED (i, most) reference = fmaxf(reference, parts[i].statistics.reference);
    float decay = weight_below(whole->statistics.reference, reference);
    whole->statistics = (fv_statistics){reference, whole->statistics.sum * decay};
    FOR_UNROLLED (j, PIECE_CHUNKS)
        FOR_UNROLLED (c, 4) whole->sums[j][c] = float_bits(bits_float(whole->sums[j][c]) * decay);
    FOR_UNROLLED (i, most) {
        if (i % 4 == 0 && i >= count) break;
        float weight = weight_below(parts[i].statistics.reference, reference);
        whole->statistics.sum = fmaf(parts[i].statistics.sum, weight, whole->statistics.sum);
        FOR_UNROLLED (j, PIECE_CHUNKS)
            FOR_UNROLLED (c, 4)
                whole->sums[j][c] =
                    float_bits(fmaf(bits_float(parts[i].sums[j][c]), weight, bits_float(whole->sums[j][c])));
    }
}

/* Whether chunk `j` of the piece that starts at `channel` is within the row. */
INLINE bool has_chunk(const fv_direct *p, int32_t channel, int j) {
    return j == 0 || channel + j * CHUNK_PITCH < p->problem.dim_v;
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
        FOR_UNROLLED (j, PIECE_CHUNKS)
            load_shared_128(parts[i].sums[j],
                            shared_address(&results[i].out[row][channel + j * CHUNK_PITCH]));
    }
    piece whole = empty_piece();
    add_pieces(&whole, parts, thread_count() / 32, MOST_WARPS);
    return whole;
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
    float *sums = p->partial_out + at * p->problem.dim_v + channel;
    FOR_UNROLLED (j, PIECE_CHUNKS)
        store_if_128(has_chunk(p, channel, j), sums + j * CHUNK_PITCH, part->sums[j][0], part->sums[j][1],
                     part->sums[j][2], part->sums[j][3]);
}

INLINE piece merge_splits(const fv_direct *p, const run *own, int32_t row, int32_t channel, int32_t splits) {
    int32_t rows = split_pitch(p) * p->work.partial_rows,
            at = first_split_block(p, own) * p->work.partial_rows + row;
    const fv_statistics *statistics = p->partial_statistics + at;
    const float *sums = p->partial_out + at * p->problem.dim_v + channel;
    piece whole = empty_piece();
    NO_UNROLL for (int32_t first = 0; first < splits; first += MERGED_TOGETHER) {
        piece parts[MERGED_TOGETHER];
        FOR_UNROLLED (i, MERGED_TOGETHER) {
            parts[i] = empty_piece();
            if (i >= splits - first) continue;
            int32_t down = (first + i) * rows;
            parts[i].statistics = statistics[down];
            FOR_UNROLLED (j, PIECE_CHUNKS)
                if (has_chunk(p, channel, j))
                    load_global_128(parts[i].sums[j], sums + down * p->problem.dim_v + j * CHUNK_PITCH);
        }
        add_pieces(&whole, parts, splits - first, MERGED_TOGETHER);
    }
    return whole;
}

INLINE void store_piece(const fv_direct *p, const run *own, tile_row row, int32_t channel,
                        const piece *whole) {
    float factor = finish_row(&p->problem, &own->tile, row, whole->statistics, channel == 0);
    uint8_t *start = run_row_start(&p->out, own, row) + ELEMENT_BYTES * channel;
    FOR_UNROLLED (j, PIECE_CHUNKS) {
        float x[4];
        FOR_UNROLLED (c, 4) x[c] = bits_float(whole->sums[j][c]) * factor;
        uint8_t *to = start + ELEMENT_BYTES * j * CHUNK_PITCH;
        bool exists = has_chunk(p, channel, j);
        if (FLOATS)
            FOR_UNROLLED (i, 2)
                store_if_64(exists, to + 8 * i, float_bits(x[2 * i]), float_bits(x[2 * i + 1]));
        else
            store_if_64(exists, to, pack_pair(V_Q_TYPE, x[0], x[1]), pack_pair(V_Q_TYPE, x[2], x[3]));
    }
}

/* Merges the block's warps, or with `of_splits` the strip's blocks. A thread takes one piece at a time. */
INLINE void merge_rows(const fv_direct *p, const run *own, int32_t first_row, const warp_result *results,
                       int32_t splits, bool of_splits) {
    uint32_t end = (uint32_t)min_i32(own->rows - first_row, STRIP_ROWS) * ROW_PIECES;
    NO_UNROLL for (uint32_t i = (uint32_t)thread_index(); i < end; i += (uint32_t)thread_count()) {
        int32_t row = (int32_t)(i / ROW_PIECES), channel = (int32_t)(i % ROW_PIECES * 4);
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
