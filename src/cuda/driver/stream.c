/* A call's queue: making its stream's context current, and scratch memory in stream order. */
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

static fovea_status find_handle(fv_device *device, CUstream stream, CUcontext *handle,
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

fovea_status fv_queue_open(const fovea_executor *on, fv_queue *queue) {
    fv_device *device = NULL;
    TRY(fv_find_device(on->device, &device));
    const fv_driver *driver = device->driver;
    *queue = (fv_queue){.gpu = &device->gpu, .driver = driver, .stream = on->stream};

    CUcontext wanted = NULL, current = NULL;
    unsigned long long id = 0;
    TRY(find_handle(device, queue->stream, &wanted, &id));
    TRY(DRIVER_CALL(driver, cuCtxGetCurrent, &current));
    if (current != wanted) {
        TRY(DRIVER_CALL(driver, cuCtxPushCurrent, wanted));
        queue->pushed = true;
    }

    queue->context = known_context(device, id);
    fovea_status status = queue->context ? FOVEA_OK : add_context(device, id, &queue->context);
    if (status != FOVEA_OK) fv_queue_close(queue);
    return status;
}

void fv_queue_close(fv_queue *queue) {
    CUcontext popped = NULL;
    if (queue->pushed) queue->driver->cuCtxPopCurrent(&popped);
    queue->pushed = false;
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

static fovea_status allocate_from_pool(fv_queue *queue, uint64_t bytes, CUdeviceptr *address) {
    fv_device *device = queue->context->device;
    if (!atomic_load(&device->pool)) {
        pthread_mutex_lock(&device->lock);
        fovea_status status = atomic_load(&device->pool) ? FOVEA_OK : create_pool(device);
        pthread_mutex_unlock(&device->lock);
        TRY(status);
    }
    return DRIVER_CALL(queue->driver, cuMemAllocFromPoolAsync, address, bytes, atomic_load(&device->pool),
                       queue->stream);
}

fovea_status fv_queue_allocate(fv_queue *queue, uint64_t bytes, void **memory) {
    *memory = NULL;
    if (bytes == 0) return FOVEA_OK;
    CUdeviceptr address = 0;
    unsigned mode = relax_capture_mode(queue->driver);
    fovea_status status = allocate_from_pool(queue, bytes, &address);
    restore_capture_mode(queue->driver, mode);
    if (status != FOVEA_OK)
        return fv_fail(status, "cannot allocate a workspace of %llu bytes, and the call gave none: %s",
                       (unsigned long long)bytes, fovea_last_error());
    *memory = (void *)(uintptr_t)address;
    return FOVEA_OK;
}

fovea_status fv_queue_free(fv_queue *queue, void *memory) {
    if (!memory) return FOVEA_OK;
    unsigned mode = relax_capture_mode(queue->driver);
    fovea_status status = DRIVER_CALL(queue->driver, cuMemFreeAsync, (uintptr_t)memory, queue->stream);
    restore_capture_mode(queue->driver, mode);
    return status;
}
