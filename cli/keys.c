#include "keys.h"

#include <string.h>

#include "reference/lists.h"
#include "reference/random.h"
#include "reference/vectors.h"

int64_t key_count(const options *o, int64_t sequence) {
    return o->ragged ? o->keys - o->keys * sequence / o->batch : o->keys;
}

typedef struct {
    int64_t begin, end; /* end >= begin */
} key_range;

static int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t larger(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static key_range visible_keys(const options *o, int64_t sequence, int64_t query) {
    if (o->whole_cache) { /* a sequence still names only its own rows */
        int64_t page = o->page ? o->page : o->keys, first = sequence * ((o->keys + page - 1) / page * page);
        return (key_range){first, first + key_count(o, sequence)};
    }
    int64_t position = query + key_count(o, sequence) - o->queries;
    int64_t begin = 0, end = key_count(o, sequence);
    if (o->causal) end = smaller(end, position + 1);
    if (o->window_left != UNSET) begin = larger(begin, position - o->window_left);
    if (o->window_right != UNSET) end = smaller(end, position + o->window_right + 1);
    if (o->chunk) {
        int64_t first = position / o->chunk * o->chunk;
        begin = larger(begin, first);
        end = position < 0 ? 0 : smaller(end, first + o->chunk);
    }
    return (key_range){begin, larger(begin, end)};
}

/* Of one block of queries. */
static key_range visible_entries(const options *o, int64_t sequence, int64_t query) {
    int64_t last = smaller(query + o->query_block, o->queries) - 1;
    int64_t begin = visible_keys(o, sequence, query).begin, end = visible_keys(o, sequence, last).end;
    return (key_range){begin / o->key_block, (larger(begin, end) + o->key_block - 1) / o->key_block};
}

/* Takes an entry from each of `count` equal parts of the range, and shuffles them. */
static void fill_list(int32_t *entries, int64_t width, key_range range, uint64_t key) {
    int64_t choices = range.end - range.begin, count = smaller(choices, width);
    memset(entries, 0xff, (size_t)width * sizeof *entries);
    for (int64_t i = 0; i < count; i++) {
        int64_t first = choices * i / count, part = choices * (i + 1) / count - first;
        uint64_t other = mix(key, -1 - i) % (uint64_t)(i + 1);
        entries[i] = entries[other];
        entries[other] = (int32_t)(range.begin + first + (int64_t)(mix(key, i) % (uint64_t)part));
    }
}

void fill_lists(const options *o, const fovea_attention_args *a) {
    const fovea_tensor *t = &a->key_lists.entries;
    for (int64_t row = 0; row < row_count(t); row++) {
        place at = nth_row(t, row);
        fill_list((int32_t *)t->data + row * o->list, o->list,
                  visible_entries(o, at.entry, at.token * o->query_block), mix(1, row));
    }
}

/* The pairs of one block of queries, whose keys are marked in `seen`. That starts at key `origin`. */
static double count_listed_pairs(const options *o, int64_t sequence, int64_t query, reference_list list,
                                 bool *seen, int64_t origin) {
    int64_t end = smaller(query + o->query_block, o->queries), pairs = 0;
    key_range first = visible_keys(o, sequence, query), last = visible_keys(o, sequence, end - 1);
    for (int64_t i = 0; i < list.count; i++) {
        key_range named = {list.entries[i] * list.key_block, (list.entries[i] + 1) * list.key_block};
        for (int64_t j = larger(named.begin, first.begin); j < smaller(named.end, last.end); j++)
            seen[j - origin] = true;
        if (named.begin >= last.begin && named.end <= first.end) {
            pairs += (end - query) * list.key_block;
            continue;
        }
        for (int64_t row = query; row < end; row++) {
            key_range keys = visible_keys(o, sequence, row);
            pairs += larger(smaller(named.end, keys.end) - larger(named.begin, keys.begin), 0);
        }
    }
    return (double)pairs;
}

/* Adds a KV head of a sequence. */
static void add_listed(const options *o, const fovea_attention_args *a, int64_t sequence, int64_t kv_head,
                       key_totals *totals) {
    int64_t group = o->heads / o->kv_heads, sharers = smaller(o->heads / o->list_heads, group);
    int64_t origin = o->whole_cache ? visible_keys(o, sequence, 0).begin : 0;
    bool *seen = allocate_host(o->keys, sizeof *seen);
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head += sharers)
        for (int64_t query = 0; query < o->queries; query += o->query_block)
            totals->pairs +=
                (double)sharers *
                count_listed_pairs(o, sequence, query, read_list(a, sequence, query, head), seen, origin);
    for (int64_t j = 0; j < o->keys; j++) totals->rows += seen[j];
    free(seen);
}

/* Adds all heads of a sequence. */
static void add_band(const options *o, int64_t sequence, key_totals *totals) {
    int64_t read_up_to = 0;
    for (int32_t query = 0; query < o->queries; query++) {
        key_range keys = visible_keys(o, sequence, query);
        if (keys.begin == keys.end) continue;
        totals->pairs += (double)(keys.end - keys.begin) * o->heads;
        totals->rows += (double)(keys.end - larger(keys.begin, read_up_to)) * o->kv_heads;
        read_up_to = keys.end;
    }
}

key_totals count_visible(const options *o, const fovea_attention_args *a) {
    key_totals totals = {0, 0};
    for (int32_t sequence = 0; sequence < o->batch; sequence++) {
        if (!o->list) add_band(o, sequence, &totals);
        for (int32_t h = 0; o->list && h < o->kv_heads; h++) add_listed(o, a, sequence, h, &totals);
    }
    return totals;
}
