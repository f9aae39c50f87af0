/* Softmax for values that have a scale for each key, which is multiplied into their weights.
 *
 * Such a term may have any size, but must become an F16. So each row's products with V are summed in a unit,
 * which falls with the weights when their reference rises, and is raised again whenever a block's terms would
 * overflow. A tile's units start as 0. */
#ifndef FOVEA_CUDA_TILE_SCALED_WEIGHTS_H
#define FOVEA_CUDA_TILE_SCALED_WEIGHTS_H

#include <float.h>

#include "cuda/tile/long_sums.h"

/* Row r of a block, by the textbook's online softmax: a new reference costs nothing here, as it changes only
 * the unit. `weights` may be `scores`. */
INLINE void weigh_row(softmax_rows *rows, float *units, int r, float *weights, const float *scores, int keys,
                      float rate) {
    float largest = fmaxf(largest_score(scores, keys, r), rows->reference[r]);
    float factor = move_reference(rows, r, largest, rate), sum = 0;
    float shift = largest == -INFINITY ? 0 : largest;
    FOR_UNROLLED (i, keys / 2) {
        if (row_of(i) != r) continue;
        weights[i] = fast_exp2((scores[i] - shift) * rate);
        sum += weights[i];
    }
    rows->sum[r] = fmaf(rows->sum[r], factor, sum);
    units[r] *= factor;
}

INLINE float inverse_unit(float unit) {
    return fast_reciprocal(fmaxf(unit, FLT_MIN));
}

/* Given a bound on the terms that a lane has in each of its first `count` rows. Returns whether a unit of the
 * warp has risen, and then gives the factors by which the sums must follow. */
INLINE bool raise_units(float *units, float *factors, const float *bounds, int count) {
    bool overflows = false;
    FOR_UNROLLED (r, count) overflows |= bounds[r] * 0x1p-15f > units[r];
    if (!RARELY(any_lane(overflows))) return false;
    FOR_UNROLLED (r, count) {
        float most = quad_max(bounds[r]), unit = units[r];
        bool rises = most * 0x1p-15f > unit;
        units[r] = rises ? fmaxf(most * 0x1p-7f, FLT_MIN) : unit;
        factors[r] = rises ? unit * fast_reciprocal(units[r]) : 1;
    }
    return true;
}

/* move_sums. If `out` has `units`, what is set aside has none. */
INLINE void move_sums_in_units(uint32_t moves, float *aside, softmax_rows *rows, float *out,
                               const float *units, int columns, float rate) {
    if (units) scale_rows(out, columns, units);
    move_sums(moves, aside, rows, out, columns, rate);
    if (!units) return;
    const float inverses[2] = {inverse_unit(units[0]), inverse_unit(units[1])};
    scale_rows(out, columns, inverses);
}

#endif
