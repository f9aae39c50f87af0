/* Finds the GPUs, and decides whether this build can use each of them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/backend.h"
#include "core/status.h"
#include "cuda/driver/device_state.h"
#include "cuda/driver/images.h"

enum { OLDEST_ARCH = 75 };

typedef struct {
    fv_device device;
    fovea_status status;
    char failure[384];
} listed_device;

static listed_device *devices;
static int32_t device_count;

static fovea_status read_properties(fv_device *device) {
    fv_gpu *gpu = &device->gpu;
    int32_t major = 0, minor = 0, l2_bytes = 0;
    const struct {
        unsigned attribute;
        int32_t *value;
    } wanted[] = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &minor},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &gpu->multiprocessors},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, &gpu->shared_bytes},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, &gpu->shared_bytes_per_sm},
        {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, &l2_bytes},
    };
    for (size_t i = 0; i < COUNT_OF(wanted); i++)
        TRY(DRIVER_CALL(device->driver, cuDeviceGetAttribute, wanted[i].value, wanted[i].attribute,
                        device->handle));
    gpu->arch = device->real_arch = 10 * major + minor;
    gpu->l2_bytes = l2_bytes;
    for (int kernel = 0; kernel < KERNEL_COUNT; kernel++) gpu->is_built[kernel] = fv_kernel_images[kernel];
    return DRIVER_CALL(device->driver, cuDeviceGetName, device->name, sizeof device->name, device->handle);
}

/* The GPUs of Jetson boards. cmake/kernels.cmake has the same list. */
static bool is_tegra(int32_t arch) {
    return arch == 87 || arch == 88 || arch == 101;
}

/* Machine code also runs on the later minor versions of its architecture, unless either is a Tegra. */
static bool code_runs_on(int32_t target, int32_t arch) {
    if (is_tegra(target) || is_tegra(arch)) return target == arch;
    return target / 10 == arch / 10 && target <= arch;
}

static fovea_status check_built_for(const fv_device *device) {
    const fv_targets *targets = &fv_image_targets;
    int32_t arch = device->real_arch;
    if (arch < OLDEST_ARCH)
        return fv_fail(FOVEA_NO_DEVICE,
                       "%s is sm_%d, and Fovea needs sm_75 (Turing) or later: it has no kernels for Volta "
                       "or older GPUs, which CUDA 13 cannot target",
                       device->name, arch);
    if (targets->ptx_arch && arch >= targets->ptx_arch) return FOVEA_OK;

    char built[COUNT_OF(targets->archs) * sizeof " sm_100"] = "";
    for (const int32_t *target = targets->archs; *target; target++) {
        if (code_runs_on(*target, arch)) return FOVEA_OK;
        size_t used = strlen(built);
        (void)snprintf(built + used, sizeof built - used, " sm_%d", *target);
    }
    return fv_fail(FOVEA_NO_DEVICE,
                   "%s is sm_%d, but this build has kernels only for%s: rebuild with "
                   "FOVEA_CUDA_ARCHITECTURES=%d or all",
                   device->name, arch, built, arch);
}

/* Under FOVEA_CUDA_ARCH a GPU poses as an older one, so that the older one's kernels can be tested. */
static fovea_status pose_as_older(fv_gpu *gpu) {
    static const struct {
        const char *name;
        int32_t arch, shared_kb, shared_kb_per_sm;
    } older[] = {{"75", 75, 64, 64}, {"80", 80, 163, 164}, {"86", 86, 99, 100}, {"89", 89, 99, 100}};

    const char *wanted = getenv("FOVEA_CUDA_ARCH");
    if (!wanted || !*wanted) return FOVEA_OK;
    for (size_t i = 0; i < COUNT_OF(older); i++) {
        if (strcmp(wanted, older[i].name) != 0) continue;
        if (older[i].arch > gpu->arch)
            return fv_fail(FOVEA_NO_DEVICE,
                           "FOVEA_CUDA_ARCH is %s, but a GPU that is sm_%d cannot pose as a "
                           "newer one",
                           wanted, gpu->arch);
        if (older[i].arch < gpu->arch && !fv_image_targets.older_paths)
            return fv_fail(FOVEA_NO_DEVICE, "FOVEA_CUDA_ARCH needs a build with FOVEA_CUDA_OLDER_PATHS on");
        gpu->arch = older[i].arch;
        gpu->shared_bytes = min_i32(gpu->shared_bytes, older[i].shared_kb * 1024);
        gpu->shared_bytes_per_sm = min_i32(gpu->shared_bytes_per_sm, older[i].shared_kb_per_sm * 1024);
        return FOVEA_OK;
    }
    return fv_fail(FOVEA_NO_DEVICE, "FOVEA_CUDA_ARCH is \"%.16s\"; it must be 75, 80, 86 or 89", wanted);
}

static fovea_status set_up(fv_device *device, const fv_driver *driver, int ordinal) {
    device->driver = driver;
    pthread_mutex_init(&device->lock, NULL);
    TRY(DRIVER_CALL(driver, cuDeviceGet, &device->handle, ordinal));
    TRY(read_properties(device));
    TRY(check_built_for(device));
    return pose_as_older(&device->gpu);
}

static void list_devices(void) {
    const fv_driver *driver = NULL;
    int count = 0;
    if (fv_find_driver(&driver) != FOVEA_OK || driver->cuDeviceGetCount(&count) != CUDA_SUCCESS) return;
    devices = count > 0 ? calloc((size_t)count, sizeof *devices) : NULL;
    if (!devices) return;

    for (int ordinal = 0; ordinal < count; ordinal++) {
        listed_device *listed = &devices[ordinal];
        listed->status = set_up(&listed->device, driver, ordinal);
        if (listed->status != FOVEA_OK)
            (void)snprintf(listed->failure, sizeof listed->failure, "%s", fovea_last_error());
    }
    device_count = count;
}

int32_t fv_cuda_device_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, list_devices);
    return device_count;
}

fovea_status fv_find_device(int32_t number, fv_device **device) {
    int32_t count = fv_cuda_device_count();
    if (number < FOVEA_CUDA(0) || number >= FOVEA_CUDA(count)) {
        const fv_driver *driver = NULL;
        TRY(fv_find_driver(&driver));
        return fv_fail(FOVEA_NO_DEVICE,
                       "there is no device %d, which would be GPU %lld: the driver reports %d GPU%s", number,
                       (long long)number - FOVEA_CUDA(0), count, count == 1 ? "" : "s");
    }
    listed_device *listed = &devices[number - FOVEA_CUDA(0)];
    *device = &listed->device;
    return listed->status == FOVEA_OK ? FOVEA_OK : fv_fail(listed->status, "%s", listed->failure);
}

fovea_status fv_find_gpu(int32_t device, const fv_gpu **gpu) {
    fv_device *found = NULL;
    TRY(fv_find_device(device, &found));
    *gpu = &found->gpu;
    return FOVEA_OK;
}
