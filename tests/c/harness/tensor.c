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

/* ---- Elements ---- */

int64_t row_count(const fovea_tensor *t) {
    return t->shape[0] * t->shape[1] * t->shape[2];
}

place nth_row(const fovea_tensor *t, int64_t index) {
    int64_t token = index / t->shape[2];
    return (place){token / t->shape[1], token % t->shape[1], index % t->shape[2]};
}

static int64_t along(const fovea_tensor *t, int axis, int64_t index) {
    if (axis == 3 && t->layout == FOVEA_BLOCKED_32) return index / 32 * t->stride[3] + index % 32;
    return t->shape[axis] == 1 ? 0 : index * t->stride[axis];
}

static int64_t row_start(const fovea_tensor *t, place at) {
    return along(t, 0, at.entry) + along(t, 1, at.token) + along(t, 2, at.head);
}

double get(const fovea_tensor *t, place at, int64_t channel) {
    return load(t->data, t->dtype, row_start(t, at) + along(t, 3, channel));
}

void set(const fovea_tensor *t, place at, int64_t channel, double value) {
    store(t->data, t->dtype, row_start(t, at) + along(t, 3, channel), value);
}

void get_row(const fovea_tensor *t, place at, double *values) {
    int64_t start = row_start(t, at);
    for (int64_t c = 0; c < t->shape[3]; c++) values[c] = load(t->data, t->dtype, start + along(t, 3, c));
}

void set_row(const fovea_tensor *t, place at, const double *values) {
    int64_t start = row_start(t, at);
    for (int64_t c = 0; c < t->shape[3]; c++) store(t->data, t->dtype, start + along(t, 3, c), values[c]);
}

void set_row_to(const fovea_tensor *t, place at, double value) {
    int64_t start = row_start(t, at);
    for (int64_t c = 0; c < t->shape[3]; c++) store(t->data, t->dtype, start + along(t, 3, c), value);
}

void set_row_normal(const fovea_tensor *t, place at, uint64_t key, double mean, double deviation) {
    int64_t start = row_start(t, at);
    for (int64_t c = 0; c < t->shape[3]; c++)
        store(t->data, t->dtype, start + along(t, 3, c), mean + deviation * normal(mix(key, c)));
}

void set_all(const fovea_tensor *t, double value) {
#pragma omp parallel for if (t->dtype != FOVEA_BIT && row_count(t) * t->shape[3] >= WORTH_THREADS)
    for (int64_t row = 0; row < row_count(t); row++) set_row_to(t, nth_row(t, row), value);
}

void set_all_normal(const fovea_tensor *t, double mean, double deviation) {
    uint64_t key = draw_key();
#pragma omp parallel for if (row_count(t) * t->shape[3] >= WORTH_THREADS)
    for (int64_t row = 0; row < row_count(t); row++)
        set_row_normal(t, nth_row(t, row), mix(key, row), mean, deviation);
}

void accept_row(const fovea_tensor *t, place at) {
    if (!t->dtype) return;
    int64_t size = type_bits(t->dtype) / 8, start = row_start(t, at);
    int64_t run = t->layout == FOVEA_STRIDED && t->stride[3] == 1 ? t->shape[3] : 1;
    const char *result = result_of(t->data);
    for (int64_t c = 0; c < t->shape[3]; c += run) {
        int64_t offset = (start + along(t, 3, c)) * size;
        memcpy((char *)t->data + offset, result + offset, (size_t)(run * size));
    }
}

void accept_tensor(const fovea_tensor *t) {
    for (int64_t row = 0; row < row_count(t); row++) accept_row(t, nth_row(t, row));
}

/* ---- Sequences and scales ---- */

int64_t sequence_length(const fovea_tensor *t, const fovea_sequences *seqs, int64_t sequence) {
    int64_t rows = t->shape[1] * (seqs->pages.k ? seqs->pages.columns : 1);
    if (seqs->offsets) rows = seqs->offsets[sequence + 1] - seqs->offsets[sequence];
    if (seqs->lengths) rows = seqs->lengths[sequence];
    return rows - (seqs->starts ? seqs->starts[sequence] : 0);
}

place locate(const fovea_tensor *t, const fovea_sequences *seqs, const int32_t *pages, int64_t sequence,
             int64_t token, int64_t head) {
    int64_t entry = seqs->slots ? seqs->slots[sequence] : sequence;
    int64_t row = token + (seqs->starts ? seqs->starts[sequence] : 0);
    if (seqs->offsets) return (place){0, seqs->offsets[sequence] + row, head};
    if (!pages) return (place){entry, row, head};
    int64_t stride = seqs->pages.stride ? seqs->pages.stride : seqs->pages.columns;
    return (place){pages[entry * stride + row / t->shape[1]], row % t->shape[1], head};
}

const int32_t *v_pages(const fovea_sequences *seqs) {
    return seqs->pages.v ? seqs->pages.v : seqs->pages.k;
}

float *scale_entry(const fovea_scale *scale, int64_t heads, int64_t sequence, int64_t token, int64_t head) {
    float *entry = scale->data;
    if (scale->shape[0] > 1) entry += sequence * scale->stride[0];
    if (scale->shape[1] > 1 && scale->block) entry += token / scale->block * scale->stride[1];
    if (scale->shape[2] > 1) entry += head / (heads / scale->shape[2]) * scale->stride[2];
    return entry;
}

double scale_factor(const fovea_scale *scale, int64_t heads, int64_t sequence, int64_t token, int64_t head) {
    double value = scale->value != 0 ? scale->value : 1;
    return scale->data ? value * *scale_entry(scale, heads, sequence, token, head) : value;
}
