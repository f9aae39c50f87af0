/* The CPU as a device: its description, its memory and its table of operations. */
#include "core/backend.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/status.h"
#include "cpu/cpu.h"
#include "cpu/host.h"
#include "cpu/kernel.h"
#include "cpu/parallel.h"
#include "cpu/workspace.h"

enum { ALIGNMENT = 256 }; /* what fovea_allocate promises */

static fovea_status describe(int32_t device, fovea_device_info *info) {
    (void)device;
    const fv_cpu_kernel *kernel;
    TRY(fv_choose_cpu_kernel(NULL, &kernel));
    fv_host_name(info->name, sizeof info->name);
    snprintf(info->architecture, sizeof info->architecture, "%s", kernel->architecture);
    info->processors = fv_thread_count(&(fovea_executor){.device = FOVEA_CPU});
    info->memory_bytes = fv_host_memory_bytes();
    return FOVEA_OK;
}

static const char *kernel_name(int32_t index) {
    const fv_cpu_kernel *kernel = fv_cpu_kernel_at(index);
    return kernel ? kernel->name : NULL;
}

static fovea_status allocate(int32_t device, uint64_t bytes, void **memory) {
    (void)device;
    bool fits = bytes <= (uint64_t)PTRDIFF_MAX - ALIGNMENT;
    *memory = fits ? aligned_alloc(ALIGNMENT, (size_t)round_up(max_i64((int64_t)bytes, 1), ALIGNMENT)) : NULL;
    if (!*memory)
        return fv_fail(FOVEA_OUT_OF_MEMORY, "cannot allocate %" PRIu64 " bytes of host memory", bytes);
    return FOVEA_OK;
}

static fovea_status release(int32_t device, void *memory) {
    (void)device;
    free(memory);
    return FOVEA_OK;
}

static fovea_status copy(int32_t device, void *stream, void *to, const void *from, uint64_t bytes) {
    (void)device, (void)stream;
    if (bytes) memmove(to, from, bytes);
    return FOVEA_OK;
}

/* Every operation has finished when it returns. */
static fovea_status synchronize(int32_t device, void *stream) {
    (void)device, (void)stream;
    return FOVEA_OK;
}

const fv_backend fv_cpu_backend = {
    .describe = describe,
    .kernel_name = kernel_name,
    .allocate = allocate,
    .release = release,
    .copy = copy,
    .synchronize = synchronize,
    .with_scratch = fv_with_workspace,
    .plan = fv_cpu_plan,
    .attention = fv_cpu_attention,
    .join = fv_cpu_join,
    .plan_backward = fv_cpu_plan_backward,
    .backward = fv_cpu_backward,
    .append = fv_cpu_append,
    .merge = fv_cpu_merge,
    .quantize = fv_cpu_quantize,
};
