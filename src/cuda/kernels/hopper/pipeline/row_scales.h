/* An 8-bit cache with a scale for each token, in the kernels that widen it (pipeline/widening.h).
 *
 * The elements stay exact: K's scales multiply the scores, and V's the weights. A loader leaves a block's
 * scales in notes beside its buffer.
 *
 * A scale that lies behind its elements leaves rows aligned to only four bytes, and the fast copy moves
 * aligned chunks of 16. So a line receives the chunks that cover it, and starts a few bytes in: its lead. The
 * ninth chunk of a whole line lands in the panel that follows. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_ROW_SCALES_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_ROW_SCALES_H

#include "cuda/kernels/hopper/pipeline/gatherer.h"
#include "cuda/tile/last_chunk.h"
#include "cuda/tile/scaled_weights.h"

enum { STORED_LINES = (V_DIM + PANEL_BYTES - 1) / PANEL_BYTES }; /* of a key */

typedef struct __attribute__((aligned(16))) {
    float scales[V_KEYS]; /* in the order of place_of_scale */
    uint8_t leads[V_KEYS];
} key_notes;

/* The four of every 16 keys that a lane has in a fragment are together. */
INLINE int32_t place_of_scale(int32_t key) {
    return (key & ~14) + (key & 6) * 2 + (key & 8) / 4;
}

/* ---- Loader ---- */

/* Copies what copy_rows leaves of the lane's own key: the chunk in which each of its lines ends, and the
 * ninth. */
INLINE void copy_line_ends(const fv_gathered_rows *rows, uint32_t buffer, int32_t key, uintptr_t row,
                           bool is_live) {
    int32_t lead = (int32_t)(row % 16);
    FOR_UNROLLED (line, STORED_LINES) {
        int32_t bytes = clamp_i32(rows->row_bytes - line * PANEL_BYTES, 0, PANEL_BYTES);
        uint32_t first =
            chunk_address(buffer + (uint32_t)(2 * line * V_KEYS * PANEL_BYTES), (uint32_t)key, 0);
        uint32_t ninth = first + V_KEYS * PANEL_BYTES,
                 to = bytes < PANEL_BYTES ? first ^ (uint32_t)bytes : ninth;
        const uint8_t *from = (const uint8_t *)(row + (uintptr_t)(line * PANEL_BYTES + bytes - lead));
        if (is_live && lead && bytes)
            copy_row_chunk(to, from, lead, rows->end);
        else
            store_shared_128(to, 0, 0, 0, 0);
        if (to != ninth) store_shared_128(ninth, 0, 0, 0, 0);
    }
}

INLINE void load_scaled_block(const gathered_source *from, ring *to, key_notes *notes, const int32_t *offsets,
                              const float *scales, int32_t head) {
    await_empty(to);
    copy_rows(from, STORED_LINES, 2, ring_buffer(to), offsets, head);
    notes += ring_stage(to);
    FOR_UNROLLED (i, LANE_KEYS) {
        int32_t key = 32 * i + lane_index();
        uintptr_t row = gathered_row(from->rows, head_start(from->rows, head), offsets[i]);
        copy_line_ends(from->rows, ring_buffer(to), key, row, offsets[i] != DEAD);
        notes->leads[key] = (uint8_t)(row % 16);
        notes->scales[place_of_scale(key)] = scales[i];
    }
    end_block(to);
}

/* Takes the place of run_gatherer, and likewise spends a job's first two turns on lookups. */
INLINE void run_scaled_loader(const fv_hopper *p, const job_board *board, ring to, key_notes *notes,
                              bool keys) {
    const gathered_source from = find_source(p, keys, 0);
    const float *stored_scales = (const float *)from.row_scales->data;
    job_reader reader = read_jobs(board);
    for (; open_job(&reader); close_job(&reader)) {
        job_loads loads = begin_loads(p, &reader, keys);
        lookups ahead = begin_lookups(&from, &loads, reader.visit);
        found_rows found = {{0}, {0}};
        float scales[LANE_KEYS] = {0};
        NO_UNROLL for (int32_t turn = -2; reader.visit; turn++) {
            if (turn >= 0) {
                next_load(&reader, &loads);
                load_scaled_block(&from, &to, notes, found.offsets, scales, ahead.tile->kv_head);
            }
            if (ahead.block != DEAD) {
                found = find_rows(&from, &ahead);
                FOR_UNROLLED (i, LANE_KEYS) /* a dead key's scale may be NaN */
                    scales[i] =
                        found.offsets[i] != DEAD && stored_scales ? stored_scales[found.scale_rows[i]] : 1;
            }
            if (ahead.left) request_pages(&from, &ahead, loads.job->blocks.first + take_last(&ahead.left));
        }
    }
}

/* ---- Widener ---- */

/* Given the 16 words of half a line, loads the chunk after them and shifts the lead out. */
INLINE void drop_lead(uint32_t *words, uint32_t line, int half, uint32_t lead) {
    load_shared_128(words + 16, half ? line + V_KEYS * PANEL_BYTES : line ^ PANEL_BYTES / 2);
    FOR_UNROLLED (i, 17) words[i] = lead & 8 ? words[i + 2] : words[i];
    FOR_UNROLLED (i, 16) words[i] = lead & 4 ? words[i + 1] : words[i];
}

/* ---- Consumer ---- */

/* `x` is a fragment with a column for each key. */
INLINE void scale_columns(float *x, const key_notes *notes) {
    FOR_UNROLLED (slice, V_KEYS / 16) {
        uint32_t scales[4];
        load_shared_128(scales, shared_address(notes->scales + 16 * slice + 2 * lane_column()));
        FOR_UNROLLED (i, 8) x[8 * slice + i] *= bits_float(scales[i / 4 * 2 + i % 2]);
    }
}

/* Packs the `weights` times V's scales, in the rows' units. `out` follows if those rise. */
INLINE void pack_scaled_weights(uint32_t *pairs, float *weights, const key_notes *notes, float *units,
                                float *out) {
    float bounds[2] = {0, 0}, factors[2]; /* a sum bounds its terms */
    scale_columns(weights, notes);
    FOR_UNROLLED (i, V_KEYS / 2) bounds[row_of(i)] += fabsf(weights[i]);
    if (raise_units(units, factors, bounds, 2)) scale_rows(out, V_DIM_V, factors);
    FOR_UNROLLED (r, 2) factors[r] = inverse_unit(units[r]);
    FOR_UNROLLED (i, V_KEYS / 4)
        pairs[i] = pack_pair(FOVEA_F16, weights[2 * i] * factors[i % 2], weights[2 * i + 1] * factors[i % 2]);
}

#endif
