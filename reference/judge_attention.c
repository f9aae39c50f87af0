/* Holding attention's results to the accuracy rule. */
#include <math.h>

#include "reference/accuracy.h"
#include "reference/random.h"
#include "reference/vectors.h"

typedef struct {
    const fovea_attention_args *args;
    double bound;
    double share; /* of the rows that are compared */
    uint64_t seed;
    row_tally tally;
} comparison;

static double bound_for(const fovea_attention_args *a) {
    double bound = accuracy_bound(a->q.dtype);
    if (is_8_bit(a->q.dtype)) bound = fmax(bound, accuracy_bound(a->v.dtype));
    return is_8_bit(a->out.dtype) ? bound : fmax(bound, accuracy_bound(a->out.dtype));
}

/* The least error before rounding that could have given `found`. An 8-bit output is allowed its own
 * rounding, and moving a value by d moves its nearest code by at most 2 d more than that. */
static double element_error(int dtype, double found, double expected) {
    if (isnan(expected)) return isnan(found) ? 0 : INFINITY;
    if (!isfinite(found)) return INFINITY;
    if (!is_8_bit(dtype)) return fabs(found - expected);
    return (fabs(found - expected) - fabs(rounded(dtype, expected) - expected)) / 2;
}

static double statistic_excess(const fovea_tensor *t, place at, double expected) {
    if (!t->dtype) return 0;
    double found = get(t, at, 0);
    if (found == expected || (isnan(found) && isnan(expected))) return 0;
    double excess = fabs(found - expected) / (LSE_BOUND * fmax(1, fabs(expected)));
    return isnan(excess) ? INFINITY : excess;
}

static void compare_row(comparison *c, const reference_keys *keys, int64_t query, int64_t head) {
    const fovea_attention_args *a = c->args;
    int64_t dim_v = a->v.shape[3], worst = 0;
    place at = locate(&a->q, &a->q_seqs, NULL, keys->sequence, query, head);
    reference_row row;
    double found[MAX_CHANNELS], squared_error = 0, squared_norm = 0, largest = 0;
    attend(keys, query, head, &row);
    get_row(&a->out, at, found);
    for (int64_t i = 0; i < dim_v; i++) {
        double error = element_error(a->out.dtype, found[i], row.out[i]);
        squared_error += error * error;
        if (!isnan(row.out[i])) squared_norm += row.out[i] * row.out[i];
        if (error > largest) worst = i;
        largest = fmax(largest, error);
    }
    double gain = a->dropout_p < 1 ? 1 / (1 - a->dropout_p) : 1; /* applied after the weights are rounded */
    double least = fmax(least_normal(a->q.dtype) * gain, least_normal(a->out.dtype)) * sqrt((double)dim_v);
    double norm = fmax(sqrt(squared_norm), fmax(row.typical_norm, row.empty ? 0 : least));
    double error = squared_error > 0 ? sqrt(squared_error) / norm : 0, limit = ROW_SLACK * c->bound;
    double lse_excess = statistic_excess(&a->lse, at, row.lse);
    double max_excess = statistic_excess(&a->row_max, at, isnan(row.lse) ? NAN : row.row_max);

#pragma omp critical
    {
        count_row(&c->tally, squared_error, norm);
        if (is_worst_row(&c->tally, fmax(error / limit, fmax(lse_excess, max_excess))))
            (void)snprintf(
                c->tally.worst_row, sizeof c->tally.worst_row,
                "sequence %d query %d head %d: error %.2g (limit %.2g), out[%d] %.5g for %.5g, lse %.6g for "
                "%.6g%s",
                (int)keys->sequence, (int)query, (int)head, error, limit, (int)worst, found[worst],
                row.out[worst], a->lse.dtype ? get(&a->lse, at, 0) : row.lse, row.lse,
                max_excess > 1 ? ", wrong row_max" : "");
    }
}

static bool looks_wrong(const fovea_attention_args *a, place at) {
    return !row_is_finite(&a->out, at) || (a->lse.dtype && isnan(get(&a->lse, at, 0)));
}

/* Compares a seeded sample of a group's rows, and any row that is not finite. */
static void compare_group(comparison *c, int64_t sequence, int64_t kv_head, int64_t *chosen) {
    const fovea_attention_args *a = c->args;
    int64_t group = a->q.shape[2] / a->k.shape[2], count = 0;
    int64_t rows = sequence_length(&a->q, &a->q_seqs, sequence) * group;
    bool is_last = sequence == sequence_count(a) - 1 && kv_head == a->k.shape[2] - 1;
    uint64_t key = mix3(c->seed, -1, sequence, kv_head);
#pragma omp parallel for if (c->share < 1 && rows * a->v.shape[3] >= WORTH_THREADS)
    for (int64_t r = 0; r < rows; r++) {
        place at = locate(&a->q, &a->q_seqs, NULL, sequence, r / group, kv_head * group + r % group);
        chosen[r] = uniform(mix(key, r)) < c->share || (is_last && r == rows - 1) ||
                    (!c->tally.wrong && looks_wrong(a, at));
    }
    for (int64_t r = 0; r < rows; r++)
        if (chosen[r]) chosen[count++] = r;
    if (!count) return;
    reference_keys keys = gather_keys(a, sequence, kv_head);
#pragma omp parallel for schedule(dynamic) if (count * (keys.keys + a->v.shape[3]) >= WORTH_THREADS / 8)
    for (int64_t i = 0; i < count; i++)
        compare_row(c, &keys, chosen[i] / group, kv_head * group + chosen[i] % group);
    release_keys(&keys);
}

verdict judge_attention(const fovea_attention_args *a, sampling sample) {
    comparison c = {a, bound_for(a), sample.budget / attention_work(a), sample.seed};
    int64_t *chosen = allocate_host(a->q.shape[1] * a->q.shape[2], sizeof *chosen);
    for (int64_t b = 0; b < sequence_count(a); b++)
        for (int64_t h = 0; h < a->k.shape[2]; h++) compare_group(&c, b, h, chosen);
    free(chosen);
    return judge_tally(&c.tally, "out", a->v.shape[3], c.bound);
}
