/* Caches with 4-bit elements or with scales for their rows, as rules/cache.h defines them, a vector at a
 * time. Only the kernels that multiply floats meet them. */
#ifndef FOVEA_CPU_KERNEL_CODED_H
#define FOVEA_CPU_KERNEL_CODED_H

#include "core/rules/cache.h"
#include "cpu/kernel/convert.h"
#include "cpu/layout.h"

enum { BLOCK_CHANNELS = 32 }; /* of the layouts that have blocks */

/* Takes the low four bits of each lane. */
FORCE_INLINE vec from_nibbles(int dtype, uvec codes) {
    if (dtype == FOVEA_E2M1) { /* 0, then from 1/2 on, the fields of a float */
        uvec half = (uvec)splat(0.5f), fields = codes & 7;
        vec size = blend((ivec)fields > 1, (vec)((fields << 22) + half), (vec)(half & -fields));
        return (vec)((uvec)size | codes >> 3 << 31);
    }
    /* The last place of 2^23 is worth 1. */
    uvec anchor = (uvec)splat(dtype == FOVEA_I4 ? 0x1p23f + 8 : 0x1p23f);
    return (vec)((codes & 15) ^ anchor) - (0x1p23f + 8);
}

/* Channels from `c` on, of a block that has the layout FOVEA_FOLDED_32. */
FORCE_INLINE uvec load_folded(const uint8_t *block, uint32_t c) {
    return (uvec)load_signed_bytes(block + c % 16) >> (c & 16) / 4;
}

/* Nibbles that follow each other. */
FORCE_INLINE uvec load_nibbles(const uint8_t *from) {
    uint32_t words[2] = {0};
    memcpy(words, from, LANES / 2);
    uvec lane = {0};
    FOR_UNROLLED (i, LANES) lane[i] = (uint32_t)i;
    return (uvec)blend(lane < 8, (vec)(words[0] + (uvec){0}), (vec)(words[1] + (uvec){0})) >> lane % 8 * 4;
}

/* load_stored for LANES channels, from a multiple of that on. */
FORCE_INLINE vec load_stored_vector(int dtype, const fv_view *view, int64_t row, int32_t c) {
    if (!type_is_in(dtype, TYPES_4_BIT)) return load_vector(view->data, dtype, row + channel_offset(view, c));
    const uint8_t *bytes = (const uint8_t *)view->data + (row + nibble_offset(view, c & -BLOCK_CHANNELS)) / 2;
    uint32_t within = (uint32_t)c % BLOCK_CHANNELS;
    return from_nibbles(dtype, view->layout == FOVEA_FOLDED_32 ? load_folded(bytes, within)
                                                               : load_nibbles(bytes + within / 2));
}

/* Where the scales of a row_transfer's rows are, in the same manner. The view may be absent. */
typedef struct {
    const fv_view *view;
    int64_t base;
    const int64_t *offsets;
} row_scales;

FORCE_INLINE float row_scale(row_scales scales, int32_t row, int32_t group) {
    return scales.view->dtype ? load_row_scale(scales.view, scales.base + scales.offsets[row], group) : 1;
}

FORCE_INLINE void decode_rows_of(int dtype, row_transfer t, row_scales scales) {
    const fv_view view = *t.view; /* a copy, which the stores below cannot alias */
    int32_t size = group_channels(&view, scales.view);
    bool by_vectors = size % LANES == 0 && (view.layout != FOVEA_STRIDED || has_adjacent_channels(&view));
    for (int32_t i = 0; i < t.rows; i++, t.to += t.pitch) {
        int64_t row = t.base + t.offsets[i];
        float factor = t.factors ? t.factors[i] : 1;
        for (int32_t c = t.channels & -LANES; c < padded(t.channels); c += LANES) store(t.to + c, splat(0));
        for (int32_t group = 0, c = 0; c < t.channels; group++) {
            float scale = row_scale(scales, i, group);
            for (; by_vectors && c < (group + 1) * size; c += LANES)
                store(t.to + c, load_stored_vector(dtype, &view, row, c) * scale * factor);
            for (; c < (group + 1) * size; c++) t.to[c] = load_stored(t.view, row, c) * scale * factor;
        }
    }
}

/* load_rows for a cache that is_coded. */
static void decode_rows(row_transfer t, row_scales scales) {
    switch (t.view->dtype) {
    case FOVEA_I4: decode_rows_of(FOVEA_I4, t, scales); break;
    case FOVEA_I4_BIASED: decode_rows_of(FOVEA_I4_BIASED, t, scales); break;
    case FOVEA_E2M1: decode_rows_of(FOVEA_E2M1, t, scales); break;
    default: WITH_BYTE_TYPE(t.view->dtype, decode_rows_of, t, scales); break;
    }
}

/* One group's scale for each of `count` rows. */
static void load_scales(row_scales scales, int32_t group, int32_t count, float *to) {
    int32_t row = 0;
    if (scales.view->dtype == FOVEA_F16) { /* ggml's, which are many, and slow to convert one by one */
        const uint16_t *data = scales.view->data;
        int64_t base = scales.base + group * scales.view->stride[CHANNEL];
        uint16_t halves[KEY_BLOCK];
        for (int32_t i = 0; i < count; i++) halves[i] = data[base + scales.offsets[i]];
        for (; row + LANES <= count; row += LANES) store(to + row, load_vector(halves, FOVEA_F16, row));
    }
    for (; row < count; row++) to[row] = row_scale(scales, row, group);
}

#endif
