/* Copying the chunk in which a row ends, where the tensor may end there too. */
#ifndef FOVEA_CUDA_TILE_LAST_CHUNK_H
#define FOVEA_CUDA_TILE_LAST_CHUNK_H

#include "ptx/memory.h"
#include "ptx/thread.h"

/* copy_async_up_to_16, in a tensor whose bytes stop at `end`. compute-sanitizer takes that for a read of all
 * 16 and would stop the user's program, so a chunk that reaches past the end is copied by ordinary loads. */
INLINE void copy_row_chunk(uint32_t to, const uint8_t *from, int32_t bytes, uintptr_t end) {
    if (!RARELY((uintptr_t)from + 16 > end)) {
        copy_async_up_to_16(to, from, bytes);
        return;
    }
    NO_UNROLL for (int32_t at = 0; at < 16; at += 2) {
        uint32_t low = at < bytes ? from[at] : 0, high = at + 1 < bytes ? from[at + 1] : 0;
        store_shared_16(to + (uint32_t)at, (uint16_t)(high << 8 | low));
    }
}

#endif
