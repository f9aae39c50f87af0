/* The ways to run a call on a direct kernel. short.c and step.c look for the quickest of their kind. */
#ifndef FOVEA_CUDA_PLAN_CANDIDATE_H
#define FOVEA_CUDA_PLAN_CANDIDATE_H

#include "cuda/shared/direct.h"
#include "cuda/shared/gpu.h"
#include "cuda/shared/splits.h"

/* A call's size, by its hints. */
typedef struct {
    const fv_attention *problem;
    const fv_gpu *gpu;
    int64_t runs;
    int32_t rows, strips; /* of the longest run */
    int32_t keys;         /* that it sees */
} fv_extent;

/* One way to run the call. */
typedef struct {
    fv_kernel kernel;
    float time; /* see cost.h */
    fv_block_size size;
    int32_t parts, splits;
    int32_t held_keys;   /* of a short kernel */
    int32_t most_splits; /* of a step kernel whose sequences share their splits; else 0 */
} fv_candidate;

INLINE void keep_quicker(fv_candidate *best, fv_candidate other) {
    if (other.time < best->time) *best = other;
}

/* Its registers allow a multiprocessor this many warps of a kernel. */
INLINE int32_t resident_warps(const fv_variant *v) {
    return v->threads / 32 * v->resident;
}

INLINE int32_t resident_blocks(const fv_gpu *gpu, const fv_variant *v, fv_block_size size) {
    return max_i32(min_i32(resident_warps(v) * 32 / size.threads, fv_blocks_that_fit(gpu, size.shared_bytes)),
                   1);
}

/* The steps of a tile of the kernel's rows. */
INLINE fv_estimate estimate_tile(const fv_attention *a, const fv_variant *v, fv_sequence s) {
    fv_tiling tiling = {.keys = v->keys, .queries = max_i32(v->rows / a->group, 1)};
    return estimate_steps(a, &tiling, s);
}

/* Replaces `best` if the family's kernel is quicker in some way. */
void fv_try_short_kernel(const fv_extent *e, int32_t family, fv_candidate *best);

/* Its kernel is KERNEL_COUNT and its time infinite if `kernel` does not suit the call. */
fv_candidate fv_choose_step(const fv_extent *e, fv_kernel kernel);

/* See fv_direct_plan. */
int64_t fv_most_split_blocks(const fv_attention *a, const fv_gpu *gpu);

#endif
