/* The description of a tensor that the driver encodes and the copy engine (TMA) reads. */
#ifndef FOVEA_CUDA_SHARED_TENSOR_MAP_TYPE_H
#define FOVEA_CUDA_SHARED_TENSOR_MAP_TYPE_H

#include <stdint.h>

typedef struct __attribute__((aligned(64))) {
    uint64_t opaque[16];
} tensor_map;

#endif
