/* A warp's two matrix products, on codes that it widens in registers. The cache is the left operand of both,
 * as that has 16 rows and the right one only 8 columns: a tile of 8 rows then wastes nothing.
 *
 * A lane takes the codes that lie together in a record, whichever channels the instruction expects of it. For
 * K, Q is staged in the same order. For V, the output's channels are put right once, at the end of a tile. An
 * element is a code's number within its span, which is its channel unless the span is folded. */
#ifndef FOVEA_CUDA_KERNELS_NARROW_PRODUCTS_H
#define FOVEA_CUDA_KERNELS_NARROW_PRODUCTS_H

#include "cuda/kernels/narrow/scales.h"
#include "ptx/mma.h"

/* Calls function(reader, ...) with a reader that is a constant. */
#define WITH_READER(reader, function, ...)               \
    if (!ONLY_NIBBLES && (reader) == READ_E4M3)          \
        function(READ_E4M3, __VA_ARGS__);                \
    else if (!ONLY_NIBBLES && (reader) == READ_I8)       \
        function(READ_I8, __VA_ARGS__);                  \
    else if (!ONLY_NIBBLES && (reader) == READ_E5M2)     \
        function(READ_E5M2, __VA_ARGS__);                \
    else if (!ONLY_NIBBLES && (reader) == READ_I8_SPANS) \
        function(READ_I8_SPANS, __VA_ARGS__);            \
    else if ((reader) == READ_I4)                        \
        function(READ_I4, __VA_ARGS__);                  \
    else if ((reader) == READ_I4_SPANS)                  \
        function(READ_I4_SPANS, __VA_ARGS__);            \
    else if ((reader) == READ_E2M1_SPANS)                \
        function(READ_E2M1_SPANS, __VA_ARGS__);          \
    else                                                 \
        function(READ_NVFP4, __VA_ARGS__);

/* The rows that a lane has in a fragment (tile/fragment.h). Each is also one right operand, of 8 rows. */
enum { LANE_ROWS = V_ROWS / 8 };

/* Q as F16: the four pairs that a lane has of each span of a row. */
typedef struct __attribute__((aligned(16))) {
    uint16_t halves[LANE_ROWS][SPANS][32][8];
} staged_queries;

/* Products on their way from the lanes that found them to those of a fragment. */
typedef struct __attribute__((aligned(16))) {
    uint32_t rows[V_ROWS]
                 [V_KEYS + 4]; /* in the order of place_of_key; the padding spreads them over the banks */
} turned_products;

/* Of each span and 8 rows, a lane has four elements of two rows: see channel_of_sum and row_of_sum. */
enum { SUMS = LANE_ROWS * SPANS * 8 };

/* A block of K or V in shared memory. */
typedef struct {
    const fv_records *records;
    int dtype;
    uint32_t own; /* the elements of the lane's key */
    const scale_table *table;
} coded_block;

/* 0 for a reader of nibbles. */
INLINE int byte_type_of(fv_reader reader) {
    return reader == READ_E4M3                            ? FOVEA_E4M3
           : reader == READ_E5M2                          ? FOVEA_E5M2
           : reader == READ_I8 || reader == READ_I8_SPANS ? FOVEA_I8
                                                          : 0;
}

INLINE uint32_t span_offset(fv_reader reader, const coded_block *block, int span) {
    int adjacent = byte_type_of(reader) ? SPAN_CHANNELS : SPAN_CHANNELS / 2;
    return (uint32_t)(span * (has_span_scales(reader) ? block->records->span_bytes : adjacent));
}

/* `scales` is a pair that only NVFP4 needs. */
INLINE void widen_nibbles(fv_reader reader, const coded_block *block, uint32_t *pairs, uint32_t word,
                          uint32_t scales) {
    if (reader == READ_I4 || reader == READ_I4_SPANS)
        widen_integer_nibbles(block->dtype, pairs, word);
    else
        widen_e2m1(pairs, word);
    if (reader == READ_NVFP4)
        FOR_UNROLLED (i, 4) pairs[i] = multiply_pairs(pairs[i], scales);
}

/* ---- Q K: a quad reads a key, a word each from every 16 bytes ---- */

/* Where a channel of a span belongs in the staged Q, among the halves of its row's quad. */
INLINE int32_t place_of_query(const fv_view *k, int32_t channel) {
    int32_t element = k->layout == FOVEA_FOLDED_32 ? channel % 16 * 2 + channel / 16 : channel;
    if (byte_channels(k) == 1) return element % 16 / 4 * 8 + element / 16 * 4 + element % 4;
    return element / 8 * 8 + element % 4 * 2 + element % 8 / 4;
}

INLINE uint32_t load_key_word(fv_reader reader, uint32_t address) {
    if (!has_span_scales(reader)) return load_shared_32(address);
    return byte_permute(load_shared_16(address), load_shared_16(address + 2), 0x5410);
}

/* The lane's four pairs of one span of a key. `scales` is the key's word of the table. */
INLINE void widen_key(fv_reader reader, const coded_block *k, uint32_t *pairs, uint32_t address,
                      uint32_t scales) {
    uint32_t words[2] = {load_key_word(reader, address), 0};
    if (!byte_type_of(reader)) {
        widen_nibbles(reader, k, pairs, words[0],
                      byte_permute(scales, 0, lane_index() & 2 ? 0x3232 : 0x1010));
        return;
    }
    words[1] = load_key_word(reader, address + 16);
    widen_words(byte_type_of(reader), pairs, words, 2);
}

/* Register 8 r + 2 n + j of `products` is key 8 n + lane / 4 with row 8 r + lane_column() + j. */
INLINE void multiply_keys(fv_reader reader, float *products, const staged_queries *q, const coded_block *k) {
    uint32_t keys[4], scales[4];
    FOR_UNROLLED (n, 4)
        keys[n] = (uint32_t)(shuffle((int32_t)k->own, 8 * n + lane_index() / 4) + lane_index() % 4 * 4);
    FOR_UNROLLED (i, 8 * LANE_ROWS) products[i] = 0;
    FOR_UNROLLED (span, SPANS) {
        /* Past the head's last span Q has zeros. The slot could hold a NaN of FP8 there, so that span is read
         * again. */
        uint32_t at =
            span_offset(reader, k, reader <= READ_E5M2 ? min_i32(span, k->records->spans - 1) : span);
        if (span == 0 || reader > READ_I4)
            load_shared_128(scales, shared_address(k->table->spans[span].words + lane_index() / 4 * 4));
        float of_span[8 * LANE_ROWS] = {0}, *sums = has_span_scales(reader) ? of_span : products;
        uint32_t pairs[4][4], b[LANE_ROWS][4];
        FOR_UNROLLED (r, LANE_ROWS) load_shared_128(b[r], shared_address(q->halves[r][span][lane_index()]));
        FOR_UNROLLED (n, 4) widen_key(reader, k, pairs[n], keys[n] + at, scales[n]);
        FOR_UNROLLED (i, 4) {
            int n = i % 2 * 2, pair = i / 2 * 2;
            uint32_t a[4] = {pairs[n][pair], pairs[n + 1][pair], pairs[n][pair + 1], pairs[n + 1][pair + 1]};
            FOR_UNROLLED (r, LANE_ROWS)
                mma_16x8x16(FOVEA_F16, sums + 8 * r + 2 * n, a, b[r][pair], b[r][pair + 1]);
        }
        if (!has_span_scales(reader)) continue;
        FOR_UNROLLED (i, 8 * LANE_ROWS)
            products[i] = fmaf(of_span[i], bits_float(scales[i % 8 / 2]), products[i]);
    }
    if (reader > READ_I4) return;
    FOR_UNROLLED (i, 8 * LANE_ROWS) products[i] *= bits_float(scales[i % 8 / 2]);
}

/* Makes a fragment of them. No lane may still be reading the memory that they pass through. */
INLINE void turn_products(float *scores, const float *products, turned_products *through) {
    FOR_UNROLLED (i, 2 * LANE_ROWS) {
        const float *x = products + i / 2 * 8 + i % 2;
        store_shared_128(
            shared_address(through->rows[i / 2 * 8 + lane_column() + i % 2] + lane_index() / 4 * 4),
            float_bits(x[0]), float_bits(x[2]), float_bits(x[4]), float_bits(x[6]));
    }
    sync_warp();
    uint32_t words[2][LANE_KEYS] = {{0}};
    FOR_UNROLLED (r, LANE_ROWS) load_lane_words(words[r], through->rows[lane_row(0, r)]);
    FOR_UNROLLED (i, V_KEYS / 2) scores[i] = float_for(words[row_of(i)], i);
}

/* ---- P V: a lane reads the keys of its own weights, and four elements of each span ---- */

INLINE int32_t row_of_sum(int i) {
    return i / (SPANS * 8) * 8 + lane_column() + i % 2;
}

INLINE int32_t channel_of_sum(const fv_view *v, int i) {
    int32_t element = lane_index() / 4 * 4 + i % 8 / 2;
    return i / 8 % SPANS * SPAN_CHANNELS +
           (v->layout == FOVEA_FOLDED_32 ? element / 2 + element % 2 * 16 : element);
}

/* `factors` are for the lane's rows of a fragment. */
INLINE void scale_sums(float *sums, const float *factors) {
    FOR_UNROLLED (i, 2 * LANE_ROWS) {
        float factor = shuffle_float(factors[i / 2], 4 * (lane_column() + i % 2));
        FOR_UNROLLED (j, SPANS * 4) sums[i / 2 * SPANS * 8 + 2 * j + i % 2] *= factor;
    }
}

/* A pair for each of the four elements: of the first key and of the second. */
INLINE void widen_values(fv_reader reader, const coded_block *v, uint32_t *pairs, uint32_t first,
                         uint32_t second, uint32_t scales) {
    uint32_t words[2];
    if (!byte_type_of(reader)) {
        widen_nibbles(reader, v, pairs, byte_permute(load_shared_16(first), load_shared_16(second), 0x5410),
                      scales);
        return;
    }
    if (has_span_scales(reader)) {
        FOR_UNROLLED (i, 2)
            words[i] = byte_permute(load_shared_16(first + 2 * i), load_shared_16(second + 2 * i), 0x5140);
    } else {
        uint32_t x = load_shared_32(first), y = load_shared_32(second);
        FOR_UNROLLED (i, 2) words[i] = byte_permute(x, y, i ? 0x7362 : 0x5140);
    }
    widen_words(byte_type_of(reader), pairs, words, 2);
}

/* `weights` are a fragment. Spans past the head's last give sums that mean nothing, and are never stored. */
INLINE void multiply_values(fv_reader reader, float *sums, const float *weights, const coded_block *v) {
    uint32_t keys[LANE_KEYS], scales[LANE_KEYS], b[V_KEYS / 4];
    FOR_UNROLLED (i, LANE_KEYS)
        keys[i] = (uint32_t)(shuffle((int32_t)v->own, i / 2 * 8 + lane_column() + i % 2) +
                             lane_index() / 4 * (byte_type_of(reader) ? 4 : 2));
    FOR_UNROLLED (span, SPANS) {
        if (span == 0 || reader > READ_I4) load_lane_words(scales, v->table->spans[span].words);
        if (span == 0 || has_span_scales(reader)) {
            float x[V_KEYS / 2];
            FOR_UNROLLED (i, V_KEYS / 2)
                x[i] = reader == READ_NVFP4 ? weights[i] : weights[i] * float_for(scales, i);
            FOR_UNROLLED (i, V_KEYS / 4) b[i] = pack_pair(FOVEA_F16, x[2 * i], x[2 * i + 1]);
        }
        uint32_t pairs[4][4], at = span_offset(reader, v, span);
        FOR_UNROLLED (n, 4)
            widen_values(reader, v, pairs[n], keys[2 * n] + at, keys[2 * n + 1] + at,
                         byte_permute(scales[n], scales[n + 4], lane_index() & 16 ? 0x7632 : 0x5410));
        FOR_UNROLLED (i, 4) {
            int n = i / 2 * 2, pair = i % 2 * 2;
            uint32_t a[4] = {pairs[n][pair], pairs[n][pair + 1], pairs[n + 1][pair], pairs[n + 1][pair + 1]};
            FOR_UNROLLED (r, LANE_ROWS)
                mma_16x8x16(FOVEA_F16, sums + (r * SPANS + span) * 8 + 2 * pair, a, b[2 * n + r],
                            b[2 * n + 2 + r]);
        }
    }
}

#endif
