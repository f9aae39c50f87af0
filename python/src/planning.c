/* Planning a call of attention: for its workspace, and to warn when it lands on the plain kernel. */
#include "call.h"

static fovea_status plan_pass(fv_passes *passes, fovea_plan *plan) {
    *plan = (fovea_plan){.size = sizeof *plan};
    if (!passes->backward.size) return fovea_attention_plan(&passes->forward, plan);
    passes->backward.forward = &passes->forward;
    return fovea_attention_backward_plan(&passes->backward, plan);
}

fovea_plan fv_plan(fv_call *call, fv_passes *passes) {
    fovea_plan plan = {0};
    if (!call->failed) call->failed = !fv_succeeded(plan_pass(passes, &plan));
    return plan;
}

/* ---- The warning ----
 *
 * The reason is found by experiment, so it stays true whatever kernels a build has: the call is made more
 * ordinary step by step and planned again, and the step that gets it off the plain kernel is the cure. */

static bool is_plain(const fovea_plan *plan) {
    return strncmp(plan->kernel, "plain", strlen("plain")) == 0;
}

/* Multiply-adds from which a call is large. They take the plain kernel about 0.1 ms on an H100. */
static const double large_work = 1 << 27;

static bool is_large(const fovea_attention_args *a) {
    const fovea_sequences *kv = &a->kv_seqs;
    double keys = (double)a->k.shape[1];
    if (kv->pages.k) keys *= (double)kv->pages.columns;
    if (kv->offsets) keys /= (double)(a->batch ? a->batch : 1);
    const fovea_key_lists *lists = &a->key_lists;
    if (lists->entries.dtype)
        keys = (double)lists->entries.shape[3] * (double)(lists->key_block ? lists->key_block : 1);
    double rows = (double)a->q.shape[0] * (double)a->q.shape[1] * (double)a->q.shape[2];
    return rows * keys * (double)(a->q.shape[3] + a->v.shape[3]) >= large_work;
}

/* Makes every tensor that has channels aligned and contiguous. A `dtype` or `dim` of 0 keeps its own. */
static void remake(fv_passes *passes, fovea_dtype dtype, int64_t dim) {
    fovea_attention_args *a = &passes->forward;
    fovea_backward_args *b = &passes->backward;
    fovea_tensor *tensors[] = {&a->q, &a->k, &a->v, &a->q_v, &a->out, &b->d_out, &b->dq, &b->dk, &b->dv};
    for (size_t i = 0; i < sizeof tensors / sizeof tensors[0]; i++) {
        fovea_tensor old = *tensors[i];
        if (!old.dtype) continue;
        *tensors[i] = fovea_contiguous(NULL, dtype ? dtype : (fovea_dtype)old.dtype, old.shape[0],
                                       old.shape[1], old.shape[2], dim ? dim : old.shape[3]);
        if (!dtype) tensors[i]->scale = old.scale;
    }
    if (dtype) a->k_row_scales = a->v_row_scales = (fovea_tensor){0};
}

/* Where the lists named rows of the whole cache, each sequence then owns one page. */
static void remove_lists(fovea_attention_args *a) {
    fovea_tensor *pools[] = {&a->k, &a->v, &a->k_row_scales, &a->v_row_scales};
    for (size_t i = 0; i < sizeof pools / sizeof pools[0]; i++)
        if (a->flags & FOVEA_WHOLE_CACHE && pools[i]->dtype) pools[i]->shape[0] = a->batch;
    a->flags &= ~(uint32_t)FOVEA_WHOLE_CACHE;
    a->key_lists = (fovea_key_lists){0};
}

typedef enum { LAYOUT, D_BIAS, DROPOUT, BIAS, LISTS, HEAD_SIZE, LATENT, TYPE, BUILD } cause;

static const char *const advice[] = {
    [LAYOUT] =
        "the hardware cannot address its KV cache, which is never copied. Store the cache with adjacent "
        "channels, and with every head at a multiple of 16 bytes",
    [D_BIAS] =
        "no faster kernel for these inputs gives the gradient of a bias. Detach the bias if it is fixed",
    [DROPOUT] = "no faster kernel for these inputs has dropout. Leave out dropout_p if you can",
    [BIAS] = "no faster kernel for these inputs takes a bias. Pass a mask or alibi_slopes if either will do",
    [LISTS] =
        "no faster kernel for these inputs takes such key lists. Use blocks of 64 or 128 queries, or a mask",
    [HEAD_SIZE] =
        "no faster kernel for its type and options has this head size. Use smaller heads, padded to a "
        "multiple of 16 bytes",
    [LATENT] = "no faster kernel takes q_v at these sizes. Concatenate q with q_v, and k with v",
    [TYPE] = "no faster kernel for this GPU takes its types. Cast q, k and v to float16",
    [BUILD] = "this build has no faster kernel for it on this GPU. `fovea info` lists the kernels",
};

static void remove_cause(fv_passes *passes, cause which) {
    enum { USUAL_DIM = 64 };
    switch (which) {
    case LAYOUT: remake(passes, 0, 0); break;
    case D_BIAS: passes->backward.d_bias = (fovea_tensor){0}; break;
    case DROPOUT: passes->forward.dropout_p = 0; break;
    case BIAS: passes->forward.bias = (fovea_tensor){0}; break;
    case LISTS: remove_lists(&passes->forward); break;
    case HEAD_SIZE: remake(passes, 0, USUAL_DIM); break;
    case LATENT: passes->forward.q_v = (fovea_tensor){0}; break;
    case TYPE: remake(passes, FOVEA_F16, 0); break;
    case BUILD: break;
    }
}

static cause find_cause(const fv_passes *passes) {
    fv_passes trial = {.forward = passes->forward};
    if (passes->backward.size) trial.backward = passes->backward;
    for (cause which = LAYOUT; which < BUILD; which++) {
        fovea_plan plan;
        remove_cause(&trial, which);
        if (plan_pass(&trial, &plan) == FOVEA_OK && !is_plain(&plan)) return which;
    }
    return BUILD;
}

static void warn_once(fv_call *call, const fv_passes *passes) {
    static bool warned[BUILD + 1]; /* under the GIL */
    cause which = find_cause(passes);
    if (warned[which]) return;
    warned[which] = true;
    call->failed =
        PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "fovea.%s runs on the slow `plain` kernel, because %s.",
                         call->function, advice[which]) < 0;
}

void fv_prepare(fv_call *call, fv_passes *passes, fovea_executor *on) {
    if (on->device == FOVEA_CPU) return;
    fovea_plan plan = fv_plan(call, passes);
    if (!call->failed && is_plain(&plan) && is_large(&passes->forward)) warn_once(call, passes);
    if (call->failed || on->workspace || plan.workspace_bytes == 0) return;
    on->workspace = fv_borrow_workspace(call, plan.workspace_bytes);
    on->workspace_bytes = on->workspace ? plan.workspace_bytes : 0;
}
