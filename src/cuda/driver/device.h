/* GPUs, and the stream through which one call reaches one of them. */
#ifndef FOVEA_CUDA_DRIVER_DEVICE_H
#define FOVEA_CUDA_DRIVER_DEVICE_H

#include "cuda/driver/api.h"
#include "cuda/shared/gpu.h"

/* Finds FOVEA_CUDA(ordinal), or says why it cannot be used. It creates no context. */
fovea_status fv_find_gpu(int32_t device, const fv_gpu **gpu);

typedef struct fv_context fv_context;

/* A stream whose context is current on this thread. */
typedef struct {
    const fv_gpu *gpu;
    const fv_driver *driver;
    CUstream handle;
    fv_context *context;
    bool pushed; /* the context was not current before */
} fv_stream;

/* Close every stream that opens, on the same thread: that restores the caller's context. */
fovea_status fv_stream_open(const fovea_executor *on, fv_stream *stream);
void fv_stream_close(fv_stream *stream);

/* Scratch memory in stream order, aligned to 256 bytes; null for 0 bytes. Freeing null does nothing. */
fovea_status fv_stream_allocate(fv_stream *stream, uint64_t bytes, void **memory);
fovea_status fv_stream_free(fv_stream *stream, void *memory);

#endif
