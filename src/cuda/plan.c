#include "cuda/plan.h"

#include "core/element.h"
#include "core/status.h"
#include "cuda/tensor_map.h"

enum {
    ROW_ALIGNMENT = 16,         /* bytes: what TMA and cp.async ask of every row */
    CLAIMS_COST_STEPS = 5,      /* as measured, in blocks of keys */
    SORTED_WAVES = 2,           /* see find_item */
    MAX_SHARED_TILE = 16 * 512, /* elements of output: a larger tile costs too much to cut */
    LEAST_GANGS = 16,           /* so that the slots that are left over are few */
    BLOCKS_PER_SM = 4           /* for the kernels that stride over their work */
};

/* ---- What the matrix kernels can address ---- */

static bool rows_are_aligned(const fv_view *view, int64_t alignment) {
    int64_t bytes = dtype_bytes(view->dtype), misfit = (int64_t)((uintptr_t)view->data % ROW_ALIGNMENT);
    for (int axis = BATCH; axis <= HEAD; axis++) misfit |= view->stride[axis] * bytes;
    return (misfit & (alignment - 1)) == 0;
}

static bool is_loadable(const fv_view *view) {
    int64_t bytes = dtype_bytes(view->dtype);
    for (int axis = BATCH; axis <= HEAD; axis++)
        if (view->stride[axis] < 0) return false;
    return view->layout == FOVEA_STRIDED && view->stride[CHANNEL] == 1 &&
           view->shape[CHANNEL] * bytes % ROW_ALIGNMENT == 0 && rows_are_aligned(view, ROW_ALIGNMENT) &&
           fv_view_is_mappable(view);
}

/* Hopper's 8-bit kernels also take a V whose keys are contiguous, if each block of them is one box that
 * starts at an aligned address. */
static bool is_loadable_by_keys(const fv_attention *a, const fv_variant *kernel) {
    const fv_sequences *kv = &a->kv_seqs;
    if (kernel->family != FAMILY_HOPPER || dtype_bytes(a->v.dtype) != 1 || a->v.stride[CHANNEL] == 1)
        return false;
    if (kv->offsets || kv->starts || (kv->v_pages && kv->page_size % kernel->keys)) return false;
    fv_view turned = a->v;
    turned.stride[TOKEN] = a->v.stride[CHANNEL], turned.stride[CHANNEL] = a->v.stride[TOKEN];
    turned.shape[CHANNEL] = ROW_ALIGNMENT; /* any number of keys will do */
    return turned.stride[TOKEN] != 0 && is_loadable(&turned);
}

/* tile/output.h stores up to four channels, and eight bytes, at a time. */
static bool is_storable(const fv_view *view) {
    bool pairs =
        view->layout == FOVEA_BLOCKED_32 ? view->stride[CHANNEL] % 2 == 0 : view->stride[CHANNEL] == 1;
    return pairs && view->shape[CHANNEL] % 4 == 0 && rows_are_aligned(view, 8);
}

/* kernels/hopper/staging.h stores a warp's 16 rows as one box of whole queries. */
static bool is_stageable(const fv_attention *a, const fv_variant *kernel, int32_t pack) {
    int dtype = dtype_bytes(a->q.dtype) == 2 ? a->q.dtype : FOVEA_BF16;
    return kernel->family == FAMILY_HOPPER && a->out.dtype == dtype && is_loadable(&a->out) &&
           16 % pack == 0 && a->group % pack == 0;
}

/* Key lengths without query lengths mean a dense cache; with them, a padded batch. */
static bool keys_are_cached(const fv_attention *a) {
    const fv_sequences *kv = &a->kv_seqs;
    return kv->k_pages || kv->slots || (kv->lengths && !kv->offsets && !a->q_seqs.lengths);
}

/* Gives a view contiguous strides, and returns its elements. Broadcast axes stay broadcast. */
static int64_t make_contiguous(fv_view *view) {
    int64_t elements = view->shape[CHANNEL];
    view->data = NULL, view->layout = FOVEA_STRIDED, view->stride[CHANNEL] = 1;
    for (int axis = HEAD; axis >= BATCH; axis--) {
        if (view->stride[axis] == 0) view->shape[axis] = 1;
        view->stride[axis] = view->shape[axis] > 1 ? elements : 0;
        elements *= view->shape[axis];
    }
    return elements;
}

/* Absorbed MLA gives V as the first channels of K. Restated with q_v, its rows are loaded once. */
static void separate_latent(fv_attention *a) {
    bool shared =
        a->v.data == a->k.data && a->v.dtype == a->k.dtype && a->kv_seqs.k_pages == a->kv_seqs.v_pages;
    for (int axis = BATCH; axis <= CHANNEL; axis++) shared &= a->v.stride[axis] == a->k.stride[axis];
    if (!shared || a->q_v.dtype || a->dim_v <= 256 || a->dim <= a->dim_v || dtype_bytes(a->k.dtype) != 2)
        return;
    if (!is_loadable(&a->q) || !is_loadable(&a->k) || !is_loadable(&a->v)) return;

    a->q_v = a->q, a->q_v.shape[CHANNEL] = a->dim_v;
    a->dim -= a->dim_v;
    a->q.shape[CHANNEL] = a->k.shape[CHANNEL] = a->dim;
    if (a->q.data) a->q.data = (uint16_t *)a->q.data + a->dim_v;
    if (a->k.data) a->k.data = (uint16_t *)a->k.data + a->dim_v;
}

/* ---- Workspace ---- */

static int64_t reserve(fv_workspace *workspace, int64_t bytes) {
    int64_t offset = workspace->bytes;
    workspace->bytes += round_up(bytes, 256);
    return bytes ? offset : -1;
}

static int64_t query_tokens(const fv_attention *a) {
    return (int64_t)a->q_seqs.capacity * (a->q_seqs.offsets ? 1 : a->batch);
}

/* The most rows of partial results that choose_splits can ask for, whatever the lengths. */
static int64_t most_partial_rows(const fv_attention *a, const fv_choice *choice) {
    int64_t rows = query_tokens(a) * a->heads, whole = choice->tiling.via_partials ? rows : 0;
    int32_t most = min_i32(ceil_div(a->kv_seqs.capacity, choice->fewest_keys), MAX_SPLITS);
    if (a->splits) return min_i32(a->splits, most) > 1 ? rows * min_i32(a->splits, most) : whole;

    most = min_i32(a->kv_seqs.capacity / LEAST_SPLIT_KEYS + 1,
                   MAX_CHOSEN_SPLITS); /* 1 for a last, short block */
    if (a->flags & FOVEA_BATCH_INVARIANT) most = min_i32(most, INVARIANT_SLOTS / a->kv_heads);
    if (most <= 1) return whole;
    if (a->flags & FOVEA_BATCH_INVARIANT)
        return whole + min_i64(rows, (int64_t)a->batch * INVARIANT_QUERIES * a->heads) * most;
    return whole + min_i64(rows * most, (int64_t)MAX_SPLIT_WAVES * choice->most_rows);
}

/* The same for plan_shares. */
static int64_t most_shared_rows(const fv_attention *a, const fv_choice *choice) {
    return 2 * min_i64(choice->most_rows, (int64_t)choice->most_slots * a->q_seqs.capacity * a->group);
}

/* A tree mask is short and its columns start anywhere in a block, so it is always tested. */
static int64_t lay_out_summary(const fv_attention *a, int32_t keys, fv_view *summary) {
    if (!a->mask.dtype || a->flags & FOVEA_TREE_MASK || a->mask.shape[CHANNEL] <= 1) return 0;
    *summary = a->mask;
    summary->dtype = FOVEA_I32;
    summary->shape[CHANNEL] = 2 * ceil_div(min_i32(a->mask.shape[CHANNEL], a->kv_seqs.capacity), 32 * keys);
    return make_contiguous(summary) * (int64_t)sizeof(uint32_t);
}

static void reserve_results(fv_workspace *workspace, const fv_tiled *t, int64_t summary_bytes,
                            int64_t partial_rows) {
    workspace->mask_summary = reserve(workspace, summary_bytes);
    workspace->partial_statistics = reserve(workspace, partial_rows * (int64_t)sizeof(fv_statistics));
    workspace->partial_out = reserve(workspace, partial_rows * t->partial_dim * (int64_t)sizeof(float));
}

/* Lays out copies of the operands that need one. False if one of them is a cache. */
static bool plan_repacking(fv_attention_plan *plan, const fv_variant *kernel) {
    fv_attention *a = &plan->tiled.problem;
    for (int i = 0; i < OPERAND_COUNT; i++) {
        fv_view *view = operand_of(a, i);
        plan->workspace.operands[i] = -1;
        if (!view->dtype || is_loadable(view) || (view == &a->v && is_loadable_by_keys(a, kernel))) continue;
        if ((view == &a->k || view == &a->v) && keys_are_cached(a)) return false;
        int32_t bytes = dtype_bytes(view->dtype);
        view->shape[CHANNEL] = (int32_t)round_up(view->shape[CHANNEL], ROW_ALIGNMENT / bytes);
        plan->workspace.operands[i] = reserve(&plan->workspace, make_contiguous(view) * bytes);
        plan->repacked |= 1u << i;
    }
    return true;
}

/* ---- Grids ---- */

static int64_t striding_grid(const fv_gpu *gpu, fv_kernel kernel, int64_t warps) {
    return min_i64(ceil_div_i64(warps, fv_variants[kernel].threads / 32),
                   (int64_t)BLOCKS_PER_SM * gpu->multiprocessors);
}

/* Whether each tile visits as many blocks as the last, or under causality a fixed number more. */
static bool tiles_are_regular(const fv_attention *a) {
    return a->window_left == MAX_EXTENT && !a->chunk && !a->mask.dtype && !has_row_ranges(a);
}

static bool tiles_are_alike(const fv_attention *a) {
    return tiles_are_regular(a) && a->window_right == MAX_EXTENT;
}

/* Pairs leave slots idle in their last wave; claims cost a kernel launch, and an uneven finish. */
static bool pairs_beat_claims(const fv_tiled *t) {
    const fv_attention *a = &t->problem;
    fv_sequence s = t->uniform.sequence;
    if (!tiles_are_regular(a) || t->uniform.splits > 1 || query_tiles(&t->tiling, s.q.length) % 2)
        return false;
    int32_t pairs = t->uniform.end_item / 2, slots = t->tiling.slots;
    int64_t idle = round_up(pairs, slots) - pairs;
    return (float)idle * 2 * measure_work(a, &t->tiling, s).mean < (float)(CLAIMS_COST_STEPS * slots);
}

/* The host knows every length, so one entry stands for the batch. */
static void plan_uniform(fv_attention_plan *plan) {
    fv_tiled *t = &plan->tiled;
    const fv_attention *a = &t->problem;
    fv_work work = measure_work(a, &t->tiling, fv_typical_sequence(a));
    float steps = work.steps * (float)a->batch;
    t->uniform = make_entry(a, &t->tiling, work, 0, (fv_load){steps, steps});
    t->uniform.end_item *= a->batch;
    t->uniform.end_row *= a->batch;
    t->partial_rows = t->uniform.end_row * t->uniform.splits;
    plan->blocks = min_i32(t->uniform.end_item, t->tiling.slots);
    if (t->uniform.end_item <= t->tiling.slots || tiles_are_alike(a)) return;
    if (pairs_beat_claims(t)) {
        t->tiling.paired = 1, t->tiling.sorted_items = 0;
        plan->blocks = min_i32(t->uniform.end_item / 2, t->tiling.slots);
    } else {
        plan->schedule_blocks = 1;
    }
}

static bool skips_blocks(const fv_attention *a) {
    return has_row_ranges(a) || (a->mask.dtype && !(a->flags & FOVEA_TREE_MASK));
}

/* The hint only says that shares will be even: they are right for any lengths. */
static bool can_share(const fv_tiled *t) {
    const fv_attention *a = &t->problem;
    bool decodes = a->q_seqs.longest <= t->tiling.queries || query_tokens(a) <= a->batch;
    double longest_line = (double)a->batch * query_tiles(&t->tiling, a->q_seqs.capacity) *
                          head_tiles(a, &t->tiling) *
                          (a->kv_seqs.capacity / t->tiling.keys + 1 + RUN_OVERHEAD);
    int32_t rows = min_i32(fv_typical_sequence(a).q.length, t->tiling.queries) * t->tiling.pack;
    return decodes && rows * a->dim_v <= MAX_SHARED_TILE && !skips_blocks(a) && !a->splits &&
           !(a->flags & FOVEA_BATCH_INVARIANT) && !t->tiling.via_partials && a->batch <= MAX_SHARED_BATCH &&
           longest_line <= MAX_EXTENT;
}

/* A few less than `most`, if then sequences of equal lengths are cut alike, or not at all. */
static int32_t count_gangs(int32_t most, int32_t runs) {
    for (int32_t gangs = most; gangs >= most - most / LEAST_GANGS; gangs--)
        if (gangs % runs == 0 || runs % gangs == 0) return gangs;
    return most;
}

static void plan_shares(fv_attention_plan *plan) {
    fv_tiled *t = &plan->tiled;
    const fv_attention *a = &t->problem;
    const fv_tiling *tiling = &t->tiling;
    int32_t tiles = head_tiles(a, tiling), gang = clamp_i32(tiling->slots / LEAST_GANGS, 1, tiles);
    while (tiles % gang) gang--;
    int32_t queries = fv_typical_sequence(a).q.length;
    t->sharing = (fv_sharing){.gang = gang,
                              .gangs = count_gangs(tiling->slots / gang, a->batch * (tiles / gang)),
                              .tile_runs = tiles / gang,
                              .least_share = max_i32(least_split_blocks(tiling, queries), RUN_OVERHEAD + 1),
                              .buffer_rows = min_i32(a->q_seqs.capacity, tiling->queries) * tiling->pack};
    plan->blocks = t->sharing.gangs * gang;
    t->partial_rows = 2 * plan->blocks * t->sharing.buffer_rows;

    int32_t lanes = min_i32(queries, tiling->queries) * tiling->pack * fewest_row_lanes(a->dim_v);
    plan->combine_blocks =
        plan->blocks * min_i32(ceil_div(lanes, fv_variants[KERNEL_combine].threads), BLOCKS_PER_SM);
}

static fovea_status plan_tiled(const fv_gpu *gpu, fv_choice choice, fv_attention_plan *plan) {
    fv_tiled *t = &plan->tiled;
    const fv_attention *a = &t->problem;
    choice.tiling.via_partials = !is_storable(&a->out);
    choice.tiling.staged = is_stageable(a, &fv_variants[choice.kernel], choice.tiling.pack);
    choice.tiling.bare =
        choice.tiling.staged && !a->lse.dtype && !a->row_max.dtype && !a->sinks && !a->out_scale.data;
    choice.tiling.sorted_items = tiles_are_alike(a) ? 0 : SORTED_WAVES * choice.tiling.slots;
    plan->kernel = choice.kernel, t->tiling = choice.tiling;
    t->partial_dim = (int32_t)round_up(a->dim_v, 4), t->out_bytes = dtype_bytes(a->out.dtype);

    double items = ((double)query_tokens(a) / t->tiling.queries + a->batch) * head_tiles(a, &t->tiling);
    if (a->splits || a->flags & FOVEA_BATCH_INVARIANT) items *= a->splits ? a->splits : MAX_CHOSEN_SPLITS;
    if (2 * items > MAX_EXTENT)
        return fv_fail(FOVEA_UNSUPPORTED, "the problem may have %.0f tiles; one GPU call takes up to %d",
                       items, MAX_EXTENT / 2);

    int64_t most_partials = most_partial_rows(a, &choice);
    bool uniform = lengths_are_static(&a->q_seqs) && lengths_are_static(&a->kv_seqs) && !a->kv_seqs.slots;
    if (uniform) {
        plan_uniform(plan);
    } else if (can_share(t)) {
        plan_shares(plan);
    } else {
        t->uniform =
            (fv_entry){.sequence = {{0, 0, 1}, {0, 0, 1}}, .splits = 1, .split_blocks = 1, .end_item = 1};
        t->partial_rows = most_partials;
        plan->blocks = t->tiling.slots, plan->schedule_blocks = 1;
    }
    t->tiling.guesses = gpu->arch >= 90 && (!uniform || has_row_ranges(a) || a->mask.dtype);
    t->tiling.head_start = !skips_blocks(a) && !keys_are_contiguous(&a->v) &&
                           fv_typical_sequence(a).q.length <= t->tiling.queries;
    if (t->partial_rows > MAX_EXTENT)
        return fv_fail(FOVEA_UNSUPPORTED,
                       "the call needs %lld rows of partial results, which is too many: "
                       "use fewer splits, or align `out` to 8 bytes",
                       (long long)t->partial_rows);
    int64_t rows = uniform ? t->uniform.end_row : query_tokens(a) * a->heads;
    bool clears_padding = !lengths_are_static(&a->q_seqs) && !(a->flags & FOVEA_KEEP_PADDING);
    if (!t->sharing.gang && (t->partial_rows || clears_padding))
        plan->combine_blocks = striding_grid(gpu, KERNEL_combine, rows);

    fv_workspace *used = &plan->workspace;
    int64_t entry_bytes = uniform ? 0 : a->batch * (int64_t)sizeof(fv_entry);
    fv_workspace bound = *used;
    fv_view finest;
    if (!uniform) most_partials = max_i64(most_partials, most_shared_rows(a, &choice));
    reserve(&bound, entry_bytes);
    reserve(&bound, sizeof *t->claims);
    reserve_results(&bound, t, lay_out_summary(a, choice.fewest_keys, &finest), most_partials);
    plan->workspace_bound = bound.bytes;
    used->entries = reserve(used, t->sharing.gang ? 0 : entry_bytes);
    used->claims = reserve(used, plan->schedule_blocks ? sizeof *t->claims : 0);
    reserve_results(used, t, lay_out_summary(a, t->tiling.keys, &t->mask_summary), t->partial_rows);

    const int32_t *summary = t->mask_summary.shape;
    plan->summarize_blocks = striding_grid(gpu, KERNEL_summarize, (int64_t)summary[BATCH] * summary[TOKEN]);
    return FOVEA_OK;
}

fovea_status fv_plan_attention(const fv_attention *a, const fv_gpu *gpu, int32_t sm_margin,
                               fv_attention_plan *plan) {
    *plan = (fv_attention_plan){.tiled.problem = *a};
    separate_latent(&plan->tiled.problem);
    if (a->dim && a->dim_v && a->kv_seqs.capacity) {
        fv_choice choice = fv_choose_kernel(&plan->tiled.problem, gpu, sm_margin);
        if (choice.kernel != KERNEL_plain && plan_repacking(plan, &fv_variants[choice.kernel]))
            return plan_tiled(gpu, choice, plan);
    }

    /* The plain kernel reads everything in place. */
    int64_t blocks = ceil_div_i64(query_tokens(a) * a->heads, fv_variants[KERNEL_plain].rows);
    *plan = (fv_attention_plan){
        .kernel = KERNEL_plain, .tiled.problem = *a, .blocks = min_i64(blocks, MAX_EXTENT)};
    return FOVEA_OK;
}
