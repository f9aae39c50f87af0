#include "reference/accuracy.h"

#include <math.h>
#include <stdio.h>

static const struct {
    double result, gradient;
} bounds[] = {
    [FOVEA_F32] = {1e-5, 2e-5}, [FOVEA_F16] = {4e-4, 8e-4}, [FOVEA_BF16] = {3e-3, 6e-3},
    [FOVEA_E4M3] = {4e-2},      [FOVEA_E5M2] = {8e-2},      [FOVEA_I8] = {4e-2},
};

double accuracy_bound(int dtype) {
    return bounds[dtype].result;
}

double gradient_bound(int dtype) {
    return bounds[dtype].gradient;
}

double least_normal(int dtype) {
    return dtype == FOVEA_F16 ? 0x1p-14 : 0x1p-100;
}

void count_row(row_tally *tally, double squared_error, double norm) {
    tally->rows++;
    tally->squared_error += squared_error;
    tally->squared_norm += norm * norm;
    tally->fourth_powers += norm * norm * norm * norm;
}

bool is_worst_row(row_tally *tally, double excess) {
    if (excess <= 1) return false;
    tally->wrong++;
    if (excess <= tally->worst) return false;
    tally->worst = excess;
    return true;
}

verdict judge_tally(const row_tally *t, const char *name, int64_t channels, double bound) {
    verdict v = {t->rows, t->squared_error > 0 ? sqrt(t->squared_error / t->squared_norm) : 0, bound};
    /* The bound on a tensor is a bound on a mean, so it needs a sample: of rows that carry weight. */
    double weighty_rows = t->squared_norm * t->squared_norm / t->fourth_powers;
    bool enough = weighty_rows >= 16 && weighty_rows * (double)channels >= 1024;
    if (t->wrong)
        (void)snprintf(v.fault, sizeof v.fault, "%lld of %lld rows of %s are wrong; the worst is %s",
                       (long long)t->wrong, (long long)t->rows, name, t->worst_row);
    else if (enough && v.error > bound)
        (void)snprintf(v.fault, sizeof v.fault, "the error of %s is %.3g, over %.3g", name, v.error, bound);
    return v;
}

bool row_is_finite(const fovea_tensor *t, place at) {
    double found[MAX_CHANNELS], sum = 0;
    get_row(t, at, found);
    for (int64_t c = 0; c < t->shape[3]; c++) sum += found[c];
    return isfinite(sum);
}
