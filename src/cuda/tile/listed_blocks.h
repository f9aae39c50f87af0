/* A block list as the blocks of a kernel, whose `size` in keys divides the list's key_block. An entry stands
 * for key_block / size of them, which have consecutive places. */
#ifndef FOVEA_CUDA_TILE_LISTED_BLOCKS_H
#define FOVEA_CUDA_TILE_LISTED_BLOCKS_H

#include "core/rules/lists.h"
#include "cuda/shared/work.h"

INLINE int32_t count_places(const fv_lists *lists, fv_list list, int32_t size) {
    return list.count * (int32_t)((uint32_t)lists->key_block / (uint32_t)size);
}

/* The block after a sequence's end, where nothing is loaded and every key is hidden. */
INLINE int32_t block_beyond(fv_sequence s, int32_t size) {
    return ceil_div(s.kv.length, size);
}

/* The block at a place; block_beyond for a bad entry, and for a place before or after the list. */
INLINE int32_t block_at(const fv_lists *lists, fv_list list, fv_sequence s, int32_t size, int32_t place) {
    uint32_t places = (uint32_t)lists->key_block / (uint32_t)size, i = quotient((uint32_t)place, places);
    int64_t entry = i < (uint32_t)list.count ? (uint32_t)list.entries[i] : UINT32_MAX;
    return (int32_t)min_i64(entry * places + ((uint32_t)place - i * places), block_beyond(s, size));
}

#endif
