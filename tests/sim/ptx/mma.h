/* Simulated twin of src/cuda/ptx/mma.h. */
#ifndef FOVEA_SIM_PTX_MMA_H
#define FOVEA_SIM_PTX_MMA_H

#include "fovea.h"
#include "instructions.h"

INLINE void mma_16x8x16(int dtype, float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    sim_mma(dtype, d, a, b0, b1);
}

INLINE void mma_16x8x8_tf32(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    sim_mma(FOVEA_F32, d, a, b0, b1);
}

#endif
