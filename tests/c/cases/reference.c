/* reference/: the reference's gradients, and the judge of gradients, beside finite differences of its
 * attention. The library does not run. */
#include <math.h>

#include "cases/cases.h"

/* The number whose gradients the backward pass gives. */
static double loss(const fovea_backward_args *b) {
    const fovea_attention_args *a = b->forward;
    int64_t group = a->q.shape[2] / a->k.shape[2];
    double sum = 0;
    for (int64_t n = 0; n < sequence_count(a) * a->k.shape[2]; n++) {
        reference_keys keys = gather_keys(a, n / a->k.shape[2], n % a->k.shape[2]);
        for (int64_t r = 0; r < keys.queries * group; r++) {
            place at = locate(&a->q, &a->q_seqs, NULL, keys.sequence, r / group,
                              n % a->k.shape[2] * group + r % group);
            reference_row row;
            attend(&keys, r / group, at.head, &row);
            for (int64_t c = 0; c < a->v.shape[3]; c++) sum += get(&b->d_out, at, c) * row.out[c];
            if (isfinite(row.lse)) sum += get(&b->d_lse, at, 0) * row.lse;
        }
        release_keys(&keys);
    }
    return sum;
}

static void difference(const fovea_backward_args *b, const fovea_tensor *input,
                       const fovea_tensor *gradient) {
    const double step = 0x1p-12;
    for (int64_t n = 0; n < row_count(gradient) * gradient->shape[3]; n++) {
        place at = nth_row(input, n / input->shape[3]);
        int64_t channel = n % input->shape[3];
        double x = get(input, at, channel), above = (float)(x + step), below = (float)(x - step);
        set(input, at, channel, above);
        double rise = loss(b);
        set(input, at, channel, below);
        rise -= loss(b);
        set(input, at, channel, x);
        set(gradient, at, channel, isfinite(x) ? rise / (above - below) : 0);
    }
}

static fovea_tensor per_head(const float *values, const fovea_attention_args *a) {
    return values ? fovea_contiguous(values, FOVEA_F32, 1, 1, a->q.shape[2], 1) : (fovea_tensor){0};
}

static void finite_differences(problem p) {
    p.batch = 2;
    p.heads = 4;
    p.kv_heads = 2;
    p.dim = 3;
    p.dim_v = 2;
    p.queries = (side){.lengths = LENGTHS(5, 3), .form = PACKED, .spare = 1};
    p.keys = (side){.lengths = LENGTHS(4, 7)};
    p.q.dtype = FOVEA_F32;
    p.gradients.d_lse = true;
    fovea_backward_args b = make_backward(&p);
    const fovea_attention_args *a = b.forward;
    const fovea_tensor inputs[] = {a->q, a->k, a->v, a->bias, per_head(a->sinks, a)};
    const fovea_tensor gradients[] = {b.dq, b.dk, b.dv, b.d_bias, per_head(b.d_sinks, a)};
    write_attention(a);
    for (int i = 0; i < COUNT_OF(inputs); i++) difference(&b, &inputs[i], &gradients[i]);
    expect_verdict(judge_gradients(&b, case_sample()));

    for (int i = 0; i < COUNT_OF(gradients); i++) { /* one element that is slightly off must show */
        if (!gradients[i].dtype) continue;
        double right = get(&gradients[i], (place){0}, 0);
        set(&gradients[i], (place){0}, 0, right + 2e-3);
        EXPECT(judge_gradients(&b, case_sample()).fault[0]);
        set(&gradients[i], (place){0}, 0, right);
    }
}

void reference_cases(void) {
    const pattern bias = {FOVEA_F32, .broadcast = OVER_HEADS, .hidden_share = 20};
    CASE ("reference/plain") finite_differences((problem){0});
    CASE ("reference/masks")
        finite_differences(
            (problem){.flags = FOVEA_CAUSAL, .window_left = 3, .mask = {FOVEA_BOOL, .hidden_share = 20}});
    CASE ("reference/scores")
        finite_differences(
            (problem){.scale = -0.7f, .softcap = 1.5f, .alibi = true, .bias = bias, .sinks = true});
    CASE ("reference/lists")
        finite_differences(
            (problem){.bias = bias, .lists = {2, 2, 4, EACH_HEAD, .bad_share = 10, .repeated_share = 40}});
    CASE ("reference/dropout")
        finite_differences((problem){.flags = FOVEA_CAUSAL, .bias = bias, .sinks = true, .dropout = 0.3});
}
