/* Loads, stores and copies that C cannot express. A uint32_t address is in shared memory. */
#ifndef FOVEA_PTX_MEMORY_H
#define FOVEA_PTX_MEMORY_H

#include "core/common.h"
#include "ptx/target.h"

/* How readily L2 gives up the lines that a load brings in. */
#define EVICT_NORMAL 0x1000000000000000ull
#define EVICT_FIRST 0x12f0000000000000ull

/* Predicated stores to global memory: no branch, so the warp stays converged. */
#define PREDICATED(instruction) "{.reg .pred p; setp.ne.b32 p, %0, 0; @p " instruction ";}"

INLINE void store_if_8(bool wanted, void *to, uint32_t x) {
    __asm__ volatile(PREDICATED("st.global.b8 [%1], %2")::"r"((int)wanted), "l"(to), "r"(x));
}

INLINE void store_if_16(bool wanted, void *to, uint32_t x) {
    __asm__ volatile(PREDICATED("st.global.b16 [%1], %2")::"r"((int)wanted), "l"(to), "h"((uint16_t)x));
}

INLINE void store_if_32(bool wanted, void *to, uint32_t x) {
    __asm__ volatile(PREDICATED("st.global.b32 [%1], %2")::"r"((int)wanted), "l"(to), "r"(x));
}

INLINE void store_if_64(bool wanted, void *to, uint32_t x, uint32_t y) {
    __asm__ volatile(PREDICATED("st.global.v2.b32 [%1], {%2, %3}")::"r"((int)wanted), "l"(to), "r"(x),
                     "r"(y));
}

INLINE void store_if_128(bool wanted, void *to, uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
    __asm__ volatile(PREDICATED("st.global.v4.b32 [%1], {%2, %3, %4, %5}")::"r"((int)wanted), "l"(to), "r"(x),
                     "r"(y), "r"(z), "r"(w));
}

/* Adds in L2. A thread's additions and stores to one address keep their order. */
INLINE void add_float_if(bool wanted, float *to, float x) {
    __asm__ volatile(PREDICATED("red.global.add.f32 [%1], %2")::"r"((int)wanted), "l"(to), "f"(x));
}

INLINE void load_global_128(uint32_t *r, const void *from) {
    uint4 words = *(const uint4 *)from;
    r[0] = words.x, r[1] = words.y, r[2] = words.z, r[3] = words.w;
}

/* Asks L2 for bytes that will be read once; `from` and `bytes` are multiples of 16. Every write passes
 * through L2, so this may come before await_earlier_kernels. */
INLINE void prefetch_to_l2(const void *from, int32_t bytes) {
    __asm__ volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes),
                     "l"(EVICT_FIRST));
}

/* Asks L2 for the bytes around `from`, on any architecture. */
INLINE void prefetch_line(const void *from) {
    __asm__ volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

INLINE uint32_t load_shared_8(uint32_t address) {
    uint32_t x;
    __asm__ volatile("ld.shared.u8 %0, [%1];" : "=r"(x) : "r"(address) : "memory");
    return x;
}

/* Volatile, or ptxas keeps the value in a register rather than read it again. */
INLINE uint32_t load_shared_16(uint32_t address) {
    uint32_t x;
    __asm__ volatile("ld.volatile.shared.u16 %0, [%1];" : "=r"(x) : "r"(address) : "memory");
    return x;
}

INLINE uint32_t load_shared_32(uint32_t address) {
    uint32_t x;
    __asm__ volatile("ld.shared.b32 %0, [%1];" : "=r"(x) : "r"(address) : "memory");
    return x;
}

INLINE void load_shared_128(uint32_t *r, uint32_t address) {
    __asm__ volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(address)
                     : "memory");
}

INLINE void store_shared_16(uint32_t address, uint16_t x) {
    __asm__ volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(x) : "memory");
}

INLINE void store_shared_32(uint32_t address, uint32_t x) {
    __asm__ volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(x) : "memory");
}

INLINE void store_shared_64(uint32_t address, uint32_t x, uint32_t y) {
    __asm__ volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(x), "r"(y) : "memory");
}

INLINE void store_shared_128(uint32_t address, uint32_t x, uint32_t y, uint32_t z, uint32_t w) {
    __asm__ volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x), "r"(y), "r"(z), "r"(w)
                     : "memory");
}

/* Four 8x8 matrices of 16-bit elements. Lane 8 m + i gives the address of row i of matrix m, and r[m]
 * holds elements 2 (lane % 4) and the next of its row lane / 4. */
INLINE void load_matrix_x4(uint32_t *r, uint32_t address) {
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(address)
                     : "memory");
}

INLINE void load_matrix_x4_transposed(uint32_t *r, uint32_t address) {
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(address)
                     : "memory");
}

/* The inverse of load_matrix_x4, from sm_90. */
INLINE void store_matrix_x4(uint32_t address, const uint32_t *r) {
    __asm__ volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                     "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                     : "memory");
}

/* Copies 16 bytes from global memory, or writes zeros and reads nothing. A thread closes a group of
 * copies with copy_commit; COPY_WAIT(n) returns when at most n of its groups are pending. */
#if PTX_ARCH >= 800
/* No eviction hint: with one, ptxas 13.0 can encode an instruction that faults on Hopper. */
INLINE void copy_async_16(uint32_t to, const void *from, bool wanted) {
    __asm__ volatile(
        "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;}" ::"r"(
            to),
        "l"(from), "r"((int)wanted)
        : "memory");
}

/* Reads only the first `bytes` of the 16 and writes zeros for the rest. If there are none it does nothing. */
INLINE void copy_async_up_to_16(uint32_t to, const void *from, int32_t bytes) {
    __asm__ volatile(
        "{.reg .pred p; setp.gt.s32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2;}" ::"r"(to),
        "l"(from), "r"(min_i32(bytes, 16))
        : "memory");
}

INLINE void copy_commit(void) {
    __asm__ volatile("cp.async.commit_group;" ::: "memory");
}

#define COPY_WAIT(n) __asm__ volatile("cp.async.wait_group %0;" ::"n"(n) : "memory")
#else
/* Plain C, so that the compiler may issue several loads before the first store. */
INLINE void copy_async_16(uint32_t to, const void *from, bool wanted) {
    *(uint4 *)__cvta_shared_to_generic(to) = wanted ? __ldg((const uint4 *)from) : make_uint4(0, 0, 0, 0);
}

INLINE void copy_commit(void) {
}

#define COPY_WAIT(n) ((void)0)
#endif

#endif
