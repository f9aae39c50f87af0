/* The header's rules for key lists, the whole cache and the second cache. */
#ifndef REFERENCE_LISTS_H
#define REFERENCE_LISTS_H

#include "reference/tensors.h"

/* The entries that count. */
typedef struct {
    const int32_t *entries;
    int64_t count;
    int64_t key_block; /* 0 in a call without lists */
} reference_list;

/* Where a query head's list and its count lie. */
place locate_list(const fovea_attention_args *args, int64_t sequence, int64_t query, int64_t head);
reference_list read_list(const fovea_attention_args *args, int64_t sequence, int64_t query, int64_t head);

/* 1 in a call without lists. */
int64_t times_named(reference_list list, int64_t key);

/* As sequence_length and locate, for K or V, which may be a whole cache. */
int64_t count_keys(const fovea_attention_args *args, int64_t sequence);
place locate_key(const fovea_attention_args *args, const int32_t *pages, int64_t sequence, int64_t key,
                 int64_t head);

/* For each key of a sequence, whether any of its lists names it. The caller frees the array. */
bool *find_named_keys(const fovea_attention_args *args, int64_t sequence);

/* The call whose keys are those of the second cache, with the options that apply to them. */
fovea_attention_args on_second_cache(const fovea_attention_args *args);

#endif
