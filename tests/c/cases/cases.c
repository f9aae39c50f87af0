/* The order of the groups: the plainest first, so that the first failure is the easiest to read. */
#include "cases/cases.h"

void all_cases(void) {
    reference_cases();
    basic_cases();
    edge_cases();
    kernel_cases();
    random_cases();
    hard_cases();
    scale_cases();
    cache_cases();
    cache_append_cases();
    list_cases();
    gathering_cases();
    promise_cases();
    extreme_cases();
    bias_cases();
    dropout_cases();
    backward_hard_cases();
    backward_promise_cases();
    append_cases();
    merge_cases();
    quantize_cases();
    conversion_cases();
    bound_cases();
    refusal_cases();
    plan_cases();
    stream_k_cases();
    block_list_cases();
    abi_cases();
    fuzz_cases();
}
