/* The rules of fovea_attention's arguments. */
#include "core/rules/sequence.h"
#include "core/validate/arguments.h"
#include "core/validate/lists.h"
#include "core/validate/validate.h"

enum {
    BACKEND_FLAGS = FOVEA_TOP_LEFT | FOVEA_TREE_MASK | FOVEA_KEEP_PADDING | FOVEA_BATCH_INVARIANT |
                    FOVEA_PORTABLE | FOVEA_EXACT_EXP | FOVEA_LSE_WITHOUT_SINK,
    RESOLVED_FLAGS = FOVEA_CHECK | FOVEA_CAUSAL | FOVEA_HAS_SCALE | FOVEA_HAS_WINDOW_LEFT |
                     FOVEA_HAS_WINDOW_RIGHT | FOVEA_WHOLE_CACHE
};

/* The tensors that a problem does not keep as views. */
typedef struct {
    fv_view entries, counts;
} list_views;

static fovea_status read_tensors(const fovea_attention_args *args, bool planning, fv_attention *a,
                                 list_views *lists) {
    const fv_operand operands[] = {
        {"out", &args->out, &a->out, TYPES_NUMERIC, OUTPUT, NULL},
        {"lse", &args->lse, &a->lse, TYPE(FOVEA_F32), OUTPUT | OPTIONAL, NULL},
        {"row_max", &args->row_max, &a->row_max, TYPE(FOVEA_F32), OUTPUT | OPTIONAL, NULL},
        {"q", &args->q, &a->q, TYPES_NUMERIC, INPUT, NULL},
        {"k", &args->k, &a->k, TYPES_CACHE, INPUT, NULL},
        {"v", &args->v, &a->v, TYPES_CACHE, INPUT, NULL},
        {"k_row_scales", &args->k_row_scales, &a->k_row_scales, TYPES_ROW_SCALE, OPTIONAL, NULL},
        {"v_row_scales", &args->v_row_scales, &a->v_row_scales, TYPES_ROW_SCALE, OPTIONAL, NULL},
        {"q_v", &args->q_v, &a->q_v, TYPES_WIDE, OPTIONAL, NULL},
        {"row_starts", &args->row_starts, &a->row_starts, TYPE(FOVEA_I32), OPTIONAL, NULL},
        {"row_ends", &args->row_ends, &a->row_ends, TYPE(FOVEA_I32), OPTIONAL, NULL},
        {"mask", &args->mask, &a->mask, TYPE(FOVEA_BOOL) | TYPE(FOVEA_BIT), OPTIONAL, NULL},
        {"bias", &args->bias, &a->bias, TYPES_WIDE, OPTIONAL, NULL},
        {"alibi_slopes", &args->alibi_slopes, &a->alibi_slopes, TYPE(FOVEA_F32), OPTIONAL, NULL},
        {"key_lists.entries", &args->key_lists.entries, &lists->entries, TYPE(FOVEA_I32), OPTIONAL, NULL},
        {"key_lists.counts", &args->key_lists.counts, &lists->counts, TYPE(FOVEA_I32), OPTIONAL, NULL}};
    return fv_read_operands(operands, COUNT_OF(operands), planning);
}

static const char *type_name(const fv_view *view) {
    return fovea_dtype_name((fovea_dtype)view->dtype);
}

/* Whether a call does without FEATURE_SCALED_CACHE. */
static bool has_simple_cache(const fv_attention *a) {
    bool same_qk = a->q.dtype == a->k.dtype, same_kv = a->k.dtype == a->v.dtype;
    bool integer = same_qk && a->q.dtype == FOVEA_I8 && has_type(&a->v, TYPES_8_BIT);
    bool fp8_cache = same_kv && has_type(&a->q, TYPES_16_BIT) && has_type(&a->k, TYPES_FP8);
    return ((same_qk && same_kv) || integer || fp8_cache) && !a->k_row_scales.dtype && !a->v_row_scales.dtype;
}

static fovea_status check_types(const fv_attention *a) {
    bool wide = has_type(&a->q, TYPES_WIDE);
    REQUIRE(wide || !(a->k_row_scales.dtype || a->v_row_scales.dtype),
            "q.dtype is %s; with k_row_scales or v_row_scales it must have 16 or 32 bits", type_name(&a->q));
    REQUIRE(
        has_simple_cache(a) ||
            (wide && can_cache(a->k.dtype, a->q.dtype) && can_cache(a->v.dtype, a->q.dtype)),
        "q.dtype is %s, k.dtype is %s and v.dtype is %s; they must share a type, or be i8, i8 and any 8-bit "
        "type, or k and v must each have the type of a 16-bit or 32-bit q or a narrower one",
        type_name(&a->q), type_name(&a->k), type_name(&a->v));
    REQUIRE(!a->q_v.dtype || a->q_v.dtype == a->q.dtype,
            "q_v.dtype is %s and q.dtype is %s; they must share a type of 16 or 32 bits", type_name(&a->q_v),
            type_name(&a->q));
    return FOVEA_OK;
}

static fovea_status read_sizes(fv_attention *a) {
    a->heads = a->q.shape[HEAD];
    a->kv_heads = a->k.shape[HEAD];
    a->dim = a->q.shape[CHANNEL];
    a->dim_v = a->v.shape[CHANNEL];
    a->group = a->kv_heads ? a->heads / a->kv_heads : 0;
    REQUIRE(a->group * a->kv_heads == a->heads,
            "q.shape[2] is %d and k.shape[2] is %d; the query heads must be a multiple of the KV heads",
            a->heads, a->kv_heads);
    TRY(fv_check_shape("k", &a->k, rows_of(&a->k, a->dim, "[batch, keys, kv_heads, dim], with q's dim")));
    TRY(fv_check_shape("v", &a->v, rows_of(&a->k, a->dim_v, "[batch, keys, kv_heads, dim_v], as in k")));
    TRY(fv_check_shape("out", &a->out,
                       rows_of(&a->q, a->dim_v, "[batch, queries, heads, dim_v], as in q and v")));
    fv_shape_rule per_row = rows_of(&a->q, 1, "[batch, queries, heads, 1]");
    TRY(fv_check_shape("lse", &a->lse, per_row));
    TRY(fv_check_shape("row_max", &a->row_max, per_row));
    if (a->dim <= MAX_DIM && a->dim_v <= MAX_DIM) return FOVEA_OK;
    return fv_fail(FOVEA_UNSUPPORTED, "q.shape[3] is %d and v.shape[3] is %d; a head's dim is at most %d",
                   a->dim, a->dim_v, MAX_DIM);
}

static fovea_status read_sequences(const fovea_attention_args *args, bool planning, fv_attention *a) {
    TRY(fv_read_batch(args->batch, "q", &a->q, args->q_seqs.offsets, &a->batch));
    fv_sequences_rule queries = {"q_seqs", "q", &a->q, a->batch, 0, planning};
    fv_sequences_rule keys = {"kv_seqs", "k", &a->k, a->batch, TAKES_STARTS | TAKES_CACHE, planning};
    TRY(fv_read_sequences(&args->q_seqs, queries, &a->q_seqs));
    if (args->flags & FOVEA_WHOLE_CACHE) return fv_read_whole_cache(&args->kv_seqs, a);
    return fv_read_sequences(&args->kv_seqs, keys, &a->kv_seqs);
}

static fovea_status read_window_side(const char *name, int64_t given, bool flagged, int32_t *side) {
    REQUIRE(given >= 0, "%s is %" PRId64 "; it must not be negative (leave it unset for no bound)", name,
            given);
    *side = given || flagged ? (int32_t)min_i64(given, MAX_EXTENT) : MAX_EXTENT;
    return FOVEA_OK;
}

/* Lowers `*limit` to the columns of a mask or bias, which stand for the tokens of `seqs`. */
static fovea_status read_columns(const char *name, const fv_view *view, const fv_attention *a,
                                 const fv_sequences *seqs, int32_t *limit) {
    if (!view->dtype) return FOVEA_OK;
    fv_shape_rule rule = rows_of(&a->q, ANY_SIZE, "[batch, queries, heads, keys]");
    rule.broadcast = true;
    TRY(fv_check_shape(name, view, rule));
    int32_t columns = view->shape[CHANNEL];
    if (columns == 1) return FOVEA_OK;
    REQUIRE(!lengths_are_static(seqs) || columns >= seqs->capacity,
            "%s.shape[3] is %d; it must be 1 or cover the %d keys that it applies to", name, columns,
            seqs->capacity);
    *limit = min_i32(*limit, columns);
    return FOVEA_OK;
}

static fovea_status read_visibility(const fovea_attention_args *args, fv_attention *a) {
    TRY(read_window_side("window_left", args->window_left, args->flags & FOVEA_HAS_WINDOW_LEFT,
                         &a->window_left));
    TRY(read_window_side("window_right", args->window_right, args->flags & FOVEA_HAS_WINDOW_RIGHT,
                         &a->window_right));
    if (args->flags & FOVEA_CAUSAL) a->window_right = 0;
    REQUIRE(args->chunk >= 0, "chunk is %" PRId64 "; it must not be negative", args->chunk);
    a->chunk = (int32_t)min_i64(args->chunk, MAX_EXTENT);

    fv_shape_rule per_query = {{a->q.shape[BATCH], a->q.shape[TOKEN], 1, 1}, "[batch, queries, 1, 1]", true};
    TRY(fv_check_shape("row_starts", &a->row_starts, per_query));
    TRY(fv_check_shape("row_ends", &a->row_ends, per_query));

    a->key_limit = a->tree_limit = MAX_EXTENT;
    TRY(read_columns("bias", &a->bias, a, &a->kv_seqs, &a->key_limit));
    if (!(args->flags & FOVEA_TREE_MASK))
        return read_columns("mask", &a->mask, a, &a->kv_seqs, &a->key_limit);
    REQUIRE(a->mask.dtype, "flags has FOVEA_TREE_MASK, but mask is absent");
    return read_columns("mask", &a->mask, a, &a->q_seqs, &a->tree_limit);
}

static fovea_status read_scores(const fovea_attention_args *args, bool planning, fv_attention *a) {
    REQUIRE(isfinite(args->scale), "scale is %g; it must be finite", (double)args->scale);
    REQUIRE(isfinite(args->softcap) && args->softcap >= 0,
            "softcap is %g; it must be finite and not negative", (double)args->softcap);
    int32_t channels = max_i32(a->dim + (a->q_v.dtype ? a->dim_v : 0), 1);
    a->scale = args->scale != 0 || args->flags & FOVEA_HAS_SCALE ? args->scale : (float)(1 / sqrt(channels));
    a->softcap = args->softcap;
    a->sinks = args->sinks;
    TRY(fv_check_aligned("", "sinks", args->sinks, sizeof(float), planning));
    fv_shape_rule per_head = {{a->batch, 1, a->heads, 1}, "[sequences, 1, heads, 1]", true};
    TRY(fv_check_shape("alibi_slopes", &a->alibi_slopes, per_head));
    if (!a->q_v.dtype) return FOVEA_OK;

    /* Back ends load q_v as they load q, so a broadcast axis becomes a full one of stride 0. */
    fv_shape_rule like_out = rows_of(&a->q, a->dim_v, "[batch, queries, heads, dim_v]");
    like_out.broadcast = true;
    TRY(fv_check_shape("q_v", &a->q_v, like_out));
    for (int axis = BATCH; axis <= CHANNEL; axis++) a->q_v.shape[axis] = like_out.size[axis];
    return FOVEA_OK;
}

static fovea_status read_scales(const fovea_attention_args *args, bool planning, fv_attention *a) {
    fv_scale_rule queries = {a->batch, a->heads, &a->q_seqs, 1, false, planning};
    fv_scale_rule keys = {a->batch, a->kv_heads, &a->kv_seqs, KV_BLOCK_MULTIPLE, false, planning};
    TRY(fv_read_scale("q.scale", &args->q.scale, queries, &a->q_scale));
    TRY(fv_read_scale("k.scale", &args->k.scale, keys, &a->k_scale));
    TRY(fv_read_scale("v.scale", &args->v.scale, keys, &a->v_scale));
    TRY(fv_check_row_scales("k_row_scales", &args->k_row_scales, &a->k_row_scales, &a->k, false));
    TRY(fv_check_row_scales("v_row_scales", &args->v_row_scales, &a->v_row_scales, &a->v, false));
    TRY(fv_read_scale("out_scale", &args->out_scale, queries, &a->out_scale));

    /* The result is out's real value, so what is stored is the result over out's own scale. */
    float stored = 1;
    TRY(fv_read_factor("out.scale", &args->out.scale, "give the reciprocals as out_scale", &stored));
    a->out_scale.value /= stored;
    return FOVEA_OK;
}

static fovea_status read_dropout(const fovea_attention_args *args, bool planning, fv_attention *a) {
    double p = args->dropout_p;
    REQUIRE(p >= 0 && p <= 1, "dropout_p is %g; it must be in [0, 1]", p);
    a->dropout = (fv_dropout){.state = args->dropout_state,
                              .seed = args->dropout_seed,
                              .offset = args->dropout_offset,
                              .threshold = (uint32_t)(p * UINT32_MAX),
                              .gain = p < 1 ? (float)(1 / (1 - p)) : 0};
    return fv_check_aligned("", "dropout_state", args->dropout_state, sizeof(uint64_t), planning);
}

/* A fast kernel multiplies its products by scale / softcap, which has to be a normal fp32 number. */
static bool cap_is_extreme(const fv_attention *a) {
    const double least = 0x1p-120, most = 0x1p120;
    double cap = a->softcap, ratio = fabs((double)a->scale) / cap;
    return cap < least || cap > most || ratio > most || (ratio != 0 && ratio < least);
}

static uint32_t find_features(const fovea_attention_args *args, const fv_attention *a) {
    uint32_t features = 0;
    if (a->window_left != MAX_EXTENT) features |= FEATURE_WINDOW_LEFT;
    if (a->window_right != MAX_EXTENT) features |= FEATURE_WINDOW_RIGHT;
    if (a->chunk) features |= FEATURE_CHUNK;
    if (a->row_starts.dtype || a->row_ends.dtype) features |= FEATURE_ROW_RANGES;
    if (a->mask.dtype) features |= a->flags & FOVEA_TREE_MASK ? FEATURE_TREE_MASK : FEATURE_MASK;
    if (a->lists.query_block)
        features |= a->lists.query_block > 1 ? FEATURE_BLOCK_LISTS : FEATURE_QUERY_LISTS;

    if (a->softcap > 0) features |= FEATURE_SOFTCAP;
    if (a->softcap > 0 && cap_is_extreme(a)) features |= FEATURE_EXTREME_CAP;
    if (a->alibi_slopes.dtype) features |= FEATURE_ALIBI;
    if (a->bias.dtype) features |= FEATURE_BIAS;
    if (!unit_is_safe(a->scale)) features |= FEATURE_ODD_SCALE;

    if (a->lse.dtype) features |= FEATURE_LSE;
    if (a->row_max.dtype) features |= FEATURE_ROW_MAX;
    if (a->sinks) features |= FEATURE_SINKS;
    if (a->out_scale.data) features |= FEATURE_OUT_SCALES;

    if (a->kv_seqs.k_pages) features |= FEATURE_PAGES;
    if (a->q_v.dtype) features |= FEATURE_LATENT;
    if (!has_simple_cache(a)) features |= FEATURE_SCALED_CACHE;
    if (args->flags & FOVEA_WHOLE_CACHE) features |= FEATURE_WHOLE_CACHE;
    if (args->second_cache) features |= FEATURE_SECOND_CACHE;
    if (a->dropout.threshold) features |= FEATURE_DROPOUT;
    return features;
}

fovea_status fv_validate_attention(const fovea_attention_args *args, bool planning, fv_attention *problem) {
    TRY(fv_check_flags("fovea_attention", args->flags, BACKEND_FLAGS | RESOLVED_FLAGS));
    TRY(fv_check_executor(&args->on, planning));
    REQUIRE(args->splits >= 0 && args->splits <= MAX_SPLITS, "splits is %" PRId64 "; it must be in [0, %d]",
            args->splits, MAX_SPLITS);
    problem->flags = args->flags & BACKEND_FLAGS;
    problem->splits = (int32_t)args->splits;

    list_views lists;
    TRY(read_tensors(args, planning, problem, &lists));
    TRY(check_types(problem));
    TRY(read_sizes(problem));
    TRY(read_sequences(args, planning, problem));
    TRY(read_visibility(args, problem));
    TRY(fv_read_lists(&args->key_lists, &lists.entries, &lists.counts, problem));
    TRY(read_scores(args, planning, problem));
    TRY(read_scales(args, planning, problem));
    TRY(read_dropout(args, planning, problem));
    problem->features = find_features(args, problem);
    return args->flags & FOVEA_WHOLE_CACHE ? fv_check_whole_cache(problem) : FOVEA_OK;
}

fovea_status fv_validate_second_cache(const fovea_attention_args *args, const fv_attention *first,
                                      const fovea_second_cache *cache, bool planning, fv_attention *second) {
    const uint32_t shared_flags = FOVEA_HAS_SCALE | (BACKEND_FLAGS & ~(FOVEA_TOP_LEFT | FOVEA_TREE_MASK));
    TRY(fv_check_flags("a second cache", cache->flags, FOVEA_WHOLE_CACHE));
    if (first->features & FEATURE_DROPOUT) return fv_fail(FOVEA_UNSUPPORTED, "it excludes dropout");
    REQUIRE(!cache->k.dtype || cache->k.shape[HEAD] == first->kv_heads,
            "k.shape[2] is %" PRId64 "; it must be the first cache's %d KV heads", cache->k.shape[HEAD],
            first->kv_heads);
    REQUIRE(!cache->v.dtype || cache->v.shape[CHANNEL] == first->dim_v,
            "v.shape[3] is %" PRId64 "; it must be the first cache's %d channels", cache->v.shape[CHANNEL],
            first->dim_v);
    fovea_attention_args alone = {.flags = (args->flags & shared_flags) | cache->flags,
                                  .q = args->q,
                                  .k = cache->k,
                                  .v = cache->v,
                                  .out = args->out,
                                  .lse = args->lse,
                                  .row_max = args->row_max,
                                  .batch = args->batch,
                                  .q_seqs = args->q_seqs,
                                  .kv_seqs = cache->kv_seqs,
                                  .scale = args->scale,
                                  .softcap = args->softcap,
                                  .q_v = args->q_v,
                                  .out_scale = args->out_scale,
                                  .splits = args->splits,
                                  .k_row_scales = cache->k_row_scales,
                                  .v_row_scales = cache->v_row_scales,
                                  .key_lists = cache->key_lists};
    return fv_validate_attention(&alone, planning, second);
}
