/* refusals/: a mistake gives the right status, a message that names it, and no write. */
#include <math.h>

#include "cases/cases.h"
#include "harness/samples.h"

/* Applies the statements to `a`, a valid call of `operation`. */
#define REFUSED_AS(status, operation, name, words, ...)       \
    CASE ("refusals/" #operation "/" name) {                  \
        fovea_##operation##_args a = sample_##operation();    \
        __VA_ARGS__;                                          \
        expect_refusal(fovea_##operation(&a), status, words); \
        expect_nothing_written();                             \
    }
#define REFUSED(...) REFUSED_AS(FOVEA_INVALID_ARGUMENT, __VA_ARGS__)

/* Some device memory, described as the caller likes. */
static fovea_tensor tensor_at(const fovea_tensor *memory, int dtype, int64_t queries, int64_t heads,
                              int64_t channels) {
    return fovea_contiguous(memory->data, dtype, 2, queries, heads, channels);
}

static void tensor_refusals(void) {
    REFUSED(attention, "no-size", "size is 0", a.size = 0);
    REFUSED(attention, "no-q", "q is required", a.q = (fovea_tensor){0});
    REFUSED(attention, "null-data", "v.data is null", a.v.data = NULL);
    REFUSED(attention, "forgotten-dtype", "lse", a.lse.dtype = 0);
    REFUSED(attention, "unknown-dtype", "k.dtype is 77", a.k.dtype = 77);
    REFUSED(attention, "mixed-types", "k.dtype is f16", a.k.dtype = FOVEA_F16);
    REFUSED(attention, "lse-type", "lse.dtype is bf16", a.lse.dtype = FOVEA_BF16);
    REFUSED(attention, "odd-address", "q.data", a.q.data = (char *)a.q.data + 1);
    REFUSED(attention, "negative-size", "q.shape[1] is -5", a.q.shape[1] = -5);
    REFUSED(attention, "huge-size", "k.shape[1]", a.k.shape[1] = a.v.shape[1] = 1LL << 40);
    REFUSED(attention, "huge-stride", "k.stride[1]", a.k.stride[1] = INT64_MAX / 2);
    REFUSED(attention, "uneven-groups", "multiple", a.q.shape[2] = a.out.shape[2] = a.lse.shape[2] = 3);
    REFUSED(attention, "other-dim", "k.shape[3] is 32", a.k.shape[3] = 32);
    REFUSED(attention, "other-keys", "v.shape[1] is 39", a.v.shape[1] = 39);
    REFUSED(attention, "other-batch", "k.shape[0] is 1", a.k.shape[0] = a.v.shape[0] = 1);
    REFUSED(attention, "short-out", "out.shape[1] is 4", a.out.shape[1] = 4);
    REFUSED(attention, "out-overlaps-itself", "out.stride", a.out.stride[2] = 32);
    REFUSED(attention, "out-is-q", "overlaps q", a.out = a.q);
    REFUSED(attention, "blocked-bf16", "q.layout", a.q.layout = FOVEA_BLOCKED_32);
    REFUSED(attention, "scaled-bf16", "k.scale", a.k.scale.value = 2);
    REFUSED(attention, "reserved", "v.reserved", a.v.reserved[1] = 1);
    REFUSED_AS(FOVEA_UNSUPPORTED, attention, "wide-head", "2048", a.q.shape[3] = a.k.shape[3] = 2048,
               a.q.stride[3] = a.k.stride[3] = 0);
}

static void option_refusals(void) {
    REFUSED(attention, "unknown-flag", "flags", a.flags |= 1u << 30);
    REFUSED(attention, "rotary-flag", "FOVEA_ROTARY_INTERLEAVED", a.flags |= FOVEA_ROTARY_INTERLEAVED);
    REFUSED(attention, "negative-window", "window_left is -1", a.window_left = -1);
    REFUSED(attention, "negative-chunk", "chunk is -8", a.chunk = -8);
    REFUSED(attention, "nan-scale", "scale is", a.scale = NAN);
    REFUSED(attention, "negative-softcap", "softcap is -1", a.softcap = -1);
    REFUSED(attention, "negative-out-scale", "out_scale.value", a.out_scale.value = -1);
    REFUSED(attention, "large-dropout", "dropout_p is 1.5", a.dropout_p = 1.5);
    REFUSED(attention, "nan-dropout", "dropout_p is", a.dropout_p = NAN);
    REFUSED(attention, "odd-dropout-state", "dropout_state",
            a.dropout_state = (uint64_t *)(a.kv_seqs.lengths + 1));
    REFUSED(attention, "many-splits", "splits is 257", a.splits = 257);
    REFUSED(attention, "tree-without-mask", "FOVEA_TREE_MASK", a.flags |= FOVEA_TREE_MASK);
    REFUSED(attention, "float-mask", "mask.dtype", a.mask = tensor_at(&a.k, FOVEA_BF16, 5, 1, 40));
    REFUSED(attention, "mask-heads", "mask.shape[2] is 3", a.mask = tensor_at(&a.k, FOVEA_BOOL, 5, 3, 40));
    REFUSED(attention, "narrow-bias", "bias.shape[3] is 39", a.kv_seqs.lengths = NULL,
            a.bias = tensor_at(&a.k, FOVEA_BF16, 5, 1, 39));
    REFUSED(attention, "ranges-by-head", "row_ends.shape[2]",
            a.row_ends = tensor_at(&a.k, FOVEA_I32, 5, 4, 1));
    REFUSED(attention, "scale-block", "k.scale.block is 48", a.k.dtype = a.v.dtype = FOVEA_E4M3,
            a.k.scale = (fovea_scale){.data = a.q.data, .block = 48});
    REFUSED(attention, "query-slots", "q_seqs.slots", a.q_seqs.slots = a.kv_seqs.lengths);
    REFUSED(attention, "packed-without-batch", "batch is 0", a.q_seqs.offsets = a.kv_seqs.lengths);
    REFUSED(attention, "packed-pages", "kv_seqs.offsets", a.kv_seqs.offsets = a.kv_seqs.lengths,
            a.kv_seqs.pages = (fovea_page_table){.k = a.kv_seqs.lengths, .rows = 2, .columns = 1});
    REFUSED(attention, "short-page-table", "kv_seqs.pages.rows is 1",
            a.kv_seqs.pages = (fovea_page_table){.k = a.kv_seqs.lengths, .rows = 1, .columns = 1});
}

/* Attention's refusal comes before the append's first write. */
static void refused_chain(bool short_workspace) {
    fovea_attention_args a = sample_attention();
    fovea_append_args append = sample_append();
    append.on.device = 0;
    a.append = &append;
    a.splits = short_workspace ? 2 : -1;
    if (short_workspace) {
        a.q.dtype = a.k.dtype = a.v.dtype = FOVEA_F16; /* Turing serves BF16 without a workspace */
        fovea_plan plan = {.size = sizeof plan};
        if (!EXPECT_OK(fovea_attention_plan(&a, &plan)) || !EXPECT(plan.workspace_bytes > 0)) return;
        a.on.workspace = on_device(new_workspace(plan.workspace_bytes));
        a.on.workspace_bytes = 1;
        upload_arrays();
    }
    const char *words = short_workspace ? "workspace" : "splits";
    expect_refusal(fovea_attention(&a), FOVEA_INVALID_ARGUMENT, words);
    a.append = NULL;
    expect_refusal(fovea_attention(&a), FOVEA_INVALID_ARGUMENT, words);
    expect_nothing_written();
}

static void executor_refusals(void) {
    REFUSED(attention, "negative-device", "on.device is -1", a.on.device = -1);
    REFUSED_AS(FOVEA_NO_DEVICE, attention, "absent-device", "", a.on.device = fovea_device_count());
    REFUSED(attention, "negative-threads", "on.threads is -2", a.on.threads = -2);
    REFUSED(attention, "null-workspace", "on.workspace", a.on.workspace_bytes = 1 << 20);
    REFUSED(attention, "odd-workspace", "on.workspace", a.on.workspace = (char *)a.out.data + 8);
    CASE ("refusals/attention/short-workspace") refused_chain(true);
    CASE ("refusals/attention/after-append") refused_chain(false);
    CASE ("refusals/null-arguments") {
        fovea_plan plan = {.size = sizeof plan};
        fovea_attention_args a = sample_attention();
        expect_refusal(fovea_attention(NULL), FOVEA_INVALID_ARGUMENT, "null");
        expect_refusal(fovea_attention_plan(NULL, &plan), FOVEA_INVALID_ARGUMENT, "null");
        expect_refusal(fovea_attention_plan(&a, NULL), FOVEA_INVALID_ARGUMENT, "null");
        expect_refusal(fovea_append(NULL), FOVEA_INVALID_ARGUMENT, "null");
        expect_refusal(fovea_merge(NULL), FOVEA_INVALID_ARGUMENT, "null");
        expect_refusal(fovea_quantize(NULL), FOVEA_INVALID_ARGUMENT, "null");
        expect_refusal(fovea_device_describe(settings.device, NULL), FOVEA_INVALID_ARGUMENT, "null");
        expect_refusal(fovea_allocate(settings.device, 16, NULL), FOVEA_INVALID_ARGUMENT, "null");
        expect_refusal(fovea_copy(settings.device, NULL, a.q.data, 16), FOVEA_INVALID_ARGUMENT, "null");
        expect_refusal(fovea_alibi_slopes(4, NULL), FOVEA_INVALID_ARGUMENT, "null");
    }
}

static void other_refusals(void) {
    REFUSED(append, "nowhere", "cache_seqs.lengths", a.cache_seqs.lengths = NULL);
    REFUSED(append, "two-places", "destinations", a.destinations = a.k.data);
    REFUSED(append, "no-v-cache", "v_cache", a.v_cache = (fovea_tensor){0});
    REFUSED(append, "cache-type", "k_cache.dtype is f16", a.k_cache.dtype = FOVEA_F16);
    REFUSED(append, "cache-heads", "k_cache.shape[2] is 1", a.k_cache.shape[2] = 1);
    REFUSED(append, "no-sin", "sin", a.sin = (fovea_tensor){0});
    REFUSED(append, "many-pairs", "cos.shape[3] is 33", a.cos.shape[3] = a.sin.shape[3] = 33);
    REFUSED(append, "short-table", "cos and sin", a.flags = FOVEA_CHECK,
            a.cos.shape[1] = a.sin.shape[1] = 39);
    REFUSED(append, "scaled-table", "cos.scale", a.cos.dtype = FOVEA_E4M3; a.cos.scale.value = 2);
    REFUSED(append, "narrower-q-out", "q_out.dtype is e4m3", a.q = a.k; a.q_out = a.v_cache;
            a.q_out.shape[1] = a.k.shape[1]; a.q_out.dtype = FOVEA_E4M3; a.v = a.v_cache = (fovea_tensor){0});
    REFUSED(append, "smoothed-latent", "v is absent", a.flags = FOVEA_HADAMARD;
            a.v = a.v_cache = (fovea_tensor){0});
    REFUSED(append, "mean-of-each-token", "k_mean.shape[1]", a.k_mean = a.v);
    REFUSED(append, "causal", "FOVEA_CAUSAL", a.flags = FOVEA_CAUSAL);

    REFUSED(merge, "no-groups", "part_groups is 0", a.part_groups = 0);
    REFUSED(merge, "many-groups", "part_groups is 17", a.part_groups = 17);
    REFUSED(merge, "null-parts", "parts is null", a.parts = NULL);
    REFUSED(merge, "other-shape", "parts[1].out.shape[3]", ((fovea_parts *)a.parts)[1].out.shape[3] = 32);
    REFUSED(merge, "no-lse", "parts[0].lse", ((fovea_parts *)a.parts)->lse = (fovea_tensor){0});
    REFUSED(merge, "8-bit", "out.dtype is i8", a.out.dtype = FOVEA_I8);

    REFUSED(quantize, "no-output", "q_out", a.q_out = (fovea_tensor){0});
    REFUSED(quantize, "wide-output", "q_out.dtype is f16", a.q_out.dtype = FOVEA_F16);
    REFUSED(quantize, "other-shape", "k_out.shape[1] is 39", a.k_out.shape[1] = 39);
    REFUSED(quantize, "scale-block", "k_out.scale.block is 20", a.k_out.scale.block = 20);
    REFUSED(quantize, "mean-without-k", "k_mean", a.k = a.k_out = (fovea_tensor){0});
    REFUSED(quantize, "slots", "kv_seqs.slots", a.kv_seqs.slots = a.q.data);
}

/* Applies the statements to `b`, a valid backward call, and to `a`, its forward call. */
#define BACKWARD_REFUSED(status, name, words, ...)                           \
    CASE ("refusals/backward/" name) {                                       \
        fovea_backward_args b = sample_backward();                           \
        fovea_attention_args a = *b.forward;                                 \
        b.forward = &a;                                                      \
        __VA_ARGS__;                                                         \
        expect_refusal(fovea_attention_backward(&b), FOVEA_##status, words); \
        expect_nothing_written();                                            \
    }

static void backward_refusals(void) {
    BACKWARD_REFUSED(INVALID_ARGUMENT, "no-forward", "forward is null", b.forward = NULL);
    BACKWARD_REFUSED(INVALID_ARGUMENT, "wrong-forward", "forward: chunk is -8", a.chunk = -8);
    BACKWARD_REFUSED(INVALID_ARGUMENT, "forward-flag", "FOVEA_CAUSAL", b.flags = FOVEA_CAUSAL);
    BACKWARD_REFUSED(INVALID_ARGUMENT, "other-device", "forward->on.device", a.on.device++);
    BACKWARD_REFUSED(INVALID_ARGUMENT, "no-lse", "lse is absent", a.lse = (fovea_tensor){0});
    BACKWARD_REFUSED(INVALID_ARGUMENT, "no-d-out", "d_out is required", b.d_out = (fovea_tensor){0});
    BACKWARD_REFUSED(INVALID_ARGUMENT, "d-out-type", "d_out.dtype is f16", b.d_out.dtype = FOVEA_F16);
    BACKWARD_REFUSED(INVALID_ARGUMENT, "dq-type", "dq.dtype is f16", b.dq.dtype = FOVEA_F16);
    BACKWARD_REFUSED(INVALID_ARGUMENT, "short-dk", "dk.shape[1] is 39", b.dk.shape[1] = 39);
    BACKWARD_REFUSED(INVALID_ARGUMENT, "broadcast-dv", "dv.stride[0]", b.dv.stride[0] = 0);
    BACKWARD_REFUSED(INVALID_ARGUMENT, "dq-is-q", "dq overlaps q", b.dq = a.q);
    BACKWARD_REFUSED(INVALID_ARGUMENT, "dk-is-dv", "dk overlaps dv", b.dk = b.dv);
    BACKWARD_REFUSED(INVALID_ARGUMENT, "d-bias-alone", "no bias", b.d_bias = b.dq, b.dq = (fovea_tensor){0});
    BACKWARD_REFUSED(INVALID_ARGUMENT, "d-sinks-alone", "no sinks", b.d_sinks = b.dq.data);
    BACKWARD_REFUSED(INVALID_ARGUMENT, "short-workspace", "workspace", b.on.workspace = b.dq.data,
                     b.on.workspace_bytes = 1);
    BACKWARD_REFUSED(UNSUPPORTED, "8-bit-q", "8-bit q", a.q.dtype = a.k.dtype = a.v.dtype = FOVEA_E4M3);
    BACKWARD_REFUSED(UNSUPPORTED, "8-bit-cache", "8-bit k", a.k.dtype = a.v.dtype = FOVEA_E4M3);
    BACKWARD_REFUSED(UNSUPPORTED, "8-bit-out", "8-bit out", a.out.dtype = FOVEA_I8);
    BACKWARD_REFUSED(UNSUPPORTED, "pages", "pages",
                     a.kv_seqs.pages = (fovea_page_table){.k = a.kv_seqs.lengths, .rows = 2, .columns = 1});
    BACKWARD_REFUSED(UNSUPPORTED, "slots", "slots", a.kv_seqs.slots = a.kv_seqs.lengths);
    BACKWARD_REFUSED(UNSUPPORTED, "q-v", "q_v", a.q_v = a.q);
    BACKWARD_REFUSED(UNSUPPORTED, "out-scale", "out_scale", a.out_scale.value = 2);
    BACKWARD_REFUSED(UNSUPPORTED, "append", "append", fovea_append_args append = sample_append();
                     a.append = &append);
}

void refusal_cases(void) {
    /* Or the others could be refused for a reason that they share. */
    CASE ("refusals/samples-are-valid") {
        fovea_attention_args attention = sample_attention();
        fovea_append_args append = sample_append();
        fovea_merge_args merge = sample_merge();
        fovea_quantize_args quantize = sample_quantize();
        EXPECT_OK(fovea_attention(&attention));
        EXPECT_OK(fovea_append(&append));
        EXPECT_OK(fovea_merge(&merge));
        EXPECT_OK(fovea_quantize(&quantize));
        download_arrays();
    }
    tensor_refusals();
    option_refusals();
    executor_refusals();
    other_refusals();
    backward_refusals();
}
