/* Steering the compiler, in kernels that have no register to spare. None of this changes a result. */
#ifndef FOVEA_PTX_STEERING_H
#define FOVEA_PTX_STEERING_H

#include "ptx/thread.h"

/* The address of dynamic shared memory, after the 1 KiB that sm_90 reserves. As a constant it folds into
 * instructions; from shared_address it takes a register. */
enum { SHARED_ORIGIN = 1024 };

INLINE void check_shared_origin(void) {
    if (shared_address(shared_memory()) != SHARED_ORIGIN) __trap();
}

/* What is derived from the result is worked out here, and not kept in registers from before a loop. */
INLINE uint32_t opaque(uint32_t x) {
    __asm__ volatile("" : "+r"(x));
    return x;
}

/* Within a basic block, ptxas moves arithmetic across a wait for wgmma. This ends the block with a loop that
 * never repeats. The compiler must not know that `zero` is 0, and drops a loop that does nothing. */
INLINE void end_basic_block(int32_t zero) {
    __asm__ volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; AGAIN: pmevent 0; @p bra.uni AGAIN;}" ::"r"(zero)
                     : "memory");
}

/* barrier_arrive_elected, without a branch on `wanted`. */
INLINE void barrier_arrive_elected_if(bool wanted, uint32_t barrier) {
    __asm__ volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.b32 p, %1, 0, p;"
                     "@p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(barrier),
                     "r"((int)wanted)
                     : "memory");
}

/* Loads four floats where it is written, and not where they are first used. */
INLINE void load_shared_floats(float *x, uint32_t address) {
    __asm__ volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
                     : "r"(address)
                     : "memory");
}

/* Unlike store_shared_128, this takes accumulators as they are, without a copy. */
INLINE void store_shared_floats(uint32_t address, const float *x) {
    __asm__ volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(x[0]), "f"(x[1]),
                     "f"(x[2]), "f"(x[3])
                     : "memory");
}

#endif
