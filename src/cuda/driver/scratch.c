/* Scratch memory for a call that was given no workspace. It comes from a pool, in stream order. Some
 * virtual GPUs have no pools: there it is ordinary memory, and freeing it waits for the stream. */
#include "core/status.h"
#include "cuda/driver/device_state.h"

/* Freed scratch that the pool keeps. A pool that keeps none, as the driver's own does, has to map
 * memory again after every synchronisation. */
static const uint64_t kept_scratch_bytes = 256 << 20;

/* The library has a pool of its own, so that it changes no setting of the application's. */
static fovea_status create_pool(fv_device *device) {
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, device->handle}};
    CUmemoryPool pool = NULL;
    uint64_t threshold = kept_scratch_bytes;
    CUresult result = device->driver->cuMemPoolCreate(&pool, &properties);
    if (result == CUDA_ERROR_NOT_SUPPORTED) return FOVEA_OK;
    TRY(driver_status(device->driver, "cuMemPoolCreate", result));
    device->pool = pool;
    return DRIVER_CALL(device->driver, cuMemPoolSetAttribute, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                       &threshold);
}

static fovea_status create_pool_once(fv_device *device) {
    if (atomic_load(&device->pool_is_settled)) return FOVEA_OK;
    pthread_mutex_lock(&device->lock);
    fovea_status status = atomic_load(&device->pool_is_settled) ? FOVEA_OK : create_pool(device);
    atomic_store(&device->pool_is_settled, status == FOVEA_OK);
    pthread_mutex_unlock(&device->lock);
    return status;
}

static fovea_status allocate(fv_stream *stream, uint64_t bytes, CUdeviceptr *address) {
    fv_device *device = stream->context->device;
    TRY(create_pool_once(device));
    if (device->pool)
        return DRIVER_CALL(stream->driver, cuMemAllocFromPoolAsync, address, bytes, device->pool,
                           stream->handle);

    unsigned capture = CU_STREAM_CAPTURE_STATUS_NONE;
    TRY(DRIVER_CALL(stream->driver, cuStreamIsCapturing, stream->handle, &capture));
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return fv_fail(FOVEA_UNSUPPORTED, "this GPU has no memory pools, which a graph needs to allocate");
    return DRIVER_CALL(stream->driver, cuMemAlloc, address, bytes);
}

static fovea_status release(fv_stream *stream, CUdeviceptr address) {
    if (stream->context->device->pool)
        return DRIVER_CALL(stream->driver, cuMemFreeAsync, address, stream->handle);
    TRY(DRIVER_CALL(stream->driver, cuStreamSynchronize, stream->handle));
    return DRIVER_CALL(stream->driver, cuMemFree, address);
}

fovea_status fv_stream_allocate(fv_stream *stream, uint64_t bytes, void **memory) {
    *memory = NULL;
    if (bytes == 0) return FOVEA_OK;
    CUdeviceptr address = 0;
    unsigned mode = relax_capture_mode(stream->driver);
    fovea_status status = allocate(stream, bytes, &address);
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
    fovea_status status = release(stream, (uintptr_t)memory);
    restore_capture_mode(stream->driver, mode);
    return status;
}
