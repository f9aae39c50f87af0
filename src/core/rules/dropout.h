/* Which weights dropout keeps: the one definition for both passes and every back end.
 *
 * A weight's random number is a hash of its key's code, and each query has a hash function of its own, drawn
 * by SplitMix64 from the family (code ^ flip) * factor. So rows are independent, each number is uniform, and
 * the numbers of a row are independent in pairs. A weight costs an exclusive or, a product and a comparison,
 * whether a thread holds a few rows by many keys or a few keys by many rows. */
#ifndef FOVEA_CORE_RULES_DROPOUT_H
#define FOVEA_CORE_RULES_DROPOUT_H

#include "core/problem.h"

typedef struct __attribute__((aligned(8))) {
    uint32_t flip, factor;
} fv_dropout_row;

INLINE bool has_dropout(const fv_attention *a) {
    return a->features & FEATURE_DROPOUT;
}

/* Number `index` of the SplitMix64 sequence that starts from `state`. */
INLINE uint64_t splitmix64(uint64_t state, uint64_t index) {
    uint64_t x = state + (index + 1) * 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

/* What all rows of a call share. It may read the device's memory. */
INLINE uint64_t dropout_stream(const fv_dropout *d) {
    uint64_t seed = d->seed + (d->state ? d->state[0] : 0);
    uint64_t offset = d->offset + (d->state ? d->state[1] : 0);
    return splitmix64(splitmix64(seed, 0), offset);
}

/* `head` is a query head. Queries and keys are counted from their sequence's first. */
INLINE fv_dropout_row dropout_row(uint64_t stream, int32_t sequence, int32_t head, int32_t query) {
    uint64_t head_stream = splitmix64(stream, (uint64_t)sequence << 32 | (uint32_t)head);
    uint64_t bits = splitmix64(head_stream, (uint32_t)query);
    fv_dropout_row row = {(uint32_t)bits, (uint32_t)(bits >> 32) | 1};
    return row;
}

/* Distinct for all keys. It is quadratic, since equal steps from code to code would make some rows periodic.
 */
INLINE uint32_t dropout_code(int32_t key) {
    uint32_t step = (uint32_t)key * 0x9e3779b9u;
    return step * step + step;
}

INLINE bool dropout_keeps(uint32_t threshold, fv_dropout_row row, uint32_t code) {
    return (code ^ row.flip) * row.factor >= threshold;
}

#endif
