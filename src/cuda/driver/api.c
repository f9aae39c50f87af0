/* Starts the driver once per process, and turns its errors into statuses. */
#include "cuda/driver/api.h"

#include <pthread.h>
#include <stdio.h>

#include "core/status.h"
#include "cuda/driver/images.h"

static struct {
    fv_driver table;
    fovea_status status;
    char failure[384];
} startup;

static const char *error_text(const fv_driver *driver, CUresult result) {
    const char *text = NULL;
    return driver->cuGetErrorString(result, &text) == CUDA_SUCCESS && text ? text : "unknown error";
}

fovea_status fv_driver_failure(const fv_driver *driver, const char *call, CUresult result) {
    return fv_fail(result == CUDA_ERROR_OUT_OF_MEMORY ? FOVEA_OUT_OF_MEMORY : FOVEA_DRIVER_ERROR,
                   "%s failed: %s (CUDA error %u)", call, error_text(driver, result), result);
}

static fovea_status start(fv_driver *driver) {
    if (!fv_image_targets.archs[0])
        return fv_fail(FOVEA_NO_DEVICE, "this build of Fovea is for the CPU only: to use a GPU, build it "
                                        "with FOVEA_CUDA on and nvcc 12.4 or later on the PATH");
    TRY(fv_open_driver(driver));

    int version = 0;
    int needed = fv_image_targets.oldest_driver;
    CUresult result = driver->cuDriverGetVersion(&version);
    if (result == CUDA_SUCCESS && version < needed)
        return fv_fail(FOVEA_NO_DEVICE,
                       "the NVIDIA driver is too old: it supports CUDA %d.%d, and this build needs CUDA %d. "
                       "A build with CUDA 13 needs driver 580 or later, and one with CUDA 12 needs 525",
                       version / 1000, version % 1000 / 10, needed / 1000);
    if (result == CUDA_SUCCESS) result = driver->cuInit(0);
    if (result != CUDA_SUCCESS)
        return fv_fail(FOVEA_NO_DEVICE, "the NVIDIA driver did not start: %s (CUDA error %u)",
                       error_text(driver, result), result);
    return FOVEA_OK;
}

static void start_and_remember(void) {
    startup.status = start(&startup.table);
    if (startup.status != FOVEA_OK)
        (void)snprintf(startup.failure, sizeof startup.failure, "%s", fovea_last_error());
}

fovea_status fv_find_driver(const fv_driver **driver) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_and_remember);
    *driver = &startup.table;
    return startup.status == FOVEA_OK ? FOVEA_OK : fv_fail(startup.status, "%s", startup.failure);
}
