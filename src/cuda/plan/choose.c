#include "cuda/plan/choose.h"

#include "core/rules/element.h"
#include "cuda/shared/params.h"
#include "cuda/shared/splits.h"

fv_sequence fv_typical_sequence(const fv_attention *a) {
    fv_sequence s = {{0, 0, a->q_seqs.longest}, {0, 0, a->kv_seqs.longest}};
    if (a->q_seqs.offsets) s.q.length = min_i32(s.q.length, ceil_div(a->q_seqs.capacity, a->batch));
    if (a->kv_seqs.offsets) s.kv.length = min_i32(s.kv.length, ceil_div(a->kv_seqs.capacity, a->batch));
    s.q.length = max_i32(s.q.length, 1);
    return s;
}

static bool takes_scales(const fv_variant *v, const fv_attention *a) {
    return !v->scale_keys || (a->k_scale.block % v->scale_keys == 0 && a->v_scale.block % v->scale_keys == 0);
}

static bool takes_types(const fv_variant *v, const fv_attention *a) {
    if (v->k_type == ANY_8_BIT) return dtype_bytes(a->k.dtype) == 1;
    return v->q_type == a->q.dtype && v->k_type == a->k.dtype && v->v_type == a->v.dtype;
}

static bool serves(const fv_variant *v, const fv_attention *a) {
    return takes_types(v, a) && v->dim >= a->dim && v->dim_v >= a->dim_v &&
           (v->scored || !modifies_scores(a)) && !(v->no_bias && a->bias.dtype) && takes_scales(v, a) &&
           (v->latent != 0) == (a->q_v.dtype != 0);
}

static bool has_same_options(const fv_variant *x, const fv_variant *y) {
    return x->scored == y->scored && x->no_bias == y->no_bias;
}

static fv_tiling packed_tiling(const fv_variant *v, const fv_attention *a, int32_t pack) {
    return (fv_tiling){.keys = v->keys,
                       .pack = pack,
                       .pack_inverse = ceil_div(1 << 16, pack),
                       .queries = v->rows / pack,
                       .group_tiles = ceil_div(a->group, pack)};
}

/* Heads of a group share a tile, and so one pass over K and V, unless that takes more tiles. */
static fv_tiling fill_tiles(const fv_variant *v, const fv_attention *a, int32_t queries) {
    fv_tiling packed = packed_tiling(v, a, ceil_div(a->group, ceil_div(a->group, v->rows)));
    fv_tiling single = packed_tiling(v, a, 1);
    bool fewer = (int64_t)query_tiles(&single, queries) * single.group_tiles <
                 (int64_t)query_tiles(&packed, queries) * packed.group_tiles;
    return fewer ? single : packed;
}

/* A step pays for its keys as if its tile had this many more rows: fitted to the rates of the 128-row
 * and the 192-row Hopper kernels. */
enum { STEP_OVERHEAD_ROWS = 128 };

static float tiling_cost(const fv_variant *v, const fv_attention *a, const fv_tiling *tiling, fv_sequence s) {
    return estimate_steps(a, tiling, s).steps * (float)(v->keys * (v->rows + STEP_OVERHEAD_ROWS));
}

/* In batch-invariant mode lengths must not choose the arithmetic. One tile serves decode and prefill:
 * the smallest that is not for decoding alone. */
static float invariant_cost(const fv_variant *v) {
    return v->rows > 16 ? (float)v->rows : INFINITY;
}

/* Some GPUs lack the shared memory for a row's count. The system takes 1 KiB for each block. */
static int32_t resident_blocks(const fv_variant *v, const fv_gpu *gpu) {
    return max_i32(min_i32(v->resident, gpu->shared_bytes_per_sm / ((v->shared_kb + 1) * 1024)), 1);
}

/* The first row that serves, or a cheaper one among those that follow it with the same head sizes. */
static fv_choice choose_in_family(const fv_attention *a, const fv_gpu *gpu, int32_t sm_margin,
                                  int32_t family) {
    fv_choice choice = {.kernel = KERNEL_plain, .fewest_keys = MAX_EXTENT};
    fv_sequence typical = fv_typical_sequence(a);
    bool invariant = a->flags & FOVEA_BATCH_INVARIANT;
    const fv_variant *best = NULL;
    float best_cost = 0;
    for (fv_kernel kernel = 0; kernel < KERNEL_COUNT; kernel++) {
        const fv_variant *v = &fv_variants[kernel];
        if (best && (v->dim != best->dim || v->dim_v != best->dim_v)) break;
        if (v->family != family || !serves(v, a) || !fv_kernel_runs_on(kernel, gpu)) continue;
        if (best && !invariant && !has_same_options(v, best)) continue;
        int32_t resident = resident_blocks(v, gpu);
        choice.most_rows = max_i32(choice.most_rows, gpu->multiprocessors * resident * v->rows);
        choice.most_workers = max_i32(choice.most_workers, gpu->multiprocessors * resident);
        choice.fewest_keys = min_i32(choice.fewest_keys, v->keys);

        fv_tiling tiling = fill_tiles(v, a, typical.q.length);
        tiling.workers = max_i32(gpu->multiprocessors - sm_margin, 1) * resident;
        float cost = invariant ? invariant_cost(v) : tiling_cost(v, a, &tiling, typical);
        if (!best || cost < best_cost)
            best = v, best_cost = cost, choice.kernel = kernel, choice.tiling = tiling;
    }
    return choice;
}

/* The copy engine takes about 20 ns a box, so with smaller boxes than this it is the limit. */
enum { LEAST_BOX_KEYS = 8 };

/* A decode so short that the Hopper kernel's start and its idle rows would be most of it. Only a portable
 * tile of 16 rows is quicker. */
static bool is_small_decode(const fv_attention *a, const fv_choice *portable, const fv_tiling *hopper) {
    fv_sequence s = fv_typical_sequence(a);
    return fv_variants[portable->kernel].rows == 16 && !(a->flags & FOVEA_BATCH_INVARIANT) &&
           s.q.length <= 16 / a->group && a->dim_v <= 256 &&
           estimate_steps(a, hopper, s).steps * (float)a->batch <= 3.0f * (float)hopper->workers;
}

fv_choice fv_choose_kernel(const fv_attention *a, const fv_gpu *gpu, int32_t sm_margin) {
    fv_choice portable = choose_in_family(a, gpu, sm_margin, FAMILY_PORTABLE);
    if (a->flags & FOVEA_PORTABLE) return portable;
    fv_choice hopper = choose_in_family(a, gpu, sm_margin, FAMILY_HOPPER);
    if (hopper.kernel == KERNEL_plain) return portable;
    if (portable.kernel == KERNEL_plain) return hopper;

    bool small_boxes = keys_per_box(&a->kv_seqs, hopper.tiling.keys) < LEAST_BOX_KEYS;
    fv_choice choice = small_boxes || is_small_decode(a, &portable, &hopper.tiling) ? portable : hopper;
    choice.most_rows = max_i32(portable.most_rows, hopper.most_rows);
    choice.most_workers = max_i32(portable.most_workers, hopper.most_workers);
    choice.fewest_keys = min_i32(portable.fewest_keys, hopper.fewest_keys);
    return choice;
}
