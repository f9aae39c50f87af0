/* Attention in float64, straight from its definition. It reads the same arguments as the library, with
 * host pointers, and shares no code with it. */
#ifndef TESTS_REFERENCE_H
#define TESTS_REFERENCE_H

#include "harness/tensor.h"

/* With fewer channels than this, a row's norm may be close to zero by chance. */
enum { NARROW_HEAD = 32 };

/* What all query heads of a group read in one sequence. */
typedef struct {
    const fovea_attention_args *args;
    int64_t sequence, queries, keys;
    double *k, *v; /* [keys, dim] and [keys, dim_v], scaled */
} reference_keys;

typedef struct {
    double out[MAX_CHANNELS];
    double lse, row_max;
    /* For a narrow head: the norm of `out` if the weighted rows of V did not cancel. Otherwise 0. */
    double typical_norm;
    bool empty;
} reference_row;

int64_t sequence_count(const fovea_attention_args *args);

reference_keys gather_keys(const fovea_attention_args *args, int64_t sequence, int64_t kv_head);
void release_keys(reference_keys *keys);

void attend(const reference_keys *keys, int64_t query, int64_t head, reference_row *row);

#endif
