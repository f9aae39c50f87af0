/* Simulated twin of src/cuda/ptx/memory.h. */
#ifndef FOVEA_SIM_PTX_MEMORY_H
#define FOVEA_SIM_PTX_MEMORY_H

#include <string.h>

#include "instructions.h"

INLINE void store_bytes_if(bool wanted, void *to, const uint32_t *words, size_t bytes) {
    if (wanted) memcpy(sim_global(to, bytes, bytes), words, bytes);
}

#define EVICT_NORMAL 0ull
#define EVICT_FIRST 1ull

INLINE void store_if_8(bool wanted, void *to, uint32_t x) {
    store_bytes_if(wanted, to, &x, 1);
}

INLINE void store_if_16(bool wanted, void *to, uint32_t x) {
    store_bytes_if(wanted, to, &x, 2);
}

INLINE void store_if_32(bool wanted, void *to, uint32_t x) {
    store_bytes_if(wanted, to, &x, 4);
}

INLINE void store_if_64(bool wanted, void *to, uint32_t x, uint32_t y) {
    store_bytes_if(wanted, to, (uint32_t[]){x, y}, 8);
}

INLINE void store_if_128(bool wanted, void *to, uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
    store_bytes_if(wanted, to, (uint32_t[]){x, y, z, w}, 16);
}

INLINE void add_float_if(bool wanted, float *to, float x) {
    if (wanted) *(float *)sim_global(to, 4, 4) += x;
}

INLINE void load_global_128(uint32_t *r, const void *from) {
    memcpy(r, sim_global(from, 16, 16), 16);
}

INLINE void prefetch_to_l2(const void *from, int32_t bytes) {
    assert((uintptr_t)from % 16 == 0 && bytes % 16 == 0);
    sim_require_allocated(from, (size_t)bytes);
}

INLINE void prefetch_line(const void *from) {
    sim_require_allocated(from, 1);
}

INLINE uint32_t load_shared_8(uint32_t address) {
    return *(const uint8_t *)sim_shared(address, 1, 1);
}

INLINE uint32_t load_shared_16(uint32_t address) {
    return *(const uint16_t *)sim_shared(address, 2, 2);
}

INLINE uint32_t load_shared_32(uint32_t address) {
    return *(const uint32_t *)sim_shared(address, 4, 4);
}

INLINE void load_shared_128(uint32_t *r, uint32_t address) {
    memcpy(r, sim_shared(address, 16, 16), 16);
}

INLINE void store_shared_16(uint32_t address, uint16_t x) {
    *(uint16_t *)sim_shared(address, 2, 2) = x;
}

INLINE void store_shared_32(uint32_t address, uint32_t x) {
    *(uint32_t *)sim_shared(address, 4, 4) = x;
}

INLINE void store_shared_64(uint32_t address, uint32_t x, uint32_t y) {
    uint32_t words[] = {x, y};
    memcpy(sim_shared(address, 8, 8), words, 8);
}

INLINE void store_shared_128(uint32_t address, uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
    uint32_t words[] = {x, y, z, w};
    memcpy(sim_shared(address, 16, 16), words, 16);
}

INLINE void load_matrix_x4(uint32_t *r, uint32_t address) {
    sim_load_matrices(r, address, false);
}

INLINE void load_matrix_x4_transposed(uint32_t *r, uint32_t address) {
    sim_load_matrices(r, address, true);
}

INLINE void store_matrix_x4(uint32_t address, const uint32_t *r) {
    sim_store_matrices(r, address);
}

INLINE void copy_async_16(uint32_t to, const void *from, bool wanted) {
    sim_copy_async(to, from, wanted ? 16 : 0);
}

INLINE void copy_async_up_to_16(uint32_t to, const void *from, int32_t bytes) {
    if (bytes > 0) sim_copy_async(to, from, (size_t)min_i32(bytes, 16));
}

INLINE void copy_commit(void) {
    sim_copy_commit();
}

#define COPY_WAIT(n) sim_copy_wait(n)

#endif
