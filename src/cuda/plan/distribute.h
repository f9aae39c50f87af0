/* How a call's work is handed out to thread blocks, and so which kernels run around the matrix kernel. */
#ifndef FOVEA_CUDA_PLAN_DISTRIBUTE_H
#define FOVEA_CUDA_PLAN_DISTRIBUTE_H

#include "cuda/plan/forward.h"

INLINE int64_t query_tokens(const fv_attention *a) {
    return (int64_t)a->q_seqs.capacity * (a->q_seqs.offsets ? 1 : a->batch);
}

/* To the host, and with them where each sequence lies. */
INLINE bool lengths_are_known(const fv_attention *a) {
    return lengths_are_static(&a->q_seqs) && lengths_are_static(&a->kv_seqs) && !a->kv_seqs.slots;
}

/* For a plan that has its kernel and its tiling: all grids but that of kernels/summarize.c. */
fovea_status fv_plan_grids(const fv_gpu *gpu, const fv_choice *choice, fv_attention_plan *plan);

/* The most rows of partial results that the problem can need, with any hints or smaller shapes. */
int64_t fv_most_partial_rows(const fv_tiled *t, const fv_choice *choice);

/* Blocks for a kernel that strides over the work of this many warps. */
int64_t fv_striding_grid(const fv_gpu *gpu, fv_kernel kernel, int64_t warps);

#endif
