/* The bias as a third stream of tiles, beside K and V.
 *
 * A producer warp copies each group's 64 rows of a block to shared memory. It uses cp.async rather than the
 * copy engine, because a bias for 197 or 577 tokens has rows that start anywhere. A row is copied in the
 * aligned 16-byte chunks that hold it, so it keeps its misalignment. Where there is none, consumers read
 * whole matrices, and otherwise single elements. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_BIAS_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_BIAS_H

#include "cuda/kernels/hopper/pipeline/groups.h"
#include "cuda/kernels/hopper/pipeline/jobs.h"
#include "cuda/tile/scores.h"
#include "ptx/memory.h"

enum {
    BIAS_ROW_BYTES = 2 * V_KEYS,
    /* One more chunk holds the end of a misaligned row, and puts a matrix's rows in different banks. */
    BIAS_PITCH = BIAS_ROW_BYTES + 16,
    ROW_LANES = 8, /* that copy one row, 128 bytes at a time */
    COPIED_ROWS = 32 / ROW_LANES
};

INLINE void init_bias_ring(const ring_barriers *barriers) {
    init_ring(barriers, 32, 4);
}

INLINE const uint8_t *bias_row_start(const fv_tiled *t, const fv_tile *tile, int32_t row) {
    const fv_view *bias = &t->problem.bias;
    return (const uint8_t *)bias->data + 2 * offset_of_row(bias, tile, find_row(t, tile, row));
}

/* The last of a group's rows that is copied; later ones read it instead. A bias per key has one row. */
INLINE int32_t last_bias_row(const fv_tiled *t, const fv_tile *tile, int32_t group) {
    const fv_view *bias = &t->problem.bias;
    bool one_row = !bias->stride[TOKEN] && (t->tiling.pack == 1 || !bias->stride[HEAD]);
    return one_row ? 0 : clamp_i32(tile->queries * t->tiling.pack - 1 - 64 * group, 0, 63);
}

/* ---- Producer ---- */

/* Copies `rows` rows, of which lane i knows the offset of the i-th from `from`. In a `whole` block all rows
 * are aligned and full, and 32 are wanted. Otherwise `bytes` of each exist. */
INLINE void copy_bias_rows(uint32_t to, const uint8_t *from, int32_t offset, int32_t rows, int32_t bytes,
                           bool whole) {
    int32_t first_row = lane_index() / ROW_LANES, first_byte = lane_index() % ROW_LANES * 16;
    to += (uint32_t)(first_row * BIAS_PITCH + first_byte);
    from += first_byte;
    if (whole) {
        FOR_UNROLLED (i, 32 / COPIED_ROWS) {
            const uint8_t *row = from + shuffle(offset, first_row + COPIED_ROWS * i);
            FOR_UNROLLED (j, BIAS_ROW_BYTES / 128)
                copy_async_16(to + i * COPIED_ROWS * BIAS_PITCH + 128 * j, row + 128 * j, true);
        }
        return;
    }
    NO_UNROLL for (int32_t done = 0; done < rows; done += COPIED_ROWS, to += COPIED_ROWS * BIAS_PITCH) {
        const uint8_t *row = from + shuffle(offset, first_row + done);
        int32_t misalignment = (int32_t)((uintptr_t)row % 16), left = bytes + misalignment - first_byte;
        FOR_UNROLLED (j, BIAS_ROW_BYTES / 128 + 1)
            copy_async_up_to_16(to + 128 * j, row - misalignment + 128 * j, left - 128 * j);
    }
}

/* `first` is group 0's ring; those of the other groups follow it. */
INLINE void load_bias_block(const fv_tiled *t, const fv_tile *tile, ring *first, int32_t first_key) {
    /* Nothing is copied for a block past the last column, which a tile that sees nothing may visit. */
    int32_t columns = min_i32(t->problem.bias.shape[CHANNEL] - first_key, V_KEYS);
    int32_t bytes = columns > 0 ? 2 * columns : -16;
    const uint8_t *origin = bias_row_start(t, tile, 0);
    ring to = *first;
    NO_UNROLL for (int32_t group = 0; group < GROUPS; group++) {
        int32_t rows = last_bias_row(t, tile, group) + 1, offsets[2];
        FOR_UNROLLED (half, 2)
            offsets[half] =
                (int32_t)(bias_row_start(t, tile, 64 * group + 32 * half + lane_index()) - origin);
        bool whole = all_lanes(t->bias_is_aligned && rows == 64 && columns == V_KEYS);
        await_empty(&to);
        NO_UNROLL for (int32_t done = 0; done < rows; done += 32)
            copy_bias_rows(ring_buffer(&to) + (uint32_t)done * BIAS_PITCH, origin + 2 * first_key,
                           done ? offsets[1] : offsets[0], min_i32(rows - done, 32), bytes, whole);
        barrier_arrive_after_copies(full_barrier(&to));
        to.barriers += sizeof(ring_barriers);
        to.buffers += to.depth * to.bytes;
    }
    advance(first);
}

INLINE void run_bias_loader(const fv_tiled *t, const job_board *board, ring first) {
    job_reader reader = read_jobs(board);
    for (; open_job(&reader); close_job(&reader)) {
        const job *current = current_job(&reader);
        NO_UNROLL while (reader.visit) load_bias_block(
            t, &current->tile, &first, (current->blocks.first + take_last(&reader.visit)) * V_KEYS);
    }
    copy_commit();
    COPY_WAIT(0); /* a warp's arrivals must not outlive it */
}

/* ---- Consumer ---- */

typedef struct {
    ring ring;
    /* Offsets in a buffer. If rows are aligned, the first is what the lane gives to ldmatrix. If not, they
     * are those of its first element in each of its two rows. */
    uint32_t start[2];
} bias_reader;

INLINE void find_bias_rows(bias_reader *b, const fv_tiled *t, const fv_tile *tile, int32_t warp_row) {
    int32_t last = last_bias_row(t, tile, warp_row / 64);
    if (t->bias_is_aligned) {
        b->start[0] = (uint32_t)(min_i32(warp_row % 64 + lane_index() % 16, last) * BIAS_PITCH +
                                 lane_index() / 16 * 16);
        return;
    }
    FOR_UNROLLED (r, 2) {
        int32_t row = min_i32(lane_row(warp_row % 64, r), last);
        uint32_t misalignment = (uint32_t)(uintptr_t)bias_row_start(t, tile, warp_row / 64 * 64 + row) % 16;
        b->start[r] = (uint32_t)(row * BIAS_PITCH + 2 * lane_column()) + misalignment;
    }
}

/* The bias for the lane's registers of 16 keys, from register 8 * slice on. */
INLINE void read_bias(float *bias, const bias_reader *b, int slice, bool aligned) {
    uint32_t buffer = ring_buffer(&b->ring) + 32 * (uint32_t)slice, words[4];
    if (aligned) load_matrix_x4(words, buffer + b->start[0]);
    FOR_UNROLLED (i, 8)
        bias[i] =
            aligned
                ? unpack_pair(V_Q_TYPE, words[i / 2], i % 2)
                : unpack_pair(V_Q_TYPE,
                              load_shared_16(buffer + b->start[row_of(i)] + 2 * (uint32_t)column_of(i)), 0);
}

/* A bias of -inf hides even a key whose product is not finite. That is so rare that the sum, NaN, is looked
 * for afterwards, at a quarter of the cost of testing each bias. */
INLINE void scale_and_add_bias(float *scores, const bias_reader *b, float scale, bool aligned) {
    float bias[8];
    uint32_t witness = 0;
    FOR_UNROLLED (slice, V_KEYS / 16) {
        float *x = scores + 8 * slice;
        read_bias(bias, b, slice, aligned);
        FOR_UNROLLED (i, 8) x[i] = fmaf(x[i], scale, bias[i]);
        FOR_UNROLLED (i, 4) witness = note_nans(witness, x[2 * i], x[2 * i + 1]);
    }
    if (!RARELY(any_lane(saw_nan(witness)))) return;
    FOR_UNROLLED (slice, V_KEYS / 16) {
        read_bias(bias, b, slice, aligned);
        FOR_UNROLLED (i, 8)
            if (bias[i] == -INFINITY) scores[8 * slice + i] = -INFINITY;
    }
}

/* Turns a block's products into scores, in units of 1. Columns past the bias's last get anything, and are
 * hidden afterwards. */
INLINE void add_streamed_bias(bias_reader *b, float *scores, const fv_tiled *t) {
    await_full(&b->ring);
    if (t->bias_is_aligned)
        scale_and_add_bias(scores, b, t->problem.scale, true);
    else
        scale_and_add_bias(scores, b, t->problem.scale, false);
    release(&b->ring);
}

#endif
