/* Products in vector registers: a strip of rows at a time, with each packet of the left operand broadcast. */
#ifndef FOVEA_CPU_PRODUCTS_STRIPS_H
#define FOVEA_CPU_PRODUCTS_STRIPS_H

#include "cpu/products/product.h"

enum {
    FORWARD_ROWS = PANEL_ROWS,
    BACKWARD_KEYS = KEY_BLOCK,
    PACKING_COST = 8 * PACK,
    NARROW_ROWS = LANES / 2
};

/* A strip's sums take at most three quarters of the registers, and its operands the rest. */
enum { STRIP = REGISTERS / (PANEL_VECTORS <= 3 ? 4 : 8) };
static_assert(GRANULE % STRIP == 0, "strips cover granules exactly");

static void start_unit(unit_state *saved) {
    (void)saved;
}

static void finish_unit(const unit_state *saved) {
    (void)saved;
}

FORCE_INLINE vec splat_packet(const packet *from) {
    uint32_t bits;
    memcpy(&bits, from, sizeof bits);
    return (vec)(bits + (uvec){0});
}

FORCE_INLINE void multiply_strip(int vectors, left_operand left, const packet *right, int64_t pitch,
                                 int32_t packets, vec sums[STRIP][PANEL_VECTORS]) {
    FOR_UNROLLED (i, STRIP) {
        FOR_UNROLLED (v, vectors) sums[i][v] = splat(0);
    }
#pragma GCC unroll 4
    for (int64_t k = 0; k < packets; k++) {
        vec row[PANEL_VECTORS];
        FOR_UNROLLED (v, vectors) row[v] = load(right + k * pitch + v * LANES);
        FOR_UNROLLED (i, STRIP) {
            vec x = splat_packet(left.data + i * left.across + k * left.along);
            FOR_UNROLLED (v, vectors) sums[i][v] = multiply_add_packets(x, row[v], sums[i][v]);
        }
    }
}

/* All rows of `vectors` vectors, from lane `first` on. */
FORCE_INLINE void multiply_lanes(int vectors, product p, int32_t first, prefetch_queue *ahead) {
    float *to = p.sums + first;
    for (int32_t row = 0; row < p.rows; row += STRIP, p.left.data += STRIP * p.left.across) {
        vec sums[STRIP][PANEL_VECTORS];
        prefetch_step(ahead);
        multiply_strip(vectors, p.left, p.right + first, p.right_pitch, ceil_div(p.depth, PACK), sums);
        if (p.adds) {
            FOR_UNROLLED (v, vectors) {
                vec decay = p.decay ? load(p.decay + first + v * LANES) : splat(1);
                FOR_UNROLLED (i, STRIP)
                    sums[i][v] = multiply_add(load(to + i * p.sums_pitch + v * LANES), decay, sums[i][v]);
            }
        }
        FOR_UNROLLED (i, STRIP) {
            FOR_UNROLLED (v, vectors) store(to + v * LANES, sums[i][v]);
            to += p.sums_pitch;
        }
    }
}

/* Tells the compiler which stride is 1, which frees the registers that it would spend on addresses. */
FORCE_INLINE void multiply_oriented(int width, product p, int32_t first, prefetch_queue *ahead) {
    if (PACK > 1 || p.left.along == 1) {
        p.left.along = 1;
        multiply_lanes(width / LANES, p, first, ahead);
    } else {
        p.left.across = 1;
        multiply_lanes(width / LANES, p, first, ahead);
    }
}

OUT_OF_LINE void multiply(const product *p, prefetch_queue *ahead) {
    for (int32_t first = 0, width; first < p->lanes; first += width) {
        /* A single vector has too few sums to hide their latency, so none is left over. */
        int32_t left = p->lanes - first;
        width = left == PANEL_ROWS + LANES ? PANEL_ROWS - LANES : min_i32(left, PANEL_ROWS);
        WITH_WIDE_WIDTH(width, multiply_oriented, *p, first, ahead);
    }
}

#endif
