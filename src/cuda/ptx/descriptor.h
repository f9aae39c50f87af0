/* How wgmma is told where an operand lies. Plain arithmetic, which the simulator shares. */
#ifndef FOVEA_PTX_DESCRIPTOR_H
#define FOVEA_PTX_DESCRIPTOR_H

#include "core/common.h"

/* Describes an operand in shared memory, stored in rows of `swizzle_bytes` (128, 64 or 32).
 * `stride_bytes` separates groups of 8 rows. `leading_bytes` separates the panels of a transposed
 * operand that is wider than a row, and is otherwise unused. With `swizzle_bytes` 0, the two separate
 * blocks of 8 x 16 bytes: `leading_bytes` along k. */
INLINE uint64_t matrix_descriptor(uint32_t address, uint32_t leading_bytes, uint32_t stride_bytes,
                                  uint32_t swizzle_bytes) {
    uint32_t mode = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : swizzle_bytes == 32 ? 3 : 0;
    return (uint64_t)(mode << 30 | stride_bytes >> 4) << 32 | (address >> 4 | leading_bytes >> 4 << 16);
}

/* Adds to the low word alone, which spares a carry and leaves the high word a constant. */
INLINE uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes) {
    return (descriptor & 0xffffffff00000000ull) | ((uint32_t)descriptor + (bytes >> 4));
}

#endif
