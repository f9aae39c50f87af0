/* What every kernel includes first: its row of variants.def as macros, and its entry point. */
#ifndef FOVEA_CUDA_KERNELS_KERNEL_H
#define FOVEA_CUDA_KERNELS_KERNEL_H

#include "core/common.h"
#include "cuda/shared/variant.h"
#include "ptx/entry.h"
#include "ptx/thread.h"

/* A field that the row omits is 0, as it is in fv_variant. */
#ifndef V_FAMILY
#define V_FAMILY 0
#endif
#ifndef V_MIN_ARCH
#define V_MIN_ARCH 0
#endif
#ifndef V_MAX_ARCH
#define V_MAX_ARCH 0
#endif
#ifndef V_SHARED_KB
#define V_SHARED_KB 0
#endif
#ifndef V_RESIDENT
#define V_RESIDENT 0
#endif
#ifndef V_Q_TYPE
#define V_Q_TYPE 0
#endif
#ifndef V_K_TYPE
#define V_K_TYPE 0
#endif
#ifndef V_V_TYPE
#define V_V_TYPE 0
#endif
#ifndef V_DIM
#define V_DIM 0
#endif
#ifndef V_DIM_V
#define V_DIM_V 0
#endif
#ifndef V_ROWS
#define V_ROWS 0
#endif
#ifndef V_KEYS
#define V_KEYS 0
#endif
#ifndef V_SCORED
#define V_SCORED 0
#endif
#ifndef V_SCALE_KEYS
#define V_SCALE_KEYS 0
#endif
#ifndef V_NO_BIAS
#define V_NO_BIAS 0
#endif
#ifndef V_LATENT
#define V_LATENT 0
#endif

/* Opens the definition of the kernel V_NAME, in whose body `p` is a `const params_type *`. */
#define KERNEL(params_type, p)                                           \
    INLINE void kernel_body(const params_type *p);                       \
    ENTRY_POINT(V_NAME, V_THREADS, V_RESIDENT, params_type, kernel_body) \
    INLINE void kernel_body(const params_type *p)

#endif
