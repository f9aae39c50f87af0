/* Carries out a plan. Nothing is decided here. */
#include "cuda/ops/ops.h"

#include <inttypes.h>

#include "core/status.h"
#include "cuda/driver/tensor_map.h"
#include "cuda/ops/ops.h"
#include "cuda/plan/forward.h"

static fovea_status make_plan(const fv_attention *problem, const fovea_executor *on,
                              fv_attention_plan *plan) {
    const fv_gpu *gpu;
    TRY(fv_find_gpu(on->device, &gpu));
    return fv_plan_attention(problem, gpu, on->sm_margin, plan);
}

fovea_status fv_cuda_plan(const fv_attention *problem, const fovea_executor *on, fovea_plan *plan) {
    fv_attention_plan full;
    TRY(make_plan(problem, on, &full));
    plan->kernel = fv_variants[full.kernel].name;
    plan->repacked = full.repacked;
    plan->workspace_bytes = (uint64_t)full.workspace_bound;
    return FOVEA_OK;
}

static void *within(void *workspace, int64_t offset) {
    return offset < 0 ? NULL : (char *)workspace + offset;
}

static void bind_workspace(fv_attention_plan *plan, void *workspace) {
    fv_tiled *t = &plan->tiled;
    t->claims = within(workspace, plan->workspace.claims);
    t->schedule = within(workspace, plan->workspace.schedule);
    t->mask_summary.data = within(workspace, plan->workspace.mask_summary);
    t->partial_statistics = within(workspace, plan->workspace.partial_statistics);
    t->partial_out = within(workspace, plan->workspace.partial_out);
}

static fovea_status repack_operands(fv_stream *stream, fv_attention original, fv_attention_plan *plan,
                                    void *workspace) {
    for (int i = 0; i < OPERAND_COUNT; i++) {
        if (!(plan->repacked >> i & 1)) continue;
        fv_view *from = operand_of(&original, i), *to = operand_of(&plan->tiled.problem, i);
        to->data = within(workspace, plan->workspace.operands[i]);
        for (int axis = BATCH; axis <= HEAD; axis++) from->shape[axis] = to->shape[axis]; /* broadcast axes */
        TRY(fv_repack(stream, from, to));
    }
    return FOVEA_OK;
}

static fovea_status launch_tiled(fv_stream *stream, const fv_attention *problem, fv_attention_plan *plan,
                                 void *workspace) {
    bind_workspace(plan, workspace);
    if (plan->repacked) TRY(repack_operands(stream, *problem, plan, workspace));

    fv_hopper hopper = {.tiled = plan->tiled};
    bool mapped = fv_variants[plan->kernel].family == FAMILY_HOPPER;
    if (mapped) TRY(fv_map_operands(stream->driver, &hopper));

    TRY(fv_launch(stream, KERNEL_summarize, plan->summarize_blocks, &plan->tiled));
    TRY(fv_launch(stream, KERNEL_schedule, plan->schedule_blocks, &plan->tiled));
    TRY(fv_launch(stream, plan->kernel, plan->blocks, mapped ? (const void *)&hopper : &plan->tiled));
    return fv_launch(stream, KERNEL_combine, plan->combine_blocks, &plan->tiled);
}

static fovea_status launch_plan(fv_stream *stream, const fv_attention *problem, fv_attention_plan *plan,
                                void *workspace) {
    if (plan->kernel == KERNEL_plain) return fv_launch(stream, KERNEL_plain, plan->blocks, problem);
    if (workspace) return launch_tiled(stream, problem, plan, workspace);

    TRY(fv_stream_allocate(stream, (uint64_t)plan->workspace.bytes, &workspace));
    fovea_status launched = launch_tiled(stream, problem, plan, workspace);
    fovea_status freed = fv_stream_free(stream, workspace);
    return launched != FOVEA_OK ? launched : freed;
}

fovea_status fv_cuda_attention(const fv_attention *problem, const fovea_executor *on) {
    fv_attention_plan plan;
    TRY(make_plan(problem, on, &plan));
    if (on->workspace && on->workspace_bytes < (uint64_t)plan.workspace_bound)
        return fv_fail(FOVEA_INVALID_ARGUMENT,
                       "on.workspace_bytes is %" PRIu64 ", but the call needs %" PRId64, on->workspace_bytes,
                       plan.workspace_bound);

    fv_stream stream;
    TRY(fv_stream_open(on, &stream));
    fovea_status status = launch_plan(&stream, problem, &plan, on->workspace);
    fv_stream_close(&stream);
    return status;
}
