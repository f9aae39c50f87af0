/* The ring of jobs through which the scheduler warp tells all the others what to do. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_JOBS_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_JOBS_H

#include "cuda/kernels/hopper/pipeline/ring.h"
#include "cuda/tile/long_sums.h"
#include "cuda/tile/masking.h"
#include "cuda/tile/scaled_weights.h"

/* Up to 32 blocks of a tile. A job with nothing to visit is the last. */
typedef struct {
    fv_tile tile;
    block_set blocks;
    sloped_band band;
    int32_t ends_tile;
    uint32_t sum_moves;                /* to be made before its first block; see tile/long_sums.h */
    int32_t listed[V_LISTED ? 32 : 1]; /* the block at each place of `blocks` */
} job;

/* The first key of the block at a place of a job. */
INLINE int32_t key_at(const job *j, int32_t place) {
    return (V_LISTED ? j->listed[place & 31] : place) * V_KEYS;
}

typedef struct {
    ring_barriers barriers;
    /* The scheduler warp claims a tile only when the loads of the one before are nearly issued: any earlier,
     * and a worker with a long tile would take work that an idle one could do. */
    uint64_t tile_wanted;
    job jobs[MAX_DEPTH];
    uint64_t first_found;
    fv_tile first_tile; /* for the L2 prefetch; without blocks if there is none */
} job_board;

/* A warp's place in the ring. Registers are scarce, so the rest of the job stays where it is. */
typedef struct {
    const job_board *board;
    ring ring;
    uint32_t visit; /* the blocks of the current job that are still to come */
} job_reader;

INLINE void init_jobs(const job_board *board, uint32_t reading_warps) {
    init_ring(&board->barriers, 1, reading_warps);
    barrier_init(shared_address(&board->tile_wanted), 1);
    barrier_init(shared_address(&board->first_found), 1);
}

INLINE ring job_ring(const job_board *board) {
    return make_ring(&board->barriers, board->jobs, sizeof(job), MAX_DEPTH);
}

INLINE job_reader read_jobs(const job_board *board) {
    job_reader reader = {board, job_ring(board), 0};
    return reader;
}

INLINE const job *current_job(const job_reader *reader) {
    return &reader->board->jobs[ring_stage(&reader->ring)];
}

/* Waits for the job under the reader; false when no work is left. Here and below, a shuffle or a
 * vote proves a branch uniform to ptxas, which then keeps matrix descriptors in uniform registers. */
INLINE bool open_job(job_reader *reader) {
    await_full(&reader->ring);
    reader->visit = (uint32_t)shuffle((int32_t)current_job(reader)->blocks.visit, 0);
    return reader->visit != 0;
}

INLINE void close_job(job_reader *reader) {
    sync_warp();
    release(&reader->ring);
}

INLINE bool tile_has_blocks(const job_reader *reader) {
    return reader->visit || any_lane(!current_job(reader)->ends_tile);
}

/* Moves on to the next job if the current tile has one. */
INLINE bool continue_tile(job_reader *reader) {
    if (any_lane(current_job(reader)->ends_tile)) return false;
    close_job(reader);
    open_job(reader);
    return true;
}

/* For a consumer whose products accumulate on the tensor cores: whether its tile has another block. Between
 * two jobs it moves its sums as the job says. `units` may be null. */
INLINE bool continue_sums(job_reader *reader, float *aside, softmax_rows *rows, float *out,
                          const float *units, int columns, float rate) {
    if (reader->visit) return true;
    if (!continue_tile(reader)) return false;
    uint32_t moves = (uint32_t)shuffle((int32_t)current_job(reader)->sum_moves, 0);
    if (RARELY(moves)) move_sums_in_units(moves, aside, rows, out, units, columns, rate);
    return true;
}

/* Takes the blocks before the current job's next edge, and returns their bits. */
INLINE uint32_t take_open_blocks(job_reader *reader) {
    uint32_t edges = reader->visit & (uint32_t)shuffle((int32_t)current_job(reader)->blocks.edges, 0);
    uint32_t open = reader->visit & ~low_bits(32 - leading_zeros(edges));
    reader->visit ^= open;
    return open;
}

/* Takes the current job's next blocks while the 64 rows from `first_row` see nothing of them, but never its
 * last block. Returns how many. */
INLINE int32_t take_hidden_blocks(job_reader *reader, const fv_tiling *tiling, int32_t first_row) {
    const job *current = current_job(reader);
    int32_t first_query = first_row * tiling->pack_inverse >> 16;
    int32_t last_query = (first_row + 63) * tiling->pack_inverse >> 16;
    int32_t end = current->band.last_query < 0 ? MAX_EXTENT : current->band.end + last_query;
    if (first_query >= current->tile.queries) end = 0;
    uint32_t seen = low_bits(ceil_div(max_i32(end, 0), V_KEYS) - current->blocks.first);
    uint32_t hidden = reader->visit & (reader->visit - 1) & ~(uint32_t)shuffle((int32_t)seen, 0);
    reader->visit ^= hidden;
    return count_bits(hidden);
}

/* Takes the current job's next block, which must exist. */
INLINE key_block take_block(job_reader *reader, const fv_tiled *t, int32_t warp_row, int keys) {
    const job *current = current_job(reader);
    int32_t bit = take_last(&reader->visit);
    key_block block;
    block.first_key = key_at(current, current->blocks.first + bit);
    block.is_edge = any_lane(current->blocks.edges >> bit & 1);
    block.visible.row[0] = block.visible.row[1] = 0;
    if (!block.is_edge) return block;
    bool masked = any_lane(current->blocks.masked >> bit & 1);
    sloped_band band = current->band;
    if (RARELY(masked | any_lane(band.last_query < 0)))
        block.visible = find_visible(t, &current->tile, warp_row, block.first_key, keys, masked);
    else
        block.visible = visible_in_band(&t->tiling, band, warp_row, block.first_key);
    return block;
}

#endif
