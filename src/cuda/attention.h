/* Attention on a GPU: the back end's entries. */
#ifndef FOVEA_CUDA_ATTENTION_H
#define FOVEA_CUDA_ATTENTION_H

#include "core/problem.h"

fovea_status fv_cuda_plan(const fv_attention *problem, const fovea_executor *on, fovea_plan *plan);
fovea_status fv_cuda_attention(const fv_attention *problem, const fovea_executor *on);

#endif
