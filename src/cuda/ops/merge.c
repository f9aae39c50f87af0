/* Launches fovea_merge. */
#include "cuda/ops/ops.h"

#include "core/rules/owner.h"
#include "cuda/ops/looping.h"

static int32_t merge_type(const fv_merge *m) {
    int32_t dtype = m->parts[0].out.dtype;
    for (const fv_parts *group = m->parts; group < m->parts + m->part_groups; group++)
        if (group->out.dtype != dtype || !has_aligned_vec8s(&group->out) || group->out_stride % VEC8)
            return 0;
    return has_aligned_vec8s(&m->out) ? dtype : 0;
}

fovea_status fv_cuda_merge(const fv_merge *problem, const fovea_executor *on) {
    const kernel_set kernels = {KERNEL_merge_f32, KERNEL_merge_f16, KERNEL_merge_bf16, KERNEL_merge_any};
    const fv_view *out = &problem->out;
    fv_merge_params p = {.problem = *problem,
                         .rows = count_rows(out) * out->shape[HEAD],
                         .team_shift =
                             shift_for(ceil_div(out->shape[CHANNEL], MERGE_VEC8S * VEC8), WARP_SHIFT)};
    fv_stream stream;
    TRY(fv_stream_open(on, &stream));
    fv_kernel kernel = choose_kernel(&stream, kernels, merge_type(problem));
    return close_stream(&stream, launch_threads(&stream, kernel, p.rows << p.team_shift, &p));
}
