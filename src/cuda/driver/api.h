/* The table of the CUDA driver's functions that Fovea calls, and the way to call them. */
#ifndef FOVEA_CUDA_DRIVER_API_H
#define FOVEA_CUDA_DRIVER_API_H

#include "core/common.h"
#include "cuda/driver/types.h"
#include "fovea.h"

/* X(name, the suffix of its symbol, parameters). Each returns a CUresult. */
/* clang-format off */
#define DRIVER_FUNCTIONS(X)                                                                                 \
    X(cuInit, "", (unsigned flags))                                                                         \
    X(cuDriverGetVersion, "", (int *version))                                                               \
    X(cuGetErrorString, "", (CUresult error, const char **text))                                            \
    X(cuDeviceGetCount, "", (int *count))                                                                   \
    X(cuDeviceGet, "", (CUdevice *device, int ordinal))                                                     \
    X(cuDeviceGetName, "", (char *name, int capacity, CUdevice device))                                     \
    X(cuDeviceGetAttribute, "", (int *value, unsigned attribute, CUdevice device))                          \
    X(cuDeviceTotalMem, "_v2", (size_t *bytes, CUdevice device))                                            \
    X(cuDevicePrimaryCtxRetain, "", (CUcontext *context, CUdevice device))                                  \
    X(cuCtxGetCurrent, "", (CUcontext *context))                                                            \
    X(cuCtxPushCurrent, "_v2", (CUcontext context))                                                         \
    X(cuCtxPopCurrent, "_v2", (CUcontext *context))                                                         \
    X(cuCtxGetDevice, "", (CUdevice *device))                                                               \
    X(cuCtxGetId, "", (CUcontext context, unsigned long long *id))                                          \
    X(cuStreamGetCtx, "", (CUstream stream, CUcontext *context))                                            \
    X(cuStreamIsCapturing, "", (CUstream stream, unsigned *status))                                         \
    X(cuStreamSynchronize, "", (CUstream stream))                                                           \
    X(cuThreadExchangeStreamCaptureMode, "", (unsigned *mode))                                              \
    X(cuModuleLoadData, "", (CUmodule *module, const void *image))                                          \
    X(cuModuleGetFunction, "", (CUfunction *function, CUmodule module, const char *name))                   \
    X(cuFuncSetAttribute, "", (CUfunction function, unsigned attribute, int value))                         \
    X(cuLaunchKernelEx, "", (const CUlaunchConfig *config, CUfunction function, void **params, void **extra)) \
    X(cuMemAlloc, "_v2", (CUdeviceptr *memory, size_t bytes))                                               \
    X(cuMemFree, "_v2", (CUdeviceptr memory))                                                               \
    X(cuMemcpyAsync, "", (CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream))                 \
    X(cuMemsetD8Async, "", (CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream))            \
    X(cuMemPoolCreate, "", (CUmemoryPool *pool, const CUmemPoolProps *properties))                          \
    X(cuMemPoolSetAttribute, "", (CUmemoryPool pool, unsigned attribute, void *value))                      \
    X(cuMemAllocFromPoolAsync, "", (CUdeviceptr *memory, size_t bytes, CUmemoryPool pool, CUstream stream)) \
    X(cuMemFreeAsync, "", (CUdeviceptr memory, CUstream stream))                                            \
    X(cuTensorMapEncodeTiled, "",                                                                           \
      (CUtensorMap *map, unsigned type, uint32_t rank, void *address, const uint64_t *shape,                \
       const uint64_t *byte_strides, const uint32_t *box, const uint32_t *element_strides,                  \
       unsigned interleave, unsigned swizzle, unsigned l2_promotion, unsigned fill))
/* clang-format on */

typedef struct {
#define X(name, suffix, parameters) CUresult(*name) parameters;
    DRIVER_FUNCTIONS(X)
#undef X
} fv_driver;

/* Fills the table, from libcuda or from the simulator. It is called once, before cuInit. */
fovea_status fv_open_driver(fv_driver *driver);

/* The started driver, or the reason why this process cannot use GPUs. */
fovea_status fv_find_driver(const fv_driver **driver);

/* Fails with the driver's words for `result`, which came from `call`. */
__attribute__((cold)) fovea_status fv_driver_failure(const fv_driver *driver, const char *call,
                                                     CUresult result);

INLINE fovea_status driver_status(const fv_driver *driver, const char *call, CUresult result) {
    return result == CUDA_SUCCESS ? FOVEA_OK : fv_driver_failure(driver, call, result);
}

/* Calls a function of the table and gives a fovea_status: TRY(DRIVER_CALL(driver, cuInit, 0)). */
#define DRIVER_CALL(driver, function, ...) driver_status(driver, #function, (driver)->function(__VA_ARGS__))

/* While any thread captures a graph, the driver by default refuses calls that a replay would not
 * repeat, such as loading a module, and spoils the capture. Fovea's need no repeating, so it makes
 * them between these two. */
INLINE unsigned relax_capture_mode(const fv_driver *driver) {
    unsigned mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver->cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

INLINE void restore_capture_mode(const fv_driver *driver, unsigned mode) {
    driver->cuThreadExchangeStreamCaptureMode(&mode);
}

#endif
