/* Copies a view that the hardware cannot address to one that it can. A thread assembles 16 bytes of
 * the copy; the host picks the order of the pieces so that a warp's reads fall close together. */
#include "cuda/kernels/kernel.h"

#include "core/rules/owner.h"
#include "cuda/shared/operation_params.h"
#include "ptx/memory.h"

enum { PIECE_WORDS = REPACK_PIECE_BYTES / 4 };

/* Takes the lowest digit off a mixed-radix number. */
INLINE int32_t take_digit(uint64_t *number, int32_t radix) {
    uint64_t rest = *number / (uint32_t)radix;
    int32_t digit = (int32_t)(*number - rest * (uint32_t)radix);
    *number = rest;
    return digit;
}

INLINE uint32_t load_bits(const uint8_t *from, int bytes) {
    return bytes == 4 ? *(const uint32_t *)from : bytes == 2 ? *(const uint16_t *)from : *from;
}

INLINE void copy_piece(const fv_repack_params *p, int bytes, fv_place place, int32_t head, int32_t piece) {
    const fv_view *from = &p->from, *to = &p->to;
    int32_t width = REPACK_PIECE_BYTES / bytes, channel = piece * width;
    int32_t given = from->shape[CHANNEL] - channel, wanted = to->shape[CHANNEL] - channel;
    uint32_t words[PIECE_WORDS] = {0};
    if (given > 0) {
        /* A piece never crosses a block of 32 channels. */
        int64_t step = from->layout == FOVEA_BLOCKED_32 ? 1 : from->stride[CHANNEL];
        const uint8_t *source = (const uint8_t *)from->data +
                                (head_offset(from, place, head) + channel_offset(from, channel)) * bytes;
        if (step == 1 && given >= width && (uintptr_t)source % REPACK_PIECE_BYTES == 0) {
            load_global_128(words, source);
        } else {
            FOR_UNROLLED (i, REPACK_PIECE_BYTES / bytes)
                words[i * bytes / 4] |= (i < given ? load_bits(source + i * step * bytes, bytes) : 0)
                                        << i * bytes % 4 * 8;
        }
    }

    uint8_t *target = (uint8_t *)to->data + (head_offset(to, place, head) + channel) * bytes;
    if (wanted >= width && (uintptr_t)target % REPACK_PIECE_BYTES == 0) {
        store_if_128(true, target, words[0], words[1], words[2], words[3]);
    } else {
        FOR_UNROLLED (i, REPACK_PIECE_BYTES)
            store_if_8(i / bytes < wanted, target + i, words[i / 4] >> i % 4 * 8);
    }
}

KERNEL(fv_repack_params, p) {
    follow_earlier_kernels();
    int64_t step = (int64_t)block_count() * V_THREADS;
    for (int64_t index = (int64_t)block_index() * V_THREADS + thread_index(); index < p->count;
         index += step) {
        uint64_t rest = (uint64_t)index >> p->run_shift;
        int32_t heads = p->to.shape[HEAD], piece = take_digit(&rest, p->pieces);
        int32_t inner = take_digit(&rest, p->heads_before_runs ? heads : p->runs);
        int32_t outer = take_digit(&rest, p->heads_before_runs ? p->runs : heads);
        int32_t head = p->heads_before_runs ? inner : outer, run = p->heads_before_runs ? outer : inner;
        fv_place place = {(int32_t)rest, run << p->run_shift | (int32_t)(index & ((1 << p->run_shift) - 1))};
        if (place.token >= p->to.shape[TOKEN]) continue;
        int bytes = dtype_bytes(p->to.dtype);
        if (bytes == 4) copy_piece(p, 4, place, head, piece);
        if (bytes == 2) copy_piece(p, 2, place, head, piece);
        if (bytes == 1) copy_piece(p, 1, place, head, piece);
    }
}
