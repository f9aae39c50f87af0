/* What planning knows of a call's lengths. Those on the device it takes from the shapes and the hints. */
#ifndef FOVEA_CUDA_PLAN_LENGTHS_H
#define FOVEA_CUDA_PLAN_LENGTHS_H

#include "cuda/shared/tiling.h"

/* Whether the host knows every length on which the work depends, and where its sequence lies. */
INLINE bool lengths_are_known(const fv_attention *a) {
    return lengths_are_static(&a->q_seqs) &&
           (is_top_k(a) || (lengths_are_static(&a->kv_seqs) && !a->kv_seqs.slots));
}

INLINE int64_t query_tokens(const fv_attention *a) {
    return (int64_t)a->q_seqs.capacity * (a->q_seqs.offsets ? 1 : a->batch);
}

INLINE fv_sequence longest_sequence(const fv_attention *a) {
    fv_sequence s = {{0, 0, max_i32(a->q_seqs.longest, 1)}, {0, 0, a->kv_seqs.longest}};
    return s;
}

/* In a packed batch, a sequence of the mean lengths. */
INLINE fv_sequence typical_sequence(const fv_attention *a) {
    fv_sequence s = longest_sequence(a);
    if (a->q_seqs.offsets) s.q.length = clamp_i32(ceil_div(a->q_seqs.capacity, a->batch), 1, s.q.length);
    if (a->kv_seqs.offsets) s.kv.length = min_i32(s.kv.length, ceil_div(a->kv_seqs.capacity, a->batch));
    return s;
}

/* The same with the keys of a typical query, which is more likely to be in a long sequence. */
INLINE fv_sequence busy_sequence(const fv_attention *a) {
    fv_sequence s = typical_sequence(a);
    if (a->q_seqs.offsets) s.kv.length += (a->kv_seqs.longest - s.kv.length) / 2;
    return s;
}

#endif
