/* The online softmax: taking a block of scores into a state, and joining two states.
 *
 * The maximum is subtracted from the scores before w->scale.unit and log2(e) multiply them, so no finite
 * score overflows and the largest has a weight of exactly 1. A NaN score reaches the sum. */
#ifndef FOVEA_CPU_KERNEL_SOFTMAX_H
#define FOVEA_CPU_KERNEL_SOFTMAX_H

#include <float.h>

#include "cpu/kernel/exponential.h"
#include "cpu/kernel/panel.h"

enum { PREFETCH_VECTORS = 8 }; /* of weights, for each prefetch_step of a panel with few rows */

static int64_t state_bytes(row_sizes size, int32_t width) {
    return (int64_t)sizeof(softmax_state) + float_bytes(width, size.value);
}

static void start_state(const workbench *w, const panel *p, softmax_state *state) {
    for (int32_t lane = 0; lane < PANEL_ROWS; lane++) {
        state->max[lane] = -INFINITY;
        state->sum[lane] = 0;
    }
    memset(state->values, 0, (size_t)float_bytes(p->width, w->size.value));
    state->started = true;
}

/* What to subtract from scores whose maximum is `max`. While all are -inf, any finite number serves. */
FORCE_INLINE vec shift_for(vec max) {
    return maximum(splat(-FLT_MAX), max);
}

/* Gives each lane of a narrow panel the maximum over all lanes of its row. */
FORCE_INLINE vec maximum_by_row(int width, vec x) {
    for (int distance = width; distance < LANES; distance *= 2) {
        float twice[2 * LANES];
        store(twice, x);
        store(twice + LANES, x);
        x = maximum(x, load(twice + distance));
    }
    return x;
}

FORCE_INLINE void exponentiate(int width, workbench *w, fv_interval keys, bool packs, softmax_state *state,
                               float *decay) {
    int vectors = width < LANES ? 1 : width / LANES, step = vectors * LANES, depth = width < LANES ? 1 : PACK;
    float unit = w->scale.unit, *begin = w->scores + keys.begin * width, *end = w->scores + keys.end * width;
    vec max[PANEL_VECTORS], shift[PANEL_VECTORS], sum[PANEL_VECTORS];
    FOR_UNROLLED (v, vectors) max[v] = load(state->max + v * LANES);
    for (const float *at = begin; at < end; at += depth * step) {
        FOR_UNROLLED (v, vectors) {
            vec x = load(at + v * LANES);
            max[v] = maximum(max[v], depth > 1 ? maximum(x, load(at + step + v * LANES)) : x);
        }
    }
    FOR_UNROLLED (v, vectors) {
        max[v] = maximum_by_row(width, max[v]);
        shift[v] = shift_for(max[v]);
        sum[v] = splat(0);
    }
    packet *packets = w->scores + keys.begin / PACK * width;
    for (float *at = begin; at < end; at += depth * step, packets += step) {
        if (vectors == 1 && (at - begin) % (PREFETCH_VECTORS * LANES) == 0) prefetch_step(&w->ahead);
        FOR_UNROLLED (v, vectors) {
            vec weights[PACK];
            FOR_UNROLLED (i, depth) {
                weights[i] = exp_nonpositive(load(at + i * step + v * LANES) - shift[v], unit, depth > 1);
                sum[v] += weights[i];
            }
            if (depth > 1 && packs) {
                store(packets + v * LANES, pack_lanes(weights));
            } else {
                FOR_UNROLLED (i, depth) store(at + i * step + v * LANES, weights[i]);
            }
        }
    }
    FOR_UNROLLED (v, vectors) {
        vec factor = exp_nonpositive(load(state->max + v * LANES) - shift[v], unit, false);
        store(decay + v * LANES, factor);
        store(state->max + v * LANES, max[v]);
        store(state->sum + v * LANES, multiply_add(load(state->sum + v * LANES), factor, sum[v]));
    }
}

/* Turns w->scores into weights, and updates the segment's maximum and sum. Its values have yet to be
 * multiplied by `decay`. If `packs`, a wide panel's weights are left as pack_right would leave them. */
OUT_OF_LINE void compute_weights(workbench *w, const panel *p, fv_interval keys, bool packs,
                                 float decay[PANEL_ROWS]) {
    WITH_WIDE_WIDTH(p->width, exponentiate, w, keys, packs, p->segment, decay);
    WITH_NARROW_WIDTH(p->width, exponentiate, w, keys, packs, p->segment, decay);
}

/* Adds a segment's result to the panel's total. */
static void join_state(const workbench *w, const panel *p, const softmax_state *part) {
    softmax_state *total = p->total;
    if (!part->started) return;
    if (!total->started) {
        memcpy(total, part, (size_t)state_bytes(w->size, p->width));
        return;
    }
    int64_t length = w->size.value;
    for (int32_t first = 0; first < p->width; first += LANES) {
        vec total_max = load(total->max + first), part_max = load(part->max + first);
        vec max = maximum(total_max, part_max);
        vec keep = exp_nonpositive(total_max - shift_for(max), w->scale.unit, false);
        vec add = exp_nonpositive(part_max - shift_for(max), w->scale.unit, false);
        store(total->max + first, max);
        store(total->sum + first, load(total->sum + first) * keep + load(part->sum + first) * add);
        if (!has_values_by_row(p)) {
            for (int64_t i = first; i < length * p->width; i += p->width)
                store(total->values + i, load(total->values + i) * keep + load(part->values + i) * add);
            continue;
        }
        for (int32_t row = 0; row < p->rows; row++) {
            for (int64_t i = row * length; i < (row + 1) * length; i += LANES)
                store(total->values + i,
                      load(total->values + i) * keep[row] + load(part->values + i) * add[row]);
        }
    }
}

#endif
