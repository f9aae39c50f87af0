/* The two matrix products, scores = K * queries and values += V * weights, blocked for registers. */
#ifndef FOVEA_CPU_KERNEL_PRODUCTS_H
#define FOVEA_CPU_KERNEL_PRODUCTS_H

#include "cpu/kernel/panel.h"

enum {
    /* STRIP by PANEL_VECTORS sums take three quarters of the registers, and their operands the rest. */
    STRIP = REGISTERS / 4,
    MAX_VECTORS = PANEL_VECTORS + 1
};
static_assert(GRANULE % STRIP == 0 && GRANULE % LANES == 0 && KEY_BLOCK % GRANULE == 0,
              "loops have no tails");
static_assert(LANES / 2 <= STRIP, "a narrow panel has at most STRIP rows");

/* A matrix whose element (i, k) is data[i * across + k * along]. */
typedef struct {
    const float *data;
    int64_t across, along;
} strided;

/* sums[i][v] = the sum over k of a(i, k) times vector v of row k of b. */
FORCE_INLINE void outer_products(int rows, int vectors, strided a, const float *b, int64_t b_pitch,
                                 int32_t depth, vec sums[STRIP][MAX_VECTORS]) {
    FOR_UNROLLED (i, rows) {
        FOR_UNROLLED (v, vectors) sums[i][v] = splat(0);
    }
    for (int64_t k = 0; k < depth; k++) {
        vec row[MAX_VECTORS];
        FOR_UNROLLED (v, vectors) row[v] = load(b + k * b_pitch + v * LANES);
        FOR_UNROLLED (i, rows) {
            vec x = splat(a.data[i * a.across + k * a.along]);
            FOR_UNROLLED (v, vectors) sums[i][v] = multiply_add(x, row[v], sums[i][v]);
        }
    }
}

FORCE_INLINE void score_wide(int width, workbench *w, const panel *p, fv_interval keys) {
    int64_t pitch = w->size.pitch;
    int32_t depth = w->a->q_v.dtype ? w->size.query : w->a->dim;
    for (int64_t key = keys.begin; key < keys.end; key += STRIP) {
        vec sums[STRIP][MAX_VECTORS];
        outer_products(STRIP, width / LANES, (strided){w->block + key * pitch, pitch, 1}, p->queries, width,
                       depth, sums);
        FOR_UNROLLED (i, STRIP) {
            FOR_UNROLLED (v, width / LANES) store(w->scores + (key + i) * width + v * LANES, sums[i][v]);
        }
    }
}

/* One dot product for each lane of a vector of scores, all reduced at once. */
FORCE_INLINE void score_narrow(int width, workbench *w, const panel *p, fv_interval keys) {
    int64_t pitch = w->size.pitch, length = w->size.query;
    for (int64_t key = keys.begin; key < keys.end; key += LANES / width) {
        vec sums[LANES];
        FOR_UNROLLED (lane, LANES) sums[lane] = splat(0);
        for (int64_t c = 0; c < length; c += LANES) {
            FOR_UNROLLED (lane, LANES) {
                sums[lane] = multiply_add(load(w->block + (key + lane / width) * pitch + c),
                                          load(p->queries + lane % width * length + c), sums[lane]);
            }
        }
        store(w->scores + key * width, sum_each(sums));
    }
}

FORCE_INLINE void weigh_wide(int width, workbench *w, fv_interval keys, const float *decay, float *values) {
    int64_t pitch = w->size.pitch;
    const float *block = w->block + keys.begin * pitch + w->size.key,
                *weights = w->scores + keys.begin * width;
    for (int64_t c = 0; c < w->a->dim_v; c += STRIP) {
        vec sums[STRIP][MAX_VECTORS];
        outer_products(STRIP, width / LANES, (strided){block + c, 1, pitch}, weights, width,
                       keys.end - keys.begin, sums);
        FOR_UNROLLED (i, STRIP) {
            FOR_UNROLLED (v, width / LANES) {
                float *at = values + (c + i) * width + v * LANES;
                store(at, multiply_add(load(at), load(decay + v * LANES), sums[i][v]));
            }
        }
    }
}

/* Takes `vectors` vectors of channels at a time, from channel `c` on, and returns the first one left. */
FORCE_INLINE int64_t weigh_channels(int width, int vectors, int64_t c, workbench *w, fv_interval keys,
                                    const float *decay, float *values) {
    int64_t pitch = w->size.pitch, length = w->size.value;
    const float *block = w->block + keys.begin * pitch + w->size.key;
    strided weights = {w->scores + keys.begin * width, 1, width};
    for (; c + vectors * LANES <= length; c += vectors * LANES) {
        vec sums[STRIP][MAX_VECTORS];
        outer_products(width, vectors, weights, block + c, pitch, keys.end - keys.begin, sums);
        FOR_UNROLLED (row, width) {
            FOR_UNROLLED (v, vectors) {
                float *at = values + row * length + c + v * LANES;
                store(at, multiply_add(load(at), splat(decay[row]), sums[row][v]));
            }
        }
    }
    return c;
}

FORCE_INLINE void weigh_narrow(int width, workbench *w, fv_interval keys, const float *decay, float *values) {
    int vectors = width < STRIP ? MAX_VECTORS : MAX_VECTORS / 2; /* at most half the registers hold sums */
    int64_t c = weigh_channels(width, vectors, 0, w, keys, decay, values);
    weigh_channels(width, 1, c, w, keys, decay, values);
}

/* Calls narrow(width, ...) or wide(width, ...) with the panel's width as a constant. */
#define FOR_WIDTH(p, narrow, wide, ...)                            \
    do {                                                           \
        if ((p)->width == 3 * LANES) wide(3 * LANES, __VA_ARGS__); \
        if ((p)->width == 2 * LANES) wide(2 * LANES, __VA_ARGS__); \
        if ((p)->width == LANES) wide(LANES, __VA_ARGS__);         \
        if ((p)->width == 8 && LANES > 8) narrow(8, __VA_ARGS__);  \
        if ((p)->width == 4 && LANES > 4) narrow(4, __VA_ARGS__);  \
        if ((p)->width == 2) narrow(2, __VA_ARGS__);               \
        if ((p)->width == 1) narrow(1, __VA_ARGS__);               \
    } while (0)
static_assert(PANEL_VECTORS == 3 && LANES <= 16, "FOR_WIDTH lists every width");

/* Here and in the softmax, keys are counted from the block's origin. Both functions stay out of line,
 * so that their loops have the registers to themselves. */

/* Fills w->scores for whole granules of keys. */
__attribute__((noinline)) static void compute_scores(workbench *w, const panel *p, fv_interval keys) {
    FOR_WIDTH(p, score_narrow, score_wide, w, p, keys);
}

/* values = decay * values + the block's values, weighted by w->scores. */
__attribute__((noinline)) static void weigh_values(workbench *w, const panel *p, fv_interval keys,
                                                   const float *decay, float *values) {
    FOR_WIDTH(p, weigh_narrow, weigh_wide, w, keys, decay, values);
}

#endif
