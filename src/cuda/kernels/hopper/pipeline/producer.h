/* The producer warps of the Hopper kernels: a scheduler warp that finds the work and loads Q, and a loader
 * each for K and V. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_PRODUCER_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_PRODUCER_H

#include "cuda/kernels/hopper/pipeline/boxes.h"
#include "cuda/kernels/hopper/pipeline/jobs.h"
#include "cuda/kernels/kernel.h"
#include "cuda/tile/next_tile.h"

/* What no later tile reads need not stay in L2, where it would displace even the kernels' code. But beside an
 * output that fills L2, loads that ask to leave first make a call up to 14% slower on an H200. */
INLINE uint64_t single_use_policy(const fv_hopper *p) {
    return p->output_floods_l2 ? EVICT_NORMAL : EVICT_FIRST;
}

/* `latent` has no panels in a kernel without q_v. */
INLINE void load_queries(const fv_hopper *p, const fv_tile *tile, ring *q, panel_layout layout,
                         panel_layout latent) {
    const fv_tiling *tiling = &p->tiled.tiling;
    fv_interval wanted = {0, tile->queries};
    fv_place place = {tile->sequence.q.entry, tile->sequence.q.first + tile->query};
    uint64_t policy = single_use_policy(p);
    await_empty(q);
    if (elect_one()) {
        uint32_t to = ring_buffer(q), full = full_barrier(q);
        int32_t panels = layout.panels + latent.panels;
        barrier_expect(full, (uint32_t)(tiling->queries * tiling->pack * panels * PANEL_BYTES));
        load_box(to, full, &p->q, layout, find_corner(&p->q, place, tile->head, wanted), policy);
        load_box(to, full, &p->q_v, latent, find_corner(&p->q_v, place, tile->head, wanted), policy);
    }
    advance(q);
}

INLINE void publish(const fv_tiled *t, job_board *board, ring *jobs, const fv_tile *tile, block_set blocks,
                    bool ends_tile, uint32_t sum_moves) {
    await_empty(jobs);
    if (V_LISTED && tile) {
        board->jobs[ring_stage(jobs)].listed[lane_index()] =
            block_of_place(t, tile, list_of_tile(&t->problem, tile), blocks.first + lane_index());
        sync_warp();
    }
    if (elect_one()) {
        job *next = &board->jobs[ring_stage(jobs)];
        if (tile) {
            next->tile = *tile;
            next->band = find_band(&t->problem, tile);
        }
        next->blocks = blocks;
        next->ends_tile = ends_tile;
        next->sum_moves = sum_moves;
        barrier_arrive(full_barrier(jobs));
    }
    advance(jobs);
}

INLINE void announce_first(job_board *board, const fv_tile *tile, bool found) {
    if (!elect_one()) return;
    fv_interval none = {0, 0};
    board->first_tile = *tile;
    if (!found) board->first_tile.blocks = none;
    barrier_arrive(shared_address(&board->first_found));
}

INLINE void run_scheduler(const fv_hopper *p, job_board *board, ring q, panel_layout layout,
                          panel_layout latent) {
    const fv_tiled *t = &p->tiled;
    ring jobs = job_ring(board);
    const block_set none = {0, 0, 0, 0};
    cursor work = {0, 0, 0};
    for (int32_t turn = -t->distribution.speculative_first_tile;; turn++) {
        bool earliest = turn == -t->distribution.speculative_first_tile;
        fv_tile tile = {0};
        move_cursor(t, &work, turn);
        bool found = find_tile(t, &work, &tile);
        if (earliest && t->distribution.l2_prefetch) announce_first(board, &tile, found);
        block_set blocks = found ? first_blocks(t, &tile) : none;
        if (earliest) follow_earlier_kernels();
        if (turn < 0) continue;
        if (!found) break;

        sum_length summed = {0, 0};
        for (bool first = true; blocks.visit; first = false) {
            block_set later = later_blocks(t, &tile, blocks);
            publish(t, board, &jobs, &tile, blocks, !later.visit,
                    plan_moves(&summed, count_bits(blocks.visit) * V_KEYS, !later.visit));
            if (first) load_queries(p, &tile, &q, layout, latent);
            blocks = later;
        }
        barrier_wait(shared_address(&board->tile_wanted), (uint32_t)turn % 2);
    }
    publish(t, board, &jobs, NULL, none, true, 0);
}

/* K or V, as its loader sees it. */
typedef struct {
    const fv_key_maps *maps;
    const int32_t *pages;
    panel_layout layout;
} key_source;

/* A loader has time for few instructions, so it looks up 32 boxes of a paged cache at once, one a lane. */
typedef struct {
    int32_t first_key; /* of lane 0's box */
    int32_t offset;    /* of this lane's, as in box_corner */
} box_window;

INLINE box_window no_boxes(void) {
    box_window window = {MAX_EXTENT, 0};
    return window;
}

INLINE void await_buffer(ring *to, panel_layout layout) {
    await_empty(to);
    if (elect_one()) barrier_expect(full_barrier(to), (uint32_t)(layout.rows * layout.panels * PANEL_BYTES));
    sync_warp();
}

/* Loads any block, a box for each lane at a time. `live` counts from the block's first key. */
INLINE void load_in_boxes(const fv_hopper *p, const fv_tile *tile, ring *to, key_source source,
                          int32_t first_key, fv_interval live, uint64_t policy) {
    int32_t keys = source.layout.rows;
    bool cut_twice = live.begin > 0 && live.end < keys && live.begin < live.end;
    int32_t box = cut_twice ? 1 : p->tiled.tiling.box_keys;
    const fv_map *map = cut_twice ? &source.maps->rows : &source.maps->boxes;

    NO_UNROLL for (int32_t done = 0; done < keys; done += 32 * box) {
        int32_t row = done + lane_index() * box;
        fv_interval wanted = {max_i32(live.begin - row, 0), min_i32(live.end - row, box)};
        fv_place place = {0, 0};
        if (row < keys && wanted.begin < wanted.end)
            place = find_token(&p->tiled.problem.kv_seqs, source.pages, tile->sequence.kv, first_key + row);
        else
            wanted.begin = wanted.end = 0;
        if (done == 0) await_buffer(to, source.layout); /* after the page lookup, to hide its latency */
        if (row < keys)
            load_box(ring_buffer(to) + (uint32_t)(row * PANEL_BYTES), full_barrier(to), map, source.layout,
                     find_corner(map, place, tile->kv_head, wanted), policy);
        sync_warp();
    }
    advance(to);
}

/* A whole block of up to 32 boxes. Blocks come in falling order, so a new window ends with this one. Listed
 * ones come in any order, and each has a window of its own. */
INLINE void load_pages(const fv_hopper *p, const fv_tile *tile, ring *to, key_source source,
                       box_window *window, int32_t first_key, uint64_t policy) {
    enum { BURST = 4 }; /* boxes that are issued after one round of shuffles */
    const fv_sequences *seqs = &p->tiled.problem.kv_seqs;
    const fv_map *map = &source.maps->boxes;
    int32_t keys = source.layout.rows, box = p->tiled.tiling.box_keys;
    fv_interval whole = {0, box};
    if (V_LISTED || first_key < window->first_key) {
        window->first_key = V_LISTED ? first_key : max_i32(first_key + keys - 32 * box, 0);
        int32_t key = min_i32(window->first_key + lane_index() * box, first_key + keys - box);
        window->offset =
            find_corner(map, find_token(seqs, source.pages, tile->sequence.kv, key), 0, whole).offset;
    }
    fv_place anywhere = {0, 0};
    box_corner at = find_corner(map, anywhere, shuffle(tile->kv_head, 0), whole);
    int32_t lane = (first_key - window->first_key) >> (31 - leading_zeros((uint32_t)box));
    await_buffer(to, source.layout);
    NO_UNROLL for (int32_t row = 0; row < keys; row += BURST * box, lane += BURST) {
        int32_t offsets[BURST];
        FOR_UNROLLED (i, BURST) offsets[i] = shuffle(window->offset, lane + i);
        if (elect_one())
            FOR_UNROLLED (i, BURST) {
                if (i > 0 && row + i * box >= keys) break;
                at.offset = offsets[i];
                load_box(ring_buffer(to) + (uint32_t)((row + i * box) * PANEL_BYTES), full_barrier(to), map,
                         source.layout, at, policy);
            }
    }
    advance(to);
}

/* The usual block, unpaged and whole, takes few instructions: they compete with a consumer's. */
INLINE void load_whole_block(const fv_tile *tile, ring *to, key_source source, int32_t first_key,
                             uint64_t policy) {
    fv_interval whole = {0, source.layout.rows};
    fv_place place = {tile->sequence.kv.entry, tile->sequence.kv.first + first_key};
    box_corner at = find_corner(&source.maps->boxes, place, tile->kv_head, whole);
    await_empty(to);
    if (elect_one()) {
        barrier_expect(full_barrier(to), (uint32_t)(whole.end * source.layout.panels * PANEL_BYTES));
        load_box(ring_buffer(to), full_barrier(to), &source.maps->boxes, source.layout, at, policy);
    }
    advance(to);
}

/* `window` starts each job as no_boxes. `live` counts from the block's first key. */
INLINE void load_keys(const fv_hopper *p, const fv_tile *tile, ring *to, key_source source,
                      box_window *window, int32_t first_key, fv_interval live, uint64_t policy) {
    int32_t keys = source.layout.rows;
    bool whole = live.begin <= 0 && live.end >= keys;
    if (whole && !source.pages)
        load_whole_block(tile, to, source, first_key, policy);
    else if (all_lanes(whole) && 32 * p->tiled.tiling.box_keys >= keys)
        load_pages(p, tile, to, source, window, first_key, policy);
    else
        load_in_boxes(p, tile, to, source, first_key, live, policy);
}

INLINE uint64_t eviction_policy(const fv_hopper *p, const fv_tile *tile) {
    return tile->sequence.q.length <= p->tiled.tiling.queries ? single_use_policy(p) : EVICT_NORMAL;
}

/* The scheduler warp is asked for the next tile while this many blocks of the current one are still to be
 * loaded. A longer lead gained nothing on the suite's `prefill` group, on an H100. */
enum { SCHEDULING_LEAD = 3 };

/* A loader's walk over the blocks of a job. */
typedef struct {
    const job *job;
    fv_interval live; /* the keys that may be read */
    uint64_t policy;
    int32_t ask_at; /* blocks that are left when this loader asks for the next tile; 0 if it does not */
} job_loads;

typedef struct {
    int32_t first_key;
    fv_interval live; /* counted from first_key */
} block_load;

/* Exactly one of a kernel's loaders `asks`. */
INLINE job_loads begin_loads(const fv_hopper *p, const job_reader *reader, bool asks) {
    const job *current = current_job(reader);
    fv_sequence s = current->tile.sequence;
    job_loads loads = {current, band_union(&p->tiled.problem, s, 0, s.q.length - 1),
                       eviction_policy(p, &current->tile),
                       asks && current->ends_tile ? min_i32(count_bits(reader->visit), SCHEDULING_LEAD) : 0};
    return loads;
}

INLINE block_load next_load(job_reader *reader, const job_loads *loads) {
    if (count_bits(reader->visit) == loads->ask_at)
        barrier_arrive_elected(shared_address(&reader->board->tile_wanted));
    int32_t first_key = key_at(loads->job, loads->job->blocks.first + take_last(&reader->visit));
    block_load block = {first_key, {loads->live.begin - first_key, loads->live.end - first_key}};
    return block;
}

INLINE void run_loader(const fv_hopper *p, const job_board *board, ring to, key_source source, bool asks) {
    job_reader reader = read_jobs(board);
    for (; open_job(&reader); close_job(&reader)) {
        job_loads loads = begin_loads(p, &reader, asks);
        box_window window = no_boxes();
        while (reader.visit) {
            block_load block = next_load(&reader, &loads);
            load_keys(p, &loads.job->tile, &to, source, &window, block.first_key, block.live, loads.policy);
        }
    }
}

#endif
