/* How a call's work is handed out to the workers, and so which kernels run around the matrix kernel. */
#ifndef FOVEA_CUDA_PLAN_DISTRIBUTE_H
#define FOVEA_CUDA_PLAN_DISTRIBUTE_H

#include "cuda/plan/choose.h"
#include "cuda/plan/spread.h"

/* Thread blocks of each kernel, in the order of launch; 0 leaves a kernel out. */
typedef struct {
    int64_t summarize, schedule, order_items, attention, combine;
} fv_grids;

/* Given t's problem, tiling and epilogue, fills in its distribution and all grids but `summarize`. */
fovea_status fv_distribute(const fv_gpu *gpu, const fv_choice *choice, fv_spread spread, fv_tiled *t,
                           fv_grids *grids);

/* The most rows of partial results that the problem can need, with any hints or smaller shapes. */
int64_t fv_most_partial_rows(const fv_tiled *t, const fv_choice *choice);

/* Blocks for a kernel that strides over the work of this many warps. */
int64_t fv_striding_grid(const fv_gpu *gpu, fv_kernel kernel, int64_t warps);

#endif
