/* Turning a block of 8-bit V in place, because the 8-bit tensor cores only sum along contiguous bytes.
 *
 * A panel of 128 keys by 128 channels becomes one of 128 channels by 128 keys. Within each 16, the keys
 * come out in the order 0 1 8 9, 2 3 10 11, and so on: the four that a lane's word of P must hold are
 * then the four whose scores it has, and P needs no shuffle. A V whose keys are contiguous already
 * arrives transposed, and is only put in that order. Where many tiles would turn the same block,
 * support/order_values.c has done all of this before. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_BYTES_TRANSPOSE_H
#define FOVEA_CUDA_KERNELS_HOPPER_BYTES_TRANSPOSE_H

#include "cuda/kernels/hopper/pipeline/producer.h"
#include "ptx/math.h"
#include "ptx/memory.h"

enum {
    TRANSPOSING_WARPS = 2,
    SQUARE = 32, /* keys and channels that a warp turns at a time */
    V_PANEL_BYTES = PANEL_BYTES * PANEL_BYTES,
    V_BYTES = TILE_BYTES(V_KEYS, V_DIM_V / 2)
};

/* Goes down a multiple of 8 rows, and flips bits of the chunk's index. */
INLINE uint32_t move_chunk(uint32_t address, int rows, int chunks) {
    return (address ^ (uint32_t)chunks * 16) + (uint32_t)rows * PANEL_BYTES;
}

/* ---- Contiguous channels ---- */

/* ldmatrix transposes pairs of bytes, so a lane gets two channels of two keys in each word. */
INLINE void load_square(uint32_t *words, uint32_t from, int keys, int channels) {
    FOR_UNROLLED (half, 2)
        load_matrix_x4_transposed(words + 4 * half, move_chunk(from, keys * SQUARE, 2 * channels + half));
}

/* Separates even channels from odd ones. Eight even rows would meet in the banks, so a matrix takes the
 * even channels below 8 with the odd ones above, and its neighbour the rest. */
INLINE void store_square(const uint32_t *words, uint32_t to, int keys, int channels) {
    uint32_t selector = lane_index() < 16 ? 0x6420 : 0x7531;
    FOR_UNROLLED (half, 2) {
        uint32_t turned[4];
        FOR_UNROLLED (i, 4) {
            const uint32_t *pair = words + 4 * half + i / 2 * 2;
            turned[i] = byte_permute(pair[0], pair[1], i % 2 ? selector ^ 0x1111 : selector);
        }
        store_matrix_x4(move_chunk(to, channels * SQUARE + 16 * half, 2 * keys), turned);
    }
}

/* Exchanges squares across the diagonal. Each of the two warps takes half of them; `warp` is a constant. */
INLINE void transpose_panel(uint32_t panel, int channels, int warp) {
    uint32_t lane = (uint32_t)lane_index();
    uint32_t from = chunk_address(panel, lane, 0);
    uint32_t to = chunk_address(panel, lane % 8 * 2 + ((lane / 4 ^ lane / 8) & 1), lane / 16);
    FOR_UNROLLED (i, 16) {
        int low = i / 4, high = i % 4;
        if (low > high || (low ^ high) / 2 != warp || low * SQUARE >= channels) continue;
        bool mirrored = low != high && high * SQUARE < channels;
        uint32_t square[8], mirror[8];
        load_square(square, from, high, low);
        if (mirrored) load_square(mirror, from, low, high);
        store_square(square, to, high, low);
        if (mirrored) store_square(mirror, to, low, high);
    }
}

/* ---- Contiguous keys ---- */

/* The copy engine cannot leave out dead keys along this axis, so order_keys clears them. */
INLINE void load_channel_rows(const fv_hopper *p, const fv_tile *tile, ring *v, int32_t first_key,
                              fv_interval live, uint64_t policy) {
    const fv_sequences *seqs = &p->tiled.problem.kv_seqs;
    fv_place place = {0, 0};
    if (max_i32(live.begin, 0) < min_i32(live.end, V_KEYS))
        place = find_token(seqs, seqs->v_pages, tile->sequence.kv, first_key);
    await_empty(v);
    if (elect_one()) {
        barrier_expect(full_barrier(v), V_BYTES);
        FOR_UNROLLED (i, V_BYTES / V_PANEL_BYTES)
            tma_load_5d(ring_buffer(v) + (uint32_t)i * V_PANEL_BYTES, &p->v.boxes.map, full_barrier(v),
                        place.token, i * PANEL_BYTES, tile->kv_head, place.entry, 0, policy);
    }
    sync_warp();
    advance(v);
}

/* A lane takes the same 16 keys of every eighth channel. */
INLINE void order_keys(uint32_t block, fv_interval live, int32_t first_key, int32_t warp) {
    uint32_t lane = (uint32_t)lane_index(), kept[4];
    FOR_UNROLLED (i, 4) {
        int32_t key = first_key + (int32_t)(lane % 8) * 16 + 4 * i;
        kept[i] = bit_range(8 * clamp_i32(live.begin - key, 0, 4), 8 * clamp_i32(live.end - key, 0, 4));
    }
    uint32_t at = chunk_address(block, 4 * (uint32_t)warp + lane / 8, lane % 8);
    NO_UNROLL for (int channel = 0; channel < V_DIM_V; channel += 32) {
        uint32_t words[4][4];
        FOR_UNROLLED (j, 4) load_shared_128(words[j], move_chunk(at, channel + 8 * j, 0));
        FOR_UNROLLED (j, 4) {
            uint32_t *x = words[j];
            FOR_UNROLLED (i, 4) x[i] &= kept[i];
            store_shared_128(move_chunk(at, channel + 8 * j, 0), byte_permute(x[0], x[2], 0x5410),
                             byte_permute(x[0], x[2], 0x7632), byte_permute(x[1], x[3], 0x5410),
                             byte_permute(x[1], x[3], 0x7632));
        }
    }
}

/* ---- The warps ---- */

/* `turned` has a barrier for each buffer of `v`, which completes when the buffer is ready for use. */
INLINE uint32_t turned_barrier(const uint64_t *turned, const ring *v) {
    return shared_address(turned) + 8 * ring_stage(v);
}

INLINE void run_transposer(const fv_attention *a, const job_board *board, ring v, const uint64_t *turned,
                           int32_t warp) {
    job_reader reader = read_jobs(board);
    for (; open_job(&reader); close_job(&reader)) {
        const job *current = current_job(&reader);
        NO_UNROLL while (reader.visit) {
            int32_t first_key = (current->blocks.first + take_last(&reader.visit)) * V_KEYS;
            await_full(&v);
            if (V_LINEAR && a->v.layout == LAYOUT_ORDERED) {
                /* It is ready as it is. */
            } else if (is_transposed(&a->v)) {
                fv_sequence s = current->tile.sequence;
                order_keys(ring_buffer(&v), band_union(a, s, 0, s.q.length - 1), first_key, warp);
            } else {
                NO_UNROLL for (uint32_t at = 0; at < V_BYTES; at += V_PANEL_BYTES) {
                    if (warp == 0)
                        transpose_panel(ring_buffer(&v) + at, V_DIM_V, 0);
                    else
                        transpose_panel(ring_buffer(&v) + at, V_DIM_V, 1);
                }
            }
            fence_async_proxy();
            sync_warp();
            barrier_arrive_elected(turned_barrier(turned, &v));
            advance(&v);
        }
    }
}

#endif
