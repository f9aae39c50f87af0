#include "reference/attention.h"

#include <math.h>

#include "reference/random.h"
#include "reference/vectors.h"

int64_t sequence_count(const fovea_attention_args *args) {
    return args->q_seqs.offsets ? args->batch : args->q.shape[0];
}

double attention_work(const fovea_attention_args *a) {
    double pairs = 0;
    for (int64_t b = 0; b < sequence_count(a); b++)
        pairs +=
            (double)sequence_length(&a->q, &a->q_seqs, b) * (double)sequence_length(&a->k, &a->kv_seqs, b);
    return 1 + pairs * (double)(a->q.shape[2] * (a->q.shape[3] + a->v.shape[3]));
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
    double *k = allocate_host(keys * dim, sizeof *k), *v = allocate_host(keys * dim_v, sizeof *v);
#pragma omp parallel for if (keys * (dim + dim_v) >= WORTH_THREADS)
    for (int64_t j = 0; j < keys; j++) {
        read_token(&a->k, seqs, seqs->pages.k, sequence, j, kv_head, k + j * dim);
        read_token(&a->v, seqs, v_pages(seqs), sequence, j, kv_head, v + j * dim_v);
    }
    bool has_scale = a->flags & FOVEA_HAS_SCALE || a->scale != 0;
    double scale = has_scale ? a->scale : 1 / sqrt(fmax((double)(dim + (a->q_v.dtype ? dim_v : 0)), 1));
    return (reference_keys){a, sequence, sequence_length(&a->q, &a->q_seqs, sequence), keys, scale, k, v};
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
    if ((a->flags & FOVEA_HAS_WINDOW_LEFT || a->window_left) && position - j > a->window_left) return false;
    if ((a->flags & FOVEA_HAS_WINDOW_RIGHT || a->window_right) && j - position > a->window_right)
        return false;
    if (a->chunk && (position < 0 || j / a->chunk != position / a->chunk)) return false;
    if (a->row_starts.dtype && (double)j < get(&a->row_starts, at, 0)) return false;
    if (a->row_ends.dtype && (double)j >= get(&a->row_ends, at, 0)) return false;
    if (a->bias.dtype && (!has_column(&a->bias, j) || get(&a->bias, at, j) == -INFINITY)) return false;
    int64_t column = a->flags & FOVEA_TREE_MASK ? j - (keys->keys - keys->queries) : j;
    if (!a->mask.dtype || column < 0) return true;
    return has_column(&a->mask, column) && get(&a->mask, at, column) != 0;
}

/* The 64 bits that decide which of a query's weights are dropped. */
static uint64_t dropout_bits(const fovea_attention_args *a, int64_t sequence, int64_t query, int64_t head) {
    uint64_t seed = a->dropout_seed + (a->dropout_state ? a->dropout_state[0] : 0);
    uint64_t offset = a->dropout_offset + (a->dropout_state ? a->dropout_state[1] : 0);
    return mix3(mix(seed, 0), (int64_t)offset, sequence << 32 | head, query);
}

reference_query read_query(const reference_keys *keys, int64_t query, int64_t head, double *channels) {
    const fovea_attention_args *a = keys->args;
    read_token(&a->q, &a->q_seqs, NULL, keys->sequence, query, head, channels);
    if (a->q_v.dtype)
        read_token(&a->q_v, &a->q_seqs, NULL, keys->sequence, query, head, channels + a->q.shape[3]);
    return (reference_query){
        .at = locate(&a->q, &a->q_seqs, NULL, keys->sequence, query, head),
        .position = a->flags & FOVEA_TOP_LEFT ? query : query + keys->keys - keys->queries,
        .slope = a->alibi_slopes.dtype ? get(&a->alibi_slopes, (place){keys->sequence, 0, head}, 0) : 0,
        .dropout_bits = dropout_bits(a, keys->sequence, query, head),
        .q = channels};
}

reference_score score_key(const reference_keys *keys, const reference_query *query, int64_t key) {
    const fovea_attention_args *a = keys->args;
    if (!is_visible(keys, query->at, query->position, key)) return (reference_score){-INFINITY, 0};
    int64_t dim = a->q.shape[3], dim_v = a->v.shape[3];
    double x = dot(query->q, keys->k + key * dim, dim), capped = 0;
    if (a->q_v.dtype) x += dot(query->q + dim, keys->v + key * dim_v, dim_v);
    x *= keys->scale;
    if (a->softcap > 0) {
        capped = tanh(x / a->softcap);
        x = a->softcap * capped;
    }
    x -= query->slope * (double)llabs(query->position - key);
    return (reference_score){x + (a->bias.dtype ? get(&a->bias, query->at, key) : 0), 1 - capped * capped};
}

double dropout_factor(const reference_keys *keys, const reference_query *query, int64_t key) {
    double p = keys->args->dropout_p;
    if (p == 0 || p == 1) return 1 - p;
    uint32_t step = (uint32_t)key * 0x9e3779b9u, code = step * (step + 1);
    uint32_t number = (code ^ (uint32_t)query->dropout_bits) * ((uint32_t)(query->dropout_bits >> 32) | 1);
    return number < (uint32_t)(p * UINT32_MAX) ? 0 : 1 / (1 - p);
}

void attend(const reference_keys *keys, int64_t query, int64_t head, reference_row *row) {
    const fovea_attention_args *a = keys->args;
    int64_t dim_v = a->v.shape[3];
    double channels[2 * MAX_CHANNELS], *scores = allocate_host(keys->keys, sizeof *scores);
    reference_query q = read_query(keys, query, head, channels);

    row->empty = true;
    row->row_max = -INFINITY;
    for (int64_t j = 0; j < keys->keys; j++) {
        scores[j] = score_key(keys, &q, j).value;
        if (scores[j] != -INFINITY) row->empty = false;
        if (scores[j] > row->row_max) row->row_max = scores[j];
    }
    double sink = a->sinks ? a->sinks[head] : -INFINITY;
    row->lse = sink;
    row->typical_norm = 0;
    for (int64_t c = 0; c < dim_v; c++) row->out[c] = 0;

    if (!row->empty) {
        double top = fmax(row->row_max, sink), sum = sink == top ? 1 : exp(sink - top), squares = 0;
        for (int64_t j = 0; j < keys->keys; j++) {
            if (scores[j] == -INFINITY) continue;
            const double *v = keys->v + j * dim_v;
            double weight = exp(scores[j] - top);
            sum += weight;
            weight *= dropout_factor(keys, &q, j);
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

void write_attention(const fovea_attention_args *a) {
    for (int64_t b = 0; b < sequence_count(a); b++) {
        for (int64_t h = 0; h < a->k.shape[2]; h++) {
            reference_keys keys = gather_keys(a, b, h);
            int64_t group = a->q.shape[2] / a->k.shape[2], rows = keys.queries * group;
#pragma omp parallel for schedule(dynamic) if (rows * keys.keys >= WORTH_THREADS / 8)
            for (int64_t r = 0; r < rows; r++) {
                place at = locate(&a->q, &a->q_seqs, NULL, b, r / group, h * group + r % group);
                reference_row row;
                attend(&keys, r / group, at.head, &row);
                set_row(&a->out, at, row.out);
                set(&a->lse, at, 0, row.lse);
            }
            release_keys(&keys);
        }
    }
}
