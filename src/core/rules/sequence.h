/* Where a sequence lies and which keys its queries see: the one definition for every back end.
 * Whatever the caller's arrays hold, each result stays inside the tensors. */
#ifndef FOVEA_CORE_RULES_SEQUENCE_H
#define FOVEA_CORE_RULES_SEQUENCE_H

#include "core/problem.h"

/* Token t of a sequence is row `first + t` of batch entry, or page-table row, `entry`. */
typedef struct {
    int32_t entry, first, length;
} fv_span;

typedef struct {
    fv_span q, kv;
} fv_sequence;

/* Half-open; empty when end <= begin. */
typedef struct {
    int32_t begin, end;
} fv_interval;

/* The first two indices of a row in a view. */
typedef struct {
    int32_t entry, token;
} fv_place;

/* Whether the host knows every length: each sequence fills its batch entry. */
INLINE bool lengths_are_static(const fv_sequences *seqs) {
    return !seqs->offsets && !seqs->lengths && !seqs->starts;
}

INLINE fv_span find_span(const fv_sequences *seqs, int32_t index) {
    fv_span span = {index, 0, seqs->capacity};
    if (seqs->offsets) {
        span.entry = 0;
        span.first = clamp_i32(seqs->offsets[index], 0, seqs->capacity);
        span.length = clamp_i32(seqs->offsets[index + 1], span.first, seqs->capacity) - span.first;
    }
    if (seqs->slots) span.entry = clamp_i32(seqs->slots[index], 0, seqs->entries - 1);
    if (seqs->lengths) span.length = clamp_i32(seqs->lengths[index], 0, span.length);
    if (seqs->starts) {
        int32_t padding = clamp_i32(seqs->starts[index], 0, span.length);
        span.first += padding;
        span.length -= padding;
    }
    return span;
}

INLINE fv_sequence find_sequence(const fv_attention *a, int32_t index) {
    fv_sequence sequence = {find_span(&a->q_seqs, index), find_span(&a->kv_seqs, index)};
    return sequence;
}

/* Where token `index` of a span is stored. `pages` is seqs->k_pages or seqs->v_pages. */
INLINE fv_place find_token(const fv_sequences *seqs, const int32_t *pages, fv_span span, int32_t index) {
    fv_place place = {span.entry, span.first + index};
    if (pages) {
        int32_t column = (int32_t)((uint32_t)place.token / (uint32_t)seqs->page_size);
        place.entry = clamp_i32(pages[span.entry * seqs->page_stride + column], 0, seqs->page_count - 1);
        place.token -= column * seqs->page_size;
    }
    return place;
}

INLINE int32_t query_position(const fv_attention *a, fv_sequence s, int32_t query) {
    return a->flags & FOVEA_TOP_LEFT ? query : query + (s.kv.length - s.q.length);
}

/* The key that column 0 of the mask stands for. */
INLINE int32_t mask_origin(const fv_attention *a, fv_sequence s) {
    return a->flags & FOVEA_TREE_MASK ? s.kv.length - s.q.length : 0;
}

/* No query sees this key or a later one. */
INLINE int32_t key_bound(const fv_attention *a, fv_sequence s) {
    return min_i32(min_i32(s.kv.length, a->key_limit), mask_origin(a, s) + a->tree_limit);
}

/* The keys that length, causality, window and chunk leave to a query. Neither end ever decreases
 * from one query to the next. */
INLINE fv_interval band_keys(const fv_attention *a, fv_sequence s, int32_t query) {
    int32_t position = query_position(a, s, query);
    fv_interval keys = {max_i32(position - a->window_left, 0),
                        min_i32(position + a->window_right + 1, key_bound(a, s))};
    if (a->chunk) {
        int32_t first = position < 0 ? -a->chunk : position - position % a->chunk;
        keys.begin = max_i32(keys.begin, first);
        keys.end = min_i32(keys.end, first + a->chunk);
    }
    return keys;
}

/* The union of band_keys over queries `first` to `last`, inclusive. Over a whole sequence these are
 * its live keys: any other row of K or V may hold NaN, and its page number may be anything. */
INLINE fv_interval band_union(const fv_attention *a, fv_sequence s, int32_t first, int32_t last) {
    fv_interval keys = {band_keys(a, s, first).begin, band_keys(a, s, last).end};
    return keys;
}

/* The queries whose band_keys meet keys `first` to `last`, inclusive. Both ends lie in [0, queries], in
 * order. */
INLINE fv_interval band_queries(const fv_attention *a, fv_sequence s, int32_t first, int32_t last) {
    fv_interval queries = {0, 0};
    last = min_i32(last, key_bound(a, s) - 1);
    if (last < first) return queries;
    fv_interval positions = {first - a->window_right, last + a->window_left + 1};
    if (a->chunk) {
        positions.begin = max_i32(positions.begin, first - first % a->chunk);
        positions.end = min_i32(positions.end, last - last % a->chunk + a->chunk);
    }
    int32_t origin = query_position(a, s, 0);
    queries.begin = clamp_i32(positions.begin, origin, origin + s.q.length) - origin;
    queries.end = clamp_i32(positions.end, origin, origin + s.q.length) - origin;
    return queries;
}

INLINE bool has_row_ranges(const fv_attention *a) {
    return a->features & FEATURE_ROW_RANGES;
}

/* band_keys within the query's row range: everything but the mask and the bias. Both ends lie in
 * [0, keys], in order. */
INLINE fv_interval visible_keys(const fv_attention *a, fv_sequence s, int32_t query) {
    fv_interval keys = band_keys(a, s, query);
    int32_t token = s.q.first + query;
    if (a->row_starts.dtype) {
        const int32_t *starts = (const int32_t *)a->row_starts.data;
        keys.begin = max_i32(keys.begin, starts[row_offset(&a->row_starts, s.q.entry, token, 0)]);
    }
    if (a->row_ends.dtype) {
        const int32_t *ends = (const int32_t *)a->row_ends.data;
        keys.end = min_i32(keys.end, ends[row_offset(&a->row_ends, s.q.entry, token, 0)]);
    }
    keys.end = max_i32(keys.end, 0);
    keys.begin = min_i32(keys.begin, keys.end);
    return keys;
}

#endif
