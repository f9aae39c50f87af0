/* A matrix in shared memory as wgmma reads it. Its rows are cut into lines of 128 or 64 bytes, and a panel is
 * one line of every row. The 16-byte chunks of a line are swizzled, so that the same chunk of eight rows lies
 * in different banks. A matrix starts on a multiple of eight lines. */
#ifndef FOVEA_CUDA_TILE_PANELS_H
#define FOVEA_CUDA_TILE_PANELS_H

#include "ptx/wgmma.h"

typedef struct {
    int rows, line; /* constants */
} panels;

INLINE uint32_t place_of_chunk(panels shape, int32_t row, int32_t chunk) {
    uint32_t chunks = (uint32_t)shape.line / 16, start = (uint32_t)(row * shape.line);
    uint32_t panel = (uint32_t)chunk / chunks * (uint32_t)(shape.rows * shape.line);
    return panel + start + ((uint32_t)chunk ^ start / 128) % chunks * 16;
}

/* From the address of one of a row's first chunks, that of the chunk `chunks` further on. The two numbers
 * have no bit in common. */
INLINE uint32_t later_chunk(panels shape, uint32_t address, int chunks) {
    return (address ^ 16 * chunks % shape.line) + 16 * chunks / shape.line * shape.rows * shape.line;
}

/* The i-th 32 bytes of each row, as an operand that is summed along them. */
INLINE uint64_t slice_of_channels(panels shape, uint32_t matrix, int i) {
    uint32_t line = (uint32_t)shape.line;
    return advance_descriptor(matrix_descriptor(matrix, 16, 8 * line, line), later_chunk(shape, 0, 2 * i));
}

/* The i-th 16 rows of 16-bit elements, as an operand that is summed along the rows. */
INLINE uint64_t slice_of_rows(panels shape, uint32_t matrix, int i) {
    uint32_t line = (uint32_t)shape.line;
    return advance_descriptor(matrix_descriptor(matrix, (uint32_t)shape.rows * line, 8 * line, line),
                              (uint32_t)i * 16 * line);
}

#endif
