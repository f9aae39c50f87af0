/* The scores that share an element of a bias, and so sum to an element of d_bias. */
#ifndef FOVEA_CUDA_TILE_BACKWARD_SHARERS_H
#define FOVEA_CUDA_TILE_BACKWARD_SHARERS_H

#include "cuda/shared/backward.h"

/* The `count` indices from `first` of an axis that has `all`; every one if the bias is broadcast along it. */
INLINE fv_interval sharers(const fv_view *bias, int axis, int32_t first, int32_t count, int32_t all) {
    fv_interval indices = {0, all};
    if (bias->shape[axis] == 1) return indices;
    indices.begin = first;
    indices.end = min_i32(first + count, all);
    return indices;
}

#endif
