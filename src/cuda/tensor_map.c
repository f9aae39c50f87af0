#include "cuda/tensor_map.h"

#include "core/element.h"
#include "core/status.h"

static fovea_status encode(const fv_driver *driver, tensor_map *map, uint64_t element_bytes, void *base,
                           const uint64_t *shape, const uint64_t *strides, const uint32_t *box) {
    uint32_t steps[5] = {1, 1, 1, 1, 1};
    return DRIVER_CALL(driver, cuTensorMapEncodeTiled, map,
                       element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 5,
                       base, shape, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                       CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                       CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

/* A broadcast axis takes any coordinate. */
static uint64_t extent(const fv_view *view, int axis) {
    return view->stride[axis] ? (uint64_t)view->shape[axis] : MAX_EXTENT;
}

/* A map with the axes [channel, head, row of the box, token, entry], whose box is one panel of `heads`
 * heads and `tokens` tokens. The base lies one box before the data, so that kernels/hopper/producer.h
 * can slide a box both ways with a token coordinate that is never negative. */
static fovea_status map_view(const fv_driver *driver, tensor_map *map, const fv_view *view, int32_t heads,
                             int32_t tokens) {
    uint64_t bytes = (uint64_t)dtype_bytes(view->dtype), token_bytes = (uint64_t)view->stride[TOKEN] * bytes;
    uint64_t shape[5] = {(uint64_t)view->shape[CHANNEL], extent(view, HEAD), (uint64_t)tokens,
                         (uint64_t)view->shape[TOKEN] + (uint64_t)tokens + 1, extent(view, BATCH)};
    uint64_t strides[4] = {(uint64_t)view->stride[HEAD] * bytes, token_bytes, token_bytes,
                           (uint64_t)view->stride[BATCH] * bytes};
    if (view->stride[TOKEN] == 0) shape[3] = INT32_MAX;
    uint32_t box[5] = {(uint32_t)(PANEL_BYTES / bytes), (uint32_t)heads, (uint32_t)tokens, 1, 1};
    uintptr_t base = (uintptr_t)view->data - (uint64_t)tokens * token_bytes;
    return encode(driver, map, bytes, (void *)base, shape, strides, box); /* NOLINT: no such object */
}

/* For bytes whose keys are contiguous: the axes [token, channel, head, entry], and a square box. */
static fovea_status map_channel_rows(const fv_driver *driver, tensor_map *map, const fv_view *view) {
    uint64_t shape[5] = {(uint64_t)view->shape[TOKEN], (uint64_t)view->shape[CHANNEL], extent(view, HEAD),
                         extent(view, BATCH), 1};
    uint64_t strides[4] = {(uint64_t)view->stride[CHANNEL], (uint64_t)view->stride[HEAD],
                           (uint64_t)view->stride[BATCH], 0};
    uint32_t box[5] = {PANEL_BYTES, PANEL_BYTES, 1, 1, 1};
    return encode(driver, map, 1, view->data, shape, strides, box);
}

static fovea_status map_keys(const fv_driver *driver, const fv_hopper *p, fv_key_maps *maps,
                             const fv_view *view) {
    const fv_attention *a = &p->tiled.problem;
    if (keys_are_contiguous(view)) return map_channel_rows(driver, &maps->boxes, view);
    if (a->window_left != MAX_EXTENT || a->chunk) TRY(map_view(driver, &maps->rows, view, 1, 1));
    return map_view(driver, &maps->boxes, view, 1, p->box_keys);
}

static int32_t keys_per_box(const fv_sequences *seqs, int32_t keys) {
    if (!seqs->k_pages) return keys;
    if (seqs->starts) return 1; /* blocks may start anywhere in a page */
    int32_t both = keys | seqs->page_size;
    return both & -both;
}

fovea_status fv_map_operands(const fv_driver *driver, fv_hopper *p) {
    const fv_attention *a = &p->tiled.problem;
    const fv_tiling *tiling = &p->tiled.tiling;
    p->box_keys = keys_per_box(&a->kv_seqs, tiling->keys);
    TRY(map_view(driver, &p->q, &a->q, tiling->pack, tiling->queries));
    if (a->q_v.dtype) TRY(map_view(driver, &p->q_v, &a->q_v, tiling->pack, tiling->queries));
    TRY(map_keys(driver, p, &p->k, &a->k));
    return map_keys(driver, p, &p->v, &a->v);
}
