/* The mock driver, and a build with kernels for sm_80 and sm_90 from CUDA 13. */
#include "mock.h"

#include <stdio.h>

#include "cuda/driver/images.h"

enum { NOT_PERMITTED_IN_CAPTURE = 900, CONTEXT_IS_DESTROYED = 709, INVALID_HANDLE = 400 };

mock_state mock = {.version = 13000, .archs = {90, 86, 70, 120}};
_Thread_local CUcontext mock_current;
_Thread_local unsigned mock_capture_mode;
static _Thread_local CUcontext below_current;

const fv_targets fv_image_targets = {.archs = {80, 90}, .oldest_driver = 13000, .older_paths = true};

const void *const fv_kernel_images[] = {
#define VARIANT(name, ...) #name,
#include "cuda/shared/variants.def"
#undef VARIANT
    NULL};

void mock_create_context(CUcontext context, CUdevice device) {
    static atomic_ullong last_id;
    context->device = device;
    context->id = ++last_id;
}

/* What a call that a graph would not replay returns. */
static CUresult unless_captured(CUresult result) {
    if (!mock_current) return CUDA_ERROR_INVALID_CONTEXT;
    return mock.capturing && mock_capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED ? NOT_PERMITTED_IN_CAPTURE
                                                                                 : result;
}

#pragma GCC diagnostic ignored "-Wunused-parameter"

static CUresult init(unsigned flags) {
    return mock.init_result;
}

static CUresult get_version(int *version) {
    *version = mock.version;
    return CUDA_SUCCESS;
}

static CUresult get_error_string(CUresult error, const char **text) {
    *text = "the mock's words";
    return CUDA_SUCCESS;
}

static CUresult get_count(int *count) {
    *count = MOCK_GPUS;
    return CUDA_SUCCESS;
}

static CUresult get_device(CUdevice *device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

static CUresult get_name(char *name, int capacity, CUdevice device) {
    (void)snprintf(name, (size_t)capacity, "Mock %d", device);
    return CUDA_SUCCESS;
}

static CUresult get_attribute(int *value, unsigned attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = mock.archs[device] / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = mock.archs[device] % 10; break;
    default: *value = 227 * 1024;
    }
    return CUDA_SUCCESS;
}

static CUresult retain_primary(CUcontext *context, CUdevice device) {
    *context = &mock.primaries[device];
    if (!(*context)->id) mock_create_context(*context, device);
    return CUDA_SUCCESS;
}

static CUresult get_current(CUcontext *context) {
    *context = mock_current;
    return CUDA_SUCCESS;
}

static CUresult push_current(CUcontext context) {
    below_current = mock_current;
    mock_current = context;
    return CUDA_SUCCESS;
}

static CUresult pop_current(CUcontext *context) {
    *context = mock_current;
    mock_current = below_current;
    below_current = NULL;
    return CUDA_SUCCESS;
}

static CUresult get_current_device(CUdevice *device) {
    if (!mock_current) return CUDA_ERROR_INVALID_CONTEXT;
    *device = mock_current->device;
    return CUDA_SUCCESS;
}

static CUresult get_id(CUcontext context, unsigned long long *id) {
    *id = context->id;
    return *id ? CUDA_SUCCESS : CONTEXT_IS_DESTROYED;
}

static CUresult get_stream_context(CUstream stream, CUcontext *context) {
    *context = stream->context;
    return CUDA_SUCCESS;
}

static CUresult exchange_capture_mode(unsigned *mode) {
    unsigned before = mock_capture_mode;
    mock_capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

/* A module, and its function, are the id of the context that loaded them. */
static CUresult load_module(CUmodule *module, const void *image) {
    CUresult result = unless_captured(mock.load_result);
    if (result != CUDA_SUCCESS) return result;
    *module = (CUmodule)(uintptr_t)mock_current->id;
    mock.loads++;
    return CUDA_SUCCESS;
}

static CUresult get_function(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)module;
    return unless_captured(CUDA_SUCCESS);
}

static CUresult set_function_attribute(CUfunction function, unsigned attribute, int value) {
    return CUDA_SUCCESS;
}

static CUresult launch(const CUlaunchConfig *config, CUfunction function, void **params, void **extra) {
    if (!mock_current || (uintptr_t)function != mock_current->id) return INVALID_HANDLE;
    mock.launches++;
    mock.launch_context = mock_current->id;
    mock.busy = true;
    mock.overlapped_launches += (int)config->numAttrs;
    return CUDA_SUCCESS;
}

static CUresult create_pool(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    *pool = (CUmemoryPool)&mock;
    mock.pools++;
    return unless_captured(mock.pool_result);
}

static CUresult set_pool_attribute(CUmemoryPool pool, unsigned attribute, void *value) {
    mock.release_threshold = *(uint64_t *)value;
    return unless_captured(CUDA_SUCCESS);
}

static CUresult allocate(CUdeviceptr *memory, size_t bytes, CUmemoryPool pool, CUstream stream) {
    *memory = 256;
    return unless_captured(mock.allocation_result);
}

static CUresult release(CUdeviceptr memory, CUstream stream) {
    return unless_captured(CUDA_SUCCESS);
}

static CUresult is_capturing(CUstream stream, unsigned *status) {
    *status = stream && stream->captured;
    return CUDA_SUCCESS;
}

static CUresult synchronize(CUstream stream) {
    mock.busy = false;
    return unless_captured(CUDA_SUCCESS);
}

static CUresult allocate_plainly(CUdeviceptr *memory, size_t bytes) {
    *memory = 256;
    mock.plain_allocations++;
    return unless_captured(CUDA_SUCCESS);
}

/* The real driver may or may not wait for a kernel that is using the memory. */
static CUresult release_plainly(CUdeviceptr memory) {
    mock.plain_allocations--;
    return unless_captured(mock.busy ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS);
}

fovea_status fv_open_driver(fv_driver *driver) {
    *driver = (fv_driver){
        .cuInit = init,
        .cuDriverGetVersion = get_version,
        .cuGetErrorString = get_error_string,
        .cuDeviceGetCount = get_count,
        .cuDeviceGet = get_device,
        .cuDeviceGetName = get_name,
        .cuDeviceGetAttribute = get_attribute,
        .cuDevicePrimaryCtxRetain = retain_primary,
        .cuCtxGetCurrent = get_current,
        .cuCtxPushCurrent = push_current,
        .cuCtxPopCurrent = pop_current,
        .cuCtxGetDevice = get_current_device,
        .cuCtxGetId = get_id,
        .cuStreamGetCtx = get_stream_context,
        .cuThreadExchangeStreamCaptureMode = exchange_capture_mode,
        .cuModuleLoadData = load_module,
        .cuModuleGetFunction = get_function,
        .cuFuncSetAttribute = set_function_attribute,
        .cuLaunchKernelEx = launch,
        .cuMemPoolCreate = create_pool,
        .cuMemPoolSetAttribute = set_pool_attribute,
        .cuMemAllocFromPoolAsync = allocate,
        .cuMemFreeAsync = release,
        .cuStreamIsCapturing = is_capturing,
        .cuStreamSynchronize = synchronize,
        .cuMemAlloc = allocate_plainly,
        .cuMemFree = release_plainly,
    };
    return FOVEA_OK;
}
