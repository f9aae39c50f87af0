/* Whose instructions to use, counted as __CUDA_ARCH__ is. A kernel for older GPUs keeps to theirs even
 * when it is compiled for a newer one, so that they can be tested there. */
#ifndef FOVEA_PTX_TARGET_H
#define FOVEA_PTX_TARGET_H

#if defined(V_MAX_ARCH) && V_MAX_ARCH != 0 && 10 * V_MAX_ARCH < __CUDA_ARCH__
#define PTX_ARCH (10 * V_MAX_ARCH)
#else
#define PTX_ARCH __CUDA_ARCH__
#endif

#endif
