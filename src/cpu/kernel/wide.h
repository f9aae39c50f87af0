/* The two matrix products of a wide panel, blocked for registers. Keys count from the block's origin. */
#ifndef FOVEA_CPU_KERNEL_WIDE_H
#define FOVEA_CPU_KERNEL_WIDE_H

#include "cpu/kernel/panel.h"

/* STRIP by PANEL_VECTORS sums take three quarters of the registers, and their operands the rest. */
enum { STRIP = REGISTERS / 4 };
static_assert(GRANULE % STRIP == 0 && KEY_BLOCK % GRANULE == 0, "strips cover granules exactly");

/* A matrix whose element (i, k) is data[i * across + k * along]. */
typedef struct {
    const float *data;
    int64_t across, along;
} strided;

/* sums[i] = the sum over k of a(i, k) times row k of b, which is [depth][width]. */
FORCE_INLINE void multiply_strip(int width, strided a, const float *b, int32_t depth,
                                 vec sums[STRIP][PANEL_VECTORS]) {
    FOR_UNROLLED (i, STRIP) {
        FOR_UNROLLED (v, width / LANES) sums[i][v] = splat(0);
    }
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; k++) {
        vec row[PANEL_VECTORS];
        FOR_UNROLLED (v, width / LANES) row[v] = load(b + k * width + v * LANES);
        FOR_UNROLLED (i, STRIP) {
            vec x = splat(a.data[i * a.across + k * a.along]);
            FOR_UNROLLED (v, width / LANES) sums[i][v] = multiply_add(x, row[v], sums[i][v]);
        }
    }
}

FORCE_INLINE void score_strips(int width, workbench *w, const panel *p, fv_interval keys) {
    int64_t pitch = w->size.pitch;
    int32_t depth = w->a->q_v.dtype ? w->size.query : w->a->dim;
    for (int64_t key = keys.begin; key < keys.end; key += STRIP) {
        vec sums[STRIP][PANEL_VECTORS];
        prefetch_row(&w->ahead);
        multiply_strip(width, (strided){w->block + key * pitch, pitch, 1}, p->queries, depth, sums);
        FOR_UNROLLED (i, STRIP) {
            FOR_UNROLLED (v, width / LANES) store(w->scores + (key + i) * width + v * LANES, sums[i][v]);
        }
    }
}

FORCE_INLINE void weigh_strips(int width, workbench *w, fv_interval keys, const float *decay, float *values) {
    int64_t pitch = w->size.pitch;
    const float *block = w->block + keys.begin * pitch + w->size.key,
                *weights = w->scores + keys.begin * width;
    for (int64_t c = 0; c < w->a->dim_v; c += STRIP) {
        vec sums[STRIP][PANEL_VECTORS];
        prefetch_row(&w->ahead);
        multiply_strip(width, (strided){block + c, 1, pitch}, weights, keys.end - keys.begin, sums);
        FOR_UNROLLED (i, STRIP) {
            FOR_UNROLLED (v, width / LANES) {
                float *at = values + (c + i) * width + v * LANES;
                store(at, multiply_add(load(at), load(decay + v * LANES), sums[i][v]));
            }
        }
    }
}

/* Fills w->scores for whole granules of keys. */
OUT_OF_LINE void score_wide(workbench *w, const panel *p, fv_interval keys) {
    WITH_WIDE_WIDTH(p, score_strips, w, p, keys);
}

/* values = decay * values + the block's values, weighted by w->scores. */
OUT_OF_LINE void weigh_wide(workbench *w, const panel *p, fv_interval keys, const float *decay) {
    WITH_WIDE_WIDTH(p, weigh_strips, w, keys, decay, p->segment->values);
}

#endif
