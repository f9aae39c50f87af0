/* Slices of a row's channels as floats, for the operations around attention. The types whose
 * conversions the compiler can vectorise have loops of their own. */
#ifndef FOVEA_CPU_SLICE_H
#define FOVEA_CPU_SLICE_H

#include "core/rules/channel.h"
#include "cpu/layout.h"

enum {
    SLICE_CHANNELS = 256,
    TASK_ELEMENTS = 1 << 14 /* enough work to be worth handing to another thread */
};

typedef struct {
    int32_t first, count;
} fv_slice;

/* The slice that starts at channel `first`; its count is 0 past the last channel. */
static inline fv_slice slice_from(const fv_view *view, int32_t first) {
    return (fv_slice){first, clamp_i32(view->shape[CHANNEL] - first, 0, SLICE_CHANNELS)};
}

static inline fv_slice next_slice(const fv_view *view, fv_slice slice) {
    return slice_from(view, slice.first + SLICE_CHANNELS);
}

static inline int64_t rows_per_task(int64_t row_elements) {
    return max_i64(TASK_ELEMENTS / max_i64(row_elements, 1), 1);
}

static inline void load_slice(const fv_view *view, int64_t row, fv_slice slice, float *values) {
    const void *data = view->data;
    int64_t at = row + slice.first;
    switch (has_adjacent_channels(view) ? view->dtype : 0) {
    case FOVEA_F32:
        for (int32_t i = 0; i < slice.count; i++) values[i] = load_element(data, FOVEA_F32, at + i);
        break;
    case FOVEA_BF16:
        for (int32_t i = 0; i < slice.count; i++) values[i] = load_element(data, FOVEA_BF16, at + i);
        break;
    default:
        for (int32_t i = 0; i < slice.count; i++) values[i] = load_channel(view, row, slice.first + i);
    }
}

static inline void store_slice(const fv_view *view, int64_t row, fv_slice slice, const float *values) {
    void *data = view->data;
    int64_t at = row + slice.first;
    switch (has_adjacent_channels(view) ? view->dtype : 0) {
    case FOVEA_F32:
        for (int32_t i = 0; i < slice.count; i++) store_element(data, FOVEA_F32, at + i, values[i]);
        break;
    case FOVEA_BF16:
        for (int32_t i = 0; i < slice.count; i++) store_element(data, FOVEA_BF16, at + i, values[i]);
        break;
    default:
        for (int32_t i = 0; i < slice.count; i++) store_channel(view, row, slice.first + i, values[i]);
    }
}

#endif
