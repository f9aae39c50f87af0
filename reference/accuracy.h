/* The accuracy rule of docs/semantics.md, and holding results to it. */
#ifndef REFERENCE_ACCURACY_H
#define REFERENCE_ACCURACY_H

#include "reference/attention.h"

enum { ROW_SLACK = 4 };     /* a single row may have this many times the error of a tensor */
#define LSE_BOUND 1e-3      /* for lse and row_max: absolute up to 1, and relative beyond */
#define FP32_SUM_ERROR 2e-6 /* what a sum in fp32 may be off by, in units of its terms */

/* The relative error allowed to the result, and to the gradients, of inputs of this type. */
double accuracy_bound(int dtype);
double gradient_bound(int dtype);

/* Below this, as behind a large sink, the type has fewer digits than the rule asks for. */
double least_normal(int dtype);

/* Which rows are compared: a seeded sample that costs about `budget` multiplications. The rest must be
 * finite. */
typedef struct {
    double budget;
    uint64_t seed;
} sampling;

typedef struct {
    int64_t rows; /* how many were compared */
    double error; /* relative, over all of them; of several tensors, the worst for its bound */
    double bound;
    char fault[384]; /* empty if the rule holds */
} verdict;

/* The outputs in `args` hold a call's results. The padding of attention's outputs is not looked at. */
verdict judge_attention(const fovea_attention_args *args, sampling sample);
verdict judge_gradients(const fovea_backward_args *args, sampling sample);

/* ---- What the two share ---- */

/* Sums over the rows of a tensor. */
typedef struct {
    int64_t rows, wrong;
    double squared_error, squared_norm, fourth_powers;
    double worst; /* in units of what a row is allowed */
    char worst_row[256];
} row_tally;

void count_row(row_tally *tally, double squared_error, double norm);

/* For a row whose error is `excess` times what it is allowed. Returns whether it is the worst so far, and so
 * must be described in `worst_row`. */
bool is_worst_row(row_tally *tally, double excess);

verdict judge_tally(const row_tally *tally, const char *name, int64_t channels, double bound);

bool row_is_finite(const fovea_tensor *t, place at);

#endif
