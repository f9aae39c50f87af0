/* From a slot back to the block of queries that has it: the inverse of first_slot. */
#ifndef FOVEA_CUDA_KERNELS_SUPPORT_BACKWARD_SLOTS_H
#define FOVEA_CUDA_KERNELS_SUPPORT_BACKWARD_SLOTS_H

#include "cuda/shared/backward.h"

typedef struct {
    fv_sequence sequence;
    int32_t index;
    int32_t query; /* the block's first; at or past the sequence's end if the slot is unused */
} slot_owner;

INLINE slot_owner find_slot_owner(const fv_attention *a, int32_t slot) {
    const fv_sequences *seqs = &a->q_seqs;
    int32_t index = seqs->offsets ? 0 : slot / ceil_div(seqs->capacity, QUERY_BLOCK);
    for (int32_t end = a->batch; seqs->offsets && end - index > 1;) {
        int32_t middle = (index + end) / 2;
        if (first_slot(seqs, find_span(seqs, middle), middle) <= slot)
            index = middle;
        else
            end = middle;
    }
    slot_owner owner = {find_sequence(a, index), index, MAX_EXTENT};
    int32_t block = slot - first_slot(seqs, owner.sequence.q, index);
    if (block >= 0 && block <= MAX_EXTENT / QUERY_BLOCK) owner.query = block * QUERY_BLOCK;
    return owner;
}

#endif
