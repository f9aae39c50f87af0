/* Clearing the rows of the outputs that belong to no sequence. */
#ifndef FOVEA_CUDA_KERNELS_SUPPORT_COMBINE_PADDING_H
#define FOVEA_CUDA_KERNELS_SUPPORT_COMBINE_PADDING_H

#include "core/rules/element.h"
#include "cuda/kernels/support/combine/rows.h"

/* Rows `tokens` of a batch entry, of which this block takes part `part` of `parts`. */
INLINE void clear_rows(const fv_tiled *t, int32_t entry, fv_interval tokens, int32_t part, int32_t parts) {
    const fv_attention *a = &t->problem;
    int32_t warps = parts * WARPS, lane = lane_index();
    bool by_words = !t->epilogue.via_partials && a->out.layout == FOVEA_STRIDED;
    for (int32_t token = tokens.begin + part * WARPS + thread_index() / 32; token < tokens.end;
         token += warps) {
        for (int32_t head = lane; head < a->heads; head += 32) {
            if (a->lse.dtype) ((float *)a->lse.data)[row_offset(&a->lse, entry, token, head)] = -INFINITY;
            if (a->row_max.dtype)
                ((float *)a->row_max.data)[row_offset(&a->row_max, entry, token, head)] = -INFINITY;
        }
        for (int32_t head = 0; head < a->heads; head++) {
            int64_t row = row_offset(&a->out, entry, token, head);
            if (by_words) {
                uint32_t *words = (uint32_t *)((uint8_t *)a->out.data + row * t->out_bytes);
                for (int32_t i = lane; i < a->dim_v * t->out_bytes / 4; i += 32) words[i] = 0;
            } else {
                for (int32_t c = lane; c < a->dim_v; c += 32)
                    store_element(a->out.data, a->out.dtype, row + channel_offset(&a->out, c), 0);
            }
        }
    }
}

INLINE void clear_padding(const fv_tiled *t) {
    const fv_attention *a = &t->problem;
    const fv_sequences *seqs = &a->q_seqs;
    if (seqs->offsets) { /* before the first sequence and after the last */
        fv_interval head = {0, clamp_i32(seqs->offsets[0], 0, seqs->capacity)};
        fv_interval tail = {clamp_i32(seqs->offsets[a->batch], 0, seqs->capacity), seqs->capacity};
        clear_rows(t, 0, head, block_index(), block_count());
        clear_rows(t, 0, tail, block_index(), block_count());
    }
    if (!seqs->lengths) return;
    int32_t parts = max_i32(block_count() / a->batch, 1);
    for (int32_t i = block_index(); i < a->batch * parts; i += block_count()) {
        fv_span span = find_span(seqs, i / parts);
        int32_t end = seqs->offsets ? min_i32(seqs->offsets[i / parts + 1], seqs->capacity) : seqs->capacity;
        fv_interval unused = {span.first + span.length, end};
        clear_rows(t, span.entry, unused, i % parts, parts);
    }
}

#endif
