#include "reference/attention.h"

#include <math.h>

#include "reference/random.h"
#include "reference/vectors.h"

int64_t sequence_count(const fovea_attention_args *args) {
    return args->q_seqs.offsets ? args->batch : args->q.shape[0];
}

static double count_pairs(const fovea_attention_args *a) {
    const fovea_key_lists *lists = &a->key_lists;
    double pairs = 0, listed = (double)lists->entries.shape[3] * fmax((double)lists->key_block, 1);
    for (int64_t b = 0; b < sequence_count(a); b++) {
        double queries = (double)sequence_length(&a->q, &a->q_seqs, b), keys = (double)count_keys(a, b);
        pairs += queries * (a->flags & FOVEA_WHOLE_CACHE ? fmin(keys, queries * listed) : keys);
    }
    return pairs;
}

double attention_work(const fovea_attention_args *a) {
    double pairs = count_pairs(a);
    if (a->second_cache) {
        fovea_attention_args second = on_second_cache(a);
        pairs += count_pairs(&second);
    }
    return 1 + pairs * (double)(a->q.shape[2] * (a->q.shape[3] + a->v.shape[3]));
}

static void read_token(const fovea_tensor *t, place at, int64_t sequence, int64_t token, double *values) {
    if (at.entry < 0) return;
    get_row(t, at, values);
    double factor = scale_factor(&t->scale, t->shape[2], sequence, token, at.head);
    for (int64_t c = 0; c < t->shape[3]; c++) values[c] *= factor;
}

static void keep_named_rows(reference_keys *keys) {
    bool *named = find_named_keys(keys->args, keys->sequence);
    int64_t kept = 0;
    keys->cache_rows = allocate_host(keys->keys, sizeof *keys->cache_rows);
    for (int64_t row = 0; row < keys->keys; row++)
        if (named[row]) keys->cache_rows[kept++] = row;
    keys->keys = kept;
    free(named);
}

/* The number by which lists know row j of `k` and `v`. */
static int64_t key_number(const reference_keys *keys, int64_t j) {
    return keys->cache_rows ? keys->cache_rows[j] : j;
}

static reference_keys gather_cache(const fovea_attention_args *a, int64_t sequence, int64_t kv_head) {
    int64_t dim = a->k.shape[3], dim_v = a->v.shape[3];
    bool has_scale = a->flags & FOVEA_HAS_SCALE || a->scale != 0;
    double scale = has_scale ? a->scale : 1 / sqrt(fmax((double)(dim + (a->q_v.dtype ? dim_v : 0)), 1));
    reference_keys keys = {a, sequence, sequence_length(&a->q, &a->q_seqs, sequence), count_keys(a, sequence),
                           scale};
    if (a->flags & FOVEA_WHOLE_CACHE) keep_named_rows(&keys);
    keys.k = allocate_host(keys.keys * dim, sizeof *keys.k);
    keys.v = allocate_host(keys.keys * dim_v, sizeof *keys.v);
#pragma omp parallel for if (keys.keys * (dim + dim_v) >= WORTH_THREADS)
    for (int64_t j = 0; j < keys.keys; j++) {
        int64_t key = key_number(&keys, j);
        read_token(&a->k, locate_key(a, a->kv_seqs.pages.k, sequence, key, kv_head), sequence, key,
                   keys.k + j * dim);
        read_token(&a->v, locate_key(a, v_pages(&a->kv_seqs), sequence, key, kv_head), sequence, key,
                   keys.v + j * dim_v);
    }
    return keys;
}

reference_keys gather_keys(const fovea_attention_args *a, int64_t sequence, int64_t kv_head) {
    reference_keys keys = gather_cache(a, sequence, kv_head);
    if (!a->second_cache) return keys;
    struct {
        reference_keys keys;
        fovea_attention_args args;
    } *second = allocate_host(1, sizeof *second);
    second->args = on_second_cache(a);
    second->keys = gather_cache(&second->args, sequence, kv_head);
    keys.second = &second->keys;
    return keys;
}

static void release_cache(reference_keys *keys) {
    free(keys->k);
    free(keys->v);
    free(keys->cache_rows);
}

void release_keys(reference_keys *keys) {
    release_cache(keys);
    if (keys->second) release_cache(keys->second);
    free(keys->second);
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
    place at = locate(&a->q, &a->q_seqs, NULL, keys->sequence, query, head);
    read_token(&a->q, at, keys->sequence, query, channels);
    if (a->q_v.dtype) read_token(&a->q_v, at, keys->sequence, query, channels + a->q.shape[3]);
    return (reference_query){
        .at = at,
        .position = a->flags & FOVEA_TOP_LEFT ? query : query + keys->keys - keys->queries,
        .slope = a->alibi_slopes.dtype ? get(&a->alibi_slopes, (place){keys->sequence, 0, head}, 0) : 0,
        .dropout_bits = dropout_bits(a, keys->sequence, query, head),
        .list = read_list(a, keys->sequence, query, head),
        .q = channels};
}

reference_score score_key(const reference_keys *keys, const reference_query *query, int64_t key) {
    const fovea_attention_args *a = keys->args;
    bool allowed = is_visible(keys, query->at, query->position, key);
    int64_t times = allowed ? times_named(query->list, key_number(keys, key)) : 0;
    if (!times) return (reference_score){-INFINITY, 0, 0};
    int64_t dim = a->q.shape[3], dim_v = a->v.shape[3];
    double x = dot(query->q, keys->k + key * dim, dim), capped = 0;
    if (a->q_v.dtype) x += dot(query->q + dim, keys->v + key * dim_v, dim_v);
    x *= keys->scale;
    if (a->softcap > 0) {
        capped = tanh(x / a->softcap);
        x = a->softcap * capped;
    }
    x -= query->slope * (double)llabs(query->position - key);
    return (reference_score){x + (a->bias.dtype ? get(&a->bias, query->at, key) : 0), 1 - capped * capped,
                             (double)times};
}

double dropout_factor(const reference_keys *keys, const reference_query *query, int64_t key) {
    double p = keys->args->dropout_p;
    if (p == 0 || p == 1) return 1 - p;
    uint32_t step = (uint32_t)key * 0x9e3779b9u, code = step * (step + 1);
    uint32_t number = (code ^ (uint32_t)query->dropout_bits) * ((uint32_t)(query->dropout_bits >> 32) | 1);
    return number < (uint32_t)(p * UINT32_MAX) ? 0 : 1 / (1 - p);
}

/* A query, and its score for each key of one cache. */
typedef struct {
    const reference_keys *keys;
    reference_query query;
    reference_score *scores;
} scored_cache;

static scored_cache score_cache(const reference_keys *keys, reference_query query, reference_row *row) {
    scored_cache cache = {keys, query, allocate_host(keys->keys, sizeof *cache.scores)};
    for (int64_t j = 0; j < keys->keys; j++) {
        cache.scores[j] = score_key(keys, &query, j);
        if (cache.scores[j].value != -INFINITY) row->empty = false;
        if (cache.scores[j].value > row->row_max) row->row_max = cache.scores[j].value;
    }
    return cache;
}

/* Adds the values to row->out with weights of exp(score - row_max), and those weights to `*sum`. */
static void add_cache(const scored_cache *cache, reference_row *row, double *sum, double *squares) {
    int64_t dim_v = cache->keys->args->v.shape[3];
    for (int64_t j = 0; j < cache->keys->keys; j++) {
        if (cache->scores[j].value == -INFINITY) continue;
        const double *v = cache->keys->v + j * dim_v;
        double weight = cache->scores[j].times * exp(cache->scores[j].value - row->row_max);
        *sum += weight;
        weight *= dropout_factor(cache->keys, &cache->query, j);
        add_scaled(row->out, weight, v, dim_v);
        if (dim_v < NARROW_HEAD) *squares += weight * weight * dot(v, v, dim_v);
    }
}

void attend(const reference_keys *keys, int64_t query, int64_t head, reference_row *row) {
    const fovea_attention_args *a = keys->args;
    int64_t dim_v = a->v.shape[3];
    double channels[2 * MAX_CHANNELS], sink = a->sinks ? a->sinks[head] : -INFINITY;
    row->empty = true;
    row->row_max = -INFINITY;
    row->lse = a->flags & FOVEA_LSE_WITHOUT_SINK ? -INFINITY : sink;
    row->typical_norm = 0;
    for (int64_t c = 0; c < dim_v; c++) row->out[c] = 0;

    scored_cache caches[2];
    int count = 0;
    for (const reference_keys *cache = keys; cache; cache = cache->second)
        caches[count++] = score_cache(cache, read_query(cache, query, head, channels), row);
    if (!row->empty) {
        double keys_sum = 0, squares = 0;
        for (int i = 0; i < count; i++) add_cache(&caches[i], row, &keys_sum, &squares);
        double top = fmax(row->row_max, sink), shrink = exp(row->row_max - top);
        double sum = keys_sum * shrink + (sink == top ? 1 : exp(sink - top));
        double factor =
            shrink * scale_factor(&a->out_scale, a->q.shape[2], keys->sequence, query, head) / sum;
        for (int64_t c = 0; c < dim_v; c++) row->out[c] *= factor;
        row->typical_norm = sqrt(squares) * factor;
        row->lse = a->flags & FOVEA_LSE_WITHOUT_SINK ? row->row_max + log(keys_sum) : top + log(sum);
    }
    for (int i = 0; i < count; i++) free(caches[i].scores);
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
