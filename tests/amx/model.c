/* The AMX kernel for processors without AMX: the same source, on a model of its six instructions as Intel's
 * manual describes them. What would fault on the hardware aborts here. */
#include <float.h>
#include <stdlib.h>

#include "cpu/isa/amx.h"

enum { LANES = 16, REGISTERS = 32 };

#define ROLLED_LOOPS
#include "cpu/isa/generic.h"

enum { TILES = 8, ROW_BYTES_AT = 16, ROWS_AT = 48 };

static _Thread_local uint8_t configuration[64];
static _Thread_local uint32_t tiles[TILES][LANES][LANES];

/* The model has only tiles of the full size. */
static void expect_configured(int tile) {
    if (configuration[0] != 1 || configuration[ROW_BYTES_AT + 2 * tile] != 64 ||
        configuration[ROWS_AT + tile] != 16)
        abort();
}

static void load_configuration(const void *from) {
    memcpy(configuration, from, sizeof configuration);
    if (configuration[0] > 1) abort();
    if (!configuration[0]) memset(configuration, 0, sizeof configuration);
    memset(tiles, 0, sizeof tiles);
}

static void zero_tile(int tile) {
    expect_configured(tile);
    memset(tiles[tile], 0, sizeof tiles[tile]);
}

static void load_tile(int tile, const float *from, int64_t pitch) {
    expect_configured(tile);
    for (int row = 0; row < LANES; row++)
        memcpy(tiles[tile][row], from + row * pitch, sizeof tiles[tile][row]);
}

static void store_tile_rows(int tile, float *to, int64_t pitch) {
    expect_configured(tile);
    for (int row = 0; row < LANES; row++) memcpy(to + row * pitch, tiles[tile][row], sizeof tiles[tile][row]);
}

static inline float flush(float x) {
    return fabsf(x) < FLT_MIN ? 0 : x;
}

/* TDPBF16PS sums the even and the odd terms apart, and takes subnormal numbers for zeros. */
static void multiply_add_tiles(int sums, int left, int right) {
    expect_configured(sums);
    expect_configured(left);
    expect_configured(right);
    float a[LANES][LANES][PACK], b[LANES][PACK][LANES];
    for (int row = 0; row < LANES; row++) {
        for (int column = 0; column < LANES; column++) {
            for (int half = 0; half < PACK; half++) {
                a[row][column][half] =
                    flush(bf16_to_float((uint16_t)(tiles[left][row][column] >> 16 * half)));
                b[row][half][column] =
                    flush(bf16_to_float((uint16_t)(tiles[right][row][column] >> 16 * half)));
            }
        }
    }
    for (int row = 0; row < LANES; row++) {
        float parts[PACK][LANES] = {{0}};
        for (int k = 0; k < LANES; k++) {
            for (int half = 0; half < PACK; half++)
                for (int lane = 0; lane < LANES; lane++)
                    parts[half][lane] += a[row][k][half] * b[k][half][lane];
        }
        for (int lane = 0; lane < LANES; lane++) {
            uint32_t *sum = &tiles[sums][row][lane];
            *sum = float_to_bits(flush(flush(bits_to_float(*sum)) + flush(parts[0][lane] + parts[1][lane])));
        }
    }
}

#define TILE_LOAD_CONFIGURATION load_configuration
#define TILE_STORE_CONFIGURATION(to) memcpy(to, configuration, sizeof configuration)
#define TILE_ZERO zero_tile
#define TILE_LOAD load_tile
#define TILE_STORE store_tile_rows
#define TILE_MULTIPLY_ADD multiply_add_tiles

/* VCVTNE2PS2BF16 */
FORCE_INLINE vec round_to_packets(vec a, vec b) {
    uint16_t halves[2 * LANES];
    for (int i = 0; i < 2 * LANES; i++) halves[i] = float_to_bf16(flush(i < LANES ? a[i] : b[i - LANES]));
    return load(halves);
}

FORCE_INLINE void mix_packets(vec x[PACK]) {
    uint16_t halves[PACK][2 * LANES], mixed[2 * LANES][PACK];
    memcpy(halves, x, sizeof halves);
    for (int c = 0; c < 2 * LANES; c++)
        for (int row = 0; row < PACK; row++) mixed[c][row] = halves[row][c];
    memcpy(x, mixed, sizeof mixed);
}

FORCE_INLINE void e4m3_to_packets(const uint8_t *a, const uint8_t *b, bool mixes, vec x[PACK]) {
    for (int row = 0; row < PACK; row++) {
        float values[2 * LANES];
        for (int c = 0; c < 2 * LANES; c++) values[c] = e4m3_to_float((row ? b : a)[c]);
        x[row] = round_to_packets(load(values), load(values + LANES));
    }
    if (mixes) mix_packets(x);
}

#include "cpu/products/bf16.h"
#include "cpu/products/tiles.h"

#include "cpu/kernel/entries.h"

/* With these two defined, the linker takes neither isa/amx.c nor isa/amx_permission.c from the library. */
const fv_cpu_kernel fv_kernel_amx = KERNEL_ENTRIES;

bool fv_amx_is_usable(void) {
    return true;
}
