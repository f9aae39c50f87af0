/* Scaled caches: what their elements and the scales of their rows mean, and how both are made from real
 * values. This is the one definition for every back end. */
#ifndef FOVEA_CORE_RULES_CACHE_H
#define FOVEA_CORE_RULES_CACHE_H

#include "core/rules/channel.h"

/* One head of one token. Offsets are row_offset()s. */
typedef struct {
    int64_t elements, scales;
} fv_cache_row;

/* Whether load_channel is not enough to read a cache. `scales` may be absent, here and below. */
INLINE bool is_coded(const fv_view *cache, const fv_view *scales) {
    return scales->dtype || type_is_in(cache->dtype, TYPES_4_BIT);
}

INLINE int32_t count_groups(const fv_view *scales) {
    return scales->dtype ? scales->shape[CHANNEL] : 1;
}

/* The channels that share a scale. */
INLINE int32_t group_channels(const fv_view *cache, const fv_view *scales) {
    return cache->shape[CHANNEL] / count_groups(scales);
}

/* ---- Reading ---- */

INLINE float nibble_to_float(int dtype, uint32_t code) {
    if (dtype == FOVEA_E2M1) return (code & 8 ? -1.0f : 1.0f) * decode_magnitude(code & 7, 1, 1);
    return (float)(dtype == FOVEA_I4 ? code ^ 8 : code) - 8;
}

INLINE float e8m0_to_float(uint32_t code) {
    /* The top bit of the fraction makes 2^-127 of code 0, and NaN of code 255. */
    return bits_to_float(code << 23 | (uint32_t)(code - 1 >= 0xfe) << 22);
}

/* Elements from a row's start to a channel of 4 bits. */
INLINE int64_t nibble_offset(const fv_view *cache, int32_t channel) {
    if (cache->layout != FOVEA_FOLDED_32) return channel;
    return channel / 32 * cache->stride[CHANNEL] + channel % 16 * 2 + channel / 16 % 2;
}

/* An element as it is stored, without any scale. */
INLINE float load_stored(const fv_view *cache, int64_t row, int32_t channel) {
    if (!type_is_in(cache->dtype, TYPES_4_BIT)) return load_channel(cache, row, channel);
    int64_t at = row + nibble_offset(cache, channel);
    return nibble_to_float(cache->dtype, ((const uint8_t *)cache->data)[at >> 1] >> (at & 1) * 4 & 15);
}

INLINE float load_row_scale(const fv_view *scales, int64_t row, int32_t group) {
    if (!scales->dtype) return 1;
    int64_t at = row + group * scales->stride[CHANNEL];
    if (scales->dtype == FOVEA_E8M0) return e8m0_to_float(((const uint8_t *)scales->data)[at]);
    return load_element(scales->data, scales->dtype, at);
}

/* An element times its row's scale. The tensor's own fv_scale is still to be applied. */
INLINE float load_cached(const fv_view *cache, const fv_view *scales, fv_cache_row row, int32_t channel) {
    return load_stored(cache, row.elements, channel) *
           load_row_scale(scales, row.scales, channel / group_channels(cache, scales));
}

/* ---- Writing ---- */

/* Rounds to nearest even and saturates. The types have no NaN, which becomes 0. */
INLINE uint32_t float_to_nibble(int dtype, float value) {
    float bounded = isnan(value) ? 0 : fminf(fmaxf(value, -8), dtype_largest(dtype));
    if (dtype == FOVEA_E2M1)
        return (bounded < 0 ? 8 : 0) | encode_magnitude(fminf(fabsf(bounded), dtype_largest(dtype)), 1, 1);
    return (uint32_t)(rintf(bounded) + 8) ^ (dtype == FOVEA_I4 ? 8 : 0);
}

/* Rounds a magnitude up, so that no value under this scale saturates. */
INLINE uint8_t float_to_e8m0(float magnitude) {
    if (isnan(magnitude)) return 0xff;
    if (magnitude <= 0x1p-127f) return 0;
    return (uint8_t)min_i32((int32_t)((float_to_bits(magnitude) + 0x7fffff) >> 23), 0xfe);
}

/* Orders values by magnitude, with NaN above all. The sign is kept in the lowest bit, so a maximum of ranks
 * tells the value, and does not depend on the order in which it is taken. */
INLINE uint32_t signed_rank(float value) {
    uint32_t bits = float_to_bits(value);
    return bits << 1 | bits >> 31;
}

/* The scale of a group whose highest signed_rank is `rank`, rounded to its type. 4-bit integers have one more
 * value below zero than above, so a scale that has a sign puts the extreme there. */
INLINE float scale_for_rank(const fv_view *cache, const fv_view *scales, uint32_t rank) {
    if (!scales->dtype) return 1;
    float extreme = bits_to_float(rank >> 1 | rank << 31);
    if (!isfinite(extreme)) return NAN;
    float scale = fabsf(extreme) / dtype_largest(cache->dtype);
    if (scales->dtype == FOVEA_E8M0) return e8m0_to_float(float_to_e8m0(scale));
    if (cache->dtype == FOVEA_I4 || cache->dtype == FOVEA_I4_BIASED) scale = extreme / -8;
    if (scales->dtype == FOVEA_E4M3) return e4m3_to_float(float_to_e4m3(scale));
    if (scales->dtype == FOVEA_F16) return f16_to_float(float_to_f16(fminf(fmaxf(scale, -65504), 65504)));
    return scale;
}

INLINE void store_row_scale(const fv_view *scales, int64_t row, int32_t group, float scale) {
    int64_t at = row + group * scales->stride[CHANNEL];
    if (scales->dtype == FOVEA_E8M0)
        ((uint8_t *)scales->data)[at] = float_to_e8m0(scale);
    else if (scales->dtype)
        store_element(scales->data, scales->dtype, at, scale);
}

/* A row is written a byte at a time, so that no two threads share one. */
INLINE int32_t byte_channels(const fv_view *cache) {
    return type_is_in(cache->dtype, TYPES_4_BIT) ? 2 : 1;
}

/* The i-th channel of the row's n-th byte, not counting gaps. */
INLINE int32_t channel_in_byte(const fv_view *cache, int32_t n, int32_t i) {
    return cache->layout == FOVEA_FOLDED_32 ? n / 16 * 32 + n % 16 + 16 * i : n * byte_channels(cache) + i;
}

/* `second` counts only with 4 bits. */
INLINE void store_byte(const fv_view *cache, int64_t row, int32_t n, float first, float second) {
    if (byte_channels(cache) == 1) {
        store_channel(cache, row, n, first);
        return;
    }
    ((uint8_t *)cache->data)[(row + nibble_offset(cache, channel_in_byte(cache, n, 0))) >> 1] =
        (uint8_t)(float_to_nibble(cache->dtype, first) | float_to_nibble(cache->dtype, second) << 4);
}

#endif
