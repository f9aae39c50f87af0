/* A driver that runs nothing but keeps the real one's rules about contexts and graph capture. Unlike
 * the simulator's it has several GPUs and contexts, and fails on request. */
#ifndef FOVEA_TESTS_DRIVER_MOCK_H
#define FOVEA_TESTS_DRIVER_MOCK_H

#include <stdatomic.h>

#include "cuda/driver/api.h"

enum { MOCK_GPUS = 4 };

struct CUctx_st {
    CUdevice device;
    atomic_ullong id; /* 0 while it is destroyed */
};

struct CUstream_st {
    CUcontext context;
    bool captured;
};

typedef struct {
    int version, archs[MOCK_GPUS];
    CUresult init_result, load_result, pool_result, allocation_result;
    bool capturing; /* in the global mode, on some thread */
    struct CUctx_st primaries[MOCK_GPUS];

    atomic_int loads, launches, overlapped_launches, pools;
    atomic_ullong launch_context; /* the id of the last launch's */
    atomic_bool busy;             /* a launch has not been waited for */
    int plain_allocations;        /* that have not been freed */
    uint64_t release_threshold;
} mock_state;

extern mock_state mock;

/* The calling thread's. */
extern _Thread_local CUcontext mock_current;
extern _Thread_local unsigned mock_capture_mode;

/* Brings a context to life, with a new id. */
void mock_create_context(CUcontext context, CUdevice device);

#endif
