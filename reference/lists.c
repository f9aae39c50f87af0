#include "reference/lists.h"

#include <math.h>

#include "reference/vectors.h"

static int64_t block_size(int64_t given) {
    return given ? given : 1;
}

place locate_list(const fovea_attention_args *a, int64_t sequence, int64_t query, int64_t head) {
    int64_t block = block_size(a->key_lists.query_block);
    place at = {sequence, query / block, head / (a->q.shape[2] / a->key_lists.entries.shape[2])};
    if (a->q_seqs.offsets) {
        at.entry = 0;
        at.token += a->q_seqs.offsets[sequence] / block + (block > 1 ? sequence : 0);
    }
    return at;
}

reference_list read_list(const fovea_attention_args *a, int64_t sequence, int64_t query, int64_t head) {
    const fovea_key_lists *lists = &a->key_lists;
    if (!lists->entries.dtype) return (reference_list){0};
    place at = locate_list(a, sequence, query, head);
    reference_list list = {.count = lists->entries.shape[3], .key_block = block_size(lists->key_block)};
    if (lists->counts.dtype)
        list.count = (int64_t)fmin(fmax(get(&lists->counts, at, 0), 0), (double)list.count);
    if (list.count)
        list.entries = (const int32_t *)lists->entries.data + element_offset(&lists->entries, at, 0);
    return list;
}

int64_t times_named(reference_list list, int64_t key) {
    return list.key_block ? count_equal(list.entries, list.count, (int32_t)(key / list.key_block)) : 1;
}

int64_t count_keys(const fovea_attention_args *a, int64_t sequence) {
    return a->flags & FOVEA_WHOLE_CACHE ? a->k.shape[0] * a->k.shape[1]
                                        : sequence_length(&a->k, &a->kv_seqs, sequence);
}

place locate_key(const fovea_attention_args *a, const int32_t *pages, int64_t sequence, int64_t key,
                 int64_t head) {
    return a->flags & FOVEA_WHOLE_CACHE ? (place){key / a->k.shape[1], key % a->k.shape[1], head}
                                        : locate(&a->k, &a->kv_seqs, pages, sequence, key, head);
}

static void mark_named_keys(reference_list list, int64_t keys, bool *named) {
    for (int64_t i = 0; i < list.count; i++) {
        int64_t first = list.entries[i] * list.key_block;
        for (int64_t j = first; j >= 0 && j < first + list.key_block && j < keys; j++) named[j] = true;
    }
}

bool *find_named_keys(const fovea_attention_args *a, int64_t sequence) {
    const fovea_key_lists *lists = &a->key_lists;
    int64_t keys = count_keys(a, sequence), queries = sequence_length(&a->q, &a->q_seqs, sequence);
    bool *named = allocate_host(keys, sizeof *named);
    for (int64_t i = 0; i < queries; i += block_size(lists->query_block))
        for (int64_t h = 0; h < a->q.shape[2]; h += a->q.shape[2] / lists->entries.shape[2])
            mark_named_keys(read_list(a, sequence, i, h), keys, named);
    return named;
}

fovea_attention_args on_second_cache(const fovea_attention_args *a) {
    const fovea_second_cache *cache = a->second_cache;
    return FOVEA_ATTENTION_ARGS(.flags = (a->flags & FOVEA_HAS_SCALE) | cache->flags, .q = a->q,
                                .k = cache->k, .v = cache->v, .batch = a->batch, .q_seqs = a->q_seqs,
                                .kv_seqs = cache->kv_seqs, .scale = a->scale, .softcap = a->softcap,
                                .q_v = a->q_v, .key_lists = cache->key_lists);
}
