/* Classifies the key blocks of every row of a mask, once for all the heads that share it, so that a
 * matrix kernel skips the hidden blocks and does not test the open ones. */
#include "cuda/kernels/kernel.h"

#include "core/rules/mask.h"
#include "cuda/shared/params.h"

/* A warp summarises 32 blocks of one row, reading 32 keys to a lane at a time. */
INLINE void summarize_blocks(const fv_view *mask, int64_t row, int32_t first_block, int32_t keys,
                             uint32_t *to) {
    int32_t blocks = min_i32(ceil_div(mask->shape[CHANNEL], keys) - first_block, 32);
    uint32_t any = 0, gaps = ~low_bits(blocks);
    for (int32_t key = 32 * lane_index(); key < blocks * keys; key += 32 * 32) {
        uint32_t word = mask_word(mask, row, first_block * keys + key), block = 1u << key / keys;
        if (word != 0) any |= block;
        if (word != ~0u) gaps |= block;
    }
    any = warp_or(any), gaps = warp_or(gaps);
    if (lane_index() == 0) to[0] = any, to[1] = ~gaps;
}

KERNEL(fv_tiled, t) {
    follow_earlier_kernels();
    const fv_view *summary = &t->mask_summary, *mask = &t->problem.mask;
    const int32_t *shape = summary->shape;
    int64_t rows = (int64_t)shape[BATCH] * shape[TOKEN], warps = (int64_t)block_count() * (V_THREADS / 32);
    for (int64_t i = block_index() * (V_THREADS / 32) + thread_index() / 32; i < rows; i += warps) {
        int32_t entry = (int32_t)(i / shape[TOKEN]), token = (int32_t)(i % shape[TOKEN]);
        for (int32_t head = 0; head < shape[HEAD]; head++)
            for (int32_t word = 0; word < shape[CHANNEL]; word += 2)
                summarize_blocks(mask, row_offset(mask, entry, token, head), word / 2 * 32, t->tiling.keys,
                                 (uint32_t *)summary->data + row_offset(summary, entry, token, head) + word);
    }
}
