/* The GPU back end's table, and its entries that launch no kernel. */
#include "core/backend.h"

#include <stdio.h>

#include "core/status.h"
#include "cuda/driver/device_state.h"
#include "cuda/driver/images.h"
#include "cuda/ops/ops.h"

static fovea_status describe(int32_t number, fovea_device_info *info) {
    fv_device *device = NULL;
    size_t memory_bytes = 0;
    TRY(fv_find_device(number, &device));
    TRY(DRIVER_CALL(device->driver, cuDeviceTotalMem, &memory_bytes, device->handle));

    (void)snprintf(info->name, sizeof info->name, "%s%s", device->name,
                   device->gpu.arch < device->real_arch ? " posing as an older GPU" : "");
    (void)snprintf(info->architecture, sizeof info->architecture, "sm_%d", device->gpu.arch);
    info->processors = device->gpu.multiprocessors;
    info->memory_bytes = memory_bytes;
    return FOVEA_OK;
}

static const char *kernel_name(int32_t index) {
    for (int32_t kernel = 0; fv_variants[kernel].name; kernel++)
        if (fv_kernel_images[kernel] && index-- == 0) return fv_variants[kernel].name;
    return NULL;
}

static fovea_status allocate(int32_t device, uint64_t bytes, void **memory) {
    fv_stream stream;
    CUdeviceptr address = 0;
    TRY(fv_stream_open(&(fovea_executor){.device = device}, &stream));
    fovea_status status = bytes ? DRIVER_CALL(stream.driver, cuMemAlloc, &address, bytes) : FOVEA_OK;
    fv_stream_close(&stream);
    *memory = (void *)(uintptr_t)address;
    return status;
}

static fovea_status release(int32_t device, void *memory) {
    fv_stream stream;
    TRY(fv_stream_open(&(fovea_executor){.device = device}, &stream));
    fovea_status status = memory ? DRIVER_CALL(stream.driver, cuMemFree, (uintptr_t)memory) : FOVEA_OK;
    fv_stream_close(&stream);
    return status;
}

static fovea_status copy(int32_t device, void *handle, void *to, const void *from, uint64_t bytes) {
    fv_stream stream;
    TRY(fv_stream_open(&(fovea_executor){.device = device, .stream = handle}, &stream));
    /* Host and GPU share one address space, from which the driver tells the direction. */
    fovea_status status = FOVEA_OK;
    if (bytes)
        status =
            DRIVER_CALL(stream.driver, cuMemcpyAsync, (uintptr_t)to, (uintptr_t)from, bytes, stream.handle);
    if (status == FOVEA_OK) status = DRIVER_CALL(stream.driver, cuStreamSynchronize, stream.handle);
    fv_stream_close(&stream);
    return status;
}

static fovea_status synchronize(int32_t device, void *stream) {
    return copy(device, stream, NULL, NULL, 0);
}

static fovea_status with_scratch(const fovea_executor *on, int64_t bytes, fv_work work, void *closure) {
    fv_stream stream;
    void *memory = NULL;
    TRY(fv_stream_open(on, &stream));
    fovea_status status = fv_stream_allocate(&stream, (uint64_t)bytes, &memory);
    if (status == FOVEA_OK) status = work(closure, memory);
    fovea_status freed = fv_stream_free(&stream, memory);
    fv_stream_close(&stream);
    return status != FOVEA_OK ? status : freed;
}

const fv_backend fv_cuda_backend = {
    .describe = describe,
    .kernel_name = kernel_name,
    .allocate = allocate,
    .release = release,
    .copy = copy,
    .synchronize = synchronize,
    .with_scratch = with_scratch,
    .plan = fv_cuda_plan,
    .attention = fv_cuda_attention,
    .join = fv_cuda_join,
    .plan_backward = fv_cuda_plan_backward,
    .backward = fv_cuda_backward,
    .append = fv_cuda_append,
    .merge = fv_cuda_merge,
    .quantize = fv_cuda_quantize,
};
