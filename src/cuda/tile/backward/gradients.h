/* Writing rows of dQ, dK and dV to their targets. */
#ifndef FOVEA_CUDA_TILE_BACKWARD_GRADIENTS_H
#define FOVEA_CUDA_TILE_BACKWARD_GRADIENTS_H

#include "cuda/shared/backward.h"
#include "cuda/tile/output.h"

/* Rows of one head, from token `first` of a sequence. Those past its end are left alone. */
typedef struct {
    fv_span span;
    int32_t first, head, part;
    int32_t column; /* the first that store_gradient writes */
} gradient_rows;

INLINE int32_t gradient_bytes(const fv_target *to) {
    return to->view.dtype == FOVEA_F32 ? 4 : 2;
}

INLINE uint8_t *gradient_row(const fv_target *to, gradient_rows rows, int32_t token) {
    int64_t at = row_offset(&to->view, rows.span.entry, rows.span.first + token, rows.head);
    return (uint8_t *)to->view.data + (at + rows.part * to->part_stride) * gradient_bytes(to);
}

/* Thread `thread` of `threads` does its share of `count` rows. */
INLINE void clear_gradient(const fv_target *to, gradient_rows rows, int32_t count, int32_t thread,
                           int32_t threads) {
    if (!to->view.dtype) return;
    int32_t pieces = to->view.shape[CHANNEL] / (to->view.dtype == FOVEA_F32 ? 2 : 4);
    NO_UNROLL for (int32_t i = thread; i < min_i32(count, rows.span.length - rows.first) * pieces;
                   i += threads)
        store_if_64(true, gradient_row(to, rows, rows.first + i / pieces) + i % pieces * 8, 0, 0);
}

INLINE void add_floats(const row_targets *to, const float *x, int columns) {
    FOR_UNROLLED (i, columns / 2)
        add_float_if(column_of(i) < to->columns[row_of(i)] - lane_column(),
                     (float *)to->start[row_of(i)] + lane_column() + column_of(i), x[i] * to->factor[0]);
}

/* Stores a warp's 16 rows times `factor`, or with `adds` adds them to the fp32 rows that the same warp stored
 * before. `dtype` is the kernel's own. */
INLINE void store_gradient(const fv_target *to, gradient_rows rows, const float *x, int columns, int dtype,
                           float factor, bool adds) {
    row_targets targets = {{NULL, NULL}, {0, 0}, {factor, factor}, false};
    FOR_UNROLLED (r, 2) {
        int32_t token = lane_row(rows.first, r);
        targets.start[r] = gradient_row(to, rows, token) + rows.column * gradient_bytes(to);
        targets.columns[r] = token < rows.span.length ? to->view.shape[CHANNEL] - rows.column : 0;
    }
    if (dtype != FOVEA_F32 && to->view.dtype == dtype)
        store_halves(&targets, x, columns, dtype);
    else if (to->view.dtype && adds)
        add_floats(&targets, x, columns);
    else if (to->view.dtype)
        store_floats(&targets, x, columns);
}

#endif
