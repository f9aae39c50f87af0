/* How a warp holds 16 rows of a matrix, which is the same for mma.sync and wgmma.
 *
 * A quad of lanes shares rows lane / 4 and lane / 4 + 8. Of every 8 columns a lane has two, from
 * 2 * (lane % 4), so that `columns` columns take columns / 2 registers. */
#ifndef FOVEA_CUDA_TILE_FRAGMENT_H
#define FOVEA_CUDA_TILE_FRAGMENT_H

#include "ptx/thread.h"

/* Which of the lane's two rows register i is in. */
INLINE int row_of(int i) {
    return i / 2 % 2;
}

/* Register i's column, counted from the lane's first. */
INLINE int column_of(int i) {
    return i / 4 * 8 + i % 2;
}

INLINE int32_t lane_column(void) {
    return lane_index() % 4 * 2;
}

/* The lane's row r, in a warp whose rows start at `warp_row`. */
INLINE int32_t lane_row(int32_t warp_row, int r) {
    return warp_row + lane_index() / 4 + 8 * r;
}

/* The same value, which ptxas must now keep in a register. It would otherwise work it out again wherever it
 * is used. */
INLINE uint32_t kept(uint32_t x) {
    return (uint32_t)shuffle((int32_t)x, lane_index());
}

INLINE int64_t shuffle_wide(int64_t x, int32_t lane) {
    uint64_t low = (uint32_t)shuffle((int32_t)x, lane), high = (uint32_t)shuffle((int32_t)(x >> 32), lane);
    return (int64_t)(high << 32 | low);
}

/* The sum over this lane and those before it. */
INLINE int32_t sum_up_to_lane(int32_t x) {
    FOR_UNROLLED (i, 5) {
        int32_t earlier = shuffle(x, lane_index() - (1 << i));
        if (lane_index() >= 1 << i) x += earlier;
    }
    return x;
}

INLINE float quad_max(float x) {
    x = fmaxf(x, shuffle_xor_float(x, 1));
    return fmaxf(x, shuffle_xor_float(x, 2));
}

INLINE float quad_sum(float x) {
    x += shuffle_xor_float(x, 1);
    return x + shuffle_xor_float(x, 2);
}

INLINE bool quad_any(bool vote) {
    return (ballot(vote) >> (lane_index() & ~3) & 15) != 0;
}

INLINE void scale_rows(float *x, int columns, const float *factor) {
    FOR_UNROLLED (i, columns / 2) x[i] *= factor[row_of(i)];
}

#endif
