/* The operations of the CPU back end. Each has the meaning of its entry in fv_backend. */
#ifndef FOVEA_CPU_CPU_H
#define FOVEA_CPU_CPU_H

#include "core/problem.h"

fovea_status fv_cpu_plan(const fv_attention *problem, const fovea_executor *on, fovea_plan *plan);
fovea_status fv_cpu_attention(const fv_attention *problem, const fovea_executor *on);
fovea_status fv_cpu_join(const fv_join *problem, const fovea_executor *on);
fovea_status fv_cpu_plan_backward(const fv_backward *problem, const fovea_executor *on, fovea_plan *plan);
fovea_status fv_cpu_backward(const fv_backward *problem, const fovea_executor *on);
fovea_status fv_cpu_append(const fv_append *problem, const fovea_executor *on);
fovea_status fv_cpu_merge(const fv_merge *problem, const fovea_executor *on);
fovea_status fv_cpu_quantize(const fv_quantize *problem, const fovea_executor *on);

#endif
