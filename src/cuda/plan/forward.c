#include "cuda/plan/forward.h"

#include "core/rules/element.h"
#include "core/status.h"
#include "cuda/plan/distribute.h"
#include "cuda/plan/layouts.h"

static int64_t reserve(fv_workspace *workspace, int64_t bytes) {
    int64_t offset = workspace->bytes;
    workspace->bytes += round_up(bytes, 256);
    return bytes ? offset : -1;
}

/* A tree mask is short and its columns start anywhere in a block, so it is always tested. */
static int64_t lay_out_summary(const fv_attention *a, int32_t keys, fv_view *summary) {
    if (!a->mask.dtype || a->flags & FOVEA_TREE_MASK || a->mask.shape[CHANNEL] <= 1) return 0;
    *summary = a->mask;
    summary->dtype = FOVEA_I32;
    summary->shape[CHANNEL] = 2 * ceil_div(min_i32(a->mask.shape[CHANNEL], a->kv_seqs.capacity), 32 * keys);
    return fv_make_contiguous(summary) * (int64_t)sizeof(uint32_t);
}

static void reserve_results(fv_workspace *workspace, const fv_tiled *t, int64_t summary_bytes,
                            int64_t partial_rows) {
    workspace->mask_summary = reserve(workspace, summary_bytes);
    workspace->partial_statistics = reserve(workspace, partial_rows * (int64_t)sizeof(fv_statistics));
    workspace->partial_out = reserve(workspace, partial_rows * t->partial_dim * (int64_t)sizeof(float));
}

/* Lays out what this call uses, and bounds what a call with smaller shapes or other hints would. */
static void plan_workspace(const fv_choice *choice, fv_attention_plan *plan) {
    fv_tiled *t = &plan->tiled;
    const fv_attention *a = &t->problem;
    int64_t entry_bytes = lengths_are_known(a) ? 0 : a->batch * (int64_t)sizeof(fv_sequence_work);
    fv_workspace *used = &plan->workspace, bound = *used;
    fv_view finest;
    reserve(&bound, entry_bytes);
    reserve(&bound, sizeof *t->claims);
    reserve_results(&bound, t, lay_out_summary(a, choice->fewest_keys, &finest),
                    fv_most_partial_rows(t, choice));
    plan->workspace_bound = bound.bytes;

    used->schedule = reserve(used, plan->schedule_blocks ? entry_bytes : 0);
    used->claims = reserve(used, plan->schedule_blocks ? sizeof *t->claims : 0);
    reserve_results(used, t, lay_out_summary(a, t->tiling.keys, &t->mask_summary), t->partial_rows);
}

/* Key lengths without query lengths mean a dense cache; with them, a padded batch. */
static bool keys_are_cached(const fv_attention *a) {
    const fv_sequences *kv = &a->kv_seqs;
    return kv->k_pages || kv->slots || (kv->lengths && !kv->offsets && !a->q_seqs.lengths);
}

/* Lays out copies of the operands that need one. False if one of them is a cache. */
static bool plan_repacking(fv_attention_plan *plan, const fv_variant *kernel) {
    fv_attention *a = &plan->tiled.problem;
    for (int i = 0; i < OPERAND_COUNT; i++) {
        fv_view *view = operand_of(a, i);
        plan->workspace.operands[i] = -1;
        if (!view->dtype || fv_is_loadable(view) || (view == &a->v && fv_is_loadable_by_keys(a, kernel)))
            continue;
        if ((view == &a->k || view == &a->v) && keys_are_cached(a)) return false;
        int32_t bytes = dtype_bytes(view->dtype);
        view->shape[CHANNEL] = (int32_t)round_up(view->shape[CHANNEL], ROW_ALIGNMENT / bytes);
        plan->workspace.operands[i] = reserve(&plan->workspace, fv_make_contiguous(view) * bytes);
        plan->repacked |= 1u << i;
    }
    return true;
}

static fovea_status plan_tiled(const fv_gpu *gpu, const fv_choice *choice, fv_attention_plan *plan) {
    fv_tiled *t = &plan->tiled;
    const fv_attention *a = &t->problem;
    plan->kernel = choice->kernel, t->tiling = choice->tiling;
    t->tiling.via_partials = !fv_is_storable(&a->out);
    t->tiling.staged = fv_is_stageable(a, &fv_variants[plan->kernel], t->tiling.pack);
    t->tiling.simple_epilogue =
        t->tiling.staged && !a->lse.dtype && !a->row_max.dtype && !a->sinks && !a->out_scale.data;
    t->partial_dim = (int32_t)round_up(a->dim_v, 4), t->out_bytes = dtype_bytes(a->out.dtype);
    TRY(fv_plan_grids(gpu, choice, plan));
    plan_workspace(choice, plan);

    const int32_t *summary = t->mask_summary.shape;
    plan->summarize_blocks =
        fv_striding_grid(gpu, KERNEL_summarize, (int64_t)summary[BATCH] * summary[TOKEN]);
    return FOVEA_OK;
}

fovea_status fv_plan_attention(const fv_attention *a, const fv_gpu *gpu, int32_t sm_margin,
                               fv_attention_plan *plan) {
    *plan = (fv_attention_plan){.tiled.problem = *a};
    fv_separate_latent(&plan->tiled.problem);
    if (a->dim && a->dim_v && a->kv_seqs.capacity) {
        fv_choice choice = fv_choose_kernel(&plan->tiled.problem, gpu, sm_margin);
        if (choice.kernel != KERNEL_plain && plan_repacking(plan, &fv_variants[choice.kernel]))
            return plan_tiled(gpu, &choice, plan);
    }

    /* The plain kernel reads everything in place. */
    int64_t blocks = ceil_div_i64(query_tokens(a) * a->heads, fv_variants[KERNEL_plain].rows);
    *plan = (fv_attention_plan){
        .kernel = KERNEL_plain, .tiled.problem = *a, .blocks = min_i64(blocks, MAX_EXTENT)};
    return FOVEA_OK;
}
