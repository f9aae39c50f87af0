/* Into how many splits a call's tiles are cut, and how the workers get them. */
#ifndef FOVEA_CUDA_PLAN_SPREAD_H
#define FOVEA_CUDA_PLAN_SPREAD_H

#include "cuda/plan/lengths.h"
#include "cuda/shared/gpu.h"
#include "cuda/shared/params.h"

/* The first two hold only if the host knows the lengths. */
typedef struct {
    int32_t splits;
    fv_distribution_kind kind;
    float time; /* see cost.h */
} fv_spread;

/* Whether a tile visits every block of its band, so that positions alone give its cost. */
INLINE bool visits_whole_band(const fv_attention *a) {
    return hides_keys_only_by(a, BAND_FEATURES | FEATURE_TREE_MASK);
}

/* Whether the estimates of cost.h may decide. They know nothing of lists and row ranges, nor that the tiles
 * of a decode take the bandwidth which idle workers leave. */
INLINE bool times_are_trusted(const fv_attention *a) {
    return (int64_t)typical_sequence(a).q.length * a->group > DECODE_ROWS &&
           hides_keys_only_by(a, BAND_FEATURES | FEATURE_MASK | FEATURE_TREE_MASK);
}

fv_spread fv_choose_spread(const fv_attention *a, const fv_gpu *gpu, const fv_variant *v,
                           const fv_tiling *tiling, int32_t workers);

#endif
