/* quantize/: values, scales and means against the definition in float64. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cases/cases.h"

/* Q, K or V. */
typedef struct {
    const char *name;
    const fovea_tensor *in, *out;
    const fovea_sequences *seqs;
    const fovea_tensor *mean; /* subtracted first; may be absent */
    int batch;
    bool rotated;
} member;

static const fovea_tensor absent;

/* Calls `visit` on each row of each sequence, less the mean, and rotated. */
typedef void visitor(const member *m, int64_t sequence, int64_t token, place at, const double *values,
                     void *state);

static void visit_rows(const member *m, visitor *visit, void *state) {
    double values[MAX_CHANNELS];
    for (int b = 0; b < m->batch; b++) {
        for (int64_t i = 0; i < sequence_length(m->in, m->seqs, b); i++) {
            for (int64_t h = 0; h < m->in->shape[2]; h++) {
                place at = locate(m->in, m->seqs, NULL, b, i, h);
                get_row(m->in, at, values);
                for (int64_t c = 0; m->mean->dtype && c < m->in->shape[3]; c++)
                    values[c] -= get(m->mean, (place){b, 0, h}, c);
                if (m->rotated) rotate_channels(values, m->in->shape[3], m->out->shape[3]);
                visit(m, b, i, at, values, state);
            }
        }
    }
}

/* Tokens differ in size, so that a scale from the wrong block shows. */
static void fill_row(const member *m, int64_t b, int64_t i, place at, const double *values, void *state) {
    (void)values, (void)state;
    set_row_normal(m->in, at, draw_key(), 0.5 * (double)at.head, exp2((double)((b + i / 24) % 5 - 2)));
}

/* The entry of the scale for a token, in each of the ways that fovea.h gives. */
static float *entry_of(const member *m, int64_t b, int64_t i, int64_t head) {
    fovea_scale scale = m->out->scale;
    if (scale.shape[0] == FOVEA_PACKED_SCALE) {
        scale.data += (m->seqs->offsets[b] / scale.block + b) * scale.stride[1];
        scale.shape[0] = 1;
    }
    int64_t last = scale.block * (scale.shape[1] - 1);
    return scale_entry(&scale, m->in->shape[2], b, i < last ? i : last, head);
}

static void raise_largest(const member *m, int64_t b, int64_t i, place at, const double *values,
                          void *state) {
    double *largest = (double *)state + (entry_of(m, b, i, at.head) - m->out->scale.data);
    for (int64_t c = 0; c < m->out->shape[3]; c++) *largest = fmax(*largest, fabs(values[c]));
}

static void compare_scales(const member *m) {
    const fovea_scale *scale = &m->out->scale;
    int64_t count = scale->shape[0] ? llabs(scale->shape[0]) * scale->stride[0] : 1;
    double *largest = new_scratch(count * 8);
    visit_rows(m, raise_largest, largest);
    accept_bytes(scale->data, count * 4);
    for (int64_t i = 0; i < count; i++) {
        double expected = largest[i] / largest_finite(m->out->dtype), found = scale->data[i];
        if (!is_rounding_of(FOVEA_F32, found, expected, 1e-6 * expected))
            fail("%s.scale.data[%d] is %.8g for %.8g", m->name, (int)i, found, expected);
    }
}

static void compare_values(const member *m, int64_t b, int64_t i, place at, const double *values,
                           void *state) {
    (void)state;
    const fovea_scale *scale = &m->out->scale;
    double factor =
        (scale->value ? scale->value : 1) * (scale->data ? (double)*entry_of(m, b, i, at.head) : 1);
    double mixed = 0; /* a rotated channel has the rounding errors of the whole row */
    for (int64_t c = 0; m->rotated && c < m->out->shape[3]; c++)
        mixed = fmax(mixed, fabs(values[c]) / factor);
    accept_row(m->out, at);
    for (int64_t c = 0; c < m->out->shape[3]; c++) {
        double expected = values[c] == 0 ? 0 : values[c] / factor, found = get(m->out, at, c);
        if (!is_rounding_of(m->out->dtype, found, expected, 1e-6 * fmax(fabs(expected), mixed)))
            fail("%s[%d, %d, %d, %d] is %g for %.8g", m->name, (int)at.entry, (int)at.token, (int)at.head,
                 (int)c, found, expected);
    }
}

static void compare_means(const fovea_quantize_args *z, int batch) {
    accept_tensor(&z->k_mean);
    for (int64_t row = 0; row < batch * z->k.shape[2]; row++) {
        place at = nth_row(&z->k_mean, row);
        int64_t keys = sequence_length(&z->k, &z->kv_seqs, at.entry);
        if (z->mean_keys && z->mean_keys < keys) keys = z->mean_keys;
        for (int64_t c = 0; c < z->k.shape[3]; c++) {
            double mean = 0, found = get(&z->k_mean, at, c);
            for (int64_t j = 0; j < keys; j++)
                mean += get(&z->k, locate(&z->k, &z->kv_seqs, NULL, at.entry, j, at.head), c) / (double)keys;
            if (!is_rounding_of(FOVEA_F32, found, mean, 1e-5))
                fail("k_mean[%d, 0, %d, %d] is %.7g for %.7g", (int)at.entry, (int)at.head, (int)c, found,
                     mean);
        }
    }
}

static void compare_dot(const member *q, int64_t b, int64_t i, place at, const double *values, void *state) {
    const fovea_quantize_args *z = state;
    place mean = {b, 0, at.head / (q->in->shape[2] / z->k.shape[2])};
    double dot = 0, size = 0;
    for (int64_t c = 0; c < q->in->shape[3]; c++) {
        dot += values[c] * get(&z->k_mean, mean, c);
        size += fabs(values[c] * get(&z->k_mean, mean, c));
    }
    accept_row(&z->q_dot_mean, at);
    if (!is_rounding_of(FOVEA_F32, get(&z->q_dot_mean, at, 0), dot, 1e-5 * size))
        fail("q_dot_mean of sequence %d query %d is %.7g for %.7g", (int)b, (int)i,
             get(&z->q_dot_mean, at, 0), dot);
}

static void check_quantize(fovea_quantize_args *z, int batch) {
    bool rotated = z->flags & FOVEA_HADAMARD;
    const member members[] = {{"q_out", &z->q, &z->q_out, &z->q_seqs, &absent, batch, rotated},
                              {"k_out", &z->k, &z->k_out, &z->kv_seqs, &z->k_mean, batch, rotated},
                              {"v_out", &z->v, &z->v_out, &z->kv_seqs, &absent, batch, false}};
    member queries = members[0];
    queries.rotated = false;
    for (int i = 0; i < COUNT_OF(members); i++)
        if (members[i].in->dtype) visit_rows(&members[i], fill_row, NULL);

    fovea_quantize_args d = *z;
    fovea_tensor *tensors[] = {&d.q, &d.k, &d.v, &d.q_out, &d.k_out, &d.v_out, &d.k_mean, &d.q_dot_mean};
    for (int i = 0; i < COUNT_OF(tensors); i++) *tensors[i] = tensor_on_device(*tensors[i]);
    d.q_seqs = sequences_on_device(d.q_seqs);
    d.kv_seqs = sequences_on_device(d.kv_seqs);
    d.on.device = settings.device;
    upload_arrays();
    if (!EXPECT_OK(fovea_quantize(&d))) return;
    download_arrays();

    /* Each step is compared given the results of the earlier ones, which have been compared already. */
    if (z->k_mean.dtype) compare_means(z, batch);
    if (z->q_dot_mean.dtype) visit_rows(&queries, compare_dot, z);
    for (const member *m = members; m < members + COUNT_OF(members); m++) {
        if (m->out->scale.data) compare_scales(m);
        if (m->in->dtype) visit_rows(m, compare_values, NULL);
    }
    expect_no_other_writes();
}

/* A packed tensor's scale may be packed too, or have too few blocks for its longest sequence. */
static fovea_scale draw_entries(const operand *to, const arrangement *a, int batch, int heads, int groups) {
    double value = to->scale == HOST_SCALE ? 0.03 : 0;
    if (!a->seqs.offsets || to->scale != BLOCK_SCALE)
        return new_scale(to, OUTPUT, value, batch, a->longest, heads, groups);
    if (one_in(2)) return new_scale(to, OUTPUT, value, batch, a->longest / draw(1, 3), heads, groups);
    note("packed entries");
    fovea_scale scale =
        new_scale(to, OUTPUT, value, 1, (a->rows / to->block + batch) * to->block, heads, groups);
    scale.shape[0] = FOVEA_PACKED_SCALE;
    return scale;
}

static void draw_member(const char *name, fovea_tensor *in, fovea_tensor *out, const arrangement *a,
                        int batch, int heads, int groups, int dim, int out_dim) {
    operand from = {ONE_OF(FOVEA_BF16, FOVEA_BF16, FOVEA_F16, FOVEA_F32)}, to = {0};
    from.order = one_in(4) ? draw(HEADS_FIRST, EVERY_OTHER) : DENSE;
    to.dtype = ONE_OF(FOVEA_I8, FOVEA_E4M3, FOVEA_E5M2);
    to.order = one_in(3) ? draw(HEADS_FIRST, out_dim % 32 ? EVERY_OTHER : BLOCKED) : DENSE;
    int block = *name == 'q' ? ONE_OF(1, 1, 64) : 32;
    draw_scale(&to, block);
    if (one_in(2)) to = (operand){to.dtype, to.order, .scale = BLOCK_SCALE, .block = block * ONE_OF(1, 1, 4)};
    note_operand(name, &from);
    note_operand("to", &to);
    *in = new_tensor(INPUT, from.dtype, from.order, a->entries, a->rows, heads, dim);
    *out = new_tensor(OUTPUT, to.dtype, to.order, a->entries, a->rows, heads, out_dim);
    out->scale = draw_entries(&to, a, batch, heads, groups);
}

static void draw_quantize(void) {
    int batch = draw(1, 3), kv_heads = draw(1, 2), heads = kv_heads * draw(1, 3),
        dim = ONE_OF(64, 128, 128, 40, 9, 264);
    int members = one_in(2) ? 7 : draw(1, 7), most = by_size(150, 400, 400);
    side queries = draw_side(batch, most, draw(FULL, PACKED_USED));
    side keys = draw_side(batch, most, draw(FULL, PACKED_USED));
    keys.left_padding = keys.form == PADDED && one_in(2);
    note("batch=%d heads=%d:%d dim=%d", batch, heads, kv_heads, dim);
    note_side("queries", &queries, batch);
    note_side("keys", &keys, batch);
    arrangement q = arrange(&queries, batch), kv = arrange(&keys, batch);

    fovea_quantize_args z = FOVEA_QUANTIZE_ARGS(.batch = batch);
    int out_dim = dim, dim_v = one_in(3) ? 32 : dim;
    if (members & 3 && one_in(2)) {
        int multiple = ONE_OF(16, 64, 256);
        out_dim = (dim + multiple - 1) / multiple * multiple;
        z.flags |= FOVEA_HADAMARD;
        note("rotated to %d", out_dim);
    }
    if (members & 1) z.q_seqs = q.seqs;
    if (members & 6) z.kv_seqs = kv.seqs;
    if (members & 1) draw_member("q", &z.q, &z.q_out, &q, batch, heads, kv_heads, dim, out_dim);
    if (members & 2) draw_member("k", &z.k, &z.k_out, &kv, batch, kv_heads, 1, dim, out_dim);
    if (members & 4) draw_member("v", &z.v, &z.v_out, &kv, batch, kv_heads, 1, dim_v, dim_v);
    if (members & 2 && one_in(2)) {
        z.mean_keys = ONE_OF(0, 1, 64);
        note("k_mean of %d keys", (int)z.mean_keys);
        z.k_mean = new_tensor(OUTPUT, FOVEA_F32, ONE_OF(DENSE, GAPPED), batch, 1, kv_heads, dim);
        if (members & 1)
            z.q_dot_mean = new_tensor(OUTPUT, FOVEA_F32, HEADS_FIRST, q.entries, q.rows, heads, 1);
    }
    check_quantize(&z, batch);
}

void quantize_cases(void) {
    for (int i = 0; i < by_size(40, 60, 100); i++)
        CASE ("quantize/%03d", i) draw_quantize();
}
