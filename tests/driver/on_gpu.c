/* What needs the real driver: what the mock takes on trust about contexts and memory, and the backward pass
 * on a GPU that it does not have to itself. */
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

/* A context with only a few of the multiprocessors. */
static CUcontext new_green_context(void) {
    if (!dlsym(libcuda, "cuGreenCtxCreate")) exit(SKIPPED);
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
    return context;
}

static void green_context(void) {
    attend();
    attend_in(new_green_context());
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

/* ---- The backward pass ---- */

enum { TOKENS = 2048, CHANNELS = 1024, ELEMENTS = TOKENS * CHANNELS, RUNS = 3 };

/* In fp32, so that no rounding hides a difference. */
typedef struct {
    uint32_t dq[ELEMENTS], dk[ELEMENTS], dv[ELEMENTS];
} gradients;

typedef struct {
    uint16_t q[ELEMENTS], k[ELEMENTS], v[ELEMENTS], d_out[ELEMENTS], out[ELEMENTS];
    float lse[ELEMENTS / 64];
    gradients own, others;
} training_memory;

static training_memory *new_training_memory(void) {
    static uint16_t values[sizeof(training_memory) / 2];
    uint32_t state = 1;
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        state = state * 1664525 + 1013904223;
        values[i] = (uint16_t)(0x3800 | (state >> 16 & 0x87ff)); /* either sign, and from 0.5 to 2 */
    }
    return upload(values, sizeof values);
}

static fovea_tensor heads_of(const void *data, fovea_dtype dtype, int64_t dim) {
    return fovea_contiguous(data, dtype, 1, TOKENS, CHANNELS / dim, dim);
}

static void differentiate(const fovea_attention_args *a, const training_memory *m, const gradients *to,
                          CUstream stream) {
    int64_t dim = a->q.shape[3];
    fovea_backward_args b =
        FOVEA_BACKWARD_ARGS(.on = {.device = GPU, .stream = stream}, .forward = a,
                            .d_out = heads_of(m->d_out, FOVEA_F16, dim),
                            .dq = heads_of(to->dq, FOVEA_F32, dim), .dk = heads_of(to->dk, FOVEA_F32, dim),
                            .dv = heads_of(to->dv, FOVEA_F32, dim));
    EXPECT(fovea_attention_backward(&b) == FOVEA_OK);
}

/* Gradients on the idle GPU, and then on `own` while `other` runs more and more of the same. */
static void compare_runs(const fovea_attention_args *a, training_memory *m, CUstream own, CUstream other) {
    static gradients zeros, expected, found;
    EXPECT(fovea_attention(a) == FOVEA_OK);
    differentiate(a, m, &m->own, NULL);
    EXPECT(fovea_copy(GPU, &expected, &m->own, sizeof expected) == FOVEA_OK);
    for (int run = 0; run < RUNS; run++) {
        EXPECT(fovea_copy(GPU, &m->own, &zeros, sizeof zeros) == FOVEA_OK);
        for (int i = 0; i < run; i++) differentiate(a, m, &m->others, other);
        differentiate(a, m, &m->own, own);
        differentiate(a, m, &m->others, other);
        EXPECT(fovea_synchronize(GPU, own) == FOVEA_OK && fovea_synchronize(GPU, other) == FOVEA_OK);
        EXPECT(fovea_copy(GPU, &found, &m->own, sizeof found) == FOVEA_OK);
        EXPECT(memcmp(&found, &expected, sizeof found) == 0 && memcmp(&found, &zeros, sizeof found) != 0);
    }
}

/* Two streams of `context` compete for its multiprocessors. */
static void compare_runs_in(CUcontext context) {
    CUstream streams[2] = {0};
    CALL(cuCtxSetCurrent, context);
    for (int i = 0; i < 2; i++) CALL(cuStreamCreate, &streams[i], CU_STREAM_NON_BLOCKING);
    CALL(cuCtxSetCurrent, NULL);

    training_memory *m = new_training_memory();
    const uint32_t flags[] = {0, FOVEA_CAUSAL, FOVEA_PORTABLE, FOVEA_PORTABLE | FOVEA_CAUSAL};
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        for (int64_t dim = 64; dim <= 256; dim *= 2) {
            fovea_attention_args a =
                FOVEA_ATTENTION_ARGS(.flags = flags[i], .on.device = GPU, .q = heads_of(m->q, FOVEA_F16, dim),
                                     .k = heads_of(m->k, FOVEA_F16, dim), .v = heads_of(m->v, FOVEA_F16, dim),
                                     .out = heads_of(m->out, FOVEA_F16, dim),
                                     .lse =
                                         fovea_contiguous(m->lse, FOVEA_F32, 1, TOKENS, CHANNELS / dim, 1));
            compare_runs(&a, m, streams[0], streams[1]);
        }
    }
}

static void same_gradients_beside_other_work(void) {
    CUcontext primary = NULL;
    EXPECT(driver->cuDevicePrimaryCtxRetain(&primary, 0) == CUDA_SUCCESS);
    compare_runs_in(primary);
}

/* Most thread blocks cannot start until others end, so one that waited for a later one would wait for ever.
 */
static void same_gradients_on_few_multiprocessors(void) {
    compare_runs_in(new_green_context());
}

int main(int argc, char **argv) {
    static const scenario scenarios[] = {SCENARIO(own_context), SCENARIO(green_context), SCENARIO(no_pools),
                                         SCENARIO(same_gradients_beside_other_work),
                                         SCENARIO(same_gradients_on_few_multiprocessors)};
    const fv_gpu *gpu = NULL;
    if (fv_find_driver(&driver) != FOVEA_OK || fv_find_gpu(GPU, &gpu) != FOVEA_OK) {
        printf("skipped: %s\n", fovea_last_error());
        return SKIPPED;
    }
    libcuda = dlopen("libcuda.so.1", RTLD_NOW);
    return run_scenario(scenarios, COUNT_OF(scenarios), argc, argv);
}
