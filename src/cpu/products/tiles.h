/* Products on AMX, whose eight tile registers hold 16 rows of 16 packets each. Registers 0 to 3 are a square
 * of two by two tiles of sums, 4 and 5 the left operand's, and 6 and 7 the right's: so each tile that is
 * loaded serves two multiplications.
 *
 * The file that includes this one defines the instructions, as TILE_* macros. */
#ifndef FOVEA_CPU_PRODUCTS_TILES_H
#define FOVEA_CPU_PRODUCTS_TILES_H

#include "cpu/products/product.h"

/* Loading and storing a tile of sums takes longer than multiplying into it, so products should be deep, while
 * a panel's scores should stay in the first-level cache. The forward pass sums over keys, and the backward
 * pass also over rows. */
enum { FORWARD_ROWS = PANEL_ROWS / 2, BACKWARD_KEYS = KEY_BLOCK / 4, PACKING_COST = 40, NARROW_ROWS = 2 };

enum { TILE = 16 };
static_assert(LANES == (int)TILE && GRANULE == PACK * TILE, "a tile's row is a vector, and a granule deep");

/* As LDTILECFG reads it. Palette 0 means that the thread is not using its tiles. */
typedef struct {
    _Alignas(CACHE_LINE) uint8_t palette;
    uint8_t start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} tile_configuration;
static_assert(sizeof(tile_configuration) == sizeof(unit_state), "a unit_state holds one");

static void start_unit(unit_state *saved) {
    static const tile_configuration FULL_TILES = {.palette = 1,
                                                  .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                                  .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    TILE_STORE_CONFIGURATION(saved);
    TILE_LOAD_CONFIGURATION(&FULL_TILES);
}

/* Libraries such as oneDNN configure a thread's tiles once, and expect to find them so. Loading palette 0
 * releases the tiles. */
static void finish_unit(const unit_state *saved) {
    TILE_LOAD_CONFIGURATION(saved);
}

/* The square of sums that starts at `row` and `lane`. It has a second row of tiles if `tall`, and a second
 * column if `wide`. */
FORCE_INLINE void multiply_square(bool tall, bool wide, product p, int64_t row, int64_t lane,
                                  prefetch_queue *ahead) {
    float *top = p.sums + row * p.sums_pitch + lane, *bottom = tall ? top + TILE * p.sums_pitch : top;
    if (p.adds) {
        TILE_LOAD(0, top, p.sums_pitch);
        if (wide) TILE_LOAD(1, top + TILE, p.sums_pitch);
        if (tall) TILE_LOAD(2, bottom, p.sums_pitch);
        if (tall && wide) TILE_LOAD(3, bottom + TILE, p.sums_pitch);
    } else {
        TILE_ZERO(0);
        if (wide) TILE_ZERO(1);
        if (tall) TILE_ZERO(2);
        if (tall && wide) TILE_ZERO(3);
    }
    for (int64_t k = 0; PACK * k < p.depth; k += TILE) {
        const packet *left = p.left.data + row * p.left.across + k,
                     *right = p.right + k * p.right_pitch + lane;
        TILE_LOAD(4, left, p.left.across);
        TILE_LOAD(6, right, p.right_pitch);
        TILE_MULTIPLY_ADD(0, 4, 6);
        if (wide) TILE_LOAD(7, right + TILE, p.right_pitch);
        if (wide) TILE_MULTIPLY_ADD(1, 4, 7);
        if (tall) TILE_LOAD(5, left + TILE * p.left.across, p.left.across);
        if (tall) TILE_MULTIPLY_ADD(2, 5, 6);
        if (tall && wide) TILE_MULTIPLY_ADD(3, 5, 7);
    }
    prefetch_step(ahead);
    TILE_STORE(0, top, p.sums_pitch);
    if (wide) TILE_STORE(1, top + TILE, p.sums_pitch);
    if (tall) TILE_STORE(2, bottom, p.sums_pitch);
    if (tall && wide) TILE_STORE(3, bottom + TILE, p.sums_pitch);
}

/* Tiles cannot scale, so vectors do it beforehand. */
static void apply_decay(product p) {
    for (int64_t lane = 0; lane < p.lanes; lane += LANES) {
        uint32_t change = 0; /* none is usual once a row has seen many keys */
        for (int64_t i = 0; i < LANES; i++) change |= float_to_bits(p.decay[lane + i]) ^ float_to_bits(1);
        if (!change) continue;
        vec decay = load(p.decay + lane);
        for (int64_t row = 0; row < p.rows; row++) {
            float *at = p.sums + row * p.sums_pitch + lane;
            store(at, load(at) * decay);
        }
    }
}

OUT_OF_LINE void multiply(const product *p, prefetch_queue *ahead) {
    if (p->decay) apply_decay(*p);
    for (int64_t row = 0; row < p->rows; row += 2 * TILE) {
        for (int64_t lane = 0; lane < p->lanes; lane += 2 * TILE) {
            bool tall = row + TILE < p->rows, wide = lane + TILE < p->lanes;
            if (tall && wide) {
                multiply_square(true, true, *p, row, lane, ahead); /* without branches */
            } else {
                multiply_square(tall, wide, *p, row, lane, ahead);
            }
        }
    }
}

#endif
