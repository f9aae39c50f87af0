/* dQ, dK and dV in plain fp32 arithmetic, for every size, layout and option.
 *
 * A warp takes one row of dQ, or one of dK and dV, and the keys or queries that it meets 32 at a time: first
 * each lane takes one of those, then each lane adds up some channels of their rows. Rows never meet, so the
 * order of every sum is fixed. */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/plain/pairs.h"

enum { LANES = 32, WARPS = V_THREADS / LANES };

/* A warp's shared memory: [0] for dQ or dK, and [1] for dV. Each lane has every 32nd of `sums` to itself. */
typedef struct {
    float sums[2][MAX_DIM], factors[2][LANES];
} scratch;

static_assert(WARPS * sizeof(scratch) <= V_SHARED_KB * 1024, "every warp's scratch fits");
static_assert(V_DIM == MAX_DIM && V_DIM_V == MAX_DIM, "every head fits");

/* Adds those of the 32 tokens from the one at `first` whose bit is set in `visible`. */
INLINE void add_rows(float *sums, const float *factors, const fv_view *view, int64_t first,
                     uint32_t visible) {
    NO_UNROLL for (int32_t channel = lane_index(); channel < view->shape[CHANNEL]; channel += LANES) {
        float sum = 0;
        for (int32_t i = 0; i < LANES; i++)
            if (visible >> i & 1)
                sum = fmaf(factors[i], load_channel(view, first + i * view->stride[TOKEN], channel), sum);
        sums[channel] += sum;
    }
}

/* Adds the `count` pairs from `first` on, which differ in their query or else in their key. */
INLINE void add_pairs(const fv_backward_tiled *t, scratch *s, pair first, int32_t count, bool of_key) {
    const fv_attention *a = &t->problem.forward;
    pair own = first;
    own.query += of_key ? lane_index() : 0;
    own.key += of_key ? 0 : lane_index();
    pair_gradients g = {false, 0, 0, 0};
    if (lane_index() < count) g = differentiate(t, &own);
    s->factors[0][lane_index()] = g.d_product;
    s->factors[1][lane_index()] = g.weight;
    uint32_t visible = ballot(g.visible);
    sync_warp();
    NO_UNROLL for (int32_t i = 0; visible && i <= of_key; i++) {
        const fv_view *view = i ? &t->problem.d_out : of_key ? &a->q : &a->k;
        add_rows(s->sums[i], s->factors[i], view,
                 of_key ? query_offset(view, &first) : key_offset(a, view, &first), visible);
    }
    sync_warp();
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
    int32_t head = (int32_t)(index % view->shape[HEAD]), heads = of_key ? a->group : 1;
    fv_owner owner = find_owner(view, of_key ? &a->kv_seqs : &a->q_seqs, a->batch, index / view->shape[HEAD]);
    if (owner.token < 0) return;
    for (int32_t c = lane_index(); c < max_i32(a->dim, a->dim_v); c += LANES)
        s->sums[0][c] = s->sums[1][c] = 0;

    fv_sequence sequence = find_sequence(a, owner.sequence);
    fv_interval met =
        of_key ? band_queries(a, sequence, owner.token, owner.token) : visible_keys(a, sequence, owner.token);
    NO_UNROLL for (int32_t h = head * heads; h < (head + 1) * heads; h++) {
        NO_UNROLL for (int32_t other = met.begin; other < met.end; other += LANES) {
            pair first = {sequence, owner.sequence, h, of_key ? other : owner.token,
                          of_key ? owner.token : other};
            add_pairs(t, s, first, met.end - other, of_key);
        }
    }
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
