/* Addressing boxes of rows for the copy engine, through the maps of cuda/driver/tensor_map.c.
 *
 * A tile in shared memory is a row of panels, each 128 bytes wide and swizzled. A map has the axes
 * [channel, head, row, offset, lap]. `row` steps by a token and ends at ROW_AXIS; `offset` reaches any
 * token of any batch entry. Sliding a box to either end of the row axis, and back by the offset, leaves
 * its addresses alone but pushes rows out of range, where a load gives zeros and a store does nothing.
 * That is how dead rows, which may hold NaN, stay out of the products. A whole lap undoes the slide to
 * the far end by wrapping around the address space; moving the map's base back instead would not do,
 * because the hardware faults on a base that is not mapped. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_BOXES_H
#define FOVEA_CUDA_KERNELS_HOPPER_PIPELINE_BOXES_H

#include "core/rules/sequence.h"
#include "cuda/shared/mapping.h"
#include "ptx/bulk.h"

/* The bytes of a tile of 16-bit elements, in whole panels. */
#define TILE_BYTES(rows, channels) ((rows) * (((channels) + 63) / 64) * PANEL_BYTES)

/* The address of a row's 16-byte chunk in a panel. */
INLINE uint32_t chunk_address(uint32_t panel, uint32_t row, uint32_t chunk) {
    return panel + row * PANEL_BYTES + (chunk ^ row % 8) * 16;
}

/* An operand's place within each buffer of a ring. */
typedef struct {
    uint32_t offset;
    int32_t rows, panels;
    int32_t first_channel, panel_channels;
    int32_t spread; /* 2 leaves a panel free after each, to be widened into; otherwise 1 */
} panel_layout;

INLINE panel_layout make_layout(uint32_t offset, int32_t rows, int32_t channels, int32_t element_bytes) {
    panel_layout layout = {offset,
                           rows,
                           (channels * element_bytes + PANEL_BYTES - 1) / PANEL_BYTES,
                           0,
                           PANEL_BYTES / element_bytes,
                           1};
    return layout;
}

/* As many panels again, from where these end. */
INLINE panel_layout following_panels(panel_layout layout) {
    layout.offset += (uint32_t)(layout.panels * layout.spread * layout.rows * PANEL_BYTES);
    layout.first_channel += layout.panels * layout.panel_channels;
    return layout;
}

typedef struct {
    int32_t head, row, offset, lap;
} box_corner;

/* The box at `place` of which only rows `wanted` are in range. Only one of its ends may be cut. */
INLINE box_corner find_corner(const fv_map *map, fv_place place, int32_t head, fv_interval wanted) {
    bool cuts_start = wanted.begin > 0;
    int32_t slide = cuts_start ? wanted.begin : wanted.end;
    box_corner corner = {head, (cuts_start ? 0 : ROW_AXIS) - slide,
                         place.entry * map->entry_step + (place.token + slide) * map->token_step,
                         cuts_start ? 0 : ROW_AXIS};
    return corner;
}

INLINE void load_box(uint32_t to, uint32_t barrier, const fv_map *map, panel_layout layout, box_corner at,
                     uint64_t policy) {
    FOR_UNROLLED (i, layout.panels)
        tma_load_5d(to + layout.offset + (uint32_t)(i * layout.spread * layout.rows * PANEL_BYTES), &map->map,
                    barrier, layout.first_channel + i * layout.panel_channels, at.head, at.row, at.offset,
                    at.lap, policy);
}

/* Asks L2 for a box of 16-bit elements. */
INLINE void prefetch_panels(const fv_map *map, int channels, box_corner at) {
    NO_UNROLL for (int32_t channel = 0; channel < channels; channel += PANEL_BYTES / 2)
        tma_prefetch_5d(&map->map, channel, at.head, at.row, at.offset, at.lap);
}

#endif
