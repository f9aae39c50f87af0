/* Attention in plain fp32 arithmetic, for every type, size, layout and option. It serves what no
 * tensor-core kernel can, fp32 above all, and puts accuracy before speed.
 *
 * A warp takes one head of one query, and its keys 32 at a time: first each lane scores a key, then
 * each lane adds up some channels of their values. Rows never meet, so the batch cannot change them. */
#include "cuda/kernels/kernel.h"

#include "core/rules/cache.h"
#include "core/rules/dropout.h"
#include "core/rules/mask.h"
#include "core/rules/owner.h"
#include "core/rules/total.h"
#include "cuda/kernels/ops/vec8.h"
#include "cuda/kernels/plain/keys.h"

/* A warp's shared memory. */
typedef struct {
    float query[MAX_DIM];
    fv_cache_row value_rows[LANES];
    float weights[LANES];
} scratch;

static_assert(V_THREADS == V_ROWS * LANES && V_KEYS == LANES, "a warp for each row, and a lane for each key");
static_assert(V_ROWS * sizeof(scratch) <= V_SHARED_KB * 1024, "every warp's scratch fits");
static_assert(V_DIM == MAX_DIM && V_DIM_V == MAX_DIM, "every head fits");

typedef struct {
    fv_owner owner;
    fv_sequence sequence;
    int32_t head, kv_head;
} query_row;

/* Over the steps so far. In fp32, millions of keys of one value would round the same way at every step. */
typedef struct {
    double weights, values[MAX_DIM / LANES]; /* a lane has every 32nd channel */
} row_sums;

INLINE float largest_of_lanes(float x) {
    FOR_UNROLLED (i, 5) x = fmaxf(x, shuffle_xor_float(x, 1 << i));
    return x;
}

INLINE float sum_of_lanes(float x) {
    FOR_UNROLLED (i, 5) x += shuffle_xor_float(x, 1 << i);
    return x;
}

/* Eight partial sums round less than one, and do not wait for each other. */
INLINE float dot_key(const fv_view *k, int64_t row, const float *query) {
    float partial[VEC8] = {0}, values[VEC8];
    int type = vec8_type(k);
    for (int32_t channel = 0; channel < k->shape[CHANNEL]; channel += VEC8) {
        load_vec8(type, k, row, channel, values);
        FOR_UNROLLED (i, VEC8) partial[i] += values[i] * query[channel + i];
    }
    FOR_UNROLLED (i, VEC8 / 2) partial[i] += partial[i + VEC8 / 2];
    return (partial[0] + partial[1]) + (partial[2] + partial[3]);
}

INLINE float dot_coded_key(const fv_attention *a, fv_cache_row row, const float *query) {
    float dot = 0;
    NO_UNROLL for (int32_t c = 0; c < a->dim; c++) dot +=
        query[c] * load_cached(&a->k, &a->k_row_scales, row, c);
    return dot;
}

INLINE float dot_value(const fv_attention *a, const query_row *r, fv_cache_row row) {
    int64_t query = head_offset(&a->q_v, r->owner.place, r->head);
    float dot = 0;
    NO_UNROLL for (int32_t c = 0; c < a->dim_v; c++) dot +=
        load_channel(&a->q_v, query, c) * load_cached(&a->v, &a->v_row_scales, row, c);
    return dot;
}

/* Softcap and ALiBi. */
INLINE float shape_score(const fv_attention *a, const query_row *r, int32_t key, float score) {
    if (a->softcap > 0) score = a->softcap * tanhf(score / a->softcap);
    if (!a->alibi_slopes.dtype) return score;
    float slope =
        load_channel(&a->alibi_slopes, row_offset(&a->alibi_slopes, r->owner.sequence, 0, r->head), 0);
    return score - slope * fabsf((float)(query_position(a, r->sequence, r->owner.token) - key));
}

typedef struct {
    float score, value_scale;
    fv_cache_row value_row;
} scored_key;

/* A hidden key, or -1, scores -inf, and nothing of it is read. */
INLINE scored_key score_key(const fv_attention *a, const query_row *r, const float *query, int32_t key) {
    scored_key result = {-INFINITY, 0.0f, {0, 0}};
    if (key < 0) return result;
    if (a->mask.dtype && !mask_allows(&a->mask, head_offset(&a->mask, r->owner.place, r->head),
                                      key - mask_origin(a, r->sequence)))
        return result;
    float bias =
        a->bias.dtype ? load_channel(&a->bias, head_offset(&a->bias, r->owner.place, r->head), key) : 0.0f;
    if (bias == -INFINITY) return result;

    int32_t sequence = r->owner.sequence;
    fv_place k = find_key(a, a->kv_seqs.k_pages, r->sequence, key);
    fv_place v = find_key(a, a->kv_seqs.v_pages, r->sequence, key);
    fv_cache_row key_row = {head_offset(&a->k, k, r->kv_head), head_offset(&a->k_row_scales, k, r->kv_head)};
    result.value_row.elements = head_offset(&a->v, v, r->kv_head);
    result.value_row.scales = head_offset(&a->v_row_scales, v, r->kv_head);
    result.value_scale = scale_at(&a->v_scale, sequence, key, r->kv_head);

    float dot = is_coded(&a->k, &a->k_row_scales) ? dot_coded_key(a, key_row, query)
                                                  : dot_key(&a->k, key_row.elements, query);
    dot = dot * scale_at(&a->q_scale, sequence, r->owner.token, r->head) *
          scale_at(&a->k_scale, sequence, key, r->kv_head);
    if (a->q_v.dtype) dot += dot_value(a, r, result.value_row) * result.value_scale;
    result.score = shape_score(a, r, key, a->scale * dot) + bias;
    if (result.score == INFINITY) result.score = NAN; /* as in any softmax; only a sink may be infinite */
    return result;
}

/* Adds the weighted values of the keys whose bit is set in `visible`. */
INLINE void add_values(int dtype, const fv_view *v, const scratch *s, uint32_t visible, float shrink,
                       row_sums *sums) {
    for (int32_t channel = lane_index(); channel < v->shape[CHANNEL]; channel += LANES) {
        int64_t offset = channel_offset(v, channel);
        float sum = 0;
        for (int32_t first = 0; first < LANES; first += VEC8) {
            float values[VEC8];
            FOR_UNROLLED (i, VEC8)
                values[i] = visible >> (first + i) & 1
                                ? load_element(v->data, dtype, s->value_rows[first + i].elements + offset)
                                : 0;
            FOR_UNROLLED (i, VEC8) sum += s->weights[first + i] * values[i];
        }
        sums->values[channel / LANES] = sums->values[channel / LANES] * shrink + sum;
    }
}

INLINE void add_coded_values(const fv_attention *a, const scratch *s, uint32_t visible, float shrink,
                             row_sums *sums) {
    for (int32_t channel = lane_index(); channel < a->dim_v; channel += LANES) {
        float sum = 0;
        NO_UNROLL for (int32_t i = 0; i < LANES; i++) if (visible >> i & 1) sum +=
            s->weights[i] * load_cached(&a->v, &a->v_row_scales, s->value_rows[i], channel);
        sums->values[channel / LANES] = sums->values[channel / LANES] * shrink + sum;
    }
}

/* Adds the row's keys to `total` and `sums`, and returns the largest visible score. */
INLINE float attend(const fv_attention *a, const query_row *r, scratch *s, fv_total *total, row_sums *sums) {
    int32_t lane = lane_index();
    int64_t q_row = head_offset(&a->q, r->owner.place, r->head);
    for (int32_t c = lane; c < round_up(a->dim, VEC8); c += LANES)
        s->query[c] = c < a->dim ? load_channel(&a->q, q_row, c) : 0.0f;
    sync_warp();

    fv_dropout_row dropout =
        dropout_row(dropout_stream(&a->dropout), r->owner.sequence, r->head, r->owner.token);
    float row_max = -INFINITY;
    key_walk walk = begin_keys(a, r->owner.sequence, r->sequence, r->owner.token, r->head);
    for (int32_t first = walk.positions.begin; first < walk.positions.end; first += LANES) {
        int32_t number = key_at(a, &walk, first + lane);
        scored_key key = score_key(a, r, s->query, number);
        uint32_t visible = ballot(key.score != -INFINITY);
        if (!visible) continue;

        row_max = fmaxf(row_max, largest_of_lanes(key.score));
        float shrink = raise_total(total, row_max), weight = weight_in(*total, key.score);
        sums->weights = sums->weights * shrink + sum_of_lanes(weight);
        bool kept = !has_dropout(a) || dropout_keeps(a->dropout.threshold, dropout, dropout_code(number));
        s->weights[lane] = kept ? weight * key.value_scale : 0;
        s->value_rows[lane] = key.value_row;
        sync_warp();
        /* Before Ampere fp32 has no other kernel, so it gets a loop without the switch on the type. */
        if (a->v.dtype == FOVEA_F32)
            add_values(FOVEA_F32, &a->v, s, visible, shrink, sums);
        else if (is_coded(&a->v, &a->v_row_scales))
            add_coded_values(a, s, visible, shrink, sums);
        else
            add_values(a->v.dtype, &a->v, s, visible, shrink, sums);
        sync_warp();
    }
    total->sum += (float)sums->weights;
    return isnan(total->sum) ? NAN : row_max;
}

INLINE void run_row(const fv_attention *a, int64_t index, scratch *s) {
    int32_t lane = lane_index(), head = (int32_t)(index % a->heads);
    fv_owner owner = find_owner(&a->q, &a->q_seqs, a->batch, index / a->heads);
    if (owner.token < 0 && a->flags & FOVEA_KEEP_PADDING) return;

    fv_total keys = {-INFINITY, 0.0f}, total = keys;
    float row_max = -INFINITY, factor = 0;
    row_sums sums;
    sums.weights = 0;
    for (int32_t c = lane; c < a->dim_v; c += LANES) sums.values[c / LANES] = 0;
    if (owner.token >= 0) {
        query_row r = {owner, find_sequence(a, owner.sequence), head, head / a->group};
        row_max = attend(a, &r, s, &keys, &sums);
        total = with_sink(keys, a->sinks, head);
        factor = weight_in(total, keys.max) * total_reciprocal(total) *
                 scale_at(&a->out_scale, owner.sequence, owner.token, head);
    }
    int64_t out_row = head_offset(&a->out, owner.place, head);
    for (int32_t c = lane; c < a->dim_v; c += LANES)
        store_channel(&a->out, out_row, c, (float)sums.values[c / LANES] * factor);
    if (lane != 0) return;
    if (a->flags & FOVEA_LSE_WITHOUT_SINK) total = keys;
    if (a->lse.dtype) ((float *)a->lse.data)[head_offset(&a->lse, owner.place, head)] = total_log(total);
    if (a->row_max.dtype) ((float *)a->row_max.data)[head_offset(&a->row_max, owner.place, head)] = row_max;
}

KERNEL(fv_attention, a) {
    follow_earlier_kernels();
    int32_t warp = thread_index() / LANES;
    scratch *s = (scratch *)shared_memory() + warp;
    int64_t rows = count_rows(&a->q) * a->heads, step = (int64_t)block_count() * V_ROWS;
    for (int64_t index = (int64_t)block_index() * V_ROWS + warp; index < rows; index += step)
        run_row(a, index, s);
}
