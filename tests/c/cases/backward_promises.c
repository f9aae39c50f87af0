/* backward/promises/: what holds beyond accuracy. The same bits, overflow, any subset, skipped blocks, empty
 * calls, bounds. */
#include <math.h>

#include "cases/cases.h"

/* Once the gradients are accepted, a run that gives any other bit has written where it should not. */
static void same_bits(const char *name, problem p) {
    p.gradients.f32 = true; /* so that no rounding hides a difference */
    CASE ("backward/promises/same-bits/%s", name) {
        fovea_backward_args b = make_backward(&p);
        check_backward(&b);
        for (int run = 0; run < by_size(1, 3, 8) && !case_is_decided(); run++) {
            if (settings.device == FOVEA_CPU) b.on.threads = 1 + 3 * run;
            if (run_backward(&b)) expect_no_other_writes();
        }
    }
}

static void same_bits_cases(void) {
    const int tokens = by_size(300, 600, 3000);
    const side ragged = {.lengths = LENGTHS(tokens, 5, tokens / 2), .form = PACKED};
    same_bits("dense", (problem){.heads = by_size(1, 2, 6), .queries = {tokens}, .keys = {tokens}});
    same_bits("grouped", (problem){.batch = 3,
                                   .heads = 4,
                                   .kv_heads = 1,
                                   .dim = 128,
                                   .queries = ragged,
                                   .keys = ragged,
                                   .flags = FOVEA_CAUSAL});
    same_bits("window", (problem){.heads = 2,
                                  .dim = 256,
                                  .queries = {tokens},
                                  .keys = {tokens},
                                  .flags = FOVEA_CAUSAL,
                                  .window_left = tokens / 3});
    same_bits("block-lists", (problem){.heads = 2,
                                       .kv_heads = 1,
                                       .queries = {tokens},
                                       .keys = {tokens},
                                       .lists = {64, 64, tokens / 128, EACH_HEAD, .repeated_share = 10}});
    same_bits("bias", (problem){.batch = 3,
                                .heads = 2,
                                .queries = {150},
                                .keys = {300},
                                .bias = {FOVEA_F32, .broadcast = OVER_BATCH | OVER_HEADS},
                                .sinks = true,
                                .dropout = 0.1});
}

static void overflow_cases(int dtype) {
    const problem p = {.queries = {140}, .keys = {200}, .q = {dtype}};
    const place first = {0, 0, 0}, row = {0, 77, 0};
    CASE ("backward/promises/overflow/%s/d-out", fovea_dtype_name(dtype)) {
        fovea_backward_args b = make_backward(&p);
        set(&b.d_out, row, 3, INFINITY);
        if (!run_forward(&b) || !run_backward(&b)) continue;
        accept_gradients(&b);
        EXPECT(!row_is_finite(&b.dq, row) && !row_is_finite(&b.dk, first) && !row_is_finite(&b.dv, first));
    }
    CASE ("backward/promises/overflow/%s/gradient", fovea_dtype_name(dtype)) {
        fovea_backward_args b = make_backward(&p);
        set_all(&b.forward->q, 1);
        set_row_to(&b.forward->k, first, 4); /* it takes all the weight */
        set_all(&b.d_out, largest_finite(dtype) / 64);
        if (!run_forward(&b) || !run_backward(&b)) continue;
        accept_gradients(&b);
        EXPECT(!row_is_finite(&b.dv, first));
    }
}

typedef enum { BY_WINDOW, BY_CHUNK, BY_RANGES, BY_MASK, HIDING_RULES } hiding_rule;

enum { DOCUMENT = 256, DOCUMENT_TOKENS = 3 * DOCUMENT };

/* Three documents. No token of the first or last meets the middle of the second. */
static fovea_backward_args make_documents(hiding_rule rule, int dim) {
    int window = rule == BY_WINDOW ? DOCUMENT / 4 : 0;
    fovea_backward_args b = make_backward(&(problem){.dim = dim,
                                                     .queries = {DOCUMENT_TOKENS},
                                                     .keys = {DOCUMENT_TOKENS},
                                                     .window_left = window,
                                                     .window_right = window,
                                                     .chunk = rule == BY_CHUNK ? DOCUMENT : 0,
                                                     .ranges = rule == BY_RANGES ? RANDOM_RANGES : NO_RANGES,
                                                     .mask = {rule == BY_MASK ? FOVEA_BOOL : 0}});
    for (int query = 0; query < DOCUMENT_TOKENS; query++) {
        const place row = {0, query, 0};
        int first = query / DOCUMENT * DOCUMENT;
        if (rule == BY_RANGES) {
            set(&b.forward->row_starts, row, 0, first);
            set(&b.forward->row_ends, row, 0, first + DOCUMENT);
        }
        /* The first and last see each other, so what is hidden lies between visible keys. */
        for (int key = 0; rule == BY_MASK && key < DOCUMENT_TOKENS; key++)
            set(&b.forward->mask, row, key, key / DOCUMENT % 2 == query / DOCUMENT % 2);
    }
    return b;
}

/* A hidden block that was computed would multiply its zero weights by the NaNs, and pass them on. */
static void hidden_blocks(hiding_rule rule, int dim) {
    fovea_backward_args b = make_documents(rule, dim);
    if (!run_forward(&b)) return;
    const place middle = {0, DOCUMENT_TOKENS / 2, 0}, ends[] = {{0, 0, 0}, {0, DOCUMENT_TOKENS - 1, 0}};
    set_row_to(&b.forward->k, middle, NAN);
    set_row_to(&b.d_out, middle, NAN);
    if (!run_backward(&b)) return;
    accept_gradients(&b);
    const fovea_tensor *gradients[] = {&b.dq, &b.dk, &b.dv};
    for (int i = 0; i < COUNT_OF(gradients); i++) {
        EXPECT(!row_is_finite(gradients[i], middle));
        EXPECT(row_is_finite(gradients[i], ends[0]) && row_is_finite(gradients[i], ends[1]));
    }
}

/* Axes 0 to 3 of every tensor, and then the queries alone and the keys alone. */
static void empty_axis(int kind) {
    enum { QUERIES = 4, KEYS = 5 };
    fovea_backward_args b = make_backward(&(problem){.batch = 2,
                                                     .heads = 2,
                                                     .queries = {5},
                                                     .keys = {9},
                                                     .scale = 1,
                                                     .sinks = true,
                                                     .gradients = {.d_lse = true}});
    fovea_attention_args *a = forward_of(&b);
    fovea_tensor *of_queries[] = {&a->q, &a->out, &b.d_out, &b.dq, &a->lse, &b.d_lse};
    fovea_tensor *of_keys[] = {&a->k, &a->v, &b.dk, &b.dv};
    int axis = kind < QUERIES ? kind : 1;
    for (int i = 0; kind != KEYS && i < (axis == 3 ? 4 : COUNT_OF(of_queries)); i++)
        of_queries[i]->shape[axis] = 0;
    for (int i = 0; kind != QUERIES && i < COUNT_OF(of_keys); i++) of_keys[i]->shape[axis] = 0;
    check_backward(&b);
}

/* Where contents are checked the call names the entry. Elsewhere it returns, and stays inside its tensors. */
static void wrong_contents(int target, int32_t value) {
    const batching form = target < 2 ? PACKED : PADDED;
    fovea_backward_args b = make_backward(&(problem){.batch = 3,
                                                     .heads = 2,
                                                     .kv_heads = 1,
                                                     .flags = FOVEA_CAUSAL,
                                                     .queries = {140, .form = form},
                                                     .keys = {150, .form = form}});
    const fovea_attention_args *a = b.forward;
    write_attention(a);
    const int32_t *arrays[] = {a->q_seqs.offsets, a->kv_seqs.offsets, a->q_seqs.lengths, a->kv_seqs.lengths};
    ((int32_t *)arrays[target])[1] = value;
    fovea_backward_args checked = backward_on_device(&b);
    checked.flags = FOVEA_CHECK;
    upload_arrays();
    expect_refusal(fovea_attention_backward(&checked), FOVEA_INVALID_ARGUMENT,
                   target % 2 ? "kv_seqs" : "q_seqs");
    expect_nothing_written();
    if (settings.device != FOVEA_CPU && run_backward(&b)) accept_gradients(&b);
}

/* ---- Plans ---- */

typedef struct {
    int dtype, kv_heads, group, dim;
    bool causal, packed, biased;
    int list_block; /* of queries and of keys; 0 without key lists */
} kind;

static uint64_t workspace_bytes(kind k, int64_t batch, int64_t queries, int64_t keys, int64_t hint) {
    static const int32_t given[1];
    int64_t entries = k.packed ? 1 : batch, heads = k.kv_heads * k.group, rows = batch / entries * queries;
    fovea_tensor q = fovea_contiguous(NULL, k.dtype, entries, rows, heads, k.dim);
    fovea_tensor kv = fovea_contiguous(NULL, k.dtype, entries, batch / entries * keys, k.kv_heads, k.dim);
    fovea_sequences seqs = {.offsets = k.packed ? given : NULL, .max_length = hint};
    fovea_attention_args a =
        FOVEA_ATTENTION_ARGS(.flags = settings.flags | (k.causal ? FOVEA_CAUSAL : 0),
                             .on = {.device = settings.device}, .q = q, .k = kv, .v = kv, .out = q,
                             .lse = fovea_contiguous(NULL, FOVEA_F32, entries, rows, heads, 1),
                             .batch = batch, .q_seqs = seqs, .kv_seqs = seqs);
    if (k.biased) a.bias = fovea_contiguous(NULL, k.dtype, 1, rows, heads, keys);
    if (k.list_block) { /* an eighth of the blocks */
        int64_t lists =
            k.packed && k.list_block > 1 ? rows / k.list_block + batch : (rows - 1) / k.list_block + 1;
        a.key_lists = (fovea_key_lists){
            fovea_contiguous(NULL, FOVEA_I32, entries, lists, heads, keys / k.list_block / 8 + 1),
            .query_block = k.list_block, .key_block = k.list_block};
    }
    fovea_backward_args b = FOVEA_BACKWARD_ARGS(.on = a.on, .forward = &a, .d_out = q, .dq = q, .dk = kv,
                                                .dv = kv, .d_bias = a.bias);
    fovea_plan plan = {.size = sizeof plan};
    EXPECT_OK(fovea_attention_backward_plan(&b, &plan));
    return plan.workspace_bytes;
}

static void workspace_is_bounded(void) {
    kind k = {.dtype = ONE_OF(FOVEA_BF16, FOVEA_BF16, FOVEA_F16, FOVEA_F32)};
    k.kv_heads = ONE_OF(1, 2, 8);
    k.group = ONE_OF(1, 4, 7);
    k.dim = ONE_OF(64, 128, 128, 256, 512, 50);
    k.causal = one_in(2);
    k.packed = one_in(2);
    k.biased = one_in(4);
    k.list_block = ONE_OF(0, 0, 0, 1, 64, 128);
    note("%s heads=%dx%d dim=%d causal=%d packed=%d biased=%d lists=%d", fovea_dtype_name(k.dtype),
         k.kv_heads, k.group, k.dim, k.causal, k.packed, k.biased, k.list_block);
    for (int i = 0; i < 100 && !case_is_decided(); i++) {
        int large[3], small[3]; /* batch, queries and keys */
        for (int axis = 0; axis < 3; axis++) {
            large[axis] = draw(1, 1 << draw(0, axis ? 15 : 7));
            small[axis] = one_in(2) ? large[axis] : draw(1, large[axis]);
        }
        if (workspace_bytes(k, small[0], small[1], small[2], ONE_OF(0, 1, 3000)) >
            workspace_bytes(k, large[0], large[1], large[2], ONE_OF(0, 1, 3000)))
            fail("%d x %d x %d needs more workspace than %d x %d x %d", small[0], small[1], small[2],
                 large[0], large[1], large[2]);
    }
    /* No matrix of scores is kept, even for d_bias. */
    const uint64_t tokens = 1 << 18;
    EXPECT(workspace_bytes(k, 1, tokens, tokens, 0) < tokens * tokens * k.kv_heads * k.group);
    k.biased = false; /* no memory holds a bias for the sizes below */
    k.list_block = 0; /* and lists grow with the square */
    /* Four times the tokens take about four times the memory, and not sixteen. Both sizes are past the
     * step at which long sums begin to go through fp32. */
    EXPECT(workspace_bytes(k, 1, 1 << 22, 1 << 22, 0) <= 5 * workspace_bytes(k, 1, 1 << 20, 1 << 20, 0));
}

void backward_promise_cases(void) {
    same_bits_cases();
    overflow_cases(FOVEA_BF16);
    overflow_cases(FOVEA_F16);
    overflow_cases(FOVEA_F32);
    for (int only = 1; only < WANT_D_SINKS * 2; only++)
        CASE ("backward/promises/subset/%02d", only)
            CHECK_BACKWARD(.batch = 2, .heads = 2, .kv_heads = 1, .queries = {.lengths = LENGTHS(70, 3)},
                           .keys = {.lengths = LENGTHS(20, 150)},
                           .bias = {only & WANT_D_BIAS ? FOVEA_BF16 : 0, .broadcast = OVER_BATCH},
                           .sinks = true, .gradients = {only});
    for (int broadcast = 0; broadcast < OVER_KEYS * 2; broadcast++)
        CASE ("backward/promises/d-bias/%02d", broadcast)
            CHECK_BACKWARD(.batch = 2, .heads = 4, .kv_heads = 2, .queries = {70}, .keys = {140},
                           .flags = broadcast % 3 ? 0 : FOVEA_CAUSAL,
                           .bias = {FOVEA_F32, .broadcast = broadcast}, .gradients = {.d_lse = true});
    const char *rules[HIDING_RULES] = {"window", "chunk", "ranges", "mask"};
    for (hiding_rule rule = BY_WINDOW; rule < HIDING_RULES; rule++)
        for (int dim = 64; dim <= 256; dim *= 4)
            CASE ("backward/promises/hidden-blocks/%s/%d", rules[rule], dim) hidden_blocks(rule, dim);
    for (int axis = 0; axis < 6; axis++)
        CASE ("backward/promises/empty-axis/%d", axis) empty_axis(axis);
    const int32_t wrong_values[] = {-1, 5000, INT32_MIN};
    for (int i = 0; i < 4 * COUNT_OF(wrong_values); i++)
        CASE ("backward/promises/wrong-contents/%02d", i) wrong_contents(i % 4, wrong_values[i / 4]);
    for (int i = 0; i < 48; i++)
        CASE ("backward/promises/workspace/%02d", i) workspace_is_bounded();
}
