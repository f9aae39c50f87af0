/* biases/: each way in which a kernel may load a bias, with several tiles and blocks of keys. */
#include <math.h>

#include "cases/cases.h"

/* A bias of -inf hides a key whatever its product, in the first block, the last and one between. */
static void hides_nan(const problem *p) {
    fovea_attention_args a = make_attention(p);
    const int keys[] = {3, 141, 270, p->keys.length - 1};
    for (int i = 0; i < COUNT_OF(keys); i++) {
        set(&a.k, (place){0, keys[i], 0}, 1, i % 2 ? NAN : INFINITY);
        for (int64_t row = 0; row < row_count(&a.bias); row++)
            set(&a.bias, nth_row(&a.bias, row), keys[i], -INFINITY);
    }
    check_attention(&a);
    EXPECT(isfinite(get(&a.out, (place){0}, 0)));
}

void bias_cases(void) {
    const struct {
        const char *name;
        int heads, queries, keys, broadcast;
        int sm_margin; /* which rules out the direct kernels */
    } kinds[] = {{"aligned", 1, 200, 520, OVER_BATCH, 0},
                 {"misaligned", 1, 200, 517, OVER_BATCH, 0},
                 {"four-heads", 4, 40, 520, 0, 0},
                 {"three-heads", 3, 50, 520, 0, 0},
                 {"one-row-past-64", 5, 13, 517, 0, 1},
                 {"misaligned-per-key", 1, 70, 517, OVER_QUERIES, 1},
                 {"per-key", 2, 70, 520, OVER_QUERIES | OVER_HEADS, 0},
                 {"per-key-and-head", 2, 70, 520, OVER_QUERIES, 0}};
    for (int i = 0; i < COUNT_OF(kinds); i++) {
        for (int dim = 32; dim <= 256; dim *= 2) {
            int dtype = (i + dim / 64) % 2 ? FOVEA_F16 : FOVEA_BF16;
            problem p = {.batch = 2,
                         .heads = kinds[i].heads,
                         .kv_heads = 1,
                         .dim = dim,
                         .sm_margin = kinds[i].sm_margin,
                         .q = {dtype},
                         .queries = {kinds[i].queries},
                         .keys = {kinds[i].keys},
                         .bias = {dtype, .broadcast = kinds[i].broadcast, .hidden_share = 10}};
            CASE ("biases/%s/%d", kinds[i].name, dim) hides_nan(&p);
        }
    }
}
