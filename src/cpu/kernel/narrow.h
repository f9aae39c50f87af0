/* The two matrix products of a narrow panel. Keys count from the block's origin.
 *
 * Each element of K and V is used only a few times, so copying it to a block of floats would take as
 * long as the arithmetic. These loops convert in registers, and can read a tensor where it lies. */
#ifndef FOVEA_CPU_KERNEL_NARROW_H
#define FOVEA_CPU_KERNEL_NARROW_H

#include "cpu/kernel/panel.h"

enum {
    NARROW_SUMS = REGISTERS / 2,
    PREFETCH_PERIOD = 4 /* turns of an inner loop for each prefetch_step */
};
static_assert(GRANULE % LANES == 0 && 2 * LANES <= REGISTERS, "a vector of dot products fits");

/* A block's keys and values as contiguous rows of whole vectors, of any floating-point type. */
typedef struct {
    int dtype;
    const void *k[KEY_BLOCK], *v[KEY_BLOCK];
} row_table;

/* Adds to each lane's sum the products of its row of `queries` with its key. */
FORCE_INLINE void add_products(int width, int dtype, workbench *w, const void *const *rows,
                               const float *queries, int64_t channels, vec sums[LANES]) {
    int64_t pitch = w->size.query;
    int keys = LANES / width; /* in the loop's bound, UBSan's check would stop GCC from unrolling */
    for (int64_t c = 0; c < channels; c += LANES) {
        if (c / LANES % PREFETCH_PERIOD == 0) prefetch_step(&w->ahead);
        FOR_UNROLLED (key, keys) {
            vec x = load_vector(rows[key], dtype, c);
            FOR_UNROLLED (row, width) {
                vec *sum = &sums[key * width + row];
                *sum = multiply_add(x, load(queries + row * pitch + c), *sum);
            }
        }
    }
}

/* One dot product for each lane of a vector of scores, all reduced at once. */
FORCE_INLINE void score_keys(int width, int dtype, workbench *w, const panel *p, const row_table *rows,
                             fv_interval keys) {
    for (int64_t key = keys.begin; key < keys.end; key += LANES / width) {
        vec sums[LANES];
        FOR_UNROLLED (lane, LANES) sums[lane] = splat(0);
        add_products(width, dtype, w, rows->k + key, p->queries, w->a->dim, sums);
        if (w->a->q_v.dtype)
            add_products(width, dtype, w, rows->v + key, p->queries + w->size.key, w->a->dim_v, sums);
        store(w->scores + key * width, sum_each(sums));
    }
}

/* Takes `vectors` vectors of channels at a time, from channel `c` on, and returns the first one left. */
FORCE_INLINE int64_t weigh_channels(int width, int dtype, int vectors, int64_t c, workbench *w,
                                    const row_table *rows, fv_interval keys, const float *decay,
                                    float *values) {
    int64_t length = w->size.value, end = round_up(w->a->dim_v, LANES);
    for (; c + vectors * LANES <= end; c += vectors * LANES) {
        vec sums[NARROW_SUMS];
        FOR_UNROLLED (i, width * vectors) sums[i] = splat(0);
        for (int64_t key = keys.begin; key < keys.end; key++) {
            if (key % PREFETCH_PERIOD == 0) prefetch_step(&w->ahead);
            FOR_UNROLLED (v, vectors) {
                vec x = load_vector(rows->v[key], dtype, c + v * LANES);
                FOR_UNROLLED (row, width) {
                    vec *sum = &sums[row * vectors + v];
                    *sum = multiply_add(splat(w->scores[key * width + row]), x, *sum);
                }
            }
        }
        FOR_UNROLLED (i, width * vectors) {
            float *at = values + i / vectors * length + c + i % vectors * LANES;
            store(at, multiply_add(load(at), splat(decay[i / vectors]), sums[i]));
        }
    }
    return c;
}

FORCE_INLINE void weigh_keys(int width, int dtype, workbench *w, const row_table *rows, fv_interval keys,
                             const float *decay, float *values) {
    int vectors = 4 * width <= NARROW_SUMS ? 4 : 2;
    int64_t c = weigh_channels(width, dtype, vectors, 0, w, rows, keys, decay, values);
    weigh_channels(width, dtype, 1, c, w, rows, keys, decay, values);
}

/* Calls function(width, dtype, ...) with both as constants. A kernel for bf16 queries meets no f32 or f16. */
#define WITH_WIDTH_AND_DTYPE(p, dtype, function, ...)                                                \
    do {                                                                                             \
        if ((dtype) == FOVEA_F32 && PACK == 1)                                                       \
            WITH_NARROW_WIDTH((p)->width, function, FOVEA_F32, __VA_ARGS__);                         \
        if ((dtype) == FOVEA_F16 && PACK == 1)                                                       \
            WITH_NARROW_WIDTH((p)->width, function, FOVEA_F16, __VA_ARGS__);                         \
        if ((dtype) == FOVEA_BF16) WITH_NARROW_WIDTH((p)->width, function, FOVEA_BF16, __VA_ARGS__); \
        if ((dtype) == FOVEA_E4M3) WITH_NARROW_WIDTH((p)->width, function, FOVEA_E4M3, __VA_ARGS__); \
        if ((dtype) == FOVEA_E5M2) WITH_NARROW_WIDTH((p)->width, function, FOVEA_E5M2, __VA_ARGS__); \
    } while (0)

/* Fills w->scores for whole granules of keys. */
OUT_OF_LINE void score_narrow(workbench *w, const panel *p, const row_table *rows, fv_interval keys) {
    WITH_WIDTH_AND_DTYPE(p, rows->dtype, score_keys, w, p, rows, keys);
}

/* values = decay * values + the block's values, weighted by w->scores. */
OUT_OF_LINE void weigh_narrow(workbench *w, const panel *p, const row_table *rows, fv_interval keys,
                              const float *decay) {
    WITH_WIDTH_AND_DTYPE(p, rows->dtype, weigh_keys, w, rows, keys, decay, p->segment->values);
}

#endif
