#include "reference/gradients.h"

#include <math.h>

#include "reference/accuracy.h"
#include "reference/vectors.h"

typedef struct backward_query {
    reference_query query;
    const double *d_out;
    double lse, delta;
    double q_squares, d_out_squares, delta_squares;
} backward_query;

/* What one pair of a query and a key contributes. All zero if the key is hidden. */
typedef struct {
    reference_sum weight; /* after dropout */
    reference_sum d_score;
    reference_sum d_product; /* the gradient of q . k */
} pair;

reference_group gather_group(const fovea_backward_args *args, int64_t sequence, int64_t kv_head) {
    const fovea_attention_args *a = args->forward;
    int64_t dim = a->q.shape[3], dim_v = a->v.shape[3];
    reference_group g = {.keys = gather_keys(a, sequence, kv_head), .heads = a->q.shape[2] / a->k.shape[2]};
    g.rows = g.keys.queries * g.heads;
    g.queries = allocate_host(g.rows, sizeof *g.queries);
    g.channels = allocate_host(g.rows * (dim + dim_v), sizeof(double));
    g.k_squares = allocate_host(g.keys.keys, sizeof(double));
    g.v_squares = allocate_host(g.keys.keys, sizeof(double));
    for (int64_t j = 0; j < g.keys.keys; j++) {
        g.k_squares[j] = dot(g.keys.k + j * dim, g.keys.k + j * dim, dim);
        g.v_squares[j] = dot(g.keys.v + j * dim_v, g.keys.v + j * dim_v, dim_v);
    }
#pragma omp parallel for if (g.rows * (dim + dim_v) >= WORTH_THREADS)
    for (int64_t r = 0; r < g.rows; r++) {
        double *q = g.channels + r * (dim + dim_v), *d_out = q + dim, out[MAX_CHANNELS];
        reference_query query = read_query(&g.keys, r / g.heads, kv_head * g.heads + r % g.heads, q);
        get_row(&args->d_out, query.at, d_out);
        get_row(&a->out, query.at, out);
        double d_lse = args->d_lse.dtype ? get(&args->d_lse, query.at, 0) : 0;
        double d_out_squares = dot(d_out, d_out, dim_v);
        g.queries[r] = (backward_query){
            .query = query,
            .d_out = d_out,
            .lse = get(&a->lse, query.at, 0),
            .delta = dot(d_out, out, dim_v) - d_lse,
            .q_squares = dot(q, q, dim),
            .d_out_squares = d_out_squares,
            .delta_squares = d_out_squares * dot(out, out, dim_v) / fmax((double)dim_v, 1) + d_lse * d_lse};
    }
    return g;
}

void release_group(reference_group *group) {
    release_keys(&group->keys);
    free(group->queries);
    free(group->channels);
    free(group->k_squares);
    free(group->v_squares);
}

static double square(double x) {
    return x * x;
}

static pair differentiate(const reference_group *g, const backward_query *row, int64_t key) {
    const fovea_attention_args *a = g->keys.args;
    reference_score score = score_key(&g->keys, &row->query, key);
    if (score.value == -INFINITY) return (pair){0};
    int64_t dim_v = a->v.shape[3];
    double weight = score.times * exp(score.value - row->lse);
    double kept = dropout_factor(&g->keys, &row->query, key);
    double d_score = weight * (kept * dot(row->d_out, g->keys.v + key * dim_v, dim_v) - row->delta);
    double d_product = d_score * score.cap_slope;

    /* No factor counts as smaller than what can be computed to the type's bound: a normal number of the
     * type, and a difference of two fp32 sums that keeps enough digits. */
    double least = square(least_normal(a->q.dtype));
    double operands = square(kept) * row->d_out_squares * g->v_squares[key] / fmax((double)dim_v, 1);
    double cancelled =
        square(weight * FP32_SUM_ERROR / gradient_bound(a->q.dtype)) * (operands + row->delta_squares);
    return (pair){
        {weight * kept, square(weight * kept) + least * square(kept)},
        {d_score, square(d_score) + cancelled + least},
        {d_product * g->keys.scale, (square(d_product) + cancelled + least) * square(g->keys.scale)}};
}

static void clear(reference_gradient *gradient, int64_t channels) {
    for (int64_t c = 0; c < channels; c++) gradient->values[c] = 0;
    gradient->squares = 0;
}

/* A hidden key's row is not read, since it may hold NaN. */
static void add_row(reference_gradient *gradient, reference_sum factor, const double *row, double row_squares,
                    int64_t channels) {
    if (factor.squares == 0) return;
    add_scaled(gradient->values, factor.value, row, channels);
    gradient->squares += factor.squares * row_squares;
}

void query_gradient(const reference_group *g, int64_t row, reference_gradient *dq) {
    int64_t dim = g->keys.args->q.shape[3];
    clear(dq, dim);
    for (int64_t j = 0; j < g->keys.keys; j++)
        add_row(dq, differentiate(g, &g->queries[row], j).d_product, g->keys.k + j * dim, g->k_squares[j],
                dim);
}

void key_gradients(const reference_group *g, int64_t key, reference_gradient *dk, reference_gradient *dv) {
    int64_t dim = g->keys.args->q.shape[3], dim_v = g->keys.args->v.shape[3];
    clear(dk, dim);
    clear(dv, dim_v);
    for (const backward_query *row = g->queries; row < g->queries + g->rows; row++) {
        pair p = differentiate(g, row, key);
        add_row(dk, p.d_product, row->query.q, row->q_squares, dim);
        add_row(dv, p.weight, row->d_out, row->d_out_squares, dim_v);
    }
}

void add_bias_gradient(const reference_group *g, reference_sum *d_bias) {
    const int64_t *shape = g->keys.args->bias.shape;
    for (const backward_query *row = g->queries; row < g->queries + g->rows; row++) {
        place at = row->query.at;
        int64_t first =
            ((at.entry % shape[0] * shape[1] + at.token % shape[1]) * shape[2] + at.head % shape[2]) *
            shape[3];
        for (int64_t j = 0; j < g->keys.keys; j++) {
            reference_sum d_score = differentiate(g, row, j).d_score;
            d_bias[first + j % shape[3]].value += d_score.value;
            d_bias[first + j % shape[3]].squares += d_score.squares;
        }
    }
}

void add_sink_gradient(const reference_group *g, reference_sum *d_sinks) {
    for (const backward_query *row = g->queries; row < g->queries + g->rows; row++) {
        int64_t head = row->query.at.head;
        double sink = g->keys.args->sinks[head];
        double weight = sink == -INFINITY ? 0 : sink == row->lse ? 1 : exp(sink - row->lse);
        d_sinks[head].value -= weight * row->delta;
        d_sinks[head].squares += square(weight) * row->delta_squares;
    }
}
