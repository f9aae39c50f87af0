/* How the kernels that decode a scaled cache divide its rows; see kernels/portable/decoding.h. */
#ifndef FOVEA_CUDA_SHARED_DECODING_H
#define FOVEA_CUDA_SHARED_DECODING_H

#include "core/rules/cache.h"

/* The channels that a lane decodes at a time, and that one matrix instruction sums over. */
enum { PIECE_CHANNELS = 16 };

/* The largest of 1, 2, 4 and 8 that divides the address of every piece, in a cache of 8 or 4 bits. */
INLINE int32_t piece_alignment(const fv_view *cache) {
    int64_t strides = cache->stride[BATCH] | cache->stride[TOKEN] | cache->stride[HEAD];
    if (cache->layout != FOVEA_STRIDED) strides |= cache->stride[CHANNEL];
    uint32_t misfit =
        (uint32_t)(uintptr_t)cache->data | (uint32_t)strides / (uint32_t)byte_channels(cache) | 8;
    return (int32_t)(misfit & (0 - misfit));
}

#endif
