/* Key lists in the backward pass. Tiles take turns at each block of keys, so they go through the blocks in
 * order, and search their lists for each. To a panel the lists are then one more mask. */
#ifndef FOVEA_CPU_KERNEL_NAMED_H
#define FOVEA_CPU_KERNEL_NAMED_H

#include "cpu/kernel/block.h"
#include "cpu/kernel/scores.h"

enum { NAMED_WORDS = BACKWARD_KEYS / 32 };

/* A panel's lists, and what they name of the latest block that they were searched for. */
typedef struct {
    fv_list lists[PANEL_ROWS];               /* by row */
    uint32_t words[NAMED_WORDS][PANEL_ROWS]; /* as a visibility's */
    bool any, all;                           /* of the block's keys, in the rows */
    bool repeats;                            /* some row names a key more than once */
} named_block;

static void find_panel_lists(const workbench *w, const panel *p, named_block *named) {
    for (int32_t r = 0; r < p->rows; r++)
        named->lists[r] = find_list(w->a, w->tile.sequence, w->tile.spans, p->query[r], p->head[r]);
}

FORCE_INLINE bool has_list_of_row_before(const named_block *named, int32_t row) {
    return row && named->lists[row].entries == named->lists[row - 1].entries &&
           named->lists[row].count == named->lists[row - 1].count;
}

/* Sets the bits of the keys that a list names in the block at `origin`. Returns whether it repeats any. */
static bool search_list(const fv_lists *lists, fv_list list, int32_t origin, uint32_t words[NAMED_WORDS]) {
    fv_interval block = {origin, origin + BACKWARD_KEYS};
    uint32_t first = (uint32_t)(origin / lists->key_block),
             last = (uint32_t)((block.end - 1) / lists->key_block);
    uint32_t repeated = 0;
    for (int32_t i = 0; i < NAMED_WORDS; i++) words[i] = 0;
    for (int32_t n = 0; n < list.count; n++) {
        if ((uint32_t)list.entries[n] - first > last - first) continue;
        fv_interval keys = named_keys(lists, list.entries[n], block);
        for (int32_t i = 0; i < NAMED_WORDS; i++) {
            uint32_t bits = bit_range(keys.begin - origin - 32 * i, keys.end - origin - 32 * i);
            repeated |= words[i] & bits;
            words[i] |= bits;
        }
    }
    return repeated;
}

/* Also adds the keys that any row names to `any_row`. */
static void search_lists(const workbench *w, const panel *p, int32_t origin, named_block *named,
                         uint32_t any_row[NAMED_WORDS]) {
    uint32_t words[NAMED_WORDS] = {0}, any = 0, all = UINT32_MAX;
    named->repeats = false;
    for (int32_t r = 0; r < p->rows; r++) {
        if (!has_list_of_row_before(named, r)) {
            named->repeats |= search_list(&w->a->lists, named->lists[r], origin, words);
            for (int32_t i = 0; i < NAMED_WORDS; i++) {
                any_row[i] |= words[i];
                any |= words[i];
                all &= words[i];
            }
        }
        for (int32_t i = 0; i < NAMED_WORDS; i++) named->words[i][r] = words[i];
    }
    named->any = any;
    named->all = all == UINT32_MAX;
}

/* find_visibility, in a call with or without lists. They must have been searched for this block. */
static void find_named_visibility(const workbench *w, const panel *p, const named_block *named,
                                  int32_t origin, visibility *seen) {
    seen->keys = (fv_interval){0, 0};
    if (has_lists(w->a) && !named->any) return;
    find_visibility(w, p, origin, seen);
    if (!has_lists(w->a) || named->all || is_empty(seen->keys)) return;
    if (!seen->partial) find_words(w, p, seen);
    for (int32_t i = seen->keys.begin / 32; 32 * i < seen->keys.end; i++)
        for (int32_t r = 0; r < p->rows; r++) seen->words[i][r] &= named->words[i][r];
    seen->partial = true;
    seen->keys = keys_in_words(p, seen);
    seen->scored = whole_granules(seen->keys);
}

/* A row of K that no list names may hold NaN, which a factor of 0 would not keep out of dq. So a row that is
 * `named` takes its place. */
static void replace_unnamed_keys(key_block *block, const uint32_t named[NAMED_WORDS]) {
    fv_interval keys = keys_within(block);
    int32_t safe = keys.begin;
    while (safe < keys.end && !(named[safe / 32] >> safe % 32 & 1)) safe++;
    for (int32_t key = keys.begin; key < keys.end && safe < keys.end; key++) {
        if (named[key / 32] >> key % 32 & 1) continue;
        block->k[key] = block->k[safe];
        block->order = PATCHED;
    }
}

/* Multiplies two arrays, each [key][width], by how often each row's list names each key. */
static void count_repeats(const workbench *w, const panel *p, const named_block *named,
                          const visibility *seen, float *weights, float *d_scores) {
    fv_interval scored = {seen->origin + seen->scored.begin, seen->origin + seen->scored.end};
    float times[BACKWARD_KEYS] = {0};
    for (int32_t r = 0; r < p->rows; r++) {
        if (!has_list_of_row_before(named, r)) {
            memset(times, 0, sizeof times);
            for (int32_t n = 0; n < named->lists[r].count; n++) {
                fv_interval keys = named_keys(&w->a->lists, named->lists[r].entries[n], scored);
                for (int32_t key = keys.begin; key < keys.end; key++) times[key - seen->origin]++;
            }
        }
        for (int32_t key = seen->scored.begin; key < seen->scored.end; key++) {
            weights[key * p->width + r] *= times[key];
            d_scores[key * p->width + r] *= times[key];
        }
    }
}

#endif
