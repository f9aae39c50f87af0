/* The scales of 8-bit Q, K and V, which a producer warp gathers for each job so that no consumer waits
 * for global memory. A block of keys has SPANS spans, each with one factor of K and one of V. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_BYTES_FACTORS_H
#define FOVEA_CUDA_KERNELS_HOPPER_BYTES_FACTORS_H

#include "cuda/kernels/hopper/pipeline/jobs.h"
#include "ptx/math.h"

enum { SPANS = V_KEYS / V_SCALE_KEYS };

/* V's factors run along the axis that P V sums over. The largest multiplies the product, and each
 * span's ratio to it goes into the exponent of P. */
typedef struct __attribute__((aligned(8))) {
    float k[SPANS];
    float v;
    float log_ratio[SPANS], inverse_ratio[SPANS]; /* only with several spans */
} block_factors;

typedef struct {
    float q[V_ROWS];
    block_factors blocks[32];
} job_factors;

/* A ratio of 0 would take a span's weights out of the row's sum as well. */
#define LEAST_RATIO 0x1p-60f

/* scale_at without its multiplication, which would wait for the load. */
INLINE float load_entry(const fv_scale *scale, const fv_tile *tile, int32_t token, int32_t head) {
    return scale->data ? scale->data[scale_offset(scale, tile->index, token, head)] : 1;
}

/* The factors of dead keys may be NaN, so they are not read. */
INLINE block_factors find_block_factors(const fv_attention *a, const fv_tile *tile, int32_t first_key,
                                        fv_interval live) {
    block_factors f;
    float v[SPANS], largest = 0;
    FOR_UNROLLED (s, SPANS) {
        int32_t key = first_key + s * V_SCALE_KEYS;
        bool is_live = max_i32(key, live.begin) < min_i32(key + V_SCALE_KEYS, live.end);
        f.k[s] = is_live ? load_entry(&a->k_scale, tile, key, tile->kv_head) : 0;
        v[s] = is_live ? load_entry(&a->v_scale, tile, key, tile->kv_head) : 0;
    }
    FOR_UNROLLED (s, SPANS) largest = fmaxf(largest, v[s]);
    f.v = largest * a->v_scale.value;
    FOR_UNROLLED (s, SPANS) {
        float ratio = v[s] == largest ? 1 : fmaxf(v[s] * fast_reciprocal(largest), LEAST_RATIO);
        f.k[s] *= a->k_scale.value;
        f.log_ratio[s] = fast_log2(ratio) * LN_2;
        f.inverse_ratio[s] = fast_reciprocal(ratio);
    }
    return f;
}

/* A lane takes one block and a few rows, whose factors it multiplies by `scale`. The loads overlap,
 * since the next tile's first keys wait for them. */
INLINE void gather_factors(job_factors *to, const fv_tiled *t, const job *current, fv_interval live,
                           float scale) {
    const fv_attention *a = &t->problem;
    float q[V_ROWS / 32];
    FOR_UNROLLED (i, V_ROWS / 32) {
        tile_row row = find_row(t, &current->tile, 32 * i + lane_index());
        q[i] = load_entry(&a->q_scale, &current->tile, row.query, row.head);
    }
    to->blocks[lane_index()] =
        find_block_factors(a, &current->tile, (current->blocks.first + lane_index()) * V_KEYS, live);
    FOR_UNROLLED (i, V_ROWS / 32) to->q[32 * i + lane_index()] = q[i] * a->q_scale.value * scale;
    sync_warp();
}

#endif
