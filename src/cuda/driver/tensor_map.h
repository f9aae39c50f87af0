/* Describing a problem's operands to Hopper's copy engine. */
#ifndef FOVEA_CUDA_DRIVER_TENSOR_MAP_H
#define FOVEA_CUDA_DRIVER_TENSOR_MAP_H

#include "cuda/driver/api.h"
#include "cuda/shared/params.h"

/* Whether a view's strides, which are not negative, are within the copy engine's limits. */
bool fv_view_is_mappable(const fv_view *view);

/* Fills in the rest of `p` from p->tiled. */
fovea_status fv_map_operands(const fv_driver *driver, fv_hopper *p);

#endif
