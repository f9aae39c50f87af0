/* scales/: 8-bit inputs whose factors are zero, far apart or huge, and a V whose keys are contiguous. */
#include <math.h>
#include <string.h>

#include "cases/cases.h"

typedef struct {
    const char *name;
    int qk_type, v_type;
    int block;   /* of K's and V's scales; each size takes another kernel on Hopper */
    bool no_lse; /* and so does this */
} mode;

static problem scaled_problem(const mode *m) {
    return (problem){.heads = 2,
                     .kv_heads = 1,
                     .dim = 128,
                     .queries = {150},
                     .keys = {420},
                     .flags = FOVEA_CAUSAL,
                     .no_lse = m->no_lse,
                     .q = {m->qk_type, .scale = BLOCK_SCALE, .block = 16},
                     .k = {m->qk_type, .scale = BLOCK_SCALE, .block = m->block},
                     .v = {m->v_type, .scale = BLOCK_SCALE, .block = m->block}};
}

/* Multiplies every `period`-th entry of a contiguous scale. */
static void multiply_entries(const fovea_scale *scale, int first, int period, float factor) {
    for (int64_t i = first; i < scale->shape[0] * scale->stride[0]; i += period) scale->data[i] *= factor;
}

static void factor_cases(const mode *m) {
    problem p = scaled_problem(m);
    CASE ("scales/zero/%s", m->name) {
        fovea_attention_args a = make_attention(&p);
        multiply_entries(&a.q.scale, 1, 3, 0);
        multiply_entries(&a.k.scale, 0, 3, 0);
        multiply_entries(&a.v.scale, 1, 2, 0);
        check_attention(&a);
    }
    /* Some rows see only the neighbours of the large values, within the same block of keys. */
    CASE ("scales/far-apart/%s", m->name) {
        p.flags |= FOVEA_HAS_WINDOW_LEFT, p.window_left = 60;
        fovea_attention_args a = make_attention(&p);
        multiply_entries(&a.v.scale, 351 / m->block, (int)a.v.scale.stride[0], 1e6f);
        check_attention(&a);
    }
    /* All keys are the same, so that the answer does not hang on the rounding of huge scores. */
    CASE ("scales/huge/%s", m->name) {
        p = scaled_problem(m);
        p.k.scale = HOST_SCALE;
        fovea_attention_args a = make_attention(&p);
        set_all(&a.q, 3);
        set_all(&a.k, -5);
        multiply_entries(&a.q.scale, 0, 2, 1e12f);
        check_attention(&a);
    }
}

/* Factors near the ends of fp32's range, which leave the scores and the output within it. */
static void extreme_factor_cases(const mode *m) {
    static const struct {
        const char *name;
        float q, k, v, scale;
    } extremes[] = {{"tiny-keys", 1e33f, 1e-33f, 1, 0.1f},    {"tiny-queries", 1e-33f, 1e33f, 1, 0.1f},
                    {"tiny-scores", 1e-20f, 1e-20f, 1, 0.1f}, {"tiny-products", 1e-16f, 1e-16f, 1, 1e31f},
                    {"tiny-values", 1, 1, 1e-35f, 0.1f},      {"huge-values", 8, 1, 1e35f, 0.1f},
                    {"subnormal-values", 1, 1, 1e-38f, 0.1f}};
    for (int i = 0; i < COUNT_OF(extremes); i++) {
        CASE ("scales/%s/%s", extremes[i].name, m->name) {
            problem p = scaled_problem(m);
            p.heads = 1, p.flags |= FOVEA_HAS_SCALE, p.scale = extremes[i].scale;
            fovea_attention_args a = make_attention(&p);
            multiply_entries(&a.q.scale, 0, 1, extremes[i].q);
            multiply_entries(&a.k.scale, 0, 1, extremes[i].k);
            multiply_entries(&a.v.scale, 0, 1, extremes[i].v);
            a.out_scale.value = fmaxf(1 / extremes[i].v, 1); /* a tiny output would pass whatever it held */
            check_attention(&a);
        }
    }
}

/* The same for 16-bit queries on a cache, in one of two heads. */
static void cache_factor_cases(const char *name, int queries, int v_type, uint32_t flags) {
    static const struct {
        const char *name;
        float k, v, scale;
    } extremes[] = {{"zero-keys", 0, 1, 0.1f},
                    {"zero-values", 1, 0, 0.1f},
                    {"tiny-keys", 1e-33f, 1, 0.1f},
                    {"huge-keys", 1e30f, 1, 1e-31f},
                    {"huge-values", 8, 1e35f, 0.1f}};
    for (int i = 0; i < COUNT_OF(extremes); i++) {
        for (int splits = 1; splits <= 2; splits++) {
            CASE ("scales/%s/%s/splits-%d", name, extremes[i].name, splits) {
                fovea_attention_args a = make_attention(&(problem){.heads = 2,
                                                                   .dim = 128,
                                                                   .queries = {queries},
                                                                   .keys = {600},
                                                                   .splits = splits,
                                                                   .flags = flags | FOVEA_HAS_SCALE,
                                                                   .scale = extremes[i].scale,
                                                                   .k = {FOVEA_E4M3, .scale = HEAD_SCALE},
                                                                   .v = {v_type, .scale = HEAD_SCALE}});
                multiply_entries(&a.k.scale, 0, 2, extremes[i].k);
                multiply_entries(&a.v.scale, 0, 2, extremes[i].v);
                check_attention(&a);
            }
        }
    }
}

/* Scores of `step` times a small whole number. Their spread grows from the last key to the first, which is
 * the order in which kernels visit them, and there are enough keys for the loop over unmasked blocks. */
static void steep_scores(const mode *m, int offset, float step) {
    problem p = {.dim = 128, .queries = {64}, .keys = {1400}, .q = {m->qk_type}, .v = {m->v_type}};
    p.no_lse = m->no_lse;
    p.k = (operand){m->qk_type, .scale = BLOCK_SCALE, .block = m->block};
    p.flags = FOVEA_HAS_SCALE, p.scale = 1;
    fovea_attention_args a = make_attention(&p);
    a.q.scale.value = step, a.k.scale.value = 1;
    for (int64_t i = 0; i < a.k.scale.stride[0]; i++) a.k.scale.data[i] = 1;
    set_all(&a.q, 0);
    for (int i = 0; i < p.queries.length; i++) set(&a.q, (place){0, i, 0}, 0, 1 + i % 2);
    for (int j = 0; j < p.keys.length; j++)
        set(&a.k, (place){0, j, 0}, 0, offset + draw(0, 8 - 8 * j / p.keys.length));
    check_attention(&a);
}

static void steep_cases(const mode *m) {
    for (int power = 3; power <= 27; power += 12) {
        CASE ("scales/steep/2^%d/positive/%s", power, m->name) steep_scores(m, 8, ldexpf(1, power));
        CASE ("scales/steep/2^%d/negative/%s", power, m->name) steep_scores(m, -16, ldexpf(1, power));
    }
}

static void check_in_place(const problem *p) {
    fovea_attention_args a = make_attention(p), on_device = attention_on_device(&a);
    fovea_plan plan = {.size = sizeof plan};
    if (EXPECT_OK(fovea_attention_plan(&on_device, &plan)) && !strncmp(plan.kernel, "hopper", 6) &&
        plan.repacked)
        fail("%s would repack operands %#x", plan.kernel, (unsigned)plan.repacked);
    check_attention(&a);
}

static void key_contiguous_cases(const mode *m) {
    for (int dim = 64; dim <= 256; dim *= 2) {
        problem p = scaled_problem(m);
        p.batch = 2, p.dim = dim, p.v.order = KEY_CONTIGUOUS;
        p.queries = (side){.lengths = LENGTHS(40, 3)};
        p.keys = (side){.lengths = LENGTHS(301, 130), .spare = 20};
        p.flags |= FOVEA_HAS_WINDOW_LEFT, p.window_left = 150;
        CASE ("scales/key-contiguous/%s/%03d", m->name, dim) check_in_place(&p);
        p.keys.page_size = 128;
        CASE ("scales/key-contiguous/%s/%03d/paged", m->name, dim) check_in_place(&p);
    }
}

/* With so many rows for each key, Hopper copies V into its product's order first. */
static void ordered_value_cases(void) {
    problem p = {.heads = 8,
                 .kv_heads = 1,
                 .dim = 48,
                 .queries = {1024},
                 .keys = {1029},
                 .q = {FOVEA_E4M3},
                 .no_lse = true};
    p.v = (operand){.order = GAPPED, .scale = BLOCK_SCALE, .block = 128};
    CASE ("scales/ordered-values/048") check_problem(&p);
    p.batch = 2, p.heads = 32, p.kv_heads = 2, p.keys.length = 1210, p.flags = FOVEA_CAUSAL;
    for (p.dim = 64; p.dim <= 256; p.dim += 64) {
        p.v.order = p.dim == 128 ? HEADS_FIRST : DENSE;
        p.stored = p.dim == 64 ? BROADCAST_KV : SEPARATE;
        p.v.scale = p.dim == 64 ? NO_SCALE : BLOCK_SCALE;
        CASE ("scales/ordered-values/%03d", p.dim)
            if (needs_sizes(GPU_SIZES)) check_problem(&p);
    }
}

void scale_cases(void) {
    static const mode modes[] = {{"e4m3-128", FOVEA_E4M3, FOVEA_E4M3, 128},
                                 {"e4m3-linear", FOVEA_E4M3, FOVEA_E4M3, 128, true},
                                 {"e4m3-32", FOVEA_E4M3, FOVEA_E4M3, 32},
                                 {"i8-e4m3-64", FOVEA_I8, FOVEA_E4M3, 64},
                                 {"i8-32", FOVEA_I8, FOVEA_I8, 32}};
    for (int i = 0; i < COUNT_OF(modes); i++) {
        factor_cases(&modes[i]);
        extreme_factor_cases(&modes[i]);
        steep_cases(&modes[i]);
        key_contiguous_cases(&modes[i]);
    }
    cache_factor_cases("cache", 70, FOVEA_E4M3, 0);
    cache_factor_cases("narrow", 7, FOVEA_I8, 0);
    cache_factor_cases("decoded", 7, FOVEA_I8, FOVEA_PORTABLE);
    ordered_value_cases();
}
