/* Scores of top-k attention. A warp has 32 keys from a list, and `key` is that of the lane's column: -1 if
 * the query cannot see it. The rules are those of tile/scores.h, for keys that do not follow each other. */
#ifndef FOVEA_CUDA_KERNELS_PORTABLE_LISTED_SCORES_H
#define FOVEA_CUDA_KERNELS_PORTABLE_LISTED_SCORES_H

#include "cuda/tile/scores.h"

enum { LISTED_KEYS = 32 };

INLINE int32_t key_of_register(int32_t key, int i) {
    return shuffle(key, lane_column() + column_of(i));
}

/* The options that differ from head to head and from key to key. */
INLINE void apply_by_key(float *scores, int32_t key, const score_rules *rules, const fv_tiled *t,
                         const fv_tile *tile, int32_t warp_row) {
    const fv_attention *a = &t->problem;
    int32_t keys[LISTED_KEYS / 2];
    tile_row rows[2];
    FOR_UNROLLED (i, LISTED_KEYS / 2) keys[i] = row_of(i) ? keys[i & ~2] : key_of_register(key, i);
    FOR_UNROLLED (r, 2) rows[r] = find_row(t, tile, lane_row(warp_row, r));
    if (uses(a, FEATURE_ALIBI)) {
        FOR_UNROLLED (i, LISTED_KEYS / 2) {
            float distance = fabsf((float)(rules->position[row_of(i)] + lane_column() - keys[i]));
            scores[i] = fmaf(rules->slope[row_of(i)], distance, scores[i]);
        }
    }
    if (uses(a, FEATURE_BIAS)) {
        FOR_UNROLLED (i, LISTED_KEYS / 2) {
            int64_t at = offset_of_row(&a->bias, tile, rows[row_of(i)]) + keys[i] * a->bias.stride[CHANNEL];
            if (keys[i] >= 0) scores[i] = biased(scores[i], load_bias(&a->bias, a->bias.dtype, at));
        }
    }
    if (a->mask.dtype) {
        FOR_UNROLLED (i, LISTED_KEYS / 2)
            if (!mask_allows(&a->mask, offset_of_row(&a->mask, tile, rows[row_of(i)]),
                             keys[i] - mask_origin(a, tile->sequence)))
                scores[i] = -INFINITY;
    }
}

INLINE void make_listed_scores(float *scores, int32_t key, const score_rules *rules, const fv_tiled *t,
                               const fv_tile *tile, int32_t warp_row) {
    uint32_t seen = ballot(key >= 0);
    visibility visible = {{columns_in_word(seen), columns_in_word(seen)}};
    scale_scores(scores, LISTED_KEYS, rules, &t->problem);
    if (RARELY(uses(&t->problem, FEATURE_ALIBI | FEATURE_BIAS | FEATURE_MASK | FEATURE_TREE_MASK)))
        apply_by_key(scores, key, rules, t, tile, warp_row);
    if (~seen) hide_keys(scores, LISTED_KEYS, visible);
}

INLINE void drop_listed_weights(uint32_t *weights, int32_t key, const score_rules *rules,
                                const fv_attention *a) {
    if (!uses(a, FEATURE_DROPOUT)) return;
    FOR_UNROLLED (i, LISTED_KEYS / 2) drop_weight(weights, i, key_of_register(key, i), rules, a);
}

#endif
