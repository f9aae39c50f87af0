/* Which keys a block of queries meets, under every rule of visibility. Each lane may ask about another. */
#ifndef FOVEA_CUDA_TILE_BACKWARD_VISITS_H
#define FOVEA_CUDA_TILE_BACKWARD_VISITS_H

#include "core/rules/mask.h"
#include "cuda/shared/backward.h"
#include "ptx/thread.h"

typedef struct {
    fv_survey keys;
    const fv_mask_summary *summary; /* null without a mask */
} block_sight;

/* `query` is the first of a block, and inside its sequence. */
INLINE block_sight find_sight(const fv_backward_tiled *t, fv_sequence s, int32_t index, int32_t kv_head,
                              int32_t query) {
    const fv_attention *a = &t->problem.forward;
    if (t->surveys.data) {
        int32_t slot = first_slot(&a->q_seqs, s.q, index) + query / QUERY_BLOCK;
        const fv_survey *survey = find_survey(&t->surveys, slot, kv_head);
        block_sight surveyed = {*survey, t->surveys.words ? (const fv_mask_summary *)(survey + 1) : NULL};
        return surveyed;
    }
    int32_t last = min_i32(query + QUERY_BLOCK, s.q.length) - 1;
    block_sight band = {{band_union(a, s, query, last), band_union(a, s, last, query)}, NULL};
    return band;
}

/* How many of the tiles from `begin` to before `end` the block visits. A tile has `keys` keys, as in
 * fv_surveys. */
INLINE int32_t count_visits(block_sight sight, int32_t keys, int32_t begin, int32_t end) {
    fv_interval seen = blocks_of(sight.keys.seen, keys);
    begin = max_i32(begin, seen.begin);
    end = min_i32(end, seen.end);
    if (!sight.summary) return max_i32(end - begin, 0);
    int32_t count = 0;
    NO_UNROLL for (int32_t first = begin & ~31; first < end; first += 32) count +=
        count_bits(sight.summary[first / 32].any & bit_range(begin - first, end - first));
    return count;
}

typedef enum { HIDDEN, EDGE, OPEN } visit_kind; /* an edge has keys that some query does not see */

/* The `keys` keys from `key`, where `keys` divides `key` and `tile_keys`, those of fv_surveys. */
INLINE visit_kind classify_visit(block_sight sight, int32_t tile_keys, int32_t key, int32_t keys) {
    fv_interval seen = sight.keys.seen, open = sight.keys.open;
    if (max_i32(key, seen.begin) >= min_i32(key + keys, seen.end)) return HIDDEN;
    bool inside = open.begin <= key && key + keys <= open.end;
    if (!sight.summary) return inside ? OPEN : EDGE;
    int32_t tile = key / tile_keys;
    fv_mask_summary words = sight.summary[tile / 32];
    return words.all >> tile % 32 & 1 ? OPEN : words.any >> tile % 32 & 1 ? EDGE : HIDDEN;
}

#endif
