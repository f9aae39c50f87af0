/* Describing views to Hopper's copy engine. */
#ifndef FOVEA_CUDA_DRIVER_TENSOR_MAP_H
#define FOVEA_CUDA_DRIVER_TENSOR_MAP_H

#include "cuda/driver/api.h"
#include "cuda/shared/params.h"

/* The map that kernels/hopper/pipeline/boxes.h describes, of 8-bit or 16-bit elements. Its box is one
 * panel of `heads` heads and `tokens` tokens. */
fovea_status fv_map_view(const fv_driver *driver, fv_map *map, const fv_view *view, int32_t heads,
                         int32_t tokens);

/* K or V in boxes of `keys` keys, and if asked row by row. */
fovea_status fv_map_keys(const fv_driver *driver, fv_key_maps *maps, const fv_view *view, int32_t keys,
                         bool single_rows);

/* For bytes whose keys are contiguous: the axes [token, channel, head, entry], and a square box. */
fovea_status fv_map_transposed(const fv_driver *driver, tensor_map *map, const fv_view *view);

/* For a 16-bit bias: the axes [key, head, query, entry]. The box is not swizzled, and has 64 of a tile's
 * rows, or one if they are all the same. */
fovea_status fv_map_bias(const fv_driver *driver, tensor_map *map, const fv_tiled *t);

#endif
