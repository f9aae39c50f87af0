/* Where a thread is, and how it meets others. Warp-wide functions need all 32 lanes. */
#ifndef FOVEA_PTX_THREAD_H
#define FOVEA_PTX_THREAD_H

#include "core/common.h"
#include "ptx/target.h"

#define ALL_LANES 0xffffffffu

INLINE int32_t thread_index(void) {
    return (int32_t)threadIdx.x;
}

INLINE int32_t thread_count(void) {
    return (int32_t)blockDim.x;
}

INLINE int32_t lane_index(void) {
    return (int32_t)(threadIdx.x % 32);
}

INLINE int32_t block_index(void) {
    return (int32_t)blockIdx.x;
}

INLINE int32_t block_count(void) {
    return (int32_t)gridDim.x;
}

INLINE uint8_t *shared_memory(void) {
    extern __shared__ __align__(1024) uint8_t dynamic_shared[];
    return dynamic_shared;
}

INLINE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

INLINE void sync_block(void) {
    __syncthreads();
}

INLINE void sync_warp(void) {
    __syncwarp();
}

/* Barrier `id`, from 1 to 15, opens when `threads` threads have synced or arrived, in whole warps. */
INLINE void named_sync(int32_t id, int32_t threads) {
    __asm__ volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

INLINE void named_arrive(int32_t id, int32_t threads) {
    __asm__ volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

INLINE int32_t shuffle(int32_t x, int32_t lane) {
    return __shfl_sync(ALL_LANES, x, lane);
}

INLINE uint32_t shuffle_xor(uint32_t x, int32_t mask) {
    return __shfl_xor_sync(ALL_LANES, x, mask);
}

INLINE float shuffle_float(float x, int32_t lane) {
    return __shfl_sync(ALL_LANES, x, lane);
}

INLINE float shuffle_xor_float(float x, int32_t mask) {
    return __shfl_xor_sync(ALL_LANES, x, mask);
}

/* CUDA's headers keep the plain name for a form that no longer compiles. */
#define ballot ballot_of_lanes
INLINE uint32_t ballot(bool vote) {
    return __ballot_sync(ALL_LANES, vote);
}

INLINE bool any_lane(bool vote) {
    return __any_sync(ALL_LANES, vote);
}

INLINE bool all_lanes(bool vote) {
    return __all_sync(ALL_LANES, vote);
}

INLINE int32_t warp_min(int32_t x) {
#if PTX_ARCH >= 800
    return __reduce_min_sync(ALL_LANES, x);
#else
    FOR_UNROLLED (i, 5) x = min_i32(x, (int32_t)shuffle_xor((uint32_t)x, 1 << i));
    return x;
#endif
}

INLINE int32_t warp_max(int32_t x) {
#if PTX_ARCH >= 800
    return __reduce_max_sync(ALL_LANES, x);
#else
    return ~warp_min(~x);
#endif
}

INLINE uint32_t warp_or(uint32_t x) {
#if PTX_ARCH >= 800
    return __reduce_or_sync(ALL_LANES, x);
#else
    FOR_UNROLLED (i, 5) x |= shuffle_xor(x, 1 << i);
    return x;
#endif
}

INLINE uint32_t warp_and(uint32_t x) {
#if PTX_ARCH >= 800
    return __reduce_and_sync(ALL_LANES, x);
#else
    return ~warp_or(~x);
#endif
}

/* True in one lane of the warp, the same each time. */
INLINE bool elect_one(void) {
#if PTX_ARCH >= 900
    uint32_t elected;
    __asm__ volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
    return elected;
#else
    return lane_index() == 0;
#endif
}

INLINE int32_t count_bits(uint32_t x) {
    return __popc(x);
}

/* 32 for 0. */
INLINE int32_t leading_zeros(uint32_t x) {
    return __clz((int)x);
}

/* On global memory; returns the old value. */
INLINE uint64_t atomic_add(uint64_t *counter, uint64_t amount) {
    return atomicAdd((unsigned long long *)counter, (unsigned long long)amount);
}

/* On shared or global memory; returns the old value. */
INLINE int32_t atomic_increment(int32_t *counter) {
    return atomicAdd(counter, 1);
}

INLINE void atomic_max(int32_t *largest, int32_t x) {
    atomicMax(largest, x);
}

/* A kernel may start while its predecessor in the stream still runs. This waits for that one's writes. */
INLINE void await_earlier_kernels(void) {
#if __CUDA_ARCH__ >= 900
    __asm__ volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void release_later_kernels(void) {
#if __CUDA_ARCH__ >= 900
    __asm__ volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* Move registers between the warpgroups of a block; `n` is the new count per thread. */
#define RAISE_REGISTERS(n) __asm__ volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((int)(n)))
#define LOWER_REGISTERS(n) __asm__ volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"((int)(n)))

/* Stop the compiler from moving uses of registers across an asynchronous instruction. */
INLINE void pin_floats(float *x, int n) {
    FOR_UNROLLED (i, n) __asm__ volatile("" : "+f"(x[i])::"memory");
}

/* Tells the compiler that these registers hold nothing, before an instruction that only seems to read them.
 */
INLINE void forget_floats(float *x, int n) {
    FOR_UNROLLED (i, n) __asm__ volatile("" : "=f"(x[i]));
}

/* For an accumulator that its first product overwrites. Before CUDA 13, ptxas serialises wgmma unless it has
 * a value by then. Later versions need none, and schedule the main loop worse with one. */
INLINE void define_accumulator(float *x, int n) {
    int defined = __CUDACC_VER_MAJOR__ < 13 ? n : 0;
    FOR_UNROLLED (i, defined) x[i] = 0;
    pin_floats(x, defined);
}

INLINE void pin_words(uint32_t *x, int n) {
    FOR_UNROLLED (i, n) __asm__ volatile("" : "+r"(x[i])::"memory");
}

INLINE void pin_addresses(uintptr_t *x, int n) {
    FOR_UNROLLED (i, n) __asm__ volatile("" : "+l"(x[i])::"memory");
}

INLINE void pin_ints(int32_t *x, int n) {
    FOR_UNROLLED (i, n) __asm__ volatile("" : "+r"(x[i])::"memory");
}

#endif
