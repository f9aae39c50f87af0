/* dQ, dK and dV in plain fp32 arithmetic, for every size, layout and option.
 *
 * A warp takes one row of dQ, or one of dK and dV, and the keys or queries that it meets 32 at a time: first
 * each lane takes one of those, then each lane adds up some channels of their rows. Rows never meet, so the
 * order of every sum is fixed. */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/plain/keys.h"
#include "cuda/kernels/plain/pairs.h"

enum { WARPS = V_THREADS / LANES };

/* A warp's shared memory: [0] for dQ or dK, and [1] for dV. Each lane has every 32nd of `sums` to itself. */
typedef struct {
    float sums[2][MAX_DIM], factors[2][LANES];
    int32_t tokens[LANES];
} scratch;

static_assert(WARPS * sizeof(scratch) <= V_SHARED_KB * 1024, "every warp's scratch fits");
static_assert(V_DIM == MAX_DIM && V_DIM_V == MAX_DIM, "every head fits");

/* Adds the rows at `first` plus each of `tokens` whose bit is set in `visible`. */
INLINE void add_rows(float *sums, const float *factors, const int32_t *tokens, const fv_view *view,
                     int64_t first, uint32_t visible) {
    NO_UNROLL for (int32_t channel = lane_index(); channel < view->shape[CHANNEL]; channel += LANES) {
        float sum = 0;
        for (int32_t i = 0; i < LANES; i++)
            if (visible >> i & 1)
                sum = fmaf(factors[i], load_channel(view, first + tokens[i] * view->stride[TOKEN], channel),
                           sum);
        sums[channel] += sum;
    }
}

/* Adds each lane's pair `times` times. The pairs share their key if `of_key`, and otherwise their query. */
INLINE void add_pairs(const fv_backward_tiled *t, scratch *s, pair own, int32_t times, bool of_key) {
    const fv_attention *a = &t->problem.forward;
    pair_gradients g = differentiate(t, &own, times);
    s->factors[0][lane_index()] = g.d_product;
    s->factors[1][lane_index()] = g.weight;
    s->tokens[lane_index()] = of_key ? own.query : own.key;
    uint32_t visible = ballot(g.visible);
    sync_warp();
    pair origin = {own.sequence, own.index, own.head, 0, 0};
    NO_UNROLL for (int32_t i = 0; visible && i <= of_key; i++) {
        const fv_view *view = i ? &t->problem.d_out : of_key ? &a->q : &a->k;
        add_rows(s->sums[i], s->factors[i], s->tokens, view,
                 of_key ? query_offset(view, &origin) : key_offset(a, view, &origin), visible);
    }
    sync_warp();
}

/* For each lane's query, from at.query on and below `end`, how often its list names at.key. The whole warp
 * searches one list after another. */
INLINE int32_t search_lists(const fv_attention *a, pair at, int32_t end) {
    int32_t own = at.query + lane_index(), block = a->lists.query_block, entry = at.key / a->lists.key_block;
    int32_t times = 0;
    NO_UNROLL for (int32_t first = at.query - at.query % block; first < end; first += block) {
        fv_list list = find_list(a, at.index, at.sequence, first, at.head);
        int32_t found = 0;
        for (int32_t i = lane_index(); i < list.count; i += LANES) found += list.entries[i] == entry;
        FOR_UNROLLED (i, 5) found += (int32_t)shuffle_xor((uint32_t)found, 1 << i);
        if (own >= first && own < end) times = found;
    }
    return times;
}

/* A step's pairs. `at` has the query and head, or the key and the first head of its group. */
INLINE void add_step(const fv_backward_tiled *t, scratch *s, pair at, const key_walk *walk, int32_t first,
                     bool of_key) {
    const fv_attention *a = &t->problem.forward;
    int32_t end = min_i32(first + LANES, walk->positions.end), heads = of_key ? a->group : 1;
    pair own = at;
    if (of_key) {
        at.query = first;
        own.query = first + lane_index();
    } else {
        own.key = key_at(a, walk, first + lane_index());
    }
    int32_t times = of_key ? own.query < end : own.key >= 0;
    NO_UNROLL for (int32_t h = 0; h < heads; h++, at.head++, own.head++) {
        if (of_key && has_lists(a) && h % a->lists.heads_per_list == 0) times = search_lists(a, at, end);
        add_pairs(t, s, own, times, of_key);
    }
}

INLINE void store_row(const fv_view *to, fv_place place, int32_t head, const float *sums, float factor) {
    NO_UNROLL for (int32_t c = lane_index(); c < to->shape[CHANNEL]; c += LANES)
        store_channel(to, head_offset(to, place, head), c, sums[c] * factor);
}

/* Row `index` of K or of Q. The finish kernel clears the padding. */
INLINE void run_row(const fv_backward_tiled *t, scratch *s, int64_t index, bool of_key) {
    const fv_backward *b = &t->problem;
    const fv_attention *a = &b->forward;
    const fv_view *view = of_key ? &a->k : &a->q;
    int32_t head = (int32_t)(index % view->shape[HEAD]);
    fv_owner owner = find_owner(view, of_key ? &a->kv_seqs : &a->q_seqs, a->batch, index / view->shape[HEAD]);
    if (owner.token < 0) return;
    for (int32_t c = lane_index(); c < max_i32(a->dim, a->dim_v); c += LANES)
        s->sums[0][c] = s->sums[1][c] = 0;

    fv_sequence sequence = find_sequence(a, owner.sequence);
    pair at = {sequence, owner.sequence, of_key ? head * a->group : head, owner.token, owner.token};
    key_walk walk = {
        {0, 0}, {NULL, 0}, {0, 0}}; /* for a key, only its positions count, and they are queries */
    if (of_key)
        walk.positions = band_queries(a, sequence, owner.token, owner.token);
    else
        walk = begin_keys(a, owner.sequence, sequence, owner.token, head);
    NO_UNROLL for (int32_t first = walk.positions.begin; first < walk.positions.end; first += LANES)
        add_step(t, s, at, &walk, first, of_key);
    store_row(of_key ? &b->dk : &b->dq, owner.place, head, s->sums[0], a->scale);
    if (of_key) store_row(&b->dv, owner.place, head, s->sums[1], 1);
}

KERNEL(fv_backward_tiled, t) {
    follow_earlier_kernels();
    const fv_backward *b = &t->problem;
    const fv_attention *a = &b->forward;
    if (!a->batch) return;
    int32_t warp = thread_index() / LANES;
    int64_t key_rows = b->dk.dtype || b->dv.dtype ? count_rows(&a->k) * a->kv_heads : 0;
    int64_t rows = key_rows + count_rows(&b->dq) * a->heads;
    NO_UNROLL for (int64_t i = (int64_t)block_index() * WARPS + warp; i < rows;
                   i += (int64_t)block_count() * WARPS)
        run_row(t, (scratch *)shared_memory() + warp, i < key_rows ? i : i - key_rows, i < key_rows);
}
