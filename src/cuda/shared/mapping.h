/* Views as Hopper's copy engine (TMA) sees them. kernels/hopper/pipeline/boxes.h explains the axes. */
#ifndef FOVEA_CUDA_SHARED_MAPPING_H
#define FOVEA_CUDA_SHARED_MAPPING_H

#include "core/dtypes.h"
#include "core/problem.h"
#include "cuda/shared/tensor_map_type.h"

enum {
    PANEL_BYTES = 128, /* the width of a box of the copy engine, and of its swizzle */
    /* Columns after each row of a bias in shared memory. They put the rows in different banks, and hold the
     * end of one that is not aligned. */
    BIAS_OVERHANG = 8,
    ROW_AXIS = 1 << 30,
    OFFSET_AXIS = 0x7fff0000
};
#define STRIDE_LIMIT ((int64_t)1 << 40) /* the driver's, in bytes */
#define LAP_BYTES ((int64_t)1 << 34)    /* ROW_AXIS of these are 2^64 */

typedef struct {
    tensor_map map;
    int32_t entry_step, token_step; /* along its offset axis */
} fv_map;

/* The same rows as kernels/hopper/pipeline/gatherer.h addresses them, in the steps of the offset axis. */
typedef struct {
    uintptr_t start;
    int64_t head_bytes;
    uint32_t unit_bytes;
    int32_t entry_step, token_step, row_bytes;
    uintptr_t end; /* of the last row, where rows need not be aligned */
} fv_gathered_rows;

/* Whether a planned V has contiguous keys rather than contiguous channels. Only Hopper's 8-bit kernel is
 * given such a V. */
INLINE bool is_transposed(const fv_view *v) {
    return v->stride[CHANNEL] != 1;
}

/* The layout of a copy of V that is transposed, and has each run of keys in the order of
 * kernels/hopper/bytes/transpose.h. No caller can give it. */
enum { LAYOUT_ORDERED = -1, ORDERED_RUN = 16 };

/* The stride of the offset axis, in elements: the largest that reaches every token of every entry. */
INLINE int64_t offset_unit(const fv_view *view) {
    int64_t unit = view->stride[BATCH], other = view->stride[TOKEN];
    while (other) {
        int64_t rest = unit % other;
        unit = other;
        other = rest;
    }
    return unit;
}

INLINE int32_t offset_step(const fv_view *view, int axis, int64_t unit) {
    return unit ? (int32_t)(view->stride[axis] / unit) : 0;
}

INLINE fv_gathered_rows gathered_rows(const fv_view *view) {
    int32_t bytes = dtype_bytes(view->dtype);
    int64_t unit = offset_unit(view);
    fv_gathered_rows rows = {(uintptr_t)view->data,
                             view->stride[HEAD] * bytes,
                             (uint32_t)(unit * bytes),
                             offset_step(view, BATCH, unit),
                             offset_step(view, TOKEN, unit),
                             view->shape[CHANNEL] * bytes,
                             0};
    return rows;
}

#endif
