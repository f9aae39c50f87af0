/* Cutting a backward kernel's tiles into parts, and ordering them. */
#ifndef FOVEA_CUDA_PLAN_WALK_H
#define FOVEA_CUDA_PLAN_WALK_H

#include "cuda/shared/backward.h"
#include "cuda/shared/gpu.h"

typedef struct {
    fv_walk walk;
    int64_t items; /* at most */
    /* Whether a tile's gradients must be summed in memory, and the most rows of those sums, in all parts,
     * with any hints or smaller shapes. */
    bool sums;
    int64_t most_sum_rows;
} fv_walk_plan;

/* For a row of a matrix family whose pass holds keys or queries. */
fv_walk_plan fv_plan_walk(const fv_attention *a, const fv_variant *v, const fv_gpu *gpu, int32_t workers);

#endif
