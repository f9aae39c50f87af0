/* Plans attention, and carries out the plan. */
#include "cuda/ops/ops.h"

#include "core/backend.h"
#include "core/status.h"
#include "cuda/driver/launch.h"
#include "cuda/driver/tensor_map.h"
#include "cuda/plan/forward.h"
#include "cuda/plan/records.h"
#include "cuda/plan/workspace.h"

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

static void bind_workspace(fv_attention_plan *plan, void *workspace) {
    fv_tiled *t = &plan->tiled;
    t->claims = within(workspace, plan->workspace.claims);
    t->schedule = within(workspace, plan->workspace.schedule);
    t->item_order = within(workspace, plan->workspace.item_order);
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
        TRY(fv_repack(stream, from, to));
    }
    return FOVEA_OK;
}

static fovea_status map_keys(const fv_driver *driver, const fv_attention_plan *plan, fv_key_maps *maps,
                             const fv_view *view) {
    if (plan->tiled.tiling.box_keys == GATHERED) {
        maps->gathered = gathered_rows(view);
        maps->gathered.end = fv_end_address(view);
        return FOVEA_OK;
    }
    if (is_transposed(view)) return fv_map_transposed(driver, &maps->boxes.map, view);
    return fv_map_keys(driver, maps, view, plan->tiled.tiling.box_keys, plan->maps_single_rows);
}

static fovea_status map_operands(const fv_driver *driver, const fv_attention_plan *plan, fv_hopper *p) {
    const fv_attention *a = &plan->tiled.problem;
    const fv_tiling *tiling = &plan->tiled.tiling;
    TRY(fv_map_view(driver, &p->q, a->dim ? &a->q : &a->q_v, tiling->pack,
                    tiling->queries)); /* see produce */
    if (a->q_v.dtype) TRY(fv_map_view(driver, &p->q_v, &a->q_v, tiling->pack, tiling->queries));
    if (plan->tiled.epilogue.staged)
        TRY(fv_map_view(driver, &p->out, &a->out, tiling->pack, 16 / tiling->pack));
    if (plan->tiled.bias_is_mapped) TRY(fv_map_bias(driver, &p->bias, &plan->tiled));
    p->output_floods_l2 = plan->output_floods_l2;
    if (tiling->box_keys == GATHERED) {
        p->page_size = make_divisor(a->kv_seqs.page_size ? a->kv_seqs.page_size : MAX_EXTENT);
        p->key_block = make_divisor(a->lists.key_block);
    }
    TRY(map_keys(driver, plan, &p->k, &a->k));
    return map_keys(driver, plan, &p->v, &a->v);
}

static fovea_status launch_tiled(fv_stream *stream, fv_attention_plan *plan, void *workspace) {
    bind_workspace(plan, workspace);
    union {
        fv_tiled tiled;
        fv_hopper hopper;
        fv_narrow narrow;
    } params;
    if (fv_variants[plan->kernel].family == FAMILY_HOPPER) {
        params.hopper = (fv_hopper){.tiled = plan->tiled};
        TRY(map_operands(stream->driver, plan, &params.hopper));
    } else if (fv_variants[plan->kernel].family == FAMILY_NARROW) {
        params.narrow = fv_narrow_params(&plan->tiled);
    } else {
        params.tiled = plan->tiled;
    }

    TRY(fv_launch(stream, KERNEL_summarize, plan->grids.summarize, &plan->tiled));
    TRY(fv_launch(stream, KERNEL_schedule, plan->grids.schedule, &plan->tiled));
    TRY(fv_launch(stream, KERNEL_order_items, plan->grids.order_items, &plan->tiled));
    TRY(fv_launch(stream, plan->kernel, plan->grids.attention, &params));
    return fv_launch(stream, KERNEL_combine, plan->grids.combine, &plan->tiled);
}

static fovea_status launch_direct(fv_stream *stream, const fv_attention_plan *plan, void *workspace) {
    const fv_attention *a = &plan->tiled.problem;
    fv_direct params = {.problem = *a,
                        .work = plan->direct.work,
                        .q = rows_of(&a->q),
                        .k = rows_of(&a->k),
                        .v = rows_of(&a->v),
                        .out = rows_of(&a->out),
                        .mask = rows_of(&a->mask),
                        .bias = rows_of(&a->bias),
                        .partial_statistics = within(workspace, plan->workspace.partial_statistics),
                        .partial_out = within(workspace, plan->workspace.partial_out)};
    TRY(fv_launch_sized(stream, plan->kernel, plan->grids.attention, plan->direct.block_size, &params));
    return fv_launch(stream, KERNEL_combine_step, params.work.splits.value > 1 ? plan->grids.attention : 0,
                     &params);
}

static fovea_status launch_in(fv_stream *stream, const fv_attention *problem, fv_attention_plan *plan,
                              void *workspace) {
    if (plan->repacked) TRY(repack_operands(stream, *problem, plan, workspace));
    fv_view *v = &plan->tiled.problem.v;
    if (v->layout == LAYOUT_ORDERED) {
        v->data = within(workspace, plan->workspace.ordered_values);
        TRY(fv_order_values(stream, &problem->v, v));
    }
    return plan->kernel == plan->direct.kernel ? launch_direct(stream, plan, workspace)
                                               : launch_tiled(stream, plan, workspace);
}

static fovea_status launch_plan(fv_stream *stream, const fv_attention *problem, fv_attention_plan *plan,
                                void *workspace) {
    if (plan->kernel == KERNEL_plain)
        return fv_launch(stream, KERNEL_plain, plan->grids.attention, &plan->tiled.problem);
    if (workspace) return launch_in(stream, problem, plan, workspace);

    TRY(fv_stream_allocate(stream, (uint64_t)plan->workspace.bytes, &workspace));
    fovea_status launched = launch_in(stream, problem, plan, workspace);
    fovea_status freed = fv_stream_free(stream, workspace);
    return launched != FOVEA_OK ? launched : freed;
}

fovea_status fv_cuda_attention(const fv_attention *problem, const fovea_executor *on) {
    fv_attention_plan plan;
    TRY(make_plan(problem, on, &plan));
    TRY(fv_check_workspace(on, plan.workspace_bound));

    fv_stream stream;
    TRY(fv_stream_open(on, &stream));
    fovea_status status = launch_plan(&stream, problem, &plan, on->workspace);
    fv_stream_close(&stream);
    return status;
}
