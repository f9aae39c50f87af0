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

/* A thread's share of a row: MERGE_OCTETS octets from `channel` on, `spacing` channels apart. */
typedef struct {
    fv_place place;
    int32_t head, channel, spacing;
} share;

typedef struct {
    int32_t group, part;
} cursor;

typedef struct {
    raw_octet octets[MERGE_OCTETS];
    float lse;
} fetched_part;

/* Starts loading the part at `next` and advances. Past the last, it gives an empty part. */
INLINE void fetch_part(const fv_merge *m, share s, cursor *next, fetched_part *part) {
    raw_octet zeros = {{0}};
    FOR_UNROLLED (o, MERGE_OCTETS) part->octets[o] = zeros;
    part->lse = -INFINITY;
    if (next->group == m->part_groups) return;

    const fv_parts *group = &m->parts[next->group];
    part->lse =
        ((const float *)
             group->lse.data)[head_offset(&group->lse, s.place, s.head) + next->part * group->lse_stride];
    int64_t row = head_offset(&group->out, s.place, s.head) + next->part * group->out_stride;
    FOR_UNROLLED (o, MERGE_OCTETS) {
        int32_t channel = s.channel + o * s.spacing;
        if (channel < m->out.shape[CHANNEL])
            fetch_octet(V_Q_TYPE, &group->out, row, channel, &part->octets[o]);
    }
    if (++next->part == group->count) {
        next->group++;
        next->part = 0;
    }
}

INLINE fv_total merge_share(const fv_merge *m, share s) {
    float sums[MERGE_OCTETS][OCTET] = {{0}};
    fv_total total = begin_total(m->sinks, s.head);
    for (cursor next = {0, 0}; next.group < m->part_groups;) {
        fetched_part parts[DEPTH];
        FOR_UNROLLED (d, DEPTH) fetch_part(m, s, &next, &parts[d]);

        float largest = -INFINITY;
        FOR_UNROLLED (d, DEPTH) largest = fmaxf(largest, parts[d].lse);
        float shrink = raise_total(&total, largest);
        FOR_UNROLLED (o, MERGE_OCTETS)
            FOR_UNROLLED (i, OCTET) sums[o][i] *= shrink;

        FOR_UNROLLED (d, DEPTH) {
            if (parts[d].lse == -INFINITY) continue;
            float weight = weight_in(total, parts[d].lse), values[OCTET];
            total.sum += weight;
            FOR_UNROLLED (o, MERGE_OCTETS) {
                decode_octet(V_Q_TYPE, &parts[d].octets[o], values);
                FOR_UNROLLED (i, OCTET) sums[o][i] += weight * values[i];
            }
        }
    }

    float reciprocal = total_reciprocal(total);
    int64_t row = head_offset(&m->out, s.place, s.head);
    FOR_UNROLLED (o, MERGE_OCTETS) {
        int32_t channel = s.channel + o * s.spacing;
        FOR_UNROLLED (i, OCTET) sums[o][i] *= reciprocal;
        if (channel < m->out.shape[CHANNEL]) store_wide_octet(V_Q_TYPE != 0, &m->out, row, channel, sums[o]);
    }
    return total;
}

KERNEL(fv_merge_params, p) {
    await_earlier_kernels();
    release_later_kernels();
    const fv_merge *m = &p->problem;
    int32_t teams = V_THREADS >> p->team_shift, member = thread_index() & ((1 << p->team_shift) - 1);
    for (int64_t first = (int64_t)block_index() * teams; first < p->rows;
         first += (int64_t)block_count() * teams) {
        int64_t index = first + (thread_index() >> p->team_shift), token_row = index / m->out.shape[HEAD];
        share s = {place_of_row(&m->out, token_row), (int32_t)(index - token_row * m->out.shape[HEAD]),
                   member * OCTET, OCTET << p->team_shift};
        fv_total total = {-INFINITY, 0.0f};
        /* Every share finds the same total, so a row without channels still takes one. */
        for (; index < p->rows && s.channel < max_i32(m->out.shape[CHANNEL], 1);
             s.channel += MERGE_OCTETS * s.spacing)
            total = merge_share(m, s);
        sync_warp();
        if (index < p->rows && member == 0 && m->lse.dtype)
            ((float *)m->lse.data)[head_offset(&m->lse, s.place, s.head)] = total_log(total);
    }
}
