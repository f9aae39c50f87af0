/* d_bias on mma.sync, beside the backward kernels of either family, for heads of any size.
 *
 * A thread block takes a tile of d_bias. It computes S and dP once more for every sequence, head and block
 * that share the tile, and sums their dS in registers: so the order is fixed, and no matrix of scores is
 * kept. Several thread blocks share a multiprocessor, and one's copies overlap another's arithmetic. */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/ops/vec8.h"
#include "cuda/kernels/portable/backward/matrices.h"
#include "cuda/kernels/support/backward/slots.h"
#include "cuda/tile/backward/sharers.h"
#include "cuda/tile/backward/visits.h"
#include "cuda/tile/backward/weights.h"

enum {
    CHANNELS = 128 / ELEMENT_BYTES /* copied at a time */,
    PITCH = PITCH_OF(CHANNELS),
    REGISTERS = V_KEYS / 2
};

typedef union __attribute__((aligned(16))) {
    struct {
        uint8_t q[V_ROWS * PITCH], d_out[V_ROWS * PITCH], k[V_KEYS * PITCH], v[V_KEYS * PITCH];
    } operands;
    float tile[V_ROWS][V_KEYS + 4]; /* of the bias, or of its gradient */
} shared_state;

static_assert(V_ROWS == QUERY_BLOCK && V_THREADS == 2 * V_ROWS, "a warp takes 16 queries");
static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");

typedef struct {
    fv_place place; /* of its first row in d_bias */
    int32_t rows;
    int32_t head, key, query, part;
    fv_interval sequences;
} bias_tile;

INLINE int32_t warp_row(void) {
    return thread_index() / 32 * 16;
}

/* Items are in the order [part, tile of rows, head, tile of keys]. */
INLINE bias_tile find_bias_tile(const fv_backward_tiled *t, int32_t item) {
    const fv_attention *a = &t->problem.forward;
    const fv_view *bias = &a->bias;
    int32_t key_tiles = ceil_div(bias->shape[CHANNEL], V_KEYS), row_tiles = (int32_t)count_bias_row_tiles(a);
    bias_tile tile;
    tile.key = item % key_tiles * V_KEYS;
    tile.head = item / key_tiles % bias->shape[HEAD];
    item /= key_tiles * bias->shape[HEAD];
    tile.part = item / row_tiles;
    item %= row_tiles;
    if (has_packed_bias(a)) {
        slot_owner owner = find_slot_owner(a, item);
        tile.query = owner.query;
        tile.rows = owner.sequence.q.length - owner.query;
        tile.place.entry = 0;
        tile.place.token = owner.sequence.q.first + owner.query;
        tile.sequences.begin = owner.index;
        tile.sequences.end = owner.index + 1;
    } else {
        int32_t blocks = ceil_div(bias->shape[TOKEN], V_ROWS);
        tile.query = item % blocks * V_ROWS;
        tile.rows = bias->shape[TOKEN] - tile.query;
        tile.place.entry = item / blocks;
        tile.place.token = tile.query;
        tile.sequences = sharers(bias, BATCH, tile.place.entry, 1, a->batch);
    }
    return tile;
}

/* S and dP, for the patch of the thread block's first warp. */
INLINE void multiply_block(const fv_backward *b, shared_state *shared, const patch *at, float *s, float *dp) {
    const fv_attention *a = &b->forward;
    fv_sequence sequence = at->sequence;
    token_rows queries = {sequence.q, {0, sequence.q.length}, at->query, at->head};
    token_rows keys = {sequence.kv, band_union(a, sequence, 0, sequence.q.length - 1), at->key,
                       at->head / a->group};
    NO_UNROLL for (int32_t channel = 0; channel < max_i32(a->dim, a->dim_v); channel += CHANNELS) {
        sync_block();
        copy_tokens(shared->operands.q, &a->q, queries, V_ROWS, channel, CHANNELS);
        copy_tokens(shared->operands.k, &a->k, keys, V_KEYS, channel, CHANNELS);
        copy_tokens(shared->operands.d_out, &b->d_out, queries, V_ROWS, channel, CHANNELS);
        copy_tokens(shared->operands.v, &a->v, keys, V_KEYS, channel, CHANNELS);
        copy_commit();
        COPY_WAIT(0);
        sync_block();
        accumulate(s, 1, V_KEYS, CHANNELS,
                   find_operand(shared->operands.q, PITCH, warp_row(), 0, LEFT, OVER_COLUMNS),
                   find_operand(shared->operands.k, PITCH, 0, 0, RIGHT, OVER_COLUMNS));
        accumulate(dp, 1, V_KEYS, CHANNELS,
                   find_operand(shared->operands.d_out, PITCH, warp_row(), 0, LEFT, OVER_COLUMNS),
                   find_operand(shared->operands.v, PITCH, 0, 0, RIGHT, OVER_COLUMNS));
    }
}

/* Every thread comes to the same result. */
INLINE visit_kind classify_block(const fv_backward_tiled *t, const patch *at) {
    block_sight sight =
        find_sight(t, at->sequence, at->index, at->head / t->problem.forward.group, at->query);
    visit_kind first = classify_visit(sight, t->surveys.keys, at->key, V_KEYS / 2);
    return classify_visit(sight, t->surveys.keys, at->key + V_KEYS / 2, V_KEYS / 2) == first ? first : EDGE;
}

INLINE void add_block(const fv_backward_tiled *t, shared_state *shared, patch at, const float *bias,
                      float *sums) {
    const fv_attention *a = &t->problem.forward;
    visit_kind kind = classify_block(t, &at);
    if (kind == HIDDEN) return;
    const fv_query_block *block = block_of_query(t, at.sequence, at.index, at.head, at.query);
    float s[REGISTERS] = {0}, dp[REGISTERS] = {0}, weights[REGISTERS], minus_lse[2], minus_delta[2];
    FOR_UNROLLED (r, 2) {
        minus_lse[r] = block->terms.minus_lse[term_index(lane_row(warp_row(), r))];
        minus_delta[r] = block->terms.minus_delta[term_index(lane_row(warp_row(), r))];
    }
    multiply_block(&t->problem, shared, &at, s, dp);

    at.query += warp_row();
    FOR_UNROLLED (i, REGISTERS)
        weights[i] = minus_lse[row_of(i)] == -INFINITY ? 0 : bias[i]; /* a dead row's may be NaN */
    add_alibi(weights, V_KEYS, a, &at);
    subtract_lse(weights, V_KEYS, minus_lse, t->lse_unit);
    if (kind == EDGE) replace_unless(weights, V_KEYS, visible_bits(a, &at), -INFINITY);
    weigh_scored(s, weights, V_KEYS, a);
    if (has_dropout(a))
        drop_gradients(dp, V_KEYS, kept_bits(a, &at, V_KEYS, block->dropout + warp_row()), a->dropout.gain);
    FOR_UNROLLED (i, REGISTERS) sums[i] = fmaf(weights[i], dp[i] + term_of(minus_delta, i), sums[i]);
}

/* The parts of a tile take turns among the pairs of a sequence and a head. */
INLINE void sum_tile(const fv_backward_tiled *t, shared_state *shared, const bias_tile *tile,
                     const float *bias, float *sums) {
    const fv_attention *a = &t->problem.forward;
    fv_interval heads = sharers(&a->bias, HEAD, tile->head, 1, a->heads);
    int32_t width = heads.end - heads.begin, pairs = (tile->sequences.end - tile->sequences.begin) * width;
    NO_UNROLL for (int32_t pair = tile->part; pair < pairs; pair += max_i32(t->d_bias.parts, 1)) {
        patch at;
        at.index = tile->sequences.begin + pair / width;
        at.head = heads.begin + pair % width;
        at.sequence = find_sequence(a, at.index);
        fv_interval queries = sharers(&a->bias, TOKEN, tile->query, V_ROWS, at.sequence.q.length);
        fv_interval keys = sharers(&a->bias, CHANNEL, tile->key, V_KEYS, at.sequence.kv.length);
        NO_UNROLL for (at.query = queries.begin; at.query < queries.end; at.query += V_ROWS) {
            NO_UNROLL for (at.key = keys.begin; at.key < keys.end; at.key += V_KEYS)
                add_block(t, shared, at, bias, sums);
        }
    }
}

/* ---- The tile in memory ---- */

/* A thread takes the vec8 from this column, in every PASS_ROWS-th row. */
enum { PASS_ROWS = V_THREADS * VEC8 / V_KEYS };

INLINE int32_t thread_column(void) {
    return thread_index() % (V_KEYS / VEC8) * VEC8;
}

INLINE int32_t thread_row(int32_t pass) {
    return thread_index() / (V_KEYS / VEC8) + pass * PASS_ROWS;
}

INLINE bool is_inside(const fv_view *view, const bias_tile *tile, int32_t pass) {
    return thread_row(pass) < tile->rows && tile->key + thread_column() < view->shape[CHANNEL];
}

INLINE int64_t thread_offset(const fv_view *view, const bias_tile *tile, int32_t pass) {
    return row_offset(view, tile->place.entry, tile->place.token + thread_row(pass), tile->head);
}

/* Whatever shares the tile has the same bias, so it is read once. */
INLINE void load_tile(const fv_view *from, shared_state *shared, const bias_tile *tile, float *bias) {
    enum { PASSES = V_ROWS / PASS_ROWS };
    int type = vec8_type(from);
    raw_vec8 raw[PASSES] = {{{0}}};
    FOR_UNROLLED (pass, PASSES)
        if (is_inside(from, tile, pass))
            fetch_vec8(type, from, thread_offset(from, tile, pass), tile->key + thread_column(), &raw[pass]);
    FOR_UNROLLED (pass, PASSES)
        decode_vec8(type, &raw[pass], &shared->tile[thread_row(pass)][thread_column()]);
    sync_block();
    int32_t row_step = from->shape[TOKEN] > 1, column_step = from->shape[CHANNEL] > 1;
    FOR_UNROLLED (i, REGISTERS)
        bias[i] = shared->tile[lane_row(warp_row(), row_of(i)) * row_step]
                              [(lane_column() + column_of(i)) * column_step];
}

/* The rows or columns that share one of the bias are added up on the way. */
INLINE void store_tile(const fv_backward_tiled *t, shared_state *shared, const bias_tile *tile,
                       const float *sums) {
    const fv_view *bias = &t->problem.forward.bias, *to = &t->d_bias.view;
    sync_block();
    FOR_UNROLLED (i, REGISTERS)
        shared->tile[lane_row(warp_row(), row_of(i))][lane_column() + column_of(i)] = sums[i];
    sync_block();
    int32_t line = thread_index();
    if (bias->shape[CHANNEL] == 1) {
        for (int32_t j = 1; j < V_KEYS && line < V_ROWS; j++) shared->tile[line][0] += shared->tile[line][j];
        sync_block();
    }
    if (bias->shape[TOKEN] == 1) {
        for (int32_t i = 1; i < V_ROWS && line < V_KEYS; i++) shared->tile[0][line] += shared->tile[i][line];
        sync_block();
    }
    bool aligned = has_aligned_vec8s(to);
    NO_UNROLL for (int32_t pass = 0; pass < V_ROWS / PASS_ROWS && is_inside(to, tile, pass); pass++)
        store_wide_vec8(aligned, to, thread_offset(to, tile, pass) + tile->part * t->d_bias.part_stride,
                        tile->key + thread_column(), &shared->tile[thread_row(pass)][thread_column()]);
}

KERNEL(fv_backward_tiled, t) {
    follow_earlier_kernels();
    shared_state *shared = (shared_state *)shared_memory();
    bias_tile tile = find_bias_tile(t, block_index());
    if (tile.rows <= 0) return;
    float bias[REGISTERS], sums[REGISTERS] = {0};
    load_tile(&t->problem.forward.bias, shared, &tile, bias);
    sum_tile(t, shared, &tile, bias, sums);
    store_tile(t, shared, &tile, sums);
}
