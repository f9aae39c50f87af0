/* A counter in global memory, by which thread blocks take turns at some other memory. */
#ifndef FOVEA_PTX_COUNTER_H
#define FOVEA_PTX_COUNTER_H

#include "core/common.h"

/* Adds 1 once this thread's earlier writes have reached L2, and those of the threads that it has since met at
 * a barrier. The warp waits for that. */
INLINE void raise_counter(uint32_t *counter) {
    __asm__ volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

/* Returns when the counter has been raised `count` times, and the writes before those are visible. */
INLINE void await_counter(const uint32_t *counter, uint32_t count) {
    uint32_t seen;
    do __asm__ volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    while (seen < count);
}

/* Reads from L2, and waits only when the word is used. A counter that is read this way leaves L1 as it is, so
 * what it guards must also be read this way. */
INLINE uint32_t load_from_l2(const void *word) {
    uint32_t x;
    __asm__ volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(x) : "l"(word) : "memory");
    return x;
}

#endif
