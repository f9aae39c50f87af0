/* The scales of 8-bit Q, K and V, which a producer warp gathers for each job so that no consumer waits
 * for global memory. A block of keys has SPANS spans, each with one factor of K and one of V. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_BYTES_FACTORS_H
#define FOVEA_CUDA_KERNELS_HOPPER_BYTES_FACTORS_H

#include "cuda/kernels/hopper/pipeline/jobs.h"
#include "cuda/tile/softmax.h"
#include "ptx/math.h"

enum { SPANS = V_KEYS / V_SCALE_KEYS };

/* V's factors run along the axis that P V sums over. One of them multiplies the product, and each
 * span's ratio to it goes into the exponent of P. */
typedef struct __attribute__((aligned(8))) {
    float headroom; /* how far a score may exceed its row's reference */
    float k[SPANS];
    float v;
    float log_ratio[SPANS], inverse_ratio[SPANS]; /* only with several spans */
} block_factors;

typedef struct {
    float q[V_ROWS];
    block_factors blocks[32];
    bool are_safe; /* every product of Q's factor, K's and the scale passes unit_is_safe */
} job_factors;

#define HEADROOM 20.0f
/* A ratio of 0 would take a span's weights out of the row's sum as well. */
#define LEAST_RATIO 0x1p-60f
#define LARGEST_RATIO 0x1p40f

/* scale_at without its multiplication, which would wait for the load. */
INLINE float load_entry(const fv_scale *scale, const fv_tile *tile, int32_t token, int32_t head) {
    return scale->data ? scale->data[scale_offset(scale, tile->index, token, head)] : 1;
}

/* The reciprocal instruction takes and gives no subnormal number, so the ends of the range move inwards. */
INLINE float ratio_of(float x, float y) {
    float inwards = y < 0x1p-60f ? 0x1p64f : y > 0x1p60f ? 0x1p-64f : 1;
    return x == y ? 1 : x * inwards * fast_reciprocal(y * inwards);
}

/* The factor that the ratios refer to is the earliest that is not zero, so that a later span does not
 * change how a causal row is rounded. A NaN among them is kept. */
INLINE float choose_base(const float *v, float largest) {
    float base = 0;
    FOR_UNROLLED (s, SPANS) base = base == 0 || isnan(v[s]) ? v[s] : base;
    return base * LARGEST_RATIO < largest ? largest / LARGEST_RATIO : base;
}

/* The factors of dead keys may be NaN, so they are not read. */
INLINE block_factors find_block_factors(const fv_attention *a, const fv_tile *tile, int32_t first_key,
                                        fv_interval live) {
    block_factors f;
    float v[SPANS], largest = 0;
    FOR_UNROLLED (s, SPANS) {
        int32_t key = first_key + s * V_SCALE_KEYS;
        bool is_live = max_i32(key, live.begin) < min_i32(key + V_SCALE_KEYS, live.end);
        f.k[s] = is_live ? load_entry(&a->k_scale, tile, key, tile->kv_head) : 1;
        v[s] = is_live ? load_entry(&a->v_scale, tile, key, tile->kv_head) : 0;
    }
    FOR_UNROLLED (s, SPANS) largest = fmaxf(largest, v[s]);
    float base = SPANS > 1 ? choose_base(v, largest) : v[0];
    bool wants_maxima = V_SERVES(FEATURE_ROW_MAX) && a->row_max.dtype; /* which are the references */
    f.headroom = wants_maxima || largest * a->v_scale.value > HUGE_VALUE_FACTOR ? 0 : HEADROOM;
    f.v = base * a->v_scale.value;
    FOR_UNROLLED (s, SPANS) {
        float ratio = SPANS > 1 ? fmaxf(ratio_of(v[s], base), LEAST_RATIO) : 1;
        f.k[s] *= a->k_scale.value;
        f.log_ratio[s] = SPANS > 1 ? fast_log2(ratio) * LN_2 : 0;
        f.inverse_ratio[s] = SPANS > 1 ? fast_reciprocal(ratio) : 1;
    }
    return f;
}

/* The product of two factors that pass is a safe unit. */
INLINE bool square_is_safe(float factor) {
    return unit_is_safe(factor * factor);
}

/* A lane takes one block and a few rows. The loads overlap, since the next tile's first keys wait for them.
 */
INLINE void gather_factors(job_factors *to, const fv_tiled *t, const job *current, fv_interval live) {
    const fv_attention *a = &t->problem;
    float q[V_ROWS / 32];
    FOR_UNROLLED (i, V_ROWS / 32) {
        tile_row row = find_row(t, &current->tile, 32 * i + lane_index());
        q[i] = load_entry(&a->q_scale, &current->tile, row.query, row.head);
    }
    block_factors f =
        find_block_factors(a, &current->tile, (current->blocks.first + lane_index()) * V_KEYS, live);
    to->blocks[lane_index()] = f;
    bool safe = true;
    FOR_UNROLLED (s, SPANS) safe &= square_is_safe(f.k[s] * a->scale);
    FOR_UNROLLED (i, V_ROWS / 32) {
        to->q[32 * i + lane_index()] = q[i] * a->q_scale.value;
        safe &= square_is_safe(q[i] * a->q_scale.value);
    }
    safe = all_lanes(safe);
    if (lane_index() == 0) to->are_safe = safe;
    sync_warp();
}

#endif
