/* The executable form of the definition in fovea.h. */
#include "harness/reference.h"

#include <math.h>
#include <stdlib.h>

#include "harness/runner.h"

static double *allocate(int64_t count) {
    double *values = calloc((size_t)count + 1, sizeof *values);
    if (!values) abandon("no host memory for the reference");
    return values;
}

int64_t sequence_count(const fovea_attention_args *args) {
    return args->q_seqs.offsets ? args->batch : args->q.shape[0];
}

static void read_token(const fovea_tensor *t, const fovea_sequences *seqs, const int32_t *pages,
                       int64_t sequence, int64_t token, int64_t head, double *values) {
    place at = locate(t, seqs, pages, sequence, token, head);
    if (at.entry < 0) return;
    get_row(t, at, values);
    double factor = scale_factor(&t->scale, t->shape[2], sequence, token, head);
    for (int64_t c = 0; c < t->shape[3]; c++) values[c] *= factor;
}

reference_keys gather_keys(const fovea_attention_args *a, int64_t sequence, int64_t kv_head) {
    const fovea_sequences *seqs = &a->kv_seqs;
    int64_t keys = sequence_length(&a->k, seqs, sequence), dim = a->k.shape[3], dim_v = a->v.shape[3];
    double *k = allocate(keys * dim), *v = allocate(keys * dim_v);
#pragma omp parallel for if (keys * (dim + dim_v) >= WORTH_THREADS)
    for (int64_t j = 0; j < keys; j++) {
        read_token(&a->k, seqs, seqs->pages.k, sequence, j, kv_head, k + j * dim);
        read_token(&a->v, seqs, v_pages(seqs), sequence, j, kv_head, v + j * dim_v);
    }
    return (reference_keys){a, sequence, sequence_length(&a->q, &a->q_seqs, sequence), keys, k, v};
}

void release_keys(reference_keys *keys) {
    free(keys->k);
    free(keys->v);
}

static bool has_column(const fovea_tensor *t, int64_t column) {
    return t->shape[3] == 1 || column < t->shape[3];
}

/* Whether the query at `position`, stored at `at`, sees key j. */
static bool is_visible(const reference_keys *keys, place at, int64_t position, int64_t j) {
    const fovea_attention_args *a = keys->args;
    if (a->flags & FOVEA_CAUSAL && j > position) return false;
    if (a->flags & FOVEA_HAS_WINDOW_LEFT && position - j > a->window_left) return false;
    if (a->flags & FOVEA_HAS_WINDOW_RIGHT && j - position > a->window_right) return false;
    if (a->chunk && (position < 0 || j / a->chunk != position / a->chunk)) return false;
    if (a->row_starts.dtype && (double)j < get(&a->row_starts, at, 0)) return false;
    if (a->row_ends.dtype && (double)j >= get(&a->row_ends, at, 0)) return false;
    if (a->bias.dtype && (!has_column(&a->bias, j) || get(&a->bias, at, j) == -INFINITY)) return false;
    int64_t column = a->flags & FOVEA_TREE_MASK ? j - (keys->keys - keys->queries) : j;
    if (!a->mask.dtype || column < 0) return true;
    return has_column(&a->mask, column) && get(&a->mask, at, column) != 0;
}

/* These two loops are most of the tests' time, and touch only the reference's own arrays. */
__attribute__((no_sanitize("address", "undefined"))) static double dot(const double *x, const double *y,
                                                                       int64_t count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t c = 0; c < count; c++) sum += x[c] * y[c];
    return sum;
}

__attribute__((no_sanitize("address", "undefined"))) static void add_scaled(double *sum, double weight,
                                                                            const double *x, int64_t count) {
#pragma omp simd
    for (int64_t c = 0; c < count; c++) sum[c] += weight * x[c];
}

/* Fills `scores`, with -inf for a hidden key. */
static void score_keys(const reference_keys *keys, int64_t query, int64_t head, double *scores) {
    const fovea_attention_args *a = keys->args;
    int64_t dim = a->q.shape[3], dim_v = a->v.shape[3], latent = a->q_v.dtype ? dim_v : 0;
    int64_t position = a->flags & FOVEA_TOP_LEFT ? query : query + keys->keys - keys->queries;
    place at = locate(&a->q, &a->q_seqs, NULL, keys->sequence, query, head);

    double q[MAX_CHANNELS], q_v[MAX_CHANNELS];
    read_token(&a->q, &a->q_seqs, NULL, keys->sequence, query, head, q);
    if (latent) read_token(&a->q_v, &a->q_seqs, NULL, keys->sequence, query, head, q_v);
    double scale = a->flags & FOVEA_HAS_SCALE ? a->scale : 1 / sqrt((double)(dim + latent));
    double slope = a->alibi_slopes.dtype ? get(&a->alibi_slopes, (place){keys->sequence, 0, head}, 0) : 0;

    for (int64_t j = 0; j < keys->keys; j++) {
        scores[j] = -INFINITY;
        if (!is_visible(keys, at, position, j)) continue;
        double x = dot(q, keys->k + j * dim, dim);
        if (latent) x += dot(q_v, keys->v + j * dim_v, dim_v);
        x *= scale;
        if (a->softcap > 0) x = a->softcap * tanh(x / a->softcap);
        scores[j] = x - slope * (double)llabs(position - j) + (a->bias.dtype ? get(&a->bias, at, j) : 0);
    }
}

void attend(const reference_keys *keys, int64_t query, int64_t head, reference_row *row) {
    const fovea_attention_args *a = keys->args;
    int64_t dim_v = a->v.shape[3];
    double *scores = allocate(keys->keys);
    score_keys(keys, query, head, scores);

    row->empty = true;
    row->row_max = -INFINITY;
    for (int64_t j = 0; j < keys->keys; j++) {
        if (scores[j] != -INFINITY) row->empty = false;
        if (scores[j] > row->row_max) row->row_max = scores[j];
    }
    double sink = a->sinks ? a->sinks[head] : -INFINITY;
    row->lse = sink;
    row->typical_norm = 0;
    for (int64_t c = 0; c < dim_v; c++) row->out[c] = 0;

    if (!row->empty) {
        double top = fmax(row->row_max, sink), sum = exp(sink - top), squares = 0;
        for (int64_t j = 0; j < keys->keys; j++) {
            if (scores[j] == -INFINITY) continue;
            const double *v = keys->v + j * dim_v;
            double weight = exp(scores[j] - top);
            sum += weight;
            add_scaled(row->out, weight, v, dim_v);
            if (dim_v < NARROW_HEAD) squares += weight * weight * dot(v, v, dim_v);
        }
        double factor = scale_factor(&a->out_scale, a->q.shape[2], keys->sequence, query, head) / sum;
        for (int64_t c = 0; c < dim_v; c++) row->out[c] *= factor;
        row->typical_norm = sqrt(squares) * factor;
        row->lse = top + log(sum);
    }
    free(scores);
}
