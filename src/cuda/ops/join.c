/* Launches the join of a call's two caches. */
#include "cuda/ops/ops.h"

#include "core/rules/owner.h"
#include "cuda/ops/looping.h"

fovea_status fv_cuda_join(const fv_join *problem, const fovea_executor *on) {
    const fv_attention *a = &problem->call;
    fv_join_params p = {.problem = *problem,
                        .rows = count_rows(&a->q) * a->heads,
                        .team_shift = shift_for(ceil_div(a->dim_v, VEC8), WARP_SHIFT)};
    fv_stream stream;
    TRY(fv_stream_open(on, &stream));
    return close_stream(&stream, launch_threads(&stream, KERNEL_join, p.rows << p.team_shift, &p));
}
