/* The rules of key lists, and of the whole cache that they may name. */
#include "core/validate/lists.h"

#include "core/rules/lists.h"
#include "core/validate/arguments.h"

static fovea_status read_block(const char *name, int64_t given, int32_t *block) {
    *block = given > 0 && given <= MAX_EXTENT ? (int32_t)given : 1;
    REQUIRE(given >= 0 && given <= MAX_EXTENT, "key_lists.%s is %" PRId64 "; it must be in [0, %d]", name,
            given, MAX_EXTENT);
    return FOVEA_OK;
}

/* Checks the first two axes of the entries or the counts; see find_list_row. */
static fovea_status check_rows(const char *name, const fv_view *view, const fv_attention *a) {
    int32_t tokens = a->q.shape[TOKEN], block = a->lists.query_block, rows = view->shape[TOKEN];
    int32_t needed = count_list_rows(a);
    fv_shape_rule rule = {{a->q.shape[BATCH], needed, ANY_SIZE, ANY_SIZE},
                          "[batch, ceil(queries / query_block), heads, n]",
                          true};
    if (a->q_seqs.offsets && block > 1) {
        REQUIRE(rows == 1 || rows >= needed,
                "%s.shape[1] is %d; %d packed sequences of %d queries in all, in blocks of %d, need %d", name,
                rows, a->batch, tokens, block, needed);
        rule.size[TOKEN] = ANY_SIZE;
    }
    return fv_check_shape(name, view, rule);
}

static fovea_status read_entries(const fv_view *entries, fv_attention *a) {
    fv_lists *lists = &a->lists;
    int32_t heads = entries->shape[HEAD], width = entries->shape[CHANNEL];
    TRY(check_rows("key_lists.entries", entries, a));
    REQUIRE(heads == 1 || heads == a->kv_heads || heads == a->heads,
            "key_lists.entries.shape[2] is %d; it must be 1, the %d KV heads or the %d query heads", heads,
            a->kv_heads, a->heads);
    REQUIRE(width <= MAX_EXTENT / lists->key_block,
            "key_lists.entries.shape[3] is %d; in blocks of %d, a list may name at most %d keys", width,
            lists->key_block, MAX_EXTENT);
    REQUIRE(is_empty(entries) || width == 1 || entries->stride[CHANNEL] == 1,
            "key_lists.entries.stride[3] is %" PRId64 "; it must be 1", entries->stride[CHANNEL]);
    lists->entries = entries->data;
    lists->width = width;
    lists->heads_per_list = max_i32(a->heads / max_i32(heads, 1), 1);
    for (int axis = BATCH; axis <= HEAD; axis++) lists->stride[axis] = entries->stride[axis];
    return FOVEA_OK;
}

static fovea_status read_counts(const fv_view *counts, const fv_view *entries, fv_attention *a) {
    if (!counts->dtype) return FOVEA_OK;
    fv_shape_rule rule = {
        {ANY_SIZE, ANY_SIZE, entries->shape[HEAD], 1}, "[batch, lists, heads, 1], as in the entries", true};
    TRY(check_rows("key_lists.counts", counts, a));
    TRY(fv_check_shape("key_lists.counts", counts, rule));
    a->lists.counts = counts->data;
    for (int axis = BATCH; axis <= HEAD; axis++) a->lists.count_stride[axis] = counts->stride[axis];
    return FOVEA_OK;
}

fovea_status fv_read_lists(const fovea_key_lists *given, const fv_view *entries, const fv_view *counts,
                           fv_attention *a) {
    a->lists = (fv_lists){0};
    REQUIRE(!(given->reserved[0] | given->reserved[1]), "key_lists.reserved must be zero");
    if (!entries->dtype) {
        REQUIRE(!counts->dtype && !given->query_block && !given->key_block,
                "key_lists.entries is absent, but the lists' other fields are given");
        return FOVEA_OK;
    }
    TRY(read_block("query_block", given->query_block, &a->lists.query_block));
    TRY(read_block("key_block", given->key_block, &a->lists.key_block));
    TRY(read_entries(entries, a));
    return read_counts(counts, entries, a);
}

fovea_status fv_read_whole_cache(const fovea_sequences *given, fv_attention *a) {
    int32_t pages = a->k.shape[BATCH], page_size = a->k.shape[TOKEN];
    int64_t rows = (int64_t)pages * page_size;
    TRY(fv_check_zero("kv_seqs", given, sizeof *given, "with FOVEA_WHOLE_CACHE"));
    REQUIRE(rows <= MAX_EXTENT, "k has %" PRId64 " rows; with FOVEA_WHOLE_CACHE it may have at most %d", rows,
            MAX_EXTENT);
    a->kv_seqs = (fv_sequences){.page_size = page_size,
                                .page_count = pages,
                                .entries = a->batch,
                                .capacity = (int32_t)rows,
                                .longest = (int32_t)rows};
    return FOVEA_OK;
}

/* The first option in use that depends on where a key stands in its sequence, or null. */
static const char *find_positional_option(const fv_attention *a) {
    uint32_t features = a->features & ((VISIBILITY_FEATURES & ~LIST_FEATURES) | FEATURE_ALIBI | FEATURE_BIAS |
                                       FEATURE_DROPOUT);
    if (features) return fv_feature_name(features);
    return a->k_scale.block || a->v_scale.block ? "a scale for each block of keys" : NULL;
}

fovea_status fv_check_whole_cache(const fv_attention *a) {
    REQUIRE(a->features & LIST_FEATURES, "flags has FOVEA_WHOLE_CACHE, but key_lists.entries is absent");
    const char *option = find_positional_option(a);
    REQUIRE(!option, "flags has FOVEA_WHOLE_CACHE, whose keys have no positions, so it excludes %s", option);
    return FOVEA_OK;
}
