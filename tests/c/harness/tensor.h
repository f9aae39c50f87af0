/* Tensors in any layout, and the header's rules for finding an element, a token and a scale in them. */
#ifndef TESTS_TENSOR_H
#define TESTS_TENSOR_H

#include "fovea.h"
#include "harness/memory.h"
#include "harness/numbers.h"

enum {
    MAX_CHANNELS = 1024,
    WORTH_THREADS = 1 << 14 /* elements in a loop */
};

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

/* A row of channels. An axis of size 1 is broadcast. */
typedef struct {
    int64_t entry, token, head;
} place;

int64_t row_count(const fovea_tensor *t);
place nth_row(const fovea_tensor *t, int64_t index);

double get(const fovea_tensor *t, place at, int64_t channel);
void set(const fovea_tensor *t, place at, int64_t channel, double value);
void get_row(const fovea_tensor *t, place at, double *values);
void set_row(const fovea_tensor *t, place at, const double *values);
void set_row_to(const fovea_tensor *t, place at, double value);
void set_row_normal(const fovea_tensor *t, place at, uint64_t key, double mean, double deviation);
void set_all(const fovea_tensor *t, double value);
void set_all_normal(const fovea_tensor *t, double mean, double deviation);

/* accept_bytes, for elements. An absent tensor has none. */
void accept_row(const fovea_tensor *t, place at);
void accept_tensor(const fovea_tensor *t);

int64_t sequence_length(const fovea_tensor *t, const fovea_sequences *seqs, int64_t sequence);

/* `pages` is null or one of the tables of `seqs`. The entry is negative for a dead page. */
place locate(const fovea_tensor *t, const fovea_sequences *seqs, const int32_t *pages, int64_t sequence,
             int64_t token, int64_t head);
const int32_t *v_pages(const fovea_sequences *seqs);

/* `heads` is the number of heads in the tensor that is scaled. */
float *scale_entry(const fovea_scale *scale, int64_t heads, int64_t sequence, int64_t token, int64_t head);
double scale_factor(const fovea_scale *scale, int64_t heads, int64_t sequence, int64_t token, int64_t head);

#endif
