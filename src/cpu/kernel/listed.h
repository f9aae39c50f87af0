/* Key lists in the forward pass. The rows of a tile share one list, and a block is its next keys, wherever
 * they lie. Entries that name no key leave no gap, and one that is repeated is simply gathered again. */
#ifndef FOVEA_CPU_KERNEL_LISTED_H
#define FOVEA_CPU_KERNEL_LISTED_H

#include "cpu/kernel/block.h"
#include "cpu/kernel/scores.h"

typedef struct {
    fv_list list;
    /* Other keys are left out. It is the band of all the list's queries, so that how those are cut into tiles
     * cannot change the blocks. */
    fv_interval band;
} tile_list;

static tile_list find_tile_list(const workbench *w) {
    const fv_attention *a = w->a;
    fv_sequence s = w->tile.spans;
    const panel *p = &w->panels[0];
    int32_t block = a->lists.query_block, first = p->query[0] - p->query[0] % block;
    return (tile_list){find_list(a, w->tile.sequence, s, first, p->head[0]),
                       band_union(a, s, first, min_i32(first + block, s.q.length) - 1)};
}

/* Fills a block from the front of `positions`, as listed_key counts them, and takes those that it uses away.
 */
static void gather_block(const workbench *w, const tile_list *from, fv_interval *positions,
                         key_block *block) {
    int32_t size = w->a->lists.key_block, count = 0;
    while (!is_empty(*positions) && count < KEY_BLOCK) {
        int32_t i = (int32_t)((uint32_t)positions->begin / (uint32_t)size);
        int32_t taken =
            min_i32(min_i32((i + 1) * size, positions->end) - positions->begin, KEY_BLOCK - count);
        int64_t first = ((int64_t)from->list.entries[i] - i) * size + positions->begin;
        fv_interval keys = clip_keys(first, taken, from->band);
        locate_keys(w, keys, count, block);
        for (int32_t key = keys.begin; key < keys.end; key++) block->numbers[count++] = key;
        positions->begin += taken;
    }
    block->order = GATHERED;
    block->origin = 0;
    block->keys = (fv_interval){0, count};
    block->span = (fv_interval){MAX_EXTENT, 0};
    for (int32_t i = 0; i < count; i++) {
        block->span.begin = min_i32(block->span.begin, block->numbers[i]);
        block->span.end = max_i32(block->span.end, block->numbers[i] + 1);
    }
    for (int32_t i = count; i < padded(count); i++) block->numbers[i] = block->numbers[0];
}

/* Sets each row's bits for the `count` keys from the block's key `first` on, which follow each other in the
 * sequence and share a word. */
static void add_run_to_words(const workbench *w, const panel *p, int32_t first, int32_t count,
                             visibility *seen) {
    uint32_t bits = 0;
    for (int32_t r = 0; r < p->rows; r++) {
        if (!sees_as_row_before(w, p, r))
            bits = (visible_word(w, p, r, seen->numbers[first]) & low_bits(count)) << first % 32;
        seen->words[first / 32][r] |= bits;
    }
}

/* find_visibility for a gathered block. */
static void find_gathered_visibility(const workbench *w, const panel *p, const key_block *block,
                                     visibility *seen) {
    int32_t count = block->keys.end;
    bool hides =
        w->a->mask.dtype || block->span.begin < p->every_row.begin || block->span.end > p->every_row.end;
    seen->origin = 0;
    seen->numbers = block->numbers;
    seen->keys = block->keys;
    seen->partial = hides || count % GRANULE;
    for (int32_t i = 0; seen->partial && 32 * i < count; i++)
        for (int32_t r = 0; r < p->width; r++) seen->words[i][r] = hides ? 0 : low_bits(count - 32 * i);
    for (int32_t first = 0, end = 1; hides && first < count; first = end++) {
        while (end < count && end % 32 && block->numbers[end] == block->numbers[end - 1] + 1) end++;
        add_run_to_words(w, p, first, end - first, seen);
    }
    if (hides) seen->keys = keys_in_words(p, seen);
    seen->scored = whole_granules(seen->keys);
}

#endif
