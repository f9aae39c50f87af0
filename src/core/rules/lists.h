/* Key lists: which list a query has, and which keys an entry names. This is the one definition for every
 * back end. Whatever the lists hold, each result stays inside the tensors.
 *
 *     fv_list list = find_list(a, b, s, query, head);
 *     for (int32_t i = 0; i < list.count; i++) {
 *         fv_interval keys = named_keys(&a->lists, list.entries[i], visible_keys(a, s, query));
 *         for (int32_t key = keys.begin; key < keys.end; key++) ... find_key(a, a->kv_seqs.k_pages, s, key)
 *     }
 */
#ifndef FOVEA_CORE_RULES_LISTS_H
#define FOVEA_CORE_RULES_LISTS_H

#include "core/rules/sequence.h"

typedef struct {
    const int32_t *entries;
    int32_t count; /* in [0, width] */
} fv_list;

INLINE bool has_lists(const fv_attention *a) {
    return a->features & LIST_FEATURES;
}

/* The most keys that one query may meet, counting repeats: what planning takes for its length. */
INLINE int32_t most_listed_keys(const fv_lists *lists) {
    return lists->width * lists->key_block;
}

/* The size that the lists' second axis needs, unless it is broadcast; see find_list_row. */
INLINE int32_t count_list_rows(const fv_attention *a) {
    int32_t tokens = a->q_seqs.capacity, block = a->lists.query_block;
    return a->q_seqs.offsets && block > 1 ? tokens / block + a->batch : ceil_div(tokens, block);
}

/* Where a query of sequence `index` has its lists: their first two indices. Each packed sequence starts a
 * block of queries, so it may need one list more than its tokens account for. */
INLINE fv_place find_list_row(const fv_attention *a, int32_t index, fv_sequence s, int32_t query) {
    uint32_t block = (uint32_t)a->lists.query_block;
    fv_place place = {s.q.entry, s.q.first + query};
    if (block == 1) return place;
    place.token = (int32_t)((uint32_t)query / block);
    if (a->q_seqs.offsets) place.token += (int32_t)((uint32_t)s.q.first / block) + index;
    return place;
}

/* `list_head` is a query head over heads_per_list. */
INLINE fv_list list_at(const fv_lists *lists, fv_place row, int32_t list_head) {
    const int64_t *stride = lists->stride, *count_stride = lists->count_stride;
    fv_list list = {lists->entries +
                        (row.entry * stride[BATCH] + row.token * stride[TOKEN] + list_head * stride[HEAD]),
                    lists->width};
    if (lists->counts) {
        int64_t at = row.entry * count_stride[BATCH] + row.token * count_stride[TOKEN] +
                     list_head * count_stride[HEAD];
        list.count = clamp_i32(lists->counts[at], 0, lists->width);
    }
    return list;
}

/* The list of a query, which must be below s.q.length, in a query head. */
INLINE fv_list find_list(const fv_attention *a, int32_t index, fv_sequence s, int32_t query, int32_t head) {
    return list_at(&a->lists, find_list_row(a, index, s, query),
                   (int32_t)((uint32_t)head / (uint32_t)a->lists.heads_per_list));
}

/* Those of `count` keys from `first` on that are `within`, which must not begin below 0. The ends are in
 * order. */
INLINE fv_interval clip_keys(int64_t first, int32_t count, fv_interval within) {
    fv_interval keys;
    keys.end = (int32_t)max_i64(min_i64(first + count, within.end), 0);
    keys.begin = (int32_t)min_i64(max_i64(first, within.begin), keys.end);
    return keys;
}

/* Likewise the keys that an entry names: none if it is negative or too large. */
INLINE fv_interval named_keys(const fv_lists *lists, int32_t entry, fv_interval within) {
    return clip_keys((int64_t)entry * lists->key_block, lists->key_block, within);
}

/* A list also reads as one run of count * key_block keys. This is the key at a position of that run, where
 * the list has `entry` at index i; or -1 if the position is past the run's end or the key is not `within`. */
INLINE int32_t key_in_entry(const fv_lists *lists, fv_list list, int32_t position, int32_t i, int32_t entry,
                            fv_interval within) {
    int64_t key = (int64_t)entry * lists->key_block + (position - i * lists->key_block);
    bool is_named = (i < list.count) & (key >= within.begin) & (key < within.end); /* no branch */
    return is_named ? (int32_t)key : -1;
}

INLINE int32_t listed_key(const fv_lists *lists, fv_list list, int32_t position, fv_interval within) {
    int32_t i = (int32_t)((uint32_t)position / (uint32_t)lists->key_block);
    return i < list.count ? key_in_entry(lists, list, position, i, list.entries[i], within) : -1;
}

/* How often a list names a key. It reads the whole list. */
INLINE int32_t times_listed(const fv_lists *lists, fv_list list, int32_t key) {
    int32_t entry = (int32_t)((uint32_t)key / (uint32_t)lists->key_block), times = 0;
    for (int32_t i = 0; i < list.count; i++) times += list.entries[i] == entry;
    return times;
}

/* find_token for a key, which under FEATURE_WHOLE_CACHE is a row of the whole pool. */
INLINE fv_place find_key(const fv_attention *a, const int32_t *pages, fv_sequence s, int32_t key) {
    if (!(a->features & FEATURE_WHOLE_CACHE)) return find_token(&a->kv_seqs, pages, s.kv, key);
    fv_place place;
    place.entry = (int32_t)((uint32_t)key / (uint32_t)a->kv_seqs.page_size);
    place.token = key - place.entry * a->kv_seqs.page_size;
    return place;
}

#endif
