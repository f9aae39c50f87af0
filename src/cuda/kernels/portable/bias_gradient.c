/* d_bias on mma.sync, beside the backward kernels of either family, for heads of any size.
 *
 * A thread block takes a tile of d_bias at a time. It computes S and dP once more for every sequence, head
 * and block that share the tile, and sums their dS in registers: so the order is fixed, and no matrix of
 * scores is kept. Where two stages fit, the next channels arrive during the arithmetic, even if they are
 * another tile's. */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/ops/vec8.h"
#include "cuda/kernels/portable/backward/bias_visits.h"
#include "cuda/kernels/portable/backward/matrices.h"

enum {
    CHANNELS = 128 / ELEMENT_BYTES, /* in a stage */
    PITCH = PITCH_OF(CHANNELS),
    ROW_WARPS = V_ROWS / 16,
    WARP_KEYS = V_KEYS * ROW_WARPS * 32 / V_THREADS,
    REGISTERS = WARP_KEYS / 2
};

typedef union __attribute__((aligned(16))) {
    struct {
        uint8_t q[V_ROWS * PITCH], d_out[V_ROWS * PITCH], k[V_KEYS * PITCH], v[V_KEYS * PITCH];
    } operands;
    float sums[V_ROWS][V_KEYS + 4]; /* a finished tile, on its way out */
} stage;

enum { STAGES = (size_t)V_SHARED_KB * 1024 > 2 * sizeof(stage) ? 2 : 1 };

typedef struct {
    stage stages[STAGES];
    visit visits[32];
    int32_t count; /* of visits */
} shared_state;

static_assert(V_ROWS == QUERY_BLOCK && WARP_KEYS % 32 == 0, "a warp takes a patch");
static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");

typedef struct {
    float sums[REGISTERS], bias[REGISTERS]; /* the bias as fetch_bias leaves it */
    bool has_bias;
    uint32_t turn; /* of the stages */
    const fv_backward_tiled *t;
    shared_state *s;
} warp_state;

INLINE int32_t warp_row(void) {
    return (int32_t)((uint32_t)thread_index() / 32 % ROW_WARPS * 16);
}

INLINE int32_t warp_key(void) {
    return (int32_t)((uint32_t)thread_index() / 32 / ROW_WARPS * WARP_KEYS);
}

INLINE stage *find_stage(const warp_state *w, uint32_t turn) {
    return &w->s->stages[turn % STAGES];
}

/* ---- S and dP ---- */

INLINE void copy_stage(const fv_backward *b, const visit *from, int32_t channel, stage *to) {
    if (from->kind == HIDDEN) return;
    const fv_attention *a = &b->forward;
    fv_interval queries = {0, from->queries}, keys = from->live_keys;
    copy_rows(to->operands.q, &a->q, source_at(&a->q, from->q, queries, channel), V_ROWS, CHANNELS);
    copy_rows(to->operands.k, &a->k, source_at(&a->k, from->k, keys, channel), V_KEYS, CHANNELS);
    copy_rows(to->operands.d_out, &b->d_out, source_at(&b->d_out, from->d_out, queries, channel), V_ROWS,
              CHANNELS);
    copy_rows(to->operands.v, &a->v, source_at(&a->v, from->v, keys, channel), V_KEYS, CHANNELS);
}

INLINE void multiply_stage(const stage *from, float *s, float *dp) {
    multiply(s, 1, WARP_KEYS, CHANNELS,
             find_operand(from->operands.q, PITCH, warp_row(), 0, LEFT, OVER_COLUMNS),
             find_operand(from->operands.k, PITCH, warp_key(), 0, RIGHT, OVER_COLUMNS));
    multiply(dp, 1, WARP_KEYS, CHANNELS,
             find_operand(from->operands.d_out, PITCH, warp_row(), 0, LEFT, OVER_COLUMNS),
             find_operand(from->operands.v, PITCH, warp_key(), 0, RIGHT, OVER_COLUMNS));
}

/* A hidden visit only passes the copies on. `end` is that of the list. */
INLINE void multiply_visit(warp_state *w, const visit *v, const visit *end, float *s, float *dp) {
    const fv_backward *b = &w->t->problem;
    int32_t channels = max_i32(b->forward.dim, b->forward.dim_v);
    NO_UNROLL for (int32_t channel = 0; channel < channels; channel += CHANNELS) {
        stage *current = find_stage(w, ++w->turn);
        if (STAGES == 1) {
            sync_block();
            copy_stage(b, v, channel, current);
        }
        copy_commit();
        COPY_WAIT(0);
        sync_block();
        bool is_last = channel + CHANNELS >= channels;
        if (STAGES > 1 && v + is_last < end)
            copy_stage(b, v + is_last, is_last ? 0 : channel + CHANNELS, find_stage(w, w->turn + 1));
        if (v->kind != HIDDEN) multiply_stage(current, s, dp);
    }
}

/* ---- dS ---- */

/* Whatever shares the tile has the same bias, so it is read once, as if its rows were a sequence. */
INLINE void fetch_tile(warp_state *w, const bias_tile *tile) {
    patch at = {{tile->rows, {0, 0, 0}}, 0, tile->head, warp_row(), tile->key + warp_key()};
    fetch_bias(w->bias, WARP_KEYS, &w->t->problem.forward, &at);
    w->has_bias = true;
}

INLINE void add_visit(warp_state *w, const visit *v, const visit *end) {
    const fv_attention *a = &w->t->problem.forward;
    const fv_query_block *block = &w->t->blocks[v->block];
    float s[REGISTERS] = {0}, dp[REGISTERS] = {0}, weights[REGISTERS], minus_lse[2], minus_delta[2];
    if (v->kind != HIDDEN && !w->has_bias) fetch_tile(w, &v->tile);
    FOR_UNROLLED (r, 2) {
        minus_lse[r] = block->terms.minus_lse[term_index(lane_row(warp_row(), r))];
        minus_delta[r] = block->terms.minus_delta[term_index(lane_row(warp_row(), r))];
    }
    multiply_visit(w, v, end, s, dp);
    if (v->kind == HIDDEN) return;

    patch at = v->at;
    at.query += warp_row();
    at.key += warp_key();
    FOR_UNROLLED (i, REGISTERS) weights[i] = w->bias[i];
    decode_addends(weights, WARP_KEYS, a, &at);
    subtract_lse(weights, WARP_KEYS, minus_lse, w->t->lse_unit);
    if (v->kind == EDGE) replace_unless(weights, WARP_KEYS, visible_bits(a, &at), -INFINITY);
    weigh_scored(s, weights, WARP_KEYS, a);
    if (has_dropout(a))
        drop_gradients(dp, WARP_KEYS, kept_bits(a, &at, WARP_KEYS, block->dropout + warp_row()),
                       a->dropout.gain);
    if (follows_lists(a)) {
        FOR_UNROLLED (i, REGISTERS) weights[i] *= v->times;
    }
    FOR_UNROLLED (i, REGISTERS)
        if (term_of(minus_lse, i) != -INFINITY) /* the bias of a row past the sequence's end may be NaN */
            w->sums[i] = fmaf(weights[i], dp[i] + term_of(minus_delta, i), w->sums[i]);
}

/* ---- d_bias ---- */

/* Adds up the columns, or the rows, that share one of the bias. */
INLINE void fold_tile(const fv_view *bias, stage *tile) {
    int32_t line = thread_index();
    if (bias->shape[CHANNEL] == 1) {
        NO_UNROLL for (int32_t j = 1; j < V_KEYS && line < V_ROWS; j++) tile->sums[line][0] +=
            tile->sums[line][j];
        sync_block();
    }
    if (bias->shape[TOKEN] == 1) {
        NO_UNROLL for (int32_t i = 1; i < V_ROWS && line < V_KEYS; i++) tile->sums[0][line] +=
            tile->sums[i][line];
        sync_block();
    }
}

/* Passes through the stage that was multiplied last, so that a thread stores whole vec8s. */
INLINE void store_tile(const warp_state *w, const bias_tile *tile) {
    enum { ROW_THREADS = V_KEYS / VEC8 };
    const fv_target *to = &w->t->d_bias;
    stage *spare = find_stage(w, w->turn);
    sync_block();
    FOR_UNROLLED (i, REGISTERS)
        spare->sums[lane_row(warp_row(), row_of(i))][warp_key() + lane_column() + column_of(i)] = w->sums[i];
    sync_block();
    fold_tile(&w->t->problem.forward.bias, spare);

    bool aligned = has_aligned_vec8s(&to->view);
    int32_t column = thread_index() % ROW_THREADS * VEC8, rows = min_i32(tile->rows.length, V_ROWS);
    if (tile->key + column >= to->view.shape[CHANNEL]) return;
    int64_t first =
        row_offset(&to->view, tile->rows.entry, tile->rows.first, tile->head) + tile->part * to->part_stride;
    NO_UNROLL for (int32_t row = thread_index() / ROW_THREADS; row < rows; row += V_THREADS / ROW_THREADS)
        store_wide_vec8(aligned, &to->view, first + row * to->view.stride[TOKEN], tile->key + column,
                        &spare->sums[row][column]);
}

INLINE void run_visits(warp_state *w) {
    const visit *first = w->s->visits, *end = first + w->s->count;
    if (STAGES > 1 && first < end) copy_stage(&w->t->problem, first, 0, find_stage(w, w->turn + 1));
    NO_UNROLL for (const visit *v = first; v < end; v++) {
        add_visit(w, v, end);
        if (!v->ends_tile) continue;
        store_tile(w, &v->tile);
        clear_sums(w->sums, REGISTERS);
        w->has_bias = false;
    }
}

KERNEL(fv_backward_tiled, t) {
    follow_earlier_kernels();
    warp_state w = {{0}, {0}, false, 0, t, (shared_state *)shared_memory()};
    int64_t candidates = count_candidates(t);
    NO_UNROLL for (int64_t first = 0; first < candidates; first += 32) {
        if (thread_index() < 32) {
            int32_t count = list_visits(t, first, candidates, w.s->visits);
            if (thread_index() == 0) w.s->count = count;
        }
        sync_block();
        run_visits(&w);
        sync_block();
    }
}
