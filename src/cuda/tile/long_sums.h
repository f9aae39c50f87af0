/* Keeping a row's sums accurate over any number of keys.
 *
 * The tensor cores truncate when they add to an accumulator, so a sum of values of one sign loses about
 * 5e-9 of itself for each key. After SUMMED_KEYS keys a warp therefore sets its sums aside, where they are
 * added with rounding, and starts again from zero. Few tiles are that long, so the sums that are set aside
 * live in the thread's stack rather than in registers. */
#ifndef FOVEA_CUDA_TILE_LONG_SUMS_H
#define FOVEA_CUDA_TILE_LONG_SUMS_H

#include "cuda/shared/tiling.h"
#include "cuda/tile/softmax.h"

/* What a warp does with its sums between two blocks of keys; both bits may be set. */
enum {
    TAKE_BACK = 1, /* add what was set aside */
    SET_ASIDE = 2  /* and then move the sums there */
};

/* The floats that a lane sets aside for 16 rows of `columns` columns: references, sums and products. */
#define ASIDE_FLOATS(columns) (4 + (columns) / 2)

INLINE void move_sums(uint32_t moves, float *aside, softmax_rows *rows, float *out, int columns, float rate) {
    aside += moves >> 2; /* 0, but the compiler cannot know, and so leaves the array in memory */
    float *reference = aside, *sum = aside + 2, *products = aside + 4;
    if (moves & TAKE_BACK) {
        float factor[2];
        FOR_UNROLLED (r, 2) {
            factor[r] = weight_change(reference[r], rows->reference[r], rate);
            rows->sum[r] = fmaf(sum[r], factor[r], rows->sum[r]);
        }
        FOR_UNROLLED (i, columns / 2) out[i] = fmaf(products[i], factor[row_of(i)], out[i]);
    }
    if (moves & SET_ASIDE) {
        FOR_UNROLLED (r, 2) {
            reference[r] = rows->reference[r];
            sum[r] = rows->sum[r];
            rows->sum[r] = 0;
        }
        FOR_UNROLLED (i, columns / 2) {
            products[i] = out[i];
            out[i] = 0;
        }
    }
}

/* A tile's progress, for whoever decides the moves. */
typedef struct {
    int32_t keys;       /* in the accumulators */
    uint32_t take_back; /* TAKE_BACK once something has been set aside */
} sum_length;

/* The moves before the tile's next `keys` keys. Its last few keys are added to the whole sum. */
INLINE uint32_t plan_moves(sum_length *length, int32_t keys, bool ends_tile) {
    uint32_t moves = ends_tile ? length->take_back : 0;
    if (!ends_tile && length->keys >= SUMMED_KEYS) {
        moves = length->take_back | SET_ASIDE;
        length->take_back = TAKE_BACK;
        length->keys = 0;
    }
    length->keys += keys;
    return moves;
}

#endif
