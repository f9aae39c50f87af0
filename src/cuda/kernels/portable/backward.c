/* The backward pass on mma.sync, for every architecture from Turing on.
 *
 * A thread block holds a tile of K and V, with dK and dV in registers, and walks over the queries that see
 * it. For each slab of them it computes
 *
 *     S' = K Q'    dP' = V dO'    dV += P' dO    dK += dS' Q    dQ = dS K
 *
 * and the next slab's Q and dO arrive during the last product. The tiles add to a block's dQ in a fixed
 * order, each when a counter says that its turn has come; see tile/backward/walk.h for why that cannot
 * deadlock. */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/portable/backward/jobs.h"
#include "cuda/tile/backward/gradients.h"
#include "cuda/tile/backward/weights.h"
#include "ptx/counter.h"
#include "ptx/sums.h"

enum { NO_BLOCK = -1, WAITING_THREAD = 32, STRIP_WORDS = PATCH / SLICE * 4 };

typedef struct {
    float dk[V_STRIPS * K_COLUMNS / 2], dv[V_STRIPS * V_COLUMNS / 2];
    const fv_backward_tiled *t;
    shared_state *s;
    const job *job;
    int32_t warp;
    int32_t key, share;  /* its first in the tile, and its place among the warps that hold the same */
    int32_t unannounced; /* the block whose dQ was added to last, until its counter says so */
} warp_state;

/* ---- Copies ---- */

INLINE void copy_keys(const warp_state *w) {
    const fv_attention *a = &w->t->problem.forward;
    const backward_tile *tile = &w->job->tile;
    token_rows rows = {tile->sequence.kv, readable_keys(a, tile), tile->first, tile->kv_head};
    copy_tokens(w->s->k, &a->k, rows, V_KEYS, 0, V_DIM);
    copy_tokens(w->s->v, &a->v, rows, V_KEYS, 0, V_DIM_V);
}

typedef struct {
    row_source q, d_out;
    const uint8_t *block;
} slab_source;

/* Slabs are numbered through the job. */
INLINE slab_source find_slab(const warp_state *w, uint32_t slab) {
    const fv_backward *b = &w->t->problem;
    const step *at = &w->job->steps[slab / SLABS];
    fv_span span = w->job->tile.sequence.q;
    token_rows rows = {span, {0, span.length}, at->query + (int32_t)(slab % SLABS) * SLAB, at->head};
    slab_source found = {find_source(&b->forward.q, rows, 0), find_source(&b->d_out, rows, 0),
                         (const uint8_t *)&w->t->blocks[at->block]};
    return found;
}

INLINE void copy_slab(const warp_state *w, const slab_source *from) {
    const fv_backward *b = &w->t->problem;
    shared_state *to = w->s;
    copy_rows(to->q, &b->forward.q, from->q, SLAB, V_DIM);
    copy_rows(to->d_out, &b->d_out, from->d_out, SLAB, V_DIM_V);
    int32_t byte = 16 * thread_index();
    bool drops = V_SCORED && has_dropout(&b->forward);
    if (byte < (int32_t)(sizeof to->terms + (drops ? sizeof to->dropout : 0)))
        copy_async_16(shared_address(&to->terms) + byte, from->block + byte, true);
}

/* ---- P and dS ---- */

/* Those of the lane's columns in a patch from `query` of the block. */
INLINE void load_terms(float *terms, const float *all, int32_t query) {
    FOR_UNROLLED (n, PATCH / 16) {
        uint32_t words[4];
        load_shared_128(words, shared_address(all + query + 16 * n + lane_index() % 4 * 4));
        FOR_UNROLLED (i, 4) terms[4 * n + i] = bits_float(words[i]);
    }
}

INLINE patch find_patch(const warp_state *w, const step *at, int32_t query, int strip) {
    const backward_tile *tile = &w->job->tile;
    patch found = {tile->sequence, tile->index, at->head, at->query + query,
                   tile->first + w->key + 16 * strip};
    return found;
}

/* visible_bits for a patch of an edge. */
INLINE uint32_t find_visible(const warp_state *w, const step *at, const patch *where) {
    uint32_t visible = visible_bits(&w->t->problem.forward, where);
    return V_KEYS <= HALF_KEYS || at->halves >> (uint32_t)w->key / HALF_KEYS & 1 ? visible : 0;
}

/* Whether the problem asks for more than a scale. In fp32 the shorter way would be less accurate. */
INLINE bool has_scores(const fv_attention *a) {
    return IS_F32 || a->features & SCORE_FEATURES;
}

/* Turns a strip of S into P after dropout, and one of dP into dS. `weights` is from fetch_bias. */
INLINE void weigh_with_options(const warp_state *w, float *s, float *dp, float *weights, const step *at,
                               int32_t query, int strip) {
    const fv_attention *a = &w->t->problem.forward;
    patch where = find_patch(w, at, query, strip);
    uint32_t visible = at->is_edge ? find_visible(w, at, &where) : 0;
    float terms[PATCH / 4];
    load_terms(terms, w->s->terms.minus_lse, query);
    if (has_scores(a)) {
        decode_addends(weights, PATCH, a, &where);
        subtract_lse(weights, PATCH, terms, w->t->lse_unit);
        if (at->is_edge) replace_unless(weights, PATCH, visible, -INFINITY);
        weigh_scored(s, weights, PATCH, a);
    } else {
        if (at->is_edge) replace_unless(s, PATCH, visible, -INFINITY);
        FOR_UNROLLED (i, PATCH / 4) terms[i] *= w->t->lse_unit * LOG2_E;
        FOR_UNROLLED (i, PATCH / 2)
            weights[i] = s[i] = fast_exp2(fmaf(s[i], a->scale * LOG2_E, term_of(terms, i)));
    }
    if (has_dropout(a)) {
        uint32_t kept = kept_bits(a, &where, PATCH, w->s->dropout + query);
        replace_unless(weights, PATCH, kept, 0);
        drop_gradients(dp, PATCH, kept, a->dropout.gain);
    }
    load_terms(terms, w->s->terms.minus_delta, query);
    FOR_UNROLLED (i, PATCH / 2) {
        dp[i] = s[i] * (dp[i] + term_of(terms, i));
        s[i] = weights[i];
    }
}

/* Adds K Q' to `s`, and V dO' to `dp`, for the patch from `row` of the slab. */
INLINE void multiply_keys(const warp_state *w, float *s, int32_t row) {
    multiply(s, V_STRIPS, PATCH, V_DIM, find_operand(w->s->k, K_PITCH, w->key, 0, LEFT, OVER_COLUMNS),
             find_operand(w->s->q, K_PITCH, row, 0, RIGHT, OVER_COLUMNS));
}

INLINE void multiply_values(const warp_state *w, float *dp, int32_t row) {
    multiply(dp, V_STRIPS, PATCH, V_DIM_V, find_operand(w->s->v, V_PITCH, w->key, 0, LEFT, OVER_COLUMNS),
             find_operand(w->s->d_out, V_PITCH, row, 0, RIGHT, OVER_COLUMNS));
}

/* Each of these two turns zeros in `p` and `ds` into P and dS, for the patch from `row` of the slab, which is
 * `query` of the block. */
INLINE void weigh_scored_patch(const warp_state *w, float *p, float *ds, const step *at, int32_t row,
                               int32_t query) {
    float bias[V_STRIPS][PATCH / 2];
    FOR_UNROLLED (strip, V_STRIPS) {
        patch where = find_patch(w, at, query, strip);
        fetch_bias(bias[strip], PATCH, &w->t->problem.forward, &where);
    }
    multiply_keys(w, p, row);
    multiply_values(w, ds, row);
    FOR_UNROLLED (strip, V_STRIPS)
        weigh_with_options(w, p + strip * PATCH / 2, ds + strip * PATCH / 2, bias[strip], at, query, strip);
}

/* No branch follows the mask, so that the exponentials can overlap the product that gives dP. */
INLINE void weigh_basic_patch(const warp_state *w, float *p, float *ds, const step *at, int32_t row,
                              int32_t query) {
    const fv_attention *a = &w->t->problem.forward;
    float terms[PATCH / 4];
    multiply_keys(w, p, row);
    if (RARELY(at->is_edge)) {
        FOR_UNROLLED (strip, V_STRIPS) {
            patch where = find_patch(w, at, query, strip);
            replace_unless(p + strip * PATCH / 2, PATCH, find_visible(w, at, &where), -INFINITY);
        }
    }
    load_terms(terms, w->s->terms.minus_delta, query);
    FOR_UNROLLED (i, V_STRIPS * PATCH / 2) ds[i] = term_of(terms, i % (PATCH / 2));
    load_terms(terms, w->s->terms.minus_lse, query);
    multiply_values(w, ds, row);
    FOR_UNROLLED (i, V_STRIPS * PATCH / 2) {
        p[i] = fast_exp2(fmaf(p[i], a->scale * LOG2_E, term_of(terms, i % (PATCH / 2))));
        ds[i] *= p[i];
    }
}

/* P and dS as left operands. */
INLINE void weigh_patch(const warp_state *w, uint32_t *p_words, uint32_t *ds_words, const step *at,
                        int32_t row, int32_t query) {
    float p[V_STRIPS * PATCH / 2] = {0}, ds[V_STRIPS * PATCH / 2] = {0};
    if (V_SCORED)
        weigh_scored_patch(w, p, ds, at, row, query);
    else
        weigh_basic_patch(w, p, ds, at, row, query);
    pack_strip(p_words, p, V_STRIPS * PATCH);
    pack_strip(ds_words, ds, V_STRIPS * PATCH);
}

/* ---- dK and dV ---- */

/* Over `count` queries from `row` of the slab. */
INLINE void add_to_values(warp_state *w, operand p, int32_t row, int count) {
    multiply(w->dv, V_STRIPS, V_COLUMNS, count, p,
             find_operand(w->s->d_out, V_PITCH, row, w->share * V_COLUMNS, RIGHT, OVER_ROWS));
}

INLINE void add_to_keys(warp_state *w, operand ds, int32_t row, int count) {
    multiply(w->dk, V_STRIPS, K_COLUMNS, count, ds,
             find_operand(w->s->q, K_PITCH, row, w->share * K_COLUMNS, RIGHT, OVER_ROWS));
}

/* For the slab from query `first` of its block. Leaves dS in shared memory, and P too if warps share it.
 * Otherwise both go to dV and dK at once, from registers. */
INLINE void weigh_slab(warp_state *w, const step *at, int32_t first) {
    shared_state *s = w->s;
    NO_UNROLL for (int32_t i = 0; i < SLAB; i += SHARING_WARPS * PATCH) {
        int32_t row = i + w->share * PATCH;
        if (SHARING_WARPS * PATCH > SLAB && row >= SLAB) break;
        uint32_t p[V_STRIPS * STRIP_WORDS], ds[V_STRIPS * STRIP_WORDS];
        weigh_patch(w, p, ds, at, row, first + row);
        FOR_UNROLLED (strip, V_STRIPS) {
            if (SHARES_P)
                store_strip(s->p, P_PITCH, w->key + 16 * strip, row, p + strip * STRIP_WORDS, PATCH);
            store_strip(s->ds, P_PITCH, w->key + 16 * strip, row, ds + strip * STRIP_WORDS, PATCH);
        }
        if (SHARES_P) continue;
        add_to_values(w, register_operand(p), row, PATCH);
        add_to_keys(w, register_operand(ds), row, PATCH);
    }
}

INLINE void store_keys(warp_state *w, const job *done) {
    const fv_attention *a = &w->t->problem.forward;
    const backward_tile *tile = &done->tile;
    FOR_UNROLLED (strip, V_STRIPS) {
        gradient_rows rows = {tile->sequence.kv, tile->first + w->key + 16 * strip, tile->kv_head, tile->part,
                              w->share * K_COLUMNS};
        store_gradient(&w->t->dk, rows, w->dk + strip * K_COLUMNS / 2, K_COLUMNS, V_Q_TYPE, a->scale,
                       done->adds);
        rows.column = w->share * V_COLUMNS;
        store_gradient(&w->t->dv, rows, w->dv + strip * V_COLUMNS / 2, V_COLUMNS, V_Q_TYPE, a->dropout.gain,
                       done->adds);
    }
}

INLINE void clear_keys(warp_state *w) {
    clear_sums(w->dk, V_STRIPS * K_COLUMNS / 2);
    clear_sums(w->dv, V_STRIPS * V_COLUMNS / 2);
}

/* ---- dQ ---- */

/* Every thread's additions precede the latest barrier. */
INLINE void announce_dq(warp_state *w) {
    if (thread_index() == 0 && w->unannounced != NO_BLOCK) raise_counter(&w->t->blocks[w->unannounced].added);
    w->unannounced = NO_BLOCK;
}

/* The turn has nearly always come long before it is needed, and an early look at the counter costs no wait.
 */
INLINE uint32_t peek_at_turn(const warp_state *w, const step *at) {
    return thread_index() == WAITING_THREAD ? load_from_l2(&w->t->blocks[at->block].added) : 0;
}

/* Comes before a barrier. */
INLINE void await_turn(const warp_state *w, const step *at, uint32_t peeked) {
    if (RARELY(thread_index() == WAITING_THREAD && peeked != at->turn))
        await_counter(&w->t->blocks[at->block].added, at->turn);
}

/* The first tile starts the sums, those between add to them, and the last writes dQ. Each thread has the same
 * sums in every tile, so they are in the order of its registers. */
INLINE void add_to_queries(const warp_state *w, step at, int32_t first) {
    enum {
        COUNT = DQ_STRIPS * DQ_GROUP / 2,
        PIECES = COUNT / SUM_WIDTH,
        PIECE_STRIDE = V_THREADS * SUM_WIDTH
    };
    const fv_backward_tiled *t = w->t;
    int32_t row = (w->warp & (DQ_ROW_WARPS - 1)) * 16 * DQ_STRIPS;
    NO_UNROLL for (int32_t group = 0; group < DQ_COLUMNS / DQ_GROUP; group++) {
        int32_t column = (int32_t)((uint32_t)w->warp / DQ_ROW_WARPS) * DQ_COLUMNS + group * DQ_GROUP;
        float *sums = t->dq_sums + ((int64_t)at.block * V_ROWS + first) * V_DIM +
                      (group * COUNT * V_THREADS + thread_index() * SUM_WIDTH);
        float dq[COUNT] = {0};
        if (at.is_last && at.turn) {
            FOR_UNROLLED (i, PIECES) load_sums(dq + i * SUM_WIDTH, sums + i * PIECE_STRIDE);
        }
        multiply(dq, DQ_STRIPS, DQ_GROUP, V_KEYS, find_operand(w->s->ds, P_PITCH, 0, row, LEFT, OVER_ROWS),
                 find_operand(w->s->k, K_PITCH, 0, column, RIGHT, OVER_ROWS));
        if (RARELY(at.is_last)) {
            FOR_UNROLLED (strip, DQ_STRIPS) {
                gradient_rows rows = {w->job->tile.sequence.q, at.query + first + row + 16 * strip, at.head,
                                      0, column};
                store_gradient(&t->dq, rows, dq + strip * DQ_GROUP / 2, DQ_GROUP, V_Q_TYPE,
                               t->problem.forward.scale, false);
            }
        } else if (at.turn) {
            FOR_UNROLLED (i, PIECES) add_to_sums(sums + i * PIECE_STRIDE, dq + i * SUM_WIDTH);
        } else {
            FOR_UNROLLED (i, PIECES) start_sums(sums + i * PIECE_STRIDE, dq + i * SUM_WIDTH);
        }
    }
}

/* ---- Jobs ---- */

INLINE void run_job(warp_state *w, uint32_t slabs) {
    bool wants_dq = w->t->dq_sums != NULL;
    NO_UNROLL for (uint32_t slab = 0; slab < slabs; slab++) {
        const step *at = &w->job->steps[slab / SLABS];
        int32_t first = (int32_t)(slab % SLABS) * SLAB;
        copy_commit();
        COPY_WAIT(0);
        sync_block();
        announce_dq(w);
        uint32_t peeked = peek_at_turn(w, at);
        weigh_slab(w, at, first);
        if (SHARES_P) sync_block();

        /* Worked out ahead of the barrier, after which the tensor cores would wait for it. */
        bool more = slab + 1 < slabs;
        slab_source next = find_slab(w, slab + more);
        step current = *at;
        if (SHARES_P) {
            add_to_values(w, find_operand(w->s->p, P_PITCH, w->key, 0, LEFT, OVER_COLUMNS), 0, SLAB);
            add_to_keys(w, find_operand(w->s->ds, P_PITCH, w->key, 0, LEFT, OVER_COLUMNS), 0, SLAB);
        }
        if (wants_dq && first == 0) await_turn(w, &current, peeked);
        sync_block();
        if (more) copy_slab(w, &next);
        if (!wants_dq) continue;
        add_to_queries(w, current, first);
        if (first == V_ROWS - SLAB && !current.is_last) w->unannounced = current.block;
    }
}

KERNEL(fv_backward_tiled, t) {
    follow_earlier_kernels();
    warp_state state, *w = &state;
    w->t = t;
    w->s = (shared_state *)shared_memory();
    w->warp = shuffle(thread_index() / 32, 0);
    w->key = (int32_t)((uint32_t)w->warp / SHARING_WARPS) * 16 * V_STRIPS;
    w->share = w->warp & (SHARING_WARPS - 1);
    w->unannounced = NO_BLOCK;
    clear_keys(w);

    for (uint32_t number = 0;; number++) {
        job *next = &w->s->jobs[number & 1], *done = &w->s->jobs[~number & 1];
        if (w->warp == WARPS - 1) post_job(t, number ? done : NULL, next);
        sync_block();
        w->job = next;
        int32_t count = shuffle(next->count, 0);
        if (count > 0 && next->starts) copy_keys(w);
        if (count > 0) {
            slab_source first = find_slab(w, 0);
            copy_slab(w, &first);
        }
        announce_dq(w);
        if (number && shuffle(done->stores, 0)) { /* while those copies are under way */
            store_keys(w, done);
            clear_keys(w);
        }
        if (count == NO_WORK) return;
        if (count == 0) sync_block(); /* as run_job does, before `done` is overwritten */
        run_job(w, (uint32_t)count * SLABS);
    }
}
