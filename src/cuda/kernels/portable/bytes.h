/* K and V of 8 bits. F16 holds every value of the 8-bit types, and is the cheapest to widen to, so the
 * products are in F16 whatever Q's type is.
 *
 * A matrix load moves pairs of bytes, which leaves the channels of a fragment out of order. For K, Q is
 * staged in the same order. For V, the output's columns are put right once, at the end of a tile. */
#ifndef FOVEA_CUDA_KERNELS_PORTABLE_BYTES_H
#define FOVEA_CUDA_KERNELS_PORTABLE_BYTES_H

#include "core/rules/element.h"
#include "cuda/kernels/portable/layout.h"
#include "cuda/tile/codes.h"
#include "cuda/tile/fragment.h"
#include "ptx/memory.h"

/* Keys that always share their scales. */
enum { SCALE_KEYS = 32 };

/* Sixteen channels of a row of Q as pairs: of BF16 if that is Q's type, else of F16. */
INLINE void load_query_pairs(uint32_t *pairs, const fv_view *q, int64_t row, int32_t channel) {
    FOR_UNROLLED (i, 8) pairs[i] = 0;
    if (channel >= q->shape[CHANNEL]) return;
    int64_t at = row + channel;
    if (dtype_bytes(q->dtype) == 2) {
        load_global_128(pairs, (const uint16_t *)q->data + at);
        if (channel + 8 < q->shape[CHANNEL]) load_global_128(pairs + 4, (const uint16_t *)q->data + at + 8);
    } else {
        uint32_t words[4];
        load_global_128(words, (const uint8_t *)q->data + at);
        WITH_BYTE_TYPE(q->dtype, widen_words, pairs, words, 4);
    }
}

/* Turns the BF16 row that 8 lanes hold into F16 times the power of two that is returned. That is exact
 * for all but elements 2^28 times smaller than the largest. */
INLINE float narrow_exponents(uint32_t *pairs, int count) {
    float largest = 0;
    FOR_UNROLLED (i, 2 * count) largest = fmaxf(largest, fabsf(unpack_pair(FOVEA_BF16, pairs[i / 2], i % 2)));
    FOR_UNROLLED (i, 3) largest = fmaxf(largest, shuffle_xor_float(largest, 1 << i));
    uint32_t exponent = (uint32_t)max_i32((int32_t)(float_bits(largest) >> 23) - 14, 1);
    float inverse = bits_float((254 - exponent) << 23);
    FOR_UNROLLED (i, count)
        pairs[i] = pack_pair(FOVEA_F16, unpack_pair(FOVEA_BF16, pairs[i], 0) * inverse,
                             unpack_pair(FOVEA_BF16, pairs[i], 1) * inverse);
    return bits_float(exponent << 23);
}

/* Stores Q as F16, and a factor for each row. A lane's word of K is four consecutive channels, of which
 * mma.sync takes the first pair from the first chunk of Q and the second from the next. */
INLINE void stage_queries(const fv_tiled *t, const fv_tile *tile, shared_state *s) {
    enum { SPANS = (V_DIM + 127) / 128 }; /* of 16 channels, for each of a row's 8 lanes */
    const fv_attention *a = &t->problem;
    int32_t column = lane_index() % 8;
    NO_UNROLL for (int32_t first = 0; first < V_ROWS; first += V_THREADS / 8) {
        int32_t row = first + thread_index() / 8;
        tile_row found = find_row(t, tile, row);
        uint32_t pairs[8 * SPANS];
        FOR_UNROLLED (i, SPANS)
            load_query_pairs(pairs + 8 * i, &a->q, offset_of_row(&a->q, tile, found), 128 * i + 16 * column);
        float factor = scale_at(&a->q_scale, tile->index, found.query, found.head);
        if (a->q.dtype == FOVEA_BF16) factor *= narrow_exponents(pairs, 8 * SPANS);
        if (column == 0) s->row_factors[row] = factor;
        FOR_UNROLLED (i, 2 * SPANS) {
            const uint32_t *x = pairs + i / 2 * 8 + i % 2;
            store_shared_128(shared_address(s->q) +
                                 chunk_offset(row, i / 2 * 16 + 2 * column + i % 2, Q_PITCH),
                             x[0], x[2], x[4], x[6]);
        }
    }
}

/* The one factor of K or V, if there is only one. A dead scale may be NaN, so neither this function
 * nor the next reads it. */
INLINE float scale_of_sequence(const fv_scale *scale, const job *j) {
    bool live = j->live.begin < j->live.end;
    return live && !scale->block ? scale_at(scale, j->tile.index, 0, j->tile.kv_head) : 1;
}

/* The factor of SCALE_KEYS keys; `whole` is scale_of_sequence. */
INLINE float scale_of_keys(const fv_scale *scale, const job *j, int32_t first_key, float whole) {
    if (!scale->block) return whole;
    bool live = max_i32(first_key, j->live.begin) < min_i32(first_key + SCALE_KEYS, j->live.end);
    return live ? scale_at(scale, j->tile.index, first_key, j->tile.kv_head) : 0;
}

/* Weights in F16 have no range to spare for V's scales, so the accumulators are kept in units of the
 * latest. A scale so far below the largest that they could overflow counts as zero. */
typedef struct {
    float unit, largest;
} value_units;

/* Makes `scale` the unit, and returns the factor for the accumulators; 0 if the scale counts as zero. */
INLINE float change_unit(value_units *units, float scale) {
    if (scale <= units->largest * 0x1p-60f) return 0;
    /* The first unit is 1, whose ratio to a subnormal scale would turn the zeros into NaN. */
    float factor = fminf(fmaxf(units->unit / scale, 0x1p-126f), 0x1p126f);
    units->unit = scale;
    units->largest = fmaxf(units->largest, scale);
    return factor;
}

/* Of every 16 columns, a lane has accumulated four consecutive ones: the even ones in its first
 * fragment and the odd ones in its second. This hands them to the lanes that tile/fragment.h names. */
INLINE void restore_columns(float *out) {
    int32_t lane = lane_index(), source = (lane & ~3) + lane % 4 / 2;
    FOR_UNROLLED (i, STORED_COLUMNS / 16 * 2) {
        float *x = out + i / 2 * 8 + i % 2 * 2; /* a row's columns 0 and 2; 1 and 3 are 4 further on */
        float held[4] = {x[0], x[4], x[1], x[5]};
        FOR_UNROLLED (k, 4) {
            float first = shuffle_float(held[k % 2], source + k / 2 * 2),
                  second = shuffle_float(held[k % 2 + 2], source + k / 2 * 2);
            x[k / 2 * 4 + k % 2] = lane % 2 ? second : first;
        }
    }
}

#endif
