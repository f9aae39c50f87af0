/* The attention kernel's outer loops: over segments, blocks of keys, KV heads and panels. */
#ifndef FOVEA_CPU_KERNEL_TILE_H
#define FOVEA_CPU_KERNEL_TILE_H

#include "cpu/kernel/block.h"
#include "cpu/kernel/scores.h"
#include "cpu/kernel/softmax.h"

/* Takes one block of one KV head into the segment states of that head's panels. */
static void attend_block(workbench *w, const key_block *block, int32_t head) {
    bool converted = false;
    for (int32_t i = 0; i < w->head_panels; i++) {
        const panel *p = &w->panels[head * w->head_panels + i];
        visibility seen;
        find_visibility(w, p, block->origin, &seen);
        if (is_empty(seen.keys)) continue;
        if (!converted) convert_block(w, block, w->tile.first_head + head);
        converted = true;
        if (!p->segment->started) start_state(w, p, p->segment);

        float decay[PANEL_ROWS];
        compute_scores(w, p, seen.scored);
        modify_scores(w, p, &seen);
        compute_weights(w, p, seen.scored, p->segment, decay);
        weigh_values(w, p, seen.keys, decay, p->segment->values);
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
    fv_interval keys = intersection(tile_keys(w), (fv_interval){segment * size, segment * size + size});
    for (int32_t i = 0; i < w->panel_count; i++) w->panels[i].segment->started = false;
    if (is_empty(keys)) return;

    for (int32_t origin = keys.begin & -KEY_BLOCK; origin < keys.end; origin += KEY_BLOCK) {
        key_block block;
        locate_block(w, origin, keys, &block);
        for (int32_t head = 0; head < w->tile.heads; head++) attend_block(w, &block, head);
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
