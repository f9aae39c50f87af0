/* Building an append and comparing its result with the definition. Arguments have host pointers. */
#ifndef TESTS_APPEND_H
#define TESTS_APPEND_H

#include "harness/tensor.h"

/* The append that completes an attention problem's cache: each sequence brings as many new tokens as
 * it has queries, into its last rows, which are NaN until then. The cache must have lengths. */
fovea_append_args make_append(const fovea_attention_args *attention, layout order);

/* Gives the append rotary tables of `positions` rows. */
void add_rotary(fovea_append_args *args, int dtype, int64_t positions, int64_t pairs);

/* FOVEA_HADAMARD: multiplies a row by its signs and by the Hadamard matrix, and pads it to `channels`. */
void rotate_channels(double *values, int64_t given, int64_t channels);

/* Gives the append a mean key, a rotation, or both. */
void add_smoothing(fovea_append_args *args, int64_t batch);

fovea_append_args append_on_device(const fovea_append_args *args);

/* Compares a downloaded result, and accepts what should be written. */
void compare_append(const fovea_append_args *args);

/* Uploads, runs, downloads and compares, and checks that nothing else was written. */
void check_append(const fovea_append_args *args);

#endif
