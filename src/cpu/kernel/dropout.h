/* Dropout, for both passes. */
#ifndef FOVEA_CPU_KERNEL_DROPOUT_H
#define FOVEA_CPU_KERNEL_DROPOUT_H

#include "cpu/kernel/scores.h"

/* Sets to 0 the elements of `x`, which is [key][width], whose weights are dropped. Multiplies the rest by
 * `gain`. */
static void apply_dropout(const workbench *w, const panel *p, const visibility *seen, float gain, float *x) {
    uint32_t threshold = w->a->dropout.threshold;
    for (int32_t first = 0; first < p->width; first += LANES) {
        uvec flip = {0}, factor = {0};
        for (int32_t i = 0; i < LANES; i++) {
            fv_dropout_row row = p->dropout[min_i32(lane_row(p, first + i), p->rows - 1)];
            flip[i] = row.flip;
            factor[i] = row.factor;
        }
        for (int32_t key = seen->scored.begin, step = step_keys(p); key < seen->scored.end; key += step) {
            uvec code = dropout_code(key_number(seen, key)) + (uvec){0};
            for (int32_t i = 0; step > 1 && i < LANES; i++)
                code[i] = dropout_code(key_number(seen, key + lane_key(p, i)));
            ivec kept = (code ^ flip) * factor >= threshold; /* dropout_keeps, on every lane */
            float *at = x + key * p->width + first;
            store(at, blend(kept, load(at) * gain, splat(0)));
        }
    }
}

#endif
