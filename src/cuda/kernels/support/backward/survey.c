/* Finds what row ranges and a mask leave to each block of queries, so that the backward pass skips the hidden
 * tiles, does not test the open ones, and knows which tiles add to a block's dQ. A thread block takes one
 * fv_survey. */
#include "cuda/kernels/kernel.h"

#include "core/rules/mask.h"
#include "cuda/kernels/support/backward/slots.h"

enum { WARPS = V_THREADS / 32 };

static_assert(WARPS * sizeof(fv_mask_summary) <= V_SHARED_KB * 1024, "the row's shared memory");

INLINE fv_survey survey_intervals(const fv_attention *a, slot_owner owner, int32_t queries) {
    fv_survey own = {{MAX_EXTENT, 0}, {0, MAX_EXTENT}};
    NO_UNROLL for (int32_t i = lane_index(); i < queries; i += 32) {
        fv_interval keys = visible_keys(a, owner.sequence, owner.query + i);
        own.open.begin = max_i32(own.open.begin, keys.begin);
        own.open.end = min_i32(own.open.end, keys.end);
        if (keys.begin == keys.end) continue;
        own.seen.begin = min_i32(own.seen.begin, keys.begin);
        own.seen.end = max_i32(own.seen.end, keys.end);
    }
    fv_survey all = {{warp_min(own.seen.begin), warp_max(own.seen.end)},
                     {warp_max(own.open.begin), warp_min(own.open.end)}};
    return all;
}

/* A warp's share of the queries, over the 32 tiles from `first_key`. A lane reads 32 keys at a time. */
INLINE fv_mask_summary summarize_tiles(const fv_backward_tiled *t, slot_owner owner, int32_t queries,
                                       fv_interval heads, int32_t first_key) {
    const fv_attention *a = &t->problem.forward;
    fv_sequence s = owner.sequence;
    uint32_t any = 0, gaps = 0;
    NO_UNROLL for (int32_t query = owner.query + thread_index() / 32; query < owner.query + queries;
                   query += WARPS) {
        fv_interval keys = visible_keys(a, s, query);
        NO_UNROLL for (int32_t at = 32 * lane_index(); at < 32 * t->surveys.keys; at += 32 * 32) {
            int32_t key = first_key + at;
            uint32_t inside = bit_range(keys.begin - key, keys.end - key), tile = 1u << at / t->surveys.keys;
            if (inside != ~0u) gaps |= tile;
            NO_UNROLL for (int32_t head = heads.begin; inside && head < heads.end; head++) {
                uint32_t word = mask_word(&a->mask, row_offset(&a->mask, s.q.entry, s.q.first + query, head),
                                          key - mask_origin(a, s));
                if (word & inside) any |= tile;
                if (word != ~0u) gaps |= tile;
            }
        }
    }
    fv_mask_summary summary = {warp_or(any), ~warp_or(gaps)};
    return summary;
}

INLINE void survey_block(const fv_backward_tiled *t, int32_t slot, int32_t kv_head) {
    const fv_attention *a = &t->problem.forward;
    slot_owner owner = find_slot_owner(a, slot);
    int32_t queries = min_i32(owner.sequence.q.length - owner.query, QUERY_BLOCK);
    if (queries <= 0) return;
    fv_survey *to = find_survey(&t->surveys, slot, kv_head), survey = survey_intervals(a, owner, queries);
    if (thread_index() == 0) *to = survey;
    if (!t->surveys.words) return;

    fv_mask_summary *of_warps = (fv_mask_summary *)shared_memory();
    fv_interval heads = {kv_head * a->group, kv_head * a->group + (a->mask.stride[HEAD] ? a->group : 1)};
    fv_interval words = blocks_of(survey.seen, 32 * t->surveys.keys); /* the others are never read */
    NO_UNROLL for (int32_t word = words.begin; word < words.end; word++) {
        fv_mask_summary own = summarize_tiles(t, owner, queries, heads, word * 32 * t->surveys.keys);
        if (lane_index() == 0) of_warps[thread_index() / 32] = own;
        sync_block();
        own = of_warps[lane_index() % WARPS];
        fv_mask_summary all = {warp_or(own.any), warp_and(own.all)};
        if (thread_index() == 0) ((fv_mask_summary *)(to + 1))[word] = all;
        sync_block();
    }
}

KERNEL(fv_backward_tiled, t) {
    follow_earlier_kernels();
    NO_UNROLL for (int32_t i = block_index(); i < t->slots * t->surveys.heads; i += block_count())
        survey_block(t, i / t->surveys.heads, i % t->surveys.heads);
}
