/* Which kernel serves a problem, and how its tiles are filled. */
#ifndef FOVEA_CUDA_PLAN_CHOOSE_H
#define FOVEA_CUDA_PLAN_CHOOSE_H

#include "cuda/plan/lengths.h"
#include "cuda/shared/gpu.h"

typedef struct {
    fv_kernel kernel; /* KERNEL_plain when no matrix kernel serves */
    fv_tiling tiling;
    int32_t workers;
    uint32_t repacked; /* the fovea_operands that it cannot read in place */
    /* Over every kernel that the same problem could get with other lengths: the most workers, the
     * most rows in them, and the smallest block of keys. They bound the workspace. */
    int32_t most_workers, most_rows, fewest_keys;
    bool may_be_narrow; /* one of those is a narrow kernel */
} fv_choice;

fv_choice fv_choose_kernel(const fv_attention *a, const fv_gpu *gpu, int32_t sm_margin);

/* Of a family's kernels for a pass, the one that offers least beyond the problem; KERNEL_COUNT if none
 * serves. */
fv_kernel fv_leanest_kernel(const fv_attention *a, const fv_gpu *gpu, int32_t family, int32_t pass);

/* The most keys, dividing a block of `keys`, that are always together in one page. */
int32_t fv_keys_per_box(const fv_sequences *seqs, int32_t keys);

#endif
