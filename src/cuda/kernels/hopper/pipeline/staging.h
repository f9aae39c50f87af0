/* Storing a warp's rows through shared memory. Stores from registers hold a warp until the last sector
 * has left; the copy engine takes the rows away while the warp is already at its next tile. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_STAGING_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_STAGING_H

#include "cuda/kernels/hopper/pipeline/boxes.h"
#include "cuda/tile/output.h"
#include "ptx/barrier.h"

enum { STAGED_PANEL_BYTES = 16 * PANEL_BYTES }; /* a warp's part of one panel */

/* finish_rows, of which little is needed for a simple epilogue. */
INLINE row_targets finish_tile(const fv_tiled *t, const fv_tile *tile, int32_t warp_row,
                               const softmax_rows *rows, float unit) {
    if (!t->epilogue.simple || any_lane(tile->partial >= 0))
        return finish_rows(t, tile, warp_row, rows, unit, 0);
    row_targets to = {{NULL, NULL}, {0, 0}, {0, 0}, false};
    FOR_UNROLLED (r, 2) {
        float sum = quad_sum(rows->sum[r]);
        to.factor[r] = sum == 0 ? 0 : fast_reciprocal(sum) * t->problem.out_scale.value;
    }
    return to;
}

/* Columns 16 * slice and on, as four 8x8 matrices. */
INLINE void stage_slice(uint32_t panel, const float *out, int slice, const float *factor, int dtype) {
    uint32_t lane = (uint32_t)lane_index(), words[4];
    FOR_UNROLLED (i, 4) {
        const float *x = out + 8 * slice + 2 * i;
        words[i] = pack_pair(dtype, x[0] * factor[i % 2], x[1] * factor[i % 2]);
    }
    store_matrix_x4(panel + lane % 16 * PANEL_BYTES + ((slice % 4 * 2 + lane / 16) ^ lane % 8) * 16, words);
}

/* For a kernel whose `out` is mapped, and a tile that writes it. `buffer` is the warp's own, with room
 * for `room` panels; wider rows take several rounds. */
INLINE void store_staged(const fv_hopper *p, const fv_tile *tile, int32_t warp_row, const float *factor,
                         const float *out, int columns, int dtype, uint32_t buffer, int room) {
    const fv_tiling *tiling = &p->tiled.tiling;
    int32_t first = min_i32(warp_row * tiling->pack_inverse >> 16, tile->queries);
    fv_place place = {tile->sequence.q.entry, tile->sequence.q.first + tile->query + first};
    fv_interval wanted = {0, tile->queries - first};
    box_corner at = find_corner(&p->out, place, tile->head, wanted);

    int panels = (columns + 63) / 64;
    UNROLL for (int done = 0; done < panels; done += room) {
        tma_store_wait_read();
        sync_warp();
        UNROLL for (int slice = 4 * done; slice < min_i32(4 * (done + room), columns / 16); slice++)
            stage_slice(buffer + (uint32_t)(slice / 4 - done) * STAGED_PANEL_BYTES, out, slice, factor,
                        dtype);
        fence_async_proxy();
        sync_warp();
        UNROLL for (int i = done; i < min_i32(done + room, panels); i++)
            tma_store_elected(buffer + (uint32_t)(i - done) * STAGED_PANEL_BYTES, &p->out.map, 64 * i,
                              at.head, at.row, at.offset, at.lap);
        tma_store_commit();
    }
}

/* Stores a warp's rows: staged where the plan allows it, which is for `out` of `dtype`. */
INLINE void store_tile(const fv_hopper *p, const fv_tile *tile, int32_t warp_row, const row_targets *to,
                       const float *out, int dtype, uint32_t buffer, int room) {
    if (p->tiled.epilogue.staged && !to->partial)
        store_staged(p, tile, warp_row, to->factor, out, V_DIM_V, dtype, buffer, room);
    else
        store_rows(&p->tiled, to, out, V_DIM_V);
}

#endif
