/* Finding the last of several thread blocks to finish, within one launch.
 *
 * They count in the workspace, which nobody has cleared. So a counter carries a 56-bit tag, and a word
 * without the tag counts as zero. The last block takes the tag away again, so only a running call's counters
 * have it. As fp32 it would be two signalling NaNs, which no arithmetic produces. */
#ifndef FOVEA_CUDA_KERNELS_DIRECT_ARRIVALS_H
#define FOVEA_CUDA_KERNELS_DIRECT_ARRIVALS_H

#include "ptx/thread.h"

#define ARRIVALS_TAG 0xffa3c95d7f96b100ull
enum { MOST_ARRIVALS = 0xff };

/* One thread of each block calls this, at any time before it arrives. */
INLINE void open_arrivals(uint64_t *counter) {
    uint64_t found = atomic_add(counter, 0);
    if ((found & ~(uint64_t)MOST_ARRIVALS) != ARRIVALS_TAG) atomic_replace(counter, found, ARRIVALS_TAG);
}

/* Whether this is the last of `blocks`. If so, it sees all that the others wrote before they arrived. */
INLINE bool arrive_last(uint64_t *counter, int32_t blocks) {
    bool last = (int32_t)(atomic_add_ordered(counter, 1) & MOST_ARRIVALS) == blocks - 1;
    if (last) *counter = 0;
    return last;
}

#endif
