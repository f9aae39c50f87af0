/* A call's stream: making its stream's context current, and scratch memory in stream order. */
#include <stdlib.h>

#include "core/status.h"
#include "cuda/driver/device_state.h"

/* Freed scratch that the pool keeps. A pool that keeps none, as the driver's own does, has to map
 * memory again after every synchronisation. */
static const uint64_t kept_scratch_bytes = 256 << 20;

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

static fovea_status find_context(fv_device *device, CUstream stream, CUcontext *handle,
                                 unsigned long long *id) {
    if (!stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD)
        return find_primary(device, handle, id);
    TRY(DRIVER_CALL(device->driver, cuStreamGetCtx, stream, handle));
    return DRIVER_CALL(device->driver, cuCtxGetId, *handle, id);
}

static fv_context *known_context(fv_device *device, unsigned long long id) {
    fv_context *context = atomic_load(&device->contexts);
    while (context && context->id != id) context = context->next;
    return context;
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
    TRY(find_context(device, stream->handle, &wanted, &id));
    TRY(DRIVER_CALL(driver, cuCtxGetCurrent, &current));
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

/* The library has a pool of its own, so that it changes no setting of the application's. */
static fovea_status create_pool(fv_device *device) {
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, device->handle}};
    CUmemoryPool pool = NULL;
    uint64_t threshold = kept_scratch_bytes;
    TRY(DRIVER_CALL(device->driver, cuMemPoolCreate, &pool, &properties));
    atomic_store(&device->pool, pool);
    return DRIVER_CALL(device->driver, cuMemPoolSetAttribute, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                       &threshold);
}

static fovea_status allocate_from_pool(fv_stream *stream, uint64_t bytes, CUdeviceptr *address) {
    fv_device *device = stream->context->device;
    if (!atomic_load(&device->pool)) {
        pthread_mutex_lock(&device->lock);
        fovea_status status = atomic_load(&device->pool) ? FOVEA_OK : create_pool(device);
        pthread_mutex_unlock(&device->lock);
        TRY(status);
    }
    return DRIVER_CALL(stream->driver, cuMemAllocFromPoolAsync, address, bytes, atomic_load(&device->pool),
                       stream->handle);
}

fovea_status fv_stream_allocate(fv_stream *stream, uint64_t bytes, void **memory) {
    *memory = NULL;
    if (bytes == 0) return FOVEA_OK;
    CUdeviceptr address = 0;
    unsigned mode = relax_capture_mode(stream->driver);
    fovea_status status = allocate_from_pool(stream, bytes, &address);
    restore_capture_mode(stream->driver, mode);
    if (status != FOVEA_OK)
        return fv_fail(status, "cannot allocate a workspace of %llu bytes, and the call gave none: %s",
                       (unsigned long long)bytes, fovea_last_error());
    *memory = (void *)(uintptr_t)address;
    return FOVEA_OK;
}

fovea_status fv_stream_free(fv_stream *stream, void *memory) {
    if (!memory) return FOVEA_OK;
    unsigned mode = relax_capture_mode(stream->driver);
    fovea_status status = DRIVER_CALL(stream->driver, cuMemFreeAsync, (uintptr_t)memory, stream->handle);
    restore_capture_mode(stream->driver, mode);
    return status;
}
