/* Holding gradients to the accuracy rule. */
#include <math.h>

#include "reference/accuracy.h"
#include "reference/gradients.h"
#include "reference/random.h"
#include "reference/vectors.h"

typedef enum { OUTSIDE_SEQUENCES, NOT_SAMPLED, COMPARED } row_state;

/* Rows are judged last, because their limit depends on the tensor's typical row. */
typedef struct {
    row_state state;
    int32_t worst_channel;
    double squared_error, norm, worst_expected;
} row_result;

typedef struct {
    const char *name;
    fovea_tensor found;
    row_result *rows; /* in the order of nth_row */
} gradient;

enum { DQ, DK, DV, D_BIAS, D_SINKS, GRADIENTS };

typedef struct {
    const fovea_backward_args *args;
    double share; /* of the rows of dq, dk and dv that are compared */
    uint64_t seed;
    gradient gradients[GRADIENTS];
    reference_sum *d_bias, *d_sinks;
} comparison;

static row_result *result_at(const gradient *g, place at) {
    return &g->rows[(at.entry * g->found.shape[1] + at.token) * g->found.shape[2] + at.head];
}

static void compare_row(const gradient *g, place at, const double *expected, double squares) {
    row_result result = {COMPARED};
    double largest = 0, squared_norm = 0;
    for (int32_t c = 0; c < g->found.shape[3]; c++) {
        double found = get(&g->found, at, c), error = isfinite(found) ? fabs(found - expected[c]) : INFINITY;
        if (isfinite(expected[c]))
            squared_norm += expected[c] * expected[c];
        else
            error = isfinite(found) ? INFINITY : 0;
        result.squared_error += error * error;
        if (error <= largest) continue;
        largest = error;
        result.worst_channel = c;
        result.worst_expected = expected[c];
    }
    /* A row without any term must be exactly zero. */
    double least = least_normal(g->found.dtype) * sqrt((double)g->found.shape[3]);
    result.norm = squares == 0 ? 0 : fmax(sqrt(fmax(squared_norm, isfinite(squares) ? squares : 0)), least);
    *result_at(g, at) = result;
}

/* Notes that a row belongs to a sequence, and tells whether to compare it. */
static bool takes_row(const comparison *c, const gradient *g, place at, bool is_last) {
    if (!g->found.dtype) return false;
    result_at(g, at)->state = NOT_SAMPLED;
    return is_last || uniform(mix3(c->seed, at.entry, at.token, at.head)) < c->share;
}

static void compare_group(const comparison *c, int64_t sequence, int64_t kv_head) {
    const fovea_attention_args *a = c->args->forward;
    const gradient *dq = &c->gradients[DQ], *dk = &c->gradients[DK], *dv = &c->gradients[DV];
    reference_group g = gather_group(c->args, sequence, kv_head);
    bool is_last = sequence == sequence_count(a) - 1 && kv_head == a->k.shape[2] - 1;
#pragma omp parallel for schedule(dynamic) if (g.rows * g.keys.keys >= WORTH_THREADS / 8)
    for (int64_t r = 0; r < g.rows; r++) {
        place at = locate(&a->q, &a->q_seqs, NULL, sequence, r / g.heads, kv_head * g.heads + r % g.heads);
        if (!takes_row(c, dq, at, is_last && r == g.rows - 1)) continue;
        reference_gradient row;
        query_gradient(&g, r, &row);
        compare_row(dq, at, row.values, row.squares);
    }
#pragma omp parallel for schedule(dynamic) if (g.rows * g.keys.keys >= WORTH_THREADS / 8)
    for (int64_t j = 0; j < g.keys.keys; j++) {
        place at = locate(&a->k, &a->kv_seqs, NULL, sequence, j, kv_head);
        bool takes_dk = takes_row(c, dk, at, is_last && j == g.keys.keys - 1);
        bool takes_dv = takes_row(c, dv, at, is_last && j == g.keys.keys - 1);
        if (!takes_dk && !takes_dv) continue;
        reference_gradient k_row, v_row;
        key_gradients(&g, j, &k_row, &v_row);
        if (takes_dk) compare_row(dk, at, k_row.values, k_row.squares);
        if (takes_dv) compare_row(dv, at, v_row.values, v_row.squares);
    }
    if (c->args->d_bias.dtype) add_bias_gradient(&g, c->d_bias);
    if (c->args->d_sinks) add_sink_gradient(&g, c->d_sinks);
    release_group(&g);
}

static void compare_sums(const gradient *g, const reference_sum *sums) {
    int64_t columns = g->found.shape[3];
    double *expected = allocate_host(columns, sizeof *expected);
    for (int64_t row = 0; row < row_count(&g->found); row++) {
        double squares = 0;
        for (int64_t j = 0; j < columns; j++) {
            expected[j] = sums[row * columns + j].value;
            squares += sums[row * columns + j].squares;
        }
        compare_row(g, nth_row(&g->found, row), expected, squares);
    }
    free(expected);
}

static verdict judge_gradient(const gradient *g, int input_type) {
    static const double zeros[MAX_CHANNELS];
    double bound = fmax(gradient_bound(input_type), gradient_bound(g->found.dtype));
    int64_t rows = row_count(&g->found);
    row_tally tally = {0};
#pragma omp parallel for if (rows * g->found.shape[3] >= WORTH_THREADS)
    for (int64_t r = 0; r < rows; r++) {
        place at = nth_row(&g->found, r);
        row_state state = g->rows[r].state;
        if (state == OUTSIDE_SEQUENCES || (state == NOT_SAMPLED && !row_is_finite(&g->found, at)))
            compare_row(g, at, zeros, 0);
    }
    for (const row_result *row = g->rows; row < g->rows + rows; row++)
        if (row->norm > 0) count_row(&tally, row->squared_error, row->norm);

    double typical = sqrt(tally.squared_norm / (double)tally.rows);
    for (int64_t r = 0; r < rows; r++) {
        const row_result *row = &g->rows[r];
        if (row->squared_error == 0) continue;
        double error = row->norm > 0 ? sqrt(row->squared_error) / fmax(row->norm, typical) : INFINITY;
        if (!is_worst_row(&tally, error / (ROW_SLACK * bound))) continue;
        place at = nth_row(&g->found, r);
        (void)snprintf(tally.worst_row, sizeof tally.worst_row,
                       "[%d, %d, %d]: error %.2g (limit %.2g), channel %d is %.5g for %.5g", (int)at.entry,
                       (int)at.token, (int)at.head, error, ROW_SLACK * bound, row->worst_channel,
                       get(&g->found, at, row->worst_channel), row->worst_expected);
    }
    return judge_tally(&tally, g->name, g->found.shape[3], bound);
}

verdict judge_gradients(const fovea_backward_args *args, sampling sample) {
    enum { PASSES = 3 }; /* a row of dq and a row of dk and dv take about as long as three of attention */
    const fovea_attention_args *a = args->forward;
    fovea_tensor d_sinks = fovea_contiguous(args->d_sinks, FOVEA_F32, 1, 1, a->q.shape[2], 1);
    comparison c = {args,
                    sample.budget / (PASSES * attention_work(a)),
                    sample.seed,
                    {{"dq", args->dq},
                     {"dk", args->dk},
                     {"dv", args->dv},
                     {"d_bias", args->d_bias},
                     {"d_sinks", args->d_sinks ? d_sinks : (fovea_tensor){0}}}};
    for (gradient *g = c.gradients; g < c.gradients + GRADIENTS; g++)
        g->rows = allocate_host(row_count(&g->found), sizeof *g->rows);
    c.d_bias = allocate_host(row_count(&args->d_bias) * args->d_bias.shape[3], sizeof *c.d_bias);
    c.d_sinks = allocate_host(a->q.shape[2], sizeof *c.d_sinks);

    for (int64_t b = 0; b < sequence_count(a); b++)
        for (int64_t h = 0; h < a->k.shape[2]; h++) compare_group(&c, b, h);
    compare_sums(&c.gradients[D_BIAS], c.d_bias);
    compare_sums(&c.gradients[D_SINKS], c.d_sinks);

    verdict worst = {.bound = gradient_bound(a->q.dtype)};
    int64_t rows = 0;
    for (gradient *g = c.gradients; g < c.gradients + GRADIENTS; g++) {
        verdict v = g->found.dtype ? judge_gradient(g, a->q.dtype) : (verdict){.bound = 1};
        if (!worst.fault[0] && (v.fault[0] || v.error / v.bound > worst.error / worst.bound)) worst = v;
        rows += v.rows;
        free(g->rows);
    }
    worst.rows = rows;
    free(c.d_bias);
    free(c.d_sinks);
    return worst;
}
