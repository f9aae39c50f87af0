/* extremes/: NaN, infinities, scores and factors at the ends of fp32's range, and very long sums. */
#include <math.h>
#include <string.h>

#include "cases/cases.h"

static void nan_cases(const char *name, problem p) {
    p.batch = 2;
    p.flags |= FOVEA_CAUSAL;
    int last_key = p.keys.length - 1;
    CASE ("extremes/nan/%s/q-and-k", name) {
        fovea_attention_args a = make_attention(&p);
        set(&a.q, (place){0, 0, 0}, 5, NAN);
        set(&a.k, (place){0, last_key - 1, 0}, 7, NAN);
        check_attention(&a);
        EXPECT(isnan(get(&a.out, (place){0, 0, 0}, 0)));
    }
    CASE ("extremes/nan/%s/every-key", name) { /* such a row is not an empty one */
        fovea_attention_args a = make_attention(&p);
        for (int j = 0; j <= last_key; j++) set_row_to(&a.k, (place){1, j, 0}, NAN);
        check_attention(&a);
    }
    CASE ("extremes/nan/%s/v", name) { /* in the first key, which every row of its sequence sees */
        fovea_attention_args a = make_attention(&p);
        set_row_to(&a.v, (place){1, 0, 0}, NAN);
        check_attention(&a);
    }
}

/* Scores of `step` times a small whole number, which every type holds exactly. */
static void extreme_scores(problem p, double offset, double step) {
    p.flags |= FOVEA_HAS_SCALE;
    p.scale = 1;
    fovea_attention_args a = make_attention(&p);
    set_all(&a.q, 0);
    for (int i = 0; i < p.queries.length; i++) set(&a.q, (place){0, i, 0}, 0, step);
    for (int j = 0; j < p.keys.length; j++)
        set(&a.k, (place){0, j, 0}, 0, offset + draw(0, 8 * j / p.keys.length));
    check_attention(&a);
}

static void score_cases(const char *name, problem p) {
    const double steps[] = {32, 0x1p14, 0x1p40, 0x1p120};
    for (int i = 0; i < COUNT_OF(steps); i++) {
        CASE ("extremes/scores/%s/%d/positive", name, i) extreme_scores(p, 64, steps[i]);
        CASE ("extremes/scores/%s/%d/negative", name, i) extreme_scores(p, -72, steps[i]);
    }
    p.sinks = true;
    CASE ("extremes/scores/%s/sinks", name) {
        p.heads = 2;
        fovea_attention_args a = make_attention(&p);
        memcpy((float *)a.sinks, (float[]){1000, -INFINITY}, 2 * sizeof(float));
        check_attention(&a);
    }
}

/* Each factor is extreme, and the scores are ordinary. */
static void factor_cases(const char *name, problem p) {
    const float caps[] = {1e38f, 1e25f, 1e-25f, 2e-38f};
    for (int i = 0; i < COUNT_OF(caps); i++) {
        problem capped = p;
        capped.softcap = caps[i];
        CASE ("extremes/softcap/%s/%g", name, caps[i]) check_problem(&capped);
    }
    p.flags |= FOVEA_HAS_SCALE;
    CASE ("extremes/scale/%s/zero-keys", name) {
        p.scale = 1e35f;
        fovea_attention_args a = make_attention(&p);
        set_all(&a.q, p.q.dtype == FOVEA_E4M3 ? 448 : 6e4);
        set_all(&a.k, 0);
        check_attention(&a);
    }
    bool has_range = p.q.dtype != FOVEA_F16 && p.q.dtype != FOVEA_E4M3;
    for (int power = -100; power <= 100 && has_range; power += 200) {
        CASE ("extremes/scale/%s/2^%d", name, power) {
            p.scale = ldexpf(0.125f, power);
            fovea_attention_args a = make_attention(&p);
            set_all_normal(&a.q, 0, ldexp(1, -power / 2));
            set_all_normal(&a.k, 0, ldexp(1, -power / 2));
            check_attention(&a);
        }
    }
}

/* A sink of +inf takes all the weight. A score of +inf has no weight that could be right. */
static void infinity_cases(const char *name, problem p) {
    p.row_max = true;
    const place last_key = {0, p.keys.length - 1, 0}, keys[] = {{0}, last_key};
    for (int i = 0; i < COUNT_OF(keys); i++) {
        for (int sign = -1; sign <= 1; sign += 2) {
            CASE ("extremes/infinite-score/%s/%d/%+d", name, i, sign) {
                fovea_attention_args a = make_attention(&p);
                for (int j = 0; j < p.queries.length; j++) set(&a.q, (place){0, j, 0}, 3, 1);
                set(&a.k, keys[i], 3, sign * (double)INFINITY);
                check_attention(&a);
                EXPECT(isnan(get(&a.out, (place){0}, 0)) == (sign > 0));
            }
        }
    }
    CASE ("extremes/infinite-sink/%s", name) {
        p.sinks = true;
        fovea_attention_args a = make_attention(&p);
        *(float *)a.sinks = INFINITY;
        check_attention(&a);
        EXPECT(get(&a.out, (place){0}, 0) == 0 && get(&a.lse, (place){0}, 0) == INFINITY);
    }
}

/* With values of one sign, every rounding of a sum can go the same way. The scores of the first keys are the
 * largest, so that sums which were set aside have to follow a new reference. */
static void long_sum(problem p) {
    p.splits = 1;
    fovea_attention_args a = make_attention(&p);
    set_all(&a.q, 0);
    for (int i = 0; i < p.queries.length; i++) set(&a.q, (place){0, i, 0}, 0, i % 2 ? 16 : 0);
    for (int j = 0; j < p.keys.length; j++) set(&a.k, (place){0, j, 0}, 0, j < 100 ? 1 : 0);
    set_all(&a.v, 0.9);
    check_attention(&a);
}

static void long_sum_cases(void) {
    const int keys = by_size(37000, 300000, 1 << 20), types[] = {FOVEA_F16, FOVEA_BF16, FOVEA_F32};
    for (int t = 0; t < COUNT_OF(types); t++)
        for (int queries = 2; queries <= 32; queries *= 16)
            CASE ("extremes/long-sum/%s/%02d", fovea_dtype_name(types[t]), queries)
                long_sum((problem){.dim = 16, .q = {types[t]}, .queries = {queries}, .keys = {keys}});
    CASE ("extremes/long-sum/row-max")
        long_sum((problem){.dim = 16, .q = {FOVEA_F16}, .queries = {32}, .keys = {keys}, .row_max = true});
    for (int queries = 2; queries <= 64; queries *= 32)
        CASE ("extremes/long-sum/fp8-cache/%02d", queries)
            long_sum((problem){
                .dim = 16, .q = {FOVEA_F16}, .k = {FOVEA_E4M3}, .queries = {queries}, .keys = {keys}});
    CASE ("extremes/long-sum/narrow")
        long_sum((problem){.dim = 32,
                           .q = {FOVEA_F16},
                           .k = {FOVEA_E5M2},
                           .v = {FOVEA_E4M3},
                           .queries = {2},
                           .keys = {keys}});
    CASE ("extremes/long-sum/e4m3")
        long_sum((problem){.dim = 16, .q = {FOVEA_E4M3}, .queries = {2}, .keys = {keys}, .row_max = true});
    CASE ("extremes/long-sum/wide")
        long_sum((problem){.dim = 16,
                           .dim_v = 264,
                           .q = {FOVEA_F16},
                           .queries = {32},
                           .keys = {by_size(19000, 19000, 1 << 18)}});
    CASE ("extremes/long-sum/plain")
        long_sum((problem){.dim = 1, .q = {FOVEA_F32}, .softcap = 1e38f, .queries = {2}, .keys = {keys}});
}

void extreme_cases(void) {
    const problem prefill = {.queries = {140}, .keys = {300}},
                  split = {.queries = {4}, .keys = {600}, .splits = 3},
                  brief = {.queries = {20}, .keys = {40}, .q = {FOVEA_F16}},
                  f32 = {.queries = {40}, .keys = {100}, .q = {FOVEA_F32}},
                  e4m3 = {.queries = {70}, .keys = {200}, .q = {FOVEA_E4M3}, .no_lse = true},
                  cache = {.queries = {70}, .keys = {200}, .k = {FOVEA_E4M3}},
                  narrow = {.queries = {7}, .keys = {200}, .k = {FOVEA_E4M3}, .v = {FOVEA_E5M2}};
    nan_cases("prefill", prefill);
    nan_cases("split", split);
    nan_cases("brief", brief);
    nan_cases("f32", f32);
    nan_cases("softcap", (problem){.queries = {70}, .keys = {200}, .softcap = 30, .sinks = true});
    nan_cases("row-max", (problem){.queries = {70}, .keys = {200}, .row_max = true});
    nan_cases("split-row-max", (problem){.queries = {4}, .keys = {600}, .splits = 3, .row_max = true});
    nan_cases("e4m3", (problem){.queries = {70}, .keys = {200}, .q = {FOVEA_E4M3}, .row_max = true});
    nan_cases("e4m3-cache", cache);
    nan_cases("narrow", narrow);
    nan_cases("linear", e4m3);
    score_cases("prefill", prefill);
    score_cases("split", split);
    score_cases("f32", f32);
    factor_cases("prefill", prefill);
    factor_cases("split", split);
    factor_cases("brief", brief);
    factor_cases("f32", f32);
    factor_cases("e4m3", e4m3);
    factor_cases("e4m3-cache", cache);
    factor_cases("narrow", narrow);
    infinity_cases("prefill", prefill);
    infinity_cases("split", split);
    infinity_cases("f32", f32);
    infinity_cases("plain", (problem){.dim = 520, .queries = {3}, .keys = {70}});
    long_sum_cases();
}
