/* How the CPU back end's memory and tensors lie. */
#ifndef FOVEA_CPU_LAYOUT_H
#define FOVEA_CPU_LAYOUT_H

#include "core/problem.h"

enum { CACHE_LINE = 64 }; /* bytes; scratch memory and partial results are aligned to it */

static inline bool has_adjacent_channels(const fv_view *view) {
    return view->layout == FOVEA_STRIDED && view->stride[CHANNEL] == 1;
}

#endif
