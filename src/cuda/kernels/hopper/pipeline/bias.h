/* The bias as a third stream of tiles, beside K and V.
 *
 * A producer warp brings each group's 64 rows of a block to shared memory, with the copy engine if it can.
 * But a bias for 197 or 577 tokens has rows that start anywhere. The warp copies such a row itself, in the
 * aligned 16-byte chunks that hold it, so it keeps its misalignment. Where there is none, consumers read
 * whole matrices, and otherwise single elements. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_BIAS_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_BIAS_H

#include "cuda/kernels/hopper/pipeline/groups.h"
#include "cuda/kernels/hopper/pipeline/jobs.h"
#include "cuda/tile/scores.h"
#include "ptx/memory.h"
#include "ptx/tma.h"

enum {
    BIAS_ROW_BYTES = 2 * V_KEYS,
    BIAS_PITCH = 2 * (V_KEYS + BIAS_OVERHANG),
    ROW_LANES = 8, /* that copy one row, 128 bytes at a time */
    COPIED_ROWS = 32 / ROW_LANES
};

INLINE void init_bias_ring(const ring_barriers *barriers, const fv_tiled *t) {
    init_ring(barriers, t->bias_is_mapped ? 1 : 32, 4);
}

INLINE const uint8_t *bias_row_start(const fv_tiled *t, const fv_tile *tile, int32_t row) {
    const fv_view *bias = &t->problem.bias;
    return (const uint8_t *)bias->data + 2 * offset_of_row(bias, tile, find_row(t, tile, row));
}

/* The last of a group's rows that is copied; later ones read it instead. A bias per key has one row. */
INLINE int32_t last_bias_row(const fv_tiled *t, const fv_tile *tile, int32_t group) {
    return tiles_have_one_bias_row(t) ? 0 : clamp_i32(tile->queries * t->tiling.pack - 1 - 64 * group, 0, 63);
}

/* ---- Producer ---- */

/* Copies 32 whole rows, of which lane i knows the offset of the i-th from `from`, an aligned address. */
INLINE void copy_whole_rows(uint32_t to, const uint8_t *from, int32_t offset) {
    int32_t first_row = lane_index() / ROW_LANES, first_byte = lane_index() % ROW_LANES * 16;
    int32_t misalignment = offset & 15;
    offset -= misalignment;
    copy_async_up_to_16(to + (uint32_t)(lane_index() * BIAS_PITCH + BIAS_ROW_BYTES),
                        from + offset + BIAS_ROW_BYTES, misalignment);
    to += (uint32_t)(first_row * BIAS_PITCH + first_byte);
    from += first_byte;
    FOR_UNROLLED (i, 32 / COPIED_ROWS) {
        const uint8_t *row = from + shuffle(offset, first_row + COPIED_ROWS * i);
        FOR_UNROLLED (j, BIAS_ROW_BYTES / 128)
            copy_async_16(to + i * COPIED_ROWS * BIAS_PITCH + 128 * j, row + 128 * j, true);
    }
}

/* The same for one row, of which only `bytes` exist. Copying it 32 times would crowd one slice of L2. */
INLINE void copy_one_row(uint32_t to, const uint8_t *from, int32_t offset, int32_t bytes) {
    int32_t at = 16 * lane_index();
    copy_async_up_to_16(to + (uint32_t)at, from + (offset & -16) + at, (offset & 15) + bytes - at);
}

/* The same for 32 such rows, with nothing from offset `limit` on. */
INLINE void copy_cut_rows(uint32_t to, const uint8_t *from, int32_t offset, int32_t bytes, int32_t limit) {
    int32_t first_row = lane_index() / ROW_LANES, first_byte = lane_index() % ROW_LANES * 16;
    to += (uint32_t)(first_row * BIAS_PITCH + first_byte);
    from += first_byte;
    FOR_UNROLLED (i, 32 / COPIED_ROWS) {
        int32_t start = shuffle(offset, first_row + COPIED_ROWS * i),
                left = min_i32(start + bytes, limit) - (start & -16) - first_byte;
        FOR_UNROLLED (j, BIAS_ROW_BYTES / 128 + 1)
            copy_async_up_to_16(to + i * COPIED_ROWS * BIAS_PITCH + 128 * j, from + (start & -16) + 128 * j,
                                left - 128 * j);
    }
}

/* Copies what that left out, which is the chunk in which the whole bias ends. compute-sanitizer takes an
 * asynchronous copy of a part of a chunk for a read of all of it, and would stop the user's program. */
INLINE void copy_last_chunk(uint32_t to, const uint8_t *from, int32_t offset, int32_t bytes, int32_t limit) {
    to += (uint32_t)(lane_index() * BIAS_PITCH - (offset & -16));
    NO_UNROLL for (int32_t at = max_i32(offset, limit); at < offset + bytes; at += 2)
        store_shared_16(to + (uint32_t)at, *(const uint16_t *)(from + at));
    fence_block();
}

INLINE void copy_bias(const fv_tiled *t, const fv_tile *tile, int32_t group, const ring *to,
                      int32_t first_key) {
    /* There are none in a block past the last column, which a tile that sees nothing may visit. */
    int32_t columns = min_i32(t->problem.bias.shape[CHANNEL] - first_key, V_KEYS);
    int32_t rows = columns > 0 ? last_bias_row(t, tile, group) + 1 : 0, offsets[2];
    const uint8_t *origin = bias_row_start(t, tile, 0);
    origin -= (uintptr_t)origin % 16;
    FOR_UNROLLED (half, 2)
        offsets[half] = (int32_t)(bias_row_start(t, tile, 64 * group + 32 * half + lane_index()) - origin);
    origin += 2 * first_key;
    int32_t last_chunk = (int32_t)min_i64((int64_t)(t->bias_end / 16 * 16 - (uintptr_t)origin), INT32_MAX);
    await_empty(to);
    NO_UNROLL for (int32_t done = 0; done < rows; done += 32) {
        uint32_t buffer = ring_buffer(to) + (uint32_t)done * BIAS_PITCH;
        int32_t offset = done ? offsets[1] : offsets[0];
        /* Past the end of a row there is a gap or another row, unless it is one of the last. */
        if (RARELY(any_lane(offset + (rows == 1 ? 2 * columns : BIAS_ROW_BYTES) > last_chunk))) {
            copy_cut_rows(buffer, origin, offset, 2 * columns, last_chunk);
            copy_last_chunk(buffer, origin, offset, 2 * columns, last_chunk);
        } else if (rows == 1) {
            copy_one_row(buffer, origin, shuffle(offset, 0), 2 * columns);
        } else {
            copy_whole_rows(buffer, origin, offset);
        }
    }
    barrier_arrive_after_copies(full_barrier(to));
}

INLINE void load_mapped_bias(const fv_hopper *p, const fv_tile *tile, int32_t group, const ring *to,
                             int32_t first_key) {
    int32_t query = tile->sequence.q.first + tile->query + group * (64 * p->tiled.tiling.pack_inverse >> 16);
    await_empty(to);
    if (!elect_one()) return;
    barrier_expect(full_barrier(to), tiles_have_one_bias_row(&p->tiled) ? BIAS_PITCH : 64 * BIAS_PITCH);
    tma_load_5d(ring_buffer(to), &p->bias, full_barrier(to), first_key, tile->head, query,
                tile->sequence.q.entry, 0, EVICT_NORMAL);
}

/* `first` is group 0's ring; those of the other groups follow it. */
INLINE void load_bias_block(const fv_hopper *p, const fv_tile *tile, ring *first, int32_t first_key) {
    ring to = *first;
    NO_UNROLL for (int32_t group = 0; group < GROUPS; group++) {
        if (p->tiled.bias_is_mapped)
            load_mapped_bias(p, tile, group, &to, first_key);
        else
            copy_bias(&p->tiled, tile, group, &to, first_key);
        sync_warp();
        to.barriers += sizeof(ring_barriers);
        to.buffers += to.depth * to.bytes;
    }
    advance(first);
}

INLINE void run_bias_loader(const fv_hopper *p, const job_board *board, ring first) {
    job_reader reader = read_jobs(board);
    for (; open_job(&reader); close_job(&reader)) {
        const job *current = current_job(&reader);
        NO_UNROLL while (reader.visit) load_bias_block(
            p, &current->tile, &first, (current->blocks.first + take_last(&reader.visit)) * V_KEYS);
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

/* Turns a block's products into scores, in units of 1. Columns past the bias's last get anything, and are
 * hidden afterwards. A product that is not finite gives NaN, even where a bias of -inf should hide it. */
INLINE void scale_and_add_bias(bias_reader *b, float *scores, float scale, bool aligned) {
    await_full(&b->ring);
    FOR_UNROLLED (slice, V_KEYS / 16) {
        float bias[8], *x = scores + 8 * slice;
        read_bias(bias, b, slice, aligned);
        FOR_UNROLLED (i, 8) x[i] = fmaf(x[i], scale, bias[i]);
    }
    release(&b->ring);
}

/* Puts that right. A NaN is so rare that the bias is read again, from global memory. */
INLINE void hide_by_bias(float *scores, int32_t first_key, const fv_tiled *t, const fv_tile *tile,
                         int32_t warp_row) {
    uint32_t witness = 0;
    FOR_UNROLLED (i, V_KEYS / 4) witness = note_nans(witness, scores[2 * i], scores[2 * i + 1]);
    if (!RARELY(any_lane(saw_nan(witness)))) return;
    visibility visible = {{~0u, ~0u}};
    FOR_UNROLLED (r, 2) {
        const uint16_t *row = (const uint16_t *)bias_row_start(t, tile, lane_row(warp_row, r));
        NO_UNROLL for (int32_t bit = 0; bit < V_KEYS / 4; bit++) {
            int32_t key = first_key + lane_column() + bit / 2 * 8 + bit % 2;
            if (key < t->problem.bias.shape[CHANNEL] && unpack_pair(V_Q_TYPE, row[key], 0) == -INFINITY)
                visible.row[r] ^= 1u << bit;
        }
    }
    hide_keys(scores, V_KEYS, visible);
}

#endif
