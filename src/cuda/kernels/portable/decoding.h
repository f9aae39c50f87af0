/* Scaled caches, of every format: a thread block decodes each block of K and V on its way to shared memory.
 *
 * There a block has one form: F16 elements, which hold every 8-bit and 4-bit value exactly, and a float scale
 * for each key and group of channels. Multiplying the two would round, which the exponential magnifies, and
 * could leave F16's range. So the scales meet the products instead; see portable/scaled_products.h.
 *
 * The loads are not asynchronous, as rows may be aligned to as little as two bytes. A lane has all its pieces
 * in flight at once, and the other warps of the multiprocessor work meanwhile. */
#ifndef FOVEA_CUDA_KERNELS_PORTABLE_DECODING_H
#define FOVEA_CUDA_KERNELS_PORTABLE_DECODING_H

#include "cuda/kernels/ops/vec8.h"
#include "cuda/kernels/portable/bytes.h"
#include "cuda/kernels/portable/copies.h"
#include "cuda/shared/decoding.h"

/* K or V. Eight lanes take a row, each a piece of every line of LINE_CHANNELS. */
typedef struct {
    const fv_view *view, *row_scales;
    const fv_scale *scale;
    int first_piece; /* of a row in shared memory, and its first group among shared_state.scales */
    int lines;
} cache_operand;

enum { LINE_CHANNELS = 8 * PIECE_CHANNELS, LANE_KEYS = COPIED_KEYS / 4, MOST_PIECES = 8 };

static_assert(LANE_KEYS * V_DIM_V <= MOST_PIECES * LINE_CHANNELS, "a lane's pieces fit its registers");

INLINE cache_operand find_cache(const fv_attention *a, bool values) {
    cache_operand k = {&a->k, &a->k_row_scales, &a->k_scale, LATENT_BYTES / 32,
                       ceil_div(V_DIM, LINE_CHANNELS)};
    cache_operand v = {&a->v, &a->v_row_scales, &a->v_scale, 0, V_DIM_V / LINE_CHANNELS};
    return values ? v : k;
}

INLINE bool has_16_bits(cache_operand c) {
    return type_is_in(c.view->dtype, TYPES_16_BIT);
}

INLINE int32_t count_pieces(cache_operand c) {
    return c.view->shape[CHANNEL] / PIECE_CHANNELS;
}

/* The pieces that share a scale in shared memory. */
INLINE int32_t group_pieces(cache_operand c) {
    return has_16_bits(c) ? 1 : group_channels(c.view, c.row_scales) / PIECE_CHANNELS;
}

INLINE void store_piece(void *matrix, int pitch, int32_t row, int32_t piece, const uint32_t *pairs) {
    FOR_UNROLLED (i, 2)
        store_shared_128(shared_address(matrix) + chunk_offset(row, 2 * piece + i, pitch), pairs[4 * i],
                         pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]);
}

/* ---- Wider values, as F16 times a power of two ---- */

INLINE void load_wide_piece(float *x, const fv_view *view, int64_t row, int32_t piece) {
    FOR_UNROLLED (i, 2)
        load_vec8(vec8_type(view), view, row, piece * PIECE_CHANNELS + i * VEC8, x + i * VEC8);
}

INLINE float largest_in_piece(const float *x) {
    float largest = 0;
    FOR_UNROLLED (i, PIECE_CHANNELS) largest = fmaxf(largest, fabsf(x[i]));
    return largest;
}

INLINE void narrow_piece(uint32_t *pairs, const float *x, float unit) {
    float inverse = inverse_power(unit);
    FOR_UNROLLED (i, PIECE_CHANNELS / 2)
        pairs[i] = pack_pair(FOVEA_F16, x[2 * i] * inverse, x[2 * i + 1] * inverse);
}

/* A row of Q and q_v has one unit, so it is read twice: to find that, and to store it. */
INLINE void narrow_queries(const fv_tiled *t, const fv_tile *tile, shared_state *s) {
    const fv_attention *a = &t->problem;
    int32_t latent_pieces = V_LATENT ? a->dim_v / PIECE_CHANNELS : 0;
    NO_UNROLL for (int32_t row = thread_index() / 8; row < V_ROWS; row += V_THREADS / 8) {
        tile_row found = find_row(t, tile, row);
        float largest = 0;
        NO_UNROLL for (int stores = 0; stores < 2; stores++) {
            NO_UNROLL for (int32_t i = lane_index() % 8; i < latent_pieces + a->dim / PIECE_CHANNELS;
                           i += 8) {
                bool is_latent = i < latent_pieces;
                const fv_view *q = is_latent ? &a->q_v : &a->q;
                int32_t piece = is_latent ? i : i - latent_pieces;
                float x[PIECE_CHANNELS];
                uint32_t pairs[PIECE_CHANNELS / 2];
                load_wide_piece(x, q, offset_of_row(q, tile, found), piece);
                largest = fmaxf(largest, largest_in_piece(x));
                if (!stores) continue;
                narrow_piece(pairs, x, unit_for_f16(largest));
                store_piece(s->q, Q_PITCH, row, piece + (is_latent ? 0 : LATENT_BYTES / 32), pairs);
            }
            FOR_UNROLLED (i, 3) largest = fmaxf(largest, shuffle_xor_float(largest, 1 << i));
        }
        if (lane_index() % 8 == 0) s->row_factors[row] = unit_for_f16(largest);
    }
}

/* ---- A warp's keys ---- */

/* Each piece of a 16-bit row gets a unit as its scale. The lanes that have the same key divide its pieces. */
INLINE void decode_halves(shared_state *s, cache_operand c, fv_place place, int32_t head) {
    NO_UNROLL for (int32_t piece = lane_index() / COPIED_KEYS; piece < count_pieces(c);
                   piece += 32 / COPIED_KEYS) {
        float x[PIECE_CHANNELS] = {0};
        uint32_t pairs[PIECE_CHANNELS / 2];
        if (place.entry >= 0)
            load_wide_piece(x, c.view, row_offset(c.view, place.entry, place.token, head), piece);
        float unit = unit_for_f16(largest_in_piece(x));
        narrow_piece(pairs, x, unit);
        store_piece(s->ring, KV_PITCH, own_key(), c.first_piece + piece, pairs);
        s->scales[c.first_piece + piece][own_key()] = unit;
    }
}

/* Of the lane's i-th piece: which of the warp's keys it is in, and which of their pieces it is. */
INLINE int32_t key_of_piece(cache_operand c, int i) {
    return lane_index() / 8 + i / c.lines * 4;
}

INLINE int32_t number_of_piece(cache_operand c, int i) {
    return lane_index() % 8 + i % c.lines * 8;
}

INLINE int64_t bytes_of(const fv_view *view, int64_t elements) {
    return elements >> (byte_channels(view) - 1);
}

/* From the start of its row. A folded piece is the low or the high nibbles of 16 bytes. */
INLINE int64_t piece_byte(const fv_view *view, int32_t piece) {
    int64_t pair = view->layout == FOVEA_STRIDED ? 2 * PIECE_CHANNELS : view->stride[CHANNEL];
    int32_t second = view->layout == FOVEA_FOLDED_32 ? 0 : PIECE_CHANNELS;
    return bytes_of(view, (piece >> 1) * pair + (piece & 1) * second);
}

INLINE void fetch_8_bytes(int alignment, uint32_t *words, const uint8_t *from) {
    if (alignment == 8) {
        memcpy(words, __builtin_assume_aligned(from, 8), 8);
    } else if (alignment == 4) {
        FOR_UNROLLED (i, 2) words[i] = ((const uint32_t *)from)[i];
    } else {
        const uint16_t *halves = (const uint16_t *)from;
        FOR_UNROLLED (i, 2) words[i] = byte_permute(halves[2 * i], halves[2 * i + 1], 0x5410);
    }
}

/* `row` is the first byte of a live key. No load is under a branch, or each would wait for the one before: so
 * a short piece is read twice, and the last piece stands in for those past it. */
INLINE void fetch_pieces(int alignment, uint32_t words[][4], cache_operand c, int64_t row) {
    bool is_short = byte_channels(c.view) == 2 && c.view->layout == FOVEA_STRIDED;
    FOR_UNROLLED (i, LANE_KEYS * c.lines) {
        int32_t piece = min_i32(number_of_piece(c, i), count_pieces(c) - 1);
        const uint8_t *from =
            (const uint8_t *)c.view->data + piece_byte(c.view, piece) + shuffle_wide(row, key_of_piece(c, i));
        fetch_8_bytes(alignment, words[i], from);
        fetch_8_bytes(alignment, words[i] + 2, from + (is_short ? 0 : 8));
    }
}

/* `live` has a bit for each lane whose key is. For the other keys, a live one is read. */
INLINE void fetch_keys(uint32_t words[][4], cache_operand c, fv_place place, int32_t head, uint32_t live) {
    int64_t own = bytes_of(c.view, row_offset(c.view, place.entry, place.token, head));
    int64_t row = shuffle_wide(own, place.entry < 0 ? 31 - leading_zeros(live) : lane_index());
    int32_t alignment = piece_alignment(c.view);
    if (alignment == 8)
        fetch_pieces(8, words, c, row);
    else if (alignment == 4)
        fetch_pieces(4, words, c, row);
    else
        fetch_pieces(2, words, c, row);
}

INLINE void clear_dead_keys(uint32_t words[][4], cache_operand c, uint32_t live) {
    FOR_UNROLLED (i, LANE_KEYS * c.lines)
        FOR_UNROLLED (j, 4) words[i][j] = live >> key_of_piece(c, i) & 1 ? words[i][j] : 0;
}

/* A nibble becomes a byte of this type, which is this many times too small. */
INLINE int byte_type_of(int dtype) {
    return dtype == FOVEA_E2M1 ? FOVEA_E5M2 : type_is_in(dtype, TYPES_4_BIT) ? FOVEA_I8 : dtype;
}

INLINE float byte_factor_of(int dtype) {
    return dtype == FOVEA_E2M1 ? 0x1p14f : type_is_in(dtype, TYPES_4_BIT) ? 0x1p-4f : 1;
}

INLINE void nibbles_to_bytes(uint32_t *words, const fv_view *view) {
    if (view->layout == FOVEA_FOLDED_32) {
        FOR_UNROLLED (i, 4) words[i] <<= lane_index() % 2 ? 0 : 4;
    } else {
        const uint32_t packed[2] = {words[0], words[1]};
        FOR_UNROLLED (i, 4)
            words[i] = byte_permute(packed[i / 2] << 4, packed[i / 2], i % 2 ? 0x7362 : 0x5140);
    }
    /* Each channel is now in the high half of its byte. */
    uint32_t bias = view->dtype == FOVEA_I4_BIASED ? 0x80808080u : 0;
    FOR_UNROLLED (i, 4)
        words[i] = view->dtype == FOVEA_E2M1 ? (words[i] & 0x80808080u) | (words[i] >> 3 & 0x0e0e0e0eu)
                                             : (words[i] & 0xf0f0f0f0u) ^ bias;
}

INLINE void widen_pieces(int dtype, shared_state *s, cache_operand c, uint32_t words[][4]) {
    FOR_UNROLLED (i, LANE_KEYS * c.lines) {
        uint32_t pairs[PIECE_CHANNELS / 2];
        int32_t key = (int32_t)((uint32_t)thread_index() / 32) * COPIED_KEYS + key_of_piece(c, i);
        int32_t piece = c.first_piece + number_of_piece(c, i);
        widen_words(dtype, pairs, words[i], 4);
        if (piece < KV_PITCH / 32) store_piece(s->ring, KV_PITCH, key, piece, pairs);
    }
}

/* A dead key's scales may be NaN, and are zeros here. */
INLINE void decode_scales(shared_state *s, cache_operand c, fv_place place, const fv_tile *tile,
                          int32_t key) {
    bool live = place.entry >= 0;
    float common = live ? scale_at(c.scale, tile->index, key, tile->kv_head) : 0;
    int64_t row = row_offset(c.row_scales, place.entry, place.token, tile->kv_head);
    NO_UNROLL for (int32_t group = lane_index() / COPIED_KEYS; group < count_groups(c.row_scales);
                   group += 32 / COPIED_KEYS) s->scales[c.first_piece + group][own_key()] =
        live ? load_row_scale(c.row_scales, row, group) * common * byte_factor_of(c.view->dtype) : 0;
}

INLINE void decode_narrow(shared_state *s, cache_operand c, fv_place place, const fv_tile *tile,
                          int32_t key) {
    uint32_t words[MOST_PIECES][4] = {{0}};
    uint32_t live = ballot(place.entry >= 0);
    if (live) fetch_keys(words, c, place, tile->kv_head, live);
    decode_scales(s, c, place, tile, key);
    if (RARELY(~live)) clear_dead_keys(words, c, live);
    if (byte_channels(c.view) == 2) {
        FOR_UNROLLED (i, LANE_KEYS * c.lines) nibbles_to_bytes(words[i], c.view);
    }
    WITH_BYTE_TYPE(byte_type_of(c.view->dtype), widen_pieces, s, c, words);
}

/* Follows look_up_block with K's pages. */
INLINE void decode_block(const fv_attention *a, const job *j, copier *copies, shared_state *s, bool values,
                         int32_t block) {
    if (values && a->kv_seqs.v_pages != a->kv_seqs.k_pages)
        look_up_block(a, j, copies, a->kv_seqs.v_pages, block);
    cache_operand c = find_cache(a, values);
    if (has_16_bits(c))
        decode_halves(s, c, copies->place, j->tile.kv_head);
    else
        decode_narrow(s, c, copies->place, &j->tile, key_of_lane(copies, block));
}

#endif
