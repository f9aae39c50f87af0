/* A step of decoding, without a schedule or a pipeline to set up: a small one takes a few microseconds.
 *
 * A few thread blocks share a strip, and their warps take its slabs in turn, each through a ring of its own.
 * The warps of a block then merge their results in shared memory. Those of the blocks are left to combine.c.
 */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/direct/warps.h"
#include "cuda/tile/padding.h"

enum { DEPTH = STEP_RING_SLABS };

/* The plan gives a thread block the part that its warps use. */
typedef struct {
    uint8_t queries[QUERIES_BYTES];
    union {
        uint8_t rings[MOST_WARPS][DEPTH][SLAB_BYTES];
        warp_result results[MOST_WARPS];
    };
} shared_state;

static_assert(DEPTH >= 2 && DEPTH * V_KEYS <= 32, "the keys in a ring have the bits of a word");
static_assert(sizeof(warp_result) <= (size_t)DEPTH * SLAB_BYTES,
              "a warp's result takes no more than its ring");
static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");

/* A warp's part in a strip's keys: every `stride`-th slab from `first`. */
typedef struct {
    fv_interval live;
    int32_t first, stride, end;
    slab_source found; /* lane i has the warp's slab number i, modulo 32 */
} share;

/* ---- A warp's keys ---- */

/* A slab lies within one page. A key that the mask hides from the whole run is not read. */
INLINE slab_source look_up(const fv_direct *p, const run *own, const share *keys, int32_t number) {
    const fv_sequences *seqs = &p->problem.kv_seqs;
    int32_t key = min_i32(keys->first + number * keys->stride, keys->end) * V_KEYS;
    slab_source found = {{0, 0}, bit_range(keys->live.begin - key, keys->live.end - key) & low_bits(V_KEYS)};
    if (!found.wanted) return found;
    FOR_UNROLLED (values, 2) {
        fv_place place = find_token(seqs, values ? seqs->v_pages : seqs->k_pages, own->tile.sequence.kv, key);
        found.rows[values] = row_address(values ? &p->v : &p->k, place.entry, place.token, own->tile.kv_head);
    }
    if (p->work.mask_by_key) {
        const uint8_t *mask = shared_row(&p->mask, own) + key;
        uint32_t shown[V_KEYS];
        FOR_UNROLLED (i, V_KEYS) shown[i] = found.wanted & 1u << i ? mask[i] : 0;
        FOR_UNROLLED (i, V_KEYS)
            if (!shown[i]) found.wanted &= ~(1u << i);
    }
    return found;
}

INLINE share find_share(const fv_direct *p, const run *own, int32_t row, int32_t warp) {
    share keys;
    keys.live = keys_of_rows(p, own, row, min_i32(row + STRIP_ROWS, own->rows));
    fv_interval slabs = blocks_of(keys.live, V_KEYS);
    int32_t warps = thread_count() / 32;
    keys.first = slabs.begin + own->split * warps + warp;
    keys.stride = own->splits * warps;
    keys.end = slabs.end;
    keys.found = look_up(p, own, &keys, lane_index());
    return keys;
}

INLINE slab_source source_of(const share *keys, int32_t number) {
    slab_source from;
    FOR_UNROLLED (i, 2) from.rows[i] = (uintptr_t)shuffle_wide((int64_t)keys->found.rows[i], number % 32);
    from.wanted = (uint32_t)shuffle((int32_t)keys->found.wanted, number % 32);
    return from;
}

/* Returns a bit for each key that it loads. */
INLINE uint32_t refill(const fv_direct *p, const share *keys, int32_t number, uint32_t stage) {
    slab_source from = source_of(keys, number);
    if (from.wanted) copy_slab(p, stage, from);
    copy_commit();
    return from.wanted;
}

INLINE void run_share(strip *s, const fv_direct *p, const run *own, share *keys, int32_t row, int32_t warp) {
    const fv_attention *a = &p->problem;
    uint32_t loaded = 0; /* the keys in the ring, oldest first */
    shared_state *shared = (shared_state *)shared_memory();
    uint32_t ring = shared_address(shared->rings[warp]);
    await_earlier_kernels();
    if (warp == thread_count() / 32 - 1) copy_queries(p, own, row, shared_address(shared->queries));
    copy_commit();
    NO_UNROLL for (int32_t i = 0; i < DEPTH; i++) loaded |=
        refill(p, keys, i, ring + (uint32_t)i * SLAB_BYTES) << i * V_KEYS;
    begin_strip(s, p, own, row);
    COPY_WAIT((int)DEPTH);
    sync_block();
    take_queries(&s->x, shared_address(shared->queries));

    float aside[ASIDE_FLOATS(V_DIM)];
    sum_length summed = {0, 0};
    uint32_t oldest = ring;
    NO_UNROLL for (int32_t slab = keys->first, next = DEPTH; slab < keys->end; slab += keys->stride, next++) {
        if (RARELY(next % 32 == 0)) keys->found = look_up(p, own, keys, next + lane_index());
        bound_sums(s, a, &summed, aside, V_KEYS, slab + keys->stride >= keys->end);
        uint32_t shown = loaded & low_bits(V_KEYS);
        held_slab held = {oldest, slab * V_KEYS, shown,
                          is_edge(s, slab * V_KEYS, shown) || tests_every_key(s, p), 0};
        COPY_WAIT(DEPTH - 1);
        sync_warp();
        if (shown) take_step(s, p, own, held, false);
        sync_warp();
        loaded = loaded >> V_KEYS | refill(p, keys, next, oldest) << (DEPTH - 1) * V_KEYS;
        oldest = oldest + SLAB_BYTES == ring + DEPTH * SLAB_BYTES ? ring : oldest + SLAB_BYTES;
    }
}

/* ---- A block's strip ---- */

INLINE void run_strip(const fv_direct *p, const run *own, int32_t row, int32_t warp) {
    shared_state *shared = (shared_state *)shared_memory();
    share keys = find_share(p, own, row, warp);
    strip s;
    run_share(&s, p, own, &keys, row, warp);
    /* Any earlier, and the next kernel's thread blocks would crowd the multiprocessors that have room now. */
    release_later_kernels();
    sync_block();
    publish_strip(&s, p, own, &shared->results[warp]);
    sync_block();
    merge_rows(p, own, row, shared->results);
    sync_block();
}

KERNEL(fv_direct, p) {
    int32_t warp = shuffle(thread_index() / 32, 0);
    if (p->work.has_device_indices) await_earlier_kernels();
    run own = find_run(p, true);
    int32_t end = own.split < own.splits ? own.rows : 0, stride = p->work.parts.value * STRIP_ROWS;
    NO_UNROLL for (int32_t row = own.part * STRIP_ROWS; row < end; row += stride)
        run_strip(p, &own, row, warp);
    if (RARELY(has_padding_to_clear(&p->problem))) clear_padding(&p->problem, true);
}
