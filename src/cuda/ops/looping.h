/* Launching kernels that loop over their work, for which any grid is correct. */
#ifndef FOVEA_CUDA_OPS_LOOPING_H
#define FOVEA_CUDA_OPS_LOOPING_H

#include "core/status.h"
#include "cuda/driver/launch.h"
#include "cuda/shared/operation_params.h"

enum { WARP_SHIFT = 5, MOST_BLOCKS = 1 << 24 };

static inline fovea_status launch_blocks(fv_stream *stream, fv_kernel kernel, int64_t blocks,
                                         const void *params) {
    return fv_launch(stream, kernel, min_i64(blocks, MOST_BLOCKS), params);
}

static inline fovea_status launch_threads(fv_stream *stream, fv_kernel kernel, int64_t threads,
                                          const void *params) {
    return launch_blocks(stream, kernel, ceil_div_i64(threads, fv_variants[kernel].threads), params);
}

/* The smallest shift, up to `most`, for which 2^shift is at least `count`. */
static inline int32_t shift_for(int64_t count, int32_t most) {
    int32_t shift = 0;
    while (shift < most && (1 << shift) < count) shift++;
    return shift;
}

typedef struct {
    fv_kernel f32, f16, bf16, any;
} kernel_set;

/* `dtype` is that of all inputs if every tensor has aligned vec8s, else 0. */
static inline fv_kernel choose_kernel(const fv_stream *stream, kernel_set set, int32_t dtype) {
    fv_kernel typed = dtype == FOVEA_F32 ? set.f32 : dtype == FOVEA_F16 ? set.f16 : set.bf16;
    return dtype && fv_kernel_runs_on(typed, stream->gpu) ? typed : set.any;
}

static inline fovea_status close_stream(fv_stream *stream, fovea_status status) {
    fv_stream_close(stream);
    return status;
}

#endif
