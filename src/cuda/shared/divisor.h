/* Division by a number that the host knows. */
#ifndef FOVEA_CUDA_SHARED_DIVISOR_H
#define FOVEA_CUDA_SHARED_DIVISOR_H

#include "core/common.h"

/* A number with its reciprocal, by which a GPU divides in two instructions rather than thirty. */
typedef struct {
    int32_t value;
    uint32_t reciprocal, shift;
} fv_divisor;

INLINE fv_divisor make_divisor(int32_t value) {
    uint64_t by = (uint64_t)max_i32(value, 1);
    uint32_t shift = 31;
    while ((uint64_t)1 << (shift - 31) < by) shift++;
    fv_divisor divisor = {value, (uint32_t)((((uint64_t)1 << shift) - 1) / by + 1), shift};
    return divisor;
}

/* Exact for every x >= 0. */
INLINE int32_t divide(int32_t x, const fv_divisor *by) {
    return (int32_t)((uint64_t)(uint32_t)x * by->reciprocal >> by->shift);
}

#endif
