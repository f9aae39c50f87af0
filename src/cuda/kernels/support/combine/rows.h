/* Finding the rows that were split, and their partial results. */
#ifndef FOVEA_CUDA_KERNELS_SUPPORT_COMBINE_ROWS_H
#define FOVEA_CUDA_KERNELS_SUPPORT_COMBINE_ROWS_H

#include "cuda/kernels/kernel.h"
#include "cuda/tile/walk.h"

enum { WARPS = V_THREADS / 32 };

/* A row to be combined, as one of its lanes sees it. A lane takes four channels from each of one or four
 * spans, and the spans cover the row. */
typedef struct {
    fv_tile tile; /* its `partial` is the row's first */
    tile_row row;
    int32_t splits, pitch; /* partial rows from one split to the next */
    int32_t lead;          /* the first split lies this much further on */
    int32_t channel, span; /* the lane's first, and the channels of a span */
} split_row;

/* Rows that some warps divide. */
typedef struct {
    int32_t count;
    int32_t together; /* the most that one warp may take at a time */
    int32_t warp, warps;
    split_row of_run; /* with shares, what the rows have in common */
} row_list;

/* With entries, all warps divide all rows. Those that a warp takes together have the same entry. */
INLINE row_list list_entry_rows(const fv_tiled *t) {
    int64_t rows = t->entries ? t->entries[t->problem.batch - 1].end_row : t->uniform.end_row;
    row_list list = {0};
    list.count = (int32_t)min_i64(rows, t->partial_rows);
    list.together = t->entries ? t->problem.heads & -t->problem.heads : 32;
    list.warp = block_index() * WARPS + thread_index() / 32, list.warps = block_count() * WARPS;
    return list;
}

INLINE split_row find_entry_row(const fv_tiled *t, uint32_t row) {
    split_row r = {0};
    uint32_t heads = (uint32_t)t->problem.heads;
    fv_entry entry = find_entry(t, row, true);
    uint32_t rows = (uint32_t)entry.sequence.q.length * heads, later = t->entries ? 0 : row / rows;
    uint32_t at = t->entries ? row - ((uint32_t)entry.end_row - rows) : row - later * rows;
    r.tile.sequence = entry.sequence;
    r.tile.sequence.q.entry += (int32_t)later;
    r.tile.index = entry.index + (int32_t)later;
    r.tile.partial = entry.first_partial + (int64_t)later * rows * entry.splits + at;
    r.row.query = (int32_t)(at / heads), r.row.head = (int32_t)(at % heads), r.row.valid = true;
    r.splits = entry.splits, r.pitch = (int32_t)rows;
    return r;
}

/* With shares, a few blocks for each slot divide the rows of the tile that it began and did not end. */
INLINE row_list list_run_rows(const fv_tiled *t) {
    uint32_t slots = (uint32_t)(t->sharing.gangs * t->sharing.gang), block = (uint32_t)block_index();
    int32_t slot = (int32_t)(block % slots);
    row_list list = {0};
    list.together = 32;
    list.warp = (int32_t)(block / slots) * WARPS + thread_index() / 32;
    list.warps = (int32_t)((uint32_t)block_count() / slots) * WARPS;

    work_line line = measure_line(t);
    fv_interval share = find_share(t, line, slot);
    if (share.begin == share.end) return list;
    run last = find_run(t, line.lane_end, share.end - 1);
    if (last.place.begin < share.begin || last.place.begin >= share.end || last.place.end == share.end)
        return list;
    split_row *r = &list.of_run;
    r->tile = make_tile(&t->problem, &t->tiling, item_of_run(t, &last, share, slot));
    r->tile.partial = partial_buffer(t, slot, false);
    r->splits = share_at(line, last.place.end - 1) - slot / t->sharing.gang + 1;
    r->pitch = (int32_t)partial_buffer(t, t->sharing.gang, false);
    r->lead = (int32_t)partial_buffer(t, 0, true);
    list.count = r->tile.queries * t->tiling.pack;
    return list;
}

INLINE split_row find_run_row(const fv_tiled *t, split_row r, int32_t row) {
    r.row = find_row(t, &r.tile, row);
    r.tile.partial += row;
    return r;
}

#endif
