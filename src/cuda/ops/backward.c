/* Plans the backward pass, and carries out the plan. */
#include "cuda/ops/ops.h"

#include "core/backend.h"
#include "cuda/driver/tensor_map.h"
#include "cuda/ops/looping.h"
#include "cuda/plan/backward.h"
#include "cuda/plan/workspace.h"

static fovea_status make_plan(const fv_backward *problem, const fovea_executor *on, fv_backward_plan *plan) {
    const fv_gpu *gpu;
    TRY(fv_find_gpu(on->device, &gpu));
    return fv_plan_backward(problem, gpu, on->sm_margin, plan);
}

fovea_status fv_cuda_plan_backward(const fv_backward *problem, const fovea_executor *on, fovea_plan *plan) {
    fv_backward_plan full;
    TRY(make_plan(problem, on, &full));
    plan->kernel = fv_variants[full.matrix[KEY_TILES].kernel].name;
    plan->repacked = full.repacked;
    plan->workspace_bytes = (uint64_t)full.workspace_bound;
    return FOVEA_OK;
}

static void bind_workspace(fv_backward_plan *plan, void *workspace) {
    fv_backward_tiled *t = &plan->tiled;
    const fv_backward_workspace *at = &plan->workspace;
    t->claims = within(workspace, at->claims);
    t->blocks = within(workspace, at->blocks);
    t->surveys.data = within(workspace, at->surveys);
    t->dq_sums = within(workspace, at->dq_sums);
    t->inversions.early_tiles = within(workspace, at->inversions.early_tiles);
    t->inversions.tiles = within(workspace, at->inversions.tiles);
    t->inversions.rows = within(workspace, at->inversions.rows);
    t->inversions.visits = within(workspace, at->inversions.visits);
    t->inversions.tallies = within(workspace, at->inversions.tallies);
    t->inversions.sort_keys = within(workspace, at->inversions.sort_keys);
    for (int i = 0; i < WALKS; i++) t->walks[i].schedule = within(workspace, at->schedules[i]);
    for (int i = 0; i < GRADIENTS; i++)
        if (target_of(t, i)->parts) target_of(t, i)->view.data = within(workspace, at->targets[i]);
}

static fovea_status repack_operands(fv_stream *stream, fv_backward original, fv_backward_plan *plan,
                                    void *workspace) {
    for (int i = 0; i < BACKWARD_OPERANDS; i++) {
        if (!(plan->repacked & backward_operand_bit(i))) continue;
        fv_view *to = backward_operand(&plan->tiled.problem, i);
        to->data = within(workspace, plan->workspace.operands[i]);
        TRY(fv_repack(stream, backward_operand(&original, i), to));
    }
    return FOVEA_OK;
}

static fovea_status map_operands(const fv_driver *driver, const fv_variant *v, fv_hopper_backward *p) {
    const fv_backward *b = &p->tiled.problem;
    TRY(fv_map_view(driver, &p->q, &b->forward.q, 1, v->rows));
    TRY(fv_map_view(driver, &p->d_out, &b->d_out, 1, v->rows));
    if (p->tiled.dq_is_staged) TRY(fv_map_view(driver, &p->dq, &b->dq, 1, 16));
    bool single_rows = cuts_keys_twice(&b->forward) || has_lists(&b->forward); /* see readable_keys */
    TRY(fv_map_keys(driver, &p->k, &b->forward.k, v->keys, single_rows));
    return fv_map_keys(driver, &p->v, &b->forward.v, v->keys, single_rows);
}

static fovea_status launch_matrix(fv_stream *stream, fv_grid grid, const fv_backward_tiled *t) {
    if (!grid.blocks) return FOVEA_OK;
    const fv_variant *v = &fv_variants[grid.kernel];
    if (v->family != FAMILY_HOPPER) return fv_launch(stream, grid.kernel, grid.blocks, t);
    fv_hopper_backward hopper = {.tiled = *t};
    TRY(map_operands(stream->driver, v, &hopper));
    return fv_launch(stream, grid.kernel, grid.blocks, &hopper);
}

static fovea_status launch_plan(fv_stream *stream, const fv_backward *problem, fv_backward_plan *plan,
                                void *workspace) {
    const fv_backward_tiled *t = &plan->tiled;
    bind_workspace(plan, workspace);
    if (plan->repacked) TRY(repack_operands(stream, *problem, plan, workspace));
    TRY(launch_blocks(stream, plan->order.kernel, plan->order.blocks, t));
    TRY(launch_blocks(stream, plan->survey.kernel, plan->survey.blocks, t));
    TRY(launch_blocks(stream, plan->prepare.kernel, plan->prepare.blocks, t));
    for (int i = 0; i < MATRIX_KERNELS; i++) TRY(launch_matrix(stream, plan->matrix[i], t));
    return launch_blocks(stream, plan->finish.kernel, plan->finish.blocks, t);
}

static fovea_status launch_with_workspace(fv_stream *stream, const fv_backward *problem,
                                          fv_backward_plan *plan, void *workspace) {
    if (workspace) return launch_plan(stream, problem, plan, workspace);
    TRY(fv_stream_allocate(stream, (uint64_t)plan->workspace.bytes, &workspace));
    fovea_status launched = launch_plan(stream, problem, plan, workspace);
    fovea_status freed = fv_stream_free(stream, workspace);
    return launched != FOVEA_OK ? launched : freed;
}

fovea_status fv_cuda_backward(const fv_backward *problem, const fovea_executor *on) {
    fv_backward_plan plan;
    TRY(make_plan(problem, on, &plan));
    TRY(fv_check_workspace(on, plan.workspace_bound));

    fv_stream stream;
    TRY(fv_stream_open(on, &stream));
    return close_stream(&stream, launch_with_workspace(&stream, problem, &plan, on->workspace));
}
