/* Everything that is decided about an attention call before anything is launched. A plan is a pure
 * function of the problem and the GPU's properties. */
#ifndef FOVEA_CUDA_PLAN_FORWARD_H
#define FOVEA_CUDA_PLAN_FORWARD_H

#include "cuda/plan/direct.h"
#include "cuda/plan/distribute.h"
#include "cuda/plan/layouts.h"

/* Offsets into the workspace; UNUSED for what the call does without. */
typedef struct {
    int64_t claims, schedule, item_order, mask_summary, partial_statistics, partial_out;
    int64_t operands[OPERAND_COUNT], ordered_values;
    int64_t operand_bytes, bytes; /* of the copies, which come first, and of everything */
} fv_workspace;

typedef struct {
    fv_kernel kernel;
    fv_tiled tiled;   /* the parameters, short of pointers into the workspace */
    float tiled_time; /* see cost.h */
    fv_grids grids;
    fv_direct_plan direct; /* if it has the kernel, only the problem in `tiled` counts */
    bool maps_single_rows; /* see fv_key_maps.rows */
    bool output_floods_l2; /* see fv_hopper */
    uint32_t repacked;     /* fovea_operands; in `tiled` they have the layout of their copies */
    fv_workspace workspace;
    int64_t workspace_bound; /* see fovea_plan.workspace_bytes */
} fv_attention_plan;

fovea_status fv_plan_attention(const fv_attention *problem, const fv_gpu *gpu, int32_t sm_margin,
                               fv_attention_plan *plan);

INLINE fv_view *operand_of(fv_attention *a, int index) {
    fv_view *operands[OPERAND_COUNT] = {&a->q, &a->k, &a->v, &a->q_v};
    return operands[index];
}

#endif
