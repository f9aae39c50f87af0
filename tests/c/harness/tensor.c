/* Tensors in any layout. */
#include "harness/tensor.h"

#include <string.h>

#include "harness/random.h"

static const struct {
    const char *name;
    int axes[4]; /* innermost first */
} layouts[] = {
    [DENSE] = {"dense", {3, 2, 1, 0}},
    [HEADS_FIRST] = {"heads-first", {3, 1, 2, 0}},
    [SEQUENCE_MAJOR] = {"sequence-major", {3, 2, 0, 1}},
    [GAPPED] = {"gapped", {3, 2, 1, 0}},
    [KEY_CONTIGUOUS] = {"key-contiguous", {1, 3, 2, 0}},
    [MISALIGNED] = {"misaligned", {3, 2, 1, 0}},
    [REVERSED] = {"reversed", {3, 2, 1, 0}},
    [EVERY_OTHER] = {"every-other", {3, 2, 1, 0}},
    [BLOCKED] = {"blocked", {1, 3, 2, 0}},
};

const char *layout_name(layout order) {
    return layouts[order].name;
}

fovea_tensor new_tensor(array_role role, int dtype, layout order, int64_t batch, int64_t tokens,
                        int64_t heads, int64_t channels) {
    fovea_tensor t = {.dtype = dtype,
                      .layout = order == BLOCKED ? FOVEA_BLOCKED_32 : FOVEA_STRIDED,
                      .shape = {batch, tokens, heads, channels}};
    int64_t bits = type_bits(dtype), aligned = 128 / bits;
    int64_t span = order == BLOCKED ? 32 : order == EVERY_OTHER ? 2 : 1;
    for (int i = 0; i < 4; i++) {
        int axis = layouts[order].axes[i];
        t.stride[axis] = span;
        span *= order == BLOCKED && axis == 3 ? (channels + 31) / 32 : t.shape[axis];
        if (order == GAPPED || order == KEY_CONTIGUOUS) span = (span + aligned - 1) / aligned * aligned;
        if (order == GAPPED) span += aligned;
        if (order == MISALIGNED) span |= 1;
    }
    int64_t lead = order == MISALIGNED ? (bits + 7) / 8 : 0;
    t.data = (char *)new_array(lead + (span * bits + 7) / 8 + (span ? 0 : lead), role) + lead;
    if (order == REVERSED && span) t = slice(slice(t, 1, tokens - 1, tokens, -1), 2, heads - 1, heads, -1);
    return t;
}

fovea_tensor new_tensor_like(const fovea_tensor *t, array_role role, int dtype, layout order) {
    return new_tensor(role, dtype, order, t->shape[0], t->shape[1], t->shape[2], t->shape[3]);
}

fovea_tensor slice(fovea_tensor t, int axis, int64_t first, int64_t count, int64_t step) {
    if (row_count(&t)) t.data = (char *)t.data + first * t.stride[axis] * type_bits(t.dtype) / 8;
    t.shape[axis] = count;
    t.stride[axis] *= step;
    return t;
}

fovea_tensor tensor_on_device(fovea_tensor t) {
    t.data = on_device(t.data);
    t.scale.data = on_device(t.scale.data);
    return t;
}

fovea_tensor tensor_result(fovea_tensor t) {
    t.data = result_of(t.data);
    return t;
}

fovea_sequences sequences_on_device(fovea_sequences seqs) {
    const int32_t **arrays[] = {&seqs.offsets, &seqs.lengths, &seqs.starts,
                                &seqs.slots,   &seqs.pages.k, &seqs.pages.v};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) *arrays[i] = on_device(*arrays[i]);
    return seqs;
}

void set_all_normal(const fovea_tensor *t, double mean, double deviation) {
    uint64_t key = draw_key();
#pragma omp parallel for if (row_count(t) * t->shape[3] >= WORTH_THREADS)
    for (int64_t row = 0; row < row_count(t); row++)
        set_row_normal(t, nth_row(t, row), mix(key, row), mean, deviation);
}

void accept_row(const fovea_tensor *t, place at) {
    if (!t->dtype) return;
    int64_t size = type_bits(t->dtype) / 8;
    int64_t run = t->layout == FOVEA_STRIDED && t->stride[3] == 1 ? t->shape[3] : 1;
    const char *result = result_of(t->data);
    for (int64_t c = 0; c < t->shape[3]; c += run) {
        int64_t offset = element_offset(t, at, c) * size;
        memcpy((char *)t->data + offset, result + offset, (size_t)(run * size));
    }
}

void accept_tensor(const fovea_tensor *t) {
    for (int64_t row = 0; row < row_count(t); row++) accept_row(t, nth_row(t, row));
}
