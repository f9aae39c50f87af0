/* The producer warps of the Hopper kernels: a planner that finds the work and loads Q, and a loader
 * each for K and V. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PRODUCER_H
#define FOVEA_CUDA_KERNELS_HOPPER_PRODUCER_H

#include "cuda/kernels/hopper/boxes.h"
#include "cuda/kernels/hopper/jobs.h"
#include "ptx/memory.h"

/* `latent` has no panels in a kernel without q_v. */
INLINE void load_queries(const fv_hopper *p, const fv_tile *tile, ring *q, panel_layout layout,
                         panel_layout latent) {
    const fv_tiling *tiling = &p->tiled.tiling;
    fv_interval wanted = {0, tile->queries};
    fv_place place = {tile->sequence.q.entry, tile->sequence.q.first + tile->query};
    await_empty(q);
    if (elect_one()) {
        uint32_t to = ring_buffer(q), full = full_barrier(q);
        int32_t panels = layout.panels + latent.panels;
        barrier_expect(full, (uint32_t)(tiling->queries * tiling->pack * panels * PANEL_BYTES));
        load_box(to, full, &p->q, layout, find_corner(&p->q, place, tile->head, wanted), EVICT_FIRST);
        load_box(to, full, &p->q_v, latent, find_corner(&p->q_v, place, tile->head, wanted), EVICT_FIRST);
    }
    advance(q);
}

INLINE void publish(const fv_attention *a, job_queue *queue, ring *jobs, const fv_tile *tile,
                    block_set blocks, bool ends_tile) {
    await_empty(jobs);
    if (elect_one()) {
        job *next = &queue->jobs[ring_stage(jobs)];
        if (tile) next->tile = *tile, next->band = find_band(a, tile);
        next->blocks = blocks;
        next->ends_tile = ends_tile;
        barrier_arrive(full_barrier(jobs));
    }
    advance(jobs);
}

/* Brings a job's page numbers into L1, a lane for each block, so that no loader waits for them. */
INLINE void prefetch_pages(const fv_sequences *seqs, const fv_tile *tile, block_set blocks, int32_t keys) {
    fv_span kv = tile->sequence.kv;
    int32_t key = (blocks.first + lane_index()) * keys;
    if (!seqs->k_pages || !(blocks.visit >> lane_index() & 1) || key >= kv.length) return;
    int64_t at = kv.entry * seqs->page_stride + (uint32_t)(kv.first + key) / (uint32_t)seqs->page_size;
    prefetch_to_l1(seqs->k_pages + at);
    prefetch_to_l1(seqs->v_pages + at);
}

INLINE void run_planner(const fv_hopper *p, job_queue *queue, ring q, panel_layout layout,
                        panel_layout latent, int32_t keys) {
    const fv_tiled *t = &p->tiled;
    ring jobs = job_ring(queue);
    int32_t item = first_item(t);
    fv_tile tile;
    if (!tiles_are_static(t)) await_earlier_kernels();
    for (uint32_t phase = 0; locate_item(t, item, &tile); phase ^= 1) {
        await_earlier_kernels();
        release_later_kernels();
        block_set blocks = first_blocks(t, &tile, keys);
        for (bool first = true; blocks.visit; first = false) {
            prefetch_pages(&t->problem.kv_seqs, &tile, blocks, keys);
            block_set later = later_blocks(t, &tile, blocks, keys);
            publish(&t->problem, queue, &jobs, &tile, blocks, !later.visit);
            if (first) load_queries(p, &tile, &q, layout, latent);
            blocks = later;
        }
        barrier_wait(shared_address(&queue->tile_wanted), phase);
        item = claim_item(t, item);
    }
    block_set none = {0, 0, 0, 0};
    publish(&t->problem, queue, &jobs, NULL, none, true);
}

/* K or V, as its loader sees it. */
typedef struct {
    const fv_key_maps *maps;
    const int32_t *pages;
    panel_layout layout;
} key_source;

/* Loads any block, a box for each lane at a time. `live` counts from the block's first key. */
INLINE void load_in_boxes(const fv_hopper *p, const fv_tile *tile, ring *to, key_source source,
                          int32_t first_key, fv_interval live, uint64_t policy) {
    int32_t keys = source.layout.rows;
    bool cut_twice = live.begin > 0 && live.end < keys && live.begin < live.end;
    int32_t box = cut_twice ? 1 : p->box_keys;
    const fv_map *map = cut_twice ? &source.maps->rows : &source.maps->boxes;

    NO_UNROLL for (int32_t done = 0; done < keys; done += 32 * box) {
        int32_t row = done + lane_index() * box;
        fv_interval wanted = {max_i32(live.begin - row, 0), min_i32(live.end - row, box)};
        fv_place place = {0, 0};
        if (row < keys && wanted.begin < wanted.end)
            place = find_token(&p->tiled.problem.kv_seqs, source.pages, tile->sequence.kv, first_key + row);
        else
            wanted.begin = wanted.end = 0;
        if (done == 0) { /* after the page lookup, to hide its latency */
            await_empty(to);
            if (elect_one())
                barrier_expect(full_barrier(to), (uint32_t)(keys * source.layout.panels * PANEL_BYTES));
            sync_warp();
        }
        if (row < keys)
            load_box(ring_buffer(to) + (uint32_t)(row * PANEL_BYTES), full_barrier(to), map, source.layout,
                     find_corner(map, place, tile->kv_head, wanted), policy);
        sync_warp();
    }
    advance(to);
}

/* The usual block, unpaged and whole, takes few instructions: they compete with a consumer's. */
INLINE void load_keys(const fv_hopper *p, const fv_tile *tile, ring *to, key_source source, int32_t first_key,
                      fv_interval live, uint64_t policy) {
    fv_interval whole = {0, source.layout.rows};
    if (source.pages || live.begin > 0 || live.end < whole.end) {
        load_in_boxes(p, tile, to, source, first_key, live, policy);
        return;
    }
    fv_place place = {tile->sequence.kv.entry, tile->sequence.kv.first + first_key};
    box_corner at = find_corner(&source.maps->boxes, place, tile->kv_head, whole);
    await_empty(to);
    if (elect_one()) {
        barrier_expect(full_barrier(to), (uint32_t)(whole.end * source.layout.panels * PANEL_BYTES));
        load_box(ring_buffer(to), full_barrier(to), &source.maps->boxes, source.layout, at, policy);
    }
    advance(to);
}

/* Keys that no other tile reads need not stay in L2. */
INLINE uint64_t eviction_policy(const fv_tiling *tiling, const fv_tile *tile) {
    return reads_keys_once(tiling, tile->sequence) ? EVICT_FIRST : EVICT_NORMAL;
}

enum { PLANNING_LEAD = 3 };

/* One of the loaders `asks` the planner for the next tile, when PLANNING_LEAD blocks are left. */
INLINE void run_loader(const fv_hopper *p, const job_queue *queue, ring to, key_source source, bool asks) {
    const fv_tiled *t = &p->tiled;
    job_reader reader = read_jobs(queue);
    for (; open_job(&reader); close_job(&reader)) {
        const job *current = current_job(&reader);
        fv_sequence s = current->tile.sequence;
        fv_interval live = band_union(&t->problem, s, 0, s.q.length - 1);
        uint64_t policy = eviction_policy(&t->tiling, &current->tile);
        int32_t ask_at = asks && current->ends_tile ? min_i32(count_bits(reader.visit), PLANNING_LEAD) : 0;
        while (reader.visit) {
            if (count_bits(reader.visit) == ask_at)
                barrier_arrive_elected(shared_address(&queue->tile_wanted));
            int32_t first_key = (current->blocks.first + take_last(&reader.visit)) * source.layout.rows;
            fv_interval here = {live.begin - first_key, live.end - first_key};
            load_keys(p, &current->tile, &to, source, first_key, here, policy);
        }
    }
}

#endif
