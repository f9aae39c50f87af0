/* A step of decoding in one launch. A small one takes a few microseconds, of which a schedule or a combine
 * kernel would be a third.
 *
 * A few thread blocks share a strip, and their warps take its slabs in turn, each through a ring of its own.
 * The warps of a block then merge their results in shared memory, and the last block to finish merges those
 * of the blocks. */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/direct/arrivals.h"
#include "cuda/kernels/direct/pieces.h"
#include "cuda/tile/padding.h"

enum { DEPTH = STEP_RING_SLABS };

/* The plan gives a thread block the part that its warps use. */
typedef struct {
    uint8_t queries[QUERIES_BYTES];
    bool is_last;
    uint8_t padding[STEP_FLAG_BYTES - sizeof(bool)];
    union {
        uint8_t rings[MOST_WARPS][DEPTH][SLAB_BYTES];
        warp_result results[MOST_WARPS];
    };
} shared_state;

static_assert(DEPTH >= 2 && DEPTH * V_KEYS <= 32, "the keys in a ring have the bits of a word");
static_assert(sizeof(warp_result) <= (size_t)DEPTH * SLAB_BYTES,
              "a warp's result takes no more than its ring");
static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");
static_assert((int)MOST_STEP_SPLITS <= (int)MOST_ARRIVALS, "a counter holds them");

/* A warp's part in a strip's keys: every `stride`-th slab from `first`. */
typedef struct {
    fv_interval live;
    int32_t splits; /* the blocks that share the strip */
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
        const uint8_t *mask = shared_mask_row(p, own) + key;
        uint32_t shown[V_KEYS];
        FOR_UNROLLED (i, V_KEYS) shown[i] = found.wanted & 1u << i ? mask[i] : 0;
        FOR_UNROLLED (i, V_KEYS)
            if (!shown[i]) found.wanted &= ~(1u << i);
    }
    return found;
}

/* A run of more rows than its hint said has several strips for each part, and leaves them to the first split.
 */
INLINE share find_share(const fv_direct *p, const run *own, int32_t row, int32_t warp) {
    share keys;
    keys.live = keys_of_rows(p, own, row, min_i32(row + STRIP_ROWS, own->rows));
    fv_interval slabs = blocks_of(keys.live, V_KEYS);
    bool is_hinted = own->rows <= p->work.parts.value * p->work.partial_rows;
    int32_t warps = thread_count() / 32;
    keys.splits = is_hinted ? own->splits : 1;
    keys.first = own->split < keys.splits ? slabs.begin + own->split * warps + warp : slabs.end;
    keys.stride = keys.splits * warps;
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

INLINE void run_share(strip *s, const fv_direct *p, const run *own, share *keys, int32_t row, int32_t warp,
                      uint64_t *arrivals) {
    const fv_attention *a = &p->problem;
    uint32_t loaded = 0; /* the keys in the ring, oldest first */
    shared_state *shared = (shared_state *)shared_memory();
    uint32_t ring = shared_address(shared->rings[warp]);
    if (warp == thread_count() / 32 - 1) copy_queries(p, own, row, shared_address(shared->queries));
    copy_commit();
    NO_UNROLL for (int32_t i = 0; i < DEPTH; i++) loaded |=
        refill(p, keys, i, ring + (uint32_t)i * SLAB_BYTES) << i * V_KEYS;
    begin_strip(s, p, own, row);
    COPY_WAIT((int)DEPTH);
    sync_block();
    if (keys->splits > 1 && thread_index() == thread_count() - 1) open_arrivals(arrivals);
    take_queries(&s->x, shared_address(shared->queries));

    float aside[ASIDE_FLOATS(V_DIM)];
    sum_length summed = {0, 0};
    uint32_t oldest = ring;
    NO_UNROLL for (int32_t slab = keys->first, next = DEPTH; slab < keys->end; slab += keys->stride, next++) {
        if (RARELY(next % 32 == 0)) keys->found = look_up(p, own, keys, next + lane_index());
        bound_sums(s, a, &summed, aside, V_KEYS, slab + keys->stride >= keys->end);
        uint32_t shown = loaded & low_bits(V_KEYS);
        COPY_WAIT(DEPTH - 1);
        sync_warp();
        if (shown) take_step(s, p, own, oldest, slab * V_KEYS, shown, false);
        sync_warp();
        loaded = loaded >> V_KEYS | refill(p, keys, next, oldest) << (DEPTH - 1) * V_KEYS;
        oldest = oldest + SLAB_BYTES == ring + DEPTH * SLAB_BYTES ? ring : oldest + SLAB_BYTES;
    }
}

/* ---- A block's strip ---- */

INLINE void run_strip(const fv_direct *p, const run *own, share *keys, int32_t row, int32_t warp) {
    shared_state *shared = (shared_state *)shared_memory();
    uint64_t *arrivals = keys->splits > 1 ? p->arrivals + first_split_block(p, own) : NULL;
    strip s;
    run_share(&s, p, own, keys, row, warp, arrivals);
    sync_block();
    publish_strip(&s, p, own, &shared->results[warp]);
    sync_block();
    /* One copy of the stores, which are long, serves both merges. */
    NO_UNROLL for (bool of_splits = false;; of_splits = true) {
        merge_rows(p, own, row, shared->results, keys->splits, of_splits);
        sync_block();
        if (of_splits || keys->splits == 1) return;
        if (thread_index() == thread_count() - 1) shared->is_last = arrive_last(arrivals, keys->splits);
        sync_block();
        if (!shared->is_last) return;
    }
}

KERNEL(fv_direct, p) {
    int32_t warp = shuffle(thread_index() / 32, 0);
    follow_earlier_kernels();
    run own = find_run(p);
    NO_UNROLL for (int32_t row = own.part * STRIP_ROWS; row < own.rows;
                   row += p->work.parts.value * STRIP_ROWS) {
        share keys = find_share(p, &own, row, warp);
        if (own.split < keys.splits) run_strip(p, &own, &keys, row, warp);
    }
    if (RARELY(has_padding_to_clear(&p->problem))) clear_padding(&p->problem, true);
}
