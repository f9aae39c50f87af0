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

INLINE bool mask_element(const fv_view *mask, int64_t element) {
    return *mask_byte(mask, element) & (mask->dtype == FOVEA_BIT ? 1u << (element & 7) : 0xffu);
}

/* One column of the mask row at offset `row`, as mask_word has it. */
INLINE bool mask_allows(const fv_view *mask, int64_t row, int32_t column) {
    if (column < 0 || column >= mask_columns(mask)) return column < 0;
    return mask_element(mask, row + column * mask->stride[CHANNEL]);
}

/* The next three give `count` columns from `first`, or 32 if that is fewer. Higher bits are undefined. */

/* The loads do not depend on each other, so a GPU waits only once. They are aligned words, and then single
 * bytes where the row ends within a word. */
INLINE uint32_t load_mask_bytes(const uint8_t *first, int32_t count) {
    int32_t lead = (int32_t)((uintptr_t)first % 4), end = count > 0 ? min_i32(lead + count, 36) : 0;
    const uint8_t *words = first - lead;
    uint64_t columns = 0;
    FOR_UNROLLED (i, 9)
        columns |= (uint64_t)nonzero_bytes(4 * i + 4 <= end ? load_aligned_word(words + 4 * i) : 0) << 4 * i;
    uint32_t rest = 0;
    FOR_UNROLLED (i, 3) rest |= (i < (end & 3) ? words[(end & -4) + i] : 0u) << 8 * i;
    return (uint32_t)((columns | (uint64_t)nonzero_bytes(rest) << (end & -4)) >> lead);
}

INLINE uint32_t load_mask_bits(const fv_view *mask, int64_t first, int32_t count) {
    int32_t lead = (int32_t)(first & 7), end = count > 0 ? lead + min_i32(count, 32) : 0;
    const uint8_t *bytes = mask_byte(mask, first);
    uint64_t columns = 0;
    FOR_UNROLLED (i, 5) columns |= (uint64_t)(8 * i < end ? bytes[i] : 0) << 8 * i;
    return (uint32_t)(columns >> lead);
}

INLINE uint32_t gather_mask_columns(const fv_view *mask, int64_t first, int32_t count) {
    uint32_t columns = 0;
    NO_UNROLL for (int32_t i = 0; i < 32; i++, first += mask->stride[CHANNEL]) columns |=
        (uint32_t)(i < count && mask_element(mask, first)) << i;
    return columns;
}

/* Bit i tells whether column `first + i` of the mask row at offset `row` is true. Columns before 0,
 * the keys ahead of a tree, are true; columns past the last are false, and are not read. */
INLINE uint32_t mask_word(const fv_view *mask, int64_t row, int32_t first) {
    int32_t column = max_i32(first, 0), ahead = min_i32(column - first, 32);
    int32_t count = mask_columns(mask) - column;
    uint32_t columns = mask->stride[CHANNEL] != 1
                           ? gather_mask_columns(mask, row + column * mask->stride[CHANNEL], count)
                       : mask->dtype == FOVEA_BIT ? load_mask_bits(mask, row + column, count)
                                                  : load_mask_bytes(mask_byte(mask, row + column), count);
    return (uint32_t)((uint64_t)(columns & low_bits(count)) << ahead) | low_bits(ahead);
}

#endif
