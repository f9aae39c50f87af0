/* The part of the CUDA driver API that Fovea uses, under the driver's own names. It is declared here
 * so that host code builds without a toolkit; tests/driver_abi.c checks it against cuda.h. */
#ifndef FOVEA_CUDA_DRIVER_H
#define FOVEA_CUDA_DRIVER_H

#include "core/common.h"
#include "fovea.h"

typedef unsigned CUresult;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct CUmemPoolHandle_st *CUmemoryPool;

enum {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NO_DEVICE = 100,
    CUDA_ERROR_INVALID_CONTEXT = 201,
    CUDA_ERROR_LAUNCH_FAILED = 719,

    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,

    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4,
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
    CU_STREAM_CAPTURE_MODE_RELAXED = 2,

    CU_MEM_ALLOCATION_TYPE_PINNED = 1,
    CU_MEM_LOCATION_TYPE_DEVICE = 1,
    CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4,

    CU_TENSOR_MAP_DATA_TYPE_UINT8 = 0,
    CU_TENSOR_MAP_DATA_TYPE_UINT16 = 1,
    CU_TENSOR_MAP_DATA_TYPE_UINT32 = 2,
    CU_TENSOR_MAP_INTERLEAVE_NONE = 0,
    CU_TENSOR_MAP_SWIZZLE_NONE = 0,
    CU_TENSOR_MAP_SWIZZLE_32B = 1,
    CU_TENSOR_MAP_SWIZZLE_64B = 2,
    CU_TENSOR_MAP_SWIZZLE_128B = 3,
    CU_TENSOR_MAP_L2_PROMOTION_NONE = 0,
    CU_TENSOR_MAP_L2_PROMOTION_L2_64B = 1,
    CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2,
    CU_TENSOR_MAP_L2_PROMOTION_L2_256B = 3,
    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0 /* fills with zeros */
};

/* Like null, these name a default stream of whichever context is current. */
#define CU_STREAM_LEGACY ((CUstream)0x1)
#define CU_STREAM_PER_THREAD ((CUstream)0x2)

typedef struct {
    unsigned id;
    union {
        char pad[64];
        void *alignment;
        struct {
            unsigned x, y, z;
        } clusterDim;
        int programmaticStreamSerializationAllowed;
    } value;
} CUlaunchAttribute;

typedef struct {
    unsigned gridDimX, gridDimY, gridDimZ;
    unsigned blockDimX, blockDimY, blockDimZ;
    unsigned sharedMemBytes;
    CUstream hStream;
    CUlaunchAttribute *attrs;
    unsigned numAttrs;
} CUlaunchConfig;

typedef struct {
    unsigned allocType, handleTypes;
    struct {
        unsigned type;
        int id;
    } location;
    void *win32SecurityAttributes;
    unsigned char reserved[64];
} CUmemPoolProps;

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
    /* `map` is 128 bytes aligned to 64. */                                                                 \
    X(cuTensorMapEncodeTiled, "",                                                                           \
      (void *map, unsigned type, uint32_t rank, void *address, const uint64_t *shape,                       \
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
