/* bounds/: wrong lengths, offsets and page numbers. Where contents are checked the call names the entry
 * and writes nothing. Elsewhere it stays inside its tensors: guard bytes show a stray write, and a stray
 * read faults or is reported by a sanitizer. */
#include "cases/cases.h"

typedef enum {
    Q_OFFSETS,
    Q_LENGTHS,
    KV_OFFSETS,
    KV_LENGTHS,
    STARTS,
    SLOTS,
    K_PAGES,
    V_PAGES,
    TARGETS
} target;

static const char *const names[TARGETS] = {"q_seqs.offsets",  "q_seqs.lengths", "kv_seqs.offsets",
                                           "kv_seqs.lengths", "kv_seqs.starts", "kv_seqs.slots",
                                           "kv_seqs.pages.k", "kv_seqs.pages.v"};
static const int32_t wrong_values[] = {-1, 5000, INT32_MAX, INT32_MIN};

static problem problem_with(target t, int queries) {
    problem p = {.batch = 3,
                 .heads = 4,
                 .kv_heads = 2,
                 .flags = FOVEA_CAUSAL,
                 .writable_cache = true,
                 .queries = {queries, .form = t == Q_OFFSETS ? PACKED : PADDED},
                 .keys = {150, .form = t == KV_OFFSETS ? PACKED_USED : PADDED}};
    p.keys.left_padding = t == STARTS;
    p.keys.slots = t == SLOTS;
    p.keys.page_size = t >= K_PAGES || (t >= KV_LENGTHS && one_in(2)) ? ONE_OF(3, 16, 64) : 0;
    p.keys.two_tables = t == V_PAGES;
    return p;
}

/* Spoils what belongs to sequence 1; of its pages, the one with its last token. */
static void spoil(const fovea_sequences *q, const fovea_sequences *kv, target t, int32_t value) {
    const int32_t *arrays[TARGETS] = {q->offsets, q->lengths, kv->offsets, kv->lengths,
                                      kv->starts, kv->slots,  kv->pages.k, kv->pages.v};
    ((int32_t *)arrays[t])[t >= K_PAGES ? 2 * kv->pages.columns - 1 : 1] = value;
    note("%s holds %d", names[t], value);
}

static void checked_attention(target t, int32_t value) {
    problem p = problem_with(t, 5);
    if (settings.device != FOVEA_CPU) p.flags |= FOVEA_CHECK;
    fovea_attention_args a = make_attention(&p), d = attention_on_device(&a);
    spoil(&a.q_seqs, &a.kv_seqs, t, value);
    upload_arrays();
    fovea_status status = fovea_attention(&d);
    expect_refusal(status, FOVEA_INVALID_ARGUMENT, names[t]);
    expect_refusal(status, FOVEA_INVALID_ARGUMENT, "[1]");
    expect_nothing_written();
}

static void unchecked_attention(target t, int32_t value, int variety) {
    problem p = problem_with(t, variety % 2 ? 1 : 70);
    p.splits = variety == 1 ? 3 : 0;
    if (variety == 2) p.mask = (pattern){FOVEA_BIT, .hidden_share = 50}, p.bias = (pattern){FOVEA_BF16};
    if (variety == 3) p.k = p.v = (operand){FOVEA_E4M3, .scale = BLOCK_SCALE, .block = 32};
    if (variety == 4 || variety == 5) p.k.dtype = FOVEA_E4M3, p.v.dtype = FOVEA_I8;
    if (variety == 6) p.lists = (list_options){64, 64, 3, EACH_KV_HEAD, .counts = true};
    if (variety == 7) p.lists = (list_options){1, 1, 150, .counts = true};
    fovea_attention_args a = make_attention(&p);
    spoil(&a.q_seqs, &a.kv_seqs, t, value);
    if (!run_attention(&a)) return;
    accept_tensor(&a.out);
    accept_tensor(&a.lse);
    expect_no_other_writes();
}

static void wrong_append(target t, int32_t value, bool checked) {
    problem p = problem_with(t, 5);
    p.k.order = p.v.order = GAPPED;
    fovea_attention_args a = make_attention(&p);
    fovea_append_args append = make_append(&a, DENSE);
    add_rotary(&append, FOVEA_F32, 256, 16);
    spoil(&append.new_seqs, &append.cache_seqs, t, value);
    append.flags = checked ? FOVEA_CHECK : 0;
    fovea_append_args d = append_on_device(&append);
    upload_arrays();
    fovea_status status = fovea_append(&d);
    if (checked) expect_refusal(status, FOVEA_INVALID_ARGUMENT, "[1]");
    download_arrays();
    if (!checked && EXPECT_OK(status)) {
        accept_tensor(&a.k);
        accept_tensor(&a.v);
    }
    expect_no_other_writes();
}

/* Capacity 64. Sequence 0 has room for one of its two tokens, and sequence 1 for none. */
static void full_cache(int page_size, bool checked) {
    fovea_attention_args a = make_attention(&(problem){.batch = 2,
                                                       .queries = {2},
                                                       .keys = {64, .form = PADDED, .page_size = page_size},
                                                       .writable_cache = true});
    fovea_append_args append = make_append(&a, DENSE);
    append.cache_seqs.lengths = new_integers(LENGTHS(63, 64), 2);
    append.new_lengths = new_array(2 * 4, OUTPUT);
    if (!checked) {
        check_append(&append);
        return;
    }
    append.flags = FOVEA_CHECK;
    a.append = &append;
    fovea_attention_args d = attention_on_device(&a);
    upload_arrays();
    expect_refusal(fovea_attention(&d), FOVEA_INVALID_ARGUMENT, "cache_seqs.lengths[0]");
    expect_nothing_written();
}

static void wrong_destination(bool checked) {
    fovea_tensor k = new_tensor(INPUT, FOVEA_BF16, DENSE, 1, 3, 1, 64);
    set_all_normal(&k, 0, 1);
    int64_t *destinations = new_array(3 * 8, INPUT);
    destinations[0] = 7, destinations[1] = 32, destinations[2] = (1LL << 32) + 1;
    fovea_append_args append =
        FOVEA_APPEND_ARGS(.flags = checked ? FOVEA_CHECK : 0, .k = k, .destinations = destinations,
                          .k_cache = new_tensor(OUTPUT, FOVEA_BF16, DENSE, 2, 16, 1, 64));
    if (!checked) {
        check_append(&append);
        return;
    }
    fovea_append_args d = append_on_device(&append);
    upload_arrays();
    expect_refusal(fovea_append(&d), FOVEA_INVALID_ARGUMENT, "destinations[1]");
    expect_nothing_written();
}

void bound_cases(void) {
    bool always_checked = settings.device == FOVEA_CPU;
    for (target t = 0; t < TARGETS; t++) {
        for (int i = 0; i < COUNT_OF(wrong_values); i++) {
            int32_t value = wrong_values[i];
            CASE ("bounds/checked/attention/%s/%d", names[t], i) checked_attention(t, value);
            CASE ("bounds/checked/append/%s/%d", names[t], i) wrong_append(t, value, true);
            if (always_checked) continue;
            CASE ("bounds/unchecked/attention/%s/%d", names[t], i) unchecked_attention(t, value, (i + t) % 6);
            CASE ("bounds/unchecked/lists/%s/%d", names[t], i) unchecked_attention(t, value, 6 + i / 2);
            CASE ("bounds/unchecked/append/%s/%d", names[t], i) wrong_append(t, value, false);
        }
    }
    for (int checked = always_checked; checked <= 1; checked++) {
        const char *mode = checked ? "checked" : "unchecked";
        CASE ("bounds/%s/full-cache/dense", mode) full_cache(0, checked);
        CASE ("bounds/%s/full-cache/paged", mode) full_cache(16, checked);
        CASE ("bounds/%s/destination", mode) wrong_destination(checked);
    }
}
