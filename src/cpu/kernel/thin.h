/* The two matrix products of a thin panel. Keys count from the block's origin, and come in whole granules.
 *
 * Each packet of K and V is used once, so they are packed a few keys at a time, and never leave the
 * first-level cache. The weights are far fewer than the values, so it is they that get transposed. */
#ifndef FOVEA_CPU_KERNEL_THIN_H
#define FOVEA_CPU_KERNEL_THIN_H

#include "cpu/kernel/block.h"

enum { THIN_KEYS = 64 }; /* of V, for one product */

/* Fills w->scores. */
static void score_thin(workbench *w, const panel *p, const key_block *block, int32_t head, fv_interval keys) {
    for (int32_t key = keys.begin; key < keys.end; key += GRANULE) {
        fv_interval granule = {key, key + GRANULE};
        pack_operand(w, block, granule, head, false, w->block);
        if (w->a->q_v.dtype) pack_operand(w, block, granule, head, true, w->block + w->size.key / PACK);
        dot_block(w, packed_keys(w), p->queries, score_depth(w), LANES, (fv_interval){0, GRANULE},
                  w->scores + key * LANES);
    }
}

/* values = decay * values + the block's values, weighted by the packets in w->scores. */
static void weigh_thin(workbench *w, const panel *p, const key_block *block, int32_t head, fv_interval keys,
                       const float *decay) {
    int32_t length = w->size.value;
    float *values = p->segment->values;
    for (int32_t row = 0; row < p->rows; row++) {
        for (int32_t i = row * length; i < (row + 1) * length && decay[row] != 1; i += LANES)
            store(values + i, load(values + i) * decay[row]);
    }
    for (int32_t first = keys.begin; first < keys.end; first += THIN_KEYS) {
        int32_t depth = min_i32(keys.end - first, THIN_KEYS);
        for (int32_t key = first; key < first + depth; key += GRANULE) {
            int32_t k = (key - first) / PACK;
            pack_operand(w, block, (fv_interval){key, key + GRANULE}, head, true, w->block);
            pair_rows(w->block, w->size.pitch, length, w->transposed + k * length, &w->ahead);
            transpose(w->scores + key / PACK * LANES, LANES, w->staging + k, THIN_KEYS / PACK);
        }
        multiply(&(product){.left = {w->staging, THIN_KEYS / PACK, 1},
                            .right = w->transposed,
                            .sums = values,
                            .right_pitch = length,
                            .sums_pitch = length,
                            .rows = p->rows,
                            .lanes = length,
                            .depth = depth,
                            .adds = true},
                 &w->ahead);
    }
}

#endif
