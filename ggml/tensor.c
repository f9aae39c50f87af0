#include "tensor.h"

#include <string.h>

typedef struct {
    const char *name; /* not the constant, since some versions of ggml lack a type */
    fovea_dtype dtype;
    int64_t bits;
    fovea_layout layout; /* a block of 32 elements follows its scale, which is an fp16 */
} stored_type;

static const stored_type types[] = {
    {"f32", FOVEA_F32, 32},
    {"f16", FOVEA_F16, 16},
    {"bf16", FOVEA_BF16, 16},
    {"f8_e4m3", FOVEA_E4M3, 8},
    {"q8_0", FOVEA_I8, 8, FOVEA_BLOCKED_32},
    {"q4_0", FOVEA_I4_BIASED, 4, FOVEA_FOLDED_32},
};

/* ggml's strides count bytes, and its first leads from one block to the next, as Fovea's last does. */
static fovea_tensor view_as(const struct ggml_tensor *tensor, fovea_dtype dtype, int64_t bits) {
    static const int ggml_axis[4] = {3, 1, 2, 0};
    fovea_tensor view = {.data = tensor->data, .dtype = dtype};
    for (int axis = 0; axis < 4; axis++) {
        view.shape[axis] = tensor->ne[ggml_axis[axis]];
        view.stride[axis] = (int64_t)tensor->nb[ggml_axis[axis]] * 8 / bits;
    }
    return view;
}

static fv_ggml_view describe_as(const struct ggml_tensor *tensor, const stored_type *type) {
    fv_ggml_view view = {.elements = view_as(tensor, type->dtype, type->bits)};
    if (type->layout == FOVEA_STRIDED) return view;
    view.elements.layout = type->layout;
    if (tensor->data) view.elements.data = (ggml_fp16_t *)tensor->data + 1;
    view.scales = view_as(tensor, FOVEA_F16, 16);
    view.scales.shape[3] /= ggml_blck_size(tensor->type);
    return view;
}

fv_ggml_view fv_ggml_describe(const struct ggml_tensor *tensor) {
    const char *name = ggml_type_name(tensor->type);
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (!strcmp(name, types[i].name)) return describe_as(tensor, &types[i]);
    return (fv_ggml_view){0};
}
