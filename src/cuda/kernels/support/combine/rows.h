/* Finding the rows that were split, and their partial results. */
#ifndef FOVEA_CUDA_KERNELS_SUPPORT_COMBINE_ROWS_H
#define FOVEA_CUDA_KERNELS_SUPPORT_COMBINE_ROWS_H

#include "cuda/kernels/kernel.h"
#include "cuda/tile/next_tile.h"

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
    split_row of_segment; /* with stream-K, what the rows have in common */
} row_list;

/* Without stream-K, all warps divide all rows. Those that a warp takes together are of one sequence. */
INLINE row_list list_split_rows(const fv_tiled *t) {
    int64_t rows = t->schedule ? t->schedule[t->problem.batch - 1].end_row : t->uniform.end_row;
    row_list list = {0};
    list.count = (int32_t)min_i64(rows, t->partial_rows);
    list.together = t->schedule ? t->problem.heads & -t->problem.heads : 32;
    list.warp = block_index() * WARPS + thread_index() / 32, list.warps = block_count() * WARPS;
    return list;
}

INLINE split_row find_split_row(const fv_tiled *t, uint32_t row) {
    split_row r = {0};
    uint32_t heads = (uint32_t)t->problem.heads;
    fv_sequence_work work = find_sequence_work(t, row, true);
    uint32_t rows = (uint32_t)work.sequence.q.length * heads, later = t->schedule ? 0 : row / rows;
    uint32_t at = t->schedule ? row - ((uint32_t)work.end_row - rows) : row - later * rows;
    r.tile.sequence = work.sequence;
    r.tile.sequence.q.entry += (int32_t)later;
    r.tile.index = work.index + (int32_t)later;
    r.tile.partial = work.first_partial + (int64_t)later * rows * work.splits + at;
    r.row.query = (int32_t)(at / heads), r.row.head = (int32_t)(at % heads), r.row.valid = true;
    r.splits = work.splits, r.pitch = (int32_t)rows;
    return r;
}

/* With stream-K, a few teams for each worker divide the rows of the tile that it began and did not end. A
 * team is a block or a warp. */
INLINE row_list list_stream_k_rows(const fv_tiled *t) {
    uint32_t workers = (uint32_t)(t->stream_k.ranges * t->stream_k.range_workers);
    int32_t warp = shuffle(thread_index() / 32, 0), team_warps = t->stream_k.combines_by_warps ? 1 : WARPS;
    uint32_t team = (uint32_t)(team_warps == 1 ? block_index() * WARPS + warp : block_index());
    uint32_t teams = (uint32_t)(team_warps == 1 ? block_count() * WARPS : block_count());
    int32_t worker = (int32_t)(team % workers);
    row_list list = {0};
    list.together = 32;
    list.warp = (int32_t)(team / workers) * team_warps + (team_warps == 1 ? 0 : warp);
    list.warps = (int32_t)(teams / workers) * team_warps;
    if (list.warp >= list.warps) return list; /* the last block may have warps to spare */

    work_line line = measure_line(t);
    fv_interval range = find_key_range(t, line, worker);
    if (range.begin == range.end) return list;
    segment last = find_segment(t, line.lane_end, range.end - 1);
    if (last.place.begin < range.begin || last.place.begin >= range.end || last.place.end == range.end)
        return list;
    split_row *r = &list.of_segment;
    r->tile = make_tile(&t->problem, &t->tiling, block_keys(t), item_of_segment(t, &last, range, worker));
    r->tile.partial = partial_buffer(t, worker, false);
    r->splits = range_at(line, last.place.end - 1) - worker / t->stream_k.range_workers + 1;
    r->pitch = (int32_t)partial_buffer(t, t->stream_k.range_workers, false);
    r->lead = (int32_t)partial_buffer(t, 0, true);
    list.count = r->tile.queries * t->tiling.pack;
    return list;
}

INLINE split_row find_stream_k_row(const fv_tiled *t, split_row r, int32_t row) {
    r.row = find_row(t, &r.tile, row);
    r.tile.partial += row;
    return r;
}

#endif
