/* Runs ahead of the backward pass's matrix kernels: writes each fv_query_block, and resets the claims. A
 * thread block takes one, and a quad of lanes one query. The blocks that are needed first come last, so that
 * their rows of d_out are still in L2.
 *
 * With block lists, the first thread blocks make the inversions. That is a long chain of short steps, which
 * the others' work hides. */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/ops/vec8.h"
#include "cuda/kernels/support/backward/invert.h"
#include "cuda/kernels/support/backward/slots.h"
#include "cuda/tile/backward/gradients.h"
#include "cuda/tile/backward/visits.h"

static_assert(V_THREADS == 4 * QUERY_BLOCK && V_THREADS == 32 * PREPARE_WARPS, "a quad for each query");
static_assert(V_THREADS == 32 * ROW_RANGES, "a warp for each range of an inversion's rows");
static_assert(!V_LISTED || sizeof(inversion_memory) <= V_SHARED_KB * 1024, "the row's shared memory");

/* A lane's share of d_out . out, with `burst` vec8s of each in flight. The types are as in vec8.h. */
INLINE float dot_rows(const fv_backward *b, int out_type, int d_out_type, int burst, int32_t entry,
                      int32_t token, int32_t head) {
    const fv_view *out = &b->forward.out, *d_out = &b->d_out;
    int64_t out_row = row_offset(out, entry, token, head), d_out_row = row_offset(d_out, entry, token, head);
    float sum = 0;
    NO_UNROLL for (int32_t first = lane_index() % 4 * VEC8; first < b->forward.dim_v;
                   first += burst * 4 * VEC8) {
        raw_vec8 x[4] = {{{0}}}, y[4] = {{{0}}};
        FOR_UNROLLED (i, burst) {
            if (first + i * 4 * VEC8 >= b->forward.dim_v) continue;
            fetch_vec8(out_type, out, out_row, first + i * 4 * VEC8, &x[i]);
            fetch_vec8(d_out_type, d_out, d_out_row, first + i * 4 * VEC8, &y[i]);
        }
        FOR_UNROLLED (i, burst) {
            float u[VEC8], v[VEC8];
            decode_vec8(out_type, &x[i], u);
            decode_vec8(d_out_type, &y[i], v);
            FOR_UNROLLED (j, VEC8) sum = fmaf(u[j], v[j], sum);
        }
    }
    return sum;
}

INLINE float dot_any_rows(const fv_backward *b, int32_t entry, int32_t token, int32_t head) {
    int out_type = vec8_type(&b->forward.out), type = vec8_type(&b->d_out);
    if (out_type == type && type == FOVEA_BF16)
        return dot_rows(b, FOVEA_BF16, FOVEA_BF16, 4, entry, token, head);
    if (out_type == type && type == FOVEA_F16)
        return dot_rows(b, FOVEA_F16, FOVEA_F16, 4, entry, token, head);
    return dot_rows(b, out_type, type, 1, entry, token, head);
}

INLINE float load_row_value(const fv_view *view, fv_span span, int32_t query, int32_t head) {
    return ((const float *)view->data)[row_offset(view, span.entry, span.first + query, head)];
}

/* The sink is a key whose value is zero. Returns the sum over a warp's queries. */
INLINE float sink_gradient(float sink, float lse, float delta) {
    float sum = lse == -INFINITY ? 0 : -weight_below(sink, lse) * delta;
    FOR_UNROLLED (i, 3) sum += shuffle_xor_float(sum, 4 << i);
    return sum;
}

INLINE void prepare_block(const fv_backward_tiled *t, fv_query_block *block, slot_owner owner, int32_t head) {
    const fv_backward *b = &t->problem;
    const fv_attention *a = &b->forward;
    fv_span span = owner.sequence.q;
    int32_t row = thread_index() / 4, query = owner.query + row;
    float lse = -INFINITY, dot = 0, d_lse = 0;
    if (query < span.length) {
        lse = load_row_value(&a->lse, span, query, head);
        if (b->d_lse.dtype) d_lse = load_row_value(&b->d_lse, span, query, head);
        dot = dot_any_rows(b, span.entry, span.first + query, head);
    }
    float delta = quad_sum(dot) - d_lse;
    if (lane_index() % 4 == 0) {
        block->terms.minus_lse[term_index(row)] =
            lse == -INFINITY ? lse : -lse * (t->lse_unit == 1 ? 1 : LOG2_E);
        block->terms.minus_delta[term_index(row)] = lse == -INFINITY ? 0 : -delta;
    }
    if (has_dropout(a) && thread_index() < QUERY_BLOCK)
        block->dropout[thread_index()] =
            dropout_row(dropout_stream(&a->dropout), owner.index, head, owner.query + thread_index());
    if (thread_index() == 0) block->added = 0;
    if (b->d_sinks) {
        float sum = sink_gradient(a->sinks[head], lse, delta);
        if (lane_index() == 0) block->d_sink[thread_index() / 32] = sum;
    }
}

/* Whether any tile of keys takes a step with the block. */
INLINE bool is_visited(const fv_backward_tiled *t, slot_owner owner, int32_t head) {
    const fv_attention *a = &t->problem.forward;
    if (!V_LISTED) {
        block_sight sight = find_sight(t, owner.sequence, owner.index, head / a->group, owner.query);
        return count_visits(sight, t->surveys.keys, 0, MAX_EXTENT);
    }
    fv_list list = find_list(a, owner.index, owner.sequence, owner.query, head);
    fv_interval band = band_of_list(a, owner.sequence, owner.query);
    NO_UNROLL for (int32_t done = 0; done < list.count; done += 32) {
        fv_interval keys =
            named_keys(&a->lists, list.entries[min_i32(done + lane_index(), list.count - 1)], band);
        if (any_lane(keys.begin < keys.end)) return true;
    }
    return false;
}

/* Tiles of keys that also give dQ write only the blocks that they visit. */
INLINE void clear_if_unvisited(const fv_backward_tiled *t, slot_owner owner, int32_t head) {
    if (!t->dq_sums || owner.query >= owner.sequence.q.length || is_visited(t, owner, head)) return;
    gradient_rows rows = {owner.sequence.q, owner.query, head, 0, 0};
    clear_gradient(&t->dq, rows, QUERY_BLOCK, thread_index(), V_THREADS);
}

KERNEL(fv_backward_tiled, t) {
    follow_earlier_kernels();
    const fv_attention *a = &t->problem.forward;
    if (block_index() == 0 && thread_index() < WALKS) t->claims[thread_index()] = 0;
    int32_t blocks = t->slots * a->heads, inversions = V_LISTED ? a->batch * t->inversions.heads : 0;
    NO_UNROLL for (int32_t i = blocks + inversions - 1 - block_index(); i >= 0; i -= block_count()) {
        if (V_LISTED && i >= blocks) {
            invert_lists(t, i - blocks, (inversion_memory *)shared_memory());
            continue;
        }
        slot_owner owner = find_slot_owner(a, i / a->heads);
        prepare_block(t, &t->blocks[i], owner, i % a->heads);
        clear_if_unvisited(t, owner, i % a->heads);
    }
}
