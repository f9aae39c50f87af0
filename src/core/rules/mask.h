/* Reading boolean and bit-packed masks, 32 keys at a time. */
#ifndef FOVEA_CORE_RULES_MASK_H
#define FOVEA_CORE_RULES_MASK_H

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

INLINE int32_t mask_columns(const fv_view *mask) {
    return mask->shape[CHANNEL] == 1 ? (int32_t)MAX_EXTENT : mask->shape[CHANNEL];
}

INLINE const uint8_t *mask_byte(const fv_view *mask, int64_t element) {
    return (const uint8_t *)mask->data + (mask->dtype == FOVEA_BIT ? element >> 3 : element);
}

/* One column of the mask row at offset `row`, as mask_word has it. */
INLINE bool mask_allows(const fv_view *mask, int64_t row, int32_t column) {
    if (column < 0 || column >= mask_columns(mask)) return column < 0;
    int64_t element = row + column * mask->stride[CHANNEL];
    return *mask_byte(mask, element) & (mask->dtype == FOVEA_BIT ? 1u << (element & 7) : 0xffu);
}

/* The next three are the parts of mask_word. None branches on `row` or `first`, so that a warp which
 * votes on the first stays converged through the others. */
INLINE bool mask_word_is_aligned(const fv_view *mask, int64_t row, int32_t first) {
    uint32_t misfit = (uint32_t)(uintptr_t)mask_byte(mask, row + first) % 4;
    misfit |= mask->dtype == FOVEA_BIT ? (uint32_t)(row + first) % 8 : 0;
    return (misfit == 0) & (mask->stride[CHANNEL] == 1) & (first >= 0) & (first + 32 <= mask->shape[CHANNEL]);
}

INLINE uint32_t load_mask_word(const fv_view *mask, int64_t row, int32_t first) {
    const uint8_t *start = mask_byte(mask, row + first);
    if (mask->dtype == FOVEA_BIT) return load_aligned_word(start);
    uint32_t word = 0;
    FOR_UNROLLED (i, 8) word |= nonzero_bytes(load_aligned_word(start + 4 * i)) << 4 * i;
    return word;
}

INLINE uint32_t gather_mask_word(const fv_view *mask, int64_t row, int32_t first) {
    int32_t columns = mask_columns(mask);
    uint32_t word = 0;
    NO_UNROLL for (int32_t i = 0; i < 32 && columns > 0; i++) {
        int64_t element = row + clamp_i32(first + i, 0, columns - 1) * mask->stride[CHANNEL];
        uint32_t bits = mask->dtype == FOVEA_BIT ? 1u << (element & 7) : 0xffu;
        word |= (uint32_t)((*mask_byte(mask, element) & bits) != 0) << i;
    }
    return (word & low_bits(columns - first)) | low_bits(-first);
}

/* Bit i tells whether column `first + i` of the mask row at offset `row` is true. Columns before 0,
 * the keys ahead of a tree, are true; columns past the last are false, and are not read. */
INLINE uint32_t mask_word(const fv_view *mask, int64_t row, int32_t first) {
    return mask_word_is_aligned(mask, row, first) ? load_mask_word(mask, row, first)
                                                  : gather_mask_word(mask, row, first);
}

#endif
