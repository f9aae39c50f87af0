/* ggml's tensors as Fovea's. Nothing is copied. */
#ifndef FOVEA_GGML_TENSOR_H
#define FOVEA_GGML_TENSOR_H

#include "fovea.h"
#include "ggml.h"

typedef struct {
    fovea_tensor elements;
    fovea_tensor scales; /* absent unless the type has blocks */
} fv_ggml_view;

/* `tensor` has ggml's axes: channel, token, head and batch. `elements` is absent if Fovea lacks its type. */
fv_ggml_view fv_ggml_describe(const struct ggml_tensor *tensor);

#endif
