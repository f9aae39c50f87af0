/* Clearing the rows of the outputs that belong to no sequence. With `by_words`, the rows of `out` are known
 * to be aligned words that follow each other. */
#ifndef FOVEA_CUDA_TILE_PADDING_H
#define FOVEA_CUDA_TILE_PADDING_H

#include "core/rules/element.h"
#include "core/rules/sequence.h"
#include "ptx/thread.h"

/* Rows `tokens` of a batch entry, of which this block takes part `part` of `parts`. */
INLINE void clear_rows(const fv_attention *a, bool by_words, int32_t entry, fv_interval tokens, int32_t part,
                       int32_t parts) {
    int32_t block_warps = thread_count() / 32, lane = lane_index(), bytes = dtype_bytes(a->out.dtype);
    int64_t warps = (int64_t)parts * block_warps, warp = (int64_t)part * block_warps + thread_index() / 32;
    NO_UNROLL for (int64_t at = tokens.begin + warp; at < tokens.end; at += warps) {
        int32_t token = (int32_t)at;
        NO_UNROLL for (int32_t head = lane; head < a->heads; head += 32) {
            if (a->lse.dtype) ((float *)a->lse.data)[row_offset(&a->lse, entry, token, head)] = -INFINITY;
            if (a->row_max.dtype)
                ((float *)a->row_max.data)[row_offset(&a->row_max, entry, token, head)] = -INFINITY;
        }
        NO_UNROLL for (int32_t head = 0; head < a->heads; head++) {
            int64_t row = row_offset(&a->out, entry, token, head);
            if (by_words) {
                uint32_t *words = (uint32_t *)((uint8_t *)a->out.data + row * bytes);
                NO_UNROLL for (int32_t i = lane; i < a->dim_v * bytes / 4; i += 32) words[i] = 0;
            } else {
                NO_UNROLL for (int32_t c = lane; c < a->dim_v; c += 32)
                    store_element(a->out.data, a->out.dtype, row + channel_offset(&a->out, c), 0);
            }
        }
    }
}

INLINE void clear_padding(const fv_attention *a, bool by_words) {
    const fv_sequences *seqs = &a->q_seqs;
    if (seqs->offsets) { /* before the first sequence and after the last */
        fv_interval head = {0, clamp_i32(seqs->offsets[0], 0, seqs->capacity)};
        fv_interval tail = {clamp_i32(seqs->offsets[a->batch], 0, seqs->capacity), seqs->capacity};
        clear_rows(a, by_words, 0, head, block_index(), block_count());
        clear_rows(a, by_words, 0, tail, block_index(), block_count());
    }
    if (!seqs->lengths) return;
    int32_t parts = max_i32(block_count() / a->batch, 1);
    for (int32_t i = block_index(); i < a->batch * parts; i += block_count()) {
        fv_span span = find_span(seqs, i / parts);
        int32_t end = seqs->offsets ? min_i32(seqs->offsets[i / parts + 1], seqs->capacity) : seqs->capacity;
        fv_interval unused = {span.first + span.length, end};
        clear_rows(a, by_words, span.entry, unused, i % parts, parts);
    }
}

#endif
