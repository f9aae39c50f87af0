/* Simulated twin of src/cuda/ptx/counter.h. */
#ifndef FOVEA_SIM_PTX_COUNTER_H
#define FOVEA_SIM_PTX_COUNTER_H

#include "instructions.h"

INLINE void raise_counter(uint32_t *counter) {
    sim_raise_counter(sim_global(counter, 4, 4));
}

INLINE uint32_t load_from_l2(const void *word) {
    return *(const uint32_t *)sim_global(word, 4, 4);
}

INLINE void await_counter(const uint32_t *counter, uint32_t count) {
    sim_await_counter(sim_global(counter, 4, 4), count);
}

#endif
