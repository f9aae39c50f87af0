/* Simulated twin of src/cuda/ptx/thread.h. */
#ifndef FOVEA_SIM_PTX_THREAD_H
#define FOVEA_SIM_PTX_THREAD_H

#include "instructions.h"
#include "ptx/math.h"

#define ALL_LANES 0xffffffffu

INLINE int32_t thread_index(void) {
    return sim_thread_index();
}

INLINE int32_t thread_count(void) {
    return sim_thread_count();
}

INLINE int32_t lane_index(void) {
    return sim_thread_index() % 32;
}

INLINE int32_t block_index(void) {
    return sim_block_index();
}

INLINE int32_t block_count(void) {
    return sim_block_count();
}

INLINE uint8_t *shared_memory(void) {
    return sim_shared_memory();
}

INLINE uint32_t shared_address(const void *pointer) {
    return sim_shared_address(pointer);
}

INLINE void sync_block(void) {
    sim_named_barrier(0, 0, true);
}

INLINE void sync_warp(void) {
    sim_exchange("sync_warp", 0);
}

INLINE void named_sync(int32_t id, int32_t threads) {
    sim_named_barrier(id, threads, true);
}

INLINE void named_arrive(int32_t id, int32_t threads) {
    sim_named_barrier(id, threads, false);
}

INLINE int32_t shuffle(int32_t x, int32_t lane) {
    return (int32_t)sim_exchange("shuffle", (uint32_t)x)[lane & 31];
}

INLINE uint32_t shuffle_xor(uint32_t x, int32_t mask) {
    return sim_exchange("shuffle_xor", x)[(lane_index() ^ mask) & 31];
}

INLINE float shuffle_float(float x, int32_t lane) {
    return bits_float((uint32_t)shuffle((int32_t)float_bits(x), lane));
}

INLINE float shuffle_xor_float(float x, int32_t mask) {
    return bits_float(shuffle_xor(float_bits(x), mask));
}

INLINE int32_t warp_min(int32_t x) {
    const uint32_t *lanes = sim_exchange("warp_min", (uint32_t)x);
    for (int lane = 0; lane < 32; lane++) x = min_i32(x, (int32_t)lanes[lane]);
    return x;
}

INLINE int32_t warp_max(int32_t x) {
    const uint32_t *lanes = sim_exchange("warp_max", (uint32_t)x);
    for (int lane = 0; lane < 32; lane++) x = max_i32(x, (int32_t)lanes[lane]);
    return x;
}

INLINE uint32_t warp_or(uint32_t x) {
    const uint32_t *lanes = sim_exchange("warp_or", (uint32_t)x);
    for (int lane = 0; lane < 32; lane++) x |= lanes[lane];
    return x;
}

INLINE uint32_t warp_and(uint32_t x) {
    return ~warp_or(~x);
}

INLINE uint32_t ballot(bool vote) {
    return warp_or((uint32_t)vote << lane_index());
}

INLINE bool any_lane(bool vote) {
    return ballot(vote) != 0;
}

INLINE bool all_lanes(bool vote) {
    return ballot(vote) == ALL_LANES;
}

INLINE bool elect_one(void) {
    sim_exchange("elect", 0);
    return lane_index() == 0;
}

INLINE int32_t count_bits(uint32_t x) {
    return __builtin_popcount(x);
}

INLINE int32_t leading_zeros(uint32_t x) {
    return x ? __builtin_clz(x) : 32;
}

INLINE uint64_t atomic_add(uint64_t *counter, uint64_t amount) {
    uint64_t old = *(uint64_t *)sim_global(counter, 8, 8);
    *counter = old + amount;
    return old;
}

INLINE int32_t atomic_increment(int32_t *counter) {
    return (*counter)++;
}

INLINE void atomic_max(int32_t *largest, int32_t x) {
    *largest = max_i32(*(int32_t *)sim_global(largest, 4, 4), x);
}

INLINE void await_earlier_kernels(void) {
    sim_await_earlier_kernels();
}

INLINE void release_later_kernels(void) {
}

#define RAISE_REGISTERS(n) sim_set_registers(n, true)
#define LOWER_REGISTERS(n) sim_set_registers(n, false)

INLINE void pin_floats(float *x, int n) {
    (void)x, (void)n;
}

INLINE void forget_floats(float *x, int n) {
    for (int i = 0; i < n; i++) x[i] = NAN;
}

INLINE void define_accumulator(float *x, int n) {
    (void)x, (void)n;
}

INLINE void pin_words(uint32_t *x, int n) {
    (void)x, (void)n;
}

INLINE void pin_addresses(uintptr_t *x, int n) {
    (void)x, (void)n;
}

INLINE void pin_ints(int32_t *x, int n) {
    (void)x, (void)n;
}

#endif
