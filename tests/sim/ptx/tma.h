/* Simulated twin of src/cuda/ptx/tma.h. */
#ifndef FOVEA_SIM_PTX_TMA_H
#define FOVEA_SIM_PTX_TMA_H

#include "instructions.h"
#include "ptx/memory.h"
#include "ptx/thread.h"

INLINE void tma_prefetch_map(const tensor_map *map) {
    (void)map;
}

INLINE void tma_load_5d(uint32_t to, const tensor_map *map, uint32_t barrier, int32_t c0, int32_t c1,
                        int32_t c2, int32_t c3, int32_t c4, uint64_t policy) {
    (void)policy;
    sim_tma_load(to, map, barrier, (int32_t[]){c0, c1, c2, c3, c4});
}

INLINE void tma_store_elected(uint32_t from, const tensor_map *map, int32_t c0, int32_t c1, int32_t c2,
                              int32_t c3, int32_t c4) {
    if (elect_one()) sim_tma_store(from, map, (int32_t[]){c0, c1, c2, c3, c4});
}

INLINE void tma_store_commit(void) {
    sim_tma_store_commit();
}

INLINE void tma_store_wait_read(void) {
    sim_tma_store_wait();
}

#endif
