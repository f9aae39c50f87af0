/* Attention in float64, straight from its definition in fovea.h. The reference reads the same arguments as
 * the library, with host pointers, and shares no code with it. */
#ifndef REFERENCE_ATTENTION_H
#define REFERENCE_ATTENTION_H

#include "reference/lists.h"

/* With fewer channels than this, a row's norm may be close to zero by chance. */
enum { NARROW_HEAD = 32 };

/* What all query heads of a group read in one sequence. */
typedef struct reference_keys {
    const fovea_attention_args *args;
    int64_t sequence, queries, keys;
    double scale;
    double *k, *v; /* [keys, dim] and [keys, dim_v], times their own scales */
    /* Of a whole cache only the rows that the sequence names are kept, and this says which. Otherwise null.
     */
    int64_t *cache_rows;
    struct reference_keys *second; /* those of the second cache, or null */
} reference_keys;

typedef struct {
    place at;
    int64_t position;
    double slope;
    uint64_t dropout_bits;
    reference_list list;
    const double *q; /* followed by q_v, if there is one */
} reference_query;

typedef struct {
    double value;     /* -inf for a hidden key */
    double cap_slope; /* the softcap's derivative, or 1 */
    double times;     /* that the key counts */
} reference_score;

typedef struct {
    double out[MAX_CHANNELS];
    double lse, row_max;
    /* For a narrow head: the norm of `out` if the weighted rows of V did not cancel. Otherwise 0. */
    double typical_norm;
    bool empty;
} reference_row;

int64_t sequence_count(const fovea_attention_args *args);

/* Pairs of a query and a key, visible or not, times the channels of Q and V. */
double attention_work(const fovea_attention_args *args);

reference_keys gather_keys(const fovea_attention_args *args, int64_t sequence, int64_t kv_head);
void release_keys(reference_keys *keys);

/* `channels` receives what the result's `q` points at. */
reference_query read_query(const reference_keys *keys, int64_t query, int64_t head, double *channels);
reference_score score_key(const reference_keys *keys, const reference_query *query, int64_t key);

/* What dropout multiplies a weight by. */
double dropout_factor(const reference_keys *keys, const reference_query *query, int64_t key);

void attend(const reference_keys *keys, int64_t query, int64_t head, reference_row *row);

/* Writes `out` and `lse`, but not their padding. */
void write_attention(const fovea_attention_args *args);

#endif
