/* Simulated twin of src/cuda/ptx/wgmma.h. */
#ifndef FOVEA_SIM_PTX_WGMMA_H
#define FOVEA_SIM_PTX_WGMMA_H

#include "cuda/ptx/descriptor.h"
#include "fovea.h"
#include "instructions.h"

INLINE void wgmma_fence(void) {
    sim_wgmma_fence();
}

INLINE void wgmma_commit(void) {
    sim_wgmma_commit();
}

#define WGMMA_WAIT(n) sim_wgmma_wait(n)

#define FORM_SS(d, a, b, ...) sim_wgmma((sim_wgmma_form){__VA_ARGS__}, d, NULL, a, b)
#define FORM_RS(d, a, b, ...) sim_wgmma((sim_wgmma_form){__VA_ARGS__}, d, a, 0, b)

#define WGMMA_SS(n, dtype, d, a, b, accumulate, transpose_b) \
    FORM_SS(d, a, b, n, dtype, dtype, accumulate, transpose_b)
#define WGMMA_RS(n, dtype, d, a, b, accumulate, transpose_b) \
    FORM_RS(d, a, b, n, dtype, dtype, accumulate, transpose_b)
#define WGMMA_SS_TRANSPOSED(n, dtype, d, a, b, accumulate) \
    FORM_SS(d, a, b, n, dtype, dtype, accumulate, true, true)
#define WGMMA_SS_MIXED(n, a_type, b_type, d, a, b, accumulate) FORM_SS(d, a, b, n, a_type, b_type, accumulate)
#define WGMMA_RS_MIXED(n, a_type, b_type, d, a, b, accumulate) FORM_RS(d, a, b, n, a_type, b_type, accumulate)
#define WGMMA_SS_I8(n, d, a, b, accumulate) FORM_SS(d, a, b, n, FOVEA_I8, FOVEA_I8, accumulate)
#define WGMMA_RS_I8(n, d, a, b, accumulate) FORM_RS(d, a, b, n, FOVEA_I8, FOVEA_I8, accumulate)
#define WGMMA_RS_U8(n, d, a, b, accumulate) FORM_RS(d, a, b, n, SIM_U8, FOVEA_I8, accumulate)

#endif
