/* Opens NVIDIA's driver at run time, so that the library also loads on a machine without one. */
#include <dlfcn.h>
#include <string.h>

#include "core/status.h"
#include "cuda/driver/api.h"

static const struct {
    const char *symbol;
    size_t offset;
} functions[] = {
#define X(name, suffix, parameters) {#name suffix, offsetof(fv_driver, name)},
    DRIVER_FUNCTIONS(X)
#undef X
};

fovea_status fv_open_driver(fv_driver *driver) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) return fv_fail(FOVEA_NO_DEVICE, "no NVIDIA driver was found (%s)", dlerror());

    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        void *address = dlsym(library, functions[i].symbol);
        if (!address) {
            dlclose(library);
            return fv_fail(FOVEA_NO_DEVICE,
                           "the NVIDIA driver is too old, as it lacks %s: a build with CUDA 12 needs "
                           "driver 525 or later, and one with CUDA 13 needs 580",
                           functions[i].symbol);
        }
        memcpy((char *)driver + functions[i].offset, &address, sizeof address);
    }
    return FOVEA_OK;
}
