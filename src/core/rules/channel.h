/* One element of a view of any numeric type and layout, as a float. `row` is a row_offset(). */
#ifndef FOVEA_CORE_RULES_CHANNEL_H
#define FOVEA_CORE_RULES_CHANNEL_H

#include "core/problem.h"
#include "core/rules/element.h"

INLINE float load_channel(const fv_view *view, int64_t row, int32_t channel) {
    return load_element(view->data, view->dtype, row + channel_offset(view, channel));
}

INLINE void store_channel(const fv_view *view, int64_t row, int32_t channel, float value) {
    store_element(view->data, view->dtype, row + channel_offset(view, channel), value);
}

#endif
