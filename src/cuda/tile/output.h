/* Finishing rows: the sink, the statistics, and conversion to the output's type. Every store is
 * predicated, because one divergent branch makes ptxas give up the uniform registers of the loop. */
#ifndef FOVEA_CUDA_TILE_OUTPUT_H
#define FOVEA_CUDA_TILE_OUTPUT_H

#include "core/rules/element.h"
#include "cuda/tile/rows.h"
#include "cuda/tile/softmax.h"
#include "ptx/memory.h"

/* exp(x - top), for top >= x; an empty row has both at -inf. */
INLINE float weight_below(float x, float top) {
    return x == top ? 1 : fast_exp2((x - top) * LOG2_E);
}

/* Ends a row's softmax once `s` covers all of its keys: adds the sink, and writes lse and row_max if
 * `store`. Returns the factor that turns the row's weighted sum of values into its output. */
INLINE float finish_row(const fv_attention *a, const fv_tile *tile, tile_row row, fv_statistics s,
                        bool store) {
    float top = s.reference, weight = 1, total = s.sum;
    fv_statistics reported = s;
    if (a->sinks) {
        float sink = a->sinks[row.head];
        top = fmaxf(top, sink);
        weight = weight_below(s.reference, top);
        total = fmaf(total, weight, weight_below(sink, top));
        fv_statistics all = {top, total};
        if (!(a->flags & FOVEA_LSE_WITHOUT_SINK)) reported = all;
    }
    if (a->lse.dtype)
        store_if_32(store, (float *)a->lse.data + offset_of_row(&a->lse, tile, row),
                    float_bits(fmaf(fast_log2(reported.sum), LN_2, reported.reference)));
    if (a->row_max.dtype)
        store_if_32(store, (float *)a->row_max.data + offset_of_row(&a->row_max, tile, row),
                    float_bits(isnan(s.sum) ? NAN : s.reference));
    float factor =
        weight * fast_reciprocal(total) * scale_at(&a->out_scale, tile->index, row.query, row.head);
    return s.sum == 0 ? 0 : factor;
}

/* The lane's two rows in memory, from the first column that the warp holds. */
typedef struct {
    uint8_t *start[2];
    int32_t columns[2]; /* how many to write; 0 for a row that is not stored */
    float factor[2];
    bool partial;
} row_targets;

/* Neighbouring lanes swap pairs, so that a quad writes a whole 32-byte sector at a time. */
INLINE void store_halves(const row_targets *to, const float *out, int columns, int dtype) {
    bool odd = lane_index() & 1;
    int32_t first = odd * 8 + (lane_index() & 2) * 2;
    FOR_UNROLLED (r, 2)
        FOR_UNROLLED (j, columns / 16) {
            const float *x = out + 8 * j + 2 * r;
            uint32_t left = pack_pair(dtype, x[0] * to->factor[r], x[1] * to->factor[r]);
            uint32_t right = pack_pair(dtype, x[4] * to->factor[r], x[5] * to->factor[r]);
            uint32_t got = shuffle_xor(odd ? left : right, 1);
            store_if_64(16 * j < to->columns[r] - first, to->start[r] + 2 * first + 32 * j, odd ? got : left,
                        odd ? right : got);
        }
}

INLINE void store_floats(const row_targets *to, const float *out, int columns) {
    FOR_UNROLLED (r, 2)
        FOR_UNROLLED (j, columns / 8) {
            const float *x = out + 4 * j + 2 * r;
            store_if_64(8 * j < to->columns[r] - lane_column(), to->start[r] + 4 * lane_column() + 32 * j,
                        float_bits(x[0] * to->factor[r]), float_bits(x[1] * to->factor[r]));
        }
}

/* `pitch` is the distance from one block of 32 channels to the next. */
INLINE void store_bytes(const row_targets *to, const float *out, int columns, int dtype, int64_t pitch) {
    FOR_UNROLLED (r, 2)
        FOR_UNROLLED (j, columns / 8) {
            const float *x = out + 4 * j + 2 * r;
            store_if_16(8 * j < to->columns[r] - lane_column(),
                        to->start[r] + lane_column() + j / 4 * pitch + j % 4 * 8,
                        pack_bytes(dtype, x[0] * to->factor[r], x[1] * to->factor[r]));
        }
}

/* Stores a warp's statistics and finds where its rows go, in the output or among the partial results.
 * This needs the sums but not yet the last product with V. The warp holds the columns from
 * `first_column`, a multiple of 32; references are in `unit`s. */
INLINE row_targets finish_rows(const fv_tiled *t, const fv_tile *tile, int32_t warp_row,
                               const softmax_rows *rows, float unit, int32_t first_column) {
    const fv_attention *a = &t->problem;
    row_targets to;
    to.partial = any_lane(tile->partial >= 0); /* the vote proves the branches uniform */
    FOR_UNROLLED (r, 2) {
        tile_row row = find_row(t, tile, lane_row(warp_row, r));
        fv_statistics s = {rows->reference[r] * unit, quad_sum(rows->sum[r])};
        bool leader = row.valid && first_column == 0 && lane_column() == 0;
        to.columns[r] = row.valid ? a->dim_v - first_column : 0;
        if (to.partial) {
            int64_t at =
                tile->partial + (t->distribution.kind == STREAM_K ? lane_row(warp_row, r)
                                                                  : (int64_t)row.query * a->heads + row.head);
            store_if_64(leader, t->partial_statistics + at, float_bits(s.reference), float_bits(s.sum));
            to.start[r] = (uint8_t *)(t->partial_out + at * t->partial_dim + first_column);
            to.factor[r] = 1;
        } else {
            int64_t at = offset_of_row(&a->out, tile, row) + channel_offset(&a->out, first_column);
            to.start[r] = (uint8_t *)a->out.data + at * t->out_bytes;
            to.factor[r] = finish_row(a, tile, row, s, leader);
        }
    }
    return to;
}

INLINE void store_rows(const fv_tiled *t, const row_targets *to, const float *out, int columns) {
    int dtype = to->partial ? (int)FOVEA_F32 : t->problem.out.dtype;
    int64_t pitch = channel_offset(&t->problem.out, 32);
    if (dtype == FOVEA_BF16)
        store_halves(to, out, columns, FOVEA_BF16);
    else if (dtype == FOVEA_F16)
        store_halves(to, out, columns, FOVEA_F16);
    else if (dtype == FOVEA_F32)
        store_floats(to, out, columns);
    else if (dtype == FOVEA_E4M3)
        store_bytes(to, out, columns, FOVEA_E4M3, pitch);
    else if (dtype == FOVEA_E5M2)
        store_bytes(to, out, columns, FOVEA_E5M2, pitch);
    else if (dtype == FOVEA_I8)
        store_bytes(to, out, columns, FOVEA_I8, pitch);
}

#endif
