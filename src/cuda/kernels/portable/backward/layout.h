/* How a row of the table divides a step among warps, and what it keeps in shared memory. */
#ifndef FOVEA_CUDA_KERNELS_PORTABLE_BACKWARD_LAYOUT_H
#define FOVEA_CUDA_KERNELS_PORTABLE_BACKWARD_LAYOUT_H

#include "cuda/kernels/portable/backward/matrices.h"
#include "cuda/tile/backward/walk.h"

/* A block of queries that the tile visits. */
typedef struct __attribute__((aligned(16))) {
    int32_t query, head;
    int32_t block;      /* among fv_backward_tiled.blocks */
    uint32_t turn : 28; /* how many tiles add to its dQ before this one */
    uint32_t is_last : 1, is_edge : 1;
    uint32_t halves : HALF_BITS; /* of the tile, that block lists leave to it */
} step;

/* Up to 32 steps of a tile, which one warp works out for all. */
typedef struct {
    backward_tile tile;
    int32_t count;     /* of `steps`; NO_WORK when no tile is left */
    int32_t looked_at; /* of the tile's blocks and heads, by this job and those before */
    bool starts, ends; /* the tile */
    bool stores, adds; /* dK and dV go to memory afterwards; and have done so before */
    step steps[32];
} job;

enum { NO_WORK = -1 };

/* Whether shared memory holds the matrices for a slab of so many queries, and the rest of shared_state. */
#define FITS(slab)                                                                                \
    ((V_KEYS + (slab)) * (K_PITCH + V_PITCH) + (1 + SHARES_P) * V_KEYS * PITCH_OF(slab) + 2304 <= \
     V_SHARED_KB * 1024)

enum {
    WARPS = V_THREADS / 32,
    /* A warp holds V_STRIPS strips of 16 keys. Warps that hold the same keys divide a step's queries in S and
     * dP, and the channels in dK and dV; P then has to pass through shared memory, as dS always does for dQ.
     */
    SHARING_WARPS = WARPS * 16 * V_STRIPS / V_KEYS,
    SHARES_P = SHARING_WARPS > 1,
    K_COLUMNS = V_DIM / SHARING_WARPS,
    V_COLUMNS = V_DIM_V / SHARING_WARPS,

    K_PITCH = PITCH_OF(V_DIM),
    V_PITCH = PITCH_OF(V_DIM_V),
    /* A step is taken in slabs of this many queries: whole, if they fit. */
    SLAB = FITS(64)   ? 64
           : FITS(32) ? 32
                      : 16,
    SLABS = V_ROWS / SLAB,
    P_PITCH = PITCH_OF(SLAB),

    /* The queries of which a warp holds S and dP at a time, as far as registers go. */
    MOST_PATCH = (V_SCORED ? 32 : 64) / V_STRIPS,
    EVEN_PATCH = SLAB / SHARING_WARPS,
    PATCH = EVEN_PATCH < 16           ? 16
            : EVEN_PATCH < MOST_PATCH ? (int)EVEN_PATCH
                                      : (int)MOST_PATCH,

    /* A warp's part of a slab's dQ, and the columns of it that it takes at a time. */
    DQ_STRIPS = SLAB > 16 && V_DIM *SLAB / 32 % (16 * WARPS) == 0 ? 2 : 1,
    DQ_ROW_WARPS = SLAB / 16 / DQ_STRIPS,
    DQ_COLUMNS = V_DIM * DQ_ROW_WARPS / WARPS,
    DQ_GROUP = DQ_COLUMNS * DQ_STRIPS > 96 ? 32 : (int)DQ_COLUMNS
};

typedef struct {
    uint8_t k[V_KEYS * K_PITCH], v[V_KEYS * V_PITCH];
    uint8_t q[SLAB * K_PITCH], d_out[SLAB * V_PITCH];
    fv_row_terms terms; /* these two as in fv_query_block */
    fv_dropout_row dropout[QUERY_BLOCK];
    uint8_t ds[V_KEYS * P_PITCH], p[SHARES_P ? V_KEYS * P_PITCH : 16]; /* a row for each key */
    job jobs[2]; /* the current one, and the one before */
} shared_state;

static_assert(V_ROWS == QUERY_BLOCK, "a step adds to the dQ of one fv_query_block");
static_assert(V_STRIPS <= MOST_STRIPS && PATCH % 16 == 0 && DQ_COLUMNS % 16 == 0,
              "products take whole fragments");
static_assert(K_COLUMNS % 16 == 0 && V_COLUMNS % 16 == 0, "and so do dK and dV");
static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");

#endif
