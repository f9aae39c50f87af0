/* Starting the driver, choosing contexts and loading kernels, against the mock. */
#include <pthread.h>

#include "core/backend.h"
#include "core/status.h"
#include "cuda/driver/launch.h"
#include "mock.h"
#include "scenario.h"

enum { HOPPER = FOVEA_CUDA(0), AMPERE, VOLTA, BLACKWELL };

static bool failed(fovea_status status, fovea_status expected, const char *words) {
    return status == expected && strstr(fovea_last_error(), words);
}

static bool unusable(int32_t device, const char *words) {
    const fv_gpu *gpu = NULL;
    return failed(fv_find_gpu(device, &gpu), FOVEA_NO_DEVICE, words);
}

static fovea_status use_stream(fv_stream *stream, int64_t blocks) {
    fv_kernel kernel = 0;
    while (!fv_kernel_runs_on(kernel, stream->gpu)) kernel++;
    void *scratch = NULL;
    TRY(fv_stream_allocate(stream, 1000, &scratch));
    TRY(fv_launch(stream, kernel, blocks, &scratch));
    return fv_stream_free(stream, scratch);
}

/* Does what every operation does, and checks that the thread is left as it was. */
static fovea_status call_with_grid(int32_t device, CUstream stream, int64_t blocks) {
    CUcontext before = mock_current;
    fv_stream opened;
    fovea_status status = fv_stream_open(&(fovea_executor){.device = device, .stream = stream}, &opened);
    if (status == FOVEA_OK) {
        status = use_stream(&opened, blocks);
        fv_stream_close(&opened);
    }
    EXPECT(mock_current == before && mock_capture_mode == 0);
    return status;
}

static fovea_status call(int32_t device, CUstream stream) {
    return call_with_grid(device, stream, 1);
}

static void old_driver(void) {
    mock.version = 12040;
    EXPECT(fv_cuda_device_count() == 0);
    EXPECT(unusable(HOPPER, "supports CUDA 12.4") && unusable(HOPPER, "driver 580"));
}

static void failed_start(void) {
    mock.init_result = CUDA_ERROR_NO_DEVICE;
    EXPECT(fv_cuda_device_count() == 0);
    EXPECT(unusable(HOPPER, "did not start: the mock's words"));
}

static void unusable_gpus(void) {
    EXPECT(fv_cuda_device_count() == MOCK_GPUS);
    EXPECT(unusable(VOLTA, "Volta"));
    EXPECT(unusable(BLACKWELL, "only for sm_80 sm_90: rebuild with FOVEA_CUDA_ARCHITECTURES=120"));
    EXPECT(unusable(FOVEA_CUDA(MOCK_GPUS), "4 GPUs") && unusable(INT32_MIN, "no device"));
    EXPECT(call(AMPERE, NULL) == FOVEA_OK && mock.overlapped_launches == 0);
    EXPECT(call(HOPPER, NULL) == FOVEA_OK && mock.overlapped_launches == 1);
}

static void jetson(void) {
    mock.archs[0] = 87;
    EXPECT(unusable(FOVEA_CUDA(0), "only for sm_80 sm_90: rebuild with FOVEA_CUDA_ARCHITECTURES=87"));
}

static void posing(void) {
    setenv("FOVEA_CUDA_ARCH", "89", 1);
    const fv_gpu *gpu = NULL;
    EXPECT(fv_find_gpu(HOPPER, &gpu) == FOVEA_OK && gpu->arch == 89 && gpu->shared_bytes == 99 * 1024);
    EXPECT(unusable(AMPERE, "cannot pose as a newer one"));
}

static void contexts(void) {
    struct CUctx_st own;
    struct CUstream_st stream = {&own};
    mock_create_context(&own, 0);

    EXPECT(call(HOPPER, &stream) == FOVEA_OK && !mock.primaries[0].id);
    mock_current = &own;
    EXPECT(call(HOPPER, &stream) == FOVEA_OK && mock.loads == 1);
    mock_current = NULL;
    EXPECT(call(HOPPER, NULL) == FOVEA_OK && mock.primaries[0].id && mock.loads == 2);
    EXPECT(call(HOPPER, CU_STREAM_LEGACY) == FOVEA_OK && call(HOPPER, CU_STREAM_PER_THREAD) == FOVEA_OK);
    EXPECT(mock.loads == 2 && mock.pools == 1 && mock.release_threshold > 0);
    EXPECT(failed(call(AMPERE, &stream), FOVEA_INVALID_ARGUMENT, "the stream belongs to GPU 0"));
}

static void default_streams(void) {
    struct CUctx_st own;
    mock_create_context(&own, 0);
    mock_current = &own;
    const CUstream defaults[] = {NULL, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD};
    for (size_t i = 0; i < COUNT_OF(defaults); i++)
        EXPECT(call(HOPPER, defaults[i]) == FOVEA_OK && mock.launch_context == own.id);
    EXPECT(!mock.primaries[0].id);

    /* The current context cannot serve another GPU, nor any once it is destroyed. */
    EXPECT(call(AMPERE, NULL) == FOVEA_OK && mock.launch_context == mock.primaries[1].id);
    own.id = 0;
    EXPECT(call(HOPPER, NULL) == FOVEA_OK && mock.launch_context == mock.primaries[0].id);
}

static void no_pools(void) {
    mock.pool_result = CUDA_ERROR_NOT_SUPPORTED;
    mock.capturing = true; /* on some other stream */
    EXPECT(call(HOPPER, NULL) == FOVEA_OK && call(HOPPER, NULL) == FOVEA_OK);
    EXPECT(mock.launches == 2 && mock.pools == 1 && mock.plain_allocations == 0);

    struct CUstream_st stream = {&mock.primaries[0], .captured = true};
    EXPECT(failed(call(HOPPER, &stream), FOVEA_UNSUPPORTED, "gave none: this GPU has no memory pools"));
    EXPECT(mock.launches == 2 && mock.plain_allocations == 0);
}

static void destroyed_contexts(void) {
    struct CUctx_st own;
    struct CUstream_st stream = {&own};
    for (int life = 1; life <= 2; life++) {
        mock_create_context(&own, 0);
        mock.primaries[0].id = 0; /* as cudaDeviceReset does */
        EXPECT(call(HOPPER, &stream) == FOVEA_OK && call(HOPPER, NULL) == FOVEA_OK);
        EXPECT(mock.loads == 2 * life);
    }
}

static void capture(void) {
    mock.capturing = true;
    EXPECT(call(HOPPER, NULL) == FOVEA_OK && mock.launches == 1);
}

static void failures(void) {
    mock.load_result = CUDA_ERROR_INVALID_VALUE;
    EXPECT(failed(call(HOPPER, NULL), FOVEA_DRIVER_ERROR, "cuModuleLoadData failed: the mock's words"));
    mock.load_result = CUDA_SUCCESS;
    EXPECT(call(HOPPER, NULL) == FOVEA_OK);
    EXPECT(call_with_grid(HOPPER, NULL, 0) == FOVEA_OK && mock.launches == 1);
    EXPECT(failed(call_with_grid(HOPPER, NULL, 1LL << 31), FOVEA_UNSUPPORTED, "2147483648 blocks"));
    mock.allocation_result = CUDA_ERROR_OUT_OF_MEMORY;
    EXPECT(failed(call(HOPPER, NULL), FOVEA_OUT_OF_MEMORY, "1000 bytes"));
}

enum { THREADS = 8, CALLS = 1000 };

static void *call_often(void *start) {
    pthread_barrier_wait(start);
    for (int i = 0; i < CALLS; i++) EXPECT(call(HOPPER, NULL) == FOVEA_OK);
    return NULL;
}

static void threads(void) {
    pthread_t workers[THREADS];
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, THREADS);
    mock_create_context(&mock.primaries[0], 0);
    for (int i = 0; i < THREADS; i++) EXPECT(pthread_create(&workers[i], NULL, call_often, &start) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(workers[i], NULL);
    EXPECT(mock.loads == 1 && mock.pools == 1 && mock.launches == THREADS * CALLS);
}

int main(int argc, char **argv) {
    static const scenario scenarios[] = {
        SCENARIO(old_driver),      SCENARIO(failed_start), SCENARIO(unusable_gpus),
        SCENARIO(jetson),          SCENARIO(posing),       SCENARIO(contexts),
        SCENARIO(default_streams), SCENARIO(no_pools),     SCENARIO(destroyed_contexts),
        SCENARIO(capture),         SCENARIO(failures),     SCENARIO(threads)};
    unsetenv("FOVEA_CUDA_ARCH");
    return run_scenario(scenarios, COUNT_OF(scenarios), argc, argv);
}
