/* The rules of fovea_append's arguments. */
#include "core/rules/hadamard.h"
#include "core/validate/arguments.h"
#include "core/validate/validate.h"

enum { ROTARY_FLAGS = FOVEA_ROTARY_INTERLEAVED | FOVEA_ROTARY_FIXED_QUERY };

static fovea_status read_tensors(const fovea_append_args *args, bool planning, fv_append *a) {
    /* With a page table each, K and V may draw on one pool. */
    const fv_view *shared_pool = args->cache_seqs.pages.v ? &a->k_cache : NULL;
    const fv_view *shared_scales = shared_pool ? &a->k_row_scales : NULL;
    uint32_t cache = args->cache_seqs.pages.k ? OUTPUT | POOL : OUTPUT;
    const fv_operand operands[] = {
        {"k_cache", &args->k_cache, &a->k_cache, TYPES_CACHE, cache, NULL},
        {"v_cache", &args->v_cache, &a->v_cache, TYPES_CACHE, cache | OPTIONAL, shared_pool},
        {"k_row_scales", &args->k_row_scales, &a->k_row_scales, TYPES_ROW_SCALE, cache | OPTIONAL, NULL},
        {"v_row_scales", &args->v_row_scales, &a->v_row_scales, TYPES_ROW_SCALE, cache | OPTIONAL,
         shared_scales},
        {"q_out", &args->q_out, &a->q_out, TYPES_NUMERIC, OUTPUT | OPTIONAL, NULL},
        {"k", &args->k, &a->k, TYPES_NUMERIC, INPUT, NULL},
        {"v", &args->v, &a->v, TYPES_NUMERIC, OPTIONAL, NULL},
        {"q", &args->q, &a->q, TYPES_NUMERIC, OPTIONAL, &a->q_out},
        {"k_mean", &args->k_mean, &a->k_mean, TYPES_WIDE, OPTIONAL, NULL},
        {"cos", &args->cos, &a->cos, TYPES_WIDE | TYPES_FP8, OPTIONAL, NULL},
        {"sin", &args->sin, &a->sin, TYPES_WIDE | TYPES_FP8, OPTIONAL, NULL}};
    TRY(fv_read_operands(operands, COUNT_OF(operands), planning));
    REQUIRE(!a->v.dtype == !a->v_cache.dtype, "v and v_cache must be given together");
    REQUIRE(!a->q.dtype == !a->q_out.dtype, "q and q_out must be given together");
    REQUIRE(!a->cos.dtype == !a->sin.dtype, "cos and sin must be given together");

    fv_shape_rule k_cache = {{ANY_SIZE, ANY_SIZE, a->k.shape[HEAD], a->k.shape[CHANNEL]},
                             "[entries, rows, kv_heads, dim], as in k",
                             false};
    TRY(fv_check_shape("k_cache", &a->k_cache, k_cache));
    TRY(fv_check_shape("v", &a->v, rows_of(&a->k, ANY_SIZE, "[batch, tokens, kv_heads, dim_v], as in k")));
    return fv_check_shape(
        "v_cache", &a->v_cache,
        rows_of(&a->k_cache, a->v.shape[CHANNEL], "[entries, rows, kv_heads, dim_v], as in k_cache and v"));
}

static fovea_status read_places(const fovea_append_args *args, bool planning, fv_append *a) {
    TRY(fv_read_batch(args->batch, "k", &a->k, args->new_seqs.offsets, &a->batch));
    fv_sequences_rule fresh = {"new_seqs", "k", &a->k, a->batch, 0, planning};
    TRY(fv_read_sequences(&args->new_seqs, fresh, &a->new_seqs));
    TRY(fv_check_aligned("", "destinations", args->destinations, sizeof(int64_t), planning));
    TRY(fv_check_aligned("", "new_lengths", args->new_lengths, sizeof(int32_t), planning));
    a->destinations = args->destinations;
    a->new_lengths = args->new_lengths;
    if (args->destinations) {
        REQUIRE(!args->new_lengths, "new_lengths is given with destinations; it needs cache_seqs.lengths");
        return fv_check_zero("cache_seqs", &args->cache_seqs, sizeof args->cache_seqs, "with destinations");
    }
    if (!args->cache_seqs.lengths) {
        /* An empty array may be null, so a call without tokens need not say where they go. */
        REQUIRE(!a->batch || (!a->k.shape[TOKEN] && !args->new_lengths),
                "cache_seqs.lengths and destinations are both null; one must say where the tokens go");
        return FOVEA_OK;
    }
    REQUIRE(!args->cache_seqs.pages.v || a->v.dtype, "cache_seqs.pages.v is given, but v_cache is absent");
    fv_sequences_rule cache = {"cache_seqs", "k_cache", &a->k_cache, a->batch, TAKES_STARTS | TAKES_CACHE,
                               planning};
    return fv_read_sequences(&args->cache_seqs, cache, &a->cache_seqs);
}

typedef struct {
    const char *tokens, *cache, *tokens_scale, *cache_scale;
} pair_names;

/* Checks that `cache` can hold `tokens`, and gives the scale that their stored values are divided by. */
static fovea_status read_conversion(pair_names names, const fovea_tensor *tokens, const fovea_tensor *cache,
                                    const fv_append *a, bool planning, fv_scale *scale) {
    REQUIRE(can_cache(cache->dtype, tokens->dtype) || TYPE(cache->dtype) & TYPES_8_BIT,
            "%s.dtype is %s; it must be an 8-bit type, or equal to or narrower than that of %s, %s",
            names.cache, fovea_dtype_name((fovea_dtype)cache->dtype), names.tokens,
            fovea_dtype_name((fovea_dtype)tokens->dtype));
    fv_scale_rule rule = {a->batch, a->k.shape[HEAD], &a->cache_seqs, KV_BLOCK_MULTIPLE, false, planning};
    TRY(fv_read_scale(names.cache_scale, &cache->scale, rule, scale));
    if (tokens->scale.data && tokens->scale.data == cache->scale.data) scale->data = NULL; /* they cancel */
    if (a->destinations && scale->data && scale->block)
        return fv_fail(FOVEA_UNSUPPORTED, "%s.block is %d; destinations do not tell a token's block",
                       names.cache_scale, scale->block);

    fovea_scale own =
        tokens->scale.data == cache->scale.data ? (fovea_scale){.value = tokens->scale.value} : tokens->scale;
    float factor = 1;
    TRY(fv_read_factor(names.tokens_scale, &own, "new tokens may only share their cache's", &factor));
    scale->value /= factor;
    return FOVEA_OK;
}

static fovea_status check_unscaled(const char *name, const fovea_scale *scale, const char *reason) {
    REQUIRE(!scale->data && (scale->value == 0 || scale->value == 1), "%s is given; %s", name, reason);
    return FOVEA_OK;
}

static fovea_status read_rotary(const fovea_append_args *args, bool planning, fv_append *a) {
    if (!a->cos.dtype) {
        REQUIRE(!(args->flags & ROTARY_FLAGS), "flags has a FOVEA_ROTARY flag, but cos and sin are absent");
        REQUIRE(!args->positions, "positions is given, but cos and sin are absent");
        REQUIRE(!a->q.dtype || args->flags & FOVEA_HADAMARD,
                "q is given only to be rotated, but cos and sin are absent, and so is FOVEA_HADAMARD");
        return FOVEA_OK;
    }
    int32_t pairs = a->cos.shape[CHANNEL];
    fv_shape_rule table = {
        {1, a->cos.shape[TOKEN], 1, pairs}, "[1, positions, 1, pairs] in cos and sin", false};
    TRY(fv_check_shape("cos", &a->cos, table));
    TRY(fv_check_shape("sin", &a->sin, table));
    TRY(check_unscaled("cos.scale", &args->cos.scale, "the tables take none"));
    TRY(check_unscaled("sin.scale", &args->sin.scale, "the tables take none"));
    REQUIRE(2 * pairs <= a->k.shape[CHANNEL], "cos.shape[3] is %d; that many pairs exceed k's %d channels",
            pairs, a->k.shape[CHANNEL]);
    REQUIRE(!a->q.dtype || 2 * pairs <= a->q.shape[CHANNEL],
            "cos.shape[3] is %d; that many pairs exceed q's %d channels", pairs, a->q.shape[CHANNEL]);

    a->positions = args->positions ? args->positions : args->cache_seqs.lengths;
    if (!is_empty(&a->k) || !is_empty(&a->q)) {
        REQUIRE(a->cos.shape[TOKEN], "cos.shape[1] is 0; the tables must have a row for each position");
        REQUIRE(a->positions, "positions is null; without cache_seqs.lengths, rotary embedding needs it");
    }
    return fv_check_aligned("", "positions", args->positions, sizeof(int32_t), planning);
}

static fovea_status read_queries(const fovea_append_args *args, bool planning, fv_append *a) {
    if (!a->q.dtype) {
        REQUIRE(!(args->flags & FOVEA_ROTARY_FIXED_QUERY),
                "flags has FOVEA_ROTARY_FIXED_QUERY, but q is absent");
        return fv_check_zero("q_seqs", &args->q_seqs, sizeof args->q_seqs, "when q is absent");
    }
    TRY(fv_check_shape("q_out", &a->q_out, rows_of(&a->q, a->q.shape[CHANNEL], "q")));
    /* The stored values are rotated, which is right under any scale that both tensors share. */
    REQUIRE(a->q.dtype == a->q_out.dtype || (has_type(&a->q, TYPES_WIDE) && has_type(&a->q_out, TYPES_WIDE)),
            "q_out.dtype is %s and q.dtype is %s; if one has 8 bits they must be equal",
            fovea_dtype_name((fovea_dtype)a->q_out.dtype), fovea_dtype_name((fovea_dtype)a->q.dtype));
    REQUIRE(has_type(&a->q, TYPES_WIDE) || (args->q.scale.data == args->q_out.scale.data &&
                                            args->q.scale.value == args->q_out.scale.value),
            "q_out.scale differs from q.scale; rotation keeps the scale");
    fv_sequences_rule queries = {"q_seqs", "q", &a->q, a->batch, 0, planning};
    return fv_read_sequences(&args->q_seqs, queries, &a->q_seqs);
}

static fovea_status read_smoothing(const fovea_append_args *args, fv_append *a) {
    bool mixes = args->flags & FOVEA_HADAMARD;
    if (!mixes && !a->k_mean.dtype) return FOVEA_OK;
    const char *option = mixes ? "FOVEA_HADAMARD" : "k_mean";
    int32_t dim = a->k.shape[CHANNEL];
    REQUIRE(a->v.dtype, "%s is given, but v is absent; it would change values that are a view of the keys",
            option);
    REQUIRE(has_type(&a->k, TYPES_WIDE) && (!a->q.dtype || has_type(&a->q, TYPES_WIDE)),
            "%s is given, so k and q must have 16 or 32 bits", option);
    REQUIRE(dim <= MAX_DIM, "k.shape[3] is %d; with %s it must be at most %d", dim, option, MAX_DIM);
    if (mixes) {
        TRY(fv_check_shape("q", &a->q, rows_of(&a->q, dim, "[batch, queries, heads, dim], with k's dim")));
        a->hadamard = make_hadamard(dim);
    }
    if (!a->k_mean.dtype) return FOVEA_OK;
    TRY(check_unscaled("k.scale", &args->k.scale, "tokens that lose a mean take none"));
    TRY(check_unscaled("k_mean.scale", &args->k_mean.scale, "the mean takes none"));
    fv_shape_rule mean = {{a->batch, 1, a->k.shape[HEAD], dim}, "[sequences, 1, kv_heads, dim]", true};
    return fv_check_shape("k_mean", &a->k_mean, mean);
}

fovea_status fv_validate_append(const fovea_append_args *args, bool planning, fv_append *problem) {
    TRY(fv_check_flags("fovea_append", args->flags, FOVEA_CHECK | FOVEA_HADAMARD | ROTARY_FLAGS));
    TRY(fv_check_executor(&args->on, planning));
    *problem = (fv_append){.flags = args->flags & ROTARY_FLAGS};
    TRY(read_tensors(args, planning, problem));
    TRY(read_places(args, planning, problem));
    TRY(read_conversion((pair_names){"k", "k_cache", "k.scale", "k_cache.scale"}, &args->k, &args->k_cache,
                        problem, planning, &problem->k_scale));
    TRY(read_conversion((pair_names){"v", "v_cache", "v.scale", "v_cache.scale"}, &args->v, &args->v_cache,
                        problem, planning, &problem->v_scale));
    TRY(fv_check_row_scales("k_row_scales", &args->k_row_scales, &problem->k_row_scales, &problem->k_cache,
                            true));
    TRY(fv_check_row_scales("v_row_scales", &args->v_row_scales, &problem->v_row_scales, &problem->v_cache,
                            true));
    TRY(read_rotary(args, planning, problem));
    TRY(read_queries(args, planning, problem));
    return read_smoothing(args, problem);
}
