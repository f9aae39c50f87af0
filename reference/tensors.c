#include "reference/tensors.h"

#include "reference/random.h"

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

int64_t element_offset(const fovea_tensor *t, place at, int64_t channel) {
    return row_start(t, at) + along(t, 3, channel);
}

double get(const fovea_tensor *t, place at, int64_t channel) {
    return load(t->data, t->dtype, element_offset(t, at, channel));
}

void set(const fovea_tensor *t, place at, int64_t channel, double value) {
    store(t->data, t->dtype, element_offset(t, at, channel), value);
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
