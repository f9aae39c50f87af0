/* The parameters of the direct kernels, which have a thread block for each piece of work.
 *
 * A run is a sequence's rows that read one KV head: row r is query r / group, and head r % group of the
 * group. A strip is 16 consecutive rows of a run. */
#ifndef FOVEA_CUDA_SHARED_DIRECT_H
#define FOVEA_CUDA_SHARED_DIRECT_H

#include "core/dtypes.h"
#include "cuda/shared/params.h"

enum {
    STRIP_ROWS = 16,
    SHORT_SHOWN_BYTES = 256, /* of a short kernel's shared memory: a bit for each key */
    MOST_HELD_KEYS = 1024,   /* by a short kernel */
    LEAST_STEP_KEYS = 128,   /* in a split */
    STEP_RING_SLABS = 2,     /* for each warp */
    MOST_SHARING_SEQUENCES = 32,
    MOST_STEP_SPLITS = 64
};

/* Of a mask or a bias. */
INLINE bool differs_within_run(const fv_attention *a, const fv_view *view) {
    return view->stride[TOKEN] || (view->stride[HEAD] && a->group != 1);
}

/* A view's rows, in bytes. With strides of 32 bits, an address takes a third of the instructions. It is an
 * integer, because it may point nowhere. */
typedef struct {
    uintptr_t start;
    int64_t entry;
    int32_t token, head;
} fv_rows;

INLINE fv_rows rows_of(const fv_view *view) {
    int64_t bytes = dtype_bytes(view->dtype);
    fv_rows rows = {(uintptr_t)view->data, view->stride[BATCH] * bytes,
                    (int32_t)(view->stride[TOKEN] * bytes), (int32_t)(view->stride[HEAD] * bytes)};
    return rows;
}

INLINE uintptr_t row_address(const fv_rows *rows, int32_t entry, int32_t token, int32_t head) {
    return rows->start + (uintptr_t)((uint32_t)entry * rows->entry) +
           (uintptr_t)((int64_t)token * rows->token) + (uintptr_t)((int64_t)head * rows->head);
}

typedef struct {
    /* Thread blocks are numbered [sequence, split, KV head, part]. The parts divide a run's rows, and the
     * splits of a part its keys. */
    fv_divisor kv_heads, parts, splits;
    fv_divisor group;
    int32_t held_keys;                /* that a short kernel's shared memory has room for */
    int32_t shares_splits;            /* `splits` are those of the whole batch; see share_splits */
    int32_t most_splits;              /* that one sequence then gets */
    int32_t mask_by_key, mask_by_row; /* there is a mask, and all rows of a run share it, or do not */
    int32_t bias_by_key, bias_by_row; /* likewise; a step kernel takes every bias by row */
    /* A thread block reads memory to find its rows and keys. Otherwise it finds them before it waits for the
     * kernel before, which saves a tenth of a small call. */
    int32_t has_device_indices;
    int32_t partial_rows;    /* of each block */
    int32_t bias_is_aligned; /* each of its rows starts on 16 bytes */
    uintptr_t wide_bias_end; /* past the last byte of a bias of 16 bits; else 0 */
} fv_direct_work;

typedef struct {
    fv_attention problem;
    fv_direct_work work;
    fv_rows q, k, v, out, mask, bias;
    /* With several splits, each block has an entry of these. */
    fv_statistics *partial_statistics;
    float *partial_out;
} fv_direct;

#endif
