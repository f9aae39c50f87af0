/* The gradients of attention in float64, a row at a time. Like the library, they take `out` and `lse` as
 * given. */
#ifndef REFERENCE_GRADIENTS_H
#define REFERENCE_GRADIENTS_H

#include "reference/attention.h"

/* A sum's terms may cancel, while their rounding errors do not. So each sum comes with `squares`, the sum of
 * its terms' squares: the squared size that it would typically have without cancelling. */
typedef struct {
    double value, squares;
} reference_sum;

typedef struct {
    double values[MAX_CHANNELS];
    double squares; /* over all channels */
} reference_gradient;

/* The query heads of one KV head in one sequence. Row r is query r / heads of the group's head r % heads. */
typedef struct {
    reference_keys keys;
    int64_t heads, rows;
    struct backward_query *queries;
    double *channels;              /* what `queries` point at */
    double *k_squares, *v_squares; /* the squared norm of each row */
} reference_group;

reference_group gather_group(const fovea_backward_args *args, int64_t sequence, int64_t kv_head);
void release_group(reference_group *group);

void query_gradient(const reference_group *group, int64_t row, reference_gradient *dq);
void key_gradients(const reference_group *group, int64_t key, reference_gradient *dk, reference_gradient *dv);

/* Each adds the group's part to an array in the order of the gradient's axes. */
void add_bias_gradient(const reference_group *group, reference_sum *d_bias);
void add_sink_gradient(const reference_group *group, reference_sum *d_sinks);

#endif
