/* From a row of a tensor back to the sequence that owns it, for work that is divided by rows. */
#ifndef FOVEA_CORE_RULES_OWNER_H
#define FOVEA_CORE_RULES_OWNER_H

#include "core/rules/sequence.h"

typedef struct {
    fv_place place;
    int32_t sequence;
    int32_t token; /* counted from the sequence's first; -1 for padding */
} fv_owner;

/* Rows are numbered through all batch entries. */
INLINE int64_t count_rows(const fv_view *view) {
    return (int64_t)view->shape[BATCH] * view->shape[TOKEN];
}

INLINE fv_place place_of_row(const fv_view *view, int64_t row) {
    int64_t entry = row / view->shape[TOKEN];
    fv_place place = {(int32_t)entry, (int32_t)(row - entry * view->shape[TOKEN])};
    return place;
}

/* `seqs` has no slots or pages, and at least one sequence. */
INLINE fv_owner find_owner(const fv_view *view, const fv_sequences *seqs, int32_t batch, int64_t row) {
    fv_place place = place_of_row(view, row);
    int32_t sequence = place.entry;
    /* The last sequence that starts at or before the row. */
    for (int32_t end = batch; seqs->offsets && end - sequence > 1;) {
        int32_t middle = (sequence + end) / 2;
        if (seqs->offsets[middle] <= place.token)
            sequence = middle;
        else
            end = middle;
    }
    fv_span span = find_span(seqs, sequence);
    int32_t token = place.token - span.first;
    fv_owner owner = {place, sequence, token >= 0 && token < span.length ? token : -1};
    return owner;
}

INLINE int64_t head_offset(const fv_view *view, fv_place place, int32_t head) {
    return row_offset(view, place.entry, place.token, head);
}

#endif
