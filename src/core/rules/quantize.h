/* How a scale's entries come from the values that they cover: the one definition for every back end. */
#ifndef FOVEA_CORE_RULES_QUANTIZE_H
#define FOVEA_CORE_RULES_QUANTIZE_H

#include "core/problem.h"
#include "core/rules/element.h"
#include "core/rules/hadamard.h"

/* Orders magnitudes, with NaN above all. A NaN thus reaches the scale, where it shows even for i8, and
 * a maximum does not depend on the order in which it is taken. */
INLINE int32_t magnitude_rank(float value) {
    return (int32_t)(float_to_bits(value) & 0x7fffffffu);
}

INLINE float entry_for_rank(const fv_quantized *t, int32_t rank) {
    return bits_to_float((uint32_t)rank) / dtype_largest(t->out.dtype);
}

INLINE int32_t count_head_entries(const fv_quantized *t) {
    return t->in.shape[HEAD] / t->scale.heads_per_entry;
}

INLINE int64_t count_entries(const fv_quantized *t, int32_t batch) {
    return (int64_t)(t->scale.stride[BATCH] ? batch : 1) * t->scale.blocks * count_head_entries(t);
}

/* The index-th of count_entries(). */
INLINE float *nth_entry(const fv_quantized *t, int64_t index) {
    const fv_scale *scale = &t->scale;
    int64_t heads = count_head_entries(t), block = index / heads;
    return scale->data + block / scale->blocks * scale->stride[BATCH] +
           block % scale->blocks * scale->stride[TOKEN] + index % heads * scale->stride[HEAD];
}

#endif
