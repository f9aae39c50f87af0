/* Reading boolean and bit-packed masks, 32 keys at a time. */
#ifndef FOVEA_CORE_MASK_H
#define FOVEA_CORE_MASK_H

#include <string.h>

#include "core/problem.h"

/* The lowest `count` bits; any count is allowed. */
INLINE uint32_t low_bits(int32_t count) {
    return (uint32_t)(((uint64_t)1 << clamp_i32(count, 0, 32)) - 1);
}

/* Bit i is set if begin <= i < end. */
INLINE uint32_t bit_range(int32_t begin, int32_t end) {
    return low_bits(end) & ~low_bits(begin);
}

INLINE uint32_t load_aligned_word(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, __builtin_assume_aligned(bytes, sizeof word), sizeof word);
    return word;
}

/* Bit i is set if byte i of `word` is not zero. */
INLINE uint32_t nonzero_bytes(uint32_t word) {
    uint32_t tops = (((word & 0x7f7f7f7fu) + 0x7f7f7f7fu) | word) & 0x80808080u;
    return tops * 0x00204081u >> 28;
}

/* Bit i tells whether column `first + i` of the mask row at offset `row` is true. Columns before 0,
 * the keys ahead of a tree, are true; columns past the last are false, and are not read. */
INLINE uint32_t mask_word(const fv_view *mask, int64_t row, int32_t first) {
    const uint8_t *bytes = (const uint8_t *)mask->data;
    bool packed = mask->dtype == FOVEA_BIT;
    int32_t columns = mask->shape[CHANNEL] == 1 ? (int32_t)MAX_EXTENT : mask->shape[CHANNEL];
    int32_t begin = clamp_i32(-first, 0, 32), end = clamp_i32(columns - first, 0, 32);
    uint32_t word = low_bits(begin);

    if (end - begin == 32 && mask->stride[CHANNEL] == 1) {
        int64_t at = row + first;
        const uint8_t *start = bytes + (packed ? at >> 3 : at);
        bool aligned = (uintptr_t)start % 4 == 0;
        if (aligned && packed && at % 8 == 0) return load_aligned_word(start);
        if (aligned && !packed) {
            FOR_UNROLLED (i, 8) word |= nonzero_bytes(load_aligned_word(start + 4 * i)) << 4 * i;
            return word;
        }
    }
    NO_UNROLL for (int32_t i = begin; i < end; i++) {
        int64_t at = row + (first + i) * mask->stride[CHANNEL];
        word |= (uint32_t)(packed ? bytes[at >> 3] >> (at & 7) & 1 : bytes[at] != 0) << i;
    }
    return word;
}

#endif
