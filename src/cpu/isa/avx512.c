/* The kernel for x86-64 with AVX-512 F, BW, DQ and VL. */
#define ARCHITECTURE "avx512"
enum { PACK = 1, PANEL_VECTORS = 3, KEY_BLOCK = 64 };

#include "cpu/isa/avx512.h"
#include "cpu/products/f32.h"
#include "cpu/products/strips.h"

#include "cpu/kernel/entries.h"

const fv_cpu_kernel fv_kernel_avx512 = KERNEL_ENTRIES;
