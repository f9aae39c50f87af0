/* Launches the copies of operands: of one that the hardware cannot address, and of V in a better order. */
#include "cuda/ops/ops.h"

#include "cuda/ops/looping.h"

fovea_status fv_repack(fv_stream *stream, const fv_view *from, const fv_view *to) {
    enum { SECTOR_BYTES = 32 };
    int32_t bytes = dtype_bytes(to->dtype);
    fv_repack_params p = {.from = *from, .to = *to};
    /* Where tokens are adjacent, a warp takes a tile whose columns are whole sectors of the source and
     * whose rows are adjacent in the copy. */
    bool transposes = from->stride[TOKEN] == 1 && from->shape[CHANNEL] > 1;
    p.run_shift = transposes ? shift_for(SECTOR_BYTES / bytes, WARP_SHIFT) : 0;
    p.runs = ceil_div(to->shape[TOKEN], 1 << p.run_shift);
    p.heads_before_runs = from->stride[HEAD] < from->stride[TOKEN];
    p.pieces = ceil_div(to->shape[CHANNEL], REPACK_PIECE_BYTES / bytes);
    p.count = (int64_t)to->shape[BATCH] * to->shape[HEAD] * p.runs * p.pieces << p.run_shift;
    return launch_threads(stream, KERNEL_repack, p.count, &p);
}

fovea_status fv_order_values(fv_stream *stream, const fv_view *from, const fv_view *to) {
    fv_order_params p = {.from = *from, .to = *to, .head_tiles = ceil_div(to->shape[TOKEN], ORDER_TILE)};
    p.tiles = (int64_t)to->shape[BATCH] * to->shape[HEAD] * p.head_tiles;
    return launch_blocks(stream, KERNEL_order_values, p.tiles, &p);
}
