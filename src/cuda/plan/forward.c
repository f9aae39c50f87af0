#include "cuda/plan/forward.h"

#include "core/backend.h"
#include "core/status.h"
#include "cuda/plan/tuning.h"
#include "cuda/plan/workspace.h"

/* A tree mask is short and its columns start anywhere in a block, so it is always tested. So is any mask in
 * top-k attention. */
static int64_t lay_out_summary(const fv_attention *a, int32_t keys, fv_view *summary) {
    if (!(a->features & FEATURE_MASK) || a->mask.shape[CHANNEL] <= 1 || is_top_k(a)) return 0;
    *summary = a->mask;
    summary->dtype = FOVEA_I32;
    summary->shape[CHANNEL] = 2 * ceil_div(min_i32(a->mask.shape[CHANNEL], a->kv_seqs.capacity), 32 * keys);
    return fv_make_contiguous(summary) * (int64_t)sizeof(uint32_t);
}

static void reserve_results(fv_workspace *workspace, const fv_tiled *t, int64_t summary_bytes,
                            int64_t partial_rows) {
    workspace->mask_summary = reserve(&workspace->bytes, summary_bytes);
    workspace->partial_statistics = reserve(&workspace->bytes, partial_rows * (int64_t)sizeof(fv_statistics));
    workspace->partial_out =
        reserve(&workspace->bytes, partial_rows * t->partial_dim * (int64_t)sizeof(float));
}

/* Lays out what this call uses, and bounds what a call with smaller shapes or other hints would. */
static void plan_workspace(const fv_choice *choice, fv_attention_plan *plan) {
    fv_tiled *t = &plan->tiled;
    const fv_attention *a = &t->problem;
    int64_t schedule_bytes = lengths_are_known(a) ? 0 : a->batch * (int64_t)sizeof(fv_sequence_work);
    int64_t order_bytes =
        a->features & FEATURE_BLOCK_LISTS ? ORDERED_ITEMS * (int64_t)sizeof *t->item_order : 0;
    fv_workspace *used = &plan->workspace, bound = *used;
    fv_view finest;
    reserve(&bound.bytes, schedule_bytes);
    reserve(&bound.bytes, sizeof *t->claims);
    reserve(&bound.bytes, order_bytes);
    reserve_results(&bound, t, lay_out_summary(a, choice->fewest_keys, &finest),
                    fv_most_partial_rows(t, choice));
    plan->workspace_bound = bound.bytes;

    used->schedule = reserve(&used->bytes, plan->grids.schedule ? schedule_bytes : 0);
    used->claims = reserve(&used->bytes, plan->grids.schedule ? sizeof *t->claims : 0);
    used->item_order = reserve(&used->bytes, plan->grids.order_items ? order_bytes : 0);
    reserve_results(used, t, lay_out_summary(a, t->tiling.keys, &t->mask_summary), t->partial_rows);
}

/* Whether each key meets so many rows that V is better turned once, by a copy, than by every tile. No key may
 * be dead. The answer never changes from no to yes as a call shrinks, so the workspace's bound holds. */
static bool orders_values(const fv_attention *a, const fv_gpu *gpu, fv_kernel kernel) {
    if (!fv_variants[kernel].linear || !fv_kernel_runs_on(KERNEL_order_values, gpu)) return false;
    if (!fv_is_loadable(&a->v) || fv_keys_are_cached(a)) return false;
    if (!lengths_are_static(&a->q_seqs) || !lengths_are_static(&a->kv_seqs)) return false;
    if (!hides_keys_only_by(a, FEATURE_WINDOW_RIGHT) || a->flags & FOVEA_TOP_LEFT) return false;
    int64_t rows = (int64_t)a->q_seqs.capacity * a->group / (a->features & FEATURE_WINDOW_RIGHT ? 2 : 1);
    return rows >= LEAST_ORDERING_ROWS && a->kv_seqs.capacity >= LEAST_ORDERED_KEYS;
}

/* Lays out the copies of operands, and restates the problem in terms of them. */
static void plan_repacking(const fv_gpu *gpu, fv_attention_plan *plan) {
    fv_attention *a = &plan->tiled.problem;
    if (orders_values(a, gpu, plan->kernel))
        plan->workspace.ordered_values = reserve(&plan->workspace.bytes, fv_make_ordered(&a->v));
    for (int i = 0; i < OPERAND_COUNT; i++) {
        if (!(plan->repacked >> i & 1)) continue;
        fv_view *view = operand_of(a, i);
        plan->workspace.operands[i] = reserve(&plan->workspace.bytes, fv_make_loadable(view));
    }
    plan->workspace.operand_bytes = plan->workspace.bytes;
}

static fv_epilogue choose_epilogue(const fv_attention *a, const fv_choice *choice) {
    bool staged = fv_is_stageable(a, &fv_variants[choice->kernel], choice->tiling.pack);
    return (fv_epilogue){.via_partials = !fv_is_storable(&a->out),
                         .staged = staged,
                         .simple = staged && uses_only(a, ~RESULT_FEATURES)};
}

/* Whether every operand is read once, and the output is a large share of the traffic and of L2. */
static bool output_floods_l2(const fv_tiled *t, const fv_gpu *gpu) {
    const fv_attention *a = &t->problem;
    double bytes = (double)query_tokens(a) * a->heads * a->dim_v * t->out_bytes;
    return a->q_seqs.longest <= t->tiling.queries &&
           a->kv_seqs.longest <= 4 * (int64_t)a->q_seqs.longest * a->group &&
           2 * bytes > (double)gpu->l2_bytes;
}

static fovea_status plan_tiled(const fv_gpu *gpu, const fv_choice *choice, fv_attention_plan *plan) {
    fv_tiled *t = &plan->tiled;
    const fv_attention *a = &t->problem;
    plan->kernel = choice->kernel;
    plan->repacked = choice->repacked;
    plan->maps_single_rows = cuts_keys_twice(a);
    plan_repacking(gpu, plan);

    t->tiling = choice->tiling;
    t->epilogue = choose_epilogue(a, choice);
    t->partial_dim = (int32_t)round_up(a->dim_v, 4);
    t->out_bytes = dtype_bytes(a->out.dtype);
    plan->output_floods_l2 = output_floods_l2(t, gpu);
    t->bias_is_aligned = fv_rows_are_aligned(&a->bias, ROW_ALIGNMENT);
    t->bias_end = fv_end_address(&a->bias);
    t->bias_is_mapped = fv_variants[choice->kernel].streams_bias && fv_bias_is_mappable(t);
    fv_spread spread = fv_choose_spread(a, gpu, &fv_variants[choice->kernel], &t->tiling, choice->workers);
    plan->tiled_time = spread.time;
    TRY(fv_distribute(gpu, choice, spread, t, &plan->grids));
    plan_workspace(choice, plan);

    const int32_t *summary = t->mask_summary.shape;
    plan->grids.summarize = fv_striding_grid(gpu, KERNEL_summarize, (int64_t)summary[BATCH] * summary[TOKEN]);
    return FOVEA_OK;
}

/* After the copies of operands, the results of `blocks` thread blocks of a direct kernel. */
static fv_workspace with_split_blocks(const fv_attention_plan *plan, int64_t blocks, int64_t block_rows) {
    fv_workspace workspace = plan->workspace;
    int64_t rows = blocks * block_rows, row_bytes = plan->tiled.problem.dim_v * (int64_t)sizeof(float);
    workspace.bytes = workspace.operand_bytes;
    workspace.partial_statistics = reserve(&workspace.bytes, rows * (int64_t)sizeof(fv_statistics));
    workspace.partial_out = reserve(&workspace.bytes, rows * row_bytes);
    return workspace;
}

/* Other lengths may reverse the choice, so the workspace's bound covers both kinds of kernel. */
static void prefer_direct(const fv_gpu *gpu, fv_attention_plan *plan) {
    const fv_attention *a = &plan->tiled.problem;
    const fv_direct_plan *direct = &plan->direct;
    plan->direct = fv_plan_direct(a, gpu, plan->tiled_time);
    int64_t most_rows = min_i64((int64_t)a->q_seqs.capacity * a->group, STRIP_ROWS);
    plan->workspace_bound =
        max_i64(plan->workspace_bound, with_split_blocks(plan, direct->most_split_blocks, most_rows).bytes);
    if (direct->kernel == KERNEL_COUNT) return;
    plan->kernel = direct->kernel;
    plan->grids = (fv_grids){.attention = direct->blocks};
    plan->workspace = with_split_blocks(plan, direct->work.splits.value > 1 ? direct->blocks : 0,
                                        direct->work.partial_rows);
}

fovea_status fv_plan_attention(const fv_attention *problem, const fv_gpu *gpu, int32_t sm_margin,
                               fv_attention_plan *plan) {
    *plan = (fv_attention_plan){.kernel = KERNEL_plain,
                                .tiled.problem = *problem,
                                .tiled_time = INFINITY,
                                .direct.kernel = KERNEL_COUNT};
    fv_attention *a = &plan->tiled.problem;
    a->out_scale.value *= a->dropout.gain;
    fv_separate_latent(a);
    if (problem->dim && a->dim_v && a->kv_seqs.capacity) {
        fv_choice choice = fv_choose_kernel(a, gpu, sm_margin);
        if (choice.kernel != KERNEL_plain) TRY(plan_tiled(gpu, &choice, plan));
        if (!sm_margin) prefer_direct(gpu, plan); /* only a persistent grid can leave multiprocessors free */
        if (plan->kernel != KERNEL_plain) return FOVEA_OK;
    }

    /* The plain kernel reads everything in place. */
    const fv_variant *plain = &fv_variants[KERNEL_plain];
    TRY(fv_check_features(a, plain->features, "the GPU"));
    plan->grids.attention = min_i64(ceil_div_i64(query_tokens(a) * a->heads, plain->rows), MAX_EXTENT);
    return FOVEA_OK;
}
