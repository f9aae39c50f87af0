#include "harness/cache.h"

#include <math.h>
#include <string.h>

const format formats[FORMATS] = {
    [Q8_0] = {"q8_0", FOVEA_I8, FOVEA_F16, 32, IN_BLOCKS},
    [Q4_0] = {"q4_0", FOVEA_I4_BIASED, FOVEA_F16, 32, IN_BLOCKS},
    [NVFP4] = {"nvfp4", FOVEA_E2M1, FOVEA_E4M3, 16, APART, .tensor_scale = 0.03f},
    [MXFP4] = {"mxfp4", FOVEA_E2M1, FOVEA_E8M0, 32, APART},
    [I8_TOKEN] = {"i8-token", FOVEA_I8, FOVEA_F32, 0, BEHIND},
    [E4M3_TOKEN] = {"e4m3-token", FOVEA_E4M3, FOVEA_F32, 0, BEHIND},
    [E5M2_TOKEN] = {"e5m2-token", FOVEA_E5M2, FOVEA_E8M0, 0, APART},
    [I4_TOKEN] = {"i4-token", FOVEA_I4, FOVEA_F32, 0, BEHIND},
    [FLASH_MLA] = {"flash-mla", FOVEA_E4M3, FOVEA_F32, 128, BEHIND, .spare_bytes = 128},
    [I4_ALONE] = {"i4", FOVEA_I4, .tensor_scale = 0.4f},
    [I8_ALONE] = {"i8", FOVEA_I8, .tensor_scale = 0.03f}};

static bool has_nibbles(int dtype) {
    return dtype == FOVEA_I4 || dtype == FOVEA_I4_BIASED || dtype == FOVEA_E2M1;
}

double value_of(int dtype, uint32_t code) {
    static const double e2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    switch (dtype) {
    case FOVEA_I4: return code < 8 ? code : code - 16.0;
    case FOVEA_I4_BIASED: return code - 8.0;
    case FOVEA_E2M1: return code < 8 ? e2m1[code] : -e2m1[code - 8];
    case FOVEA_E8M0: return code == 255 ? NAN : exp2(code - 127.0);
    default: return decode(dtype, code);
    }
}

uint32_t nearest_code(int dtype, double x) {
    if (!has_nibbles(dtype)) return encode(dtype, x);
    uint32_t best = 0;
    for (uint32_t code = 1; code < 16; code++)
        if (fabs(value_of(dtype, code) - x) < fabs(value_of(dtype, best) - x)) best = code;
    return best;
}

uint8_t *scale_address(const cache *c, int64_t row, int64_t group) {
    if (c->f.scales == APART) return c->apart + (row * c->groups + group) * c->scale_bytes;
    uint8_t *start = c->rows + row * c->row_bytes;
    if (c->f.scales == BEHIND) return start + c->groups * c->group_bytes + group * c->scale_bytes;
    return start + group * (c->scale_bytes + c->group_bytes);
}

/* A block of ggml has its first 16 channels in the low halves of its bytes. */
static uint8_t *element_address(const cache *c, int64_t row, int64_t channel, int *shift) {
    bool blocks = c->f.scales == IN_BLOCKS;
    *shift = c->bits == 8 ? 0 : 4 * (int)(blocks ? channel % 32 / 16 : channel % 2);
    if (!blocks) return c->rows + row * c->row_bytes + channel * c->bits / 8;
    return scale_address(c, row, channel / 32) + c->scale_bytes + channel % c->group_bytes;
}

double get_scale(const cache *c, int64_t row, int64_t group) {
    uint32_t code = 0;
    if (!c->f.scale_type) return 1;
    memcpy(&code, scale_address(c, row, group), (size_t)c->scale_bytes);
    return value_of(c->f.scale_type, code);
}

double get_element(const cache *c, int64_t row, int64_t channel) {
    int shift;
    uint32_t byte = *element_address(c, row, channel, &shift);
    return value_of(c->f.dtype, byte >> shift & ((1u << c->bits) - 1));
}

void set_element(const cache *c, int64_t row, int64_t channel, double value) {
    int shift;
    uint8_t *byte = element_address(c, row, channel, &shift);
    *byte = (uint8_t)((*byte & ~(((1u << c->bits) - 1) << shift)) | nearest_code(c->f.dtype, value) << shift);
}

double tensor_scale(const cache *c) {
    return c->f.tensor_scale != 0 ? c->f.tensor_scale : 1;
}

uint32_t scale_code(const cache *c, const double *values, double nudge) {
    double extreme = 0;
    for (int64_t i = 0; i < c->group; i++)
        if (fabs(values[i]) > fabs(extreme) || values[i] == -fabs(extreme)) extreme = values[i];
    extreme *= nudge / tensor_scale(c);
    bool integer = c->f.dtype == FOVEA_I4 || c->f.dtype == FOVEA_I4_BIASED;
    double scale = fabs(extreme) / (integer ? 7 : c->f.dtype == FOVEA_E2M1 ? 6 : largest_finite(c->f.dtype));
    if (c->f.scale_type == FOVEA_E8M0) return (uint32_t)fmax(ceil(log2(scale)) + 127, 0);
    return encode(c->f.scale_type, integer ? extreme / -8 : scale);
}

static fovea_tensor describe_rows(const fovea_tensor *like, void *data, int dtype, int64_t row_stride,
                                  int64_t channels, int64_t stride) {
    fovea_tensor t =
        fovea_contiguous(data, dtype, like->shape[0], like->shape[1], like->shape[2], row_stride);
    t.shape[3] = channels;
    t.stride[3] = stride;
    return t;
}

cache new_cache(format f, const fovea_tensor *like, array_role role) {
    int64_t dim = like->shape[3], rows = row_count(like);
    cache c = {f, has_nibbles(f.dtype) ? 4 : 8, .group = f.group ? f.group : dim};
    c.scale_bytes = f.scale_type == FOVEA_E8M0 ? 1 : type_bits(f.scale_type) / 8;
    c.groups = dim / c.group;
    c.group_bytes = c.group * c.bits / 8;
    c.row_bytes = c.groups * (c.group_bytes + (f.scales == APART ? 0 : c.scale_bytes)) + f.spare_bytes;
    c.rows = new_array(rows * c.row_bytes, role);
    c.apart = new_array(rows * c.groups * c.scale_bytes, role);

    bool blocks = f.scales == IN_BLOCKS;
    int64_t block_bytes = c.scale_bytes + c.group_bytes;
    c.elements = describe_rows(like, c.rows + (blocks ? c.scale_bytes : 0), f.dtype, c.row_bytes * 8 / c.bits,
                               dim, blocks ? block_bytes * 8 / c.bits : 1);
    c.elements.layout = !blocks ? FOVEA_STRIDED : c.bits == 8 ? FOVEA_BLOCKED_32 : FOVEA_FOLDED_32;
    c.elements.scale.value = f.tensor_scale;
    if (f.scale_type)
        c.scales = describe_rows(like, scale_address(&c, 0, 0), f.scale_type,
                                 f.scales == APART ? c.groups : c.row_bytes / c.scale_bytes, c.groups,
                                 blocks ? block_bytes / c.scale_bytes : 1);
    return c;
}
