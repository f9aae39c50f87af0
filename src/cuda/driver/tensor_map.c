#include "cuda/driver/tensor_map.h"

#include "core/rules/element.h"
#include "core/status.h"

enum { OFFSET_AXIS = 0x7fff0000 };
#define STRIDE_LIMIT ((int64_t)1 << 40) /* the driver's, in bytes */
#define LAP_BYTES ((int64_t)1 << 34)    /* ROW_AXIS of these are 2^64 */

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

/* The stride of the offset axis, in elements: the largest that reaches every token of every entry. */
static int64_t offset_unit(const fv_view *view) {
    int64_t a = view->stride[BATCH], b = view->stride[TOKEN];
    while (b) {
        int64_t rest = a % b;
        a = b, b = rest;
    }
    return a;
}

bool fv_view_is_mappable(const fv_view *view) {
    int64_t bytes = dtype_bytes(view->dtype), unit = max_i64(offset_unit(view), 1);
    if (view->stride[TOKEN] * bytes > LAP_BYTES || view->stride[HEAD] * bytes >= STRIDE_LIMIT) return false;
    int64_t reach = view->stride[BATCH] * (view->shape[BATCH] - 1) + view->stride[TOKEN] * view->shape[TOKEN];
    return unit * bytes < STRIDE_LIMIT && reach / unit < OFFSET_AXIS;
}

/* The map that kernels/hopper/pipeline/boxes.h describes. Its box is one panel of `heads` heads and
 * `tokens` tokens. */
static fovea_status map_view(const fv_driver *driver, fv_map *map, const fv_view *view, int32_t heads,
                             int32_t tokens) {
    int64_t bytes = dtype_bytes(view->dtype), token_bytes = view->stride[TOKEN] * bytes,
            unit = offset_unit(view);
    map->entry_step = unit ? (int32_t)(view->stride[BATCH] / unit) : 0;
    map->token_step = unit ? (int32_t)(view->stride[TOKEN] / unit) : 0;
    uint64_t shape[5] = {(uint64_t)view->shape[CHANNEL], extent(view, HEAD), ROW_AXIS, OFFSET_AXIS,
                         OFFSET_AXIS};
    uint64_t strides[4] = {(uint64_t)(view->stride[HEAD] * bytes), (uint64_t)token_bytes,
                           (uint64_t)(unit * bytes), (uint64_t)(LAP_BYTES - token_bytes)};
    uint32_t box[5] = {(uint32_t)(PANEL_BYTES / bytes), (uint32_t)heads, (uint32_t)tokens, 1, 1};
    return encode(driver, &map->map, (uint64_t)bytes, view->data, shape, strides, box);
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
    if (is_transposed(view)) return map_channel_rows(driver, &maps->boxes.map, view);
    if (a->window_left != MAX_EXTENT || a->chunk) TRY(map_view(driver, &maps->rows, view, 1, 1));
    return map_view(driver, &maps->boxes, view, 1, p->box_keys);
}

fovea_status fv_map_operands(const fv_driver *driver, fv_hopper *p) {
    const fv_attention *a = &p->tiled.problem;
    const fv_tiling *tiling = &p->tiled.tiling;
    p->box_keys = keys_per_box(&a->kv_seqs, tiling->keys);
    TRY(map_view(driver, &p->q, &a->q, tiling->pack, tiling->queries));
    if (a->q_v.dtype) TRY(map_view(driver, &p->q_v, &a->q_v, tiling->pack, tiling->queries));
    if (tiling->staged) TRY(map_view(driver, &p->out, &a->out, tiling->pack, 16 / tiling->pack));
    TRY(map_keys(driver, p, &p->k, &a->k));
    return map_keys(driver, p, &p->v, &a->v);
}
