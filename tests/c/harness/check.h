/* Running attention and holding its result to the accuracy rule. Arguments have host pointers. */
#ifndef TESTS_CHECK_H
#define TESTS_CHECK_H

#include "harness/problem.h"
#include "harness/random.h"
#include "harness/runner.h"
#include "reference/accuracy.h"

/* With device pointers, the device under test, and the command line's flags. */
fovea_attention_args attention_on_device(const fovea_attention_args *args);

/* Uploads, plans, runs and downloads. False if the case was decided on the way. */
bool run_attention(const fovea_attention_args *args);

/* Compares a downloaded result with the reference, and accepts the rows that should be written. */
void compare_attention(const fovea_attention_args *args);

/* Both, and that nothing else was written. Afterwards the host's outputs hold the result. */
void check_attention(const fovea_attention_args *args);
void check_problem(const problem *description);

/* Fails unless the call gave `expected` and its message contains `words`. */
void expect_refusal(fovea_status status, fovea_status expected, const char *words);

/* Downloads, and fails if anything has changed since the upload. */
void expect_nothing_written(void);

/* ---- Parts, which the backward pass shares ---- */

/* Leaves out a case whose kernel the command line does not select. False if the case is decided. */
bool is_selected(const fovea_plan *plan);

/* Notes a call's plan, gives most calls a workspace, and uploads. False if the case is decided. */
bool follow_plan(const fovea_plan *plan, fovea_executor *on, void **workspace);

sampling case_sample(void);
void expect_verdict(verdict v);

#define CHECK_PROBLEM(...) check_problem(&(problem){__VA_ARGS__})

#endif
