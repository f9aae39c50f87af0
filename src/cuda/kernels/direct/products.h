/* A strip's two products with a slab. A team is the warps that multiply together: one with mma.sync, or on
 * Hopper a warpgroup, which reads the slab once for four strips. */
#ifndef FOVEA_CUDA_KERNELS_DIRECT_PRODUCTS_H
#define FOVEA_CUDA_KERNELS_DIRECT_PRODUCTS_H

#include "cuda/kernels/direct/slabs.h"
#include "cuda/tile/floats.h"
#include "ptx/barrier.h"
#include "ptx/wgmma.h"

typedef struct {
    uint32_t q[V_DIM / 16][4]; /* of 16 bits; fp32 is too large, and stays in shared memory */
    uint32_t q_address;
    int32_t dim, dim_v; /* the problem's, past which fp32 is not multiplied */
    uint32_t weights[V_KEYS / (FLOATS ? 2 : 4)];
    float out[V_DIM / 2];
} operands;

INLINE void take_queries(operands *x, uint32_t buffer) {
    x->q_address = buffer + place_of_chunk(strip_panels(), lane_index() % 16, lane_index() / 16);
    if (!FLOATS)
        FOR_UNROLLED (i, V_DIM / 16)
            load_matrix_x4(x->q[i], later_chunk(strip_panels(), x->q_address, 2 * i));
}

#if V_ROWS == 64

/* Comes between a thread's wait for its copies and the barrier. */
INLINE void publish_slabs(void) {
    fence_async_proxy();
}

INLINE void issue_keys(operands *x, float *scores, uint32_t slab) {
    FOR_UNROLLED (i, V_DIM / 16)
        WGMMA_RS(V_KEYS, V_Q_TYPE, scores, x->q[i], slice_of_channels(slab_panels(), slab, i), i > 0, 0);
}

INLINE void issue_values(operands *x, uint32_t slab) {
    pin_floats(x->out, V_DIM / 2);
    pin_words(x->weights, V_KEYS / 4);
    wgmma_fence();
    FOR_UNROLLED (i, V_KEYS / 16)
        WGMMA_RS(V_DIM, V_Q_TYPE, x->out, x->weights + 4 * i,
                 slice_of_rows(slab_panels(), slab + VALUES_OFFSET, i), true, 1);
}

INLINE void start_keys(operands *x, float *scores, uint32_t slab) {
    define_accumulator(scores, V_KEYS / 2);
    wgmma_fence();
    issue_keys(x, scores, slab);
    wgmma_commit();
}

/* A slab's values and the next one's keys, with one wait for both. */
INLINE void start_both(operands *x, uint32_t slab, float *scores, uint32_t next) {
    define_accumulator(scores, V_KEYS / 2);
    issue_values(x, slab);
    issue_keys(x, scores, next);
    wgmma_commit();
}

INLINE void finish_products(operands *x, float *scores) {
    WGMMA_WAIT(0);
    pin_floats(x->out, V_DIM / 2);
    pin_floats(scores, V_KEYS / 2);
}

INLINE void multiply_values(operands *x, uint32_t slab) {
    issue_values(x, slab);
    wgmma_commit();
    WGMMA_WAIT(0);
    pin_floats(x->out, V_DIM / 2);
}

#else

INLINE void publish_slabs(void) {
}

INLINE void multiply_narrow_keys(const operands *x, float *scores, uint32_t k) {
    FOR_UNROLLED (i, V_KEYS / 2) scores[i] = 0;
    FOR_UNROLLED (i, V_DIM / 16)
        FOR_UNROLLED (n, V_KEYS / 16) {
            uint32_t b[4];
            load_matrix_x4(b, later_chunk(slab_panels(), k, 2 * i) + n * 16 * LINE);
            FOR_UNROLLED (half, 2)
                mma_16x8x16(V_Q_TYPE, scores + 8 * n + 4 * half, x->q[i], b[2 * half], b[2 * half + 1]);
        }
}

INLINE void multiply_narrow_values(operands *x, uint32_t values) {
    uint32_t v = values + place_of_chunk(slab_panels(), lane_index() % 16, lane_index() / 16);
    FOR_UNROLLED (n, V_KEYS / 16)
        FOR_UNROLLED (i, V_DIM / 16) {
            uint32_t b[4];
            load_matrix_x4_transposed(b, later_chunk(slab_panels(), v, 2 * i) + n * 16 * LINE);
            FOR_UNROLLED (half, 2)
                mma_16x8x16(V_Q_TYPE, x->out + 8 * i + 4 * half, x->weights + 4 * n, b[2 * half],
                            b[2 * half + 1]);
        }
}

INLINE void multiply_keys(operands *x, float *scores, uint32_t slab) {
    int32_t lane = lane_index();
    float_rows q = {x->q_address, LINE, STRIP_ROWS * LINE};
    float_rows k = {slab + place_of_chunk(slab_panels(), lane % 8 + lane / 16 * 8, lane / 8 % 2), LINE,
                    V_KEYS * LINE};
    if (FLOATS)
        multiply_float_keys(scores, 1, V_KEYS, x->dim, q, k);
    else
        multiply_narrow_keys(x, scores, k.address);
}

INLINE void multiply_values(operands *x, uint32_t slab) {
    float_rows v = {slab + VALUES_OFFSET + first_float_value(LINE), LINE, V_KEYS * LINE};
    if (FLOATS)
        multiply_float_values(x->out, 1, V_KEYS, V_DIM, x->dim_v, x->weights, v);
    else
        multiply_narrow_values(x, slab + VALUES_OFFSET);
}

#endif

#endif
