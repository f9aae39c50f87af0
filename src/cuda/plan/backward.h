/* Everything that is decided about a backward call before anything is launched. */
#ifndef FOVEA_CUDA_PLAN_BACKWARD_H
#define FOVEA_CUDA_PLAN_BACKWARD_H

#include "cuda/shared/backward.h"
#include "cuda/shared/gpu.h"

/* The matrix kernels of a call: one for each walk, and one for d_bias. */
enum { BIAS_TILES = WALKS, MATRIX_KERNELS };

enum { BACKWARD_OPERANDS = 4 };

/* Offsets into the workspace; UNUSED for what the call does without. */
typedef struct {
    int64_t claims, blocks, surveys, dq_sums;
    struct {
        int64_t early_tiles, tiles, rows, visits, tallies, sort_keys;
    } inversions;
    int64_t schedules[WALKS], operands[BACKWARD_OPERANDS], targets[GRADIENTS];
    int64_t bytes;
} fv_backward_workspace;

typedef struct {
    fv_kernel kernel;
    int64_t blocks; /* 0 leaves the kernel out */
} fv_grid;

typedef struct {
    fv_backward_tiled tiled; /* the parameters, short of pointers into the workspace */
    fv_grid order, survey, prepare, matrix[MATRIX_KERNELS], finish; /* in the order of launch */
    uint32_t repacked; /* fovea_operands; in `tiled` they have the layout of their copies */
    fv_backward_workspace workspace;
    int64_t workspace_bound; /* see fovea_plan.workspace_bytes */
} fv_backward_plan;

fovea_status fv_plan_backward(const fv_backward *b, const fv_gpu *gpu, int32_t sm_margin,
                              fv_backward_plan *plan);

INLINE fv_view *backward_operand(fv_backward *b, int index) {
    fv_view *operands[BACKWARD_OPERANDS] = {&b->forward.q, &b->forward.k, &b->forward.v, &b->d_out};
    return operands[index];
}

INLINE uint32_t backward_operand_bit(int index) {
    const uint32_t bits[BACKWARD_OPERANDS] = {FOVEA_OPERAND_Q, FOVEA_OPERAND_K, FOVEA_OPERAND_V,
                                              FOVEA_OPERAND_D_OUT};
    return bits[index];
}

INLINE fv_target *target_of(fv_backward_tiled *t, int index) {
    fv_target *targets[GRADIENTS] = {&t->dq, &t->dk, &t->dv, &t->d_bias};
    return targets[index];
}

#endif
