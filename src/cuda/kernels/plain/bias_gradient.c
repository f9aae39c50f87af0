/* d_bias in plain fp32 arithmetic, for every size, layout and option. A thread takes an element. */
#include "cuda/kernels/kernel.h"

#include "core/rules/lists.h"
#include "cuda/kernels/plain/pairs.h"
#include "cuda/tile/backward/sharers.h"

INLINE int32_t times_counted(const fv_attention *a, const pair *at) {
    if (!has_lists(a)) return 1;
    return times_listed(&a->lists, find_list(a, at->index, at->sequence, at->query, at->head), at->key);
}

/* Over the heads, queries and keys of one sequence. */
INLINE float sum_sequence(const fv_backward_tiled *t, int32_t index, int32_t query, int32_t head,
                          int32_t key) {
    const fv_attention *a = &t->problem.forward;
    pair at = {find_sequence(a, index), index, 0, 0, 0};
    fv_interval heads = sharers(&a->bias, HEAD, head, 1, a->heads);
    fv_interval queries = sharers(&a->bias, TOKEN, query, 1, at.sequence.q.length);
    fv_interval keys = sharers(&a->bias, CHANNEL, key, 1, at.sequence.kv.length);
    float sum = 0;
    NO_UNROLL for (at.head = heads.begin; at.head < heads.end; at.head++) {
        NO_UNROLL for (at.query = queries.begin; at.query < queries.end; at.query++) {
            NO_UNROLL for (at.key = keys.begin; at.key < keys.end; at.key++) sum +=
                differentiate(t, &at, times_counted(a, &at)).d_score;
        }
    }
    return sum;
}

INLINE void run_element(const fv_backward_tiled *t, int64_t row, int32_t head, int32_t key) {
    const fv_attention *a = &t->problem.forward;
    const fv_view *to = &t->problem.d_bias;
    fv_place place = place_of_row(to, row);
    fv_interval sequences = sharers(to, BATCH, place.entry, 1, a->batch);
    int32_t query = place.token;
    if (has_packed_bias(a)) {
        fv_owner owner = find_owner(to, &a->q_seqs, a->batch, row);
        query = owner.token;
        sequences.begin = owner.sequence;
        sequences.end = owner.sequence + (query >= 0);
    }
    float sum = 0;
    NO_UNROLL for (int32_t index = sequences.begin; index < sequences.end; index++) sum +=
        sum_sequence(t, index, query, head, key);
    store_channel(to, head_offset(to, place, head), key, sum);
}

KERNEL(fv_backward_tiled, t) {
    follow_earlier_kernels();
    const fv_view *to = &t->problem.d_bias;
    int32_t heads = to->shape[HEAD], keys = to->shape[CHANNEL];
    NO_UNROLL for (int64_t i = (int64_t)block_index() * V_THREADS + thread_index();
                   i < count_rows(to) * heads * keys; i += (int64_t)block_count() * V_THREADS)
        run_element(t, i / keys / heads, (int32_t)(i / keys % heads), (int32_t)(i % keys));
}
