/* The rotation of FOVEA_HADAMARD: the one definition for quantizing and appending, on every back end. */
#ifndef FOVEA_CORE_RULES_HADAMARD_H
#define FOVEA_CORE_RULES_HADAMARD_H

#include "core/problem.h"

enum { MOST_ROTATED_CHANNELS = 256 };

/* For rows of `dim` channels. */
INLINE fv_hadamard make_hadamard(int32_t dim) {
    int32_t bounded = dim | MOST_ROTATED_CHANNELS, channels = bounded & -bounded;
    fv_hadamard hadamard = {channels, (float)(1 / sqrt((double)channels))};
    return hadamard;
}

/* A rotation multiplies each channel by this, and then applies the butterflies of the Hadamard transform. The
 * signs are the Rudin-Shapiro sequence, whose transform is flat: a part that all channels have in common
 * stays spread over them. */
INLINE float channel_gain(const fv_hadamard *hadamard, int32_t channel) {
    uint32_t bits = (uint32_t)channel % MOST_ROTATED_CHANNELS, pairs = bits & bits >> 1;
    bool odd = 0x6996 >> ((pairs ^ pairs >> 4) & 15) & 1; /* the constant has the parity of each nibble */
    return odd ? -hadamard->gain : hadamard->gain;
}

INLINE void butterfly(float *low, float *high) {
    float sum = *low + *high;
    *high = *low - *high;
    *low = sum;
}

/* Of the butterflies whose values are `step` apart, a power of two. */
INLINE void nth_butterfly(float *values, int32_t step, int32_t n) {
    int32_t low = n + (n & -step);
    butterfly(&values[low], &values[low + step]);
}

/* All the butterflies of `count` values, on one thread. */
INLINE void mix_channels(const fv_hadamard *hadamard, int32_t count, float *values) {
    for (int32_t step = 1; step < hadamard->channels; step *= 2)
        for (int32_t first = 0; first < count; first += 2 * step)
            for (int32_t c = first; c < first + step; c++) butterfly(&values[c], &values[c + step]);
}

#endif
