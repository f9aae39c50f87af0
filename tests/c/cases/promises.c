/* promises/: what holds beyond accuracy. The same bits, empty calls, and host threads. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "cases/cases.h"

/* Compares a sequence of one accepted result with a sequence of another. */
static void expect_same_sequence(const fovea_attention_args *a, int64_t in_a, const fovea_attention_args *b,
                                 int64_t in_b) {
    for (int64_t row = 0; row < sequence_length(&a->q, &a->q_seqs, in_a) * a->q.shape[2]; row++) {
        int64_t query = row / a->q.shape[2], head = row % a->q.shape[2];
        place x = locate(&a->q, &a->q_seqs, NULL, in_a, query, head),
              y = locate(&b->q, &b->q_seqs, NULL, in_b, query, head);
        bool same = get(&a->lse, x, 0) == get(&b->lse, y, 0);
        for (int64_t c = 0; c < a->out.shape[3]; c++) same = same && get(&a->out, x, c) == get(&b->out, y, c);
        if (!same)
            fail("the bits of query %d head %d differ between runs; lse %.9g and %.9g", (int)query, (int)head,
                 get(&a->lse, x, 0), get(&b->lse, y, 0));
    }
}

/* Runs a checked problem again, into new outputs, and expects the same bits. */
static void repeat(const fovea_attention_args *first, fovea_executor on) {
    fovea_attention_args again = *first;
    again.on = on;
    again.out = new_tensor_like(&first->out, OUTPUT, first->out.dtype, DENSE);
    again.lse = new_tensor_like(&first->lse, OUTPUT, FOVEA_F32, DENSE);
    if (case_is_decided() || !run_attention(&again)) return;
    accept_tensor(&again.out);
    accept_tensor(&again.lse);
    for (int64_t b = 0; b < sequence_count(first); b++) expect_same_sequence(first, b, &again, b);
}

/* A pool that runs its tasks backwards, on one thread, and counts its calls. */
static void backwards(void *pool, void (*task)(void *, int64_t), void *closure, int64_t count) {
    ++*(int *)pool;
    while (count--) task(closure, count);
}

typedef struct {
    void (*task)(void *, int64_t);
    void *closure;
    _Atomic int64_t left;
} job;

static void *take_tasks(void *argument) {
    job *j = argument;
    for (int64_t index; (index = --j->left) >= 0;) j->task(j->closure, index);
    return NULL;
}

/* A pool of three threads that race for the tasks. */
static void racing(void *pool, void (*task)(void *, int64_t), void *closure, int64_t count) {
    ++*(int *)pool;
    job j = {task, closure, count};
    pthread_t threads[3];
    for (int i = 0; i < COUNT_OF(threads); i++)
        if (pthread_create(&threads[i], NULL, take_tasks, &j)) abandon("cannot start a thread");
    for (int i = 0; i < COUNT_OF(threads); i++) pthread_join(threads[i], NULL);
}

static void same_bits(const char *name, problem p) {
    p.out.dtype = FOVEA_F32; /* so that no rounding hides a difference */
    CASE ("promises/same-bits/%s", name) {
        fovea_attention_args a = make_attention(&p);
        check_attention(&a);
        for (int i = 0; i < by_size(1, 1, 8); i++) repeat(&a, a.on);
    }
    if (settings.device != FOVEA_CPU) return;
    CASE ("promises/any-threads/%s", name) {
        fovea_attention_args a = make_attention(&p);
        check_attention(&a);
        for (int threads = 1; threads <= 7; threads += 3) repeat(&a, (fovea_executor){.threads = threads});
        int calls[2] = {0};
        repeat(&a, (fovea_executor){.parallel_for = backwards, .pool = &calls[0], .threads = 5});
        repeat(&a, (fovea_executor){.parallel_for = racing, .pool = &calls[1], .threads = 2});
        EXPECT(calls[0] > 0 && calls[1] > 0);
    }
}

/* A request alone, and then in the middle of batches of other sizes, lengths and hints. */
static void batch_invariance(problem p, int queries, int keys) {
    const int neighbours[][2] = {{9, 700}, {10, 31}, {1, 1500}, {200, 260}};
    p.flags |= FOVEA_BATCH_INVARIANT | FOVEA_CAUSAL;
    p.out.dtype = FOVEA_F32;
    p.queries = (side){queries, .form = PACKED, .hint = TRUE_HINT};
    p.keys = (side){keys, .page_size = p.keys.page_size, .hint = TRUE_HINT};
    fovea_attention_args alone = make_attention(&p);
    check_attention(&alone);
    for (int i = 0; i < COUNT_OF(neighbours) && !case_is_decided(); i++) {
        int32_t query_lengths[40], key_lengths[COUNT_OF(query_lengths)];
        p.batch = i == 2 ? by_size(4, 8, COUNT_OF(query_lengths)) : 2;
        for (int b = 0; b < p.batch; b++) {
            query_lengths[b] = b == 1 ? queries : neighbours[i][0];
            key_lengths[b] = b == 1 ? keys : neighbours[i][1];
        }
        p.queries.lengths = query_lengths;
        p.keys.lengths = key_lengths;
        p.keys.hint = p.queries.hint = i % 2 ? NO_HINT : TRUE_HINT;
        p.first_sequence = -1;
        fovea_attention_args together = make_attention(&p);
        check_attention(&together);
        expect_same_sequence(&alone, 0, &together, 1);
    }
}

static void invariance_cases(void) {
    const problem gqa = {
        .heads = by_size(7, 14, 14), .kv_heads = by_size(1, 2, 2), .keys = {.page_size = 16}};
    CASE ("promises/invariant/decode") batch_invariance(gqa, 1, by_size(2802, 19802, 19802));
    CASE ("promises/invariant/speculation") batch_invariance(gqa, 4, 1100);
    CASE ("promises/invariant/prefill")
        batch_invariance((problem){.heads = 2, .kv_heads = 1, .dim = 128}, 150, 600);
    CASE ("promises/invariant/window")
        batch_invariance((problem){.flags = FOVEA_HAS_WINDOW_LEFT, .window_left = 700, .sinks = true}, 3,
                         2100);
    CASE ("promises/invariant/long-sums") {
        if (needs_sizes(GPU_SIZES)) batch_invariance((problem){.heads = 7, .kv_heads = 1}, 128, 40000);
    }
    CASE ("promises/invariant/fixed-splits") batch_invariance((problem){.splits = 3}, 2, 1300);
    CASE ("promises/invariant/top-k")
        batch_invariance((problem){.heads = 4, .kv_heads = 1, .lists = {1, 1, 200}}, 2, 1300);
    CASE ("promises/invariant/e4m3") batch_invariance((problem){.dim = 128, .q = {FOVEA_E4M3}}, 5, 1300);
    CASE ("promises/invariant/fp8-cache") batch_invariance((problem){.dim = 128, .k = {FOVEA_E4M3}}, 1, 1300);
}

/* ---- Empty calls and host threads ---- */

static void empty_axis(int axis) {
    fovea_attention_args a = make_attention(&(problem){.batch = 2, .heads = 2, .queries = {5}, .keys = {9}});
    fovea_tensor *tensors[] = {&a.q, &a.k, &a.v, &a.out, &a.lse};
    for (int i = 0; i < COUNT_OF(tensors) - (axis == 3); i++) tensors[i]->shape[axis] = 0;
    a.flags |= FOVEA_HAS_SCALE;
    a.scale = 1;
    check_attention(&a);
}

typedef struct {
    fovea_attention_args args;
    pthread_t thread;
} caller;

/* Each thread also keeps a message of its own while the others fail in other ways. */
static void *call_repeatedly(void *argument) {
    fovea_attention_args *args = &((caller *)argument)->args, wrong = *args;
    bool odd = args->q.shape[1] % 2;
    *(odd ? &wrong.splits : &wrong.chunk) = -1;
    for (int i = 0; i < by_size(2, 10, 50); i++) {
        EXPECT_OK(fovea_attention(args));
        expect_refusal(fovea_attention(&wrong), FOVEA_INVALID_ARGUMENT, odd ? "splits" : "chunk");
    }
    EXPECT_OK(fovea_synchronize(settings.device, NULL));
    return NULL;
}

static void host_threads(void) {
    caller callers[4];
    fovea_attention_args problems[COUNT_OF(callers)];
    for (int i = 0; i < COUNT_OF(callers); i++) {
        problems[i] = make_attention(&(problem){.heads = 2,
                                                .dim = 64 << i / 2,
                                                .queries = {1 + 33 * i},
                                                .keys = {300},
                                                .splits = i,
                                                .first_sequence = i});
        callers[i].args = attention_on_device(&problems[i]);
        callers[i].args.on.threads = 1 + (i == 3);
    }
    upload_arrays();
    for (int i = 0; i < COUNT_OF(callers); i++)
        if (pthread_create(&callers[i].thread, NULL, call_repeatedly, &callers[i]))
            abandon("cannot start a thread");
    for (int i = 0; i < COUNT_OF(callers); i++) pthread_join(callers[i].thread, NULL);
    download_arrays();
    for (int i = 0; i < COUNT_OF(callers); i++) compare_attention(&problems[i]);
    expect_no_other_writes();
}

void promise_cases(void) {
    same_bits("prefill", (problem){.batch = 2,
                                   .heads = by_size(2, 4, 40),
                                   .dim = 128,
                                   .queries = {300},
                                   .keys = {300},
                                   .flags = FOVEA_CAUSAL});
    same_bits("decode",
              (problem){.batch = 3,
                        .heads = 8,
                        .kv_heads = 2,
                        .queries = {1},
                        .keys = {.lengths = LENGTHS(by_size(1500, 9000, 20000), 3, 700), .page_size = 16}});
    same_bits("block-lists", (problem){.heads = 4,
                                       .kv_heads = 2,
                                       .queries = {200},
                                       .keys = {by_size(700, 4000, 4000)},
                                       .flags = FOVEA_CAUSAL,
                                       .lists = {64, 64, by_size(4, 40, 40), EACH_HEAD, .counts = true}});
    same_bits("top-k", (problem){.batch = 2,
                                 .heads = 8,
                                 .kv_heads = 2,
                                 .queries = {2},
                                 .keys = {by_size(900, 5000, 5000), .page_size = 16},
                                 .lists = {1, 1, by_size(300, 2500, 2500), .bad_share = 10}});
    invariance_cases();
    for (int axis = 0; axis < 4; axis++)
        CASE ("promises/empty-axis/%d", axis) empty_axis(axis);
    CASE ("promises/host-threads") host_threads();
}
