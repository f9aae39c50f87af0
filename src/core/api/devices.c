/* The entries that list devices and kernels, and manage a device's memory. */
#include <string.h>

#include "core/backend.h"
#include "core/validate/arguments.h"

static fovea_status check_device(int32_t device) {
    REQUIRE(device >= 0, "device is %d; it must be FOVEA_CPU or FOVEA_CUDA(ordinal)", device);
    return FOVEA_OK;
}

int32_t fovea_device_count(void) {
    return 1 + fv_cuda_device_count();
}

fovea_status fovea_device_describe(int32_t device, fovea_device_info *info) {
    fovea_device_info result;
    const void *known = NULL;
    TRY(check_device(device));
    REQUIRE(info, "info is null");
    TRY(fv_read_struct("info", info, info->size, sizeof result, &result, &known));
    result = (fovea_device_info){.size = sizeof result};
    TRY(backend_of(device)->describe(device, &result));
    result.size = info->size;
    memcpy(info, &result, info->size < sizeof result ? info->size : sizeof result);
    return FOVEA_OK;
}

const char *fovea_kernel_name(int32_t index) {
    if (index < 0) return NULL;
    int32_t cpu_kernels = 0;
    while (fv_cpu_backend.kernel_name(cpu_kernels)) cpu_kernels++;
    return index < cpu_kernels ? fv_cpu_backend.kernel_name(index)
                               : fv_cuda_backend.kernel_name(index - cpu_kernels);
}

fovea_status fovea_allocate(int32_t device, uint64_t bytes, void **memory) {
    REQUIRE(memory, "memory is null; it must point to where the address goes");
    *memory = NULL;
    TRY(check_device(device));
    /* The driver refuses an empty allocation. */
    return backend_of(device)->allocate(device, bytes ? bytes : 1, memory);
}

fovea_status fovea_free(int32_t device, void *memory) {
    TRY(check_device(device));
    return memory ? backend_of(device)->release(device, memory) : FOVEA_OK;
}

fovea_status fovea_copy(int32_t device, void *to, const void *from, uint64_t bytes) {
    TRY(check_device(device));
    if (!bytes) return FOVEA_OK;
    REQUIRE(to && from, "%s is null, but bytes is %" PRIu64, to ? "from" : "to", bytes);
    return backend_of(device)->copy(device, NULL, to, from, bytes);
}

fovea_status fovea_synchronize(int32_t device, void *stream) {
    TRY(check_device(device));
    REQUIRE(device != FOVEA_CPU || !stream, "stream is %p, but device is FOVEA_CPU", stream);
    return backend_of(device)->synchronize(device, stream);
}
