/* The groups of cases, one a file. */
#ifndef TESTS_CASES_H
#define TESTS_CASES_H

#include "harness/append.h"
#include "harness/backward.h"
#include "harness/draw.h"

void basic_cases(void);
void edge_cases(void);
void kernel_cases(void);
void random_cases(void);
void hard_cases(void);
void scale_cases(void);
void cache_cases(void);
void cache_append_cases(void);

/* Checks `rows` rows on a cache with row scales, of 4 or 8 bits. False if `kernel` would not get the call. */
bool run_on_scaled_cache(const char *kernel, int dim, int rows, bool nibbles);

void list_cases(void);
void gathering_cases(void);
void promise_cases(void);
void extreme_cases(void);
void bias_cases(void);
void append_cases(void);
void merge_cases(void);
void quantize_cases(void);
void conversion_cases(void);
void bound_cases(void);
void refusal_cases(void);
void plan_cases(void);
void stream_k_cases(void);
void block_list_cases(void);
void abi_cases(void);
void fuzz_cases(void);
void reference_cases(void);
void dropout_cases(void);
void backward_hard_cases(void);
void backward_promise_cases(void);

#endif
