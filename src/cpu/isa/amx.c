/* The kernel for bf16 tensors on x86-64 with AMX. tests/amx builds the same on a model of its instructions.
 */
#include "cpu/isa/amx.h"

#include "cpu/isa/avx512.h"

/* GCC's intrinsics do not tell it that they read and write memory. Pitches are in packets. */
#define TILE_LOAD_CONFIGURATION(from) __asm__ volatile("ldtilecfg (%0)" : : "r"(from) : "memory")
#define TILE_STORE_CONFIGURATION(to) __asm__ volatile("sttilecfg (%0)" : : "r"(to) : "memory")
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile : :)
#define TILE_LOAD(tile, from, pitch) \
    __asm__ volatile("tileloadd (%0,%1,4), %%tmm" #tile : : "r"(from), "r"(pitch) : "memory")
#define TILE_STORE(tile, to, pitch) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,4)" : : "r"(to), "r"(pitch) : "memory")
#define TILE_MULTIPLY_ADD(sums, left, right) \
    __asm__ volatile("tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)

#include "cpu/products/bf16.h"
#include "cpu/products/tiles.h"

#include "cpu/kernel/entries.h"

const fv_cpu_kernel fv_kernel_amx = KERNEL_ENTRIES;
