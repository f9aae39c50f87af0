/* Launching the kernels of the variant table. */
#ifndef FOVEA_CUDA_DRIVER_LAUNCH_H
#define FOVEA_CUDA_DRIVER_LAUNCH_H

#include "cuda/driver/device.h"
#include "cuda/shared/variant.h"

/* Enqueues a one-dimensional grid, with the threads and shared memory of the kernel's row. `params`
 * points to its one parameter, which is copied. An empty grid does nothing.
 *
 * From Hopper on a kernel may start while the one before it is still running, so each of its threads
 * must call await_earlier_kernels() before it writes global memory, or trusts what it reads. */
fovea_status fv_launch(fv_stream *stream, fv_kernel kernel, int64_t blocks, const void *params);

/* The same with smaller blocks, for a kernel that takes them. */
fovea_status fv_launch_sized(fv_stream *stream, fv_kernel kernel, int64_t blocks, fv_block_size size,
                             const void *params);

#endif
