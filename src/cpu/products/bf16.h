/* Packets of two bf16, the earlier in the low half. Tensors are bf16 or FP8, which fit exactly, so only
 * weights and their gradients are rounded, as they are on a GPU.
 *
 * The file that includes this one defines:
 *
 *     round_to_packets(a, b)          the lanes of `a` and then of `b` as bf16
 *     mix_packets(x)                  interleaves the bf16 of x[0] with those of x[1]
 *     e4m3_to_packets(a, b, mixes, x) load_packets for the granules of e4m3 at `a` and `b` */
#ifndef FOVEA_CPU_PRODUCTS_BF16_H
#define FOVEA_CPU_PRODUCTS_BF16_H

#include "cpu/products/product.h"

static_assert(PACK == 2 && GRANULE == 2 * LANES, "a granule is a vector of packets");

/* Lane by lane, a packet made of the high halves of `a` and `b`. */
FORCE_INLINE vec high_halves(uvec a, uvec b) {
    return (vec)(a >> 16 | (b & 0xffff0000));
}

FORCE_INLINE void load_packets(const void *const rows[PACK], int dtype, int64_t c, bool mixes, vec x[PACK]) {
    if (dtype == FOVEA_E4M3) {
        e4m3_to_packets((const uint8_t *)rows[0] + c, (const uint8_t *)rows[1] + c, mixes, x);
        return;
    }
    FOR_UNROLLED (i, PACK) {
        x[i] = dtype == FOVEA_BF16
                   ? load((const uint16_t *)rows[i] + c)
                   : round_to_packets(load_vector(rows[i], dtype, c), load_vector(rows[i], dtype, c + LANES));
    }
    if (mixes) mix_packets(x);
}

static void copy_rows(row_transfer t) {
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

FORCE_INLINE void widen_rows(int dtype, row_transfer t) {
    const fv_view view = *t.view;
    int32_t whole = vector_channels(&view, t.channels) & -GRANULE;
    for (int32_t i = 0; i < t.rows; i++, t.to += t.pitch) {
        int64_t row = t.base + t.offsets[i];
        for (int32_t next = 0; next < whole; next += PACK * GRANULE) {
            int32_t c[PACK] = {next,
                               min_i32(next + GRANULE, whole - GRANULE)}; /* an odd last one goes twice */
            const void *granules[PACK];
            vec x[PACK];
            FOR_UNROLLED (j, PACK)
                granules[j] = (const uint8_t *)view.data + (row + channel_offset(&view, c[j]));
            load_packets(granules, dtype, 0, false, x);
            FOR_UNROLLED (j, PACK) store(t.to + c[j] / PACK, x[j]);
        }
        for (int32_t c = whole; c < padded(t.channels); c++) {
            float x = c < t.channels ? load_element(view.data, dtype, row + channel_offset(&view, c)) : 0;
            uint16_t half = float_to_bf16(x);
            memcpy((char *)t.to + c * sizeof half, &half, sizeof half);
        }
    }
}

static void pack_rows(row_transfer t) {
    if (t.view->dtype == FOVEA_BF16) copy_rows(t);
    if (t.view->dtype == FOVEA_E4M3) widen_rows(FOVEA_E4M3, t);
    if (t.view->dtype == FOVEA_E5M2) widen_rows(FOVEA_E5M2, t);
}

/* A packet holds two channels of one row, and must come to hold one channel of two rows. So each pair of rows
 * first trades halves, which gives a square of packets for the even channels and one for the odd. */
static left_operand transpose_rows(const packet *rows, int64_t pitch, int32_t count, int32_t channels,
                                   packet *room, prefetch_queue *ahead) {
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
            prefetch_step(ahead);
            transpose(even, LANES, to, 2 * PITCH);
            prefetch_step(ahead);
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
FORCE_INLINE vec pack_lanes(const vec x[PACK]) {
    return high_halves((uvec)x[0] + 0x8000, (uvec)x[1] + 0x8000);
}

#endif
