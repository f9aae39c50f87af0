/* A running sum of exponentials that cannot overflow: the weights of a merge, or of a plain softmax. */
#ifndef FOVEA_CORE_RULES_TOTAL_H
#define FOVEA_CORE_RULES_TOTAL_H

#include "core/common.h"

/* Stands for sum * exp(max). A NaN term leaves `max` alone and shows in `sum`. */
typedef struct {
    float max, sum;
} fv_total;

/* exp(term - max), for a term that the total has been raised to. One of +inf, such as a sink, takes all the
 * weight. */
INLINE float weight_in(fv_total total, float term) {
    if (term == -INFINITY) return 0.0f;
    return term == total.max ? 1.0f : expf(term - total.max);
}

/* A total that holds only the head's sink, if there are sinks. */
INLINE fv_total begin_total(const float *sinks, int32_t head) {
    fv_total total = {sinks ? sinks[head] : -INFINITY, 0.0f};
    total.sum = weight_in(total, total.max);
    return total;
}

/* Makes room for terms up to `largest`, and returns the factor by which earlier weights shrink. */
INLINE float raise_total(fv_total *total, float largest) {
    float before = total->max;
    total->max = largest > before ? largest : before;
    float shrink = weight_in(*total, before);
    total->sum *= shrink;
    return shrink;
}

INLINE void add_term(fv_total *total, float term) {
    raise_total(total, term);
    total->sum += weight_in(*total, term);
}

INLINE fv_total with_sink(fv_total total, const float *sinks, int32_t head) {
    if (sinks) add_term(&total, sinks[head]);
    return total;
}

/* Turns a weighted sum into a mean, which is 0 when there is no term. */
INLINE float total_reciprocal(fv_total total) {
    return total.sum == 0 ? 0.0f : 1.0f / total.sum;
}

INLINE float total_log(fv_total total) {
    return total.max + logf(total.sum);
}

#endif
