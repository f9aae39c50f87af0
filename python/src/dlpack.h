/* The few declarations of the DLPack ABI, version 1, that reading an array takes. */
#ifndef FOVEA_PYTHON_DLPACK_H
#define FOVEA_PYTHON_DLPACK_H

#include <stdint.h>

enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3, DL_CUDA_MANAGED = 13 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6, DL_E4M3FN = 10, DL_E5M2 = 12 };

/* What a capsule named "dltensor" points to. */
typedef struct {
    void *data;
    int32_t device_type, device_id;
    int32_t rank;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape;
    const int64_t *stride; /* in elements; null when the array is contiguous */
    uint64_t byte_offset;
} dl_tensor;

/* An array that its library has allocated for us. */
typedef struct dl_owned {
    uint32_t major, minor;
    void *owner;
    void (*release)(struct dl_owned *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_owned;

/* The start of what a capsule named "dlpack_exchange_api" points to. */
typedef struct {
    uint32_t major, minor;
    const void *older_version;
    /* Allocates an array like `prototype`, or calls `report` and returns -1. */
    int (*allocate)(dl_tensor *prototype, dl_owned **array, void *context,
                    void (*report)(void *context, const char *kind, const char *message));
    void (*unused[2])(void);
    /* Describes an array without allocating or synchronising; fails with a Python error. May be null. */
    int (*describe)(void *object, dl_tensor *tensor);
} dl_exchange;

#endif
