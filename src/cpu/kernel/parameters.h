/* The gradients of the bias and the sinks. Many sequences and heads may share one of their elements, so each
 * has a pass of its own, in which one task sums all the terms of the elements that it writes. */
#ifndef FOVEA_CPU_KERNEL_PARAMETERS_H
#define FOVEA_CPU_KERNEL_PARAMETERS_H

#include "cpu/kernel/gradients.h"

/* A region's sums are [PANEL_ROWS][REGION_PITCH]. Along a broadcast axis, terms wrap around. */
enum { REGION_PITCH = REGION_KEYS + CACHE_LINE / sizeof(float) };
static_assert(REGION_KEYS % BACKWARD_KEYS == 0, "no block wraps");

/* Makes the panel the first of `queries` in one head, or as many of them as fit. */
static void place_in_head(workbench *w, gradient_panel *g, int32_t sequence, int32_t head,
                          fv_interval queries) {
    w->tile = (fv_cpu_tile){.spans = find_sequence(w->a, sequence),
                            .sequence = sequence,
                            .first_row = queries.begin,
                            .rows = queries.end - queries.begin};
    place_gradient_panel(w, g, 0, head, 1);
}

/* `sums` are those of the panel's first row and the block's key 0. */
static void add_to_region(const gradient_bench *bench, const panel *p, fv_interval keys, float *sums) {
    for (int32_t first = 0; first < p->rows; first += LANES) {
        const float *lanes = bench->d_scores + keys.begin * p->width + first;
        const float *row = transpose_from_lanes(bench->w, lanes, p->width, keys.end - keys.begin);
        for (int64_t r = first; r < min_i32(first + LANES, p->rows); r++) {
            float *to = sums + r * REGION_PITCH;
            for (int32_t key = keys.begin; key < keys.end; key += LANES, row += LANES)
                store(to + key, load(to + key) + load(row));
        }
    }
}

/* Adds the gradients of a placed panel's scores for `keys`, whose first is the region's column 0. */
static void add_panel_to_region(gradient_bench *bench, gradient_panel *g, fv_interval keys, float *sums) {
    workbench *w = bench->w;
    fv_interval needed = intersection(keys, g->rows.any_row);
    if (is_empty(needed)) return;
    load_gradient_panel(bench, g);
    for (int32_t origin = needed.begin & -BACKWARD_KEYS; origin < needed.end; origin += BACKWARD_KEYS) {
        visibility seen;
        if (has_lists(w->a)) search_lists(w, &g->rows, origin, &g->named, (uint32_t[NAMED_WORDS]){0});
        find_named_visibility(w, &g->rows, &g->named, origin, &seen);
        if (is_empty(seen.keys)) continue;
        key_block block;
        locate_block(w, origin, needed, &block);
        pack_block(w, &block, g->rows.head[0] / w->a->group);
        find_score_gradients(bench, g, &seen);
        add_to_region(bench, &g->rows, seen.scored, sums + (origin - keys.begin) % REGION_KEYS);
    }
}

/* Adds up the sums along the axes that d_bias lacks, and writes it. */
static void store_region(const fv_view *d_bias, const fv_bias_region *region, float *sums) {
    bool one_row = d_bias->shape[TOKEN] == 1, one_column = d_bias->shape[CHANNEL] == 1;
    for (int64_t r = 1; r < PANEL_ROWS && one_row; r++) {
        for (int32_t key = 0; key < REGION_KEYS; key += LANES)
            store(sums + key, load(sums + key) + load(sums + r * REGION_PITCH + key));
    }
    int32_t rows = one_row ? 1 : region->tokens.end - region->tokens.begin;
    int32_t columns = one_column ? 1 : region->keys.end - region->keys.begin;
    for (int32_t r = 0; r < rows; r++, sums += REGION_PITCH) {
        for (int32_t key = 1; key < REGION_KEYS && one_column; key++) sums[0] += sums[key];
        int64_t row =
            row_offset(d_bias, region->entries.begin, region->tokens.begin + r, region->heads.begin);
        store_row(d_bias, row + channel_offset(d_bias, region->keys.begin), sums, columns, 1);
    }
}

static void differentiate_bias(const fv_backward *b, const fv_bias_region *region, void *scratch) {
    const fv_attention *a = &b->forward;
    char *memory = scratch;
    gradient_bench *bench = open_gradient_bench(b, &(fv_cpu_tile){0}, &memory);
    gradient_panel *g = take_gradient_panel(&memory, bench->w->size);
    float *sums = memset(memory, 0, (size_t)float_bytes(PANEL_ROWS, REGION_PITCH));

    unit_state saved;
    start_unit(&saved);
    fv_interval sequences = a->q_seqs.offsets ? (fv_interval){0, a->batch} : region->entries;
    for (int32_t sequence = sequences.begin; sequence < sequences.end; sequence++) {
        fv_span span = find_span(&a->q_seqs, sequence);
        fv_interval wanted = {region->tokens.begin - span.first, region->tokens.end - span.first};
        fv_interval queries = intersection(wanted, (fv_interval){0, span.length});
        int64_t first_row = b->d_bias.shape[TOKEN] == 1 ? 0 : queries.begin - wanted.begin;
        for (; !is_empty(queries); queries.begin += PANEL_ROWS) {
            for (int32_t head = region->heads.begin; head < region->heads.end; head++) {
                place_in_head(bench->w, g, sequence, head, queries);
                add_panel_to_region(bench, g, region->keys, sums + first_row * REGION_PITCH);
            }
        }
    }
    finish_unit(&saved);
    store_region(&b->d_bias, region, sums);
}

/* A sink is a score like any other, whose value is zero. */
static float differentiate_sink(const fv_backward *b, int32_t head, void *scratch) {
    const fv_attention *a = &b->forward;
    char *memory = scratch;
    gradient_bench *bench = open_gradient_bench(b, &(fv_cpu_tile){0}, &memory);
    gradient_panel *g = take_gradient_panel(&memory, bench->w->size);
    float sink = a->sinks[head];
    double sum = 0;
    for (int32_t sequence = 0; sequence < a->batch && sink != -INFINITY; sequence++) {
        for (fv_interval queries = {0, find_span(&a->q_seqs, sequence).length}; !is_empty(queries);
             queries.begin += PANEL_ROWS) {
            place_in_head(bench->w, g, sequence, head, queries);
            for (int32_t r = 0; r < g->rows.rows; r++) {
                if (r % LANES == 0) load_delta(bench, g, r);
                float lse = load_statistic(bench->w, &g->rows, r, &a->lse);
                sum -= (double)(sink == lse ? 1 : expf(sink - lse)) * g->delta[r];
            }
        }
    }
    return (float)sum;
}

#endif
