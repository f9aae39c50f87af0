/* The kernel for bf16 tensors on x86-64 with AVX512-BF16. */
#define ARCHITECTURE "avx512_bf16"
enum { PACK = 2, PANEL_VECTORS = 4, KEY_BLOCK = 64 };

#include "cpu/isa/avx512.h"

FORCE_INLINE vec multiply_add_packets(vec a, vec b, vec sums) {
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

#include "cpu/products/bf16.h"
#include "cpu/products/strips.h"

#include "cpu/kernel/entries.h"

const fv_cpu_kernel fv_kernel_avx512_bf16 = KERNEL_ENTRIES;
