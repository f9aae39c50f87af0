/* A warp's two matrix products on a block that portable/decoding.h has left in shared memory. `key` is the
 * warp's first in the block. */
#ifndef FOVEA_CUDA_KERNELS_PORTABLE_SCALED_PRODUCTS_H
#define FOVEA_CUDA_KERNELS_PORTABLE_SCALED_PRODUCTS_H

#include "cuda/kernels/portable/decoding.h"
#include "cuda/kernels/portable/products.h"

static_assert(STRIPS == 1 && MMA_TYPE == (int)FOVEA_F16, "a warp has 16 rows of F16");

/* A group's scale for the key of register i. */
INLINE float scale_of_register(const float *scales, int32_t key, int i) {
    return ((const float *)__builtin_assume_aligned(scales + key + lane_column(), 8))[column_of(i)];
}

/* Queries of 32 bits take a second product, with what their rounding to F16 has left out. */
typedef struct {
    const fv_view *view; /* q or q_v */
    int64_t rows[2];
    float inverse_units[2];
} query_remainders;

/* Such queries are rare on a GPU, so their remainders have no room in shared memory. */
INLINE void load_remainders(uint32_t *a, const query_remainders *q, int32_t piece) {
    FOR_UNROLLED (i, 4) {
        int32_t channel = piece * PIECE_CHANNELS + i / 2 * 8 + lane_column();
        float x[2];
        FOR_UNROLLED (j, 2)
            x[j] = ((const float *)q->view->data)[q->rows[i % 2] + channel_offset(q->view, channel + j)] *
                   q->inverse_units[i % 2];
        uint32_t rounded = pack_pair(FOVEA_F16, x[0], x[1]);
        a[i] = pack_pair(FOVEA_F16, x[0] - unpack_pair(FOVEA_F16, rounded, 0),
                         x[1] - unpack_pair(FOVEA_F16, rounded, 1));
    }
}

/* Each group of channels is multiplied apart, and joins the scores with its keys' scales. Q is that in shared
 * memory, unless there are `remainders`. */
INLINE void add_scaled_keys(float *scores, const shared_state *s, cache_operand c, fragment_addresses at,
                            int32_t key, const query_remainders *remainders) {
    int32_t pieces = group_pieces(c), end = c.first_piece + count_pieces(c);
    NO_UNROLL for (int32_t group = c.first_piece, piece = c.first_piece; piece < end; group++) {
        strip_scores products = {0};
        NO_UNROLL for (int32_t group_end = piece + pieces; piece < group_end; piece++) {
            uint32_t a[4], b[4];
            if (remainders)
                load_remainders(a, remainders, piece - c.first_piece);
            else
                load_matrix_x4(a, slice_address(at.q, piece));
            FOR_UNROLLED (n, WARP_KEYS / 8) {
                if (n % 2 == 0) load_matrix_x4(b, slice_address(at.k, piece) + n * 8 * KV_PITCH);
                mma_16x8x16(FOVEA_F16, products + 4 * n, a, b[n % 2 * 2], b[n % 2 * 2 + 1]);
            }
        }
        FOR_UNROLLED (i, WARP_KEYS / 2)
            scores[i] = fmaf(products[i], scale_of_register(s->scales[group], key, i), scores[i]);
    }
}

/* The weights times one group's scales, as F16 times a unit for each row. */
typedef struct {
    uint32_t pairs[WARP_KEYS / 4];
    float units[2];
} scaled_weights;

INLINE void scale_weights(scaled_weights *to, const uint32_t *weights, const float *scales, int32_t key) {
    float x[WARP_KEYS / 2], largest[2] = {0, 0};
    FOR_UNROLLED (i, WARP_KEYS / 2) {
        x[i] = bits_float(weights[i]) * scale_of_register(scales, key, i);
        largest[row_of(i)] = fmaxf(largest[row_of(i)], fabsf(x[i]));
    }
    FOR_UNROLLED (r, 2) to->units[r] = unit_for_f16(quad_max(largest[r]));
    FOR_UNROLLED (i, WARP_KEYS / 4) {
        float inverse = inverse_power(to->units[i % 2]);
        to->pairs[i] = pack_pair(FOVEA_F16, x[2 * i] * inverse, x[2 * i + 1] * inverse);
    }
}

/* For the warp's columns, from `column`. */
INLINE void add_scaled_values(float *out, const uint32_t *weights, const shared_state *s, cache_operand c,
                              fragment_addresses at, int32_t key, int32_t column) {
    int32_t pieces = group_pieces(c), first = column / PIECE_CHANNELS;
    int32_t group = first / pieces, group_end = first; /* the next group, and the piece that needs it */
    scaled_weights scaled = {{0}, {0, 0}};
    FOR_UNROLLED (n, WARP_COLUMNS / PIECE_CHANNELS) {
        if (column + n * PIECE_CHANNELS >= c.view->shape[CHANNEL]) break;
        if (first + n == group_end) {
            scale_weights(&scaled, weights, s->scales[group], key);
            group_end = ++group * pieces;
        }
        float products[8] = {0};
        FOR_UNROLLED (step, WARP_KEYS / 16) {
            uint32_t b[4];
            load_matrix_x4_transposed(b, slice_address(at.v, n) + step * 16 * KV_PITCH);
            FOR_UNROLLED (half, 2)
                mma_16x8x16(FOVEA_F16, products + 4 * half, scaled.pairs + 4 * step, b[2 * half],
                            b[2 * half + 1]);
        }
        FOR_UNROLLED (i, 8) out[8 * n + i] = fmaf(products[i], scaled.units[row_of(i)], out[8 * n + i]);
    }
}

#endif
