/* How a row of the table divides a tile among warps, and what it keeps in shared memory. */
#ifndef FOVEA_CUDA_KERNELS_PORTABLE_LAYOUT_H
#define FOVEA_CUDA_KERNELS_PORTABLE_LAYOUT_H

#include "cuda/kernels/kernel.h"
#include "cuda/tile/fragment.h"
#include "cuda/tile/key_blocks.h"

/* The row multiplies fp32 with wgmma; see portable/planes.h. */
#define PLANES (V_FAMILY == FAMILY_HOPPER_F32)

enum {
    WARPS = V_THREADS / 32,
    /* Warps divide a tile's rows, in strips of 16, and a fragment of K or V serves all of a warp's strips.
     * With only 16 rows they divide each block's keys instead. A V too wide for one warp's registers is
     * divided by columns, among warps that each compute the same weights. */
    COLUMN_WARPS = V_DIM_V > (V_K_TYPE == FOVEA_F32 ? 128 : 256) ? WARPS * 16 / V_ROWS : 1,
    SPLIT_KEYS = V_ROWS == 16 && COLUMN_WARPS == 1,
    STRIPS = SPLIT_KEYS ? 1 : V_ROWS / 16 * COLUMN_WARPS / WARPS,
    WARP_KEYS = SPLIT_KEYS ? V_KEYS / WARPS : V_KEYS,
    WARP_COLUMNS = V_DIM_V / COLUMN_WARPS,
    STORED_COLUMNS = SPLIT_KEYS ? WARP_COLUMNS / WARPS : WARP_COLUMNS,

    /* K and V have 8 bits, and are widened in registers; see portable/bytes.h. */
    BYTES = V_K_TYPE == ANY_8_BIT,
    FLOATS = V_K_TYPE == FOVEA_F32, /* see tile/floats.h */
    MMA_TYPE = BYTES ? (int)FOVEA_F16 : (int)V_K_TYPE,
    ELEMENT_BYTES = BYTES    ? 1
                    : FLOATS ? 4
                             : 2,
    /* A latent kernel keeps q_v before each row of Q, and V before each row of K. */
    LATENT_BYTES = V_LATENT ? 2 * V_DIM_V : 0,
    Q_PITCH = LATENT_BYTES + (PLANES   ? 6
                              : FLOATS ? 4
                                       : 2) *
                                 V_DIM,
    KV_PITCH = LATENT_BYTES + ELEMENT_BYTES * V_DIM,

    /* Blocks of K and V alternate in a ring of buffers, of which all but one are loading. */
    BUFFER_BYTES = V_KEYS * KV_PITCH,
    DEPTH = PLANES || V_DECODES                                        ? 1
            : V_ROWS * Q_PITCH + 3 * BUFFER_BYTES < V_SHARED_KB * 1024 ? 3
                                                                       : 2
};

/* A tile, and what one warp works out about it for all. */
typedef struct {
    fv_tile tile;
    block_set blocks; /* nothing to visit when no work is left */
    fv_interval live; /* the keys that may be read */
    fv_list list;     /* with lists of either kind */
} job;

typedef struct {
    uint8_t q[V_ROWS * Q_PITCH], ring[DEPTH][BUFFER_BYTES];
#if PLANES
    uint8_t k_planes[V_KEYS * Q_PITCH], v_planes[V_KEYS * Q_PITCH];
#endif
    job jobs[2]; /* the next is written while slower warps still store the current one's rows */
    float row_factors[BYTES || V_DECODES ? V_ROWS : 1];
#if V_DECODES
    __attribute__((aligned(8))) float scales[KV_PITCH / 32][V_KEYS]; /* for each group of channels */
#endif
} shared_state;

static_assert(V_LATENT ? DEPTH <= 2 : V_DIM == V_DIM_V, "K and V share their buffers");
static_assert(KV_PITCH % 128 == 0, "rows are whole swizzled lines");
static_assert(WARP_KEYS % 32 == 0 && WARP_KEYS <= 128, "a lane's visible columns fit a word");
static_assert(V_KEYS % (4 * WARPS) == 0 && V_KEYS <= 32 * WARPS,
              "a warp copies 4 rows at a time, and up to 32");
static_assert(!V_TOP_K || (WARP_KEYS == 32 && STRIPS == 1), "a lane looks up one of its warp's keys");
static_assert(V_ROWS % (4 * WARPS) == 0, "and Q likewise");
static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");

/* The place of a row's 16-byte chunk. Flipping its index by the row's puts the 8 rows of a matrix load
 * in different banks. */
INLINE uint32_t chunk_offset(int32_t row, int32_t chunk, int32_t pitch) {
    return (uint32_t)(row * pitch + (chunk ^ (row & 7)) * 16);
}

/* From the address of chunk 0 or 1 of a row, that of the chunk 2 `slice` further on. */
INLINE uint32_t slice_address(uint32_t address, int slice) {
    return (address ^ slice % 4 * 32) + slice / 4 * 128;
}

#endif
