/* Simulated twin of src/cuda/ptx/bulk.h. */
#ifndef FOVEA_SIM_PTX_BULK_H
#define FOVEA_SIM_PTX_BULK_H

#include "ptx/tma.h"

INLINE void bulk_load(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier, uint64_t policy) {
    (void)policy;
    sim_bulk_load(to, from, bytes, barrier);
}

INLINE void bulk_store(float *to, uint32_t from, uint32_t bytes) {
    sim_bulk_store(to, from, bytes, false);
}

INLINE void bulk_add(float *to, uint32_t from, uint32_t bytes) {
    sim_bulk_store(to, from, bytes, true);
}

INLINE void tma_store_5d(uint32_t from, const tensor_map *map, int32_t c0, int32_t c1, int32_t c2, int32_t c3,
                         int32_t c4, uint64_t policy) {
    (void)policy;
    sim_tma_store(from, map, (int32_t[]){c0, c1, c2, c3, c4});
}

INLINE void tma_prefetch_5d(const tensor_map *map, int32_t c0, int32_t c1, int32_t c2, int32_t c3,
                            int32_t c4) {
    sim_tma_prefetch(map, (int32_t[]){c0, c1, c2, c3, c4});
}

INLINE void tma_store_wait_written(void) {
    sim_tma_store_wait();
}

INLINE void fence_global_proxy(void) {
}

#endif
