/* When a call is better served by a thread block for each piece of work than by a persistent grid, and how
 * it is then cut. The kernels are in kernels/direct/. */
#ifndef FOVEA_CUDA_PLAN_DIRECT_H
#define FOVEA_CUDA_PLAN_DIRECT_H

#include "cuda/shared/direct.h"
#include "cuda/shared/gpu.h"

typedef struct {
    fv_kernel kernel; /* KERNEL_COUNT if the call is left to a persistent one */
    int64_t blocks;
    fv_block_size block_size;
    fv_direct_work work;
    /* The most thread blocks that write partial results, with any hints or smaller shapes. */
    int64_t most_split_blocks;
} fv_direct_plan;

/* For a problem whose operands have been repacked, if they need that. `tiled_time` is that of the
 * persistent kernel which would run it; see cost.h. */
fv_direct_plan fv_plan_direct(const fv_attention *a, const fv_gpu *gpu, float tiled_time);

#endif
