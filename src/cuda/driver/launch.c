/* Loads each kernel into a context on its first use there, and launches it. */
#include "cuda/driver/launch.h"

#include "core/status.h"
#include "cuda/driver/device_state.h"
#include "cuda/driver/images.h"

static fovea_status load(const fv_stream *stream, fv_kernel kernel) {
    const fv_driver *driver = stream->driver;
    const fv_variant *variant = &fv_variants[kernel];
    if (!fv_kernel_runs_on(kernel, stream->gpu))
        return fv_fail(FOVEA_UNSUPPORTED, "this build does not have it for sm_%d", stream->gpu->arch);

    CUmodule module = NULL; /* lives as long as its context */
    CUfunction function = NULL;
    TRY(DRIVER_CALL(driver, cuModuleLoadData, &module, fv_kernel_images[kernel]));
    TRY(DRIVER_CALL(driver, cuModuleGetFunction, &function, module, variant->name));
    TRY(DRIVER_CALL(driver, cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    fv_most_shared_bytes(kernel, stream->gpu)));
    atomic_store(&stream->context->functions[kernel], function);
    return FOVEA_OK;
}

static fovea_status load_once(const fv_stream *stream, fv_kernel kernel) {
    fv_context *context = stream->context;
    if (atomic_load(&context->functions[kernel])) return FOVEA_OK;

    unsigned mode = relax_capture_mode(stream->driver);
    pthread_mutex_lock(&context->device->lock);
    fovea_status status = atomic_load(&context->functions[kernel]) ? FOVEA_OK : load(stream, kernel);
    pthread_mutex_unlock(&context->device->lock);
    restore_capture_mode(stream->driver, mode);
    return status;
}

static fovea_status launch(const fv_stream *stream, fv_kernel kernel, int64_t blocks, fv_block_size size,
                           const void *params) {
    if (blocks < 0 || blocks > INT32_MAX)
        return fv_fail(FOVEA_UNSUPPORTED, "the problem needs %lld blocks, and a grid holds at most %d",
                       (long long)blocks, INT32_MAX);
    TRY(load_once(stream, kernel));

    CUlaunchAttribute overlap = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                 .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig config = {
        .gridDimX = (unsigned)blocks,
        .gridDimY = 1,
        .gridDimZ = 1,
        .blockDimX = (unsigned)size.threads,
        .blockDimY = 1,
        .blockDimZ = 1,
        .sharedMemBytes = (unsigned)size.shared_bytes,
        .hStream = stream->handle,
        .attrs = &overlap,
        .numAttrs = stream->gpu->arch >= 90 ? 1 : 0,
    };
    void *arguments[] = {(void *)params};
    return DRIVER_CALL(stream->driver, cuLaunchKernelEx, &config,
                       atomic_load(&stream->context->functions[kernel]), arguments, NULL);
}

fovea_status fv_launch_sized(fv_stream *stream, fv_kernel kernel, int64_t blocks, fv_block_size size,
                             const void *params) {
    fovea_status status = blocks ? launch(stream, kernel, blocks, size, params) : FOVEA_OK;
    if (status != FOVEA_OK)
        return fv_fail(status, "kernel %s: %s", fv_variants[kernel].name, fovea_last_error());
    return FOVEA_OK;
}

fovea_status fv_launch(fv_stream *stream, fv_kernel kernel, int64_t blocks, const void *params) {
    return fv_launch_sized(stream, kernel, blocks, fv_whole_block(kernel), params);
}
