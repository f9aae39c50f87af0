/* The copy engine's work on plain ranges of bytes and on single boxes, from sm_90. Addresses and sizes are
 * multiples of 16. One thread calls each of these. */
#ifndef FOVEA_PTX_BULK_H
#define FOVEA_PTX_BULK_H

#include "ptx/tma.h"

INLINE void bulk_load(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier, uint64_t policy) {
    __asm__ volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1], %2, [%3], %4;" ::"r"(to),
                     "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
                     : "memory");
}

/* This and the next two are committed and awaited like the stores of tma.h. */
INLINE void bulk_store(float *to, uint32_t from, uint32_t bytes) {
    __asm__ volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
                     "r"(bytes)
                     : "memory");
}

INLINE void bulk_add(float *to, uint32_t from, uint32_t bytes) {
    __asm__ volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
                     "r"(from), "r"(bytes)
                     : "memory");
}

INLINE void tma_store_5d(uint32_t from, const tensor_map *map, int32_t c0, int32_t c1, int32_t c2, int32_t c3,
                         int32_t c4, uint64_t policy) {
    __asm__ volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
                     " [%1, {%2, %3, %4, %5, %6}], [%0], %7;" ::"r"(from),
                     "l"(map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4), "l"(policy)
                     : "memory");
}

INLINE void tma_prefetch_5d(const tensor_map *map, int32_t c0, int32_t c1, int32_t c2, int32_t c3,
                            int32_t c4) {
    __asm__ volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(map),
                     "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)
                     : "memory");
}

/* Returns when this thread's committed stores have reached global memory. */
INLINE void tma_store_wait_written(void) {
    __asm__ volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

/* Orders this thread's ordinary accesses to global memory with those of the copy engine. */
INLINE void fence_global_proxy(void) {
    __asm__ volatile("fence.proxy.async.global;" ::: "memory");
}

#endif
