/* The scales of a block's keys. Each lane converts those of its own key, and leaves them in a table for the
 * others.
 *
 * Multiplying a scale into its elements would round, which the exponential magnifies, and could leave F16's
 * range. So K's scales multiply the products, and V's the weights. Only in NVFP4 is an element times its
 * scale exact in F16. */
#ifndef FOVEA_CUDA_KERNELS_NARROW_SCALES_H
#define FOVEA_CUDA_KERNELS_NARROW_SCALES_H

#include "core/rules/cache.h"
#include "cuda/kernels/narrow/slots.h"
#include "cuda/tile/codes.h"

enum { LANE_KEYS = V_KEYS / 4 }; /* that a lane has in a fragment of scores */

/* A word for each key, in the order of place_of_key. */
typedef struct __attribute__((aligned(16))) {
    uint32_t words[V_KEYS];
} key_words;

typedef struct {
    key_words spans[SPANS]; /* floats; in NVFP4, a span's two scales as a pair, times NVFP4_GAIN */
    key_words largest;      /* of the magnitudes that will multiply the key's weight */
} scale_table;

/* With this, the products of E2M1 and E4M3 neither overflow nor lose a bit. */
#define NVFP4_GAIN 0x1p7f

INLINE bool has_span_scales(fv_reader reader) {
    return reader > READ_I4 && reader != READ_NVFP4;
}

/* What a reader's operands have to be multiplied by. */
INLINE float unit_of_reader(fv_reader reader) {
    return reader == READ_NVFP4 ? E2M1_UNIT / NVFP4_GAIN : reader == READ_E2M1_SPANS ? E2M1_UNIT : 1;
}

/* The four keys that a lane multiplies with Q are together, and so are the eight of its scores. */
INLINE int32_t place_of_key(int32_t key) {
    return key % 8 * 4 + key / 8;
}

INLINE void load_lane_words(uint32_t *words, const uint32_t *row) {
    FOR_UNROLLED (i, LANE_KEYS / 4)
        load_shared_128(words + 4 * i, shared_address(row + lane_index() % 4 * LANE_KEYS + 4 * i));
}

/* Among those words, the float for register i of a fragment of scores. */
INLINE float float_for(const uint32_t *words, int i) {
    return bits_float(words[i % 2 * 4 + i / 4]);
}

INLINE float load_scale(int dtype, uint32_t address) {
    if (dtype == FOVEA_F32) return bits_float(load_shared_32(address));
    if (dtype == FOVEA_F16) return unpack_pair(FOVEA_F16, load_shared_16(address), 0);
    uint32_t code = load_shared_8(address);
    if (dtype == FOVEA_E8M0) return e8m0_to_float(code);
    return unpack_pair(FOVEA_F16, widen_pair(FOVEA_F16, FOVEA_E4M3, (uint16_t)code), 0);
}

INLINE void load_scales(float *scales, int count, const fv_records *r, int dtype, uint32_t field) {
#define LOAD_SCALES(type) \
    FOR_UNROLLED (i, count) scales[i] = load_scale(type, field + (uint32_t)r->scale_at[i])
    if (!dtype)
        FOR_UNROLLED (i, count) scales[i] = 1;
    else if (dtype == FOVEA_F32)
        LOAD_SCALES(FOVEA_F32);
    else if (dtype == FOVEA_F16)
        LOAD_SCALES(FOVEA_F16);
    else if (dtype == FOVEA_E8M0)
        LOAD_SCALES(FOVEA_E8M0);
    else
        LOAD_SCALES(FOVEA_E4M3);
#undef LOAD_SCALES
}

/* Fills the first `count` spans, and returns the largest magnitude. */
INLINE float table_floats(scale_table *table, int count, const fv_records *r, int dtype, uint32_t field) {
    float scales[SPANS], largest = 0;
    load_scales(scales, count, r, dtype, field);
    FOR_UNROLLED (i, count) {
        table->spans[i].words[place_of_key(lane_index())] = float_bits(scales[i]);
        largest = fmaxf(largest, fabsf(scales[i]));
    }
    return largest;
}

INLINE void table_pairs(scale_table *table, const fv_records *r, uint32_t field) {
    uint32_t codes[SPANS], gain = pack_pair(FOVEA_F16, NVFP4_GAIN, NVFP4_GAIN);
    FOR_UNROLLED (i, SPANS) codes[i] = load_shared_16(field + (uint32_t)r->scale_at[i]);
    FOR_UNROLLED (i, SPANS)
        table->spans[i].words[place_of_key(lane_index())] =
            multiply_pairs(widen_pair(FOVEA_F16, FOVEA_E4M3, (uint16_t)codes[i]), gain);
}

/* If neither K nor V has row scales, this is every block's table. */
INLINE void fill_with_ones(scale_table *table) {
    FOR_UNROLLED (i, SPANS) table->spans[i].words[lane_index()] = float_bits(1);
    table->largest.words[lane_index()] = float_bits(1);
}

/* `dtype` is that of the row scales. Only V needs `largest`. */
INLINE void fill_table(scale_table *table, const fv_records *r, int dtype, slot own, bool values) {
    float largest = 1;
    if (r->reader == READ_NVFP4)
        table_pairs(table, r, own.scales);
    else if (has_span_scales(r->reader))
        largest = table_floats(table, SPANS, r, dtype, own.scales);
    else
        largest = table_floats(table, 1, r, dtype, own.scales);
    if (values) table->largest.words[place_of_key(lane_index())] = float_bits(largest);
    sync_warp();
}

#endif
