/* Operands in shared memory. A slab is one block's rows of K, and then its rows of V.
 *
 * The keys of a slab are shuffled, so that a lane's scores are those of consecutive keys. It then reads a
 * bias with one load for each row. */
#ifndef FOVEA_CUDA_KERNELS_DIRECT_SLABS_H
#define FOVEA_CUDA_KERNELS_DIRECT_SLABS_H

#include "cuda/kernels/direct/run.h"
#include "cuda/tile/fragment.h"
#include "cuda/tile/panels.h"
#include "ptx/memory.h"

enum {
    FLOATS = V_Q_TYPE == FOVEA_F32,
    ELEMENT_BYTES = FLOATS ? 4 : 2,
    PITCH = ELEMENT_BYTES * V_DIM,
    LINE = PITCH % 128 ? 64 : 128,
    ROW_LANES = LINE / 16,        /* that copy a row together */
    COPIED_ROWS = 32 / ROW_LANES, /* by one instruction */
    VALUES_OFFSET = V_KEYS * PITCH,
    SLAB_BYTES = 2 * VALUES_OFFSET,
    QUERIES_BYTES = STRIP_ROWS * PITCH,
    LANE_KEYS = V_KEYS / 4
};

static_assert(V_DIM == V_DIM_V && V_DIM % 32 == 0, "rows are whole lines");
static_assert(V_KEYS == 16 || V_KEYS == 32, "a slab's keys have the bits of a word");

/* The key in a row of a slab. For rows with no bit in common, the key of their sum is the sum of their keys.
 */
INLINE int32_t key_in_row(int32_t row) {
    return (row >> 1 & 3) * LANE_KEYS + (row >> 3) * 2 + (row & 1);
}

/* The lane's first key, and the key of its i-th score counted from that. */
INLINE int32_t lane_key(void) {
    return lane_index() % 4 * LANE_KEYS;
}

INLINE int key_of(int i) {
    return key_in_row(column_of(i));
}

INLINE panels slab_panels(void) {
    panels shape = {V_KEYS, LINE};
    return shape;
}

INLINE panels strip_panels(void) {
    panels shape = {STRIP_ROWS, LINE};
    return shape;
}

/* A warp copies the strip that starts at `row`. */
INLINE void copy_queries(const fv_direct *p, const run *own, int32_t row, uint32_t to) {
    int32_t chunk = lane_index() % 4, bytes = p->problem.q.shape[CHANNEL] * ELEMENT_BYTES - 16 * chunk;
    uint32_t first = to + place_of_chunk(strip_panels(), lane_row(0, 0), chunk);
    FOR_UNROLLED (r, 2) {
        const uint8_t *from = run_row_start(&p->q, own, find_run_row(p, own, lane_row(row, r))) + 16 * chunk;
        FOR_UNROLLED (i, PITCH / 64)
            copy_async_16(later_chunk(strip_panels(), first, 4 * i) + r * 8 * LINE, from + 64 * i,
                          64 * i < bytes);
    }
}

/* Evenly spaced keys. */
typedef struct {
    uintptr_t rows[2]; /* the first key's, of K and of V */
    uint32_t wanted;   /* a bit for each key that may be read */
} slab_source;

/* Other keys than those wanted, and channels past the last, arrive as zeros. */
INLINE void copy_slab(const fv_direct *p, uint32_t to, slab_source from) {
    int32_t chunk = lane_index() % ROW_LANES, row = lane_index() / ROW_LANES, key = key_in_row(row);
    FOR_UNROLLED (values, 2) {
        const fv_view *view = values ? &p->problem.v : &p->problem.k;
        int32_t pitch = values ? p->v.token : p->k.token;
        uintptr_t first = from.rows[values] + (uintptr_t)((int64_t)key * pitch + 16 * chunk);
        FOR_UNROLLED (i, V_KEYS / COPIED_ROWS) {
            int down = i * COPIED_ROWS;
            uintptr_t source = first + (uintptr_t)((int64_t)key_in_row(down) * pitch);
            uint32_t target = to + values * VALUES_OFFSET +
                              place_of_chunk(slab_panels(), row + down % 8, chunk) + down / 8 * 8 * LINE;
            FOR_UNROLLED (line, PITCH / LINE) {
                uint32_t wanted =
                    16 * chunk + line * LINE < view->shape[CHANNEL] * ELEMENT_BYTES ? from.wanted >> key : 0;
                copy_async_16(target + line * V_KEYS * LINE, (const void *)(source + (uintptr_t)line * LINE),
                              wanted & 1u << key_in_row(down));
            }
        }
    }
}

#endif
