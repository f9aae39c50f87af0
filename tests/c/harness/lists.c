/* Building the key lists of a problem. */
#include "reference/lists.h"

#include "harness/problem.h"
#include "harness/random.h"

/* The blocks of keys that a sequence's lists choose from. A quarter are left out, so that however many lists
 * there are, some rows are named by none. */
typedef struct {
    int32_t *blocks;
    int32_t count, end; /* `end` is the first entry that is too large */
} choices;

static choices new_choices(const list_options *o, int64_t keys, uint64_t key) {
    choices c = {.end = (int32_t)((keys + o->key_block - 1) / o->key_block)};
    c.blocks = new_scratch((int64_t)c.end * 4);
    for (int32_t block = 0; block < c.end; block++)
        if (c.end < 3 || mix(key, -1 - block) % 4) c.blocks[c.count++] = block;
    return c;
}

/* Some overflow 32 bits when they are multiplied by a block's size. */
static int32_t bad_entry(const choices *c, uint64_t key) {
    const int32_t entries[] = {-1, -1, -2, INT32_MIN, c->end, c->end + 1, 1 << 26, 1 << 30, INT32_MAX};
    return entries[key % (sizeof entries / sizeof *entries)];
}

/* Entries past the count are like the others, so that a kernel which reads them goes wrong. */
static void fill_list(const fovea_key_lists *lists, const list_options *o, choices *c, place at,
                      uint64_t key) {
    int32_t taken = 0;
    for (int32_t i = 0; i < o->width; i++) {
        uint64_t entry_key = mix(key, i);
        int dice = (int)(mix(entry_key, 0) % 100);
        int32_t entry = -1;
        if (dice < o->bad_share) {
            entry = bad_entry(c, entry_key);
        } else if (dice < o->bad_share + o->repeated_share && taken) {
            entry = c->blocks[entry_key % (uint64_t)taken];
        } else if (taken < c->count) { /* a step of a shuffle */
            int32_t *other = &c->blocks[taken + entry_key % (uint32_t)(c->count - taken)];
            entry = *other;
            *other = c->blocks[taken];
            c->blocks[taken++] = entry;
        }
        set(&lists->entries, at, i, entry);
    }
    int64_t count = (int64_t)(mix(key, -1) % ((uint64_t)o->width + 5)) - 1; /* some are out of range */
    if (lists->counts.dtype) set(&lists->counts, at, 0, (double)count);
}

static fovea_tensor new_list_tensor(const fovea_attention_args *a, const problem *p, int broadcast,
                                    int64_t width) {
    const list_options *o = &p->lists;
    int64_t tokens = a->q.shape[1], block = o->query_block;
    int64_t rows = a->q_seqs.offsets && block > 1 ? tokens / block + p->batch : (tokens + block - 1) / block;
    const int heads[] = {[ALL_HEADS] = 1, [EACH_KV_HEAD] = p->kv_heads, [EACH_HEAD] = p->heads};
    return new_tensor(INPUT, FOVEA_I32, o->order, broadcast & OVER_BATCH ? 1 : a->q.shape[0],
                      broadcast & OVER_QUERIES ? 1 : rows, broadcast & OVER_HEADS ? 1 : heads[o->heads],
                      width);
}

void add_lists(fovea_attention_args *a, const problem *p, uint64_t key) {
    const list_options *o = &p->lists;
    fovea_key_lists *lists = &a->key_lists;
    lists->query_block = o->query_block;
    lists->key_block = o->key_block;
    lists->entries = new_list_tensor(a, p, o->broadcast, o->width);
    if (o->counts) lists->counts = new_list_tensor(a, p, o->broadcast | o->counts_broadcast, 1);

    for (int b = 0; b < p->batch; b++) {
        uint64_t sequence_key = mix(key, p->first_sequence + b);
        choices c = new_choices(o, count_keys(a, b), sequence_key);
        for (int i = 0; i < side_length(&p->queries, b); i += o->query_block)
            for (int h = 0; h < p->heads; h += p->heads / (int)lists->entries.shape[2])
                fill_list(lists, o, &c, locate_list(a, b, i, h), mix(mix(sequence_key, i), h));
    }
}
