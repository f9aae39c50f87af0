/* Packets of two bf16, the earlier in the low half. Tensors are bf16 already, so only weights and their
 * gradients are rounded, as they are on a GPU.
 *
 * The file that includes this one defines round_to_packets(a, b): the lanes of `a`, then of `b`, as bf16. */
#ifndef FOVEA_CPU_PRODUCTS_BF16_H
#define FOVEA_CPU_PRODUCTS_BF16_H

#include "cpu/products/product.h"

static_assert(PACK == 2 && GRANULE == 2 * LANES, "a granule is a vector of packets");

/* Lane by lane, a packet made of the high halves of `a` and `b`. */
FORCE_INLINE vec high_halves(uvec a, uvec b) {
    return (vec)(a >> 16 | (b & 0xffff0000));
}

static void pack_rows(row_transfer t) {
    int64_t stride = t.view->stride[CHANNEL];
    int32_t whole = stride == 1 ? t.channels & -GRANULE : 0;
    const uint16_t *data = t.view->data;
    for (int32_t i = 0; i < t.rows; i++, t.to += t.pitch) {
        const uint16_t *row = data + (t.base + t.offsets[i]);
        for (int32_t c = 0; c < whole; c += GRANULE) store(t.to + c / PACK, load(row + c));
        if (whole == t.channels) continue;

        char *to = (char *)t.to;
        int32_t c = whole;
        store(t.to + padded(t.channels) / PACK - LANES, splat(0));
        for (; stride == 1 && c + 8 <= t.channels; c += 8)
            memcpy(to + c * sizeof *row, row + c, 8 * sizeof *row);
        for (; c < t.channels; c++) memcpy(to + c * sizeof *row, row + c * stride, sizeof *row);
    }
}

/* A packet holds two channels of one row, and must come to hold one channel of two rows. So each pair of rows
 * first trades halves, which gives a square of packets for the even channels and one for the odd. */
static left_operand transpose_rows(const packet *rows, int64_t pitch, int32_t count, int32_t channels,
                                   packet *room) {
    enum { PITCH = KEY_BLOCK / PACK };
    for (int64_t first = 0; first < count; first += GRANULE) {
        for (int64_t c = 0; c < channels; c += GRANULE) {
            _Alignas(CACHE_LINE) packet even[LANES * LANES], odd[LANES * LANES];
            FOR_UNROLLED (i, LANES) {
                const packet *at = rows + (first + 2 * i) * pitch + c / PACK;
                uvec a = (uvec)load(at), b = (uvec)load(at + pitch);
                store(even + i * LANES, high_halves(a << 16, b << 16));
                store(odd + i * LANES, high_halves(a, b));
            }
            packet *to = room + c * PITCH + first / PACK;
            transpose(even, LANES, to, 2 * PITCH);
            transpose(odd, LANES, to + PITCH, 2 * PITCH);
        }
    }
    return (left_operand){room, PITCH, 1};
}

static const packet *pack_left(const float *from, int64_t count, packet *room) {
    for (int64_t i = 0; i < count; i += GRANULE)
        store(room + i / PACK, round_to_packets(load(from + i), load(from + i + LANES)));
    return room;
}

/* Rounds ties away from zero, in fewer steps than converting and then interleaving would take. */
static const packet *pack_right(float *rows, int32_t depth, int32_t lanes) {
    for (int64_t k = 0; k < depth / PACK; k++) {
        for (int64_t lane = 0; lane < lanes; lane += LANES) {
            const float *at = rows + PACK * k * lanes + lane;
            store(rows + k * lanes + lane,
                  high_halves((uvec)load(at) + 0x8000, (uvec)load(at + lanes) + 0x8000));
        }
    }
    return rows;
}

#endif
