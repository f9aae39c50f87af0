/* The whole kernel, for a file in isa/ that has defined its primitives and chosen its products. */
#ifndef FOVEA_CPU_KERNEL_ENTRIES_H
#define FOVEA_CPU_KERNEL_ENTRIES_H

#include "cpu/kernel/backward.h"
#include "cpu/kernel/forward.h"
#include "cpu/kernel/parameters.h"

/* For a tile, or for a region of d_bias. */
static int64_t backward_scratch_bytes(const fv_attention *a) {
    row_sizes size = measure_rows(a);
    int64_t tile = backward_panels(a) * gradient_panel_bytes(size);
    int64_t region = gradient_panel_bytes(size) + float_bytes(PANEL_ROWS, REGION_PITCH);
    return (int64_t)sizeof(gradient_bench) + workbench_bytes(size) + max_i64(tile, region);
}

#define KERNEL_ENTRIES                                                                                       \
    {                                                                                                        \
        .name = "cpu_" ARCHITECTURE, .architecture = ARCHITECTURE, .multiplies_bf16 = PACK > 1,              \
        .panel_rows = FORWARD_ROWS, .packing_cost = PACKING_COST, .tile_panels = tile_panels,                \
        .scratch_bytes = scratch_bytes, .partial_bytes = partial_bytes, .attend = attend,                    \
        .attend_segment = attend_segment, .join_segments = join_segments, .backward_panel_rows = PANEL_ROWS, \
        .backward_panels = backward_panels, .backward_scratch_bytes = backward_scratch_bytes,                \
        .key_sum_bytes = key_sum_bytes, .open_key_sums = open_key_sums, .differentiate = differentiate,      \
        .differentiate_bias = differentiate_bias, .differentiate_sink = differentiate_sink,                  \
    }

#endif
