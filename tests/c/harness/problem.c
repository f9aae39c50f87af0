/* Building Q, K, V and the outputs of a problem. */
#include "harness/problem.h"

#include <math.h>
#include <stdlib.h>

#include "harness/random.h"
#include "harness/runner.h"
#include "reference/lists.h"

static int or_default(int value, int otherwise) {
    return value ? value : otherwise;
}

static int64_t larger(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static problem with_defaults(problem p) {
    p.batch = or_default(p.batch, 1);
    p.heads = or_default(p.heads, 1);
    p.kv_heads = or_default(p.kv_heads, p.heads);
    p.dim = or_default(p.dim, 64);
    p.dim_v = or_default(p.dim_v, p.dim);
    p.q.dtype = or_default(p.q.dtype, FOVEA_BF16);
    p.k.dtype = or_default(p.k.dtype, p.q.dtype);
    p.v.dtype = or_default(p.v.dtype, p.k.dtype);
    p.out.dtype = or_default(p.out.dtype, is_8_bit(p.q.dtype) ? FOVEA_BF16 : p.q.dtype);
    p.lists.query_block = or_default(p.lists.query_block, 1);
    if (p.q_gain == 0) p.q_gain = 1;
    return p;
}

/* ---- Sequences ---- */

int side_length(const side *s, int64_t sequence) {
    return s->lengths ? s->lengths[sequence] : s->length;
}

static int32_t *shuffled_indices(int64_t count, int64_t kept) {
    int32_t *indices = new_scratch(count * 4);
    for (int32_t i = 0; i < count; i++) indices[i] = i;
    shuffle(indices, count);
    return new_integers(indices, kept);
}

static void add_pages(arrangement *a, const side *s) {
    fovea_page_table *table = &a->seqs.pages;
    table->rows = a->entries;
    table->columns = larger((a->rows + s->page_size - 1) / s->page_size, 1);
    table->stride = s->spare % 2 ? table->columns + 3 : 0;
    int64_t cells = table->rows * larger(table->stride, table->columns);
    /* Two more pages than cells, so that a page which nothing names holds NaN. */
    a->entries = cells + 2;
    a->rows = s->page_size;
    table->k = shuffled_indices(a->entries, cells);
    if (s->two_tables) table->v = shuffled_indices(a->entries, cells);
}

arrangement arrange(const side *s, int batch) {
    bool packed = s->form == PACKED || s->form == PACKED_USED;
    bool padded = s->form == PADDED || s->lengths || s->spare || s->page_size || s->left_padding;
    int32_t *offsets = packed ? new_array((batch + 1) * 4, INPUT) : NULL;
    int32_t *lengths = (packed ? s->form == PACKED_USED : padded) ? new_array(batch * 4, INPUT) : NULL;
    int32_t *starts = s->left_padding ? new_array(batch * 4, INPUT) : NULL;
    arrangement a = {.entries = packed ? 1 : batch,
                     .seqs = {.offsets = offsets, .lengths = lengths, .starts = starts}};

    for (int b = 0; b < batch; b++) {
        int rows = side_length(s, b);
        a.longest = larger(a.longest, rows);
        if (starts) rows += starts[b] = draw(0, ONE_OF(0, 5, 70));
        if (lengths) lengths[b] = rows;
        if (offsets) offsets[b] = (int32_t)a.rows;
        if (s->form == PACKED_USED) rows += draw(0, 9);
        a.rows = packed ? a.rows + rows : larger(a.rows, rows);
    }
    if (offsets) offsets[batch] = (int32_t)a.rows;
    a.rows += s->spare;
    if (s->slots) {
        a.entries = batch + 2;
        a.seqs.slots = shuffled_indices(a.entries, batch);
    }
    if (s->page_size) add_pages(&a, s);
    const int64_t hints[] = {[TRUE_HINT] = a.longest, [LOW_HINT] = 1, [HIGH_HINT] = 1 << 20};
    a.seqs.max_length = hints[s->hint];
    return a;
}

static arrangement arrange_whole_cache(const side *s) {
    int64_t rows = s->page_size ? s->page_size : larger(s->length, 1);
    return (arrangement){.entries = (s->length + rows - 1) / rows, .rows = rows, .longest = s->length};
}

typedef struct {
    int64_t begin, end;
} interval;

/* The keys that length, causality, window and chunk leave to some query of a sequence. */
static interval band_of(const problem *p, int64_t queries, int64_t keys) {
    int64_t far = queries + keys;
    interval live = {keys, 0};
    for (int64_t i = 0; i < queries; i++) {
        int64_t position = p->flags & FOVEA_TOP_LEFT ? i : i + keys - queries, begin = 0, end = keys;
        if (p->flags & FOVEA_CAUSAL) end = smaller(end, position + 1);
        if (p->flags & FOVEA_HAS_WINDOW_LEFT || p->window_left)
            begin = larger(begin, position - smaller(p->window_left, far));
        if (p->flags & FOVEA_HAS_WINDOW_RIGHT || p->window_right)
            end = smaller(end, position + smaller(p->window_right, far) + 1);
        if (p->chunk) {
            int64_t first = position / p->chunk * p->chunk;
            begin = larger(begin, first);
            end = position < 0 ? 0 : smaller(end, first + smaller(p->chunk, far));
        }
        if (begin < end) live = (interval){smaller(live.begin, begin), larger(live.end, end)};
    }
    return live;
}

/* The tokens of a sequence that must hold numbers. */
typedef struct {
    interval band;
    bool *named; /* of those, the ones that a list names; null means all. To be freed */
} live_tokens;

static live_tokens live_keys(const fovea_attention_args *a, const problem *p, int64_t sequence) {
    return (live_tokens){band_of(p, side_length(&p->queries, sequence), count_keys(a, sequence)),
                         p->lists.key_block ? find_named_keys(a, sequence) : NULL};
}

static bool is_named(live_tokens live, int64_t token) {
    return !live.named || live.named[token];
}

/* A copy of a page table with -1 in every entry that no query reaches. */
static const int32_t *live_pages(const fovea_attention_args *a, const problem *p, const int32_t *pages) {
    if (!pages) return NULL;
    const fovea_sequences *seqs = &a->kv_seqs;
    int64_t stride = larger(seqs->pages.stride, seqs->pages.columns);
    int32_t *table = new_array(seqs->pages.rows * stride * 4, INPUT);
    for (int b = 0; b < p->batch; b++) {
        live_tokens live = live_keys(a, p, b);
        int64_t row = (seqs->slots ? seqs->slots[b] : b) * stride, start = seqs->starts ? seqs->starts[b] : 0;
        for (int64_t j = live.band.begin; j < live.band.end; j++) {
            int64_t cell = row + (start + j) / p->keys.page_size;
            if (is_named(live, j)) table[cell] = pages[cell];
        }
        free(live.named);
    }
    return table;
}

/* ---- Scales ---- */

fovea_scale new_scale(const operand *o, array_role role, double typical, int batch, int64_t tokens,
                      int64_t heads, int64_t groups) {
    if (o->scale == NO_SCALE) return (fovea_scale){0};
    fovea_scale scale = {.value = (float)typical};
    if (o->scale == HOST_SCALE) return scale;
    bool blocks = o->scale == BLOCK_SCALE;
    scale.block = blocks ? o->block : 0;
    if (o->scale != DEVICE_SCALE) {
        scale.shape[0] = batch;
        scale.shape[1] = blocks ? larger((tokens + o->block - 1) / o->block, 1) : 1;
        scale.shape[2] = o->scale == GROUP_SCALE ? groups : heads;
        scale.stride[1] = 1;
        scale.stride[2] = scale.shape[1];
        scale.stride[0] = scale.shape[1] * scale.shape[2];
    }
    scale.data = new_array(larger(batch * scale.stride[0], 1) * 4, role);
    return scale;
}

void set_scale(const fovea_scale *scale, uint64_t key, int64_t heads, int64_t sequence, int64_t token) {
    for (int64_t h = 0; scale->data && h < heads; h++) {
        float *entry = scale_entry(scale, heads, sequence, token, h);
        if (isnan(*entry)) *entry = (float)exp2(2 * uniform(mix3(key, -1, token, h)) - 1);
    }
}

/* Uses much of an 8-bit type's range for N(0, 1), and is no power of two. */
static double typical_scale(int dtype) {
    return dtype == FOVEA_I8 ? 0.06 : 0.03;
}

/* ---- Tensors ---- */

static void allocate_inputs(fovea_attention_args *a, const problem *p, const arrangement *q,
                            const arrangement *kv) {
    int64_t heads = p->heads, kv_heads = p->kv_heads;
    if (p->stored == FUSED_QKV || p->stored == INTERLEAVED_QKV) {
        fovea_tensor all =
            new_tensor(INPUT, p->q.dtype, p->q.order, q->entries, q->rows, heads + 2 * kv_heads, p->dim);
        bool fused = p->stored == FUSED_QKV;
        a->q = slice(all, 2, 0, heads, fused ? 1 : 3);
        a->k = slice(all, 2, fused ? heads : 1, kv_heads, fused ? 1 : 3);
        a->v = slice(all, 2, fused ? heads + kv_heads : 2, kv_heads, fused ? 1 : 3);
        return;
    }
    array_role role = p->writable_cache ? OUTPUT : INPUT;
    a->q = new_tensor(role, p->q.dtype, p->q.order, q->entries, q->rows, heads, p->dim);
    int64_t entries = p->stored == BROADCAST_KV ? 1 : kv->entries;
    int64_t k_heads = p->stored == INTERLEAVED_KV ? 2 * kv_heads : kv_heads;
    a->k = new_tensor(role, p->k.dtype, p->k.order, entries, kv->rows, k_heads, p->dim);
    if (p->stored == INTERLEAVED_KV) {
        a->v = slice(a->k, 2, 1, kv_heads, 2);
        a->k = slice(a->k, 2, 0, kv_heads, 2);
    } else if (p->stored == V_IN_K) {
        a->v = slice(a->k, 3, 0, p->dim_v, 1);
    } else {
        a->v = new_tensor(role, p->v.dtype, p->v.order, entries, kv->rows, kv_heads, p->dim_v);
    }
    if (p->stored == BROADCAST_KV) {
        a->k = slice(a->k, 0, 0, p->batch, 0);
        a->v = slice(a->v, 0, 0, p->batch, 0);
    }
}

typedef enum { Q_VALUES, Q_V_VALUES, K_VALUES, V_VALUES, OUT_SCALES, LISTS } value_stream;

static uint64_t values_key(const problem *p, value_stream stream, int64_t sequence) {
    return mix(mix(case_seed(), stream), p->first_sequence + sequence);
}

static place locate_value(const fovea_attention_args *a, value_stream stream, int64_t sequence, int64_t token,
                          int64_t head) {
    if (stream == Q_VALUES || stream == Q_V_VALUES)
        return locate(&a->q, &a->q_seqs, NULL, sequence, token, head);
    return locate_key(a, stream == K_VALUES ? a->kv_seqs.pages.k : v_pages(&a->kv_seqs), sequence, token,
                      head);
}

static void fill_tokens(const fovea_attention_args *a, const problem *p, value_stream stream,
                        int64_t sequence, live_tokens live, double deviation) {
    const fovea_tensor *tensors[] = {
        [Q_VALUES] = &a->q, [Q_V_VALUES] = &a->q_v, [K_VALUES] = &a->k, [V_VALUES] = &a->v};
    const fovea_tensor *t = tensors[stream];
    uint64_t key = values_key(p, stream, sequence);
    interval tokens = live.band;
    int64_t heads = t->shape[2], rows = (tokens.end - tokens.begin) * heads;
    for (int64_t i = tokens.begin; i < tokens.end; i++)
        if (is_named(live, i)) set_scale(&t->scale, key, heads, sequence, i);
#pragma omp parallel for if (rows * t->shape[3] >= WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        int64_t i = tokens.begin + row / heads, h = row % heads;
        if (!is_named(live, i)) continue;
        set_row_normal(t, locate_value(a, stream, sequence, i, h), mix(mix(key, i), h), 0,
                       deviation / scale_factor(&t->scale, heads, sequence, i, h));
    }
}

static void fill_sequence(const fovea_attention_args *a, const problem *p, int64_t b) {
    live_tokens queries = {{0, side_length(&p->queries, b)}}, keys = live_keys(a, p, b);
    fill_tokens(a, p, Q_VALUES, b, queries, p->q_gain);
    if (p->q_v) fill_tokens(a, p, Q_V_VALUES, b, queries, p->q_gain);
    fill_tokens(a, p, K_VALUES, b, keys, 1);
    if (p->stored != V_IN_K) fill_tokens(a, p, V_VALUES, b, keys, 1);
    free(keys.named);
    for (int64_t i = 0; a->out_scale.data && i < queries.band.end; i++)
        set_scale(&a->out_scale, values_key(p, OUT_SCALES, b), p->heads, b, i);
}

static void add_scales(fovea_attention_args *a, const problem *p, int64_t queries, int64_t keys) {
    int heads = p->heads, groups = p->kv_heads;
    double q_scale = typical_scale(p->q.dtype) * p->q_gain;
    a->q.scale = new_scale(&p->q, INPUT, q_scale, p->batch, queries, heads, groups);
    a->k.scale = new_scale(&p->k, INPUT, typical_scale(p->k.dtype), p->batch, keys, groups, 1);
    a->v.scale = p->stored == V_IN_K
                     ? a->k.scale
                     : new_scale(&p->v, INPUT, typical_scale(p->v.dtype), p->batch, keys, groups, 1);
    /* Large enough that a few 8-bit outputs saturate. */
    double out_scale = p->out.dtype == FOVEA_I8 ? 50 : is_8_bit(p->out.dtype) ? 170 : 1.7;
    a->out_scale = new_scale(&p->out, INPUT, out_scale, p->batch, queries, heads, groups);
}

/* All but the second cache. */
static fovea_attention_args make_call(const problem p, arrangement q) {
    arrangement kv = p.flags & FOVEA_WHOLE_CACHE ? arrange_whole_cache(&p.keys) : arrange(&p.keys, p.batch);
    fovea_attention_args a =
        FOVEA_ATTENTION_ARGS(.flags = p.flags,
                             .on = {.sm_margin = settings.device == FOVEA_CPU ? 0 : p.sm_margin},
                             .batch = q.seqs.offsets ? p.batch : 0, .q_seqs = q.seqs, .kv_seqs = kv.seqs,
                             .splits = p.splits);
    allocate_inputs(&a, &p, &q, &kv);
    if (p.lists.key_block) add_lists(&a, &p, mix(case_seed(), LISTS));
    a.kv_seqs.pages.k = live_pages(&a, &p, kv.seqs.pages.k);
    a.kv_seqs.pages.v = live_pages(&a, &p, kv.seqs.pages.v);
    if (p.q_v) a.q_v = new_tensor(INPUT, p.q.dtype, p.q.order, q.entries, q.rows, p.heads, p.dim_v);
    a.out = new_tensor(OUTPUT, p.out.dtype, p.out.order, q.entries, q.rows, p.heads, p.dim_v);
    layout statistics = p.out.order == BLOCKED ? HEADS_FIRST : p.out.order;
    if (!p.no_lse) a.lse = new_tensor(OUTPUT, FOVEA_F32, statistics, q.entries, q.rows, p.heads, 1);
    if (p.row_max) a.row_max = new_tensor(OUTPUT, FOVEA_F32, DENSE, q.entries, q.rows, p.heads, 1);
    add_scales(&a, &p, q.longest, kv.longest);

    if (p.batch < 1024) {
        for (int64_t b = 0; b < p.batch; b++) fill_sequence(&a, &p, b);
    } else { /* a parallel region, even an idle one, would keep those inside it from using the pool */
#pragma omp parallel for
        for (int64_t b = 0; b < p.batch; b++) fill_sequence(&a, &p, b);
    }
    add_masks_and_scores(&a, &p, q.longest, kv.longest);
    return a;
}

/* It is taken from a call of the same queries, whose values are those of sequences far from the first's. */
static const fovea_second_cache *make_second_cache(const problem *first, arrangement q) {
    enum { FAR = 1 << 20 };
    const problem *given = first->second;
    problem p = with_defaults((problem){.batch = first->batch,
                                        .heads = first->heads,
                                        .kv_heads = first->kv_heads,
                                        .dim = first->dim,
                                        .dim_v = first->dim_v,
                                        .queries = first->queries,
                                        .keys = given->keys,
                                        .q = first->q,
                                        .k = given->k,
                                        .v = given->v,
                                        .stored = given->stored,
                                        .flags = given->flags,
                                        .lists = given->lists,
                                        .first_sequence = first->first_sequence + FAR});
    note_second_cache(&p);
    fovea_attention_args a = make_call(p, q);
    fovea_second_cache *cache = new_scratch(sizeof *cache);
    *cache = FOVEA_SECOND_CACHE(.flags = a.flags, .k = a.k, .v = a.v, .kv_seqs = a.kv_seqs,
                                .key_lists = a.key_lists);
    return cache;
}

fovea_attention_args make_attention(const problem *description) {
    const problem p = with_defaults(*description);
    note_problem(&p);
    arrangement q = arrange(&p.queries, p.batch);
    fovea_attention_args a = make_call(p, q);
    if (p.second) a.second_cache = make_second_cache(&p, q);
    return a;
}
