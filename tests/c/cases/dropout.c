/* dropout/: the forward pass with dropout, and the statistics of what is dropped. */
#include <math.h>

#include "cases/cases.h"

/* ---- Statistics, of the reference's rule: the other cases show that the library has the same ---- */

enum { ROWS = 512, KEYS = 2048 };

/* Each weight's fate as a number of mean 0 and variance 1, [ROWS, KEYS]. */
static const float *draw_fates(const fovea_attention_args *a, int64_t sequence, int64_t head,
                               int64_t first_key) {
    float *fates = new_scratch(ROWS * KEYS * sizeof *fates);
    reference_keys keys = gather_keys(a, sequence, head);
    double p = a->dropout_p, channel;
    for (int i = 0; i < ROWS; i++) {
        reference_query query = read_query(&keys, i, head, &channel);
        for (int j = 0; j < KEYS; j++)
            fates[i * KEYS + j] =
                (float)(((dropout_factor(&keys, &query, first_key + j) == 0) - p) / sqrt(p * (1 - p)));
    }
    release_keys(&keys);
    return fates;
}

/* Sums the product of up to four arrays, over each row and over each column, leaving out a margin into which
 * the arrays may be shifted. If the factors are independent, each sum is normal, with a known variance. */
enum { MARGIN = 256 };
static void expect_independent(const char *what, const float *const factors[4]) {
    enum { HEIGHT = ROWS - 2, WIDTH = KEYS - MARGIN };
    double rows[HEIGHT] = {0}, columns[WIDTH] = {0}, total = 0, row_variance = 0, column_variance = 0;
    for (int i = 0; i < HEIGHT; i++) {
        for (int j = 0; j < WIDTH; j++) {
            float product = 1;
            for (int f = 0; f < 4 && factors[f]; f++) product *= factors[f][i * KEYS + j];
            rows[i] += product;
            columns[j] += product;
        }
        total += rows[i];
        row_variance += rows[i] * rows[i] / (HEIGHT * WIDTH);
    }
    for (int j = 0; j < WIDTH; j++) column_variance += columns[j] * columns[j] / (HEIGHT * WIDTH);
    const double deviations[] = {total / sqrt(HEIGHT * WIDTH), (row_variance - 1) / sqrt(2.0 / HEIGHT),
                                 (column_variance - 1) / sqrt(2.0 / WIDTH)};
    for (int i = 0; i < COUNT_OF(deviations); i++)
        if (!(fabs(deviations[i]) < 5))
            fail("%s: statistic %d is off by %.1f standard deviations", what, i, deviations[i]);
}

#define EXPECT_INDEPENDENT(...) expect_independent(#__VA_ARGS__, (const float *[4]){__VA_ARGS__})

static void statistics(double p, int64_t first_key) {
    fovea_attention_args a =
        make_attention(&(problem){.batch = 2, .heads = 2, .dim = 1, .queries = {ROWS}, .keys = {1}});
    a.dropout_p = p; /* with the seed and the offset that are the least random: zero */
    const float *x = draw_fates(&a, 0, 0, first_key);
    EXPECT_INDEPENDENT(x);
    const int lags[] = {1, 2, 3, 8, 13, 64, 233, MARGIN};
    for (int i = 0; i < COUNT_OF(lags); i++) EXPECT_INDEPENDENT(x, x + lags[i]);
    for (int shift = -1; shift <= 1; shift++) EXPECT_INDEPENDENT(x, x + KEYS + shift);
    EXPECT_INDEPENDENT(x, x + 1, x + 2);
    EXPECT_INDEPENDENT(x, x + 1, x + 2, x + 3);
    EXPECT_INDEPENDENT(x, x + 1, x + KEYS, x + KEYS + 1);
    EXPECT_INDEPENDENT(x, draw_fates(&a, 0, 0, first_key + (1 << 16)));
    EXPECT_INDEPENDENT(x, draw_fates(&a, 0, 1, first_key));
    EXPECT_INDEPENDENT(x, draw_fates(&a, 1, 0, first_key));
    for (int bit = 0; bit < 64; bit += 32) {
        a.dropout_seed = (uint64_t)1 << bit;
        a.dropout_offset = 0;
        const float *other_seed = draw_fates(&a, 0, 0, first_key);
        a.dropout_offset = a.dropout_seed;
        a.dropout_seed = 0;
        const float *other_offset = draw_fates(&a, 0, 0, first_key);
        EXPECT_INDEPENDENT(x, other_seed);
        EXPECT_INDEPENDENT(x, other_offset);
        EXPECT_INDEPENDENT(other_seed, other_offset);
    }
}

/* ---- The library ---- */

/* The same arguments drop other weights once the state has changed, as in a graph that is replayed. */
static void state_is_read_late(void) {
    fovea_attention_args a = make_attention(&(problem){.queries = {70}, .keys = {90}, .dropout = 0.5});
    uint64_t *state = new_array(2 * sizeof *state, INPUT);
    a.dropout_state = state;
    check_attention(&a);
    double before = get(&a.out, (place){0}, 0);
    state[1] += 4;
    check_attention(&a);
    EXPECT(get(&a.out, (place){0}, 0) != before);
}

void dropout_cases(void) {
    CASE ("dropout/statistics/half") statistics(0.5, 0);
    CASE ("dropout/statistics/tenth") statistics(0.1, 0);
    CASE ("dropout/statistics/far-keys") statistics(0.25, 1 << 29);

    const int types[] = {FOVEA_BF16, FOVEA_F16, FOVEA_F32};
    for (int t = 0; t < COUNT_OF(types); t++)
        for (int dim = 64; dim <= 256; dim *= 2)
            CASE ("dropout/%s/%d", fovea_dtype_name(types[t]), dim)
                CHECK_PROBLEM(.batch = 2, .heads = 2, .kv_heads = 1, .dim = dim, .queries = {150},
                              .keys = {217}, .q = {types[t]}, .flags = t ? FOVEA_CAUSAL : 0, .dropout = 0.1);
    CASE ("dropout/everything") CHECK_PROBLEM(.queries = {70}, .keys = {90}, .dropout = 1);
    CASE ("dropout/split")
        CHECK_PROBLEM(.heads = 8, .kv_heads = 2, .queries = {2}, .keys = {900}, .splits = 3, .dropout = 0.3);
    CASE ("dropout/state") state_is_read_late();
}
