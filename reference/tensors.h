/* The header's rules for finding an element, a token and a scale in a tensor in host memory. */
#ifndef REFERENCE_TENSORS_H
#define REFERENCE_TENSORS_H

#include "fovea.h"
#include "reference/numbers.h"

enum {
    MAX_CHANNELS = 1024,
    WORTH_THREADS = 1 << 14 /* elements in a loop */
};

/* A row of channels. An axis of size 1 is broadcast. */
typedef struct {
    int64_t entry, token, head;
} place;

int64_t row_count(const fovea_tensor *t);
place nth_row(const fovea_tensor *t, int64_t index);

/* Elements from the tensor's `data`. */
int64_t element_offset(const fovea_tensor *t, place at, int64_t channel);

double get(const fovea_tensor *t, place at, int64_t channel);
void set(const fovea_tensor *t, place at, int64_t channel, double value);
void get_row(const fovea_tensor *t, place at, double *values);
void set_row(const fovea_tensor *t, place at, const double *values);
void set_row_to(const fovea_tensor *t, place at, double value);
void set_row_normal(const fovea_tensor *t, place at, uint64_t key, double mean, double deviation);
void set_all(const fovea_tensor *t, double value);

int64_t sequence_length(const fovea_tensor *t, const fovea_sequences *seqs, int64_t sequence);

/* `pages` is null or one of the tables of `seqs`. The entry is negative for a dead page. */
place locate(const fovea_tensor *t, const fovea_sequences *seqs, const int32_t *pages, int64_t sequence,
             int64_t token, int64_t head);
const int32_t *v_pages(const fovea_sequences *seqs);

/* `heads` is the number of heads in the tensor that is scaled. */
float *scale_entry(const fovea_scale *scale, int64_t heads, int64_t sequence, int64_t token, int64_t head);
double scale_factor(const fovea_scale *scale, int64_t heads, int64_t sequence, int64_t token, int64_t head);

#endif
