#include "mask.h"

enum {
    HIDDEN = 0xFC00,    /* -inf in fp16 */
    MAGNITUDE = 0x7FFF, /* all but the sign */
    STRIDE = 64         /* entries that are tested together, so that the tests vectorise */
};

typedef struct {
    int32_t begin, end;
} key_range;

static const uint16_t *row_of(const fovea_tensor *bias, int64_t entry, int64_t query, int64_t head) {
    return (const uint16_t *)bias->data + entry * bias->stride[0] + query * bias->stride[1] +
           head * bias->stride[2];
}

static bool all_hidden(const uint16_t *entries) {
    uint16_t difference = 0;
    for (int i = 0; i < STRIDE; i++) difference |= entries[i] ^ HIDDEN;
    return !difference;
}

static bool all_zero(const uint16_t *row, key_range keys) {
    uint16_t bits = 0;
    for (int32_t key = keys.begin; key < keys.end; key++) bits |= row[key];
    return !(bits & MAGNITUDE);
}

/* From the first key that is not hidden to the last. */
static key_range trim(const uint16_t *row, int32_t keys) {
    int32_t begin = 0, end = keys;
    while (end >= STRIDE && all_hidden(row + end - STRIDE)) end -= STRIDE;
    while (end > 0 && row[end - 1] == HIDDEN) end--;
    while (begin + STRIDE <= end && all_hidden(row + begin)) begin += STRIDE;
    while (begin < end && row[begin] == HIDDEN) begin++;
    return (key_range){begin, end};
}

/* Fills [entry][query] for a bias that all heads share. Returns whether the ranges hold only zeros. */
static bool find_ranges(const fovea_tensor *bias, key_range *ranges) {
    bool zeros = true;
    for (int64_t entry = 0; entry < bias->shape[0]; entry++) {
        for (int64_t query = 0; query < bias->shape[1]; query++, ranges++) {
            const uint16_t *row = row_of(bias, entry, query, 0);
            *ranges = trim(row, (int32_t)bias->shape[3]);
            zeros = zeros && all_zero(row, *ranges);
        }
    }
    return zeros;
}

/* Fills a contiguous tensor of the bias's shape. Returns whether the visible entries are all zeros. */
static bool find_visible(const fovea_tensor *bias, uint8_t *restrict visible) {
    int64_t keys = bias->shape[3];
    uint16_t bits = 0;
    for (int64_t entry = 0; entry < bias->shape[0]; entry++) {
        for (int64_t query = 0; query < bias->shape[1]; query++) {
            for (int64_t head = 0; head < bias->shape[2]; head++, visible += keys) {
                const uint16_t *row = row_of(bias, entry, query, head);
                for (int64_t key = 0; key < keys; key++) visible[key] = row[key] != HIDDEN;
                for (int64_t key = 0; key < keys; key++) bits |= row[key] == HIDDEN ? 0 : row[key];
            }
        }
    }
    return !(bits & MAGNITUDE);
}

/* One field of every range. */
static fovea_tensor range_tensor(const int32_t *field, const fovea_tensor *bias) {
    fovea_tensor tensor = fovea_contiguous(field, FOVEA_I32, bias->shape[0], bias->shape[1], 1, 2);
    tensor.shape[3] = 1;
    return tensor;
}

bool fv_ggml_simplify_mask(fovea_attention_args *args, fv_scratch *scratch) {
    const fovea_tensor *bias = &args->bias;
    const int64_t *shape = bias->shape;
    bool zeros = false;
    if (shape[2] == 1) {
        key_range *ranges = reserve(&scratch->ranges, (size_t)(shape[0] * shape[1]) * sizeof *ranges);
        if (!ranges) return false;
        zeros = find_ranges(bias, ranges);
        args->row_starts = range_tensor(&ranges->begin, bias);
        args->row_ends = range_tensor(&ranges->end, bias);
    }
    if (!zeros) {
        uint8_t *visible = reserve(&scratch->visible, (size_t)(shape[0] * shape[1] * shape[2] * shape[3]));
        if (!visible) return false;
        zeros = find_visible(bias, visible);
        args->mask = fovea_contiguous(visible, FOVEA_BOOL, shape[0], shape[1], shape[2], shape[3]);
    }
    if (zeros) args->bias = (fovea_tensor){0};
    return true;
}
