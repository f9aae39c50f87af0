/* The unit in which the warps of a step kernel, and then its splits, are merged. Both go in a fixed order,
 * which keeps the bits repeatable. */
#ifndef FOVEA_CUDA_KERNELS_DIRECT_PIECES_H
#define FOVEA_CUDA_KERNELS_DIRECT_PIECES_H

#include "cuda/kernels/direct/run.h"
#include "cuda/tile/output.h"

enum {
    /* Where a thread has several chunks of four channels, they are one piece. They then share the weights of
     * a merge, which cost more than a chunk's products. */
    PIECE_CHUNKS = V_DIM > V_THREADS       ? 4
                   : V_DIM > V_THREADS / 4 ? 2
                                           : 1,
    ROW_PIECES = V_DIM / 4 / PIECE_CHUNKS,
    CHUNK_PITCH = 4 * ROW_PIECES /* in channels */
};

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

INLINE void store_piece(const fv_direct *p, const run *own, tile_row row, int32_t channel, const piece *whole,
                        int dtype) {
    float factor = plain_factor(p, whole->statistics);
    if (RARELY(p->problem.features & RESULT_FEATURES))
        factor = finish_row(&p->problem, &own->tile, row, whole->statistics, channel == 0);
    uint8_t *start = run_row_start(&p->out, own, row) + dtype_bytes(dtype) * channel;
    FOR_UNROLLED (j, PIECE_CHUNKS) {
        float x[4];
        FOR_UNROLLED (c, 4) x[c] = bits_float(whole->sums[j][c]) * factor;
        uint8_t *to = start + dtype_bytes(dtype) * j * CHUNK_PITCH;
        bool exists = has_chunk(p, channel, j);
        if (dtype == FOVEA_F32)
            FOR_UNROLLED (i, 2)
                store_if_64(exists, to + 8 * i, float_bits(x[2 * i]), float_bits(x[2 * i + 1]));
        else
            store_if_64(exists, to, pack_pair(dtype, x[0], x[1]), pack_pair(dtype, x[2], x[3]));
    }
}

#endif
