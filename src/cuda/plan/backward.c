#include "cuda/plan/backward.h"

#include "core/status.h"
#include "cuda/plan/choose.h"
#include "cuda/plan/distribute.h"
#include "cuda/plan/layouts.h"
#include "cuda/plan/tuning.h"
#include "cuda/plan/walk.h"
#include "cuda/plan/workspace.h"
#include "cuda/shared/operation_params.h"

/* ---- Kernels ---- */

/* One kernel for all three gradients, or else one for each walk. False if the family has neither. */
static bool choose_walkers(const fv_attention *a, const fv_gpu *gpu, int32_t family, fv_grid *matrix) {
    matrix[KEY_TILES].kernel = fv_leanest_kernel(a, gpu, family, PASS_BACKWARD);
    matrix[QUERY_TILES].kernel = KERNEL_COUNT;
    if (matrix[KEY_TILES].kernel != KERNEL_COUNT) return true;
    matrix[KEY_TILES].kernel = fv_leanest_kernel(a, gpu, family, PASS_BACKWARD_KEYS);
    matrix[QUERY_TILES].kernel = fv_leanest_kernel(a, gpu, family, PASS_BACKWARD_QUERIES);
    return matrix[KEY_TILES].kernel != KERNEL_COUNT && matrix[QUERY_TILES].kernel != KERNEL_COUNT;
}

static fovea_status choose_kernels(const fv_attention *a, const fv_gpu *gpu, fv_grid *matrix) {
    bool is_empty =
        !(a->dim && a->dim_v && a->heads && a->batch && a->q_seqs.capacity && a->kv_seqs.capacity);
    int32_t family = is_empty ? FAMILY_PLAIN : a->flags & FOVEA_PORTABLE ? FAMILY_PORTABLE : FAMILY_HOPPER;
    while (family <= FAMILY_PLAIN && !choose_walkers(a, gpu, family, matrix)) family++;

    fv_kernel *bias = &matrix[BIAS_TILES].kernel;
    *bias = KERNEL_COUNT;
    for (; a->features & FEATURE_D_BIAS && family <= FAMILY_PLAIN; family++) {
        *bias = fv_leanest_kernel(a, gpu, family, PASS_BACKWARD_BIAS);
        if (*bias != KERNEL_COUNT) break;
    }
    if (family <= FAMILY_PLAIN) return FOVEA_OK;
    return fv_fail(FOVEA_UNSUPPORTED, "this build has no backward kernel for the problem on sm_%d",
                   gpu->arch);
}

/* A plain kernel strides over its work, and reads and writes everything in place. */
static bool is_tiled(fv_grid grid) {
    return grid.kernel != KERNEL_COUNT && fv_variants[grid.kernel].family != FAMILY_PLAIN;
}

/* Gives each kernel whose gradients are wanted as many thread blocks as run at once. */
static void size_grids(const fv_gpu *gpu, int32_t sm_margin, fv_backward_plan *plan) {
    const fv_backward *b = &plan->tiled.problem;
    bool fused = plan->matrix[QUERY_TILES].kernel == KERNEL_COUNT;
    bool wanted[MATRIX_KERNELS] = {b->dk.dtype || b->dv.dtype || (fused && b->dq.dtype),
                                   !fused && b->dq.dtype, b->d_bias.dtype};
    plan->tiled.lse_unit = 1;
    for (int i = 0; i < MATRIX_KERNELS; i++) {
        if (!wanted[i]) continue;
        const fv_variant *v = &fv_variants[plan->matrix[i].kernel];
        plan->matrix[i].blocks =
            (int64_t)max_i32(gpu->multiprocessors - sm_margin, 1) * fv_resident_blocks(v, gpu);
        if (!(v->features & SCORE_FEATURES)) plan->tiled.lse_unit = LN_2;
    }
}

/* ---- The workspace ---- */

static void plan_repacking(fv_backward_plan *plan) {
    for (int i = 0; i < BACKWARD_OPERANDS; i++) {
        fv_view *view = backward_operand(&plan->tiled.problem, i);
        if (fv_is_loadable(view)) continue;
        plan->repacked |= backward_operand_bit(i);
        plan->workspace.operands[i] = reserve(&plan->workspace.bytes, fv_make_loadable(view));
    }
}

static void plan_surveys(fv_backward_plan *plan) {
    const fv_attention *a = &plan->tiled.problem.forward;
    fv_surveys *surveys = &plan->tiled.surveys;
    surveys->keys = fv_variants[plan->matrix[KEY_TILES].kernel].keys;
    if (hides_keys_only_by(a, BAND_FEATURES | FEATURE_BLOCK_LISTS)) return;
    surveys->heads = a->mask.stride[HEAD] ? a->kv_heads : 1;
    if (a->mask.dtype)
        surveys->words = ceil_div(min_i32(a->kv_seqs.capacity, a->key_limit), 32 * surveys->keys);
    plan->survey.blocks = (int64_t)plan->tiled.slots * surveys->heads;
    plan->workspace.surveys = reserve(&plan->workspace.bytes, plan->survey.blocks * survey_bytes(surveys));
}

/* Sends a gradient through `parts` copies in fp32, and returns their bytes. */
static int64_t plan_parts(fv_backward_plan *plan, int gradient, int32_t parts) {
    fv_target *target = target_of(&plan->tiled, gradient);
    target->view.dtype = FOVEA_F32;
    target->view.shape[CHANNEL] = (int32_t)round_up(target->view.shape[CHANNEL], VEC8);
    target->parts = parts;
    target->part_stride = fv_make_contiguous(&target->view);
    int64_t bytes = round_up(parts * target->part_stride * (int64_t)sizeof(float), WORKSPACE_ALIGNMENT);
    plan->workspace.targets[gradient] = reserve(&plan->workspace.bytes, bytes);
    return bytes;
}

/* Sends a gradient through fp32 sums if its walk needs them, or if the kernels cannot store it. Returns the
 * bytes by which other hints or smaller shapes could exceed those. */
static int64_t plan_target(fv_backward_plan *plan, int gradient, const fv_walk_plan *from) {
    fv_target *target = target_of(&plan->tiled, gradient);
    if (!target->view.dtype) return 0;
    int64_t row_bytes = round_up(target->view.shape[CHANNEL], VEC8) * (int64_t)sizeof(float);
    int64_t most = round_up(from->most_sum_rows * row_bytes, WORKSPACE_ALIGNMENT);
    if (!from->sums && fv_is_storable(&target->view)) return most;
    return max_i64(most - plan_parts(plan, gradient, from->walk.parts), 0);
}

/* dQ in a kernel that holds keys is summed from tile to tile, and the last one writes it. */
static void plan_ordered_dq(fv_backward_plan *plan, const fv_variant *v) {
    fv_backward_tiled *t = &plan->tiled;
    plan_target(plan, DQ, &(fv_walk_plan){.walk.parts = 1});
    int64_t blocks = (int64_t)t->slots * t->problem.forward.heads;
    plan->workspace.dq_sums =
        reserve(&plan->workspace.bytes, blocks * QUERY_BLOCK * v->dim * (int64_t)sizeof(float));
    t->dq_is_staged =
        v->family == FAMILY_HOPPER && t->dq.view.dtype == v->q_type && fv_is_loadable(&t->dq.view);
}

static fovea_status check_count(int64_t count) {
    if (count <= MAX_EXTENT) return FOVEA_OK;
    return fv_fail(FOVEA_UNSUPPORTED, "the problem may have %lld tiles; one GPU call takes up to %d",
                   (long long)count, MAX_EXTENT);
}

/* Early tiles need time to finish, so only the second half of a call has them. */
static void plan_early_items(fv_backward_plan *plan) {
    const fv_attention *a = &plan->tiled.problem.forward;
    const fv_inversions *all = &plan->tiled.inversions;
    fv_walk *walk = &plan->tiled.walks[KEY_TILES];
    int32_t tiles = max_i32(ceil_div(typical_sequence(a).kv.length, walk->tile_tokens), 1);
    int64_t last_items = EARLY_WAVES * plan->matrix[KEY_TILES].blocks;
    int64_t inversion_items = (int64_t)tiles * all->kv_heads * walk->parts;
    int32_t count = a->batch * all->heads;
    int32_t first = count - (int32_t)min_i64(ceil_div_i64(last_items, inversion_items), count / 2);
    walk->first_early_run =
        first / all->heads * walk->runs + first % all->heads * all->kv_heads * walk->parts;
    walk->early_tiles = ceil_div(tiles, TILES_PER_EARLY_TILE);
    walk->early_items = (a->batch * walk->runs - walk->first_early_run) * walk->early_tiles;
}

/* The prepare kernel makes them, in thread blocks of their own. */
static fovea_status plan_inversions(fv_backward_plan *plan) {
    const fv_attention *a = &plan->tiled.problem.forward;
    const fv_lists *lists = &a->lists;
    int32_t keys = plan->tiled.surveys.keys;
    fv_inversions *all = &plan->tiled.inversions;
    all->kv_heads = lists->heads_per_list == a->heads ? ceil_div(a->kv_heads, 2) : 1;
    all->heads = ceil_div(a->kv_heads, all->kv_heads);
    all->row_heads = lists->heads_per_list == 1 ? a->group : 1;
    all->row_visits = lists->width * ceil_div(lists->key_block, keys);
    int64_t count = (int64_t)a->batch * all->heads;
    int64_t tiles = count_of_blocks(&a->kv_seqs, a->batch, keys) * all->heads;
    int64_t rows = count_of_blocks(&a->q_seqs, a->batch, lists->query_block) * all->heads * all->row_heads;
    int64_t visits = rows * all->row_visits;
    TRY(check_count(max_i64(tiles, visits)));
    TRY(check_count(visits * (a->group / all->row_heads) * (lists->query_block / QUERY_BLOCK))); /* steps */

    fv_backward_workspace *at = &plan->workspace;
    at->inversions.early_tiles = reserve(&at->bytes, count * (int64_t)sizeof *all->early_tiles);
    at->inversions.tiles = reserve(&at->bytes, tiles * (int64_t)sizeof *all->tiles);
    at->inversions.rows = reserve(&at->bytes, rows * (int64_t)sizeof *all->rows);
    at->inversions.visits = reserve(&at->bytes, visits * (int64_t)sizeof *all->visits);
    at->inversions.tallies = reserve(&at->bytes, tiles * (int64_t)sizeof *all->tallies);
    at->inversions.sort_keys = reserve(&at->bytes, visits * (int64_t)sizeof *all->sort_keys);
    plan_early_items(plan);
    plan->prepare = (fv_grid){KERNEL_backward_prepare_listed, plan->prepare.blocks + count};
    return FOVEA_OK;
}

/* Adds to the plan's bound what plan_target returns. */
static fovea_status plan_walk(const fv_gpu *gpu, int which, fv_backward_plan *plan) {
    fv_backward_tiled *t = &plan->tiled;
    const fv_attention *a = &t->problem.forward;
    fv_grid *grid = &plan->matrix[which];
    const fv_variant *v = &fv_variants[grid->kernel];
    fv_walk_plan found = fv_plan_walk(a, v, gpu, (int32_t)grid->blocks);
    TRY(check_count(found.items));
    t->walks[which] = found.walk;
    grid->blocks = min_i64(grid->blocks, found.items);
    if (!lengths_are_known(a)) {
        plan->order.blocks = WALKS;
        plan->workspace.schedules[which] =
            reserve(&plan->workspace.bytes, a->batch * (int64_t)sizeof(fv_scheduled));
    }
    if (which == QUERY_TILES)
        plan->workspace_bound += plan_target(plan, DQ, &found);
    else
        plan->workspace_bound += plan_target(plan, DK, &found) + plan_target(plan, DV, &found);
    if (v->pass == PASS_BACKWARD && t->dq.view.dtype) plan_ordered_dq(plan, v);
    return which == KEY_TILES && a->features & FEATURE_BLOCK_LISTS ? plan_inversions(plan) : FOVEA_OK;
}

/* With too few tiles of d_bias for the grid, their parts divide the sequences and heads that share them. */
static fovea_status plan_bias_tiles(const fv_gpu *gpu, fv_backward_plan *plan) {
    const fv_attention *a = &plan->tiled.problem.forward;
    fv_grid *grid = &plan->matrix[BIAS_TILES];
    const fv_variant *v = &fv_variants[grid->kernel];
    int64_t tiles = count_bias_tiles(a, v->keys);
    TRY(check_count(tiles));
    int64_t sequences = has_packed_bias(a) || a->bias.shape[BATCH] > 1 ? 1 : a->batch;
    int64_t room = (int64_t)BIAS_PART_WAVES * gpu->multiprocessors * fv_resident_blocks(v, gpu);
    int64_t parts = min_i64(min_i64(sequences * (a->heads / a->bias.shape[HEAD]), MAX_BIAS_PARTS),
                            room / max_i64(tiles, 1));
    plan->workspace_bound += room * v->rows * v->keys * (int64_t)sizeof(float);
    if (parts > 1) plan->workspace_bound -= plan_parts(plan, D_BIAS, (int32_t)parts);
    grid->blocks = min_i64(tiles * max_i64(parts, 1), room);
    return FOVEA_OK;
}

/* Enough threads for the largest of the finish kernel's jobs. */
static int64_t count_finishers(fv_backward_tiled *t) {
    const fv_attention *a = &t->problem.forward;
    int64_t threads = t->problem.d_sinks ? 32 * (int64_t)a->heads : 0;
    for (int i = 0; i < GRADIENTS; i++) {
        const fv_target *target = target_of(t, i);
        if (target->parts)
            threads = max_i64(threads, target->part_stride / VEC8);
        else if (has_padding(sequences_of_gradient(a, i)))
            threads = max_i64(threads, (int64_t)target->view.shape[BATCH] * target->view.shape[TOKEN]);
    }
    return threads;
}

fovea_status fv_plan_backward(const fv_backward *b, const fv_gpu *gpu, int32_t sm_margin,
                              fv_backward_plan *plan) {
    const fv_attention *a = &b->forward;
    *plan = (fv_backward_plan){.tiled = {.problem = *b,
                                         .dq.view = b->dq,
                                         .dk.view = b->dk,
                                         .dv.view = b->dv,
                                         .d_bias.view = b->d_bias},
                               .order.kernel = KERNEL_backward_order,
                               .survey.kernel = KERNEL_backward_survey,
                               .prepare.kernel = KERNEL_backward_prepare,
                               .finish.kernel = KERNEL_backward_finish,
                               .workspace = {UNUSED,
                                             UNUSED,
                                             UNUSED,
                                             UNUSED,
                                             {UNUSED, UNUSED, UNUSED, UNUSED, UNUSED, UNUSED},
                                             {UNUSED, UNUSED},
                                             {UNUSED, UNUSED, UNUSED, UNUSED},
                                             {UNUSED, UNUSED, UNUSED, UNUSED},
                                             0}};
    TRY(choose_kernels(a, gpu, plan->matrix));
    size_grids(gpu, sm_margin, plan);

    int64_t slots = count_slots(&a->q_seqs, a->batch), blocks = slots * a->heads;
    TRY(check_count(blocks));
    plan->tiled.slots = blocks ? (int32_t)slots : 0;
    plan->prepare.blocks = blocks;
    plan->workspace.claims = reserve(&plan->workspace.bytes, WALKS * sizeof(uint64_t));
    plan->workspace.blocks = reserve(&plan->workspace.bytes, blocks * (int64_t)sizeof(fv_query_block));

    if (is_tiled(plan->matrix[KEY_TILES])) {
        plan_repacking(plan);
        plan_surveys(plan);
        for (int which = 0; which < WALKS; which++)
            if (plan->matrix[which].blocks) TRY(plan_walk(gpu, which, plan));
    }
    if (is_tiled(plan->matrix[BIAS_TILES])) TRY(plan_bias_tiles(gpu, plan));
    plan->finish.blocks =
        fv_striding_grid(gpu, KERNEL_backward_finish, ceil_div_i64(count_finishers(&plan->tiled), 32));
    plan->workspace_bound += plan->workspace.bytes;
    return FOVEA_OK;
}
