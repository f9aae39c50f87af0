/* The operations on a GPU: each plans its kernels and launches them. Those named fv_cuda_* are the
 * functions of fv_backend. */
#ifndef FOVEA_CUDA_OPS_OPS_H
#define FOVEA_CUDA_OPS_OPS_H

#include "core/problem.h"
#include "cuda/driver/device.h"

fovea_status fv_cuda_plan(const fv_attention *problem, const fovea_executor *on, fovea_plan *plan);
fovea_status fv_cuda_attention(const fv_attention *problem, const fovea_executor *on);
fovea_status fv_cuda_join(const fv_join *problem, const fovea_executor *on);
fovea_status fv_cuda_plan_backward(const fv_backward *problem, const fovea_executor *on, fovea_plan *plan);
fovea_status fv_cuda_backward(const fv_backward *problem, const fovea_executor *on);
fovea_status fv_cuda_append(const fv_append *problem, const fovea_executor *on);
fovea_status fv_cuda_merge(const fv_merge *problem, const fovea_executor *on);
fovea_status fv_cuda_quantize(const fv_quantize *problem, const fovea_executor *on);

/* Copies any numeric view to one of the same type whose channels are adjacent. Channels that only `to`
 * has are zeroed; its other axes are those of `from`, or 1 where that is broadcast. Rows of `to` aligned to
 * 16 bytes are fastest. */
fovea_status fv_repack(fv_stream *stream, const fv_view *from, const fv_view *to);

/* Copies a loadable 8-bit view to the one that fv_make_ordered makes of it. */
fovea_status fv_order_values(fv_stream *stream, const fv_view *from, const fv_view *to);

#endif
