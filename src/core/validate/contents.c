/* Each check takes a copy of its problem, points the copy at host memory, and walks it with the same
 * functions that the back ends use. */
#include "core/validate/contents.h"

#include <stdlib.h>

#include "core/rules/lists.h"
#include "core/validate/arguments.h"

typedef struct buffer {
    struct buffer *next;
    int64_t data[];
} buffer;

/* Gives the host a view of a device's arrays. */
typedef struct {
    const fv_backend *backend;
    const fovea_executor *on;
    buffer *buffers;
    /* An array that an append is about to write, and what it will then hold. */
    const int32_t *pending, *predicted;
} mirror;

static fovea_status reserve(mirror *m, size_t bytes, void **memory) {
    buffer *fresh = malloc(sizeof(buffer) + bytes);
    if (!fresh) return fv_fail(FOVEA_OUT_OF_MEMORY, "no host memory to check an array of %zu bytes", bytes);
    fresh->next = m->buffers;
    m->buffers = fresh;
    *memory = fresh->data;
    return FOVEA_OK;
}

/* Frees the mirror and passes `status` on. */
static fovea_status finish(mirror *m, fovea_status status) {
    while (m->buffers) {
        buffer *next = m->buffers->next;
        free(m->buffers);
        m->buffers = next;
    }
    return status;
}

static fovea_status fetch(mirror *m, const void *array, size_t bytes, const void **host) {
    *host = array;
    if (!array || !bytes || m->on->device == FOVEA_CPU) return FOVEA_OK;
    void *copy = NULL;
    TRY(reserve(m, bytes, &copy));
    *host = copy;
    return m->backend->copy(m->on->device, m->on->stream, copy, array, bytes);
}

static fovea_status fetch_i32(mirror *m, const int32_t **array, int64_t count) {
    const void *host = NULL;
    TRY(fetch(m, *array, (size_t)count * sizeof(int32_t), &host));
    *array = *array == m->pending ? m->predicted : host;
    return FOVEA_OK;
}

static fovea_status fetch_sequences(mirror *m, fv_sequences *seqs, int32_t batch) {
    TRY(fetch_i32(m, &seqs->offsets, batch + 1));
    TRY(fetch_i32(m, &seqs->lengths, batch));
    TRY(fetch_i32(m, &seqs->starts, batch));
    TRY(fetch_i32(m, &seqs->slots, batch));
    if (!seqs->k_pages) return FOVEA_OK;
    int64_t entries = (seqs->entries - 1) * seqs->page_stride + seqs->capacity / seqs->page_size;
    bool one_table = seqs->v_pages == seqs->k_pages;
    TRY(fetch_i32(m, &seqs->k_pages, entries));
    if (!one_table) return fetch_i32(m, &seqs->v_pages, entries);
    seqs->v_pages = seqs->k_pages;
    return FOVEA_OK;
}

/* The rows that a sequence owns, used or not. */
static int32_t owned_rows(const fv_sequences *seqs, int32_t index) {
    return seqs->offsets ? seqs->offsets[index + 1] - seqs->offsets[index] : seqs->capacity;
}

/* Moves `seqs` to the host and checks all of it but its page numbers. */
static fovea_status check_sequences(mirror *m, const char *name, fv_sequences *seqs, int32_t batch) {
    TRY(fetch_sequences(m, seqs, batch));
    for (int32_t b = 0; seqs->offsets && b <= batch; b++) {
        int32_t offset = seqs->offsets[b], previous = b ? seqs->offsets[b - 1] : 0;
        REQUIRE(offset >= previous && offset <= seqs->capacity,
                "%s.offsets[%d] is %d; offsets never decrease or pass the tensor's rows, so it must be in "
                "[%d, %d]",
                name, b, offset, previous, seqs->capacity);
    }
    for (int32_t b = 0; (seqs->lengths || seqs->starts || seqs->slots) && b < batch; b++) {
        int32_t rows = owned_rows(seqs, b), length = seqs->lengths ? seqs->lengths[b] : rows;
        REQUIRE(length >= 0 && length <= rows,
                "%s.lengths[%d] is %d; it must be in [0, %d], the sequence's rows", name, b, length, rows);
        REQUIRE(!seqs->starts || (seqs->starts[b] >= 0 && seqs->starts[b] <= length),
                "%s.starts[%d] is %d; it must be in [0, %d], the sequence's length", name, b, seqs->starts[b],
                length);
        REQUIRE(!seqs->slots || (seqs->slots[b] >= 0 && seqs->slots[b] < seqs->entries),
                "%s.slots[%d] is %d; it must be in [0, %d)", name, b, seqs->slots[b], seqs->entries);
    }
    return FOVEA_OK;
}

/* The page numbers of some of a span's tokens. */
static fovea_status check_pages(const char *name, const fv_sequences *seqs, fv_span span,
                                fv_interval tokens) {
    if (!seqs->k_pages || tokens.end <= tokens.begin) return FOVEA_OK;
    const int32_t *tables[] = {seqs->k_pages, seqs->v_pages};
    int32_t first = (span.first + tokens.begin) / seqs->page_size;
    int32_t end = ceil_div(span.first + tokens.end, seqs->page_size);
    for (int table = 0; table < (tables[0] == tables[1] ? 1 : 2); table++) {
        for (int32_t column = first; column < end; column++) {
            int32_t page = tables[table][span.entry * seqs->page_stride + column];
            REQUIRE(page >= 0 && page < seqs->page_count,
                    "%s.pages.%c[%d][%d] is %d; a page in use must be in [0, %d)", name, "kv"[table],
                    span.entry, column, page, seqs->page_count);
        }
    }
    return FOVEA_OK;
}

/* No shape bounds a packed sequence, so its last entry covers whatever is left. */
static fovea_status check_blocks(const char *name, const fv_scale *scale, const fv_sequences *seqs,
                                 int32_t sequence, int32_t tokens) {
    REQUIRE(!scale->data || !scale->block || seqs->offsets || tokens <= (int64_t)scale->blocks * scale->block,
            "%s.shape[1] is %d; the %d tokens of sequence %d, in blocks of %d, need %d", name, scale->blocks,
            tokens, sequence, scale->block, ceil_div(tokens, scale->block));
    return FOVEA_OK;
}

/* `array` has these strides, which may be negative, and `width` adjacent elements at each of its places. */
static fovea_status fetch_strided(mirror *m, const int32_t **array, const int64_t *stride,
                                  const int32_t *shape, int32_t width) {
    int64_t below = 0, above = 0;
    for (int axis = BATCH; axis <= HEAD; axis++) {
        below += min_i64(stride[axis] * (shape[axis] - 1), 0);
        above += max_i64(stride[axis] * (shape[axis] - 1), 0);
    }
    if (!*array || !width) return FOVEA_OK;
    const int32_t *lowest = *array + below;
    TRY(fetch_i32(m, &lowest, above - below + width));
    *array = lowest - below;
    return FOVEA_OK;
}

static fovea_status fetch_lists(mirror *m, fv_attention *a) {
    fv_lists *lists = &a->lists;
    const int32_t shape[] = {a->q.shape[BATCH], count_list_rows(a), a->heads / lists->heads_per_list};
    TRY(fetch_strided(m, &lists->entries, lists->stride, shape, lists->width));
    return fetch_strided(m, &lists->counts, lists->count_stride, shape, 1);
}

/* The pages of the `live` keys that a sequence's lists name. */
static fovea_status check_listed_pages(const fv_attention *a, int32_t index, fv_sequence s,
                                       fv_interval live) {
    for (int32_t query = 0; query < s.q.length; query += a->lists.query_block) {
        for (int32_t head = 0; head < a->heads; head += a->lists.heads_per_list) {
            fv_list list = find_list(a, index, s, query, head);
            for (int32_t i = 0; i < list.count; i++)
                TRY(check_pages("kv_seqs", &a->kv_seqs, s.kv, named_keys(&a->lists, list.entries[i], live)));
        }
    }
    return FOVEA_OK;
}

/* No entry or count of a list is wrong, so lists are read only to see which pages are in use. */
static fovea_status check_attention(mirror *m, fv_attention a) {
    if (!a.batch) return FOVEA_OK;
    bool lists_pages = has_lists(&a) && a.kv_seqs.k_pages && a.heads && a.q_seqs.capacity;
    if (lists_pages) TRY(fetch_lists(m, &a));
    TRY(check_sequences(m, "q_seqs", &a.q_seqs, a.batch));
    TRY(check_sequences(m, "kv_seqs", &a.kv_seqs, a.batch));
    for (int32_t b = 0; b < a.batch; b++) {
        fv_sequence s = find_sequence(&a, b);
        if (!s.q.length) continue;
        fv_interval live = band_union(&a, s, 0, s.q.length - 1);
        if (lists_pages) TRY(check_listed_pages(&a, b, s, live));
        if (!has_lists(&a)) TRY(check_pages("kv_seqs", &a.kv_seqs, s.kv, live));
        TRY(check_blocks("q.scale", &a.q_scale, &a.q_seqs, b, s.q.length));
        TRY(check_blocks("out_scale", &a.out_scale, &a.q_seqs, b, s.q.length));
        TRY(check_blocks("k.scale", &a.k_scale, &a.kv_seqs, b, live.end));
        TRY(check_blocks("v.scale", &a.v_scale, &a.kv_seqs, b, live.end));
    }
    return FOVEA_OK;
}

/* Sets `*written` to the tokens up to the last one that is not skipped. */
static fovea_status check_destinations(const fv_append *a, fv_span fresh, int32_t *written) {
    int64_t rows = (int64_t)a->k_cache.shape[BATCH] * a->k_cache.shape[TOKEN];
    *written = 0;
    for (int32_t t = 0; t < fresh.length; t++) {
        int64_t index = (int64_t)fresh.entry * a->k.shape[TOKEN] + fresh.first + t;
        REQUIRE(a->destinations[index] < rows,
                "destinations[%" PRId64 "] is %" PRId64 "; it must be below the cache's %" PRId64 " rows",
                index, a->destinations[index], rows);
        if (a->destinations[index] >= 0) *written = t + 1;
    }
    return FOVEA_OK;
}

static fovea_status check_room(const fv_append *a, int32_t sequence, int32_t count) {
    const fv_sequences *cache = &a->cache_seqs;
    int32_t length = cache->lengths[sequence], rows = owned_rows(cache, sequence);
    REQUIRE(count <= rows - length,
            "cache_seqs.lengths[%d] is %d; %d new tokens do not fit the sequence's capacity of %d rows",
            sequence, length, count, rows);
    fv_span span = find_span(cache, sequence);
    TRY(check_pages("cache_seqs", cache, span, (fv_interval){span.length, span.length + count}));
    TRY(check_blocks("k_cache.scale", &a->k_scale, cache, sequence, span.length + count));
    return check_blocks("v_cache.scale", &a->v_scale, cache, sequence, span.length + count);
}

static fovea_status check_positions(const char *name, const fv_append *a, int32_t sequence, int32_t keys) {
    int32_t queries = a->q.dtype ? find_span(&a->q_seqs, sequence).length : 0;
    int32_t count = max_i32(keys, a->flags & FOVEA_ROTARY_FIXED_QUERY ? min_i32(queries, 1) : queries);
    int32_t first = a->positions[sequence];
    REQUIRE(!count || (first >= 0 && first <= a->cos.shape[TOKEN] - count),
            "%s[%d] is %d; the %d positions from there must lie within the %d rows of cos and sin", name,
            sequence, first, count, a->cos.shape[TOKEN]);
    return FOVEA_OK;
}

static fovea_status check_append(mirror *m, fv_append a) {
    if (!a.batch) return FOVEA_OK;
    const char *positions = a.positions == a.cache_seqs.lengths ? "cache_seqs.lengths" : "positions";
    const void *destinations = NULL;
    size_t tokens = (size_t)a.k.shape[BATCH] * (size_t)a.k.shape[TOKEN];
    TRY(fetch(m, a.destinations, tokens * sizeof(int64_t), &destinations));
    a.destinations = destinations;
    TRY(fetch_i32(m, &a.positions, a.batch));
    TRY(check_sequences(m, "new_seqs", &a.new_seqs, a.batch));
    TRY(check_sequences(m, "cache_seqs", &a.cache_seqs, a.batch));
    TRY(check_sequences(m, "q_seqs", &a.q_seqs, a.batch));

    void *predicted = NULL;
    if (a.new_lengths) TRY(reserve(m, (size_t)a.batch * sizeof(int32_t), &predicted));
    for (int32_t b = 0; b < a.batch; b++) {
        fv_span fresh = find_span(&a.new_seqs, b);
        int32_t written = fresh.length;
        if (a.destinations) TRY(check_destinations(&a, fresh, &written));
        if (a.positions) TRY(check_positions(positions, &a, b, written));
        if (!a.cache_seqs.lengths) continue;
        TRY(check_room(&a, b, written));
        if (predicted) ((int32_t *)predicted)[b] = a.cache_seqs.lengths[b] + written;
    }
    m->pending = a.new_lengths;
    m->predicted = predicted;
    return FOVEA_OK;
}

static fovea_status check_quantized(mirror *m, const char *seqs_name, const char *scale_name, fv_quantized t,
                                    int32_t batch) {
    TRY(check_sequences(m, seqs_name, &t.seqs, batch));
    for (int32_t b = 0; b < batch; b++)
        TRY(check_blocks(scale_name, &t.scale, &t.seqs, b, find_span(&t.seqs, b).length));
    return FOVEA_OK;
}

fovea_status fv_check_attention_contents(const fv_backend *backend, const fovea_executor *on,
                                         const fv_attention *problem, const fv_attention *second,
                                         const fv_append *append) {
    mirror m = {.backend = backend, .on = on};
    fovea_status status = append ? fv_name_failure("append", check_append(&m, *append)) : FOVEA_OK;
    if (status == FOVEA_OK) status = check_attention(&m, *problem);
    if (status == FOVEA_OK && second) status = fv_name_failure("second_cache", check_attention(&m, *second));
    return finish(&m, status);
}

fovea_status fv_check_append_contents(const fv_backend *backend, const fovea_executor *on,
                                      const fv_append *problem) {
    mirror m = {.backend = backend, .on = on};
    return finish(&m, check_append(&m, *problem));
}

fovea_status fv_check_quantize_contents(const fv_backend *backend, const fovea_executor *on,
                                        const fv_quantize *problem) {
    mirror m = {.backend = backend, .on = on};
    fovea_status status = check_quantized(&m, "q_seqs", "q_out.scale", problem->q, problem->batch);
    if (status == FOVEA_OK)
        status = check_quantized(&m, "kv_seqs", "k_out.scale", problem->k, problem->batch);
    if (status == FOVEA_OK)
        status = check_quantized(&m, "kv_seqs", "v_out.scale", problem->v, problem->batch);
    return finish(&m, status);
}
