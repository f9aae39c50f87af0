/* caches/: attention on scaled caches. */
#include <math.h>
#include <string.h>

#include "cases/cases.h"
#include "harness/cache.h"

/* ---- Attention ---- */

/* Encodes the live rows of `real`, and replaces that by what the cache then stands for. Groups differ in
 * size, so that a wrong scale shows. */
static cache encode_cache(format f, fovea_tensor *real) {
    cache c = new_cache(f, real, INPUT);
    fovea_tensor decoded = new_tensor_like(real, INPUT, FOVEA_F32, DENSE);
    for (int64_t row = 0; row < row_count(real); row++) {
        double values[MAX_CHANNELS];
        get_row(real, nth_row(real, row), values);
        if (isnan(values[0])) continue;
        for (int64_t group = 0; group < c.groups; group++) {
            double *x = values + group * c.group, gain = exp2(draw(-8 - 4 * f.octaves, 2) / 4.0);
            for (int64_t i = 0; i < c.group; i++) x[i] *= gain;
            uint32_t code = f.scale_type ? scale_code(&c, x, 1) : 0;
            memcpy(scale_address(&c, row, group), &code, (size_t)c.scale_bytes);
            double scale = get_scale(&c, row, group) * tensor_scale(&c);
            for (int64_t i = 0; i < c.group; i++) {
                set_element(&c, row, group * c.group + i, x[i] / scale);
                x[i] = get_element(&c, row, group * c.group + i) * scale;
            }
        }
        set_row(&decoded, nth_row(real, row), values);
    }
    *real = decoded;
    return c;
}

/* A null format leaves its tensor as the problem has it. If a `kernel` is named and the call would get
 * another, nothing runs and the result is false. */
static bool attend_on(const char *kernel, problem p, const format *k, const format *v) {
    if (p.q.dtype == FOVEA_F32)
        p.out.dtype = p.k.dtype == FOVEA_BF16 ? FOVEA_BF16 : FOVEA_F16; /* its bound */
    fovea_attention_args real = make_attention(&p), coded = real;
    if (k) {
        cache keys = encode_cache(*k, &real.k);
        coded.k = keys.elements;
        coded.k_row_scales = keys.scales;
    }
    if (v) {
        cache values = encode_cache(*v, &real.v);
        coded.v = values.elements;
        coded.v_row_scales = values.scales;
    }
    if (kernel) {
        fovea_attention_args planned = attention_on_device(&coded);
        fovea_plan plan = {.size = sizeof plan};
        if (fovea_attention_plan(&planned, &plan) != FOVEA_OK || strcmp(plan.kernel, kernel) != 0)
            return false;
    }
    if (!run_attention(&coded)) return true;
    compare_attention(&real);
    expect_no_other_writes();
    return true;
}

static void attend_to(problem p, const format *k, const format *v) {
    attend_on(NULL, p, k, v);
}

bool run_on_scaled_cache(const char *kernel, int dim, int rows, bool nibbles) {
    problem p = {.batch = 2,
                 .heads = 4,
                 .kv_heads = 1,
                 .dim = dim,
                 .queries = {rows / 4},
                 .keys = {.lengths = LENGTHS(by_size(500, 500, 5000), 70), .page_size = 16},
                 .flags = FOVEA_CAUSAL,
                 .q_gain = 3};
    return attend_on(kernel, p, &formats[nibbles ? Q4_0 : I8_TOKEN], &formats[nibbles ? NVFP4 : E4M3_TOKEN]);
}

/* Tiles of both shapes over many blocks, with scores so steep that rounding a scaled key would show. */
static void large_cases(const format *f) {
    problem p = {.batch = 2,
                 .heads = 4,
                 .kv_heads = 1,
                 .dim = 128,
                 .q = {FOVEA_F16},
                 .queries = {2},
                 .keys = {.lengths = LENGTHS(by_size(700, 700, 20000), 129), .page_size = 1},
                 .flags = FOVEA_CAUSAL,
                 .q_gain = 10};
    CASE ("caches/attend/%s/long", f->name) attend_to(p, f, f);
    p.queries.length = 70;
    p.keys = (side){.lengths = LENGTHS(by_size(200, 200, 2000), 65), .form = PACKED};
    p.mask = (pattern){FOVEA_BOOL, .hidden_share = 30, .tile = 64};
    for (p.dim = 128; p.dim <= 256; p.dim *= 2)
        CASE ("caches/attend/%s/chunk-%d", f->name, p.dim) attend_to(p, f, f);
}

/* Any elements, with any kind of scales, in rows of any even alignment. */
static format draw_format(int dim) {
    if (one_in(2))
        return formats[ONE_OF(Q8_0, Q4_0, NVFP4, MXFP4, I8_TOKEN, E4M3_TOKEN, E5M2_TOKEN, I4_TOKEN)];
    format f = {"", ONE_OF(FOVEA_E4M3, FOVEA_E5M2, FOVEA_I8, FOVEA_I4, FOVEA_I4_BIASED, FOVEA_E2M1)};
    f.scale_type = ONE_OF(0, FOVEA_F32, FOVEA_F16, FOVEA_E4M3, FOVEA_E8M0);
    f.tensor_scale = f.dtype == FOVEA_E5M2 ? 1e-4f : 0.05f;
    f.group = f.scale_type && f.dtype != FOVEA_E4M3 && f.dtype != FOVEA_E5M2
                  ? ONE_OF(0, 32, dim % 64 ? 32 : 64)
                  : 0;
    f.scales = f.scale_type == FOVEA_F32 && one_in(2) ? BEHIND : APART;
    f.spare_bytes = f.scales == BEHIND ? ONE_OF(0, 4, 12) : ONE_OF(0, 0, 2, 4, 16);
    return f;
}

/* On a GPU, most of these are for the narrow kernels. */
static void random_step(void) {
    problem p = {.batch = 3, .kv_heads = ONE_OF(1, 2, 4), .q = {ONE_OF(FOVEA_BF16, FOVEA_F16, FOVEA_F32)}};
    p.heads = p.kv_heads * ONE_OF(1, 3, 4, 8);
    p.dim = ONE_OF(32, 64, 64, 96, 128, 128, 192, 256);
    p.dim_v = one_in(4) ? ONE_OF(32, 64, 128) : p.dim;
    p.q_gain = ONE_OF(1, 3, 6);
    p.queries = (side){.lengths = LENGTHS(ONE_OF(1, 1, 2, 5), 1, ONE_OF(0, 1)),
                       .form = ONE_OF(PADDED, PACKED),
                       .hint = TRUE_HINT};
    p.keys = (side){.lengths = LENGTHS((int32_t)draw(1, by_size(1200, 1200, 9000)), (int32_t)draw(0, 70), 32),
                    .page_size = ONE_OF(0, 1, 16, 24),
                    .left_padding = one_in(5)};
    p.keys.two_tables = p.keys.page_size && one_in(3);
    if (!p.keys.page_size && one_in(3)) p.keys = (side){p.keys.lengths[0]}, p.queries = (side){1};
    p.flags = (uint32_t)ONE_OF(0, FOVEA_CAUSAL, FOVEA_CAUSAL | FOVEA_HAS_WINDOW_LEFT);
    if (p.flags & FOVEA_HAS_WINDOW_LEFT) p.window_left = draw(0, 300);
    if (one_in(6)) p.mask = (pattern){FOVEA_BOOL, .hidden_share = 40, .tile = 32};
    if (one_in(6)) p.bias = (pattern){FOVEA_F32, .hidden_share = 10};
    p.softcap = one_in(6) ? 20 : 0;
    p.alibi = one_in(8), p.sinks = one_in(4), p.row_max = one_in(4), p.splits = ONE_OF(0, 0, 0, 3);
    format k = draw_format(p.dim), v = draw_format(p.dim_v);
    attend_to(p, &k, &v);
}

/* Elements of 8 bits, with a float for each token or without, in rows that are aligned to 4 or 16 bytes. */
static format draw_bytes(bool by_tokens) {
    format f = {"", ONE_OF(FOVEA_E4M3, FOVEA_E5M2, FOVEA_I8), .tensor_scale = 0.05f};
    if (!by_tokens || one_in(6)) return f;
    f.scale_type = FOVEA_F32;
    f.scales = ONE_OF(BEHIND, BEHIND, APART);
    f.spare_bytes = ONE_OF(0, 0, 4, 12);
    f.octaves = ONE_OF(0, 0, 30);
    return f;
}

/* On Hopper, these are for the kernels that widen. Their second group has no rows in some tiles. */
static void random_chunk(void) {
    problem p = {.batch = 3, .kv_heads = ONE_OF(1, 2), .q = {ONE_OF(FOVEA_BF16, FOVEA_F16)}};
    p.heads = p.kv_heads * ONE_OF(1, 3, 4);
    p.dim = ONE_OF(48, 64, 96, 128, 128, 192, 256, 512);
    p.dim_v = one_in(4) ? ONE_OF(32, 64, 128) : p.dim;
    p.q_gain = ONE_OF(1, 3, 6);
    p.queries = (side){.lengths = LENGTHS((int32_t)draw(50, by_size(90, 90, 400)), 5, 1), .form = PACKED};
    p.keys = (side){.lengths = LENGTHS((int32_t)draw(1, by_size(500, 500, 5000)), (int32_t)draw(0, 900), 130),
                    .page_size = ONE_OF(0, 1, 16, 24, 128),
                    .left_padding = one_in(5)};
    p.keys.two_tables = p.keys.page_size && one_in(3);
    p.flags = (uint32_t)ONE_OF(0, FOVEA_CAUSAL, FOVEA_CAUSAL | FOVEA_HAS_WINDOW_LEFT);
    if (p.flags & FOVEA_HAS_WINDOW_LEFT) p.window_left = draw(0, 300);
    if (one_in(6)) p.mask = (pattern){FOVEA_BOOL, .hidden_share = 40, .tile = 32};
    if (p.q.dtype == FOVEA_BF16 && one_in(3)) { /* queries outside the range of F16 */
        p.flags |= FOVEA_HAS_SCALE;
        p.q_gain = one_in(2) ? 1e-9f : 1e9f;
        p.scale = 0.2f / p.q_gain;
    }
    p.softcap = one_in(5) ? 20 : 0;
    p.alibi = one_in(8), p.sinks = one_in(4), p.row_max = one_in(4), p.splits = ONE_OF(0, 0, 1, 3);
    bool by_tokens = one_in(2);
    format k = draw_bytes(by_tokens), v = draw_bytes(by_tokens);
    attend_to(p, &k, &v);
}

static void unusual_cases(void) {
    CASE ("caches/attend/long-sums") /* which are set aside, without the unit that V's scales give them */
        attend_to(
            (problem){.heads = 8, .kv_heads = 1, .dim = 64, .queries = {7}, .keys = {26000}, .splits = 1},
            &formats[E4M3_TOKEN], &formats[I8_TOKEN]);
    const format far_apart = {"", FOVEA_I8, FOVEA_F32, .octaves = 60};
    CASE ("caches/attend/far-apart-scales") /* each query sees one key, however small beside its neighbours */
        attend_to((problem){.queries = {80}, .keys = {80}, .flags = FOVEA_CAUSAL | FOVEA_HAS_WINDOW_LEFT},
                  NULL, &far_apart);
    CASE ("caches/attend/far-apart-scales/step") /* here the weights are as far apart */
        attend_to((problem){.heads = 4, .kv_heads = 1, .queries = {2}, .keys = {600}, .q_gain = 30},
                  &formats[I8_TOKEN], &far_apart);
    CASE ("caches/attend/steep-f32") /* such scores would show a rounding of Q to F16 */
        attend_to((problem){.heads = 24,
                            .kv_heads = 2,
                            .dim = 128,
                            .q = {FOVEA_F32},
                            .queries = {4},
                            .keys = {200},
                            .q_gain = 6},
                  &formats[I8_ALONE], &formats[I8_ALONE]);
    const format small_groups = {"", FOVEA_I4, FOVEA_F16, 8, APART};
    CASE ("caches/attend/small-groups")
        attend_to((problem){.dim = 72, .queries = {3}, .keys = {50}}, &small_groups, &formats[E4M3_TOKEN]);
    const format across_warps = {"", FOVEA_E2M1, FOVEA_F16, 80, BEHIND};
    CASE ("caches/attend/latent-groups")
        attend_to((problem){.heads = 20,
                            .kv_heads = 1,
                            .dim = 32,
                            .dim_v = 400,
                            .q_v = true,
                            .queries = {1},
                            .keys = {75}},
                  &formats[Q8_0], &across_warps);
    CASE ("caches/attend/v-in-k")
        CHECK_PROBLEM(.heads = 4, .kv_heads = 1, .dim = 576, .dim_v = 512, .stored = V_IN_K, .queries = {1},
                      .keys = {100, .page_size = 64}, .k = {FOVEA_E4M3, .scale = DEVICE_SCALE});
}

/* FlashMLA's records for DeepSeek V4.1: e4m3 in the first cache, and e2m1 in the second. */
static void attend_to_two_formats(problem p) {
    problem other = {.keys = {150, .page_size = 2},
                     .stored = V_IN_K,
                     .flags = FOVEA_WHOLE_CACHE,
                     .lists = {1, 1, 70, .counts = true}};
    p.dim = 512;
    p.stored = V_IN_K;
    p.second = &other;
    fovea_attention_args real = make_attention(&p), coded = real;
    fovea_second_cache real_second = *real.second_cache, coded_second = real_second;
    cache first = encode_cache((format){"", FOVEA_E4M3, FOVEA_E8M0, 32, BEHIND}, &real.k);
    cache second = encode_cache((format){"", FOVEA_E2M1, FOVEA_E4M3, 16, BEHIND}, &real_second.k);
    real.v = real.k;
    real_second.v = real_second.k;
    coded.k = coded.v = first.elements;
    coded.k_row_scales = coded.v_row_scales = first.scales;
    coded_second.k = coded_second.v = second.elements;
    coded_second.k_row_scales = coded_second.v_row_scales = second.scales;
    coded.second_cache = &coded_second;
    real.second_cache = &real_second;
    if (!run_attention(&coded)) return;
    compare_attention(&real);
    expect_no_other_writes();
}

static void listed_cases(void) {
    problem p = {.batch = 2,
                 .heads = 4,
                 .kv_heads = 1,
                 .dim_v = 512,
                 .q_v = true,
                 .queries = {2},
                 .keys = {300, .page_size = 61},
                 .flags = FOVEA_WHOLE_CACHE,
                 .sinks = true,
                 .lists = {1, 1, 100, .bad_share = 20, .repeated_share = 10}};
    CASE ("caches/lists/v3.2") attend_to(p, NULL, &formats[FLASH_MLA]);
    const format v4 = {"", FOVEA_E4M3, FOVEA_E8M0, 64, APART, .spare_bytes = 128};
    p.dim_v = 448;
    CASE ("caches/lists/v4/latent-channels") attend_to(p, NULL, &v4);
    p.dim = 448;
    p.dim_v = 64;
    CASE ("caches/lists/v4/rotary-channels") attend_to(p, &v4, NULL);
    p.dim_v = 0;
    p.q_v = false;
    CASE ("caches/lists/v4.1") attend_to_two_formats(p);
    for (int dim = 128; dim <= 256; dim *= 2)
        CASE ("caches/lists/blocks/%d", dim)
            attend_to((problem){.dim = dim,
                                .queries = {130},
                                .keys = {900, .page_size = 16},
                                .lists = {64, 64, 3, .bad_share = 50}},
                      &formats[Q4_0], &formats[I4_TOKEN]);
    for (int i = 0; i < FORMATS; i++) {
        CASE ("caches/lists/%s", formats[i].name)
            attend_to((problem){.heads = 4,
                                .kv_heads = 2,
                                .dim = 128,
                                .queries = {i % 2 ? 2 : 20},
                                .keys = {200, .page_size = 16, .two_tables = true},
                                .flags = FOVEA_CAUSAL,
                                .lists = {i % 2 ? 1 : 16, 4, 20, EACH_KV_HEAD}},
                      &formats[i], &formats[i]);
    }
}

/* Wide heads on e4m3, whose scales Hopper multiplies into the elements, under a unit that grows. */
static void wide_cases(void) {
    const format powers = {"", FOVEA_E4M3, FOVEA_E8M0, 32, BEHIND};
    format record = formats[FLASH_MLA];
    problem p = {.batch = 2,
                 .heads = 16,
                 .kv_heads = 1,
                 .dim_v = 512,
                 .q_v = true,
                 .queries = {5},
                 .keys = {.lengths = LENGTHS(by_size(300, 300, 9000), 64), .page_size = 64},
                 .flags = FOVEA_CAUSAL};
    for (p.q_gain = 1; p.q_gain < 10; p.q_gain *= 6)
        CASE ("caches/wide/records/gain-%g", p.q_gain) attend_to(p, NULL, &record);
    p.q_gain = 3;
    record.octaves = 12;
    record.tensor_scale = 1e-20f;
    CASE ("caches/wide/records/uneven") attend_to(p, NULL, &record);
    CASE ("caches/wide/long-sum")
        attend_to((problem){.dim_v = 512, .q_v = true, .queries = {1}, .keys = {19000}, .splits = 1}, NULL,
                  &record);
    p.dim = 512;
    p.q_v = false;
    CASE ("caches/wide/512/records") attend_to(p, &record, &formats[FLASH_MLA]);
    CASE ("caches/wide/512/powers") attend_to(p, &powers, &powers);
    p.q.dtype = FOVEA_F16;
    CASE ("caches/wide/512/f16") attend_to(p, &powers, &powers);
    format token = formats[E4M3_TOKEN];
    token.scales = APART;
    p.q.dtype = FOVEA_BF16;
    p.dim = p.dim_v = 400;
    CASE ("caches/wide/400/token") attend_to(p, &token, &token);
}

static void attention_cases(void) {
    const problem step = {.batch = 3,
                          .heads = 8,
                          .kv_heads = 2,
                          .dim = 128,
                          .queries = {1},
                          .keys = {.lengths = LENGTHS(150, 0, 33), .page_size = 16, .two_tables = true}};
    const problem prefill = {.batch = 2,
                             .heads = 2,
                             .kv_heads = 1,
                             .q = {FOVEA_F16},
                             .queries = {20},
                             .keys = {90, .slots = true, .left_padding = true},
                             .flags = FOVEA_CAUSAL,
                             .window_left = 40};
    const problem f32 = {.heads = 4,
                         .kv_heads = 2,
                         .dim = 96,
                         .dim_v = 32,
                         .q = {FOVEA_F32},
                         .queries = {3},
                         .keys = {70, .spare = 5},
                         .softcap = 20,
                         .sinks = true,
                         .splits = 2};
    for (int i = 0; i < FORMATS; i++) {
        const format *f = &formats[i];
        if (i == FLASH_MLA) continue;
        CASE ("caches/attend/%s/step", f->name) attend_to(step, f, f);
        CASE ("caches/attend/%s/prefill", f->name) attend_to(prefill, f, f);
        CASE ("caches/attend/%s/f32", f->name) attend_to(f32, f, f);
    }
    large_cases(&formats[Q4_0]);
    large_cases(&formats[E4M3_TOKEN]);
    unusual_cases();
    for (int i = 0; i < by_size(60, 60, 200); i++)
        CASE ("caches/attend/random/%03d", i) random_step();
    wide_cases();
    for (int i = 0; i < by_size(30, 40, 80); i++)
        CASE ("caches/attend/chunk/%03d", i) random_chunk();
    CASE ("caches/attend/q8_0-and-q4_0") attend_to(step, &formats[Q8_0], &formats[Q4_0]);
    /* The CPU has a loop for each count of few rows, which may also follow full panels. */
    const int rows[] = {1, 2, 7, 50};
    for (int i = 0; i < COUNT_OF(rows); i++) {
        const problem p = {.heads = 1, .dim = 96, .queries = {rows[i]}, .keys = {300}, .window_left = 200};
        CASE ("caches/attend/rows/%02d", rows[i])
            attend_to(p, &formats[i % 2 ? Q8_0 : Q4_0], &formats[i % 2 ? Q4_0 : Q8_0]);
    }
    CASE ("caches/attend/odd-dims")
        attend_to((problem){.dim = 42, .dim_v = 20, .queries = {2}, .keys = {40}}, &formats[I4_ALONE],
                  &formats[I8_TOKEN]);
    CASE ("caches/attend/only-k") attend_to(step, &formats[E4M3_TOKEN], NULL);
    CASE ("caches/attend/only-v") attend_to(prefill, NULL, &formats[NVFP4]);
    CASE ("caches/attend/flash-mla")
        attend_to((problem){.heads = 4,
                            .kv_heads = 1,
                            .dim_v = 512,
                            .q_v = true,
                            .queries = {2},
                            .keys = {100, .page_size = 64}},
                  NULL, &formats[FLASH_MLA]);

    const int types[][3] = {{FOVEA_F32, FOVEA_F16, FOVEA_F16},
                            {FOVEA_F32, FOVEA_BF16, FOVEA_BF16},
                            {FOVEA_F32, FOVEA_E4M3, FOVEA_E4M3},
                            {FOVEA_BF16, FOVEA_E4M3, FOVEA_E5M2},
                            {FOVEA_F16, FOVEA_F16, FOVEA_E4M3}};
    for (int i = 0; i < COUNT_OF(types); i++) {
        problem p = step;
        p.q.dtype = types[i][0];
        p.k.dtype = types[i][1];
        p.v.dtype = types[i][2];
        CASE ("caches/attend/types/%s-%s-%s", fovea_dtype_name(p.q.dtype), fovea_dtype_name(p.k.dtype),
              fovea_dtype_name(p.v.dtype))
            attend_to(p, NULL, NULL);
    }
}

/* ---- Refusals ---- */

#define REFUSED(name, words, ...)                                                                     \
    CASE ("caches/refused/" name) {                                                                   \
        fovea_attention_args a = make_attention(&(problem){.heads = 2, .queries = {1}, .keys = {8}}); \
        cache c = new_cache(formats[Q4_0], &a.k, INPUT);                                              \
        a.k = c.elements;                                                                             \
        a.k_row_scales = c.scales;                                                                    \
        __VA_ARGS__;                                                                                  \
        a = attention_on_device(&a);                                                                  \
        expect_refusal(fovea_attention(&a), FOVEA_INVALID_ARGUMENT, words);                           \
    }

static void cache_refusals(void) {
    REFUSED("wide-cache", "v_row_scales is given", a.v_row_scales = c.scales);
    REFUSED("8-bit-queries", "q.dtype is e4m3", a.q.dtype = FOVEA_E4M3);
    REFUSED("4-bit-queries", "q.dtype is i4", a.q.dtype = FOVEA_I4);
    REFUSED("scale-type", "k_row_scales.dtype is bf16", a.k_row_scales.dtype = FOVEA_BF16);
    REFUSED("few-scales", "k_row_scales.shape[1] is 7", a.k_row_scales.shape[1] = 7);
    REFUSED("uneven-groups", "must divide the 64 channels", a.k_row_scales.shape[3] = 3);
    REFUSED("no-groups", "k_row_scales.shape[3] is 0", a.k_row_scales.shape[3] = 0);
    REFUSED("groups-share-bytes", "whole bytes", a.k_row_scales.shape[3] = 4);
    REFUSED("half-a-byte", "k.stride[1] is 145", a.k.stride[1] = 145);
    REFUSED("spread-nibbles", "k.stride[3] is 36", a.k.layout = FOVEA_STRIDED);
    REFUSED("folded-bytes", "k.layout is 2", a.k.dtype = FOVEA_I8);
}

void cache_cases(void) {
    attention_cases();
    listed_cases();
    cache_refusals();
}
