/* fovea_append. A block takes all heads of one token; core/rules/append.h says where they go. Threads move
 * vec8s of that header's units where the tensors allow it, and single units elsewhere. Only the row that
 * has shared memory smooths. */
#include "cuda/kernels/kernel.h"

#include "core/rules/append.h"
#include "cuda/kernels/ops/vec8.h"

enum { STAGED_VALUES = V_SHARED_KB * 1024 / sizeof(float), SMOOTHS = STAGED_VALUES > 0 };

static_assert(!SMOOTHS || (int)STAGED_VALUES >= (int)MAX_DIM, "a head fits the stage");

INLINE void store_moved(const fv_view *to, fv_head_move head, int32_t channel, float *values) {
    if (dtype_bytes(to->dtype) > 1) {
        store_wide_vec8(true, to, head.target, channel, values);
        return;
    }
    divide_values(values, VEC8, head.divisor);
    WITH_BYTE_TYPE(to->dtype, store_encoded, to, head.target, channel, values);
}

/* Rotates pairs `unit` to `unit + 7`, which fill two vec8s under either pairing. */
INLINE void rotate_vec8s(const fv_append *a, const fv_move *move, fv_head_move head, int32_t unit) {
    bool interleaved = a->flags & FOVEA_ROTARY_INTERLEAVED;
    int32_t low = interleaved ? 2 * unit : unit, high = low + (interleaved ? VEC8 : move->pairs);
    float x[2 * VEC8], cosine[VEC8], sine[VEC8];
    load_vec8(move->from->dtype, move->from, head.source, low, x);
    load_vec8(move->from->dtype, move->from, head.source, high, x + VEC8);
    load_vec8(a->cos.dtype, &a->cos, move->position * a->cos.stride[TOKEN], unit, cosine);
    load_vec8(a->sin.dtype, &a->sin, move->position * a->sin.stride[TOKEN], unit, sine);
    if (interleaved) {
        FOR_UNROLLED (i, VEC8) rotate_pair(&x[2 * i], &x[2 * i + 1], cosine[i], sine[i]);
    } else {
        FOR_UNROLLED (i, VEC8) rotate_pair(&x[i], &x[i + VEC8], cosine[i], sine[i]);
    }
    store_moved(move->to, head, low, x);
    store_moved(move->to, head, high, x + VEC8);
}

INLINE void copy_vec8(const fv_move *move, fv_head_move head, int32_t channel) {
    int type = move->from->dtype;
    raw_vec8 raw = {{0}};
    fetch_vec8(type, move->from, head.source, channel, &raw);
    if (head.verbatim) {
        store_raw_vec8(type, move->to, head.target, channel, &raw);
        return;
    }
    float values[VEC8];
    decode_vec8(type, &raw, values);
    store_moved(move->to, head, channel, values);
}

/* A few lanes share each group of channels. Those past the last group only take part in the shuffles. */
INLINE void run_coding_move(const fv_append *a, const fv_move *move) {
    enum { TEAM_SHIFT = 3, TEAM = 1 << TEAM_SHIFT };
    int32_t groups = count_groups(move->row_scales);
    int64_t count = (int64_t)(move->heads.end - move->heads.begin) * groups;
    for (int64_t first = 0; first < count; first += V_THREADS / TEAM) {
        int64_t index = first + thread_index() / TEAM;
        fv_group_part part = {move->heads.begin + (int32_t)(index / groups), (int32_t)(index % groups),
                              thread_index() % TEAM, TEAM};
        uint32_t rank = index < count ? measure_part(a, move, part) : 0;
        FOR_UNROLLED (i, TEAM_SHIFT) {
            uint32_t other = shuffle_xor(rank, 1 << i);
            rank = other > rank ? other : rank;
        }
        if (index < count) write_part(a, move, part, rank);
    }
}

/* Stages and mixes the move's heads, of `count` values in all. */
INLINE void stage_heads(const fv_append *a, const fv_move *move, float *values, int32_t count) {
    int32_t dim = move->from->shape[CHANNEL];
    sync_block(); /* the heads before have been written */
    for (int32_t i = thread_index(); i < count; i += V_THREADS)
        values[i] = value_to_stage(a, move, move->heads.begin + i / dim, i % dim);
    sync_block();
    for (int32_t step = 1; step < a->hadamard.channels; step *= 2) {
        for (int32_t n = thread_index(); n < count / 2; n += V_THREADS) nth_butterfly(values, step, n);
        sync_block();
    }
}

INLINE void run_smoothing_move(const fv_append *a, fv_move move) {
    float *values = (float *)shared_memory();
    int32_t dim = move.from->shape[CHANNEL], heads = move.from->shape[HEAD];
    move.staged = values;
    for (move.heads.begin = 0; move.heads.begin < heads; move.heads.begin = move.heads.end) {
        move.heads.end = min_i32(move.heads.begin + STAGED_VALUES / max_i32(dim, 1), heads);
        int32_t count = (move.heads.end - move.heads.begin) * dim;
        stage_heads(a, &move, values, count);
        if (move.row_scales)
            run_coding_move(a, &move);
        else
            for (int32_t i = thread_index(); i < count; i += V_THREADS)
                write_staged(a, &move, move.heads.begin + i / dim, i % dim);
    }
}

INLINE void run_move(const fv_append *a, const fv_move *move, bool vec8s) {
    if (!move->to || move->row_scales) return;
    int32_t width = vec8s ? VEC8 : 1, per_head = count_units(move) / width;
    for (int64_t index = thread_index(); index < (int64_t)move->from->shape[HEAD] * per_head;
         index += V_THREADS) {
        fv_head_move head = plan_head(move, (int32_t)(index / per_head));
        int32_t unit = (int32_t)(index % per_head) * width;
        if (!vec8s)
            move_unit(a, move, head, unit);
        else if (unit < move->pairs)
            rotate_vec8s(a, move, head, unit);
        else
            copy_vec8(move, head, unit + move->pairs);
    }
}

KERNEL(fv_append_params, p) {
    follow_earlier_kernels();
    const fv_append *a = &p->problem;
    int64_t rows = max_i64(max_i64(p->token_rows, p->query_rows), p->lengths);
    for (int64_t row = block_index(); row < rows; row += block_count()) {
        if (row < p->token_rows) {
            fv_move k, v;
            plan_token(a, row, &k, &v);
            if (!SMOOTHS) run_move(a, &k, p->k_vec8s);
            if (SMOOTHS && k.to) run_smoothing_move(a, k);
            run_move(a, &v, p->v_vec8s);
            NO_UNROLL for (int i = SMOOTHS; i < 2; i++) { /* one copy of the code */
                fv_move coded = i ? v : k;
                if (coded.row_scales) run_coding_move(a, &coded);
            }
        }
        if (row < p->query_rows) {
            fv_move q = plan_query(a, row);
            if (SMOOTHS && q.to && q.mixes)
                run_smoothing_move(a, q);
            else
                run_move(a, &q, p->q_vec8s);
        }
        if (row < p->lengths) {
            sync_block(); /* every thread has read the old length */
            if (thread_index() == 0) a->new_lengths[row] = appended_length(a, (int32_t)row);
        }
    }
}
