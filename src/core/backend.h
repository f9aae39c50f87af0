/* What the core asks of a back end. Problems arrive validated, and never with an empty output. */
#ifndef FOVEA_CORE_BACKEND_H
#define FOVEA_CORE_BACKEND_H

#include "core/problem.h"

/* Does a call's work in some scratch memory. */
typedef fovea_status (*fv_work)(void *closure, char *memory);

typedef struct {
    fovea_status (*describe)(int32_t device, fovea_device_info *info);
    const char *(*kernel_name)(int32_t index); /* null past the last */

    fovea_status (*allocate)(int32_t device, uint64_t bytes, void **memory);
    fovea_status (*release)(int32_t device, void *memory);
    /* Copies in any direction, after the work already on `stream`, and waits. */
    fovea_status (*copy)(int32_t device, void *stream, void *to, const void *from, uint64_t bytes);
    fovea_status (*synchronize)(int32_t device, void *stream);
    /* For a call without a workspace: lends `work` one, as long as what it starts on that executor runs. */
    fovea_status (*with_scratch)(const fovea_executor *on, int64_t bytes, fv_work work, void *closure);

    /* Fills every field of `plan` but its size. */
    fovea_status (*plan)(const fv_attention *problem, const fovea_executor *on, fovea_plan *plan);
    /* Refuses a caller's workspace that is too short before it writes anything. */
    fovea_status (*attention)(const fv_attention *problem, const fovea_executor *on);
    fovea_status (*join)(const fv_join *problem, const fovea_executor *on);
    /* As `plan` and `attention`, for the backward pass, in which at least one gradient has elements. */
    fovea_status (*plan_backward)(const fv_backward *problem, const fovea_executor *on, fovea_plan *plan);
    fovea_status (*backward)(const fv_backward *problem, const fovea_executor *on);
    fovea_status (*append)(const fv_append *problem, const fovea_executor *on);
    fovea_status (*merge)(const fv_merge *problem, const fovea_executor *on);
    fovea_status (*quantize)(const fv_quantize *problem, const fovea_executor *on);
} fv_backend;

/* Refusals that every back end makes. `who` names what serves no more than the features `served`. */
fovea_status fv_check_features(const fv_attention *a, int32_t served, const char *who);
fovea_status fv_check_workspace(const fovea_executor *on, int64_t needed_bytes);

extern const fv_backend fv_cpu_backend;

/* Both are always linked. In a build without GPU kernels the count is 0, and every entry fails with
 * FOVEA_NO_DEVICE and says so. */
extern const fv_backend fv_cuda_backend;
int32_t fv_cuda_device_count(void);

static inline const fv_backend *backend_of(int32_t device) {
    return device == FOVEA_CPU ? &fv_cpu_backend : &fv_cuda_backend;
}

#endif
