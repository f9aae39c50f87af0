/* The seam between the attention kernel and the unit that multiplies its matrices.
 *
 * Every product of both passes is sums[i][lane] += left(i, k) * right[k][lane], summed over the depth k.
 * Operands consist of 32-bit packets, and a packet holds PACK elements that are neighbours in depth.
 *
 * A file in isa/ includes one header that packs packets (f32.h or bf16.h) and one that multiplies them
 * (strips.h or tiles.h). The kernel knows only what is declared here, and four constants of the latter:
 *
 *     FORWARD_ROWS    rows of a panel in the forward pass, whose blocks have KEY_BLOCK keys
 *     BACKWARD_KEYS   keys of a block in the backward pass, whose panels have PANEL_ROWS rows
 *     PACKING_COST    fetching and packing a block takes about as long as using it for so many rows
 *     NARROW_ROWS     up to so many rows, a power of two below LANES, are faster on vectors of floats */
#ifndef FOVEA_CPU_PRODUCTS_PRODUCT_H
#define FOVEA_CPU_PRODUCTS_PRODUCT_H

#include "cpu/kernel/prefetch.h"

enum { PACKED_DTYPE = PACK == 1 ? FOVEA_F32 : FOVEA_BF16 };

/* Has the type of a float so that fp32 operands need no packing. Other packets are only ever copied. */
typedef float packet;

/* Word k of row i is data[i * across + k * along]. One of the two strides is 1. */
typedef struct {
    const packet *data;
    int64_t across, along;
} left_operand;

/* A unit may round `rows` up to a multiple of 16, and `depth` to one of GRANULE. The operands must reach that
 * far, and the surplus depth must be finite in one of them and zero in the other. */
typedef struct {
    left_operand left;
    const packet *right;
    float *sums;
    int64_t right_pitch, sums_pitch;
    int32_t rows, lanes, depth; /* `lanes` is a multiple of LANES; `depth` counts elements */
    bool adds;                  /* to the sums, rather than replacing them */
    const float *decay;         /* optional, by lane: multiplies the sums before they are added to */
} product;

/* ---- Multiplying ---- */

/* What the calling thread's unit held before start_unit; finish_unit puts it back. */
typedef struct {
    _Alignas(CACHE_LINE) uint8_t bytes[CACHE_LINE];
} unit_state;

static void start_unit(unit_state *saved);
static void finish_unit(const unit_state *saved);

/* Works through some of `ahead` meanwhile. */
static void multiply(const product *p, prefetch_queue *ahead);

/* ---- Packing ----
 *
 * A function that takes `room` returns the operand: in `room`, or where its input lies if that is already
 * in the right form. */

/* Like load_rows, but makes rows of packets, for a left operand. Only fp32 packets can take factors. */
static void pack_rows(row_transfer t);

/* The granule at channel `c` of PACK contiguous rows. The packets of x[i] are row i's, or if `mixes`, each
 * holds one channel of all the rows. */
FORCE_INLINE void load_packets(const void *const rows[PACK], int dtype, int64_t c, bool mixes, vec x[PACK]);

/* The transpose of `count` packed rows, a multiple of GRANULE. `room` holds KEY_BLOCK elements for each
 * padded channel. */
static left_operand transpose_rows(const packet *rows, int64_t pitch, int32_t count, int32_t channels,
                                   packet *room, prefetch_queue *ahead);

/* Rounds `count` floats, a multiple of GRANULE, that are in order of depth. `room` may be `from`. */
static const packet *pack_left(const float *from, int64_t count, packet *room);

/* Rounds vectors that are neighbours in depth to one vector of packets, for a right operand. */
FORCE_INLINE vec pack_lanes(const vec x[PACK]);

/* Does so to the whole granules `depth` of floats [depth][lanes], in place. The pitch stays the same. */
static void pack_right(float *rows, fv_interval depth, int32_t lanes) {
    for (int64_t k = depth.begin / PACK; PACK > 1 && k < depth.end / PACK; k++) {
        for (int64_t lane = 0; lane < lanes; lane += LANES) {
            vec x[PACK];
            FOR_UNROLLED (i, PACK) x[i] = load(rows + (PACK * k + i) * lanes + lane);
            store(rows + k * lanes + lane, pack_lanes(x));
        }
    }
}

#endif
