/* What the library keeps, for the life of the process, about each GPU and each context that it meets.
 * Whatever is created on first use is published by an atomic store, so later calls take no lock. */
#ifndef FOVEA_CUDA_DRIVER_DEVICE_STATE_H
#define FOVEA_CUDA_DRIVER_DEVICE_STATE_H

#include <pthread.h>
#include <stdatomic.h>

#include "cuda/driver/device.h"
#include "cuda/shared/variant.h"

typedef struct {
    const fv_driver *driver;
    CUdevice handle;
    fv_gpu gpu;
    char name[96];
    int32_t real_arch; /* above gpu.arch under FOVEA_CUDA_ARCH */

    pthread_mutex_t lock; /* held to create any of the following, or a context's function */
    _Atomic(CUcontext) primary;
    atomic_bool pool_is_settled; /* publishes `pool` */
    CUmemoryPool pool;           /* outlives the device's contexts; null if the device has no pools */
    _Atomic(fv_context *) contexts;
} fv_device;

struct fv_context {
    /* A destroyed context's handle can come back as another's. Its id never does. */
    unsigned long long id;
    fv_device *device;
    fv_context *next;
    _Atomic(CUfunction) functions[KERNEL_COUNT + 1];
};

/* Finds FOVEA_CUDA(ordinal), or says why it cannot be used. */
fovea_status fv_find_device(int32_t number, fv_device **device);

#endif
