/* What one query and one key give to the gradients, in plain fp32 arithmetic. One thread computes it. */
#ifndef FOVEA_CUDA_KERNELS_PLAIN_PAIRS_H
#define FOVEA_CUDA_KERNELS_PLAIN_PAIRS_H

#include "core/rules/dropout.h"
#include "core/rules/mask.h"
#include "core/rules/owner.h"
#include "cuda/kernels/ops/vec8.h"
#include "cuda/shared/backward.h"

typedef struct {
    fv_sequence sequence;
    int32_t index, head, query, key;
} pair;

typedef struct {
    bool visible; /* if not, the rest is zero, and no row was read */
    float weight; /* after dropout */
    float d_score;
    float d_product; /* the gradient of q . k, over the scale */
} pair_gradients;

INLINE int64_t query_offset(const fv_view *view, const pair *at) {
    return row_offset(view, at->sequence.q.entry, at->sequence.q.first + at->query, at->head);
}

INLINE int64_t key_offset(const fv_attention *a, const fv_view *view, const pair *at) {
    return row_offset(view, at->sequence.kv.entry, at->sequence.kv.first + at->key, at->head / a->group);
}

/* Eight partial sums round less than one, and do not wait for each other. */
INLINE float dot_rows(const fv_view *x, int64_t x_row, const fv_view *y, int64_t y_row) {
    float partial[VEC8] = {0}, u[VEC8], v[VEC8];
    int x_type = vec8_type(x), y_type = vec8_type(y);
    NO_UNROLL for (int32_t channel = 0; channel < x->shape[CHANNEL]; channel += VEC8) {
        load_vec8(x_type, x, x_row, channel, u);
        load_vec8(y_type, y, y_row, channel, v);
        FOR_UNROLLED (i, VEC8) partial[i] = fmaf(u[i], v[i], partial[i]);
    }
    FOR_UNROLLED (i, VEC8 / 2) partial[i] += partial[i + VEC8 / 2];
    return (partial[0] + partial[1]) + (partial[2] + partial[3]);
}

/* The pair's bias and ALiBi, or -inf if it is hidden. */
INLINE float find_addend(const fv_attention *a, const pair *at) {
    fv_interval keys = visible_keys(a, at->sequence, at->query);
    if (at->key < keys.begin || at->key >= keys.end) return -INFINITY;
    if (a->mask.dtype &&
        !mask_allows(&a->mask, query_offset(&a->mask, at), at->key - mask_origin(a, at->sequence)))
        return -INFINITY;
    float bias = a->bias.dtype ? load_channel(&a->bias, query_offset(&a->bias, at), at->key) : 0.0f;
    if (!a->alibi_slopes.dtype) return bias;
    float slope = ((const float *)a->alibi_slopes.data)[row_offset(&a->alibi_slopes, at->index, 0, at->head)];
    return bias - slope * fabsf((float)(query_position(a, at->sequence, at->query) - at->key));
}

INLINE float dropout_factor(const fv_attention *a, const pair *at) {
    if (!has_dropout(a)) return 1;
    fv_dropout_row row = dropout_row(dropout_stream(&a->dropout), at->index, at->head, at->query);
    return dropout_keeps(a->dropout.threshold, row, dropout_code(at->key)) ? a->dropout.gain : 0.0f;
}

/* `times` is how often the pair counts, which its caller finds in the lists. */
INLINE pair_gradients differentiate(const fv_backward_tiled *t, const pair *at, int32_t times) {
    const fv_backward *b = &t->problem;
    const fv_attention *a = &b->forward;
    pair_gradients g = {false, 0, 0, 0};
    float addend = times ? find_addend(a, at) : -INFINITY;
    if (addend == -INFINITY) return g;

    const fv_row_terms *terms = &block_of_query(t, at->sequence, at->index, at->head, at->query)->terms;
    float score = a->scale * dot_rows(&a->q, query_offset(&a->q, at), &a->k, key_offset(a, &a->k, at));
    float capped = a->softcap > 0 ? tanhf(score / a->softcap) : 0.0f;
    if (a->softcap > 0) score = a->softcap * capped;
    /* Beside a huge bias, lse is so coarse that the exponent can be far above zero. */
    float exponent = score + fmaf(terms->minus_lse[term_index(at->query)], t->lse_unit, addend);
    float weight = (float)times * expf(exponent > 0 ? 0.0f : exponent), kept = dropout_factor(a, at);
    float dp = dot_rows(&b->d_out, query_offset(&b->d_out, at), &a->v, key_offset(a, &a->v, at));
    g.visible = true;
    g.weight = weight * kept;
    g.d_score = weight * fmaf(kept, dp, terms->minus_delta[term_index(at->query)]);
    g.d_product = g.d_score * fmaf(-capped, capped, 1);
    return g;
}

#endif
