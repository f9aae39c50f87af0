/* Moving a row of channels between a tensor, of any type and strides, and contiguous floats. */
#ifndef FOVEA_CPU_KERNEL_CONVERT_H
#define FOVEA_CPU_KERNEL_CONVERT_H

#include "core/problem.h"
#include "core/rules/element.h"
#include "cpu/kernel/vector.h"

/* Channels are padded with zeros to a multiple of this, and keys are scored in multiples of it. Every inner
 * loop's step divides it. */
enum { GRANULE = 16 * PACK };

FORCE_INLINE int32_t padded(int32_t count) {
    return (count + GRANULE - 1) & -GRANULE;
}

/* How many of a row's first `count` channels can be moved as whole vectors. The last may overlap the one
 * before. */
FORCE_INLINE int32_t vector_channels(const fv_view *view, int32_t count) {
    if (view->layout == FOVEA_BLOCKED_32) return count & -LANES;
    return view->stride[CHANNEL] == 1 && count >= LANES ? count : 0;
}

/* An e4m3 number is 256 times the f16 whose exponent and fraction fields hold the same values. Shifting puts
 * those in place, below two copies of the sign. The lower copy, the f16's top exponent bit, must become 0,
 * or 1 for the NaN: the only code whose fields carry into that bit when 1 is added. */
FORCE_INLINE vec from_e4m3(hvec bytes) {
    hvec bits = bytes << 7;
    return from_f16(bits ^ ((bits + 0x80) & 0x4000)) * 256;
}

FORCE_INLINE vec load_vector(const void *data, int dtype, int64_t index) {
    const uint8_t *bytes = (const uint8_t *)data + index * dtype_bytes(dtype);
    switch (dtype) {
    case FOVEA_F32: return load(bytes);
    case FOVEA_F16: return from_f16(load_halves(bytes));
    case FOVEA_BF16: return (vec)(widen(load_halves(bytes)) << 16);
    case FOVEA_E4M3: return from_e4m3(load_bytes_as_halves(bytes));
    case FOVEA_E5M2: return from_f16(load_bytes_as_halves(bytes) << 8);
    default: return to_floats(load_signed_bytes(bytes));
    }
}

/* Rows of one tensor on their way to floats: row i starts at element `base + offsets[i]`, is multiplied
 * by factors[i] if there are factors, and goes to `to + i * pitch`. */
typedef struct {
    const fv_view *view;
    int64_t base;
    const int64_t *offsets;
    const float *factors;
    int32_t rows, channels;
    float *to;
    int64_t pitch;
} row_transfer;

FORCE_INLINE const void *row_address(row_transfer t, int32_t row) {
    return (const char *)t.view->data + ((t.base + t.offsets[row]) * dtype_bits(t.view->dtype) >> 3);
}

FORCE_INLINE row_transfer skip_rows(row_transfer t, int32_t rows) {
    t.offsets += rows;
    t.to += rows * t.pitch;
    if (t.factors) t.factors += rows;
    return t;
}

FORCE_INLINE void load_rows_of(int dtype, row_transfer t) {
    const fv_view view = *t.view; /* a copy, which the stores below cannot alias */
    int32_t whole = vector_channels(&view, t.channels);
    for (int32_t i = 0; i < t.rows; i++, t.to += t.pitch) {
        int64_t row = t.base + t.offsets[i];
        float factor = t.factors ? t.factors[i] : 1;
        for (int32_t c = whole & -LANES; c < padded(t.channels); c += LANES) store(t.to + c, splat(0));
        for (int32_t next = 0; next < whole; next += LANES) {
            int32_t c = min_i32(next, whole - LANES);
            int64_t at = row + (dtype_bytes(dtype) == 1 ? channel_offset(&view, c) : c);
            store(t.to + c, load_vector(view.data, dtype, at) * factor);
        }
        for (int32_t c = whole; c < t.channels; c++)
            t.to[c] = load_element(view.data, dtype, row + channel_offset(&view, c)) * factor;
    }
}

static void load_rows(row_transfer t) {
    switch (t.view->dtype) {
    case FOVEA_F32: load_rows_of(FOVEA_F32, t); break;
    case FOVEA_F16: load_rows_of(FOVEA_F16, t); break;
    case FOVEA_BF16: load_rows_of(FOVEA_BF16, t); break;
    case FOVEA_E4M3: load_rows_of(FOVEA_E4M3, t); break;
    case FOVEA_E5M2: load_rows_of(FOVEA_E5M2, t); break;
    default: load_rows_of(FOVEA_I8, t); break;
    }
}

/* Rounds to nearest even. The carry could turn a NaN into a number, so NaNs are replaced first. */
FORCE_INLINE hvec to_bf16(vec x) {
    uvec bits = (uvec)blend((ivec)magnitude(x) > (ivec)splat(INFINITY), splat(NAN), x);
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, hvec);
}

/* Writes `factor` times `from` to the row that starts at element `row`. */
static void store_row(const fv_view *view, int64_t row, const float *from, int32_t channels, float factor) {
    int dtype = view->dtype;
    int32_t whole = dtype_bytes(dtype) > 1 ? vector_channels(view, channels) : 0;
    for (int32_t next = 0; next < whole; next += LANES) {
        int32_t c = min_i32(next, whole - LANES);
        vec x = load(from + c) * factor;
        if (dtype == FOVEA_F32) {
            store((float *)view->data + row + c, x);
        } else {
            hvec halves = dtype == FOVEA_F16 ? to_f16(x) : to_bf16(x);
            memcpy((uint16_t *)view->data + row + c, &halves, sizeof halves);
        }
    }
    for (int32_t c = whole; c < channels; c++)
        store_element(view->data, dtype, row + channel_offset(view, c), from[c] * factor);
}

#endif
