/* Describing a cache to the narrow kernels. */
#ifndef FOVEA_CUDA_PLAN_RECORDS_H
#define FOVEA_CUDA_PLAN_RECORDS_H

#include "cuda/shared/narrow.h"

/* Whether a narrow kernel can read the problem's Q, K and V. */
bool fv_has_narrow_records(const fv_attention *a, const fv_variant *kernel);

/* For a problem of which that is true. */
fv_narrow fv_narrow_params(const fv_tiled *t);

#endif
