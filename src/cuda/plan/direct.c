#include "cuda/plan/direct.h"

#include "cuda/plan/candidate.h"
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

/* ---- The choice ---- */

static fv_extent measure(const fv_attention *a, const fv_gpu *gpu) {
    fv_sequence longest = longest_sequence(a);
    fv_interval live = band_union(a, longest, 0, longest.q.length - 1);
    int32_t rows = longest.q.length * a->group;
    return (fv_extent){.problem = a,
                       .gpu = gpu,
                       .runs = (int64_t)a->batch * a->kv_heads,
                       .rows = rows,
                       .strips = ceil_div(rows, STRIP_ROWS),
                       .keys = max_i32(live.end - live.begin, 1)};
}

/* KERNEL_COUNT if none beats `tiled_time`. */
static fv_candidate choose(const fv_extent *e, fv_kernel step, float tiled_time) {
    fv_candidate best = fv_choose_step(e, step), tiled = {KERNEL_COUNT, tiled_time};
    /* Where a strip reads its keys alone or they are few, no persistent kernel is quicker. Memory limits
     * both, so the estimates could not tell. */
    bool decodes = e->strips == 1 || (e->strips <= STEP_STRIPS &&
                                      ceil_div(e->keys, max_i32(best.splits, 1)) <= STEP_BLOCK_KEYS);
    if (best.kernel == KERNEL_COUNT || !decodes) keep_quicker(&best, tiled);
    /* A single strip keeps only one warp of a short kernel busy. */
    if (e->keys > (e->strips == 1 ? MOST_LONE_STRIP_KEYS : MOST_SHORT_KEYS)) return best;
    fv_try_short_kernel(e, FAMILY_HOPPER_SHORT, &best);
    fv_try_short_kernel(e, FAMILY_SHORT, &best);
    return best;
}

static bool has_device_indices(const fv_sequences *seqs) {
    return !lengths_are_static(seqs) || seqs->slots || seqs->k_pages;
}

static fv_direct_work describe(const fv_extent *e, const fv_candidate *c) {
    const fv_attention *a = e->problem;
    bool is_step = fv_variants[c->kernel].family == FAMILY_STEP;
    bool mask_by_row = differs_within_run(a, &a->mask), mask_by_key = a->mask.dtype && !mask_by_row;
    bool bias_by_row = a->bias.dtype && (is_step || differs_within_run(a, &a->bias));
    return (fv_direct_work){.kv_heads = make_divisor(a->kv_heads),
                            .parts = make_divisor(c->parts),
                            .splits = make_divisor(c->most_splits ? c->splits * a->batch : c->splits),
                            .group = make_divisor(a->group),
                            .held_keys = c->held_keys,
                            .shares_splits = c->most_splits != 0,
                            .most_splits = c->most_splits,
                            .mask_by_key = mask_by_key,
                            .mask_by_row = mask_by_row,
                            .bias_by_key = a->bias.dtype && !bias_by_row,
                            .bias_by_row = bias_by_row,
                            .has_device_indices = has_device_indices(&a->q_seqs) ||
                                                  has_device_indices(&a->kv_seqs) || (is_step && mask_by_key),
                            .partial_rows = min_i32(e->rows, STRIP_ROWS),
                            .bias_is_aligned = fv_rows_are_aligned(&a->bias, ROW_ALIGNMENT),
                            .wide_bias_end = dtype_bytes(a->bias.dtype) == 2 ? fv_end_address(&a->bias) : 0};
}

/* A kernel that starts while the one before still runs gets the multiprocessors that are free first, and
 * fills each. So a thread block asks for enough shared memory that no more fit than an even share. That is up
 * to a tenth quicker, and a call too small to fill half of the GPU does not need it. */
static fv_block_size pad_to_share(const fv_gpu *gpu, const fv_candidate *c, int64_t blocks) {
    fv_block_size size = c->size;
    int64_t share = ceil_div_i64(blocks, gpu->multiprocessors);
    if (2 * blocks <= gpu->multiprocessors || share >= resident_blocks(gpu, &fv_variants[c->kernel], size))
        return size;
    int32_t one_too_many = gpu->shared_bytes_per_sm / (int32_t)(share + 1) - RESERVED_SHARED_BYTES;
    size.shared_bytes = min_i32(one_too_many + 1, fv_most_shared_bytes(c->kernel, gpu));
    return size;
}

fv_direct_plan fv_plan_direct(const fv_attention *a, const fv_gpu *gpu, float tiled_time) {
    fv_direct_plan plan = {.kernel = KERNEL_COUNT};
    if (!allows_mode(a)) return plan;
    fv_kernel step = fv_leanest_kernel(a, gpu, FAMILY_STEP, PASS_FORWARD);
    plan.most_split_blocks = step == KERNEL_COUNT ? 0 : fv_most_split_blocks(a, gpu);
    if ((int64_t)a->q_seqs.capacity * a->group > MAX_EXTENT / 2) return plan;

    fv_extent e = measure(a, gpu);
    fv_candidate best = choose(&e, step, tiled_time);
    int64_t blocks = (e.runs * best.splits + (best.most_splits ? e.runs - a->kv_heads : 0)) * best.parts;
    if (best.kernel == KERNEL_COUNT || blocks > MAX_EXTENT || !allows_layouts(a)) return plan;
    plan.kernel = best.kernel;
    plan.blocks = blocks;
    plan.block_size = pad_to_share(gpu, &best, blocks);
    plan.work = describe(&e, &best);
    return plan;
}
