/* Tensors in any layout, mirrored on the device. */
#ifndef TESTS_TENSOR_H
#define TESTS_TENSOR_H

#include "harness/memory.h"
#include "reference/tensors.h"

typedef enum {
    DENSE,
    HEADS_FIRST,
    SEQUENCE_MAJOR,
    GAPPED,         /* gaps after every axis, with rows aligned to 16 bytes */
    KEY_CONTIGUOUS, /* tokens innermost, aligned to 16 bytes */
    MISALIGNED,     /* starts one element past an aligned address, and has odd strides */
    REVERSED,       /* negative token and head strides */
    EVERY_OTHER,    /* a channel stride of 2 */
    BLOCKED,        /* FOVEA_BLOCKED_32 */
} layout;

const char *layout_name(layout order);

/* Every element, and every gap, starts as POISON. */
fovea_tensor new_tensor(array_role role, int dtype, layout order, int64_t batch, int64_t tokens,
                        int64_t heads, int64_t channels);
fovea_tensor new_tensor_like(const fovea_tensor *t, array_role role, int dtype, layout order);

/* A view of `count` indices of an axis, `step` apart. */
fovea_tensor slice(fovea_tensor t, int axis, int64_t first, int64_t count, int64_t step);

fovea_tensor tensor_on_device(fovea_tensor t);
fovea_tensor tensor_result(fovea_tensor t);
fovea_sequences sequences_on_device(fovea_sequences seqs);

void set_all_normal(const fovea_tensor *t, double mean, double deviation);

/* accept_bytes, for elements. An absent tensor has none. */
void accept_row(const fovea_tensor *t, place at);
void accept_tensor(const fovea_tensor *t);

#endif
