/* fp32 on Hopper. Where each warp splits what it reads (tile/floats.h), the splitting takes longer than the
 * products. Here a thread block splits each element once, and wgmma reads the parts from shared memory.
 *
 * An element is exactly the sum of three BF16 parts, of eight bits each. A plane is one part of every
 * element. Of the nine products of two elements' parts, the three smallest come to less than 2^-21 of the
 * whole, and are left out. BF16 has fp32's exponents, so nothing needs a scale. */
#ifndef FOVEA_CUDA_KERNELS_PORTABLE_PLANES_H
#define FOVEA_CUDA_KERNELS_PORTABLE_PLANES_H

#include "cuda/kernels/portable/copies.h"
#include "cuda/tile/panels.h"
#include "ptx/barrier.h"
#include "ptx/math.h"
#include "ptx/wgmma.h"

enum { HIGH, MIDDLE, LOW, PARTS, PRODUCTS = 6 };

/* The parts in product i. The tensor cores truncate their sums, so the small products come first. */
INLINE int left_part(int i) {
    return i == 0 ? LOW : i == 2 || i == 3 ? MIDDLE : HIGH;
}

INLINE int right_part(int i) {
    return i == 1 ? LOW : i == 2 || i == 4 ? MIDDLE : HIGH;
}

INLINE panels plane_of(int rows) {
    panels shape = {rows, 128};
    return shape;
}

INLINE uint32_t plane_offset(int rows, int part) {
    return (uint32_t)(part * rows * 2 * V_DIM);
}

/* ---- Splitting ---- */

/* Cutting, unlike rounding, cannot overflow. Returns the sum of the low parts, which is NaN unless both
 * elements are finite. */
INLINE float split_pair(uint32_t *pairs, uint32_t first, uint32_t second) {
    FOR_UNROLLED (part, PARTS) {
        pairs[part] = byte_permute(first, second, 0x7632);
        if (part == LOW) break;
        first = float_bits(bits_float(first) - bits_float(first & 0xffff0000u));
        second = float_bits(bits_float(second) - bits_float(second & 0xffff0000u));
    }
    return bits_float(first) + bits_float(second);
}

/* An infinity would give NaN where it met a part that is zero. It goes whole to the low plane, which meets
 * only the high one. */
INLINE void place_infinities(uint32_t *pairs, const uint32_t *elements) {
    uint32_t moved = 0;
    FOR_UNROLLED (i, 2) moved |= isinf(bits_float(elements[i])) ? 0xffffu << 16 * i : 0;
    pairs[LOW] = (pairs[LOW] & ~moved) | (pairs[HIGH] & moved);
    pairs[HIGH] &= ~moved;
    pairs[MIDDLE] &= ~moved;
}

/* Of every two lines of 32 channels, the lanes of odd rows take the second first. That keeps their stores out
 * of the even rows' banks. */
INLINE int32_t lane_line(int line) {
    return line ^ (lane_index() / 8 & 1);
}

enum { ROW_LINES = V_DIM / 32 };

/* Splits a lane's part of a row: four elements of each line, in the order of lane_line. */
INLINE void split_row(uint32_t planes, int rows, int32_t row, uint32_t elements[ROW_LINES][4]) {
    uint32_t pairs[ROW_LINES][2][PARTS];
    float rests = 0;
    FOR_UNROLLED (line, ROW_LINES)
        FOR_UNROLLED (i, 2)
            rests += split_pair(pairs[line][i], elements[line][2 * i], elements[line][2 * i + 1]);
    if (RARELY(any_lane(isnan(rests)))) {
        FOR_UNROLLED (line, ROW_LINES)
            FOR_UNROLLED (i, 2) place_infinities(pairs[line][i], elements[line] + 2 * i);
    }
    uint32_t first = planes + place_of_chunk(plane_of(rows), row, 4 * lane_line(0) + lane_index() % 8 / 2) +
                     lane_index() % 2 * 8;
    FOR_UNROLLED (line, ROW_LINES)
        FOR_UNROLLED (part, PARTS)
            store_shared_64(later_chunk(plane_of(rows), first, 4 * line) + plane_offset(rows, part),
                            pairs[line][0][part], pairs[line][1][part]);
}

/* Straight from global memory. */
INLINE void split_queries(const fv_tiled *t, const fv_tile *tile, uint32_t planes) {
    enum { ROUND = V_THREADS / 8, ROUNDS = V_ROWS / ROUND };
    const fv_view *q = &t->problem.q;
    uint32_t elements[ROUNDS][ROW_LINES][4] = {{{0}}};
    FOR_UNROLLED (i, ROUNDS) {
        tile_row row = find_row(t, tile, thread_index() / 8 + i * ROUND);
        uintptr_t from = lane_address(q, offset_of_row(q, tile, row));
        FOR_UNROLLED (line, ROW_LINES)
            if (32 * lane_line(line) + lane_index() % 8 * 4 < q->shape[CHANNEL])
                load_global_128(elements[i][line], (const void *)(from + 128 * (uintptr_t)lane_line(line)));
    }
    FOR_UNROLLED (i, ROUNDS) split_row(planes, V_ROWS, thread_index() / 8 + i * ROUND, elements[i]);
}

/* A thread splits the keys that it has copied itself, so it may refill the buffer at once. */
INLINE void split_block(const copier *c, uint32_t planes) {
    COPY_WAIT(0);
    FOR_UNROLLED (i, COPIED_KEYS / 4) {
        uint32_t elements[ROW_LINES][4];
        FOR_UNROLLED (line, ROW_LINES)
            load_shared_128(elements[line], lower_row(c->to, 4 * i) + 128 * (uint32_t)lane_line(line));
        split_row(planes, V_KEYS, thread_index() / 32 * COPIED_KEYS + lane_index() / 8 + 4 * i, elements);
    }
}

/* Afterwards the tensor cores see every warp's planes, and have finished with the other operand's. */
INLINE void await_planes(void) {
    fence_async_proxy();
    sync_block();
}

/* ---- Products ---- */

/* `q` is the first row of the warpgroup's. */
INLINE void issue_plane_scores(float *scores, uint32_t q, uint32_t k) {
    q = (uint32_t)shuffle((int32_t)q, 0); /* or every descriptor is kept across the loop */
    k = (uint32_t)shuffle((int32_t)k, 0);
    define_accumulator(scores, V_KEYS / 2);
    wgmma_fence();
    FOR_UNROLLED (product, PRODUCTS)
        FOR_UNROLLED (i, V_DIM / 16)
            WGMMA_SS(V_KEYS, FOVEA_BF16, scores,
                     advance_descriptor(slice_of_channels(plane_of(V_ROWS), q, i),
                                        plane_offset(V_ROWS, left_part(product))),
                     advance_descriptor(slice_of_channels(plane_of(V_KEYS), k, i),
                                        plane_offset(V_KEYS, right_part(product))),
                     product || i, 0);
    wgmma_commit();
}

/* One block's product with V, which is added to the rows' sums with rounding. */
typedef struct {
    uint32_t weights[PARTS][V_KEYS / 4];
    float sums[V_DIM / 2];
} plane_product;

INLINE void split_weights(plane_product *p, const uint32_t *weights) {
    FOR_UNROLLED (i, V_KEYS / 4) {
        uint32_t pairs[PARTS];
        split_pair(pairs, weights[2 * i], weights[2 * i + 1]);
        FOR_UNROLLED (part, PARTS) p->weights[part][i] = pairs[part];
    }
    FOR_UNROLLED (part, PARTS) pin_words(p->weights[part], V_KEYS / 4);
}

INLINE void issue_plane_values(plane_product *p, uint32_t v) {
    v = (uint32_t)shuffle((int32_t)v, 0);
    define_accumulator(p->sums, V_DIM / 2);
    wgmma_fence();
    FOR_UNROLLED (product, PRODUCTS)
        FOR_UNROLLED (i, V_KEYS / 16)
            WGMMA_RS(V_DIM, FOVEA_BF16, p->sums, p->weights[left_part(product)] + 4 * i,
                     advance_descriptor(slice_of_rows(plane_of(V_KEYS), v, i),
                                        plane_offset(V_KEYS, right_part(product))),
                     product || i, 1);
    wgmma_commit();
}

INLINE void finish_plane_values(plane_product *p, float *out) {
    WGMMA_WAIT(0);
    pin_floats(p->sums, V_DIM / 2);
    FOR_UNROLLED (part, PARTS) pin_words(p->weights[part], V_KEYS / 4);
    FOR_UNROLLED (i, V_DIM / 2) out[i] += p->sums[i];
}

#endif
