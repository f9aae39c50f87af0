/* The two matrix products of a thin panel. Keys count from the block's origin, and come in whole granules.
 *
 * Each packet of K and V is used once, so they are packed a granule at a time, and never leave the
 * first-level cache. The weights are far fewer than the values, so it is they that get transposed. */
#ifndef FOVEA_CPU_KERNEL_THIN_H
#define FOVEA_CPU_KERNEL_THIN_H

#include "cpu/kernel/block.h"

/* A granule of a row_list's rows on their way to an operand. */
typedef struct {
    const void *const *rows;
    int32_t channels;
    packet *to;
    int64_t pitch;
} gathering;

/* A left operand's depth is the channels, and a right one's the rows. */
FORCE_INLINE void gather_operand(int dtype, bool right, gathering g, prefetch_queue *ahead) {
    for (int32_t row = 0; row < GRANULE; row += PACK, g.to += right ? g.pitch : PACK * g.pitch) {
        const void *rows[PACK];
        FOR_UNROLLED (i, PACK) rows[i] = g.rows[row + i];
        if (row % PREFETCH_PERIOD == 0) prefetch_step(ahead);
        for (int64_t c = 0; c < g.channels; c += GRANULE) {
            vec x[PACK];
            load_packets(rows, dtype, c, right, x);
            FOR_UNROLLED (i, PACK) store(g.to + (right ? c + i * LANES : i * g.pitch + c / PACK), x[i]);
        }
    }
}

FORCE_INLINE void gather(int dtype, bool right, gathering g, prefetch_queue *ahead) {
    if (dtype == FOVEA_BF16) gather_operand(FOVEA_BF16, right, g, ahead);
    if (dtype == FOVEA_E4M3) gather_operand(FOVEA_E4M3, right, g, ahead);
    if (dtype == FOVEA_E5M2) gather_operand(FOVEA_E5M2, right, g, ahead);
}

/* Fills w->scores. */
static void score_thin(workbench *w, const panel *p, const row_table *rows, fv_interval keys) {
    row_sizes size = w->size;
    for (int32_t key = keys.begin; key < keys.end; key += GRANULE) {
        gathering k = {rows->k.rows + key, size.key, w->transposed, size.pitch};
        gathering v = {rows->v.rows + key, size.value, w->transposed + size.key / PACK, size.pitch};
        gather(rows->k.dtype, false, k, &w->ahead);
        if (w->a->q_v.dtype) gather(rows->v.dtype, false, v, &w->ahead);
        dot_block(w, (left_operand){w->transposed, size.pitch, 1}, p->queries, score_depth(w), LANES,
                  (fv_interval){0, GRANULE}, w->scores + key * LANES);
    }
}

/* values = decay * values + the block's values, weighted by the packets in w->scores. */
static void weigh_thin(workbench *w, const panel *p, const row_table *rows, fv_interval keys,
                       const float *decay) {
    int32_t length = w->size.value;
    float *values = p->segment->values;
    for (int32_t row = 0; row < p->rows; row++) {
        for (int32_t i = row * length; i < (row + 1) * length && decay[row] != 1; i += LANES)
            store(values + i, load(values + i) * decay[row]);
    }
    for (int32_t key = keys.begin; key < keys.end; key += GRANULE) {
        transpose(w->scores + key / PACK * LANES, LANES, w->staging, LANES);
        gather(rows->v.dtype, true, (gathering){rows->v.rows + key, length, w->transposed, length},
               &w->ahead);
        multiply(&(product){.left = {w->staging, LANES, 1},
                            .right = w->transposed,
                            .sums = values,
                            .right_pitch = length,
                            .sums_pitch = length,
                            .rows = p->rows,
                            .lanes = length,
                            .depth = GRANULE,
                            .adds = true},
                 &w->ahead);
    }
}

#endif
