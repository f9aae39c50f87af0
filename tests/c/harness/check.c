/* Running attention and holding its result to the accuracy rule. */
#include "harness/check.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "harness/append.h"

/* ---- Running ---- */

fovea_attention_args attention_on_device(const fovea_attention_args *args) {
    fovea_attention_args a = *args;
    a.flags |= settings.flags;
    a.on.device = settings.device;
    a.on.workspace = on_device(a.on.workspace);
    fovea_tensor *tensors[] = {&a.q,          &a.k,        &a.v,    &a.out,  &a.lse,          &a.row_max,
                               &a.row_starts, &a.row_ends, &a.mask, &a.bias, &a.alibi_slopes, &a.q_v};
    for (int i = 0; i < COUNT_OF(tensors); i++) *tensors[i] = tensor_on_device(*tensors[i]);
    a.q_seqs = sequences_on_device(a.q_seqs);
    a.kv_seqs = sequences_on_device(a.kv_seqs);
    a.sinks = on_device(a.sinks);
    a.out_scale.data = on_device(a.out_scale.data);
    if (a.append) {
        fovea_append_args *append = new_scratch(sizeof *append);
        *append = append_on_device(a.append);
        append->on.device = 0;
        a.append = append;
    }
    return a;
}

bool run_attention(const fovea_attention_args *args) {
    fovea_attention_args a = attention_on_device(args);
    fovea_plan plan = {.size = sizeof plan};
    if (!EXPECT_OK(fovea_attention_plan(&a, &plan))) return false;
    note("[%s%s]", plan.kernel, plan.repacked ? ", repacked" : "");
    if (settings.kernel && !strstr(plan.kernel, settings.kernel)) leave_out();
    if (case_is_decided()) return false;

    void *workspace = NULL;
    if (!one_in(4)) {
        workspace = new_workspace(plan.workspace_bytes);
        a.on.workspace = on_device(workspace);
        a.on.workspace_bytes = plan.workspace_bytes;
    }
    upload_arrays();
    bool ran = EXPECT_OK(fovea_attention(&a));
    download_arrays();
    accept_bytes(workspace, (int64_t)a.on.workspace_bytes);
    return ran;
}

/* ---- Comparing ---- */

typedef struct {
    const fovea_attention_args *args;
    fovea_tensor out, lse, row_max; /* the results */
    double bound;
    double share; /* of the rows that are compared; the rest must only be finite */

    int64_t compared, wrong;
    double squared_error, squared_norm, fourth_powers; /* summed over rows */
    double worst;                                      /* in units of what a row is allowed */
    char worst_text[256];
} comparison;

static double bound_for(const fovea_attention_args *a) {
    double bound = accuracy_bound(a->q.dtype);
    if (is_8_bit(a->q.dtype)) bound = fmax(bound, accuracy_bound(a->v.dtype));
    return is_8_bit(a->out.dtype) ? bound : fmax(bound, accuracy_bound(a->out.dtype));
}

static double compared_share(const fovea_attention_args *a) {
    double work = 1, budget = by_size(100, 40, 200) * 1e6;
    for (int64_t b = 0; b < sequence_count(a); b++)
        work +=
            (double)sequence_length(&a->q, &a->q_seqs, b) * (double)sequence_length(&a->k, &a->kv_seqs, b);
    return budget / (work * (double)(a->q.shape[2] * (a->q.shape[3] + a->v.shape[3])));
}

/* The least error before rounding that could have given `found`. An 8-bit output is allowed its own
 * rounding, and moving a value by d moves its nearest code by at most 2 d more than that. */
static double element_error(int dtype, double found, double expected) {
    if (isnan(expected)) return isnan(found) ? 0 : INFINITY;
    if (!isfinite(found)) return INFINITY;
    if (!is_8_bit(dtype)) return fabs(found - expected);
    return (fabs(found - expected) - fabs(rounded(dtype, expected) - expected)) / 2;
}

static double statistic_error(const fovea_tensor *t, place at, double expected) {
    if (!t->dtype) return 0;
    double found = get(t, at, 0);
    if (found == expected || (isnan(found) && isnan(expected))) return 0;
    double error = fabs(found - expected) / (1e-3 * fmax(1, fabs(expected)));
    return isnan(error) ? INFINITY : error;
}

static void compare_row(comparison *c, const reference_keys *keys, int64_t query, int64_t head) {
    const fovea_attention_args *a = c->args;
    int64_t dim_v = a->v.shape[3], worst_channel = 0;
    place at = locate(&a->q, &a->q_seqs, NULL, keys->sequence, query, head);
    reference_row row;
    double found[MAX_CHANNELS], squared_error = 0, squared_norm = 0, largest = 0;
    attend(keys, query, head, &row);
    get_row(&c->out, at, found);
    for (int64_t i = 0; i < dim_v; i++) {
        double error = element_error(a->out.dtype, found[i], row.out[i]);
        squared_error += error * error;
        if (!isnan(row.out[i])) squared_norm += row.out[i] * row.out[i];
        if (error > largest) largest = error, worst_channel = i;
    }
    /* Below 2^-14, as behind a large sink, fp16 has fewer digits than the rule asks for. */
    bool has_f16 = a->q.dtype == FOVEA_F16 || a->out.dtype == FOVEA_F16;
    double least_norm = row.empty ? 0 : (has_f16 ? 0x1p-14 : 0x1p-100) * sqrt((double)dim_v);
    double norm = fmax(sqrt(squared_norm), fmax(row.typical_norm, least_norm));
    double out_error = squared_error > 0 ? sqrt(squared_error) / norm / (4 * c->bound) : 0;
    double lse_error = statistic_error(&c->lse, at, row.lse);
    double max_error = isnan(row.lse) ? 0 : statistic_error(&c->row_max, at, row.row_max);
    double error = fmax(out_error, fmax(lse_error, max_error));

#pragma omp critical
    {
        c->compared++;
        c->wrong += error > 1;
        c->squared_error += squared_error;
        c->squared_norm += norm * norm;
        c->fourth_powers += norm * norm * norm * norm;
        if (error > 1 && error > c->worst) {
            c->worst = error;
            snprintf(
                c->worst_text, sizeof c->worst_text,
                "sequence %d query %d head %d: error %.2g (limit %.2g), out[%d] %.5g for %.5g, lse %.6g for "
                "%.6g%s",
                (int)keys->sequence, (int)query, (int)head, out_error * 4 * c->bound, 4 * c->bound,
                (int)worst_channel, found[worst_channel], row.out[worst_channel],
                c->lse.dtype ? get(&c->lse, at, 0) : row.lse, row.lse,
                max_error > 1 ? ", wrong row_max" : "");
        }
    }
}

static bool row_is_finite(const comparison *c, place at) {
    double found[MAX_CHANNELS], sum = 0;
    get_row(&c->out, at, found);
    for (int64_t i = 0; i < c->out.shape[3]; i++) sum += found[i];
    return isfinite(sum) && !(c->lse.dtype && isnan(get(&c->lse, at, 0)));
}

/* Compares a seeded sample of a group's rows, and any row that is not finite. */
static void compare_group(comparison *c, int64_t sequence, int64_t kv_head, int64_t *chosen) {
    const fovea_attention_args *a = c->args;
    int64_t group = a->q.shape[2] / a->k.shape[2], count = 0;
    int64_t rows = sequence_length(&a->q, &a->q_seqs, sequence) * group;
    bool is_last = sequence == sequence_count(a) - 1 && kv_head == a->k.shape[2] - 1;
    uint64_t key = mix3(case_seed(), -1, sequence, kv_head);
#pragma omp parallel for if (c->share < 1 && rows * a->v.shape[3] >= WORTH_THREADS)
    for (int64_t r = 0; r < rows; r++) {
        place at = locate(&a->q, &a->q_seqs, NULL, sequence, r / group, kv_head * group + r % group);
        chosen[r] = uniform(mix(key, r)) < c->share || (is_last && r == rows - 1) ||
                    (!c->wrong && !row_is_finite(c, at));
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

static void expect_padding(const comparison *c, place at) {
    double found[MAX_CHANNELS];
    get_row(&c->out, at, found);
    bool right = statistic_error(&c->lse, at, -INFINITY) + statistic_error(&c->row_max, at, -INFINITY) == 0;
    for (int64_t i = 0; i < c->out.shape[3]; i++) right = right && found[i] == 0;
    if (!right)
        fail("padding row [%d, %d, %d] is not 0, -inf, -inf", (int)at.entry, (int)at.token, (int)at.head);
}

/* Rows outside every sequence are cleared, or left as they were. */
static void accept_outputs(const comparison *c) {
    const fovea_attention_args *a = c->args;
    int64_t tokens = a->out.shape[1];
    bool *used = new_scratch(a->out.shape[0] * tokens);
    for (int64_t b = 0; b < sequence_count(a); b++) {
        place first = locate(&a->q, &a->q_seqs, NULL, b, 0, 0);
        memset(used + first.entry * tokens + first.token, true,
               (size_t)sequence_length(&a->q, &a->q_seqs, b));
    }
    for (int64_t row = 0; row < row_count(&a->out); row++) {
        place at = nth_row(&a->out, row);
        if (!used[at.entry * tokens + at.token]) {
            if (a->flags & FOVEA_KEEP_PADDING) continue;
            expect_padding(c, at);
        }
        accept_row(&a->out, at);
        accept_row(&a->lse, at);
        accept_row(&a->row_max, at);
    }
}

void compare_attention(const fovea_attention_args *a) {
    comparison c = {.args = a,
                    .out = tensor_result(a->out),
                    .lse = tensor_result(a->lse),
                    .row_max = tensor_result(a->row_max),
                    .bound = bound_for(a),
                    .share = compared_share(a)};
    int64_t *chosen = new_scratch(a->q.shape[1] * a->q.shape[2] * 8);
    for (int64_t b = 0; b < sequence_count(a); b++)
        for (int64_t h = 0; h < a->k.shape[2]; h++) compare_group(&c, b, h, chosen);
    if (c.wrong) fail("%d of %d rows wrong; worst is %s", (int)c.wrong, (int)c.compared, c.worst_text);

    /* The bound on a tensor is a bound on a mean, so it needs a sample: of rows that carry weight. */
    double error = sqrt(c.squared_error / c.squared_norm);
    double rows = c.squared_norm * c.squared_norm / c.fourth_powers;
    bool enough = rows >= 16 && rows * (double)a->v.shape[3] >= 1024;
    if (enough && error > c.bound) fail("the tensor's error is %.3g, over %.3g", error, c.bound);
    if (!case_is_decided() && c.squared_norm > 0) note("error=%.2g", error);
    accept_outputs(&c);
}

void check_attention(const fovea_attention_args *args) {
    if (!run_attention(args)) return;
    compare_attention(args);
    expect_no_other_writes();
}

void check_problem(const problem *description) {
    if (case_is_decided()) return;
    fovea_attention_args args = make_attention(description);
    check_attention(&args);
}

void expect_refusal(fovea_status status, fovea_status expected, const char *words) {
    const char *message = status == FOVEA_OK ? "" : fovea_last_error();
    if (status != expected || !strstr(message, words))
        fail("expected %s with \"%s\", got %s: %s", fovea_status_name(expected), words,
             fovea_status_name(status), message);
}

void expect_nothing_written(void) {
    download_arrays();
    expect_no_other_writes();
}
