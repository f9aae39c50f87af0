/* The attention kernel's outer loops: over segments, blocks of keys, KV heads and panels. */
#ifndef FOVEA_CPU_KERNEL_TILE_H
#define FOVEA_CPU_KERNEL_TILE_H

#include "cpu/kernel/block.h"
#include "cpu/kernel/scores.h"
#include "cpu/kernel/softmax.h"
#include "cpu/kernel/wide.h"

static_assert(SEGMENT_UNIT % KEY_BLOCK == 0, "a segment starts on a block");

/* Takes what a panel sees of a block into its segment. Only a narrow panel has `rows`. */
static void attend_panel(workbench *w, const panel *p, const visibility *seen, const row_table *rows) {
    float decay[PANEL_ROWS];
    if (!p->segment->started) start_state(w, p, p->segment);
    if (rows) {
        score_narrow(w, p, rows, seen->scored);
    } else {
        score_wide(w, p, seen->scored);
    }
    modify_scores(w, p, seen);
    compute_weights(w, p, seen->scored, decay);
    if (rows) {
        weigh_narrow(w, p, rows, seen->keys, decay);
    } else {
        weigh_wide(w, p, seen->keys, decay);
    }
}

/* `head` counts from the tile's first. A block that no panel sees is not converted. */
static void attend_block(workbench *w, const key_block *block, int32_t head) {
    int32_t kv_head = w->tile.first_head + head;
    bool converted = false;
    for (int32_t i = 0; i < w->head_panels; i++) {
        const panel *p = &w->panels[head * w->head_panels + i];
        visibility seen;
        find_visibility(w, p, block->origin, &seen);
        if (is_empty(seen.keys)) continue;

        row_table rows;
        if (is_narrow(p) && readable_in_place(w->a)) {
            list_tensor_rows(w, block, kv_head, &rows);
        } else {
            if (!converted) convert_block(w, block, kv_head);
            converted = true;
            if (is_narrow(p)) list_converted_rows(w, &rows);
        }
        attend_panel(w, p, &seen, is_narrow(p) ? &rows : NULL);
    }
}

/* The keys that some row of the tile may see. */
static fv_interval tile_keys(const workbench *w) {
    fv_interval keys = {0, 0};
    for (int32_t i = 0; i < w->head_panels; i++) keys = hull(keys, w->panels[i].any_row);
    return keys;
}

/* Leaves each panel's result in its `segment`. */
static void run_segment(workbench *w, int32_t segment) {
    int32_t size = segment_keys(w->a, w->tile.spans);
    fv_interval needed = tile_keys(w);
    fv_interval keys = intersection(needed, (fv_interval){segment * size, segment * size + size});
    for (int32_t i = 0; i < w->panel_count; i++) w->panels[i].segment->started = false;
    if (is_empty(keys)) return;

    key_block block, next;
    locate_block(w, keys.begin & -KEY_BLOCK, needed, &next);
    while (next.origin < keys.end) {
        block = next;
        locate_block(w, block.origin + KEY_BLOCK, needed, &next);
        for (int32_t head = 0; head < w->tile.heads; head++) {
            bool last = head + 1 == w->tile.heads;
            expect_block(w, last ? &next : &block, w->tile.first_head + (last ? 0 : head + 1));
            attend_block(w, &block, head);
        }
    }
}

static void store_tile(const workbench *w) {
    for (int32_t i = 0; i < w->panel_count; i++) {
        const panel *p = &w->panels[i];
        if (!p->total->started) start_state(w, p, p->total);
        store_panel(w, p);
    }
}

static void attend(const fv_attention *a, const fv_tile *tile, void *scratch) {
    workbench *w = open_workbench(a, tile, scratch);
    for (int32_t i = 0; i < w->panel_count; i++) load_queries(w, &w->panels[i]);
    fv_interval segments = segments_of(a, tile->spans, tile_keys(w));
    for (int32_t segment = segments.begin; segment < segments.end; segment++) {
        run_segment(w, segment);
        for (int32_t i = 0; i < w->panel_count; i++) {
            panel *p = &w->panels[i];
            if (p->total->started) {
                join_state(w, p, p->segment);
            } else { /* joining would only copy */
                softmax_state *spare = p->total;
                p->total = p->segment, p->segment = spare;
            }
        }
    }
    store_tile(w);
}

static void attend_segment(const fv_attention *a, const fv_tile *tile, int32_t segment, void *partial,
                           void *scratch) {
    workbench *w = open_workbench(a, tile, scratch);
    char *memory = partial;
    for (int32_t i = 0; i < w->panel_count; i++) {
        panel *p = &w->panels[i];
        load_queries(w, p);
        p->segment = take(&memory, state_bytes(w->size, p->width));
    }
    run_segment(w, segment);
}

static void join_segments(const fv_attention *a, const fv_tile *tile, const void *partials, int32_t count,
                          void *scratch) {
    workbench *w = open_workbench(a, tile, scratch);
    const char *memory = partials;
    for (int32_t segment = 0; segment < count; segment++) {
        for (int32_t i = 0; i < w->panel_count; i++) {
            join_state(w, &w->panels[i], (const void *)memory);
            memory += state_bytes(w->size, w->panels[i].width);
        }
    }
    store_tile(w);
}

#define KERNEL_ENTRIES                                                                              \
    {                                                                                               \
        .name = "cpu_" ARCHITECTURE, .architecture = ARCHITECTURE, .panel_rows = PANEL_ROWS,        \
        .tile_panels = tile_panels, .scratch_bytes = scratch_bytes, .partial_bytes = partial_bytes, \
        .attend = attend, .attend_segment = attend_segment, .join_segments = join_segments,         \
    }

#endif
