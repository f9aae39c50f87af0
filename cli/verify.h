/* Checking a problem's output against the definition of attention. */
#ifndef FOVEA_CLI_VERIFY_H
#define FOVEA_CLI_VERIFY_H

#include "problem.h"

typedef struct {
    int64_t rows; /* how many were compared */
    double error; /* relative, over all of them */
    double bound; /* for that error; a single row may have four times as much */
    bool passed;
} verdict;

/* Runs the problem and compares all of its output rows, or a seeded sample of `most_rows`. */
verdict run_and_verify(const problem *p, int64_t most_rows);

#endif
