/* The whole kernel, for a file in isa/ that has defined its primitives and chosen its products. */
#ifndef FOVEA_CPU_KERNEL_ENTRIES_H
#define FOVEA_CPU_KERNEL_ENTRIES_H

#include "cpu/kernel/forward.h"

#define KERNEL_ENTRIES                                                                          \
    {                                                                                           \
        .name = "cpu_" ARCHITECTURE, .architecture = ARCHITECTURE, .multiplies_bf16 = PACK > 1, \
        .panel_rows = PANEL_ROWS, .tile_panels = tile_panels, .scratch_bytes = scratch_bytes,   \
        .partial_bytes = partial_bytes, .attend = attend, .attend_segment = attend_segment,     \
        .join_segments = join_segments,                                                         \
    }

#endif
