/* Moving eight channels of a row between global memory and floats.
 *
 * `type` is the view's element type if it has_aligned_vec8s(), and otherwise 0, which goes element by
 * element: channels past the last then read as 0 and are not written. With a constant `type`, loading
 * and decoding are free of branches, so a thread can have several vec8s in flight. */
#ifndef FOVEA_CUDA_KERNELS_OPS_VEC8_H
#define FOVEA_CUDA_KERNELS_OPS_VEC8_H

#include "core/rules/channel.h"
#include "cuda/shared/operation_params.h"
#include "ptx/convert.h"
#include "ptx/memory.h"

/* As loaded; narrow types use only the first words. */
typedef struct {
    uint32_t word[VEC8];
} raw_vec8;

INLINE int vec8_type(const fv_view *view) {
    return has_aligned_vec8s(view) ? view->dtype : 0;
}

INLINE uint8_t *vec8_address(int type, const fv_view *view, int64_t row, int32_t channel) {
    int bytes = dtype_bytes(type);
    return (uint8_t *)view->data + (row + (bytes == 1 ? channel_offset(view, channel) : channel)) * bytes;
}

INLINE void fetch_vec8(int type, const fv_view *view, int64_t row, int32_t channel, raw_vec8 *raw) {
    if (!type) {
        /* Shifting keeps the indices constant, and the words in registers, without eight copies of the
         * switch on the element type. */
        FOR_UNROLLED (i, VEC8) raw->word[i] = 0;
        NO_UNROLL for (int32_t c = channel; c < channel + VEC8; c++) {
            FOR_UNROLLED (i, VEC8 - 1) raw->word[i] = raw->word[i + 1];
            raw->word[VEC8 - 1] = c < view->shape[CHANNEL] ? float_to_bits(load_channel(view, row, c)) : 0;
        }
        return;
    }
    const uint8_t *from = vec8_address(type, view, row, channel);
    if (dtype_bytes(type) == 1) {
        memcpy(raw->word, __builtin_assume_aligned(from, VEC8), VEC8);
        return;
    }
    load_global_128(raw->word, from);
    if (type == FOVEA_F32) load_global_128(raw->word + 4, from + 16);
}

INLINE void decode_vec8(int type, const raw_vec8 *raw, float *values) {
    if (!type || type == FOVEA_F32) {
        FOR_UNROLLED (i, VEC8) values[i] = bits_to_float(raw->word[i]);
    } else if (dtype_bytes(type) == 2) {
        FOR_UNROLLED (i, VEC8) values[i] = unpack_pair(type, raw->word[i / 2], i % 2);
    } else {
        FOR_UNROLLED (i, VEC8) {
            uint16_t bytes = (uint16_t)(raw->word[i / 4] >> i / 2 % 2 * 16);
            values[i] = unpack_pair(FOVEA_F16, widen_pair(FOVEA_F16, type, bytes), i % 2);
        }
    }
}

INLINE void load_vec8(int type, const fv_view *view, int64_t row, int32_t channel, float *values) {
    raw_vec8 raw = {{0}};
    fetch_vec8(type, view, row, channel, &raw);
    decode_vec8(type, &raw, values);
}

/* `type` is not 0. */
INLINE void store_raw_vec8(int type, const fv_view *view, int64_t row, int32_t channel, const raw_vec8 *raw) {
    uint8_t *to = vec8_address(type, view, row, channel);
    const uint32_t *word = raw->word;
    store_if_64(dtype_bytes(type) == 1, to, word[0], word[1]);
    store_if_128(dtype_bytes(type) > 1, to, word[0], word[1], word[2], word[3]);
    store_if_128(type == FOVEA_F32, to + 16, word[4], word[5], word[6], word[7]);
}

INLINE void store_encoded(int type, const fv_view *view, int64_t row, int32_t channel, const float *values) {
    raw_vec8 raw = {{0}};
    if (type == FOVEA_F32) {
        FOR_UNROLLED (i, VEC8) raw.word[i] = float_to_bits(values[i]);
    } else if (dtype_bytes(type) == 2) {
        FOR_UNROLLED (i, VEC8 / 2) raw.word[i] = pack_pair(type, values[2 * i], values[2 * i + 1]);
    } else {
        FOR_UNROLLED (i, VEC8 / 2)
            raw.word[i / 2] |= (uint32_t)pack_bytes(type, values[2 * i], values[2 * i + 1]) << i % 2 * 16;
    }
    store_raw_vec8(type, view, row, channel, &raw);
}

INLINE void store_elements(const fv_view *view, int64_t row, int32_t channel, const float *values) {
    float waiting[VEC8];
    FOR_UNROLLED (i, VEC8) waiting[i] = values[i];
    NO_UNROLL for (int32_t c = channel; c < min_i32(channel + VEC8, view->shape[CHANNEL]); c++) {
        store_channel(view, row, c, waiting[0]);
        FOR_UNROLLED (i, VEC8 - 1) waiting[i] = waiting[i + 1];
    }
}

/* For a view of 16 or 32 bits. */
INLINE void store_wide_vec8(bool aligned, const fv_view *view, int64_t row, int32_t channel,
                            const float *values) {
    if (!aligned)
        store_elements(view, row, channel, values);
    else if (view->dtype == FOVEA_F32)
        store_encoded(FOVEA_F32, view, row, channel, values);
    else if (view->dtype == FOVEA_F16)
        store_encoded(FOVEA_F16, view, row, channel, values);
    else if (view->dtype == FOVEA_BF16)
        store_encoded(FOVEA_BF16, view, row, channel, values);
}

/* divide_by_scale for many values. A division takes 18 instructions, which is more than the speed of memory
 * allows, and a product with the reciprocal misses exact ties. So the reciprocal has two parts, which are
 * both positive, to keep an infinity infinite. */
INLINE void divide_values(float *values, int count, float scale) {
    NO_UNROLL while (RARELY(scale < 0x1p-60f || scale > 0x1p60f)) {
        float inwards = scale < 1 ? 0x1p64f : scale < INFINITY ? 0x1p-64f : 0;
        FOR_UNROLLED (i, count) values[i] = scale == 0 ? 0 : values[i] * inwards;
        scale = scale == 0 || scale == INFINITY ? 1 : scale * inwards;
    }
    float estimate = fast_reciprocal(scale), high = estimate * (1 - 0x1p-21f);
    float low = fmaf(-high, scale, 1) * estimate;
    FOR_UNROLLED (i, count) values[i] = fmaf(values[i], high, values[i] * low);
}

#endif
