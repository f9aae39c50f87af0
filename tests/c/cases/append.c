/* append/: new tokens into every kind of cache, alone and ahead of attention. */
#include "cases/cases.h"

enum { MOST_TOKENS = 400 }; /* in a sequence, left padding included */

static problem draw_cache(void) {
    problem p = {.batch = draw(1, 4), .kv_heads = draw(1, 3), .writable_cache = true, .flags = FOVEA_CAUSAL};
    p.heads = p.kv_heads * draw(1, 2);
    p.dim = ONE_OF(64, 128, 128, 40, 7);
    p.dim_v = one_in(4) ? 32 : p.dim;
    p.q.dtype = ONE_OF(FOVEA_BF16, FOVEA_BF16, FOVEA_F16, FOVEA_F32);
    p.queries = draw_side(p.batch, ONE_OF(1, 5, 70), draw(FULL, PACKED_USED));

    int32_t *lengths = new_scratch(p.batch * 4);
    for (int b = 0; b < p.batch; b++) lengths[b] = side_length(&p.queries, b) + draw_length(200);
    p.keys = (side){.lengths = lengths, .spare = ONE_OF(0, 0, 5), .page_size = ONE_OF(0, 0, 1, 3, 16, 64)};
    p.keys.two_tables = p.keys.page_size && one_in(3);
    p.keys.slots = one_in(3);
    p.keys.left_padding = one_in(4);
    p.k.order = p.v.order = ONE_OF(DENSE, HEADS_FIRST, GAPPED);
    if (!p.keys.two_tables && p.dim_v < p.dim && one_in(2)) p.stored = V_IN_K;
    if (p.q.dtype != FOVEA_F32 && one_in(3)) {
        p.k.dtype = ONE_OF(FOVEA_E4M3, FOVEA_E5M2);
        draw_scale(&p.k, 32);
        draw_scale(&p.v, 32);
    }
    return p;
}

static void draw_rotary(fovea_append_args *append, const fovea_attention_args *a, bool in_place) {
    int half = (int)a->k.shape[3] / 2;
    add_rotary(append, ONE_OF(FOVEA_F32, a->q.dtype), MOST_TOKENS, one_in(2) ? half : draw(1, half));
    if (one_in(2)) append->flags |= FOVEA_ROTARY_INTERLEAVED;
    if (append->destinations || one_in(3)) {
        int32_t *positions = new_array(sequence_count(a) * 4, INPUT);
        for (int64_t b = 0; b < sequence_count(a); b++) positions[b] = draw(0, MOST_TOKENS / 2);
        append->positions = positions;
    }
    if (!one_in(4)) {
        append->q = a->q;
        append->q_out =
            in_place ? a->q : new_tensor_like(&a->q, OUTPUT, a->q.dtype, ONE_OF(DENSE, HEADS_FIRST));
        append->q_seqs = a->q_seqs;
        if (one_in(3)) append->flags |= FOVEA_ROTARY_FIXED_QUERY;
    }
    note("rotary=%d flags=%#x%s%s", (int)append->cos.shape[3], append->flags,
         append->positions ? " positions" : "", append->q.dtype ? " q" : "");
}

/* Sends the tokens to distinct rows anywhere in the cache, and skips a few. */
static void draw_destinations(fovea_append_args *append) {
    int64_t tokens = append->k.shape[0] * append->k.shape[1];
    int64_t rows = append->k_cache.shape[0] * append->k_cache.shape[1];
    int32_t *order = new_scratch(rows * 4);
    for (int32_t row = 0; row < rows; row++) order[row] = row;
    shuffle(order, rows);
    int64_t *destinations = new_array(tokens * 8, INPUT);
    for (int64_t i = 0; i < tokens; i++) destinations[i] = i >= rows || one_in(5) ? -draw(1, 9) : order[i];
    append->destinations = destinations;
    append->cache_seqs = (fovea_sequences){0};
}

static void alone(bool listed) {
    problem p = draw_cache();
    if (listed) p.k.scale = p.v.scale = p.k.dtype ? HOST_SCALE : NO_SCALE;
    if (one_in(4)) p.k.order = p.v.order = draw(KEY_CONTIGUOUS, EVERY_OTHER);
    if (p.k.dtype && one_in(3)) p.k.dtype = FOVEA_I8;
    if (p.k.dtype && !p.stored && p.dim % 32 == 0 && one_in(3)) p.k.order = p.v.order = BLOCKED;
    fovea_attention_args a = make_attention(&p);
    fovea_append_args append = make_append(&a, ONE_OF(DENSE, DENSE, GAPPED, MISALIGNED));
    if (listed)
        draw_destinations(&append);
    else if (!one_in(3))
        append.new_lengths =
            one_in(2) ? (int32_t *)append.cache_seqs.lengths : new_array(p.batch * 4, OUTPUT);
    if (one_in(2)) draw_rotary(&append, &a, one_in(2));
    if (one_in(3)) append.flags |= FOVEA_CHECK;
    check_append(&append);
}

/* Queries, tokens and tables of 8 bits, as FlashAttention-3 has them. */
static void rotated_bytes(void) {
    problem p = draw_cache();
    p.q.dtype = p.k.dtype = p.v.dtype = ONE_OF(FOVEA_E4M3, FOVEA_E4M3, FOVEA_E5M2);
    fovea_attention_args a = make_attention(&p);
    fovea_append_args append = make_append(&a, ONE_OF(DENSE, DENSE, MISALIGNED));
    draw_rotary(&append, &a, one_in(2));
    check_append(&append);
}

static void chained(void) {
    problem p = draw_cache();
    if (p.dim % 16) p.dim = p.dim_v = 64;
    if (one_in(3)) p.flags |= FOVEA_CHECK;
    fovea_attention_args a = make_attention(&p);
    fovea_append_args append = make_append(&a, DENSE);
    append.new_lengths = one_in(2) ? (int32_t *)append.cache_seqs.lengths : new_array(p.batch * 4, OUTPUT);
    if (!one_in(3)) draw_rotary(&append, &a, one_in(2));
    a.kv_seqs.lengths = append.new_lengths;
    if (append.q.dtype) a.q = append.q_out;
    a.append = &append;
    if (!run_attention(&a)) return;
    compare_append(&append);
    if (!case_is_decided()) compare_attention(&a);
    expect_no_other_writes();
}

/* Some have more heads than a GPU stages at once. The queries are rotated in place, or not at all. */
static void smoothed(void) {
    problem p = draw_cache();
    p.stored = 0;
    if (one_in(4)) p.dim = p.dim_v = ONE_OF(96, 768), p.heads = p.kv_heads = 7, p.k.dtype = 0;
    if (p.heads == 7)
        p.queries = (side){1}, p.keys = (side){3, .form = PADDED}, p.k.scale = p.v.scale = NO_SCALE;
    fovea_attention_args a = make_attention(&p);
    fovea_append_args append = make_append(&a, ONE_OF(DENSE, GAPPED));
    if (one_in(2)) draw_rotary(&append, &a, true);
    add_smoothing(&append, p.batch);
    if (append.flags & FOVEA_HADAMARD) append.q = append.q_out = a.q, append.q_seqs = a.q_seqs;
    check_append(&append);
}

void append_cases(void) {
    for (int i = 0; i < by_size(30, 60, 60); i++)
        CASE ("append/cache/%03d", i) alone(false);
    for (int i = 0; i < by_size(10, 20, 20); i++)
        CASE ("append/listed/%03d", i) alone(true);
    for (int i = 0; i < by_size(6, 16, 16); i++)
        CASE ("append/bytes/%03d", i) rotated_bytes();
    for (int i = 0; i < by_size(12, 24, 40); i++)
        CASE ("append/smoothed/%03d", i) smoothed();
    for (int i = 0; i < by_size(12, 30, 30); i++)
        CASE ("append/attend/%03d", i) chained();
}
