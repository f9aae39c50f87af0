/* What the mock takes on trust about contexts and memory, against the real driver. */
#include <cuda.h>
#include <dlfcn.h>

#define FOVEA_CUDA_DRIVER_TYPES_H /* cuda.h stands in for it */
#include "cuda/driver/device.h"
#include "scenario.h"

enum { GPU = FOVEA_CUDA(0), KEYS = 4096, DIM = 128, HALF_OF_ONE = 0x3c00, SKIPPED = 77 };

static const fv_driver *driver;
static void *libcuda;

/* Calls a function that the library's table lacks. */
#define CALL(function, ...) EXPECT(((__typeof__(function) *)dlsym(libcuda, #function))(__VA_ARGS__) == 0)

static void *upload(const void *data, size_t bytes) {
    void *memory = NULL;
    EXPECT(fovea_allocate(GPU, bytes, &memory) == FOVEA_OK &&
           fovea_copy(GPU, memory, data, bytes) == FOVEA_OK);
    return memory;
}

/* Attention on ones gives ones. Its keys are split, so that it allocates a workspace. */
static void attend(void) {
    static uint16_t ones[KEYS * DIM];
    uint16_t out[DIM] = {0};
    for (size_t i = 0; i < COUNT_OF(ones); i++) ones[i] = HALF_OF_ONE;
    void *input = upload(ones, sizeof ones), *output = upload(out, sizeof out);
    fovea_tensor keys = fovea_contiguous(input, FOVEA_F16, 1, KEYS, 1, DIM);
    fovea_attention_args args =
        FOVEA_ATTENTION_ARGS(.on.device = GPU, .splits = 4,
                             .q = fovea_contiguous(input, FOVEA_F16, 1, 1, 1, DIM), .k = keys, .v = keys,
                             .out = fovea_contiguous(output, FOVEA_F16, 1, 1, 1, DIM));
    EXPECT(fovea_attention(&args) == FOVEA_OK && fovea_copy(GPU, out, output, sizeof out) == FOVEA_OK);
    EXPECT(memcmp(out, ones, sizeof out) == 0);
}

static void attend_in(CUcontext context) {
    CALL(cuCtxSetCurrent, context);
    fv_stream stream;
    CUcontext used = NULL;
    EXPECT(fv_stream_open(&(fovea_executor){.device = GPU}, &stream) == FOVEA_OK);
    EXPECT(driver->cuCtxGetCurrent(&used) == CUDA_SUCCESS && used == context);
    fv_stream_close(&stream);
    attend();
}

static void own_context(void) {
    CUresult cuCtxCreate_v2(CUcontext *, unsigned, CUdevice); /* CUDA 13's header has only later versions */
    CUcontext context = NULL;
    CALL(cuCtxCreate_v2, &context, 0, 0);
    attend_in(context);

    unsigned flags = 0;
    int primary_is_active = 0;
    CALL(cuDevicePrimaryCtxGetState, 0, &flags, &primary_is_active);
    EXPECT(!primary_is_active);
}

/* A context with only a few of the multiprocessors, used between two calls in the primary one. */
static void green_context(void) {
    if (!dlsym(libcuda, "cuGreenCtxCreate")) exit(SKIPPED);
    attend();

    CUdevResource all = {0}, part = {0};
    CUdevResourceDesc description = NULL;
    CUgreenCtx green = NULL;
    CUcontext context = NULL;
    unsigned parts = 1;
    CALL(cuDeviceGetDevResource, 0, &all, CU_DEV_RESOURCE_TYPE_SM);
    CALL(cuDevSmResourceSplitByCount, &part, &parts, &all, NULL, 0, 8);
    CALL(cuDevResourceGenerateDesc, &description, &part, 1);
    CALL(cuGreenCtxCreate, &green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
    CALL(cuCtxFromGreenCtx, &context, green);
    attend_in(context);

    CALL(cuCtxSetCurrent, NULL);
    attend();
}

static CUresult refuse_pool(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    (void)pool;
    (void)properties;
    return CUDA_ERROR_NOT_SUPPORTED;
}

static void no_pools(void) {
    ((fv_driver *)driver)->cuMemPoolCreate = refuse_pool;
    attend();
}

int main(int argc, char **argv) {
    static const scenario scenarios[] = {SCENARIO(own_context), SCENARIO(green_context), SCENARIO(no_pools)};
    const fv_gpu *gpu = NULL;
    if (fv_find_driver(&driver) != FOVEA_OK || fv_find_gpu(GPU, &gpu) != FOVEA_OK) {
        printf("skipped: %s\n", fovea_last_error());
        return SKIPPED;
    }
    libcuda = dlopen("libcuda.so.1", RTLD_NOW);
    return run_scenario(scenarios, COUNT_OF(scenarios), argc, argv);
}
