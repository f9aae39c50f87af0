#include "attention.h"

#include <stdio.h>
#include <string.h>

#include "mask.h"
#include "tensor.h"

/* The operation's sources; those from MASK on are optional. KEY_ROWS, [keys, batch], gives the row of K and V
 * for each key of each sequence. */
enum { Q, K, V, MASK, SINKS, KEY_ROWS, KNOWN_SOURCES };

/* The start of its op_params. The rest are a least precision and a hint. */
typedef struct {
    float scale;
    float max_bias; /* ALiBi: above 0, each head multiplies the mask by a slope of its own */
    float softcap;
} parameters;

static parameters parameters_of(const struct ggml_tensor *op) {
    parameters p;
    memcpy(&p, op->op_params, sizeof p);
    return p;
}

/* Makes each row of a tensor with one batch entry a page. */
static void rows_to_pages(fovea_tensor *tensor) {
    if (!tensor->dtype) return;
    tensor->shape[0] = tensor->shape[1];
    tensor->stride[0] = tensor->stride[1];
    tensor->shape[1] = 1;
}

static void use_key_rows(fovea_attention_args *args, const struct ggml_tensor *rows) {
    static const int32_t unallocated; /* a plan only notes that there is a table */
    args->kv_seqs.pages = (fovea_page_table){
        .k = rows->data ? rows->data : &unallocated, .rows = rows->ne[1], .columns = rows->ne[0]};
    rows_to_pages(&args->k);
    rows_to_pages(&args->v);
    rows_to_pages(&args->k_row_scales);
    rows_to_pages(&args->v_row_scales);
}

/* The call that reads every tensor as it is. */
static fovea_attention_args describe(const struct ggml_tensor *op) {
    struct ggml_tensor *const *source = op->src;
    fv_ggml_view k = fv_ggml_describe(source[K]), v = fv_ggml_describe(source[V]);
    parameters p = parameters_of(op);
    fovea_attention_args args =
        FOVEA_ATTENTION_ARGS(.flags = FOVEA_HAS_SCALE, .scale = p.scale, .softcap = p.softcap,
                             .q = fv_ggml_describe(source[Q]).elements, .k = k.elements,
                             .k_row_scales = k.scales, .v = v.elements, .v_row_scales = v.scales,
                             .sinks = source[SINKS] ? source[SINKS]->data : NULL,
                             .out = fovea_contiguous(op->data, FOVEA_F32, op->ne[3], op->ne[2], op->ne[1],
                                                     op->ne[0]));
    if (source[MASK]) {
        args.bias = fv_ggml_describe(source[MASK]).elements;
        if (args.bias.shape[1] > args.q.shape[1]) args.bias.shape[1] = args.q.shape[1]; /* padding */
    }
    if (source[KEY_ROWS]) use_key_rows(&args, source[KEY_ROWS]);
    return args;
}

bool fv_ggml_serves(const struct ggml_tensor *op) {
    if (op->op != GGML_OP_FLASH_ATTN_EXT || parameters_of(op).max_bias > 0) return false;
    for (int i = KNOWN_SOURCES; i < GGML_MAX_SRC; i++)
        if (op->src[i]) return false;
    const struct ggml_tensor *mask = op->src[MASK];
    if (op->src[Q]->type != GGML_TYPE_F32 || !ggml_is_contiguous_rows(op->src[Q])) return false;
    if (mask && (mask->type != GGML_TYPE_F16 || !ggml_is_contiguous_rows(mask))) return false;
    fovea_attention_args args = describe(op);
    fovea_plan plan = {.size = sizeof plan};
    return fovea_attention_plan(&args, &plan) == FOVEA_OK;
}

/* ggml's own operation rounds the queries to the type of K too. With all three in bf16, matrix units apply.
 */
static bool round_queries(fovea_tensor *q, fv_scratch *scratch) {
    const int64_t *shape = q->shape, *stride = q->stride;
    ggml_bf16_t *rounded =
        reserve(&scratch->queries, (size_t)(shape[0] * shape[1] * shape[2] * shape[3]) * sizeof *rounded);
    if (!rounded) return false;
    ggml_bf16_t *to = rounded;
    for (int64_t entry = 0; entry < shape[0]; entry++) {
        for (int64_t query = 0; query < shape[1]; query++) {
            const float *from = (const float *)q->data + entry * stride[0] + query * stride[1];
            for (int64_t head = 0; head < shape[2]; head++, to += shape[3])
                ggml_fp32_to_bf16_row(from + head * stride[2], to, shape[3]);
        }
    }
    *q = fovea_contiguous(rounded, FOVEA_BF16, shape[0], shape[1], shape[2], shape[3]);
    return true;
}

/* A negative row is padding, which the mask hides. Fovea wants a page there all the same. */
static bool replace_padding(fovea_page_table *table, fv_scratch *scratch) {
    size_t count = (size_t)(table->rows * table->columns);
    int32_t *pages = reserve(&scratch->pages, count * sizeof *pages);
    if (!pages) return false;
    for (size_t i = 0; i < count; i++) pages[i] = table->k[i] < 0 ? 0 : table->k[i];
    table->k = pages;
    return true;
}

/* The steps that need the arrays' contents. False if memory is short. */
static bool prepare(fovea_attention_args *args, fv_scratch *scratch) {
    bool bf16 = args->k.dtype == FOVEA_BF16 && args->v.dtype == FOVEA_BF16;
    if (bf16 && !round_queries(&args->q, scratch)) return false;
    if (args->kv_seqs.pages.k && !replace_padding(&args->kv_seqs.pages, scratch)) return false;
    return !args->bias.dtype || fv_ggml_simplify_mask(args, scratch);
}

enum ggml_status fv_ggml_attend(const struct ggml_tensor *op, int threads, fv_scratch *scratch) {
    fovea_attention_args args = describe(op);
    args.on.threads = threads;
    bool prepared = prepare(&args, scratch);
    fovea_status status = prepared ? fovea_attention(&args) : FOVEA_OUT_OF_MEMORY;
    if (status == FOVEA_OK) return GGML_STATUS_SUCCESS;
    fprintf(stderr, "Fovea: %s: %s\n", op->name, prepared ? fovea_last_error() : fovea_status_name(status));
    return status == FOVEA_OUT_OF_MEMORY ? GGML_STATUS_ALLOC_FAILED : GGML_STATUS_FAILED;
}
