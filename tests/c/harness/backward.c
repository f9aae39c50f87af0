#include "harness/backward.h"

/* ---- Building ---- */

static fovea_tensor new_incoming(const fovea_attention_args *a, const fovea_tensor *like, int dtype,
                                 layout order) {
    fovea_tensor t = new_tensor_like(like, INPUT, dtype, order);
    uint64_t key = draw_key();
    for (int64_t b = 0; b < sequence_count(a); b++) {
        int64_t heads = t.shape[2], rows = sequence_length(&a->q, &a->q_seqs, b) * heads;
#pragma omp parallel for if (rows * t.shape[3] >= WORTH_THREADS)
        for (int64_t r = 0; r < rows; r++)
            set_row_normal(&t, locate(&a->q, &a->q_seqs, NULL, b, r / heads, r % heads), mix(mix(key, b), r),
                           0, 1);
    }
    return t;
}

/* The gradients of a fused tensor are fused too. */
static void add_gradients(fovea_backward_args *b, const problem *p) {
    const fovea_attention_args *a = b->forward;
    const gradient_options *g = &p->gradients;
    int dtype = g->f32 ? FOVEA_F32 : a->q.dtype, unwanted = g->only ? ~g->only : 0;
    if (p->stored == FUSED_QKV) {
        int64_t heads = a->q.shape[2], kv_heads = a->k.shape[2];
        fovea_tensor all = new_tensor(OUTPUT, dtype, g->order, a->q.shape[0], a->q.shape[1],
                                      heads + 2 * kv_heads, a->q.shape[3]);
        b->dq = slice(all, 2, 0, heads, 1);
        b->dk = slice(all, 2, heads, kv_heads, 1);
        b->dv = slice(all, 2, heads + kv_heads, kv_heads, 1);
    } else {
        b->dq = new_tensor_like(&a->q, OUTPUT, dtype, g->order);
        b->dk = new_tensor_like(&a->k, OUTPUT, dtype, g->order);
        b->dv = new_tensor_like(&a->v, OUTPUT, dtype, g->order);
    }
    if (unwanted & WANT_DQ) b->dq = (fovea_tensor){0};
    if (unwanted & WANT_DK) b->dk = (fovea_tensor){0};
    if (unwanted & WANT_DV) b->dv = (fovea_tensor){0};
    if (a->bias.dtype && !(unwanted & WANT_D_BIAS))
        b->d_bias = new_tensor_like(&a->bias, OUTPUT, g->f32 ? FOVEA_F32 : a->bias.dtype, g->order);
    if (a->sinks && !(unwanted & WANT_D_SINKS)) b->d_sinks = new_array(a->q.shape[2] * 4, OUTPUT);
}

fovea_backward_args make_backward(const problem *p) {
    const gradient_options *g = &p->gradients;
    fovea_attention_args *a = new_scratch(sizeof *a);
    *a = make_attention(p);
    fovea_backward_args b = FOVEA_BACKWARD_ARGS(.on = a->on, .forward = a);
    b.d_out = new_incoming(a, &a->out, a->q.dtype, g->d_out_order);
    if (g->d_lse) b.d_lse = new_incoming(a, &a->lse, FOVEA_F32, g->d_out_order);
    add_gradients(&b, p);
    note("d_out=%s%s gradients=%s%s%s%s%s/%s%s", layout_name(g->d_out_order), g->d_lse ? " d_lse" : "",
         b.dq.dtype ? "q" : "", b.dk.dtype ? "k" : "", b.dv.dtype ? "v" : "", b.d_bias.dtype ? "b" : "",
         b.d_sinks ? "s" : "", layout_name(g->order), g->f32 ? "/f32" : "");
    return b;
}

fovea_attention_args *forward_of(const fovea_backward_args *args) {
    return (fovea_attention_args *)args->forward;
}

/* ---- Running ---- */

fovea_backward_args backward_on_device(const fovea_backward_args *args) {
    fovea_backward_args b = *args;
    fovea_attention_args *forward = new_scratch(sizeof *forward);
    *forward = attention_on_device(args->forward);
    b.forward = forward;
    b.on.device = settings.device;
    fovea_tensor *tensors[] = {&b.d_out, &b.d_lse, &b.dq, &b.dk, &b.dv, &b.d_bias};
    for (int i = 0; i < COUNT_OF(tensors); i++) *tensors[i] = tensor_on_device(*tensors[i]);
    b.d_sinks = on_device(b.d_sinks);
    return b;
}

bool run_library_forward(const fovea_backward_args *args) {
    fovea_attention_args a = attention_on_device(args->forward);
    a.flags |= FOVEA_KEEP_PADDING;
    a.row_max = (fovea_tensor){0};
    upload_arrays();
    if (!EXPECT_OK(fovea_attention(&a))) return false;
    download_arrays();
    accept_tensor(&args->forward->out);
    accept_tensor(&args->forward->lse);
    return true;
}

bool run_forward(const fovea_backward_args *args) {
    if (!settings.simulated && attention_work(args->forward) > case_sample().budget)
        return run_library_forward(args);
    write_attention(args->forward);
    return true;
}

bool run_backward(const fovea_backward_args *args) {
    fovea_backward_args b = backward_on_device(args);
    fovea_plan plan = {.size = sizeof plan};
    void *workspace = NULL;
    if (!EXPECT_OK(fovea_attention_backward_plan(&b, &plan)) || !follow_plan(&plan, &b.on, &workspace))
        return false;
    bool ran = EXPECT_OK(fovea_attention_backward(&b));
    download_arrays();
    accept_bytes(workspace, (int64_t)b.on.workspace_bytes);
    return ran;
}

void accept_gradients(const fovea_backward_args *b) {
    accept_tensor(&b->dq);
    accept_tensor(&b->dk);
    accept_tensor(&b->dv);
    accept_tensor(&b->d_bias);
    if (b->d_sinks) accept_bytes(b->d_sinks, b->forward->q.shape[2] * 4);
    expect_no_other_writes();
}

/* Spares the forward pass of a case that is refused or left out. */
static bool will_run(const fovea_backward_args *args) {
    fovea_backward_args b = backward_on_device(args);
    fovea_plan plan = {.size = sizeof plan};
    return EXPECT_OK(fovea_attention_backward_plan(&b, &plan)) && is_selected(&plan);
}

void check_backward(const fovea_backward_args *args) {
    if (!will_run(args) || !run_forward(args) || !run_backward(args)) return;
    accept_gradients(args);
    expect_verdict(judge_gradients(args, case_sample()));
}

void check_backward_problem(const problem *description) {
    if (case_is_decided()) return;
    fovea_backward_args args = make_backward(description);
    check_backward(&args);
}
