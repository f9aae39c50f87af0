/* Estimates of a call's time, by which the planner compares the ways to run it. All times are in
 * microseconds. */
#ifndef FOVEA_CUDA_PLAN_COST_H
#define FOVEA_CUDA_PLAN_COST_H

#include "cuda/shared/gpu.h"
#include "cuda/shared/params.h"

/* ---- A persistent kernel ---- */

/* A call's tiles, before any are split. */
typedef struct {
    int64_t count;
    int32_t workers;
    int32_t longest; /* in steps, like the next */
    float mean;
    float step_time, change_time; /* of one step, and from a tile to the next */
    float visited;                /* the share of the steps that a mask is taken to leave */
    float fixed_time, memory_time;
    float partial_time; /* to write and combine one split of every row */
} fv_tiles;

fv_tiles fv_measure_tiles(const fv_attention *a, const fv_gpu *gpu, const fv_variant *v,
                          const fv_tiling *tiling, int32_t workers);

float fv_tiled_time(const fv_tiles *tiles, int32_t splits, fv_distribution_kind kind);

/* ---- A direct kernel ---- */

/* What a call costs on one kernel, however it is cut. */
typedef struct {
    /* A warp waits this long for each strip and each step, when it has the multiprocessor to itself. */
    float strip_wait, step_wait;
    /* A multiprocessor is busy this long with each warp, each slab that it loads, each strip and each step.
     */
    float warp_work, load_work, strip_work, step_work;
    float split_time; /* to combine one more split of a strip */
    float fixed_time, memory_time;
} fv_direct_costs;

/* How it is cut. */
typedef struct {
    int64_t blocks;
    int32_t resident, warps; /* thread blocks on a multiprocessor, and warps in each */
    int32_t splits;
    /* The strips of a warp, and its steps in each: in the longest thread block, and in an average one. */
    int32_t most_rounds, most_steps;
    float rounds, steps;
    float strips, slabs; /* that an average thread block works on, and loads */
    float sections;      /* that a step begins on average, if the keys come in several */
} fv_direct_cut;

fv_direct_costs fv_measure_direct(const fv_attention *a, const fv_gpu *gpu, const fv_variant *v);

/* No cut takes less, if its longest strip has that many steps. */
float fv_least_direct_time(const fv_direct_costs *costs, int32_t most_steps);

float fv_direct_time(const fv_gpu *gpu, const fv_direct_costs *costs, const fv_direct_cut *cut);

#endif
