/* plans/: what fovea_attention_plan promises, from shapes alone. */
#include <string.h>

#include "cases/cases.h"

typedef struct {
    int64_t batch, queries, keys, query_hint, key_hint, entries;
} extent;

/* Everything but the extent. */
typedef struct {
    int q_dtype, kv_dtype, kv_heads, group, dim, page_size, splits;
    uint32_t flags;
    int list_block; /* of queries and of keys; 0 without key lists */
    bool packed, lengths, masked, keys_contiguous;
} kind;

/* No array exists: planning only notes which pointers are given. */
static fovea_attention_args shapes_only(kind k, extent e) {
    static const int32_t given[1];
    int64_t entries = k.packed ? 1 : e.batch, rows = k.packed ? e.batch * e.queries : e.queries;
    int heads = k.kv_heads * k.group;
    fovea_attention_args a =
        FOVEA_ATTENTION_ARGS(.flags = k.flags | settings.flags, .on = {.device = settings.device},
                             .batch = e.batch, .splits = k.splits,
                             .q = fovea_contiguous(NULL, k.q_dtype, entries, rows, heads, k.dim),
                             .out = fovea_contiguous(NULL, FOVEA_BF16, entries, rows, heads, k.dim),
                             .q_seqs = {.offsets = k.packed ? given : NULL, .max_length = e.query_hint},
                             .kv_seqs = {.lengths = k.lengths ? given : NULL, .max_length = e.key_hint});
    a.k = a.v = k.page_size ? fovea_contiguous(NULL, k.kv_dtype, 1000, k.page_size, k.kv_heads, k.dim)
                            : fovea_contiguous(NULL, k.kv_dtype, e.batch, e.keys, k.kv_heads, k.dim);
    if (k.keys_contiguous) { /* the strides do not depend on the extent, as in a cache */
        const int64_t capacity = 1 << 16;
        memcpy(a.v.stride, (int64_t[]){capacity * k.dim * k.kv_heads, 1, capacity * k.dim, capacity},
               sizeof a.v.stride);
    }
    if (k.page_size)
        a.kv_seqs.pages =
            (fovea_page_table){.k = given, .rows = e.batch, .columns = e.keys / k.page_size + 1};
    if (k.list_block) {
        int64_t lists =
            k.packed && k.list_block > 1 ? rows / k.list_block + e.batch : (rows - 1) / k.list_block + 1;
        a.key_lists =
            (fovea_key_lists){fovea_contiguous(NULL, FOVEA_I32, entries, lists, k.kv_heads, e.entries),
                              .query_block = k.list_block, .key_block = k.list_block};
    }
    if (k.masked) a.mask = fovea_contiguous(NULL, FOVEA_BOOL, entries, rows, 1, e.keys + k.page_size);
    return a;
}

static kind draw_kind(void) {
    kind k = {.q_dtype = ONE_OF(FOVEA_BF16, FOVEA_BF16, FOVEA_F16, FOVEA_E4M3, FOVEA_I8, FOVEA_F32)};
    k.kv_dtype = type_bits(k.q_dtype) == 16 && one_in(4) ? FOVEA_E4M3 : k.q_dtype;
    k.kv_heads = ONE_OF(1, 2, 8);
    k.group = ONE_OF(1, 4, 7, 16);
    k.dim = ONE_OF(64, 128, 128, 256, 512, 50);
    k.page_size = ONE_OF(0, 0, 16);
    k.splits = ONE_OF(0, 0, 0, 1, 5);
    k.flags = (uint32_t)ONE_OF(0, FOVEA_CAUSAL, FOVEA_CAUSAL | FOVEA_BATCH_INVARIANT);
    k.packed = one_in(2);
    k.lengths = one_in(2);
    k.masked = one_in(4);
    k.keys_contiguous = !k.page_size && one_in(4);
    k.list_block = ONE_OF(0, 0, 0, 1, 64, 128);
    return k;
}

/* From 1 to `most`, evenly over the orders of magnitude. */
static int64_t draw_up_to(int64_t most) {
    int64_t value = draw(1, 1 << draw(0, 16));
    return value < most ? value : most;
}

static extent draw_within(extent most) {
    extent e = {.batch = draw_up_to(most.batch)};
    e.queries = draw_up_to(most.queries);
    e.keys = draw_up_to(most.keys);
    e.query_hint = one_in(2) ? draw_up_to(1 << 16) : 0;
    e.key_hint = one_in(2) ? draw_up_to(1 << 16) : 0;
    e.entries = draw_up_to(most.entries);
    return e;
}

static void workspace_is_an_upper_bound(void) {
    kind k = draw_kind();
    note("q=%s kv=%s heads=%dx%d dim=%d page=%d splits=%d lists=%d flags=%#x%s%s%s%s",
         fovea_dtype_name(k.q_dtype), fovea_dtype_name(k.kv_dtype), k.kv_heads, k.group, k.dim, k.page_size,
         k.splits, k.list_block, k.flags, k.packed ? " packed" : "", k.lengths ? " lengths" : "",
         k.masked ? " masked" : "", k.keys_contiguous ? " keys-contiguous" : "");
    for (int i = 0; i < 200 && !case_is_decided(); i++) {
        extent e[2] = {draw_within((extent){256, 8192, 1 << 16, .entries = 4096})};
        if (e[0].batch * e[0].queries * k.kv_heads * k.group * k.splits > 1 << 29)
            continue; /* more partial results than one call may have */
        e[1] = draw_within(e[0]);
        fovea_plan plans[2] = {{.size = sizeof *plans}, {.size = sizeof *plans}};
        for (int j = 0; j < 2; j++) {
            fovea_attention_args a = shapes_only(k, e[j]);
            EXPECT_OK(fovea_attention_plan(&a, &plans[j]));
        }
        if (plans[1].workspace_bytes <= plans[0].workspace_bytes) continue;
        for (int j = 0; j < 2; j++)
            note("[batch %d, %d queries, %d keys, %d entries, hints %d and %d: %s, %llu bytes]",
                 (int)e[j].batch, (int)e[j].queries, (int)e[j].keys, (int)e[j].entries, (int)e[j].query_hint,
                 (int)e[j].key_hint, plans[j].kernel, (unsigned long long)plans[j].workspace_bytes);
        fail("the smaller call needs more workspace");
    }
}

static fovea_plan plan_of(const fovea_attention_args *a) {
    fovea_plan plan = {.size = sizeof plan, .kernel = ""};
    EXPECT_OK(fovea_attention_plan(a, &plan));
    return plan;
}

static bool is_plain(fovea_plan plan) {
    return strcmp(plan.kernel, "plain") == 0;
}

void plan_cases(void) {
    for (int i = 0; i < 80; i++)
        CASE ("plans/workspace-bound/%03d", i) workspace_is_an_upper_bound();

    const kind usual = {FOVEA_BF16, FOVEA_BF16, .kv_heads = 8, .group = 4, .dim = 128};
    CASE ("plans/no-score-matrix") {
        enum { TOKENS = 1 << 18 };
        fovea_attention_args a = shapes_only(usual, (extent){1, TOKENS, TOKENS});
        fovea_plan plan = plan_of(&a);
        EXPECT(plan.repacked == 0);
        EXPECT(plan.workspace_bytes <= (uint64_t)row_count(&a.out) * 128 * sizeof(float) * 4);
    }
    CASE ("plans/cache-is-never-copied") {
        kind paged = usual;
        paged.page_size = 16;
        paged.dim = 50;
        fovea_attention_args a = shapes_only(paged, (extent){4, 1, 1000});
        EXPECT(!(plan_of(&a).repacked & (FOVEA_OPERAND_K | FOVEA_OPERAND_V)));
    }
    CASE ("plans/turned-cache-keeps-its-kernel") {
        kind turned = {FOVEA_E4M3, FOVEA_E4M3, .kv_heads = 8,
                       .group = 4, .dim = 128, .keys_contiguous = true};
        for (int lengths = 0; lengths < 2; lengths++) {
            turned.lengths = lengths;
            fovea_attention_args large = shapes_only(turned, (extent){1, 1, 1 << 16}),
                                 small = shapes_only(turned, (extent){1, 1, 4096});
            EXPECT(plan_of(&small).workspace_bytes <= plan_of(&large).workspace_bytes);
            EXPECT(is_plain(plan_of(&small)) == is_plain(plan_of(&large)));
        }
    }
    CASE ("plans/padded-prefill-is-no-cache") {
        kind padded = {FOVEA_F16, FOVEA_F16, .kv_heads = 16, .group = 1, .dim = 100, .lengths = true};
        fovea_attention_args a = shapes_only(padded, (extent){8, 2048, 2048});
        EXPECT(!is_plain(plan_of(&a)) || settings.allow_unsupported);
    }
    CASE ("plans/kernel-is-listed") {
        fovea_attention_args a = shapes_only(usual, (extent){2, 1000, 1000});
        const char *planned = plan_of(&a).kernel;
        int32_t index = 0;
        while (fovea_kernel_name(index) && strcmp(fovea_kernel_name(index), planned) != 0) index++;
        EXPECT(fovea_kernel_name(index) != NULL);
    }
}
