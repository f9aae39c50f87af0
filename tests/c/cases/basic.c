/* basic/ and backward/basic/: the first things to get right in a new kernel, one step at a time. */
#include "cases/cases.h"

static void steps(int dtype, int dim) {
    const struct {
        const char *name;
        problem p;
    } steps[] = {
        {"one-tile", {.queries = {64}, .keys = {64}}},
        {"many-keys", {.queries = {128}, .keys = {640}}},
        {"many-tiles", {.batch = 2, .heads = 3, .queries = {256}, .keys = {256}}},
        {"tails", {.heads = 2, .queries = {150}, .keys = {217}}},
        {"causal", {.heads = 2, .queries = {384}, .keys = {384}, .flags = FOVEA_CAUSAL}},
        {"peaked-3", {.queries = {128}, .keys = {384}, .q_gain = 3}},
        {"peaked-6", {.queries = {128}, .keys = {384}, .q_gain = 6}},
        {"gqa", {.heads = 4, .kv_heads = 2, .queries = {130}, .keys = {200}, .flags = FOVEA_CAUSAL}},
        {"packed",
         {.batch = 3,
          .heads = 2,
          .queries = {.lengths = LENGTHS(140, 1, 77), .form = PACKED},
          .keys = {.lengths = LENGTHS(140, 300, 90), .form = PACKED},
          .flags = FOVEA_CAUSAL}},
        {"unflagged",
         {.queries = {100}, .keys = {200}, .window_left = 70, .window_right = 9, .scale = 0.05f}},
        {"decode", {.batch = 2, .heads = 8, .kv_heads = 2, .queries = {1}, .keys = {700}}},
    };
    for (int i = 0; i < COUNT_OF(steps); i++) {
        problem p = steps[i].p;
        p.q.dtype = dtype;
        p.dim = dim;
        CASE ("basic/%s/%d/%s", fovea_dtype_name(dtype), dim, steps[i].name) check_problem(&p);
        if (dtype == FOVEA_E4M3) {
            p.no_lse = true;
            CASE ("basic/linear/%d/%s", dim, steps[i].name) check_problem(&p);
        }
        if (!is_8_bit(dtype))
            CASE ("backward/basic/%s/%d/%s", fovea_dtype_name(dtype), dim, steps[i].name)
                check_backward_problem(&p);
    }
}

void basic_cases(void) {
    for (int dim = 64; dim <= 256; dim *= 2) {
        steps(FOVEA_BF16, dim);
        steps(FOVEA_F16, dim);
    }
    steps(FOVEA_F32, 64);
    steps(FOVEA_E4M3, 128);
}
