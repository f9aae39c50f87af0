/* Launches fovea_append. */
#include "cuda/ops/ops.h"

#include "core/rules/owner.h"
#include "cuda/ops/looping.h"

static fovea_status enqueue_append(fv_stream *stream, const fv_append *a) {
    fv_kernel kernel = a->k_mean.dtype || a->hadamard.channels ? KERNEL_append_smoothed : KERNEL_append;
    bool tables = has_aligned_vec8s(&a->cos) && has_aligned_vec8s(&a->sin);
    fv_append_params p = {.problem = *a,
                          .token_rows = count_rows(&a->k),
                          .query_rows = count_rows(&a->q),
                          .k_vec8s = tables && has_aligned_vec8s(&a->k) && has_aligned_vec8s(&a->k_cache),
                          .v_vec8s = has_aligned_vec8s(&a->v) && has_aligned_vec8s(&a->v_cache),
                          .q_vec8s = tables && has_aligned_vec8s(&a->q) && has_aligned_vec8s(&a->q_out)};
    /* The new lengths may replace the old, so they wait for every block that reads those. In decoding
     * each sequence has just one block, and no second launch is needed. */
    bool block_per_sequence =
        !a->new_seqs.offsets && !a->q_seqs.offsets && a->k.shape[TOKEN] <= 1 && a->q.shape[TOKEN] <= 1;
    if (!block_per_sequence) {
        TRY(launch_blocks(stream, kernel, max_i64(p.token_rows, p.query_rows), &p));
        if (!a->new_lengths) return FOVEA_OK;
        p.token_rows = p.query_rows = 0;
    }
    p.lengths = a->new_lengths ? a->batch : 0;
    return launch_blocks(stream, kernel, a->batch, &p);
}

fovea_status fv_cuda_append(const fv_append *problem, const fovea_executor *on) {
    fv_stream stream;
    TRY(fv_stream_open(on, &stream));
    return close_stream(&stream, enqueue_append(&stream, problem));
}
