/* Attention for short sequences, and for calls too small to pay for a persistent grid. A thread block takes a
 * run, or a part of one. It brings the keys to shared memory, and its warps go through the strips in rounds.
 *
 * The plan gives a block only the warps and the shared memory that it needs, so a multiprocessor holds many,
 * and some load while the others compute. A strip is so little work that every instruction around its
 * products counts. */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/direct/held_keys.h"
#include "cuda/tile/output.h"
#include "cuda/tile/padding.h"

#if V_ROWS == 64
/* Goes from a slab that has been weighed through the open ones that follow it, and weighs each. They are
 * nearly all, and every instruction between two products keeps the team waiting, so they have a loop of their
 * own. */
INLINE void weigh_open_slabs(strip *s, const fv_direct *p, slab_walk *walk, float *scores, bool is_bare) {
    const fv_attention *a = &p->problem;
    int32_t count = trailing_zeros(~((walk->seen & ~walk->edges) >> 1));
    uint32_t address = slab_address(walk->offset);
    bool by_row = !is_bare && p->work.bias_by_row;
    bias_chunks chunks = {{{0}}}; /* a step ahead, because L2 takes longer than a product */
    if (by_row && count) load_bias_chunks(&chunks, s, p, walk->key + V_KEYS);
    NO_UNROLL for (int32_t ahead = V_KEYS; ahead <= count * V_KEYS; ahead += V_KEYS, address += SLAB_BYTES) {
        start_both(&s->x, address, scores, address + SLAB_BYTES);
        wide_bias bias = {{{0}}};
        if (by_row) bias = align_bias(chunks, s, p);
        finish_products(&s->x, scores);
        if (by_row) {
            add_wide_bias(scores, &bias, a->scale);
            load_bias_chunks(&chunks, s, p, walk->key + min_i32(ahead + V_KEYS, count * V_KEYS));
        } else if (!is_bare) {
            add_key_bias(scores, bias_address(p, walk->offset + ahead), a->scale);
        }
        softmax_next(&s->rows, s->x.weights, scores, V_KEYS, V_Q_TYPE, (is_bare ? a->scale : 1) * LOG2_E,
                     weight_limit(V_Q_TYPE, false), s->x.out, V_DIM);
    }
    advance(walk, count);
}

/* A warpgroup waits longer for a product than it works on the softmax, so this waits once in a step.
 * It leaves out hidden slabs only at the two ends. */
INLINE void visit_slabs(strip *s, const fv_direct *p, const run *own, slab_walk walk, bool is_bare) {
    if (!walk.seen) return;
    float scores[V_KEYS / 2];
    start_keys(&s->x, scores, slab_address(walk.offset));
    held_slab slab = current_slab(p, walk);
    slab_rules rules = find_slab_rules(s, p, own, slab, is_bare);
    finish_products(&s->x, scores);
    NO_UNROLL for (;;) {
        make_weights(s, p, slab, &rules, scores, is_bare);
        weigh_open_slabs(s, p, &walk, scores, is_bare);
        if (walk.seen == 1) break;
        start_both(&s->x, slab_address(walk.offset), scores, slab_address(walk.offset + V_KEYS));
        advance(&walk, 1);
        slab = current_slab(p, walk);
        rules = find_slab_rules(s, p, own, slab, is_bare);
        finish_products(&s->x, scores);
    }
    multiply_values(&s->x, slab_address(walk.offset));
}
#else
INLINE void visit_slabs(strip *s, const fv_direct *p, const run *own, slab_walk walk, bool is_bare) {
    NO_UNROLL for (; walk.seen; advance(&walk, 1)) {
        if (walk.seen & 1) take_step(s, p, own, current_slab(p, walk), is_bare);
    }
}
#endif

INLINE void visit_section(strip *s, const fv_direct *p, const run *own, section keys) {
    slab_walk walk = begin_walk(s, p, keys);
    if (has_bare_scores(p)) {
        visit_slabs(s, p, own, walk, true);
    } else {
        if (tests_every_key(s, p)) walk.edges = ~0u;
        visit_slabs(s, p, own, walk, false);
    }
}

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
        to.factor[r] = plain_factor(p, statistics[r]);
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
    section keys = {origin, keys_fit ? p->work.held_keys : p->work.held_keys / 2 & -V_KEYS, 0};
    /* The warps of a team make the same rounds, and so do all that have to meet for more keys. Those without
     * any rows make the first, to help with the loading. */
    int32_t first_row = rows.begin + warp * STRIP_ROWS;
    int32_t end = rows.end + (keys_fit ? warp * STRIP_ROWS % V_ROWS : warp * STRIP_ROWS);
    uint32_t queries = queries_address(p, warp);
    follow_earlier_kernels();
    copy_queries(p, own, first_row, queries);
    load_section(p, own, keys, live, warp);

    NO_UNROLL for (int32_t row = first_row; row < end || row == first_row; row += round) {
        strip s;
        float aside[ASIDE_FLOATS(V_DIM)];
        sum_length summed = {0, 0};
        begin_strip(&s, p, own, row);
        await_copies(row == first_row || !keys_fit);
        take_queries(&s.x, queries);
        if (!FLOATS) renew_queries(p, own, row + round, rows.end, queries);
        NO_UNROLL for (;;) {
            section visited = keys;
            bool is_last = keys.first + keys.count >= live.end;
            if (RARELY(!keys_fit)) {
                keys = (section){is_last ? origin : keys.first + keys.count, keys.count,
                                 keys.count - keys.offset};
                if (!is_last || row + round < end) load_section(p, own, keys, live, warp);
                bound_sums(&s, &p->problem, &summed, aside, keys.count, is_last);
            }
            if ((row & -V_ROWS) < rows.end) visit_section(&s, p, own, visited);
            if (is_last) break;
            await_copies(true);
        }
        if (FLOATS) renew_queries(p, own, row + round, rows.end, queries);
        if (row < rows.end) store_strip(&s, p, own);
    }
}

KERNEL(fv_direct, p) {
    int32_t warp = shuffle(thread_index() / 32, 0);
    if (p->work.has_device_indices) follow_earlier_kernels();
    run own = find_run(p, false);
    int32_t part_rows = divide(ceil_div(own.rows, V_ROWS) + p->work.parts.value - 1, &p->work.parts) * V_ROWS;
    fv_interval rows = {own.part * part_rows, min_i32((own.part + 1) * part_rows, own.rows)};
    if (rows.begin < rows.end) run_rows(p, &own, rows, warp);
    if (RARELY(has_padding_to_clear(&p->problem))) clear_padding(&p->problem, true);
}
