/* All that planning knows of a GPU, and of this build. */
#ifndef FOVEA_CUDA_SHARED_GPU_H
#define FOVEA_CUDA_SHARED_GPU_H

#include "cuda/shared/variant.h"

typedef struct {
    int32_t arch; /* 10 * major + minor */
    int32_t multiprocessors;
    int32_t shared_bytes; /* the most that one block can opt in to */
    int32_t shared_bytes_per_sm;
    int64_t l2_bytes;
    bool is_built[KERNEL_COUNT];
} fv_gpu;

/* Whether the kernel is in this build, is meant for the GPU's architecture and fits its shared memory. */
static inline bool fv_kernel_runs_on(fv_kernel kernel, const fv_gpu *gpu) {
    const fv_variant *variant = &fv_variants[kernel];
    bool is_direct = variant->family >= FAMILY_SHORT && variant->family <= FAMILY_STEP;
    return gpu->is_built[kernel] && gpu->arch >= variant->min_arch &&
           (!variant->max_arch || gpu->arch <= variant->max_arch) &&
           (is_direct || variant->shared_kb * 1024 <= gpu->shared_bytes);
}

/* A direct kernel makes do with what the GPU has. */
static inline int32_t fv_most_shared_bytes(fv_kernel kernel, const fv_gpu *gpu) {
    return min_i32(fv_variants[kernel].shared_kb * 1024, gpu->shared_bytes);
}

enum { RESERVED_SHARED_BYTES = 1024 }; /* by the system, for each thread block */

/* In a multiprocessor's shared memory. */
static inline int32_t fv_blocks_that_fit(const fv_gpu *gpu, int32_t shared_bytes) {
    return gpu->shared_bytes_per_sm / (shared_bytes + RESERVED_SHARED_BYTES);
}

/* Thread blocks of a persistent kernel that one multiprocessor runs at once. Some GPUs lack the shared memory
 * for a row's count. */
static inline int32_t fv_resident_blocks(const fv_variant *v, const fv_gpu *gpu) {
    return max_i32(min_i32(v->resident, fv_blocks_that_fit(gpu, v->shared_kb * 1024)), 1);
}

#endif
