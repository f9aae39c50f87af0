/* Copies of whole boxes between a tensor and shared memory (TMA), from sm_90. */
#ifndef FOVEA_PTX_TMA_H
#define FOVEA_PTX_TMA_H

#include "core/common.h"
#include "cuda/shared/tensor_map_type.h"
#include "ptx/memory.h"

INLINE void tma_prefetch_map(const tensor_map *map) {
    __asm__ volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/* Elements out of range arrive as zeros; the barrier counts the bytes of the whole box. */
INLINE void tma_load_5d(uint32_t to, const tensor_map *map, uint32_t barrier, int32_t c0, int32_t c1,
                        int32_t c2, int32_t c3, int32_t c4, uint64_t policy) {
    __asm__ volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(to),
                     "l"(map), "r"(barrier), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4), "l"(policy)
                     : "memory");
}

/* One store for a whole warp, without a branch. Elements out of range are not written. No coordinate may
 * be negative. */
INLINE void tma_store_elected(uint32_t from, const tensor_map *map, int32_t c0, int32_t c1, int32_t c2,
                              int32_t c3, int32_t c4) {
    __asm__ volatile("{.reg .pred p; elect.sync _|p, 0xffffffff;"
                     "@p cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
                     " [%1, {%2, %3, %4, %5, %6}], [%0];}" ::"r"(from),
                     "l"(map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)
                     : "memory");
}

INLINE void tma_store_commit(void) {
    __asm__ volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/* Returns when this thread's committed stores have read their shared memory. */
INLINE void tma_store_wait_read(void) {
    __asm__ volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

#endif
