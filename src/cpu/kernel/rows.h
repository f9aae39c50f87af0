/* A panel's first and last step: reading its queries, and writing its outputs. */
#ifndef FOVEA_CPU_KERNEL_ROWS_H
#define FOVEA_CPU_KERNEL_ROWS_H

#include "cpu/kernel/panel.h"

/* Reads `channels` channels, from `channel` on, of one vector's worth of a panel's rows, from `first`
 * on. Rows past the panel's last become zeros. */
static void load_panel_rows(const workbench *w, const panel *p, int32_t first, int32_t channel,
                            row_transfer t) {
    int32_t rows = min_i32(p->width, LANES);
    int64_t offsets[LANES];
    t.rows = clamp_i32(p->rows - first, 0, rows);
    t.base = channel_offset(t.view, channel);
    t.offsets = offsets;
    for (int32_t r = 0; r < t.rows; r++) offsets[r] = query_offset(w, p, first + r, t.view);
    load_rows(t);
    for (int32_t r = t.rows; r < rows; r++)
        memset(t.to + r * t.pitch, 0, (size_t)float_bytes(1, padded(t.channels)));
}

/* Makes LANES rows of floats as many lanes of a right operand, whose depth is the channels. */
static void transpose_to_lanes(const workbench *w, const float *rows, int64_t pitch, int32_t channels,
                               packet *to, int32_t width) {
    const packet *packets = pack_left(rows, LANES * pitch, w->staging);
    for (int64_t k = 0; k < channels / PACK; k += LANES)
        transpose(packets + k, pitch / PACK, to + k * width, width);
}

/* The reverse, for sums: puts LANES lanes of [channel][width] in w->staging, as rows of `channels`. */
static const float *transpose_from_lanes(const workbench *w, const float *sums, int32_t width,
                                         int32_t channels) {
    for (int64_t c = 0; c < channels; c += LANES)
        transpose(sums + c * width, width, w->staging + c, channels);
    return w->staging;
}

static void load_queries(const workbench *w, const panel *p) {
    const fv_attention *a = w->a;
    int32_t length = w->size.query;
    for (int32_t first = 0; first < p->rows; first += LANES) {
        float factors[LANES], *rows = is_narrow(p) ? p->queries : w->staging;
        for (int32_t r = first; r < min_i32(first + LANES, p->rows); r++)
            factors[r - first] =
                w->scale.queries * scale_at(&a->q_scale, w->tile.sequence, p->query[r], p->head[r]);

        row_transfer t = {.view = &a->q, .factors = factors, .channels = a->dim, .to = rows, .pitch = length};
        load_panel_rows(w, p, first, 0, t);
        if (a->q_v.dtype) {
            t.view = &a->q_v;
            t.channels = a->dim_v;
            t.to = rows + w->size.key;
            load_panel_rows(w, p, first, 0, t);
        }
        if (!is_narrow(p)) transpose_to_lanes(w, rows, length, length, p->queries + first, p->width);
    }
}

static void store_statistic(const workbench *w, const panel *p, int32_t row, const fv_view *view,
                            float value) {
    ((float *)view->data)[query_offset(w, p, row, view)] = value;
}

/* Adds the sink to a row's sum, normalises its weighted values and writes everything. */
static void store_outputs(const workbench *w, const panel *p, int32_t row, const float *values) {
    const fv_attention *a = w->a;
    float max = p->total->max[row] * w->scale.unit, sum = 0;
    for (int32_t lane = row; lane < step_lanes(p); lane += p->width) sum += p->total->sum[lane];
    if (a->row_max.dtype) store_statistic(w, p, row, &a->row_max, isnan(sum) ? NAN : max);

    float factor = a->dropout.gain * scale_at(&a->out_scale, w->tile.sequence, p->query[row], p->head[row]);
    if (PACK > 1 && sum != 0) factor *= scale_at(&a->v_scale, w->tile.sequence, 0, p->head[row] / a->group);
    float keys_max = max, keys_sum = sum, sink = a->sinks ? a->sinks[p->head[row]] : -INFINITY;
    if (sink > max) {
        float shrink = expf(max - sink);
        factor *= shrink;
        sum = sum * shrink + 1;
        max = sink;
    } else if (sink != -INFINITY) {
        sum += expf(sink - max);
    }
    if (a->lse.dtype)
        store_statistic(w, p, row, &a->lse,
                        a->flags & FOVEA_LSE_WITHOUT_SINK ? keys_max + logf(keys_sum) : max + logf(sum));

    /* The largest score has weight 1, so a sum of 0 means that the row sees no key. */
    store_row(&a->out, query_offset(w, p, row, &a->out), values, a->dim_v, sum == 0 ? 0 : factor / sum);
}

static void store_panel(const workbench *w, const panel *p) {
    int32_t length = w->size.value;
    const float *values = p->total->values;
    for (int32_t first = 0; first < p->rows; first += LANES) {
        const float *rows =
            has_values_by_row(p) ? values : transpose_from_lanes(w, values + first, p->width, length);
        for (int32_t r = 0; r < min_i32(LANES, p->rows - first); r++)
            store_outputs(w, p, first + r, rows + r * length);
    }
}

#endif
