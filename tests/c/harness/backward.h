/* Running the backward pass and holding its gradients to the accuracy rule. Arguments have host pointers. */
#ifndef TESTS_BACKWARD_H
#define TESTS_BACKWARD_H

#include "harness/check.h"

/* `forward` lasts until the case ends, and may be changed through forward_of. Its `out` and `lse` are not
 * yet written. Padding rows of every input hold NaN. */
fovea_backward_args make_backward(const problem *p);
fovea_attention_args *forward_of(const fovea_backward_args *args);

fovea_backward_args backward_on_device(const fovea_backward_args *args);

/* Each writes the forward call's `out` and `lse` on the host. The second takes them from the reference where
 * that is quick, so that most cases do not depend on the forward kernels. */
bool run_library_forward(const fovea_backward_args *args);
bool run_forward(const fovea_backward_args *args);

/* Uploads, plans, runs and downloads. False if the case was decided on the way. */
bool run_backward(const fovea_backward_args *args);

/* Copies the downloaded gradients to the host's tensors, and expects that nothing else was written. */
void accept_gradients(const fovea_backward_args *b);

/* All of these, and the comparison with the reference. */
void check_backward(const fovea_backward_args *args);
void check_backward_problem(const problem *description);

#define CHECK_BACKWARD(...) check_backward_problem(&(problem){__VA_ARGS__})

#endif
