/* The CUDA driver for one simulated GPU. Work runs when it is submitted, so streams need no state. */
#include "cuda/driver/api.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device_memory.h"
#include "machine.h"
#include "tma.h"

enum {
    MULTIPROCESSORS = 3, /* so few that small problems loop over tiles */
    L2_BYTES = 1 << 20,
    DEFAULT_SHARED_BYTES = 48 << 10,
    MAX_PARAMS_BYTES = 4096
};

typedef struct {
    int32_t arch, shared_kb_per_block, shared_kb_per_sm;
} gpu_model;

struct CUfunc_st {
    const sim_kernel *kernel;
    uint32_t shared_limit;
    struct CUfunc_st *next;
};

static const gpu_model models[] = {{75, 64, 64},  {80, 163, 164}, {86, 99, 100},   {87, 163, 164},
                                   {89, 99, 100}, {90, 227, 228}, {100, 227, 228}, {120, 99, 100}};

static const gpu_model *model;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static CUfunction functions;
static char the_context, the_pool; /* their addresses are the handles */
static _Thread_local int context_depth;

static CUresult refuse(const char *reason) {
    fprintf(stderr, "simulator: %s\n", reason);
    return CUDA_ERROR_INVALID_VALUE;
}

static long setting(const char *name, long fallback) {
    const char *text = getenv(name);
    return text && *text ? strtol(text, NULL, 10) : fallback;
}

static CUresult cuInit(unsigned flags) {
    for (size_t i = 0; i < COUNT_OF(models); i++)
        if (models[i].arch == setting("FOVEA_SIM_ARCH", 90)) model = &models[i];
    if (!model) return refuse("FOVEA_SIM_ARCH takes 75, 80, 86, 87, 89, 90, 100 or 120");
    return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

static CUresult cuDriverGetVersion(int *version) {
    *version = 13000;
    return CUDA_SUCCESS;
}

static CUresult cuGetErrorString(CUresult error, const char **text) {
    switch (error) {
    case CUDA_ERROR_OUT_OF_MEMORY: *text = "out of memory"; break;
    case CUDA_ERROR_INVALID_CONTEXT: *text = "no context is current"; break;
    case CUDA_ERROR_LAUNCH_FAILED: *text = "the simulator found a fault in the kernel"; break;
    default: *text = "invalid argument"; break;
    }
    return CUDA_SUCCESS;
}

static CUresult check_device(CUdevice device) {
    return device == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult check_context(void) {
    return context_depth ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

/* Any other handle is a stream of the one context, which need not be current. */
static CUresult check_stream(CUstream stream) {
    return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD ? check_context()
                                                                                   : CUDA_SUCCESS;
}

static CUresult cuDeviceGetCount(int *count) {
    *count = 1;
    return CUDA_SUCCESS;
}

static CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return check_device(ordinal);
}

static CUresult cuDeviceGetName(char *name, int capacity, CUdevice device) {
    snprintf(name, (size_t)capacity, "Simulated sm_%d", model->arch);
    return check_device(device);
}

static CUresult cuDeviceGetAttribute(int *value, unsigned attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        *value = (int)setting("FOVEA_SIM_SMS", MULTIPROCESSORS);
        break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = L2_BYTES; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = model->arch / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = model->arch % 10; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
        *value = model->shared_kb_per_sm << 10;
        break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        *value = model->shared_kb_per_block << 10;
        break;
    default: return refuse("this device attribute is not modelled");
    }
    return check_device(device);
}

static CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    *bytes = (size_t)16 << 30;
    return check_device(device);
}

static CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = (CUcontext)&the_context;
    return check_device(device);
}

static CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = context_depth ? (CUcontext)&the_context : NULL;
    return CUDA_SUCCESS;
}

static CUresult cuCtxPushCurrent(CUcontext context) {
    if (context != (CUcontext)&the_context) return CUDA_ERROR_INVALID_CONTEXT;
    context_depth++;
    return CUDA_SUCCESS;
}

static CUresult cuCtxPopCurrent(CUcontext *context) {
    if (!context_depth) return CUDA_ERROR_INVALID_CONTEXT;
    if (context) *context = (CUcontext)&the_context;
    context_depth--;
    return CUDA_SUCCESS;
}

static CUresult cuCtxGetDevice(CUdevice *device) {
    *device = 0;
    return check_context();
}

static CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
    *id = 1;
    return context ? CUDA_SUCCESS : check_context();
}

static CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    *context = (CUcontext)&the_context;
    return check_stream(stream);
}

static CUresult cuStreamSynchronize(CUstream stream) {
    return check_stream(stream);
}

static CUresult cuStreamIsCapturing(CUstream stream, unsigned *status) {
    *status = 0;
    return check_stream(stream);
}

static CUresult cuThreadExchangeStreamCaptureMode(unsigned *mode) {
    static _Thread_local unsigned current;
    unsigned previous = current;
    current = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

static CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = (CUmodule)image;
    return image ? check_context() : CUDA_ERROR_INVALID_VALUE;
}

static CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    const sim_kernel *kernel = (const sim_kernel *)module;
    if (strcmp(name, kernel->name) != 0) return refuse("the module has no kernel of this name");
    *function = malloc(sizeof **function);
    if (!*function) return CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_lock(&lock);
    **function = (struct CUfunc_st){kernel, DEFAULT_SHARED_BYTES, functions};
    functions = *function;
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

static CUresult cuFuncSetAttribute(CUfunction function, unsigned attribute, int value) {
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        return refuse("this function attribute is not modelled");
    if (value < 0 || value > model->shared_kb_per_block << 10)
        return refuse("a block cannot have this much shared memory");
    function->shared_limit = (uint32_t)value;
    return CUDA_SUCCESS;
}

static bool read_injection(sim_injection *injection) {
    static const char *const names[] = {[INJECT_NOTHING] = "",
                                        [INJECT_NO_BARRIER_WAIT] = "no_barrier_wait",
                                        [INJECT_NO_WGMMA_WAIT] = "no_wgmma_wait",
                                        [INJECT_NO_COPY_WAIT] = "no_copy_wait",
                                        [INJECT_WRONG_SWIZZLE] = "wrong_swizzle"};
    const char *name = getenv("FOVEA_SIM_INJECT");
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        *injection = (sim_injection)i;
        if (strcmp(name ? name : "", names[i]) == 0) return true;
    }
    return false;
}

static CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **params,
                                 void **extra) {
    static _Alignas(64) uint8_t params_copy[MAX_PARAMS_BYTES];
    const sim_kernel *kernel = function->kernel;
    if (!context_depth) return CUDA_ERROR_INVALID_CONTEXT;
    if (extra || config->gridDimY != 1 || config->gridDimZ != 1 || config->blockDimY != 1 ||
        config->blockDimZ != 1)
        return refuse("only one-dimensional launches with plain parameters are modelled");
    if (config->gridDimX < 1 || config->gridDimX > INT32_MAX)
        return refuse("a grid has 1 to 2^31 - 1 blocks");
    if (!config->blockDimX || config->blockDimX > (unsigned)kernel->threads || kernel->threads > MAX_THREADS)
        return refuse("the block's size is outside the kernel's bounds");
    if (config->sharedMemBytes > function->shared_limit)
        return refuse("the launch asks for more shared memory than the function allows");
    if (kernel->params_bytes > MAX_PARAMS_BYTES) return refuse("the parameters are larger than 4 KiB");

    sim_launch launch = {.kernel = kernel,
                         .params = params_copy,
                         .arch = model->arch,
                         .blocks = (int32_t)config->gridDimX,
                         .threads = (int32_t)config->blockDimX,
                         .shared_bytes = config->sharedMemBytes,
                         .seed = (uint64_t)setting("FOVEA_SIM_SEED", 0)};
    if (!read_injection(&launch.injection)) return refuse("FOVEA_SIM_INJECT names no known mistake");
    for (unsigned i = 0; i < config->numAttrs; i++) {
        if (config->attrs[i].id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION || model->arch < 90)
            return refuse("this launch attribute is not modelled on this architecture");
        launch.overlaps_earlier = config->attrs[i].value.programmaticStreamSerializationAllowed;
    }
    pthread_mutex_lock(&lock);
    memcpy(params_copy, params[0], kernel->params_bytes);
    bool sound = sim_run(&launch);
    pthread_mutex_unlock(&lock);
    return sound ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

static CUresult cuMemAlloc(CUdeviceptr *memory, size_t bytes) {
    if (!context_depth) return CUDA_ERROR_INVALID_CONTEXT;
    if (!bytes) return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&lock);
    *memory = (uintptr_t)sim_allocate(bytes);
    pthread_mutex_unlock(&lock);
    return *memory ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult cuMemFree(CUdeviceptr memory) {
    pthread_mutex_lock(&lock);
    bool sound = !memory || sim_free((void *)(uintptr_t)memory);
    pthread_mutex_unlock(&lock);
    return sound ? CUDA_SUCCESS : refuse("freed what is no allocation, or one that was written past its end");
}

static bool is_allocated(CUdeviceptr start, size_t bytes) {
    pthread_mutex_lock(&lock);
    bool allocated = sim_is_allocated((const void *)(uintptr_t)start, bytes);
    pthread_mutex_unlock(&lock);
    return allocated;
}

/* What starts outside every allocation is host memory. */
static bool overruns(CUdeviceptr start, size_t bytes) {
    return is_allocated(start, 1) && !is_allocated(start, bytes);
}

static CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    if (overruns(to, bytes) || overruns(from, bytes)) return refuse("a copy leaves its allocation");
    if (bytes) memmove((void *)(uintptr_t)to, (const void *)(uintptr_t)from, bytes);
    return check_stream(stream);
}

static CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    if (bytes && !is_allocated(to, bytes)) return refuse("a fill leaves its allocation");
    if (bytes) memset((void *)(uintptr_t)to, value, bytes);
    return check_stream(stream);
}

static CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    *pool = (CUmemoryPool)&the_pool;
    if (properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
        properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
        return CUDA_ERROR_INVALID_VALUE;
    return check_device(properties->location.id);
}

static CUresult cuMemPoolSetAttribute(CUmemoryPool pool, unsigned attribute, void *value) {
    bool valid = pool == (CUmemoryPool)&the_pool && attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD && value;
    return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult cuMemAllocFromPoolAsync(CUdeviceptr *memory, size_t bytes, CUmemoryPool pool,
                                        CUstream stream) {
    (void)stream;
    *memory = 0;
    if (pool != (CUmemoryPool)&the_pool) return CUDA_ERROR_INVALID_VALUE;
    return bytes ? cuMemAlloc(memory, bytes) : CUDA_SUCCESS;
}

static CUresult cuMemFreeAsync(CUdeviceptr memory, CUstream stream) {
    (void)stream;
    return cuMemFree(memory);
}

fovea_status fv_open_driver(fv_driver *driver) {
#define X(name, suffix, parameters) driver->name = name;
    DRIVER_FUNCTIONS(X)
#undef X
    return FOVEA_OK;
}
