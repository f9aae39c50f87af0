/* Attention for short sequences, which memory limits. A thread block takes a run, or a part of one. It brings
 * all the keys to shared memory at once, and its warps then go through the strips, each at its own pace.
 *
 * There is no pipeline. The plan gives a block only the warps and the shared memory that it needs, so a
 * multiprocessor holds many, and some load while the others compute. A strip is so little work that every
 * instruction around its products counts. A sequence that is longer than its hint has its keys loaded
 * piece by piece, for each round of strips anew. */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/direct/strip.h"
#include "cuda/tile/output.h"
#include "cuda/tile/padding.h"

static_assert(V_SHARED_KB * 1024 / SLAB_BYTES * 4 <= SHORT_MASK_BYTES, "a word for each slab");

/* Shared memory has the slabs, then a strip of Q for each warp, and then a word for each slab, whose bits are
 * the keys that the mask shows. */
INLINE uint32_t slab_address(int32_t key) {
    return shared_address(shared_memory()) + (uint32_t)key * (SLAB_BYTES / V_KEYS);
}

INLINE uint32_t queries_address(const fv_direct *p, int32_t warp) {
    return slab_address(p->work.held_keys) + (uint32_t)warp * QUERIES_BYTES;
}

INLINE uint32_t shown_address(const fv_direct *p, int32_t key) {
    return queries_address(p, thread_count() / 32) + (uint32_t)key / V_KEYS * 4;
}

INLINE uint32_t shown_keys(const fv_direct *p, int32_t key) {
    return p->work.mask_by_key ? warp_or(load_shared_32(shown_address(p, key))) : ~0u;
}

/* Fills shared memory with the `live` keys from `first` on. */
INLINE void load_keys(const fv_direct *p, const run *own, int32_t first, fv_interval live, int32_t warp) {
    fv_span kv = own->tile.sequence.kv;
    int32_t stride = thread_count() / 32 * V_KEYS, end = min_i32(first + p->work.held_keys, live.end);
    NO_UNROLL for (int32_t key = first + warp * V_KEYS; key < end; key += stride) {
        slab_source from = {{row_address(&p->k, kv.entry, kv.first + key, own->tile.kv_head),
                             row_address(&p->v, kv.entry, kv.first + key, own->tile.kv_head)},
                            bit_range(live.begin - key, end - key)};
        copy_slab(p, slab_address(key - first), from);
    }
    copy_commit();
    if (p->work.mask_by_key) {
        NO_UNROLL for (int32_t key = first + warp * V_KEYS; key < end; key += stride) {
            uint32_t shown = ballot(shared_mask_row(p, own)[min_i32(key + lane_index(), end - 1)]);
            if (lane_index() == 0) store_shared_32(shown_address(p, key - first), shown);
        }
    }
    COPY_WAIT(0);
    publish_slabs();
    sync_block();
}

/* This and the next go through the keys from `first` on, which are in shared memory. */
INLINE void visit_keys(strip *s, const fv_direct *p, const run *own, int32_t first, bool is_bare) {
    int32_t end = min_i32(first + p->work.held_keys, s->hull.end);
    NO_UNROLL for (int32_t key = max_i32(first, s->hull.begin & -V_KEYS); key < end; key += V_KEYS) {
        uint32_t shown = shown_keys(p, key - first);
        if (shown) take_step(s, p, own, slab_address(key - first), key, shown, is_bare);
    }
}

#if V_ROWS == 64
/* A warpgroup waits longer for a product than it works on the softmax, so this waits once in a step.
 * It leaves out hidden slabs only at the two ends. */
INLINE void visit_bare_keys(strip *s, const fv_direct *p, const run *own, int32_t first) {
    int32_t key = max_i32(first, s->hull.begin & -V_KEYS),
            end = min_i32(first + p->work.held_keys, s->hull.end);
    while (key < end && !shown_keys(p, key - first)) key += V_KEYS;
    while (key < end && !shown_keys(p, end - 1 - first)) end = (end - 1) & -V_KEYS;
    if (key >= end) return;
    float scores[V_KEYS / 2];
    multiply_keys(&s->x, scores, slab_address(key - first));
    NO_UNROLL for (;; key += V_KEYS) {
        hide_and_bias(s, p, own, scores, key, shown_keys(p, key - first), true);
        weigh_scores(s, scores, p->problem.scale * LOG2_E);
        if (key + V_KEYS >= end) break;
        multiply_both(&s->x, slab_address(key - first), scores, slab_address(key + V_KEYS - first));
    }
    multiply_values(&s->x, slab_address(key - first));
}
#else
INLINE void visit_bare_keys(strip *s, const fv_direct *p, const run *own, int32_t first) {
    visit_keys(s, p, own, first, true);
}
#endif

INLINE void store_strip(const strip *s, const fv_direct *p, const run *own) {
    const fv_attention *a = &p->problem;
    row_targets to;
    tile_row rows[2];
    fv_statistics statistics[2];
    FOR_UNROLLED (r, 2) {
        rows[r] = find_run_row(p, own, lane_row(s->row, r));
        statistics[r] = strip_statistics(s, a, r);
        to.start[r] = run_row_start(&p->out, own, rows[r]);
        to.columns[r] = rows[r].valid ? a->dim_v : 0;
        to.factor[r] = statistics[r].sum == 0 ? 0 : fast_reciprocal(statistics[r].sum) * a->out_scale.value;
    }
    if (RARELY(uses(a, RESULT_FEATURES))) {
        FOR_UNROLLED (r, 2)
            to.factor[r] =
                finish_row(a, &own->tile, rows[r], statistics[r], rows[r].valid && lane_column() == 0);
    }
    if (FLOATS)
        store_floats(&to, s->x.out, V_DIM);
    else
        store_halves(&to, s->x.out, V_DIM, V_Q_TYPE);
}

/* Once the warp has no more use for its buffer. */
INLINE void renew_queries(const fv_direct *p, const run *own, int32_t row, int32_t end, uint32_t buffer) {
    sync_warp();
    if (row < end) copy_queries(p, own, row, buffer);
}

INLINE void run_rows(const fv_direct *p, const run *own, fv_interval rows, int32_t warp) {
    fv_interval live = keys_of_rows(p, own, rows.begin, rows.end);
    int32_t round = thread_count() / 32 * STRIP_ROWS, origin = live.begin & -V_KEYS;
    bool keys_fit = live.end - origin <= p->work.held_keys;
    /* The warps of a team make the same rounds, and so do all that have to meet for more keys. */
    int32_t first_row = rows.begin + warp * STRIP_ROWS;
    int32_t end = rows.end + (keys_fit ? warp * STRIP_ROWS % V_ROWS : warp * STRIP_ROWS);
    uint32_t queries = queries_address(p, warp);
    copy_queries(p, own, first_row, queries);
    if (keys_fit) load_keys(p, own, origin, live, warp);

    NO_UNROLL for (int32_t row = first_row; row < end; row += round) {
        strip s;
        float aside[ASIDE_FLOATS(V_DIM)];
        sum_length summed = {0, 0};
        begin_strip(&s, p, own, row);
        copy_commit();
        COPY_WAIT(0);
        sync_warp();
        take_queries(&s.x, queries);
        if (!FLOATS) renew_queries(p, own, row + round, rows.end, queries);
        NO_UNROLL for (int32_t first = origin; first < live.end; first += p->work.held_keys) {
            if (RARELY(!keys_fit)) {
                sync_block();
                load_keys(p, own, first, live, warp);
                if ((row & -V_ROWS) >= rows.end) continue;
                bound_sums(&s, &p->problem, &summed, aside, p->work.held_keys,
                           live.end - first <= p->work.held_keys);
            }
            if (has_bare_scores(p))
                visit_bare_keys(&s, p, own, first);
            else
                visit_keys(&s, p, own, first, false);
        }
        if (FLOATS) renew_queries(p, own, row + round, rows.end, queries);
        if (row < rows.end) store_strip(&s, p, own);
    }
}

KERNEL(fv_direct, p) {
    int32_t warp = shuffle(thread_index() / 32, 0);
    follow_earlier_kernels();
    run own = find_run(p);
    int32_t part_rows = divide(ceil_div(own.rows, V_ROWS) + p->work.parts.value - 1, &p->work.parts) * V_ROWS;
    fv_interval rows = {own.part * part_rows, min_i32((own.part + 1) * part_rows, own.rows)};
    if (rows.begin < rows.end) run_rows(p, &own, rows, warp);
    if (RARELY(has_padding_to_clear(&p->problem))) clear_padding(&p->problem, true);
}
