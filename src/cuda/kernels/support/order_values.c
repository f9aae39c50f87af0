/* Copies an 8-bit V into the order that Hopper's product with it wants; see hopper/bytes/transpose.h. That
 * spares the attention kernel from turning each block again for every tile of queries.
 *
 * A thread turns 16 keys by 8 channels in its registers. A warp then reads and writes runs of 64 bytes. */
#include "cuda/kernels/kernel.h"

#include "core/rules/sequence.h"
#include "cuda/kernels/ops/vec8.h"
#include "cuda/shared/mapping.h"

/* Transposes four words of four bytes. */
INLINE void turn_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d, uint32_t *turned) {
    FOR_UNROLLED (half, 2) {
        uint32_t selector = half ? 0x7362 : 0x5140;
        uint32_t ab = byte_permute(a, b, selector), cd = byte_permute(c, d, selector);
        turned[2 * half] = byte_permute(ab, cd, 0x5410);
        turned[2 * half + 1] = byte_permute(ab, cd, 0x7632);
    }
}

/* Keys past the last become zeros. */
INLINE void turn_piece(const fv_order_params *p, fv_place place, int32_t head, int32_t channel) {
    raw_vec8 keys[ORDERED_RUN] = {{{0}}};
    FOR_UNROLLED (i, ORDERED_RUN)
        if (place.token + i < p->from.shape[TOKEN])
            fetch_vec8(FOVEA_E4M3, &p->from, row_offset(&p->from, place.entry, place.token + i, head),
                       channel, &keys[i]);

    uint8_t *to = (uint8_t *)p->to.data + row_offset(&p->to, place.entry, place.token, head);
    FOR_UNROLLED (w, 2) {
        uint32_t words[4][4]; /* word i of a channel has keys 2i, 2i + 1, 2i + 8 and 2i + 9 */
        FOR_UNROLLED (i, 4)
            turn_bytes(keys[2 * i].word[w], keys[2 * i + 1].word[w], keys[2 * i + 8].word[w],
                       keys[2 * i + 9].word[w], words[i]);
        FOR_UNROLLED (c, 4)
            store_if_128(true, to + (channel + 4 * w + c) * p->to.stride[CHANNEL], words[0][c], words[1][c],
                         words[2][c], words[3][c]);
    }
}

KERNEL(fv_order_params, p) {
    enum { ACROSS = 8, DOWN = ORDER_TILE / ORDERED_RUN }; /* the threads of two warps */
    static_assert(V_THREADS * ORDERED_RUN * VEC8 == ORDER_TILE * ORDER_TILE, "a thread block for each tile");
    follow_earlier_kernels();
    int32_t thread = thread_index(), heads = p->to.shape[HEAD];
    int32_t key = thread / ACROSS % DOWN * ORDERED_RUN;
    int32_t first_channel = (thread / (ACROSS * DOWN) * ACROSS + thread % ACROSS) * VEC8;
    for (int64_t tile = block_index(); tile < p->tiles; tile += block_count()) {
        int64_t run = tile / heads;
        fv_place place = {(int32_t)(run / p->head_tiles), (int32_t)(run % p->head_tiles) * ORDER_TILE + key};
        if (place.token >= p->to.shape[TOKEN]) continue;
        NO_UNROLL for (int32_t channel = first_channel; channel < p->to.shape[CHANNEL]; channel += ORDER_TILE)
            turn_piece(p, place, (int32_t)(tile % heads), channel);
    }
}
