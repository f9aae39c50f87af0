/* Barriers in shared memory that count arrivals and bytes (mbarrier): 8 bytes each, from sm_90. */
#ifndef FOVEA_PTX_BARRIER_H
#define FOVEA_PTX_BARRIER_H

#include "core/common.h"

INLINE void barrier_init(uint32_t barrier, uint32_t arrivals) {
    __asm__ volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/* Returns once the phase of this parity is complete. On a new barrier, parity 1 returns at once.
 * Lanes that are converged must wait for the same thing. */
INLINE void barrier_wait(uint32_t barrier, uint32_t parity) {
    __asm__ volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
                     "@!p bra.uni AGAIN;}" ::"r"(barrier),
                     "r"(parity)
                     : "memory");
}

INLINE void barrier_arrive(uint32_t barrier) {
    __asm__ volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* One arrival for a whole warp, without a branch. */
INLINE void barrier_arrive_elected(uint32_t barrier) {
    __asm__ volatile("{.reg .pred p; elect.sync _|p, 0xffffffff;"
                     "@p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(barrier)
                     : "memory");
}

/* The thread's arrival counts once all of its earlier cp.async copies have landed. */
INLINE void barrier_arrive_after_copies(uint32_t barrier) {
    __asm__ volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/* Makes the phase wait for this thread's earlier cp.async copies, without counting as an arrival. wgmma then
 * sees them with no proxy fence. */
INLINE void barrier_await_copies(uint32_t barrier) {
    __asm__ volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/* Arrives, and makes the phase wait for `bytes` more of TMA loads. */
INLINE void barrier_expect(uint32_t barrier, uint32_t bytes) {
    __asm__ volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                     : "memory");
}

/* Orders this thread's stores before its later arrivals. barrier_arrive_after_copies alone does not. */
INLINE void fence_block(void) {
    __asm__ volatile("fence.acq_rel.cta;" ::: "memory");
}

/* Orders this thread's ordinary accesses to shared memory with those of TMA and wgmma. */
INLINE void fence_async_proxy(void) {
    __asm__ volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#endif
