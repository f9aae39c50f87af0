/* dq, dk and dv. A tile keeps its rows' dq to itself and walks its blocks of keys, adding to their dk and dv.
 *
 * Those sums are shared by all tiles of a KV head, which take turns at each block: the tile with the last
 * rows first, and within a tile the last panel first. Every sum therefore takes its terms in one order,
 * however the panels are grouped into tiles and whichever threads run them. */
#ifndef FOVEA_CPU_KERNEL_BACKWARD_H
#define FOVEA_CPU_KERNEL_BACKWARD_H

#include <stdatomic.h>

#include "cpu/kernel/gradients.h"
#include "cpu/pool.h"

enum { MOST_BACKWARD_PANELS = MAX_TILE_ROWS / PANEL_ROWS };
static_assert(KEY_SUMS_UNIT % GRANULE == 0, "there are sums for whole granules");

/* ---- Memory ---- */

static int32_t backward_panels(const fv_attention *a) {
    int64_t bytes = gradient_panel_bytes(measure_rows(a));
    return clamp_i32((int32_t)(BACKWARD_TILE_BYTES / bytes), 2, MOST_BACKWARD_PANELS);
}

/* A key's sums are its dk, its dv, and a spare cache line. That of a block's first key holds the block's
 * turn. */
static int64_t key_sum_bytes(const fv_attention *a) {
    row_sizes size = measure_rows(a);
    return float_bytes(1, size.key + size.value) + CACHE_LINE;
}

static float *sums_of_key(const fv_attention *a, void *sums, int32_t key) {
    return (float *)((char *)sums + key * key_sum_bytes(a));
}

/* The first row of the latest tile that has been through the block, or -1. */
static _Atomic int64_t *turn_of_block(const fv_attention *a, void *sums, int32_t origin) {
    return (_Atomic int64_t *)((char *)sums_of_key(a, sums, origin + 1) - CACHE_LINE);
}

static void open_key_sums(const fv_attention *a, fv_sequence s, void *sums) {
    for (int32_t origin = 0; origin < s.kv.length; origin += BACKWARD_KEYS)
        atomic_init(turn_of_block(a, sums, origin), -1);
}

/* ---- One block ---- */

/* sums[key] += the sum over the panel's rows of factors[key][row] * rows[row]. */
static void add_to_keys(workbench *w, const panel *p, fv_interval keys, const float *factors,
                        panel_operand rows, int32_t channels, float *sums) {
    int32_t count = keys.end - keys.begin;
    const packet *left = pack_left(factors + keys.begin * p->width, count * p->width, w->scores);
    multiply(&(product){.left = {left, p->width / PACK, 1},
                        .right = rows.rows,
                        .sums = sums_of_key(w->a, sums, keys.begin),
                        .right_pitch = rows.pitch,
                        .sums_pitch = key_sum_bytes(w->a) / (int64_t)sizeof(float),
                        .rows = count,
                        .lanes = (int32_t)round_up(channels, LANES),
                        .depth = p->rows,
                        .adds = true},
             &w->ahead);
}

static void search_tile_lists(const workbench *w, gradient_panel *const *panels, key_block *block) {
    uint32_t named[NAMED_WORDS] = {0};
    for (int32_t i = 0; i < w->panel_count; i++)
        search_lists(w, &panels[i]->rows, block->origin, &panels[i]->named, named);
    replace_unnamed_keys(block, named);
}

/* `sums` are those of the block's key 0. A block that no panel sees is not packed. */
static void differentiate_block(gradient_bench *bench, gradient_panel *const *panels, const key_block *block,
                                float *sums) {
    workbench *w = bench->w;
    const fv_backward *b = bench->b;
    left_operand keys = {0};
    for (int32_t i = w->panel_count - 1; i >= 0; i--) {
        const gradient_panel *g = panels[i];
        const panel *p = &g->rows;
        visibility seen;
        find_named_visibility(w, p, &g->named, block->origin, &seen);
        if (is_empty(seen.keys)) continue;
        if (!keys.data) {
            pack_block(w, block, w->tile.first_head);
            keys = transpose_block(w, block, w->keys, w->a->dim);
        }
        find_score_gradients(bench, g, &seen);
        if (w->a->softcap > 0) apply_cap_slopes(bench, p->width, seen.scored);
        if (has_dropout(w->a)) apply_dropout(w, p, &seen, 1, w->scores); /* dv takes the gain */
        if (b->dv.dtype) add_to_keys(w, p, seen.scored, w->scores, g->d_out, w->a->dim_v, sums + w->size.key);
        if (b->dk.dtype) add_to_keys(w, p, seen.scored, bench->d_scores, g->q, w->a->dim, sums);
        if (!b->dq.dtype) continue;
        pack_right(bench->d_scores, seen.scored, p->width);
        weigh_block(w, keys, w->a->dim, bench->d_scores, p->width, seen.keys, NULL, g->dq);
    }
}

/* `sums` are those of the sequence's key 0, here and below. */
static void clear_key_sums(const workbench *w, fv_interval keys, void *sums) {
    for (int32_t key = keys.begin & -GRANULE; key < padded(keys.end); key++)
        memset(sums_of_key(w->a, sums, key), 0, (size_t)float_bytes(1, w->size.key + w->size.value));
}

static void store_key_gradients(const gradient_bench *bench, fv_interval keys, void *sums) {
    const workbench *w = bench->w;
    const fv_view *dk = &bench->b->dk, *dv = &bench->b->dv;
    fv_span span = w->tile.spans.kv;
    int32_t head = w->tile.first_head;
    float scale = w->scale.scores * w->scale.unit; /* Q had the rest */
    for (int32_t key = keys.begin; key < keys.end; key++) {
        const float *row = sums_of_key(w->a, sums, key);
        int32_t token = span.first + key;
        if (dk->dtype) store_row(dk, row_offset(dk, span.entry, token, head), row, w->a->dim, scale);
        if (dv->dtype)
            store_row(dv, row_offset(dv, span.entry, token, head), row + w->size.key, w->a->dim_v,
                      w->a->dropout.gain);
    }
}

/* ---- One tile ---- */

/* The live keys in the blocks that the band of rows `first` to `last` touches. Neither end decreases from one
 * row to the next, so the tiles that visit a block are neighbours. */
static fv_interval visited_keys(const workbench *w, int64_t first, int64_t last) {
    const fv_attention *a = w->a;
    fv_interval live = live_keys(a, w->tile.spans);
    fv_interval band = band_union(a, w->tile.spans, (int32_t)(first / a->group), (int32_t)(last / a->group));
    return intersection(
        live, (fv_interval){band.begin & -BACKWARD_KEYS, (band.end + BACKWARD_KEYS - 1) & -BACKWARD_KEYS});
}

/* Not while another thread may be writing them, which that would slow. `end` is the turn that comes before.
 */
static void expect_key_sums(workbench *w, const key_block *block, void *sums, bool is_first, int64_t end) {
    if (is_empty(block->keys) || !(is_first || *turn_of_block(w->a, sums, block->origin) == end)) return;
    int64_t bytes = key_sum_bytes(w->a);
    const char *row = (const char *)sums_of_key(w->a, sums, block->keys.begin);
    for (int32_t key = block->keys.begin; key < block->keys.end; key++, row += bytes)
        w->ahead.rows[w->ahead.count++] = (byte_range){row, row + bytes - CACHE_LINE};
}

static void walk_blocks(gradient_bench *bench, gradient_panel *const *panels, void *sums) {
    workbench *w = bench->w;
    int64_t first = w->tile.first_row, end = first + w->tile.rows, rows = row_count(w->a, w->tile.spans);
    fv_interval keys = visited_keys(w, first, end - 1);
    /* What the tiles before and after this one in turn visit. */
    fv_interval before = end < rows ? visited_keys(w, end, rows - 1) : (fv_interval){0, 0};
    fv_interval after = first > 0 ? visited_keys(w, 0, first - 1) : (fv_interval){0, 0};

    key_block blocks[2];
    locate_block(w, keys.begin & -BACKWARD_KEYS, keys, &blocks[0]);
    for (int i = 0; !is_empty(blocks[i].keys); i ^= 1) {
        key_block *block = &blocks[i], *next = &blocks[i ^ 1];
        locate_block(w, block->origin + BACKWARD_KEYS, keys, next);
        expect_block(w, next, w->tile.first_head);
        expect_key_sums(w, next, sums, is_empty(intersection(before, next->keys)), end);
        if (has_lists(w->a)) search_tile_lists(w, panels, block);

        _Atomic int64_t *turn = turn_of_block(w->a, sums, block->origin);
        if (is_empty(intersection(before, block->keys))) {
            clear_key_sums(w, block->keys, sums);
        } else {
            for (int32_t waits = 0; *turn != end;) fv_back_off(&waits);
        }
        differentiate_block(bench, panels, block, sums_of_key(w->a, sums, block->origin));
        if (is_empty(intersection(after, block->keys))) store_key_gradients(bench, block->keys, sums);
        atomic_store_explicit(turn, first, memory_order_release);
    }
}

static void store_query_gradients(const gradient_bench *bench, const gradient_panel *g) {
    const workbench *w = bench->w;
    const panel *p = &g->rows;
    const fv_view *dq = &bench->b->dq;
    for (int32_t first = 0; first < p->rows; first += LANES) {
        const float *rows = transpose_from_lanes(w, g->dq + first, p->width, w->size.key);
        for (int32_t r = first; r < min_i32(first + LANES, p->rows); r++, rows += w->size.key)
            store_row(dq, query_offset(w, p, r, dq), rows, w->a->dim, w->a->scale);
    }
}

static void differentiate(const fv_backward *b, const fv_cpu_tile *tile, void *sums, void *scratch) {
    char *memory = scratch;
    gradient_bench *bench = open_gradient_bench(b, tile, &memory);
    workbench *w = bench->w;
    gradient_panel *panels[MOST_BACKWARD_PANELS];
    for (int32_t i = 0; i < w->panel_count; i++) {
        gradient_panel *g = panels[i] = take_gradient_panel(&memory, w->size);
        place_gradient_panel(w, g, i * PANEL_ROWS, tile->first_head * w->a->group, w->a->group);
        load_gradient_panel(bench, g);
        memset(g->dq, 0, (size_t)float_bytes(g->rows.width, w->size.key));
    }
    unit_state saved;
    start_unit(&saved);
    walk_blocks(bench, panels, sums);
    finish_unit(&saved);
    for (int32_t i = 0; i < w->panel_count && b->dq.dtype; i++) store_query_gradients(bench, panels[i]);
}

#endif
