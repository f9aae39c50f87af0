/* fuzz/: valid calls with a few fields overwritten. Validation must answer each with a status and a
 * message, and without an overflow, which the sanitized build reports. Nothing here runs: attention is
 * only planned, and the other operations name a device that does not exist. */
#include <string.h>

#include "cases/cases.h"
#include "harness/samples.h"

/* Overwrites one to three aligned words in [begin, end) of a struct. */
static void mutate(void *fields, size_t begin, size_t end) {
    static const int64_t values[] = {
        0,       0,         1,         1,         2,         3,         4,
        5,       6,         7,         8,         9,         32,        64,
        255,     256,       1024,      65536,     -1,        -64,       (1 << 30) - 1,
        1 << 30, INT32_MAX, INT32_MIN, 1LL << 32, 1LL << 61, INT64_MAX, INT64_MIN};
    for (int count = draw(1, 3); count;) {
        size_t size = one_in(4) ? 4 : 8;
        char *word = (char *)fields + begin + size * (size_t)draw(0, (int)((end - begin) / size) - 1);
        int64_t value = one_in(16) ? (int64_t)draw_key() : values[draw(0, COUNT_OF(values) - 1)];
        /* Most of a struct is absent tensors, where any change is refused alike. */
        if (!memcmp(word, &(int64_t){0}, size) && !one_in(4)) continue;
        memcpy(word, &value, size);
        count--;
    }
}

/* Gives every tensor with `from` on some axis another size there, which keeps many calls valid. */
static void resize(fovea_tensor *const *tensors, int count) {
    int axis = draw(0, 3);
    int64_t from = tensors[draw(0, count - 1)]->shape[axis],
            to = ONE_OF(0, 1, 8, 600, 1024, 70000, 1 << 24, (1 << 30) - 1);
    for (int i = 0; i < count; i++) {
        fovea_tensor *t = tensors[i];
        int64_t *n = t->shape;
        if (!t->dtype) continue;
        if (n[axis] == from) n[axis] = to;
        *t = fovea_contiguous(NULL, t->dtype, n[0], n[1], n[2], n[3]);
    }
}

typedef struct {
    int accepted, refused;
} tally;

static void record(tally *t, fovea_status status, fovea_status accepted) {
    if (status == accepted) {
        t->accepted++;
        return;
    }
    t->refused++;
    if ((status != FOVEA_INVALID_ARGUMENT && status != FOVEA_UNSUPPORTED) || strlen(fovea_last_error()) < 10)
        fail("call %d gave %s: %s", t->accepted + t->refused, fovea_status_name(status), fovea_last_error());
}

static void fuzz_attention(tally *t, const fovea_attention_args *valid) {
    fovea_attention_args a = *valid;
    fovea_tensor *tensors[] = {&a.q, &a.k, &a.v, &a.out, &a.lse};
    for (int i = draw(0, 3); i; i--) resize(tensors, COUNT_OF(tensors));
    if (one_in(2)) a.flags = (uint32_t)draw(0, 2047);
    if (one_in(4)) a.splits = draw(0, 256);
    if (one_in(4)) a.on.sm_margin = ONE_OF(1, 100, INT32_MAX);
    if (!one_in(3)) mutate(&a, offsetof(fovea_attention_args, q), offsetof(fovea_attention_args, append));
    if (a.key_lists.key_block && one_in(3)) mutate(&a.key_lists, 0, sizeof a.key_lists);
    fovea_second_cache second;
    if (a.second_cache && one_in(3)) {
        second = *a.second_cache;
        mutate(&second, offsetof(fovea_second_cache, k), sizeof second);
        a.second_cache = &second;
    }
    fovea_plan plan = {.size = sizeof plan};
    fovea_status status = fovea_attention_plan(&a, &plan);
    record(t, status, FOVEA_OK);
    if (status == FOVEA_OK) EXPECT(plan.kernel != NULL);
}

static void fuzz_others(tally *t, fovea_append_args append, fovea_merge_args merge,
                        fovea_quantize_args quantize) {
    append.on.device = merge.on.device = quantize.on.device = fovea_device_count();
    mutate(&append, offsetof(fovea_append_args, k), sizeof append);
    record(&t[0], fovea_append(&append), FOVEA_NO_DEVICE);

    fovea_parts parts[FOVEA_MAX_PART_GROUPS] = {merge.parts[0], merge.parts[1]};
    merge.parts = parts;
    if (one_in(2))
        mutate(&merge, offsetof(fovea_merge_args, part_groups), sizeof merge);
    else
        mutate(parts, 0, 2 * sizeof *parts);
    record(&t[1], fovea_merge(&merge), FOVEA_NO_DEVICE);

    mutate(&quantize, offsetof(fovea_quantize_args, q), sizeof quantize);
    record(&t[2], fovea_quantize(&quantize), FOVEA_NO_DEVICE);
}

/* A fuzzer that reaches only one of the two answers tests little. */
static void expect_both(tally t) {
    note("%d accepted, %d refused;", t.accepted, t.refused);
    EXPECT(t.accepted > t.refused / 50 && t.refused > t.accepted / 50);
}

void fuzz_cases(void) {
    enum { CALLS = 20000 };
    const problem problems[] = {
        {.batch = 2, .heads = 4, .kv_heads = 2, .queries = {5}, .keys = {40}},
        {.batch = 2,
         .heads = 4,
         .kv_heads = 2,
         .queries = {3, .form = PACKED},
         .k = {FOVEA_E4M3, .scale = HEAD_SCALE},
         .keys = {40, .page_size = 16, .slots = true, .left_padding = true}},
        {.heads = 2,
         .queries = {5},
         .keys = {40},
         .mask = {FOVEA_BIT},
         .bias = {FOVEA_F16},
         .ranges = RANDOM_RANGES,
         .alibi = true,
         .sinks = true,
         .row_max = true,
         .q_v = true},
        {.heads = 2,
         .queries = {70},
         .keys = {70},
         .q = {FOVEA_I8, BLOCKED, BLOCK_SCALE, 64},
         .out = {FOVEA_I8}},
        {.queries = {5, .form = PACKED}, .keys = {40}, .lists = {64, 64, 2, .counts = true}},
        {.heads = 4,
         .kv_heads = 1,
         .queries = {1},
         .keys = {40, .page_size = 8},
         .flags = FOVEA_WHOLE_CACHE,
         .lists = {1, 1, 9},
         .second = &(problem){.keys = {9}}},
    };
    for (int i = 0; i < COUNT_OF(problems); i++) {
        CASE ("fuzz/attention/%d", i) {
            fovea_attention_args host = make_attention(&problems[i]), valid = attention_on_device(&host);
            tally t = {0};
            for (int call = 0; call < CALLS; call++) fuzz_attention(&t, &valid);
            if (!settings.allow_unsupported) expect_both(t);
        }
    }
    CASE ("fuzz/other-operations") {
        fovea_append_args append = sample_append();
        fovea_merge_args merge = sample_merge();
        fovea_quantize_args quantize = sample_quantize();
        tally tallies[3] = {{0}};
        for (int call = 0; call < CALLS; call++) fuzz_others(tallies, append, merge, quantize);
        for (int i = 0; i < COUNT_OF(tallies); i++) expect_both(tallies[i]);
    }
}
