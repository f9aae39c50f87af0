/* Wide heads on an 8-bit cache. Shared memory has no room for a second copy of a block, so the gatherer lands
 * each line of 128 bytes in the first of the two panels that it will fill, and widens it in place. A lane
 * takes whole keys, so no other lane touches its rows.
 *
 * The row scales are multiplied into the elements, which leaves the consumers one product for all channels.
 * That rounds. In BF16 the exponential would magnify the error past the bound, so the products are in F16,
 * whose error is an eighth of that. Units make up for its range: a row of Q has one, and a block has that of
 * the largest scale which its tile has met so far. A scale 2^20 times smaller begins to lose bits. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_UNPACKING_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_UNPACKING_H

#include "core/rules/cache.h"
#include "cuda/kernels/hopper/pipeline/boxes.h"
#include "cuda/kernels/kernel.h"
#include "cuda/tile/codes.h"
#include "cuda/tile/fragment.h"
#include "ptx/barrier.h"

enum {
    LANE_KEYS = V_KEYS / 32, /* of a block: lane i has key i of every 32 */
    ROW_LINES = 4            /* of the widest stored row */
};

/* Latent caches are kept in no other type, and their kernels' code must be short. */
INLINE int unpacked_type(const fv_view *cache) {
    return V_LATENT ? (int)FOVEA_E4M3 : cache->dtype;
}

/* ---- Row scales ---- */

/* A word for each line of a key: one float, or a power of two for each 32 channels. */
typedef struct {
    uint32_t words[ROW_LINES];
} key_scales;

/* Nothing here waits for the load. A dead key's scales may be NaN, and are zeros. */
INLINE key_scales request_scales(const fv_view *view, int64_t row, bool is_live) {
    key_scales scales = {{is_live ? float_bits(1) : 0, 0, 0, 0}};
    if (!view->dtype || !is_live) return scales;
    if (count_groups(view) == 1)
        scales.words[0] = ((const uint32_t *)view->data)[row];
    else
        load_global_128(scales.words, (const uint8_t *)view->data + row * dtype_bytes(view->dtype));
    return scales;
}

INLINE uint32_t word_of_line(const fv_view *view, key_scales scales, int line) {
    uint32_t word = scales.words[0];
    FOR_UNROLLED (i, ROW_LINES) word = i == line && count_groups(view) > 1 ? scales.words[i] : word;
    return word;
}

/* Returns the unit of a block, which is no less than that of the block before. */
INLINE float raise_unit(float unit, int dtype, const fv_view *view, const key_scales *scales) {
    float largest = 0;
    if (view->dtype == FOVEA_E8M0) {
        int32_t code = 0;
        FOR_UNROLLED (i, LANE_KEYS * ROW_LINES * 4)
            code = max_i32(code, (int32_t)(scales[i / 16].words[i / 4 % 4] >> i % 4 * 8 & 0xff));
        largest = fmaxf(largest, e8m0_to_float((uint32_t)code));
    } else {
        FOR_UNROLLED (i, LANE_KEYS * ROW_LINES)
            largest = fmaxf(largest, fabsf(bits_float(scales[i / 4].words[i % 4])));
    }
    /* A scale becomes less than 2^15 over this, and an element is less than twice this, so their product is
     * finite. */
    float element = dtype == FOVEA_E5M2 ? 0x1p15f : 0x1p8f;
    return fmaxf(unit, unit_for_f16(element * bits_float((uint32_t)warp_max((int32_t)float_bits(largest)))));
}

INLINE uint32_t twice_as_f16(float x) {
    return pack_pair(FOVEA_F16, x, x);
}

/* A line's four scales over the unit. */
INLINE void find_factors(uint32_t *factors, const fv_view *view, uint32_t word, float inverse_unit) {
    if (view->dtype == FOVEA_E8M0) {
        FOR_UNROLLED (i, 4) factors[i] = twice_as_f16(e8m0_to_float(word >> 8 * i & 0xff) * inverse_unit);
    } else {
        FOR_UNROLLED (i, 4) factors[i] = twice_as_f16(bits_float(word) * inverse_unit);
    }
}

/* ---- Keys ---- */

/* Half of a key's line, whose first chunk is at `line`, as 16 words. */
INLINE void load_half_line(uint32_t *words, uint32_t line, int half) {
    FOR_UNROLLED (i, 4) load_shared_128(words + 4 * i, line ^ 16 * (4 * half + i));
}

/* Widens those words into the panel `half` further on, as F16 times any `factors`. Half 0 overwrites the
 * line, and so comes last. */
INLINE void store_half_line(int dtype, uint32_t line, int half, const uint32_t *words,
                            const uint32_t *factors) {
    FOR_UNROLLED (chunk, 8) {
        uint32_t x[4];
        widen_words(dtype, x, words + 2 * chunk, 2);
        FOR_UNROLLED (i, factors ? 4 : 0) x[i] = multiply_pairs(x[i], factors[2 * half + chunk / 4]);
        store_shared_128((line ^ 16 * chunk) + half * V_KEYS * PANEL_BYTES, x[0], x[1], x[2], x[3]);
    }
}

INLINE void unpack_line(int dtype, uint32_t line, const uint32_t *factors) {
    FOR_UNROLLED (i, 2) {
        uint32_t words[16];
        load_half_line(words, line, 1 - i);
        store_half_line(dtype, line, 1 - i, words, factors);
    }
}

/* The rotary channels of latent attention, which have no row scales and take Q's type. */
INLINE void widen_rotary(uint32_t block) {
    NO_UNROLL for (uint32_t key = (uint32_t)lane_index(); key < V_KEYS; key += 32) {
        uint32_t line = chunk_address(block, key, 0), words[16], x[4];
        load_half_line(words, line, 0);
        FOR_UNROLLED (chunk, 8) {
            FOR_UNROLLED (i, 4)
                x[i] = widen_pair(V_Q_TYPE, FOVEA_E4M3, half_of(words[2 * chunk + i / 2], i % 2));
            store_shared_128(line ^ 16 * chunk, x[0], x[1], x[2], x[3]);
        }
    }
}

/* `lines` lines of each key, from its `first_line`. The loop has one line's code, as a short call spends
 * longer in fetching code than in running it. */
INLINE void unpack_block(int dtype, uint32_t buffer, int32_t first_line, int lines, const fv_view *view,
                         const key_scales *scales, float unit) {
    NO_UNROLL for (int32_t line = 0; line < lines; line++) {
        NO_UNROLL for (int32_t i = 0; i < LANE_KEYS; i++) {
            uint32_t word = 0, factors[4];
            FOR_UNROLLED (key, LANE_KEYS)
                if (key == i) word = word_of_line(view, scales[key], first_line + line);
            find_factors(factors, view, word, inverse_power(unit));
            uint32_t at = chunk_address(buffer, (uint32_t)lane_index(), 0) +
                          (uint32_t)(2 * line * V_KEYS + 32 * i) * PANEL_BYTES;
            WITH_BYTE_TYPE(dtype, unpack_line, at, factors);
        }
    }
}

/* ---- Queries ---- */

/* Turns a lane's row r of BF16 into F16, with the rest of its quad, and returns the row's unit. The row has
 * `count` panels from `first`. A row of an ordinary size keeps the unit 1, and all the digits of elements
 * down to 2^-17. */
INLINE float narrow_query(uint32_t first, int count, int32_t warp_row, int r) {
    uint32_t own = chunk_address(first, (uint32_t)lane_row(warp_row, r), (uint32_t)lane_column());
    uint32_t end = own + (uint32_t)count * V_ROWS * PANEL_BYTES, words[8];
    float largest = 0;
    NO_UNROLL for (uint32_t at = own; at < end; at += V_ROWS * PANEL_BYTES) {
        FOR_UNROLLED (i, 2) load_shared_128(words + 4 * i, at ^ 16 * i);
        FOR_UNROLLED (i, 16) largest = fmaxf(largest, fabsf(unpack_pair(FOVEA_BF16, words[i / 2], i % 2)));
    }
    largest = quad_max(largest);
    bool fits = largest == 0 || (largest >= 0x1p-6f && largest < 0x1p15f);
    float unit = fits ? 1 : unit_for_f16(largest), inverse = inverse_power(unit);
    NO_UNROLL for (uint32_t at = own; at < end; at += V_ROWS * PANEL_BYTES) {
        FOR_UNROLLED (i, 2) load_shared_128(words + 4 * i, at ^ 16 * i);
        FOR_UNROLLED (i, 8)
            words[i] = pack_pair(FOVEA_F16, unpack_pair(FOVEA_BF16, words[i], 0) * inverse,
                                 unpack_pair(FOVEA_BF16, words[i], 1) * inverse);
        FOR_UNROLLED (i, 2)
            store_shared_128(at ^ 16 * i, words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
    }
    return unit;
}

#endif
