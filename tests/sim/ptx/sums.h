/* Simulated twin of src/cuda/ptx/sums.h. */
#ifndef FOVEA_SIM_PTX_SUMS_H
#define FOVEA_SIM_PTX_SUMS_H

#include <string.h>

#include "instructions.h"

/* A kernel is compiled once for all simulated GPUs, so Turing's kernels stand for the narrow form. */
enum { SUM_WIDTH = V_MAX_ARCH && V_MAX_ARCH < 90 ? 1 : 4, SUM_BYTES = SUM_WIDTH * sizeof(float) };

INLINE void start_sums(float *sums, const float *x) {
    memcpy(sim_global(sums, SUM_BYTES, SUM_BYTES), x, SUM_BYTES);
}

INLINE void add_to_sums(float *sums, const float *x) {
    float *to = sim_global(sums, SUM_BYTES, SUM_BYTES);
    for (int i = 0; i < SUM_WIDTH; i++) to[i] += x[i];
}

INLINE void load_sums(float *x, const float *sums) {
    memcpy(x, sim_global(sums, SUM_BYTES, SUM_BYTES), SUM_BYTES);
}

#endif
