/* Simulated twin of src/cuda/ptx/barrier.h. */
#ifndef FOVEA_SIM_PTX_BARRIER_H
#define FOVEA_SIM_PTX_BARRIER_H

#include "ptx/thread.h"

INLINE void barrier_init(uint32_t barrier, uint32_t arrivals) {
    sim_barrier_init(barrier, arrivals);
}

INLINE void barrier_wait(uint32_t barrier, uint32_t parity) {
    sim_barrier_wait(barrier, parity);
}

INLINE void barrier_arrive(uint32_t barrier) {
    sim_barrier_arrive(barrier, 0);
}

INLINE void barrier_arrive_elected(uint32_t barrier) {
    if (elect_one()) barrier_arrive(barrier);
}

INLINE void barrier_await_copies(uint32_t barrier) {
    (void)barrier;
    sim_copy_commit();
    sim_copy_wait(0);
}

INLINE void barrier_arrive_after_copies(uint32_t barrier) {
    barrier_await_copies(barrier);
    barrier_arrive(barrier);
}

INLINE void barrier_expect(uint32_t barrier, uint32_t bytes) {
    sim_barrier_arrive(barrier, bytes);
}

INLINE void fence_block(void) {
}

INLINE void fence_async_proxy(void) {
}

#endif
