/* Wide heads on an 8-bit cache. Shared memory has no room for a second copy of a block, so a loader lands
 * each line of 128 bytes in the first of the two panels that it will fill, and any scales in the second. A
 * warpgroup of its own then widens the block in place. A thread takes whole lines, so no other touches its
 * rows.
 *
 * The row scales are multiplied into the elements, which leaves the consumers one product for all channels.
 * That rounds. In BF16 the exponential would magnify the error past the bound, so the products are in F16,
 * whose error is an eighth of that. Units make up for its range: a row of Q has one, and a block has that of
 * the largest scale which its tile has met so far. A scale 2^20 times smaller begins to lose bits. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_UNPACKING_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_UNPACKING_H

#include "core/rules/cache.h"
#include "cuda/kernels/hopper/pipeline/boxes.h"
#include "cuda/kernels/hopper/pipeline/jobs.h"
#include "cuda/kernels/kernel.h"
#include "cuda/tile/codes.h"
#include "cuda/tile/fragment.h"

enum {
    LANE_KEYS = V_KEYS / 32, /* of a block: lane i has key i of every 32 */
    ROW_LINES = 4            /* of the widest stored row */
};

/* What the gatherers leave beside a block. */
enum { KEY_UNIT, VALUE_UNIT /* of V's first half, and then of its second */, UNITS = 3 };

typedef struct {
    uint32_t live[LANE_KEYS]; /* in top-k attention, a bit for each key that was read */
    float units[UNITS];       /* they stay 1 without row scales */
} block_notes;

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
    key_scales scales = {{0}};
    if (!is_live) return scales;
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

/* Where a key's line starts. */
INLINE uint32_t line_address(uint32_t buffer, uint32_t line, uint32_t key) {
    return chunk_address(buffer + 2 * line * V_KEYS * PANEL_BYTES, key, 0);
}

/* A gatherer's `panels` are for `lines` lines of each key, from its `first_line`. */
INLINE void leave_scales(uint32_t panels, int32_t first_line, int lines, const fv_view *view,
                         const key_scales *scales) {
    FOR_UNROLLED (line, lines)
        FOR_UNROLLED (i, LANE_KEYS)
            store_shared_32(line_address(panels, line, (uint32_t)(32 * i + lane_index())) +
                                V_KEYS * PANEL_BYTES,
                            word_of_line(view, scales[i], first_line + line));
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
INLINE void widen_rotary(uint32_t line) {
    uint32_t words[16], x[4];
    load_half_line(words, line, 0);
    FOR_UNROLLED (chunk, 8) {
        FOR_UNROLLED (i, 4) x[i] = widen_pair(V_Q_TYPE, FOVEA_E4M3, half_of(words[2 * chunk + i / 2], i % 2));
        store_shared_128(line ^ 16 * chunk, x[0], x[1], x[2], x[3]);
    }
}

INLINE void unpack_scaled_line(const fv_view *cache, const fv_view *row_scales, uint32_t line, float unit) {
    uint32_t word = row_scales->dtype ? load_shared_32(line + V_KEYS * PANEL_BYTES) : float_bits(1),
             factors[4];
    find_factors(factors, row_scales, word, inverse_power(unit));
    WITH_BYTE_TYPE(unpacked_type(cache), unpack_line, line, factors);
}

/* Waits for what the loader has brought to a ring that the consumers read through the wideners. */
INLINE void await_loaded(ring widened) {
    widened.detour = 0;
    await_full(&widened);
}

/* A warp has done its part of a buffer. */
INLINE void pass_widened(const ring *widened) {
    fence_async_proxy();
    sync_warp();
    barrier_arrive_elected(full_barrier(widened));
}

/* Four warps fill K's ring, and this many that of each half of V. */
enum { UNPACKING_WARPS = V_UNPACKS ? 4 : 0, HALF_UNPACKERS = 2 * LANE_KEYS };

INLINE void unpack_keys(const fv_attention *a, const ring *k, const block_notes *notes) {
    uint32_t thread = (uint32_t)thread_index() % 128;
    uint32_t line = line_address(ring_buffer(k), thread / V_KEYS, thread % V_KEYS);
    await_loaded(*k);
    if (!V_LATENT)
        unpack_scaled_line(&a->k, &a->k_row_scales, line, notes->units[KEY_UNIT]);
    else if (a->k.dtype == FOVEA_E4M3 && all_lanes(thread < V_KEYS))
        widen_rotary(line);
    pass_widened(k);
}

/* The first half comes first, so that the scores can begin. The loop has one line's code, as a short call
 * spends longer in fetching code than in running it. */
INLINE void unpack_values(const fv_attention *a, const ring *halves, uint32_t step,
                          const block_notes *notes) {
    NO_UNROLL for (uint32_t done = 0; done < ROW_LINES; done += 128 / V_KEYS) {
        uint32_t thread = (uint32_t)thread_index() % 128, line = done + thread / V_KEYS;
        bool half = V_KEYS == 64 ? done > 0 : any_lane(line >= ROW_LINES / 2);
        ring own = half ? halves[1] : halves[0];
        own.step = step;
        await_loaded(own);
        unpack_scaled_line(&a->v, &a->v_row_scales, line_address(ring_buffer(&own), line, thread % V_KEYS),
                           notes->units[VALUE_UNIT + half]);
        pass_widened(&own);
    }
}

/* The rings of K and of V's halves are equally deep, and go in step. */
INLINE void run_unpacker(const fv_attention *a, const job_board *board, ring k, const ring *halves,
                         const block_notes *notes) {
    job_reader reader = read_jobs(board);
    for (; open_job(&reader); close_job(&reader)) {
        NO_UNROLL for (int32_t left = count_bits(reader.visit); left > 0; left--, advance(&k)) {
            unpack_keys(a, &k, &notes[ring_stage(&k)]);
            unpack_values(a, halves, k.step, &notes[ring_stage(&k)]);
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
