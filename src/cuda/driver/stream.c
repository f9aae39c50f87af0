/* A call's stream: finding its context, and making that current. */
#include <stdlib.h>

#include "core/status.h"
#include "cuda/driver/device_state.h"

static fovea_status find_primary(fv_device *device, CUcontext *handle, unsigned long long *id) {
    const fv_driver *driver = device->driver;
    *handle = atomic_load(&device->primary);
    if (*handle && driver->cuCtxGetId(*handle, id) == CUDA_SUCCESS) return FOVEA_OK;

    /* The first use, or the first since the application reset the device. The context is never
     * released, so threads that race here do no harm. */
    unsigned mode = relax_capture_mode(driver);
    fovea_status status = DRIVER_CALL(driver, cuDevicePrimaryCtxRetain, handle, device->handle);
    restore_capture_mode(driver, mode);
    TRY(status);
    atomic_store(&device->primary, *handle);
    return DRIVER_CALL(driver, cuCtxGetId, *handle, id);
}

static fv_context *known_context(fv_device *device, unsigned long long id) {
    fv_context *context = atomic_load(&device->contexts);
    while (context && context->id != id) context = context->next;
    return context;
}

/* Whether the current context is alive and on this device. If it is, this gives its id. */
static bool current_context_serves(fv_device *device, CUcontext current, unsigned long long *id) {
    CUdevice owner = 0;
    if (!current || device->driver->cuCtxGetId(current, id) != CUDA_SUCCESS) return false;
    return known_context(device, *id) ||
           (device->driver->cuCtxGetDevice(&owner) == CUDA_SUCCESS && owner == device->handle);
}

/* A default stream is that of the current context, as it is for the application's own launches. */
static fovea_status find_context(fv_device *device, CUstream stream, CUcontext current, CUcontext *handle,
                                 unsigned long long *id) {
    if (!stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) {
        *handle = current;
        return current_context_serves(device, current, id) ? FOVEA_OK : find_primary(device, handle, id);
    }
    TRY(DRIVER_CALL(device->driver, cuStreamGetCtx, stream, handle));
    return DRIVER_CALL(device->driver, cuCtxGetId, *handle, id);
}

/* Records the current context. */
static fovea_status add_context(fv_device *device, unsigned long long id, fv_context **context) {
    CUdevice owner = 0;
    TRY(DRIVER_CALL(device->driver, cuCtxGetDevice, &owner));
    if (owner != device->handle)
        return fv_fail(FOVEA_INVALID_ARGUMENT, "the stream belongs to GPU %d, but the call names GPU %d",
                       owner, device->handle);

    pthread_mutex_lock(&device->lock);
    *context = known_context(device, id);
    if (!*context) {
        *context = calloc(1, sizeof **context);
        if (*context) {
            (*context)->id = id;
            (*context)->device = device;
            (*context)->next = atomic_load(&device->contexts);
            atomic_store(&device->contexts, *context);
        }
    }
    pthread_mutex_unlock(&device->lock);
    return *context ? FOVEA_OK : fv_fail(FOVEA_OUT_OF_MEMORY, "no host memory to record a CUDA context");
}

fovea_status fv_stream_open(const fovea_executor *on, fv_stream *stream) {
    fv_device *device = NULL;
    TRY(fv_find_device(on->device, &device));
    const fv_driver *driver = device->driver;
    *stream = (fv_stream){.gpu = &device->gpu, .driver = driver, .handle = on->stream};

    CUcontext wanted = NULL, current = NULL;
    unsigned long long id = 0;
    TRY(DRIVER_CALL(driver, cuCtxGetCurrent, &current));
    TRY(find_context(device, stream->handle, current, &wanted, &id));
    if (current != wanted) {
        TRY(DRIVER_CALL(driver, cuCtxPushCurrent, wanted));
        stream->pushed = true;
    }

    stream->context = known_context(device, id);
    fovea_status status = stream->context ? FOVEA_OK : add_context(device, id, &stream->context);
    if (status != FOVEA_OK) fv_stream_close(stream);
    return status;
}

void fv_stream_close(fv_stream *stream) {
    CUcontext popped = NULL;
    if (stream->pushed) stream->driver->cuCtxPopCurrent(&popped);
    stream->pushed = false;
}
