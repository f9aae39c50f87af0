/* Packets of one float. Tensors of any type are widened, and nothing else needs packing. */
#ifndef FOVEA_CPU_PRODUCTS_F32_H
#define FOVEA_CPU_PRODUCTS_F32_H

#include "cpu/products/product.h"

static_assert(PACK == 1, "a packet is one element");

FORCE_INLINE vec multiply_add_packets(vec a, vec b, vec sums) {
    return multiply_add(a, b, sums);
}

static void pack_rows(row_transfer t) {
    load_rows(t);
}

FORCE_INLINE void load_packets(const void *const rows[PACK], int dtype, int64_t c, bool mixes, vec x[PACK]) {
    (void)mixes;
    x[0] = load_vector(rows[0], dtype, c);
}

static left_operand transpose_rows(const packet *rows, int64_t pitch, int32_t count, int32_t channels,
                                   packet *room, prefetch_queue *ahead) {
    (void)count, (void)channels, (void)room, (void)ahead;
    return (left_operand){rows, 1, pitch};
}

static const packet *pack_left(const float *from, int64_t count, packet *room) {
    (void)count, (void)room;
    return from;
}

FORCE_INLINE vec pack_lanes(const vec x[PACK]) {
    return x[0];
}

#endif
