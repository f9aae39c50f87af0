/* Ends the backward pass: adds up the gradients that were written in parts, clears padding, and sums d_sinks.
 * Every sum has a fixed order. */
#include "cuda/kernels/kernel.h"

#include "core/rules/owner.h"
#include "cuda/kernels/ops/vec8.h"
#include "cuda/shared/backward.h"

INLINE int64_t grid_thread(void) {
    return (int64_t)block_index() * V_THREADS + thread_index();
}

INLINE int64_t grid_threads(void) {
    return (int64_t)block_count() * V_THREADS;
}

INLINE bool is_padding(const fv_view *view, const fv_sequences *seqs, int32_t batch, int64_t row) {
    return has_padding(seqs) && (!batch || find_owner(view, seqs, batch, row).token < 0);
}

/* A thread takes one vec8. */
INLINE void add_parts(const fv_view *to, const fv_target *from, const fv_sequences *seqs, int32_t batch) {
    int32_t vec8s = ceil_div(to->shape[CHANNEL], VEC8), heads = to->shape[HEAD];
    bool aligned = has_aligned_vec8s(to);
    NO_UNROLL for (int64_t i = grid_thread(); i < count_rows(to) * heads * vec8s; i += grid_threads()) {
        int64_t row = i / vec8s / heads;
        int32_t head = (int32_t)(i / vec8s - row * heads), channel = (int32_t)(i % vec8s) * VEC8;
        int32_t parts = is_padding(to, seqs, batch, row) ? 0 : from->parts;
        fv_place place = place_of_row(to, row);
        float sum[VEC8] = {0};
        for (int32_t part = 0; part < parts; part++) {
            float x[VEC8];
            load_vec8(FOVEA_F32, &from->view,
                      head_offset(&from->view, place, head) + part * from->part_stride, channel, x);
            FOR_UNROLLED (j, VEC8) sum[j] += x[j];
        }
        store_wide_vec8(aligned, to, head_offset(to, place, head), channel, sum);
    }
}

/* A warp looks at 32 rows at a time, most of which it leaves alone. */
INLINE void clear_padding(const fv_view *to, const fv_sequences *seqs, int32_t batch) {
    const float zeros[VEC8] = {0};
    int32_t vec8s = ceil_div(to->shape[CHANNEL], VEC8);
    bool aligned = has_aligned_vec8s(to);
    NO_UNROLL for (int64_t first = grid_thread() - lane_index(); first < count_rows(to);
                   first += grid_threads()) {
        int64_t own = first + lane_index();
        uint32_t padding = ballot(own < count_rows(to) && is_padding(to, seqs, batch, own));
        for (; padding; padding &= padding - 1) {
            fv_place place = place_of_row(to, first + count_bits(~padding & (padding - 1)));
            NO_UNROLL for (int64_t i = lane_index(); i < (int64_t)to->shape[HEAD] * vec8s; i += 32)
                store_wide_vec8(aligned, to, head_offset(to, place, (int32_t)(i / vec8s)),
                                (int32_t)(i % vec8s) * VEC8, zeros);
        }
    }
}

/* A warp takes a head. */
INLINE void sum_sinks(const fv_backward_tiled *t) {
    int32_t heads = t->problem.forward.heads;
    NO_UNROLL for (int64_t head = grid_thread() / 32; head < heads; head += grid_threads() / 32) {
        float sum = 0;
        NO_UNROLL for (int32_t slot = lane_index(); slot < t->slots; slot += 32)
            FOR_UNROLLED (i, PREPARE_WARPS) sum += t->blocks[(int64_t)slot * heads + head].d_sink[i];
        FOR_UNROLLED (i, 5) sum += shuffle_xor_float(sum, 1 << i);
        if (lane_index() == 0) t->problem.d_sinks[head] = sum;
    }
}

KERNEL(fv_backward_tiled, t) {
    follow_earlier_kernels();
    const fv_backward *b = &t->problem;
    NO_UNROLL for (int32_t i = 0; i < GRADIENTS; i++) {
        const fv_view *gradient = i == DQ ? &b->dq : i == DK ? &b->dk : i == DV ? &b->dv : &b->d_bias;
        const fv_target *target = i == DQ ? &t->dq : i == DK ? &t->dk : i == DV ? &t->dv : &t->d_bias;
        const fv_sequences *seqs = sequences_of_gradient(&b->forward, i);
        if (target->parts)
            add_parts(gradient, target, seqs, b->forward.batch);
        else if (gradient->dtype && has_padding(seqs))
            clear_padding(gradient, seqs, b->forward.batch);
    }
    if (b->d_sinks) sum_sinks(t);
}
