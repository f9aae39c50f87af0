#include "cuda/driver/tensor_map.h"

#include "core/status.h"

static fovea_status encode(const fv_driver *driver, tensor_map *map, uint64_t element_bytes, void *base,
                           const uint64_t *shape, const uint64_t *strides, const uint32_t *box,
                           unsigned swizzle) {
    uint32_t steps[5] = {1, 1, 1, 1, 1};
    return DRIVER_CALL(driver, cuTensorMapEncodeTiled, map,
                       element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 5,
                       base, shape, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                       CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

/* A broadcast axis takes any coordinate. */
static uint64_t extent(const fv_view *view, int axis) {
    return view->stride[axis] ? (uint64_t)view->shape[axis] : MAX_EXTENT;
}

fovea_status fv_map_view(const fv_driver *driver, fv_map *map, const fv_view *view, int32_t heads,
                         int32_t tokens) {
    int64_t bytes = dtype_bytes(view->dtype), token_bytes = view->stride[TOKEN] * bytes,
            unit = offset_unit(view);
    map->entry_step = offset_step(view, BATCH, unit);
    map->token_step = offset_step(view, TOKEN, unit);
    uint64_t shape[5] = {(uint64_t)view->shape[CHANNEL], extent(view, HEAD), ROW_AXIS, OFFSET_AXIS,
                         OFFSET_AXIS};
    uint64_t strides[4] = {(uint64_t)(view->stride[HEAD] * bytes), (uint64_t)token_bytes,
                           (uint64_t)(unit * bytes), (uint64_t)(LAP_BYTES - token_bytes)};
    uint32_t box[5] = {(uint32_t)(PANEL_BYTES / bytes), (uint32_t)heads, (uint32_t)tokens, 1, 1};
    return encode(driver, &map->map, (uint64_t)bytes, view->data, shape, strides, box,
                  CU_TENSOR_MAP_SWIZZLE_128B);
}

fovea_status fv_map_keys(const fv_driver *driver, fv_key_maps *maps, const fv_view *view, int32_t keys,
                         bool single_rows) {
    if (single_rows) TRY(fv_map_view(driver, &maps->rows, view, 1, 1));
    return fv_map_view(driver, &maps->boxes, view, 1, keys);
}

fovea_status fv_map_transposed(const fv_driver *driver, tensor_map *map, const fv_view *view) {
    uint64_t shape[5] = {(uint64_t)view->shape[TOKEN], (uint64_t)view->shape[CHANNEL], extent(view, HEAD),
                         extent(view, BATCH), 1};
    uint64_t strides[4] = {(uint64_t)view->stride[CHANNEL], (uint64_t)view->stride[HEAD],
                           (uint64_t)view->stride[BATCH], 0};
    uint32_t box[5] = {PANEL_BYTES, PANEL_BYTES, 1, 1, 1};
    return encode(driver, map, 1, view->data, shape, strides, box, CU_TENSOR_MAP_SWIZZLE_128B);
}

fovea_status fv_map_bias(const fv_driver *driver, tensor_map *map, const fv_tiled *t) {
    const fv_view *bias = &t->problem.bias;
    uint32_t rows = tiles_have_one_bias_row(t) ? 1 : 64, heads = rows == 1 ? 1 : (uint32_t)t->tiling.pack;
    uint64_t shape[5] = {(uint64_t)bias->shape[CHANNEL], extent(bias, HEAD), extent(bias, TOKEN),
                         extent(bias, BATCH), 1};
    uint64_t strides[4] = {2 * (uint64_t)bias->stride[HEAD], 2 * (uint64_t)bias->stride[TOKEN],
                           2 * (uint64_t)bias->stride[BATCH], 0};
    uint32_t box[5] = {(uint32_t)(t->tiling.keys + BIAS_OVERHANG), heads, rows / heads, 1, 1};
    return encode(driver, map, 2, bias->data, shape, strides, box, CU_TENSOR_MAP_SWIZZLE_NONE);
}
