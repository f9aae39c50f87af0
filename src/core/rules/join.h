/* Joining the results of a call's two caches: the one definition for every back end. */
#ifndef FOVEA_CORE_RULES_JOIN_H
#define FOVEA_CORE_RULES_JOIN_H

#include "core/rules/owner.h"
#include "core/rules/total.h"

/* A row of `out` is the sum of the parts' rows times their weights. */
typedef struct {
    float weights[CACHES];
    float lse, row_max;
} fv_joined;

INLINE bool is_left_alone(const fv_attention *a, fv_owner owner) {
    return owner.token < 0 && a->flags & FOVEA_KEEP_PADDING;
}

INLINE float load_statistic_of(const fv_view *view, fv_place place, int32_t head) {
    return view->dtype ? ((const float *)view->data)[head_offset(view, place, head)] : -INFINITY;
}

/* A padding row's parts are empty, like those of a row that sees nothing, but it takes no sink. */
INLINE fv_joined join_row(const fv_join *j, fv_owner owner, int32_t head) {
    const fv_attention *a = &j->call;
    fv_joined row = {{0, 0}, -INFINITY, -INFINITY};
    if (owner.token < 0) return row;
    float terms[CACHES];
    fv_total keys = {-INFINITY, 0.0f};
    FOR_UNROLLED (i, CACHES) {
        terms[i] = load_statistic_of(&j->parts[i].lse, owner.place, head);
        row.row_max = fmaxf(row.row_max, load_statistic_of(&j->parts[i].row_max, owner.place, head));
        add_term(&keys, terms[i]);
    }
    fv_total total = with_sink(keys, a->sinks, head);
    float factor = total_reciprocal(total) * scale_at(&a->out_scale, owner.sequence, owner.token, head);
    FOR_UNROLLED (i, CACHES) row.weights[i] = weight_in(total, terms[i]) * factor;
    row.lse = total_log(a->flags & FOVEA_LSE_WITHOUT_SINK ? keys : total);
    if (isnan(keys.sum)) row.row_max = NAN;
    return row;
}

INLINE void store_joined_statistics(const fv_attention *a, fv_place place, int32_t head, fv_joined row) {
    if (a->lse.dtype) ((float *)a->lse.data)[head_offset(&a->lse, place, head)] = row.lse;
    if (a->row_max.dtype) ((float *)a->row_max.data)[head_offset(&a->row_max, place, head)] = row.row_max;
}

#endif
