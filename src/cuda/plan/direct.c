#include "cuda/plan/direct.h"

#include "cuda/plan/choose.h"
#include "cuda/plan/layouts.h"
#include "cuda/plan/tuning.h"

/* ---- What the kernels can serve ---- */

static bool allows_mode(const fv_attention *a) {
    return !a->splits && !(a->flags & (FOVEA_BATCH_INVARIANT | FOVEA_PORTABLE));
}

/* See fv_rows. */
static bool has_small_strides(const fv_attention *a) {
    const fv_view *views[] = {&a->q, &a->k, &a->v, &a->out, &a->mask, &a->bias};
    for (size_t i = 0; i < COUNT_OF(views); i++)
        for (int axis = TOKEN; axis <= HEAD; axis++)
            if (views[i]->stride[axis] < 0 || views[i]->stride[axis] > INT32_MAX / (int)sizeof(float))
                return false;
    return true;
}

static bool allows_layouts(const fv_attention *a) {
    const fv_view *mask = &a->mask, *bias = &a->bias, *out = &a->out;
    if (mask->dtype && (mask->dtype != FOVEA_BOOL || mask->stride[CHANNEL] != 1)) return false;
    if (bias->dtype && bias->dtype != a->q.dtype && bias->dtype != FOVEA_F32) return false;
    if (bias->dtype && bias->stride[CHANNEL] != 1) return false;
    return out->dtype == a->q.dtype && out->layout == FOVEA_STRIDED && fv_is_storable(out) &&
           !fv_unloadable_operands(a) && has_small_strides(a);
}

/* ---- Cutting a call ---- */

/* A call's size, by its hints. */
typedef struct {
    int64_t runs;
    int32_t rows, strips; /* of the longest run */
    int32_t keys;         /* that it sees */
} extent;

static extent measure(const fv_attention *a) {
    fv_sequence longest = {{0, 0, max_i32(a->q_seqs.longest, 1)}, {0, 0, a->kv_seqs.longest}};
    fv_interval live = band_union(a, longest, 0, longest.q.length - 1);
    int32_t rows = longest.q.length * a->group;
    return (extent){.runs = (int64_t)a->batch * a->kv_heads,
                    .rows = rows,
                    .strips = ceil_div(rows, STRIP_ROWS),
                    .keys = max_i32(live.end - live.begin, 1)};
}

static fv_direct_plan cut(const fv_attention *a, fv_kernel kernel, int32_t parts, int32_t splits) {
    bool rows_differ = a->mask.stride[TOKEN] || (a->mask.stride[HEAD] && a->group != 1);
    return (fv_direct_plan){
        .kernel = kernel,
        .blocks = (int64_t)a->batch * a->kv_heads * parts * splits,
        .block_size = fv_whole_block(kernel),
        .work = {.kv_heads = make_divisor(a->kv_heads),
                 .parts = make_divisor(parts),
                 .splits = make_divisor(splits),
                 .group = make_divisor(a->group),
                 .mask_by_key = a->mask.dtype && !rows_differ,
                 .mask_by_row = a->mask.dtype && rows_differ,
                 .bias_is_aligned = fv_rows_are_aligned(&a->bias, ROW_ALIGNMENT),
                 .wide_bias_end = dtype_bytes(a->bias.dtype) == 2 ? fv_end_address(&a->bias) : 0}};
}

/* ---- Short sequences ---- */

/* A warpgroup is quicker for each row than four warps alone, but may have more rows that are empty. With a
 * single tile it is better to have fewer warps, and more thread blocks in their place. */
static fv_kernel choose_short_kernel(const fv_attention *a, const fv_gpu *gpu, extent e) {
    fv_kernel by_warp = fv_leanest_kernel(a, gpu, FAMILY_SHORT, PASS_FORWARD);
    fv_kernel by_group = fv_leanest_kernel(a, gpu, FAMILY_HOPPER_SHORT, PASS_FORWARD);
    if (by_warp == KERNEL_COUNT || by_group == KERNEL_COUNT)
        return by_warp == KERNEL_COUNT ? by_group : by_warp;
    const fv_variant *warp = &fv_variants[by_warp], *group = &fv_variants[by_group];
    if (e.rows <= group->rows && warp->dim == group->dim) return by_warp;
    int64_t warp_cost = round_up(e.rows, warp->rows) * warp->dim * WARP_COST_PERCENT;
    return round_up(e.rows, group->rows) * group->dim * 100 <= warp_cost ? by_group : by_warp;
}

/* Hopper's persistent kernel is quicker on whole tiles, once a run has a few steps. But one of its warps
 * copies all of a bias whose rows are not aligned. */
static bool suits_short_kernel(const fv_attention *a, const fv_gpu *gpu, extent e) {
    if (a->bias.stride[TOKEN] && !fv_rows_are_aligned(&a->bias, ROW_ALIGNMENT)) return true;
    if (a->kv_seqs.longest > SHORT_KEYS) return false;
    bool has_even_tiles = gpu->arch == 90 && a->q.dtype != FOVEA_F32 && lengths_are_static(&a->q_seqs) &&
                          lengths_are_static(&a->kv_seqs) && uses_only(a, RESULT_FEATURES) &&
                          e.rows >= USUAL_TILE_ROWS;
    if (!has_even_tiles) return true;
    return a->dim > 96 ? e.rows < MOST_WIDE_SHORT_ROWS : a->dim <= 32 || e.keys < SHORT_KEYS;
}

/* A team is the warps that multiply together, and takes one tile in each round. */
static bool plan_short(const fv_attention *a, const fv_gpu *gpu, extent e, fv_direct_plan *plan) {
    if (!suits_short_kernel(a, gpu, e)) return false;
    fv_kernel kernel = choose_short_kernel(a, gpu, e);
    if (kernel == KERNEL_COUNT) return false;
    const fv_variant *v = &fv_variants[kernel];
    int32_t keys = (int32_t)round_up(max_i32(a->kv_seqs.longest, 1), v->keys);
    int32_t row_bytes = v->dim * dtype_bytes(a->q.dtype);
    if (keys > SHORT_KEY_BYTES / (2 * row_bytes)) return false;
    int32_t key_bytes = 2 * keys * row_bytes;

    int32_t team_warps = v->rows / STRIP_ROWS, tiles = ceil_div(e.rows, v->rows);
    int32_t most_teams = v->threads / 32 / team_warps, resident_teams = most_teams * v->resident;
    /* Further rounds reuse the keys, but leave fewer thread blocks. */
    int64_t waves = e.runs * tiles / ((int64_t)gpu->multiprocessors * resident_teams);
    int32_t rounds = (int32_t)min_i64(waves / SHORT_WAVES + 1, MOST_SHORT_ROUNDS);
    /* The fewer thread blocks fit a multiprocessor, the more warps each needs to keep it busy. */
    int32_t busy_teams = ceil_div(resident_teams, fv_blocks_that_fit(gpu, key_bytes));
    int32_t usual_teams = rounds == 1 ? LONE_SHORT_WARPS / team_warps : ceil_div(tiles, USUAL_SHORT_ROUNDS);
    int32_t teams = min_i32(rounds == 1 ? usual_teams : max_i32(busy_teams, usual_teams), most_teams);
    int32_t parts = ceil_div(tiles, teams * rounds), part_tiles = ceil_div(tiles, parts);
    teams = ceil_div(part_tiles, ceil_div(part_tiles, teams));
    int32_t bytes = key_bytes + teams * v->rows * row_bytes + SHORT_MASK_BYTES;
    if (bytes > fv_most_shared_bytes(kernel, gpu)) return false;

    *plan = cut(a, kernel, parts, 1);
    plan->work.held_keys = keys;
    plan->block_size = (fv_block_size){32 * team_warps * teams, bytes};
    return true;
}

/* ---- Steps of decoding ---- */

/* Keys are split only while that leaves a multiprocessor to each thread block. Sharing the splits among
 * sequences adds less than one for each. */
static int64_t most_split_blocks(const fv_attention *a, const fv_gpu *gpu) {
    int32_t splits = min_i32(ceil_div(a->kv_seqs.capacity, LEAST_STEP_KEYS), MOST_STEP_SPLITS);
    int64_t strips = min_i64((int64_t)a->batch * a->kv_heads, MAX_EXTENT) * STEP_STRIPS;
    return splits > 1 ? min_i64(strips * (splits + 1), (int64_t)2 * gpu->multiprocessors) : 0;
}

/* All thread blocks should run at once, and so end together, unless they are so many that the last few hardly
 * count. Short ones then hide each other's start. */
static fv_block_size size_step(const fv_gpu *gpu, fv_kernel kernel, int64_t blocks, int32_t block_keys) {
    const fv_variant *v = &fv_variants[kernel];
    int32_t row_bytes = v->dim * dtype_bytes(v->q_type),
            ring_bytes = STEP_RING_SLABS * 2 * v->keys * row_bytes;
    int32_t fixed_bytes = STRIP_ROWS * row_bytes + STEP_FLAG_BYTES;
    int32_t most_warps = (fv_most_shared_bytes(kernel, gpu) - fixed_bytes) / ring_bytes;
    int64_t resident = ceil_div_i64(blocks, gpu->multiprocessors);
    if (resident > MOST_RESIDENT_STEPS) resident = block_keys < STEP_BLOCK_KEYS ? 2 : 1;
    int32_t warps = clamp_i32(most_warps / (int32_t)resident, 1, ceil_div(block_keys, v->keys));
    return (fv_block_size){32 * warps, fixed_bytes + warps * ring_bytes};
}

/* As many as allowed, unless they spare a thread block too little reading to pay for their merge. */
static int32_t worthwhile_splits(const fv_variant *v, int32_t keys, int32_t allowed) {
    int32_t splits = clamp_i32(allowed, 1, min_i32(ceil_div(keys, LEAST_STEP_KEYS), MOST_STEP_SPLITS));
    int64_t spared = (int64_t)(keys - keys / splits) * 2 * v->dim * dtype_bytes(v->q_type);
    return spared > SPLIT_COST_BYTES ? splits : 1;
}

static bool plan_step(const fv_attention *a, const fv_gpu *gpu, fv_kernel kernel, extent e,
                      fv_direct_plan *plan) {
    /* A call with a multiprocessor for each strip, and a slab for each warp, only waits for latencies. */
    bool is_tiny = e.runs * e.strips <= gpu->multiprocessors && e.keys <= FEW_KEYS;
    if (kernel == KERNEL_COUNT || (e.strips > STEP_STRIPS && !is_tiny)) return false;
    const fv_variant *v = &fv_variants[kernel];
    if (fv_keys_per_box(&a->kv_seqs, v->keys) < v->keys) return false;

    bool is_even = lengths_are_static(&a->kv_seqs) || a->batch == 1;
    int32_t filling = (int32_t)(gpu->multiprocessors / (e.runs * e.strips));
    int32_t most = worthwhile_splits(v, e.keys, is_even ? filling : MOST_STEP_SPLITS);
    int32_t splits = clamp_i32(filling, 1, most);
    bool shares = !is_even && most > 1 && filling && a->batch <= MOST_SHARING_SEQUENCES;
    int32_t block_keys = ceil_div(e.keys, splits);
    if (block_keys > STEP_BLOCK_KEYS && (e.strips > 1 || !(is_even || shares))) return false;

    *plan = cut(a, kernel, e.strips, shares ? splits * a->batch : splits);
    if (shares) plan->blocks = (int64_t)(splits * a->batch + a->batch - 1) * a->kv_heads * e.strips;
    plan->block_size = size_step(gpu, kernel, e.runs * e.strips * splits, block_keys);
    plan->work.shares_splits = shares;
    plan->work.most_splits = most;
    plan->work.partial_rows = min_i32(e.rows, STRIP_ROWS);
    return true;
}

/* ---- The choice ---- */

static bool plan_either(const fv_attention *a, const fv_gpu *gpu, fv_kernel step, fv_direct_plan *plan) {
    if ((int64_t)a->q_seqs.capacity * a->group > MAX_EXTENT / 2) return false;
    extent e = measure(a);
    /* A single strip keeps only one warp of a short kernel busy. */
    if (e.strips == 1 && e.keys > FEW_KEYS)
        return plan_step(a, gpu, step, e, plan) || plan_short(a, gpu, e, plan);
    return plan_short(a, gpu, e, plan) || plan_step(a, gpu, step, e, plan);
}

fv_direct_plan fv_plan_direct(const fv_attention *a, const fv_gpu *gpu) {
    fv_direct_plan plan = {.kernel = KERNEL_COUNT};
    if (!allows_mode(a)) return plan;
    fv_kernel step = fv_leanest_kernel(a, gpu, FAMILY_STEP, PASS_FORWARD);
    if (!plan_either(a, gpu, step, &plan) || plan.blocks > MAX_EXTENT || !allows_layouts(a))
        plan.kernel = KERNEL_COUNT;
    plan.most_split_blocks = step == KERNEL_COUNT ? 0 : most_split_blocks(a, gpu);
    return plan;
}
