/* Joins the results of a call's two caches. A team of lanes takes a row, and each lane a vec8 at a time. */
#include "cuda/kernels/kernel.h"

#include "core/rules/join.h"
#include "cuda/kernels/ops/vec8.h"

static_assert(PART_CHANNELS % VEC8 == 0, "a part's rows are whole vec8s");

INLINE void join_vec8(const fv_join *j, fv_place place, int32_t head, int32_t channel, const fv_joined *row) {
    const fv_view *out = &j->call.out;
    float sums[VEC8] = {0}, values[VEC8];
    FOR_UNROLLED (i, CACHES) {
        load_vec8(FOVEA_F32, &j->parts[i].out, head_offset(&j->parts[i].out, place, head), channel, values);
        FOR_UNROLLED (c, VEC8) sums[c] = fmaf(row->weights[i], values[c], sums[c]);
    }
    store_wide_vec8(type_is_in(vec8_type(out), TYPES_WIDE), out, head_offset(out, place, head), channel,
                    sums);
}

KERNEL(fv_join_params, p) {
    follow_earlier_kernels();
    const fv_attention *a = &p->problem.call;
    int32_t teams = V_THREADS >> p->team_shift, member = thread_index() & ((1 << p->team_shift) - 1);
    NO_UNROLL for (int64_t index = (int64_t)block_index() * teams + (thread_index() >> p->team_shift);
                   index < p->rows; index += (int64_t)block_count() * teams) {
        int64_t token_row = index / a->heads;
        int32_t head = (int32_t)(index - token_row * a->heads);
        fv_owner owner = find_owner(&a->q, &a->q_seqs, a->batch, token_row);
        if (is_left_alone(a, owner)) continue;
        fv_joined row = join_row(&p->problem, owner, head);
        NO_UNROLL for (int32_t channel = member * VEC8; channel < a->dim_v; channel += VEC8 << p->team_shift)
            join_vec8(&p->problem, owner.place, head, channel, &row);
        if (member == 0) store_joined_statistics(a, owner.place, head, row);
    }
}
