/* Laying out a call's scratch memory. */
#ifndef FOVEA_CUDA_PLAN_WORKSPACE_H
#define FOVEA_CUDA_PLAN_WORKSPACE_H

#include "core/common.h"

enum { WORKSPACE_ALIGNMENT = 256, UNUSED = -1 };

/* Adds a part to a workspace of `*total` bytes, and returns its offset; UNUSED for an empty part. */
static inline int64_t reserve(int64_t *total, int64_t bytes) {
    int64_t offset = *total;
    *total += round_up(bytes, WORKSPACE_ALIGNMENT);
    return bytes ? offset : UNUSED;
}

static inline void *within(void *workspace, int64_t offset) {
    return offset == UNUSED ? NULL : (char *)workspace + offset;
}

#endif
