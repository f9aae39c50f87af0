/* The compiled kernels. The build generates these definitions. */
#ifndef FOVEA_CUDA_DRIVER_IMAGES_H
#define FOVEA_CUDA_DRIVER_IMAGES_H

#include "cuda/shared/variant.h"

/* What cuModuleLoadData takes for each fv_kernel, or null for one that the build left out. */
extern const void *const fv_kernel_images[];

typedef struct {
    /* The architectures that have machine code, up to the first 0. A build for the CPU alone has none. */
    int32_t archs[24];
    int32_t ptx_arch;      /* this and all later ones can compile the embedded PTX; 0 without it */
    int32_t oldest_driver; /* as cuDriverGetVersion counts */
    bool older_paths;      /* kernels were also compiled for architectures past their max_arch */
} fv_targets;

extern const fv_targets fv_image_targets;

#endif
