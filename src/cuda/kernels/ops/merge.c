/* fovea_merge. A team of lanes within one warp takes a row, and passes over its parts once.
 *
 * Memory is the limit, so a thread issues the loads of several parts, values and log-sum-exps alike,
 * before it uses any. An empty part's values are thus fetched, but never enter the sum.
 *
 * The result may replace a part: a thread writes only channels that it alone reads, and the row's
 * log-sum-exp is written after the whole team has read the parts'. */
#include "cuda/kernels/kernel.h"

#include "core/rules/owner.h"
#include "core/rules/total.h"
#include "cuda/kernels/ops/vec8.h"

enum { DEPTH = V_Q_TYPE ? 2 : 1 }; /* parts in flight */

/* A thread's part of a row: MERGE_VEC8S vec8s from `channel` on, `spacing` channels apart. */
typedef struct {
    fv_place place;
    int32_t head, channel, spacing;
} thread_part;

typedef struct {
    int32_t group, part;
} cursor;

typedef struct {
    raw_vec8 vec8s[MERGE_VEC8S];
    float lse;
} fetched_part;

/* Starts loading the part at `next` and advances. Past the last, it gives an empty part. */
INLINE void fetch_part(const fv_merge *m, thread_part s, cursor *next, fetched_part *part) {
    raw_vec8 zeros = {{0}};
    FOR_UNROLLED (o, MERGE_VEC8S) part->vec8s[o] = zeros;
    part->lse = -INFINITY;
    if (next->group == m->part_groups) return;

    const fv_parts *group = &m->parts[next->group];
    part->lse =
        ((const float *)
             group->lse.data)[head_offset(&group->lse, s.place, s.head) + next->part * group->lse_stride];
    int64_t row = head_offset(&group->out, s.place, s.head) + next->part * group->out_stride;
    FOR_UNROLLED (o, MERGE_VEC8S) {
        int32_t channel = s.channel + o * s.spacing;
        if (channel < m->out.shape[CHANNEL]) fetch_vec8(V_Q_TYPE, &group->out, row, channel, &part->vec8s[o]);
    }
    if (++next->part == group->count) {
        next->group++;
        next->part = 0;
    }
}

INLINE fv_total merge_thread_part(const fv_merge *m, thread_part s) {
    float sums[MERGE_VEC8S][VEC8] = {{0}};
    fv_total total = begin_total(m->sinks, s.head);
    for (cursor next = {0, 0}; next.group < m->part_groups;) {
        fetched_part parts[DEPTH];
        FOR_UNROLLED (d, DEPTH) fetch_part(m, s, &next, &parts[d]);

        float largest = -INFINITY;
        FOR_UNROLLED (d, DEPTH) largest = fmaxf(largest, parts[d].lse);
        float shrink = raise_total(&total, largest);
        FOR_UNROLLED (o, MERGE_VEC8S)
            FOR_UNROLLED (i, VEC8) sums[o][i] *= shrink;

        FOR_UNROLLED (d, DEPTH) {
            if (parts[d].lse == -INFINITY) continue;
            float weight = weight_in(total, parts[d].lse), values[VEC8];
            total.sum += weight;
            FOR_UNROLLED (o, MERGE_VEC8S) {
                decode_vec8(V_Q_TYPE, &parts[d].vec8s[o], values);
                FOR_UNROLLED (i, VEC8) sums[o][i] += weight * values[i];
            }
        }
    }

    float reciprocal = total_reciprocal(total);
    int64_t row = head_offset(&m->out, s.place, s.head);
    FOR_UNROLLED (o, MERGE_VEC8S) {
        int32_t channel = s.channel + o * s.spacing;
        FOR_UNROLLED (i, VEC8) sums[o][i] *= reciprocal;
        if (channel < m->out.shape[CHANNEL]) store_wide_vec8(V_Q_TYPE != 0, &m->out, row, channel, sums[o]);
    }
    return total;
}

KERNEL(fv_merge_params, p) {
    follow_earlier_kernels();
    const fv_merge *m = &p->problem;
    int32_t teams = V_THREADS >> p->team_shift, member = thread_index() & ((1 << p->team_shift) - 1);
    for (int64_t first = (int64_t)block_index() * teams; first < p->rows;
         first += (int64_t)block_count() * teams) {
        int64_t index = first + (thread_index() >> p->team_shift), token_row = index / m->out.shape[HEAD];
        thread_part s = {place_of_row(&m->out, token_row), (int32_t)(index - token_row * m->out.shape[HEAD]),
                         member * VEC8, VEC8 << p->team_shift};
        fv_total total = {-INFINITY, 0.0f};
        /* Every thread finds the same total, so a row without channels still takes one. */
        for (; index < p->rows && s.channel < max_i32(m->out.shape[CHANNEL], 1);
             s.channel += MERGE_VEC8S * s.spacing)
            total = merge_thread_part(m, s);
        sync_warp();
        if (index < p->rows && member == 0 && m->lse.dtype)
            ((float *)m->lse.data)[head_offset(&m->lse, s.place, s.head)] = total_log(total);
    }
}
