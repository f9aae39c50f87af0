#include "cuda/plan/distribute.h"

#include "core/status.h"
#include "cuda/shared/splits.h"

enum {
    CLAIMS_COST_STEPS = 5,        /* as measured, in blocks of keys */
    SORTED_WAVES = 2,             /* see find_item */
    STREAM_K_MAX_TILE = 16 * 512, /* elements of output: a larger tile costs too much to cut */
    SPARE_WORKERS = 32,           /* one in this many: a grid that needs every worker measured 3% slower */
    LEAST_GANGS = 16,             /* so that the workers that are left over are few */
    BLOCKS_PER_SM = 4             /* for the kernels that stride over their work */
};

int64_t fv_striding_grid(const fv_gpu *gpu, fv_kernel kernel, int64_t warps) {
    return min_i64(ceil_div_i64(warps, fv_variants[kernel].threads / 32),
                   (int64_t)BLOCKS_PER_SM * gpu->multiprocessors);
}

static bool skips_blocks(const fv_attention *a) {
    return has_row_ranges(a) || (a->mask.dtype && !(a->flags & FOVEA_TREE_MASK));
}

/* Whether each tile visits as many blocks as the last, or under causality a fixed number more. */
static bool tiles_are_regular(const fv_attention *a) {
    return a->window_left == MAX_EXTENT && !a->chunk && !a->mask.dtype && !has_row_ranges(a);
}

static bool tiles_are_alike(const fv_attention *a) {
    return tiles_are_regular(a) && a->window_right == MAX_EXTENT;
}

/* Pairs leave workers idle in their last wave; claims cost a kernel launch, and an uneven finish. */
static bool pairs_beat_claims(const fv_tiled *t) {
    const fv_attention *a = &t->problem;
    fv_sequence s = t->uniform.sequence;
    if (!tiles_are_regular(a) || t->uniform.splits > 1 || query_tiles(&t->tiling, s.q.length) % 2)
        return false;
    int32_t pairs = t->uniform.end_item / 2, workers = t->tiling.workers;
    int64_t idle = round_up(pairs, workers) - pairs;
    return (float)idle * 2 * estimate_steps(a, &t->tiling, s).mean < (float)(CLAIMS_COST_STEPS * workers);
}

/* ---- Three ways to hand out the work ---- */

/* The host knows every length, so one entry stands for the batch. */
static void plan_uniform(fv_attention_plan *plan) {
    fv_tiled *t = &plan->tiled;
    const fv_attention *a = &t->problem;
    fv_estimate work = estimate_steps(a, &t->tiling, fv_typical_sequence(a));
    float steps = work.steps * (float)a->batch;
    t->uniform = make_sequence_work(a, &t->tiling, work, 0, (fv_load){steps, steps});
    t->uniform.end_item *= a->batch;
    t->uniform.end_row *= a->batch;
    t->partial_rows = t->uniform.end_row * t->uniform.splits;
    plan->blocks = min_i32(t->uniform.end_item, t->tiling.workers);
    if (t->uniform.end_item <= t->tiling.workers || tiles_are_alike(a)) return;
    /* Single tiles are alike too. But a second wave that is also the last should go to the quickest workers.
     */
    if (t->uniform.run_items == 1 && !skips_blocks(a) && t->uniform.end_item > 2 * t->tiling.workers) return;
    if (pairs_beat_claims(t)) {
        t->tiling.paired = 1, t->uniform.sorted_runs = 0;
        plan->blocks = min_i32(t->uniform.end_item / 2, t->tiling.workers);
    } else {
        plan->schedule_blocks = 1;
    }
}

/* What rules out shares whatever the lengths. */
static bool needs_entries(const fv_tiled *t) {
    const fv_attention *a = &t->problem;
    return skips_blocks(a) || a->splits || a->flags & FOVEA_BATCH_INVARIANT || t->tiling.via_partials;
}

/* The hint only says that shares will be even: they are right for any lengths. */
static bool suits_shares(const fv_tiled *t) {
    const fv_attention *a = &t->problem;
    const fv_tiling *tiling = &t->tiling;
    bool decodes = a->q_seqs.longest <= tiling->queries || query_tokens(a) <= a->batch;
    int32_t rows = filled_rows(tiling, fv_typical_sequence(a).q.length);
    int32_t longest_run = a->kv_seqs.capacity / tiling->keys + 1 + SEGMENT_OVERHEAD;
    double longest_line =
        (double)a->batch * query_tiles(tiling, a->q_seqs.capacity) * head_tiles(a, tiling) * longest_run;
    return decodes && rows * a->dim_v <= STREAM_K_MAX_TILE && a->batch <= STREAM_K_MAX_BATCH &&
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
    int32_t workers = tiling->workers - tiling->workers / SPARE_WORKERS;
    int32_t tiles = head_tiles(a, tiling), gang = clamp_i32(workers / LEAST_GANGS, 1, tiles);
    while (tiles % gang) gang--;
    int32_t queries = fv_typical_sequence(a).q.length;
    t->stream_k =
        (fv_stream_k){.range_workers = gang,
                      .ranges = count_gangs(workers / gang, a->batch * (tiles / gang)),
                      .tile_segments = tiles / gang,
                      .least_range = max_i32(least_split_blocks(tiling, queries), SEGMENT_OVERHEAD + 1),
                      .buffer_rows = filled_rows(tiling, a->q_seqs.capacity)};
    plan->blocks = t->stream_k.ranges * gang;
    t->partial_rows = 2 * plan->blocks * t->stream_k.buffer_rows;

    int32_t lanes = filled_rows(tiling, queries) * fewest_row_lanes(a->dim_v);
    plan->combine_blocks =
        plan->blocks * min_i32(ceil_div(lanes, fv_variants[KERNEL_combine].threads), BLOCKS_PER_SM);
}

/* The most rows of partial results that choose_splits can ask for, whatever the lengths. */
static int64_t most_split_rows(const fv_tiled *t, const fv_choice *choice) {
    const fv_attention *a = &t->problem;
    int64_t rows = query_tokens(a) * a->heads, whole = t->tiling.via_partials ? rows : 0;
    int32_t most = min_i32(ceil_div(a->kv_seqs.capacity, choice->fewest_keys), MAX_SPLITS);
    if (a->splits) return min_i32(a->splits, most) > 1 ? rows * min_i32(a->splits, most) : whole;

    most = min_i32(a->kv_seqs.capacity / LEAST_SPLIT_KEYS + 1,
                   MAX_CHOSEN_SPLITS); /* 1 for a last, short block */
    if (a->flags & FOVEA_BATCH_INVARIANT) most = min_i32(most, INVARIANT_WORKERS / a->kv_heads);
    if (most <= 1) return whole;
    if (a->flags & FOVEA_BATCH_INVARIANT)
        return whole + min_i64(rows, (int64_t)a->batch * INVARIANT_QUERIES * a->heads) * most;
    return whole + min_i64(rows * most, (int64_t)MAX_SPLIT_WAVES * choice->most_rows);
}

/* kernels/schedule.c writes an entry for each sequence, and workers claim the items. */
static void plan_entries(fv_attention_plan *plan, const fv_choice *choice) {
    fv_tiled *t = &plan->tiled;
    fv_span one_token = {0, 0, 1};
    t->uniform = (fv_sequence_work){
        {one_token, one_token}, .splits = 1, .split_blocks = 1, .run_items = 1, .end_item = 1};
    t->partial_rows = most_split_rows(t, choice);
    plan->blocks = t->tiling.workers, plan->schedule_blocks = 1;
}

/* ---- The call as a whole ---- */

int64_t fv_most_partial_rows(const fv_tiled *t, const fv_choice *choice) {
    const fv_attention *a = &t->problem;
    int64_t rows = most_split_rows(t, choice);
    if (lengths_are_known(a) || needs_entries(t)) return rows;
    int64_t shared =
        min_i64(choice->most_rows, (int64_t)choice->most_workers * a->q_seqs.capacity * a->group);
    return max_i64(rows, 2 * shared);
}

static fovea_status check_items(const fv_tiled *t) {
    const fv_attention *a = &t->problem;
    double items = ((double)query_tokens(a) / t->tiling.queries + a->batch) * head_tiles(a, &t->tiling);
    if (a->splits || a->flags & FOVEA_BATCH_INVARIANT) items *= a->splits ? a->splits : MAX_CHOSEN_SPLITS;
    if (2 * items > MAX_EXTENT)
        return fv_fail(FOVEA_UNSUPPORTED, "the problem may have %.0f tiles; one GPU call takes up to %d",
                       items, MAX_EXTENT / 2);
    return FOVEA_OK;
}

fovea_status fv_plan_grids(const fv_gpu *gpu, const fv_choice *choice, fv_attention_plan *plan) {
    fv_tiled *t = &plan->tiled;
    const fv_attention *a = &t->problem;
    TRY(check_items(t));
    bool uniform = lengths_are_known(a);
    t->tiling.sorted_items = tiles_are_alike(a) ? 0 : SORTED_WAVES * t->tiling.workers;
    t->tiling.speculative_first_tile = gpu->arch >= 90 && (!uniform || has_row_ranges(a) || a->mask.dtype);
    t->tiling.l2_prefetch =
        !skips_blocks(a) && !is_transposed(&a->v) && fv_typical_sequence(a).q.length <= t->tiling.queries;
    if (uniform)
        plan_uniform(plan);
    else if (!needs_entries(t) && suits_shares(t))
        plan_shares(plan);
    else
        plan_entries(plan, choice);
    if (t->partial_rows > MAX_EXTENT)
        return fv_fail(FOVEA_UNSUPPORTED,
                       "the call needs %lld rows of partial results, which is too many: "
                       "use fewer splits, or align `out` to 8 bytes",
                       (long long)t->partial_rows);

    int64_t rows = uniform ? t->uniform.end_row : query_tokens(a) * a->heads;
    bool clears_padding = !lengths_are_static(&a->q_seqs) && !(a->flags & FOVEA_KEEP_PADDING);
    if (!t->stream_k.range_workers && (t->partial_rows || clears_padding))
        plan->combine_blocks = fv_striding_grid(gpu, KERNEL_combine, rows);
    return FOVEA_OK;
}
