/* The forward pass's outer loops: over segments, blocks of keys, KV heads and panels. */
#ifndef FOVEA_CPU_KERNEL_FORWARD_H
#define FOVEA_CPU_KERNEL_FORWARD_H

#include "cpu/kernel/block.h"
#include "cpu/kernel/dropout.h"
#include "cpu/kernel/listed.h"
#include "cpu/kernel/softmax.h"
#include "cpu/kernel/thin.h"

static_assert(SEGMENT_UNIT % KEY_BLOCK == 0, "a segment starts on a block");

/* ---- Memory ---- */

/* A narrow panel's queries stay floats. */
static int64_t query_bytes(row_sizes size, int32_t width) {
    return float_bytes(width, width < LANES ? size.query : size.query / PACK);
}

static int64_t panel_bytes(row_sizes size) {
    return query_bytes(size, FORWARD_ROWS) + 2 * state_bytes(size, FORWARD_ROWS);
}

static int32_t tile_panels(const fv_attention *a) {
    return clamp_i32((int32_t)(TILE_BYTES / panel_bytes(measure_rows(a))), 2, MAX_TILE_ROWS / FORWARD_ROWS);
}

static int64_t partial_bytes(const fv_attention *a, int32_t rows) {
    row_sizes size = measure_rows(a);
    int32_t rest = rows % FORWARD_ROWS;
    return rows / FORWARD_ROWS * state_bytes(size, FORWARD_ROWS) +
           (rest ? state_bytes(size, panel_width(rest)) : 0);
}

/* What open_tile takes, at most. */
static int64_t scratch_bytes(const fv_attention *a) {
    row_sizes size = measure_rows(a);
    int32_t panels = tile_panels(a);
    return workbench_bytes(size) + round_up(panels * (int64_t)sizeof(panel), CACHE_LINE) +
           panels * panel_bytes(size);
}

static workbench *open_tile(const fv_attention *a, const fv_cpu_tile *tile, char *memory) {
    workbench *w = open_workbench(a, tile, (pass_shape){FORWARD_ROWS, KEY_BLOCK}, &memory);
    w->panels = take(&memory, w->panel_count * (int64_t)sizeof(panel));
    for (int32_t i = 0; i < w->panel_count; i++) {
        panel *p = &w->panels[i];
        int32_t group = forward_group(a), first_head = (tile->first_head + i / w->head_panels) * group;
        place_panel(w, p, i % w->head_panels * FORWARD_ROWS, first_head, group);
        p->width = panel_width(p->rows);
        p->queries = take(&memory, query_bytes(w->size, p->width));
        p->total = take(&memory, state_bytes(w->size, p->width));
        p->segment = take(&memory, state_bytes(w->size, p->width));
        p->total->started = false;
    }
    return w;
}

/* ---- One block ---- */

/* Multiplies w->scores by the scale of each key. */
static void apply_cache_scale(workbench *w, const panel *p, const visibility *seen, const fv_scale *scale) {
    if (is_one(scale)) return;
    int32_t alike = seen->numbers && scale->block ? 1 : GRANULE; /* keys */
    for (int32_t key = seen->scored.begin; key < seen->scored.end; key += alike) {
        float factor = scale_at(scale, w->tile.sequence, key_number(seen, key), p->head[0] / w->a->group);
        if (alike == GRANULE) scale_scores(w, p, (fv_interval){key, key + GRANULE}, factor);
        for (int32_t lane = 0; alike == 1 && lane < p->width; lane++)
            w->scores[key * p->width + lane] *= factor;
    }
}

/* Turns the dot products in w->scores into weights, and takes them into the panel's segment.
 *
 * Only rows that were packed as floats have been dequantised. Otherwise the scores take K's scale, and V's
 * goes to the weights, or to the output if the weights will be rounded. */
static void apply_softmax(workbench *w, const panel *p, const visibility *seen, float decay[PANEL_ROWS]) {
    if (!p->segment->started) start_state(w, p, p->segment);
    bool dequantised = PACK == 1 && !(is_narrow(p) && readable_in_place(w->a));
    if (!dequantised) apply_cache_scale(w, p, seen, &w->a->k_scale);
    cap_scores(w, p, seen);
    bias_and_hide_scores(w, p, seen);
    compute_weights(w, p, seen->scored, !has_dropout(w->a), decay);
    if (!dequantised && PACK == 1) apply_cache_scale(w, p, seen, &w->a->v_scale);
    if (!has_dropout(w->a)) return;
    apply_dropout(w, p, seen, 1, w->scores); /* the output takes the gain */
    if (!is_narrow(p)) pack_right(w->scores, seen->scored, p->width);
}

static void attend_wide(workbench *w, const panel *p, const visibility *seen,
                        left_operand transposed_values) {
    float decay[PANEL_ROWS];
    dot_block(w, w->keys, p->queries, score_depth(w), p->width, seen->scored, w->scores);
    apply_softmax(w, p, seen, decay);
    weigh_block(w, transposed_values, w->a->dim_v, w->scores, p->width, seen->keys, decay,
                p->segment->values);
}

static void attend_thin(workbench *w, const panel *p, const visibility *seen, const row_table *rows) {
    float decay[PANEL_ROWS];
    score_thin(w, p, rows, seen->scored);
    apply_softmax(w, p, seen, decay);
    weigh_thin(w, p, rows, seen->scored, decay);
}

static void attend_narrow(workbench *w, const panel *p, const visibility *seen, const row_table *rows) {
    float decay[PANEL_ROWS];
    score_narrow(w, p, rows, seen->scored);
    apply_softmax(w, p, seen, decay);
    weigh_narrow(w, p, rows, seen->keys, decay);
}

/* Whether a panel reads the block where it lies. A thin one takes whole granules, so it needs the zeros that
 * packing puts around anything else. */
static bool reads_in_place(const workbench *w, const panel *p, const key_block *block) {
    if (!has_values_by_row(p) || !readable_in_place(w->a)) return false;
    return is_narrow(p) || (w->a->dim | w->a->dim_v | block->keys.begin | block->keys.end) % GRANULE == 0;
}

/* `head` counts groups from the tile's first, here and below. */
static int32_t find_kv_head(const workbench *w, int32_t head) {
    return w->panels[head * w->head_panels].head[0] / w->a->group;
}

/* A block that no panel sees is not packed. */
static void attend_block(workbench *w, const key_block *block, int32_t head) {
    int32_t kv_head = find_kv_head(w, head);
    bool packed = false;
    left_operand values = {0};
    for (int32_t i = 0; i < w->head_panels; i++) {
        const panel *p = &w->panels[head * w->head_panels + i];
        visibility seen;
        if (block->order == GATHERED) {
            find_gathered_visibility(w, p, block, &seen);
        } else {
            find_visibility(w, p, block->origin, &seen);
        }
        if (is_empty(seen.keys)) continue;
        bool in_place = reads_in_place(w, p, block);
        if (!in_place && !packed) pack_block(w, block, kv_head);
        packed |= !in_place;
        if (!has_values_by_row(p)) {
            if (!values.data) values = transpose_block(w, block, w->values, w->a->dim_v);
            attend_wide(w, p, &seen, values);
            continue;
        }
        row_table rows; /* such a panel is the head's last, so it may overwrite what was packed */
        if (in_place) {
            list_tensor_rows(w, block, kv_head, &rows);
        } else {
            list_packed_rows(w, block, &rows);
        }
        if (is_thin(p)) {
            attend_thin(w, p, &seen, &rows);
        } else {
            attend_narrow(w, p, &seen, &rows);
        }
    }
}

/* ---- One tile ---- */

/* The keys that some row of the tile may see, widened to whole granules as far as keys are live. A panel
 * multiplies whole granules, so it then meets the same keys, and the same NaN, in whichever tile it is. */
static fv_interval tile_keys(const workbench *w) {
    fv_interval keys = {0, 0};
    for (int32_t i = 0; i < w->head_panels; i++) keys = hull(keys, w->panels[i].any_row);
    return intersection(whole_granules(keys), live_keys(w->a, w->tile.spans));
}

/* Where a tile's blocks come from. */
typedef struct {
    fv_interval needed; /* keys, or positions in the list */
    tile_list listed;
} block_source;

static block_source find_source(const workbench *w) {
    if (!has_lists(w->a)) return (block_source){tile_keys(w)};
    tile_list listed = find_tile_list(w);
    return (block_source){{0, listed.list.count * w->a->lists.key_block}, listed};
}

/* Takes a block from the front of `rest`, which is part of what is needed, and tells whether there was one.
 * If not, the block may still have keys of the next segment, to be prefetched. */
static bool take_block(const workbench *w, const block_source *source, fv_interval *rest, key_block *block) {
    if (has_lists(w->a)) {
        gather_block(w, &source->listed, rest, block);
        return !is_empty(block->keys);
    }
    locate_block(w, rest->begin & -KEY_BLOCK, source->needed, block);
    rest->begin = block->origin + KEY_BLOCK;
    return block->origin < rest->end;
}

/* Leaves each panel's result in its `segment`. */
static void run_segment(workbench *w, const block_source *source, int32_t segment) {
    int32_t size = segment_keys(w->a, w->tile.spans);
    fv_interval keys = intersection(source->needed, (fv_interval){segment * size, segment * size + size});
    for (int32_t i = 0; i < w->panel_count; i++) w->panels[i].segment->started = false;
    if (is_empty(keys)) return;

    unit_state saved;
    bool multiplies = !is_narrow(&w->panels[0]);
    if (multiplies) start_unit(&saved);
    key_block blocks[2];
    bool more = take_block(w, source, &keys, &blocks[0]);
    for (int i = 0; more; i ^= 1) {
        key_block *block = &blocks[i], *next = &blocks[i ^ 1];
        more = take_block(w, source, &keys, next);
        for (int32_t head = 0; head < w->tile.heads; head++) {
            bool last = head + 1 == w->tile.heads;
            expect_block(w, last ? next : block, find_kv_head(w, last ? 0 : head + 1));
            attend_block(w, block, head);
        }
    }
    if (multiplies) finish_unit(&saved);
}

static void store_tile(const workbench *w) {
    for (int32_t i = 0; i < w->panel_count; i++) {
        const panel *p = &w->panels[i];
        if (!p->total->started) start_state(w, p, p->total);
        store_panel(w, p);
    }
}

static void attend(const fv_attention *a, const fv_cpu_tile *tile, void *scratch) {
    workbench *w = open_tile(a, tile, scratch);
    for (int32_t i = 0; i < w->panel_count; i++) load_queries(w, &w->panels[i]);
    block_source source = find_source(w);
    fv_interval segments = segments_of(a, tile->spans, source.needed);
    for (int32_t segment = segments.begin; segment < segments.end; segment++) {
        run_segment(w, &source, segment);
        for (int32_t i = 0; i < w->panel_count; i++) {
            panel *p = &w->panels[i];
            if (p->total->started) {
                join_state(w, p, p->segment);
            } else { /* joining would only copy */
                softmax_state *spare = p->total;
                p->total = p->segment;
                p->segment = spare;
            }
        }
    }
    store_tile(w);
}

static void attend_segment(const fv_attention *a, const fv_cpu_tile *tile, int32_t segment, void *partial,
                           void *scratch) {
    workbench *w = open_tile(a, tile, scratch);
    char *memory = partial;
    for (int32_t i = 0; i < w->panel_count; i++) {
        panel *p = &w->panels[i];
        load_queries(w, p);
        p->segment = take(&memory, state_bytes(w->size, p->width));
    }
    block_source source = find_source(w);
    run_segment(w, &source, segment);
}

static void join_segments(const fv_attention *a, const fv_cpu_tile *tile, const void *partials, int32_t count,
                          void *scratch) {
    workbench *w = open_tile(a, tile, scratch);
    const char *memory = partials;
    for (int32_t segment = 0; segment < count; segment++) {
        for (int32_t i = 0; i < w->panel_count; i++) {
            join_state(w, &w->panels[i], (const void *)memory);
            memory += state_bytes(w->size, w->panels[i].width);
        }
    }
    store_tile(w);
}

#endif
