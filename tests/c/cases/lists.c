/* lists/: what the random problems with key lists and second caches leave out. */
#include <math.h>
#include <string.h>

#include "cases/cases.h"

/* ---- Worked by hand, so that the reference is checked too ---- */

/* Every score is 0 and key j has the value j, so a row's lse counts its keys and its `out` is their mean. */
static fovea_attention_args counting_call(problem p, const int32_t *entries) {
    p.dim = 8;
    p.q.dtype = FOVEA_F32;
    p.flags |= FOVEA_HAS_SCALE;
    fovea_attention_args a = make_attention(&p);
    for (int64_t row = 0; row < row_count(&a.k); row++) {
        set_row_to(&a.k, nth_row(&a.k, row), 1);
        set_row_to(&a.v, nth_row(&a.v, row), (double)row);
    }
    const fovea_tensor *lists = &a.key_lists.entries;
    if (entries) memcpy(lists->data, entries, (size_t)(row_count(lists) * p.lists.width) * sizeof *entries);
    return a;
}

static void expect_row(const fovea_attention_args *a, int64_t token, int keys, double mean) {
    place at = {0, token, 0};
    if (case_is_decided()) return;
    EXPECT(fabs(exp(get(&a->lse, at, 0)) - keys) < 1e-4 && fabs(get(&a->out, at, 0) - mean) < 1e-4);
}

static void worked_cases(void) {
    CASE ("lists/worked/entries") { /* keys 8 and 9, twice 0 to 3, and nothing from the rest */
        fovea_attention_args a = counting_call((problem){.queries = {1}, .keys = {10}, .lists = {1, 4, 6}},
                                               LENGTHS(2, 0, -1, 3, 0, 1 << 30));
        check_attention(&a);
        expect_row(&a, 0, 10, (8 + 9 + 2 * 6) / 10.0);
    }
    CASE ("lists/worked/counts") {
        fovea_attention_args a =
            counting_call((problem){.queries = {3}, .keys = {9}, .lists = {1, 1, 2, .counts = true}},
                          LENGTHS(5, 6, 7, 8, 1, 3));
        a.key_lists.counts.data = new_integers(LENGTHS(1, -4, 7), 3);
        check_attention(&a);
        expect_row(&a, 0, 1, 5);
        expect_row(&a, 1, 0, 0);
        expect_row(&a, 2, 2, 2);
    }
    CASE ("lists/worked/packed") { /* the sequences have lists 0 and 1, and from 3 / 2 + 1 on */
        problem p = {.batch = 2,
                     .queries = {.lengths = LENGTHS(3, 3), .form = PACKED},
                     .keys = {10},
                     .lists = {2, 1, 1}};
        fovea_attention_args a = counting_call(p, LENGTHS(1, 2, 3, 4, 5));
        check_attention(&a);
        const double means[] = {1, 1, 2, 13, 13, 14};
        for (int i = 0; i < COUNT_OF(means); i++) expect_row(&a, i, 1, means[i]);
    }
    CASE ("lists/worked/whole-cache") { /* four pages of three rows */
        problem p = {
            .queries = {1}, .keys = {12, .page_size = 3}, .flags = FOVEA_WHOLE_CACHE, .lists = {1, 1, 3}};
        fovea_attention_args a = counting_call(p, LENGTHS(11, 12, 4));
        check_attention(&a);
        expect_row(&a, 0, 2, 7.5);
    }
    CASE ("lists/worked/second-cache") { /* the window leaves key 9 of the first, and all 4 of the second */
        problem second = {.keys = {4}};
        problem p = {.queries = {1}, .keys = {10}, .flags = FOVEA_HAS_WINDOW_LEFT, .second = &second};
        fovea_attention_args a = counting_call(p, NULL);
        set_all(&a.second_cache->v, 1);
        check_attention(&a);
        expect_row(&a, 0, 5, (9 + 4) / 5.0);
    }
}

/* ---- Edges ---- */

static const problem other_cache = {
    .keys = {90, .page_size = 3}, .flags = FOVEA_WHOLE_CACHE, .lists = {1, 1, 20, .bad_share = 30}};

/* A sink of +inf takes all the weight, and must leave this lse exact. */
static void lse_without_sink(problem p) {
    p.flags |= FOVEA_LSE_WITHOUT_SINK;
    p.heads = 3;
    p.kv_heads = 1;
    p.sinks = true;
    fovea_attention_args a = make_attention(&p);
    float *sinks = (float *)a.sinks;
    sinks[0] = INFINITY;
    sinks[1] = -INFINITY;
    check_attention(&a);
}

static void edge_cases_of_lists(void) {
    CASE ("lists/no-entries") CHECK_PROBLEM(.queries = {5}, .keys = {40}, .lists = {1, 1, 0}, .sinks = true);
    CASE ("lists/no-pages")
        CHECK_PROBLEM(.queries = {5}, .keys = {0, .page_size = 64}, .flags = FOVEA_WHOLE_CACHE,
                      .lists = {1, 1, 8});
    CASE ("lists/huge-blocks") CHECK_PROBLEM(.queries = {5}, .keys = {40}, .lists = {(1 << 30) - 1, 5000, 2});
    CASE ("lists/more-entries-than-keys") /* and more than one segment or split of them */
        CHECK_PROBLEM(.heads = 4, .kv_heads = 1, .queries = {2}, .keys = {20},
                      .lists = {1, 1, 2500, .repeated_share = 100});
    CASE ("lists/second-cache/no-channels") {
        fovea_attention_args a =
            make_attention(&(problem){.queries = {5}, .keys = {9}, .second = &other_cache});
        a.v.shape[3] = a.out.shape[3] = ((fovea_second_cache *)a.second_cache)->v.shape[3] = 0;
        check_attention(&a);
    }
    CASE ("lists/lse-without-sink/prefill")
        lse_without_sink((problem){.queries = {150}, .keys = {140}, .flags = FOVEA_CAUSAL});
    CASE ("lists/lse-without-sink/split")
        lse_without_sink((problem){.queries = {2}, .keys = {700}, .splits = 3});
    CASE ("lists/lse-without-sink/top-k")
        lse_without_sink((problem){.queries = {9}, .keys = {70}, .lists = {1, 1, 5, .counts = true}});
    CASE ("lists/lse-without-sink/second-cache")
        lse_without_sink(
            (problem){.queries = {9}, .keys = {5}, .flags = FOVEA_CAUSAL, .second = &other_cache});
}

/* ---- Refusals ---- */

static const problem sample = {.batch = 2,
                               .heads = 4,
                               .kv_heads = 2,
                               .queries = {5},
                               .keys = {40},
                               .lists = {2, 4, 6, EACH_KV_HEAD, .counts = true},
                               .second = &other_cache};

/* Applies the statements to `a`, a valid call, to its `lists`, or to its `second` cache. */
#define REFUSED_AS(status, name, words, ...)                                                 \
    CASE ("lists/refused/" name) {                                                           \
        fovea_attention_args host = make_attention(&sample), a = attention_on_device(&host); \
        fovea_key_lists *lists = &a.key_lists;                                               \
        fovea_second_cache *second = (fovea_second_cache *)a.second_cache;                   \
        (void)lists, (void)second;                                                           \
        upload_arrays();                                                                     \
        __VA_ARGS__;                                                                         \
        expect_refusal(fovea_attention(&a), status, words);                                  \
        expect_nothing_written();                                                            \
    }
#define REFUSED(...) REFUSED_AS(FOVEA_INVALID_ARGUMENT, __VA_ARGS__)

static void refusals_of_lists(void) {
    REFUSED("type", "key_lists.entries.dtype is f32", lists->entries.dtype = FOVEA_F32);
    REFUSED("no-entries", "key_lists.entries is absent", lists->entries = (fovea_tensor){0});
    REFUSED("other-block", "key_lists.entries.shape[1] is 3; it must be 5", lists->query_block = 0);
    REFUSED("negative-block", "key_lists.key_block is -4", lists->key_block = -4);
    REFUSED("heads", "key_lists.entries.shape[2] is 3", lists->entries.shape[2] = 3);
    REFUSED("too-many-keys", "key_lists.entries.shape[3] is 6", lists->key_block = 1 << 28);
    REFUSED("spread-entries", "key_lists.entries.stride[3] is 2", lists->entries.stride[3] = 2);
    REFUSED("counts-by-head", "key_lists.counts.shape[2] is 4", lists->counts.shape[2] = 4);
    REFUSED("reserved", "key_lists.reserved", lists->reserved[1] = 1);

    REFUSED("whole-cache/causal", "excludes causality", a.flags |= FOVEA_WHOLE_CACHE | FOVEA_CAUSAL);
    REFUSED("whole-cache/hint", "kv_seqs must be zero", a.flags |= FOVEA_WHOLE_CACHE,
            a.kv_seqs.max_length = 9);
    REFUSED("whole-cache/no-lists", "second_cache: flags has FOVEA_WHOLE_CACHE, but",
            second->key_lists = (fovea_key_lists){0});

    REFUSED("second-cache/size", "second_cache->size is 0", second->size = 0);
    REFUSED("second-cache/flag", "second_cache: flags has FOVEA_CAUSAL", second->flags |= FOVEA_CAUSAL);
    REFUSED("second-cache/heads", "second_cache: k.shape[2] is 1",
            second->k.shape[2] = second->v.shape[2] = 1);
    REFUSED("second-cache/channels", "second_cache: v.shape[3] is 32", second->v.shape[3] = 32);
    REFUSED("second-cache/lengths", "second_cache: kv_seqs.lengths[0] is", a.flags |= FOVEA_CHECK,
            *second = FOVEA_SECOND_CACHE(.k = a.k, .v = a.v, .kv_seqs = {.lengths = a.q.data}));
    REFUSED("second-cache/workspace", "on.workspace_bytes is 16", a.on.workspace = a.k.data,
            a.on.workspace_bytes = 16);
    REFUSED_AS(FOVEA_UNSUPPORTED, "second-cache/dropout", "second_cache: it excludes dropout",
               a.dropout_p = 0.5);
}

static void no_gradients(problem p, const char *words) {
    p.queries.length = 5;
    p.keys.length = 9;
    fovea_backward_args host = make_backward(&p), b = backward_on_device(&host);
    expect_refusal(fovea_attention_backward(&b), FOVEA_UNSUPPORTED, words);
}

static void other_refusals(void) {
    CASE ("lists/refused/few-packed-lists") {
        problem p = sample;
        p.queries.form = PACKED;
        fovea_attention_args host = make_attention(&p), a = attention_on_device(&host);
        a.key_lists.entries.shape[1]--;
        expect_refusal(fovea_attention(&a), FOVEA_INVALID_ARGUMENT, "in blocks of 2, need 7");
    }
    CASE ("lists/refused/listed-page") { /* the random problems have wrong pages that no list names */
        fovea_attention_args host = make_attention(&(problem){.queries = {2},
                                                              .keys = {64, .page_size = 16},
                                                              .flags = FOVEA_CHECK,
                                                              .lists = {1, 1, 1, .order = REVERSED}});
        set(&host.key_lists.entries, (place){0, 0, 0}, 0, 0);
        set(&host.key_lists.entries, (place){0, 1, 0}, 0, 40);
        ((int32_t *)host.kv_seqs.pages.k)[0] = 0;
        ((int32_t *)host.kv_seqs.pages.k)[2] = 99;
        fovea_attention_args a = attention_on_device(&host);
        upload_arrays();
        expect_refusal(fovea_attention(&a), FOVEA_INVALID_ARGUMENT, "kv_seqs.pages.k[0][2] is 99");
        expect_nothing_written();
    }
    CASE ("lists/refused/gradients/whole-cache")
        no_gradients((problem){.flags = FOVEA_WHOLE_CACHE, .lists = {1, 1, 3}}, "FOVEA_WHOLE_CACHE");
    CASE ("lists/refused/gradients/second-cache")
        no_gradients((problem){.second = &other_cache}, "second_cache");
    CASE ("lists/refused/gradients/lse-without-sink")
        no_gradients((problem){.flags = FOVEA_LSE_WITHOUT_SINK, .sinks = true}, "FOVEA_LSE_WITHOUT_SINK");
}

void list_cases(void) {
    worked_cases();
    edge_cases_of_lists();
    refusals_of_lists();
    other_refusals();
}
