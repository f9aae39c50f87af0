/* backward/hard/: inputs on which other libraries' gradients have been wrong. */
#include <math.h>

#include "cases/cases.h"

static void work_cases(void) {
    const side stops_short = {.lengths = LENGTHS(500, 444), .form = PACKED, .spare = 2};
    CASE ("backward/hard/unwritten-rows")
        CHECK_BACKWARD(.batch = 2, .queries = stops_short, .keys = stops_short);
    for (batching form = PADDED; form <= PACKED; form++)
        CASE ("backward/hard/empty-work/%s", form == PACKED ? "packed" : "padded")
            CHECK_BACKWARD(.batch = 4,
                           .queries = {.lengths = LENGTHS(0, 0, by_size(255, 1023, 1023), 5), .form = form},
                           .keys = {.lengths = LENGTHS(0, 1, by_size(509, 2045, 2045), 0), .form = form});
    CASE ("backward/hard/rows-that-see-nothing")
        CHECK_BACKWARD(.heads = 2, .queries = {300}, .keys = {70}, .flags = FOVEA_CAUSAL,
                       .gradients = {.d_lse = true});
    CASE ("backward/hard/keys-that-nobody-sees")
        CHECK_BACKWARD(.heads = 2, .queries = {40}, .keys = {500}, .window_left = 100, .flags = FOVEA_CAUSAL);
    const int dims[][2] = {{72, 72}, {104, 104}, {192, 128}};
    for (int i = 0; i < COUNT_OF(dims); i++)
        CASE ("backward/hard/padded-channels/%d", dims[i][0])
            CHECK_BACKWARD(.heads = 2, .dim = dims[i][0], .dim_v = dims[i][1], .queries = {150},
                           .keys = {150});
    CASE ("backward/hard/only-the-bias")
        CHECK_BACKWARD(.batch = 3, .heads = 4, .queries = {50}, .keys = {77},
                       .bias = {FOVEA_BF16, .broadcast = OVER_BATCH}, .gradients = {WANT_D_BIAS});
    CASE ("backward/hard/many-steps") /* on one multiprocessor, where no tile of keys is cut into parts */
        CHECK_BACKWARD(.heads = 8, .kv_heads = 1, .dim = 16, .queries = {330}, .keys = {250},
                       .mask = {FOVEA_BIT, .hidden_share = 50, .tile = 128}, .sm_margin = 1000);
    CASE ("backward/hard/dropout-of-everything")
        CHECK_BACKWARD(.queries = {70}, .keys = {90}, .dropout = 1, .gradients = {.d_lse = true});
    CASE ("backward/hard/dropout-counters") /* more than 2^32 weights */
        if (needs_sizes(CPU_SIZES))
            CHECK_BACKWARD(.heads = 2, .dim = 16, .queries = {65536}, .keys = {65536}, .flags = FOVEA_CAUSAL,
                           .window_left = by_size(0, 100, 4096), .dropout = 0.2);
}

static void stride_cases(void) {
    problem p = {.batch = 2, .heads = 2, .queries = {130}, .keys = {130}};
    const layout orders[] = {SEQUENCE_MAJOR, MISALIGNED, KEY_CONTIGUOUS};
    for (int i = 0; i < COUNT_OF(orders); i++) {
        p.gradients.d_out_order = orders[i];
        CASE ("backward/hard/d-out/%s", layout_name(orders[i])) check_backward_problem(&p);
    }
    CASE ("backward/hard/d-out/expanded") { /* the gradient of a sum */
        fovea_backward_args b = make_backward(&p);
        b.d_out = new_tensor(INPUT, FOVEA_BF16, DENSE, 1, 1, 1, 1);
        set_all(&b.d_out, 1);
        for (int axis = 0; axis < 4; axis++) b.d_out = slice(b.d_out, axis, 0, b.forward->out.shape[axis], 0);
        check_backward(&b);
    }
}

/* With lse below -88, a key of a tile's padding that is scored 0 has an infinite weight. */
static void low_scores(int tokens) {
    fovea_backward_args b = make_backward(&(problem){.queries = {tokens}, .keys = {tokens}});
    set_all(&b.forward->q, 4);
    set_all(&b.forward->k, -4);
    check_backward(&b);
}

/* The lse of such a row cannot tell how many keys share it. */
static void lowest_bias(int dtype) {
    fovea_backward_args b =
        make_backward(&(problem){.queries = {70}, .keys = {150}, .q = {dtype}, .bias = {dtype}});
    const place row = {0, 9, 0};
    set_row_to(&b.forward->bias, row, -largest_finite(dtype));
    if (!run_library_forward(&b) || !run_backward(&b)) return;
    accept_gradients(&b);
    const fovea_tensor *gradients[] = {&b.dq, &b.dk, &b.dv, &b.d_bias};
    for (int i = 0; i < COUNT_OF(gradients); i++)
        for (int64_t r = 0; r < row_count(gradients[i]); r++)
            EXPECT(row_is_finite(gradients[i], nth_row(gradients[i], r)));
    set_row_to(&b.d_out, row, 0);
    check_backward(&b);
}

/* Runs both passes, and judges the gradients by the reference's own, unrounded `out`. */
static verdict judge_both_passes(fovea_backward_args b) {
    if (!run_library_forward(&b) || !run_backward(&b)) return (verdict){0};
    accept_gradients(&b);
    fovea_attention_args exact = *b.forward;
    exact.out = new_tensor_like(&exact.out, INPUT, FOVEA_F32, DENSE);
    write_attention(&exact);
    b.forward = &exact;
    return judge_gradients(&b, case_sample());
}

static void common_part(void) {
    fovea_backward_args b = make_backward(
        &(problem){.queries = {128}, .keys = {512}, .out = {FOVEA_F32}, .gradients = {WANT_DQ}});
    set_all_normal(&b.forward->k, 4, 1);
    set_all_normal(&b.forward->v, 2, 0.1);
    verdict v = judge_both_passes(b);
    note("error=%.2g", v.error);
    EXPECT(v.error < 0.25);
}

/* Attention to some of the keys, as one of several parts that are merged, has these `out` and `lse`. */
static void part_of_the_keys(void) {
    fovea_backward_args b = make_backward(&(problem){.heads = 2, .queries = {100}, .keys = {300}});
    if (!run_forward(&b)) return;
    fovea_tensor *halved[] = {&forward_of(&b)->k, &forward_of(&b)->v, &b.dk, &b.dv};
    for (int i = 0; i < COUNT_OF(halved); i++) *halved[i] = slice(*halved[i], 1, 150, 150, 1);
    if (!run_backward(&b)) return;
    accept_gradients(&b);
    expect_verdict(judge_gradients(&b, case_sample()));
}

/* The call on one half of the keys, whose results are merged into those of `whole`. It has the gradients that
 * come back through the merge, and a `dq` of its own. */
static fovea_backward_args half_of_merge(const fovea_backward_args *whole, int half) {
    fovea_backward_args b = *whole;
    fovea_attention_args *a = new_scratch(sizeof *a);
    *a = *whole->forward;
    b.forward = a;
    int64_t keys = a->k.shape[1] / 2;
    fovea_tensor *halved[] = {&a->k, &a->v, &b.dk, &b.dv}, *own[] = {&a->out, &a->lse, &b.d_out, &b.d_lse};
    for (int i = 0; i < COUNT_OF(halved); i++) *halved[i] = slice(*halved[i], 1, half * keys, keys, 1);
    for (int i = 0; i < COUNT_OF(own); i++) *own[i] = new_tensor_like(own[i % 2], INPUT, FOVEA_F32, DENSE);
    b.dq = new_tensor_like(&b.dq, OUTPUT, FOVEA_F32, DENSE);
    write_attention(a);
    for (int64_t r = 0; r < row_count(&a->out); r++) {
        place at = nth_row(&a->out, r);
        double weight = exp(get(&a->lse, at, 0) - get(&whole->forward->lse, at, 0)), d_lse = 0;
        for (int c = 0; c < a->out.shape[3]; c++) {
            double d_out = weight * get(&whole->d_out, at, c);
            set(&b.d_out, at, c, d_out);
            d_lse += d_out * (get(&a->out, at, c) - get(&whole->forward->out, at, c));
        }
        set(&b.d_lse, at, 0, d_lse);
    }
    return b;
}

static void merged_halves(void) {
    fovea_backward_args whole =
        make_backward(&(problem){.heads = 2, .queries = {100}, .keys = {180}, .q = {FOVEA_F32}});
    write_attention(whole.forward);
    set_all(&whole.dq, 0);
    for (int half = 0; half < 2; half++) {
        fovea_backward_args b = half_of_merge(&whole, half);
        if (!run_backward(&b)) return;
        accept_gradients(&b);
        for (int64_t r = 0; r < row_count(&b.dq); r++) {
            place at = nth_row(&b.dq, r);
            for (int c = 0; c < b.dq.shape[3]; c++)
                set(&whole.dq, at, c, get(&whole.dq, at, c) + get(&b.dq, at, c));
        }
    }
    expect_verdict(judge_gradients(&whole, case_sample()));
}

/* As in a graph that is replayed: the same arguments, and another state each time. */
static void dropout_state(void) {
    fovea_backward_args b = make_backward(&(problem){.queries = {70}, .keys = {90}, .dropout = 0.5});
    uint64_t *state = new_array(2 * sizeof *state, INPUT);
    forward_of(&b)->dropout_state = state;
    expect_verdict(judge_both_passes(b));
    double before = get(&b.dv, (place){0}, 0);
    state[1] += 4;
    expect_verdict(judge_both_passes(b));
    EXPECT(get(&b.dv, (place){0}, 0) != before);
}

/* Terms of one sign, so that an accumulator which truncates drifts. */
static void long_sum(int dtype) {
    enum { QUERIES = 1 << 19 };
    if (!needs_sizes(GPU_SIZES)) return;
    fovea_backward_args b = make_backward(&(problem){.heads = 8,
                                                     .kv_heads = 1,
                                                     .dim = 16,
                                                     .queries = {QUERIES},
                                                     .keys = {4},
                                                     .q = {dtype},
                                                     .gradients = {WANT_DK | WANT_DV}});
    set_all_normal(&b.d_out, 0x1p-8, 0x1p-11);
    check_backward(&b);
}

void backward_hard_cases(void) {
    work_cases();
    stride_cases();
    CASE ("backward/hard/low-scores/704") low_scores(704);
    CASE ("backward/hard/low-scores/75") low_scores(75);
    CASE ("backward/hard/common-part") common_part();
    CASE ("backward/hard/part-of-the-keys") part_of_the_keys();
    CASE ("backward/hard/merged-halves") merged_halves();
    CASE ("backward/hard/dropout-state") dropout_state();
    CASE ("backward/hard/d-lse")
        CHECK_BACKWARD(.queries = {100}, .keys = {150}, .sinks = true, .gradients = {.d_lse = true});
    const int types[] = {FOVEA_BF16, FOVEA_F16, FOVEA_F32};
    for (int t = 0; t < COUNT_OF(types); t++) {
        const char *name = fovea_dtype_name(types[t]);
        CASE ("backward/hard/lowest-bias/%s", name) lowest_bias(types[t]);
        CASE ("backward/hard/long-sum/%s", name) long_sum(types[t]);
        for (int gain = 1; gain <= 6; gain += gain == 1 ? 2 : 3)
            CASE ("backward/hard/both-passes/%s/gain-%d", name, gain)
                expect_verdict(judge_both_passes(make_backward(&(problem){.dim = t ? 64 : 128,
                                                                          .queries = {200},
                                                                          .keys = {300},
                                                                          .q = {types[t]},
                                                                          .q_gain = (float)gain})));
    }
}
