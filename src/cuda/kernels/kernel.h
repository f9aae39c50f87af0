/* What every kernel includes first: its row of variants.def as macros, and its entry point. */
#ifndef FOVEA_CUDA_KERNELS_KERNEL_H
#define FOVEA_CUDA_KERNELS_KERNEL_H

#include "cuda/shared/this_variant.h"
#include "ptx/entry.h"
#include "ptx/thread.h"

/* Waits for the kernels before this one, and then lets the next one start. */
INLINE void follow_earlier_kernels(void) {
    await_earlier_kernels();
    release_later_kernels();
}

/* Opens the definition of the kernel V_NAME, in whose body `p` is a `const params_type *`. */
#define KERNEL(params_type, p)                                           \
    INLINE void kernel_body(const params_type *p);                       \
    ENTRY_POINT(V_NAME, V_THREADS, V_RESIDENT, params_type, kernel_body) \
    INLINE void kernel_body(const params_type *p)

#endif
