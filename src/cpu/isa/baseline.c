/* The kernel for any processor, in whatever instructions the compiler's default target has. */
#define ARCHITECTURE "baseline"
enum { LANES = 4, REGISTERS = 16, PACK = 1, PANEL_VECTORS = 3, KEY_BLOCK = 64 };

#include "cpu/isa/generic.h"
#include "cpu/products/f32.h"
#include "cpu/products/strips.h"

#include "cpu/kernel/entries.h"

const fv_cpu_kernel fv_kernel_baseline = KERNEL_ENTRIES;
