/* A warp's two matrix products, S = Q K and O += P V, on operands in shared memory. `dtype` is the
 * type of K or V, and a constant. */
#ifndef FOVEA_CUDA_KERNELS_PORTABLE_PRODUCTS_H
#define FOVEA_CUDA_KERNELS_PORTABLE_PRODUCTS_H

#include "cuda/kernels/portable/bytes.h"
#include "cuda/tile/floats.h"
#include "ptx/mma.h"

typedef float strip_scores[WARP_KEYS / 2];
typedef uint32_t strip_weights[WARP_KEYS / (V_FLOAT_WEIGHTS ? 2 : 4)];
typedef float strip_out[WARP_COLUMNS / 2];

/* The addresses that a lane gives to its first matrix loads; those of K and V are in the first buffer. */
typedef struct {
    uint32_t q, k, v;
} fragment_addresses;

/* For a warp that starts at `row` of the tile, `key` of a block and `column` of V. */
INLINE fragment_addresses address_fragments(const shared_state *s, int32_t row, int32_t key, int32_t column) {
    int32_t lane = lane_index();
    uint32_t q = shared_address(s->q), ring = shared_address(s->ring);
    uint32_t v = FLOATS ? key * KV_PITCH + first_float_value(KV_PITCH)
                        : chunk_offset(key + lane % 16, lane / 16, KV_PITCH);
    fragment_addresses at = {
        kept(q + chunk_offset(row + lane % 16, lane / 16, Q_PITCH)),
        kept(ring + chunk_offset(key + lane % 8 + lane / 16 * 8, lane / 8 % 2, KV_PITCH)),
        kept(ring + v + (uint32_t)column * ELEMENT_BYTES)};
    return at;
}

INLINE void multiply_keys(int dtype, strip_scores *scores, uint32_t q, uint32_t k) {
    enum { STEPS = BYTES ? 2 : 1 }; /* of 16 channels, in a slice of K */
    FOR_UNROLLED (strip, STRIPS)
        FOR_UNROLLED (i, WARP_KEYS / 2) scores[strip][i] = 0;

    FOR_UNROLLED (slice, KV_PITCH / 32) {
        uint32_t a[STEPS][STRIPS][4];
        FOR_UNROLLED (step, STEPS)
            FOR_UNROLLED (strip, STRIPS)
                load_matrix_x4(a[step][strip], slice_address(q, slice * STEPS + step) + strip * 16 * Q_PITCH);
        FOR_UNROLLED (n, WARP_KEYS / 16) {
            uint32_t words[4], widened[8];
            load_matrix_x4(words, slice_address(k, slice) + n * 16 * KV_PITCH);
            if (BYTES) widen_words(dtype, widened, words, 4);
            FOR_UNROLLED (step, STEPS)
                FOR_UNROLLED (half, 2) {
                    const uint32_t *b = BYTES ? widened + 4 * half + 2 * step : words + 2 * half;
                    FOR_UNROLLED (strip, STRIPS)
                        mma_16x8x16(MMA_TYPE, scores[strip] + 8 * n + 4 * half, a[step][strip], b[0], b[1]);
                }
        }
    }
}

/* The SCALE_KEYS keys from key `first` of the warp's. */
INLINE void multiply_values(int dtype, strip_out *out, strip_weights *weights, uint32_t v, int first) {
    enum { FRAGMENTS = BYTES ? 4 : 2 }; /* of 8 columns, in a slice of V */
    FOR_UNROLLED (step, SCALE_KEYS / 16)
        FOR_UNROLLED (slice, WARP_COLUMNS * ELEMENT_BYTES / 32) {
            int key = first + 16 * step;
            uint32_t words[4], widened[8];
            load_matrix_x4_transposed(words, slice_address(v, slice) + key * KV_PITCH);
            if (BYTES) { /* a word is two channels of two keys: pair the keys instead */
                FOR_UNROLLED (i, 4) words[i] = byte_permute(words[i], 0, 0x3120);
                widen_words(dtype, widened, words, 4);
            }
            FOR_UNROLLED (i, FRAGMENTS) {
                uint32_t b0 = BYTES ? widened[i / 2 * 4 + i % 2] : words[2 * i % 4];
                uint32_t b1 = BYTES ? widened[i / 2 * 4 + i % 2 + 2] : words[2 * i % 4 + 1];
                FOR_UNROLLED (strip, STRIPS)
                    mma_16x8x16(MMA_TYPE, out[strip] + 4 * (slice * FRAGMENTS + i), weights[strip] + key / 4,
                                b0, b1);
            }
        }
}

#endif
