/* Simulated twin of src/cuda/ptx/steering.h. */
#ifndef FOVEA_SIM_PTX_STEERING_H
#define FOVEA_SIM_PTX_STEERING_H

#include <string.h>

#include "ptx/barrier.h"

enum { SHARED_ORIGIN = 1024 };

INLINE void check_shared_origin(void) {
    assert(shared_address(shared_memory()) == SHARED_ORIGIN);
}

INLINE uint32_t opaque(uint32_t x) {
    return x;
}

INLINE void end_basic_block(int32_t zero) {
    assert(zero == 0);
    (void)zero;
}

INLINE void barrier_arrive_elected_if(bool wanted, uint32_t barrier) {
    if (elect_one() && wanted) barrier_arrive(barrier);
}

INLINE void load_shared_floats(float *x, uint32_t address) {
    memcpy(x, sim_shared(address, 16, 16), 16);
}

INLINE void store_shared_floats(uint32_t address, const float *x) {
    memcpy(sim_shared(address, 16, 16), x, 16);
}

#endif
