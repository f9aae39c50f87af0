/* The two matrix products of a narrow panel. Keys count from the block's origin.
 *
 * Each element of K and V is used only a few times, so copying it to a block of floats would take as
 * long as the arithmetic. These loops convert in registers, and can read a tensor where it lies. */
#ifndef FOVEA_CPU_KERNEL_NARROW_H
#define FOVEA_CPU_KERNEL_NARROW_H

#include "cpu/kernel/coded.h"
#include "cpu/kernel/panel.h"

enum {
    NARROW_SUMS = REGISTERS / 2,
    PREFETCH_PERIOD = 4 /* turns of an inner loop for each prefetch_step */
};
static_assert(GRANULE % LANES == 0 && 2 * LANES <= REGISTERS, "a vector of dot products fits");

/* A block's keys or values, as rows of whole vectors. Floating-point rows are contiguous. Rows of integers
 * consist of blocks that each have a scale, and are folded if they have 4 bits. */
typedef struct {
    int dtype;
    int32_t channels;
    int64_t block_bytes; /* from one block to the next */
    float *scales;       /* [block][KEY_BLOCK] */
    const void *rows[KEY_BLOCK];
} row_list;

typedef struct {
    row_list k, v;
} row_table;

FORCE_INLINE bool has_scaled_blocks(int dtype) {
    return dtype == FOVEA_I8 || dtype == FOVEA_I4_BIASED;
}

/* Blocks are read two vectors at a time, which share an address and a scale. */
FORCE_INLINE int least_vectors(int dtype) {
    return has_scaled_blocks(dtype) ? 2 : 1;
}

/* The v-th vector from channel `c` on. With blocks, `c` starts a pair of vectors; the mask tells the compiler
 * so. */
FORCE_INLINE vec load_listed(int dtype, const row_list *list, int64_t key, int64_t c, int v) {
    if (!has_scaled_blocks(dtype)) return load_vector(list->rows[key], dtype, c + v * LANES);
    uint32_t pair = (uint32_t)(c + v / 2 * 2 * LANES) & -(2u * LANES), within = pair % BLOCK_CHANNELS;
    int64_t block = pair / BLOCK_CHANNELS;
    const uint8_t *bytes = (const uint8_t *)list->rows[key] + block * list->block_bytes;
    within += (uint32_t)(v % 2 * LANES);
    vec x = dtype == FOVEA_I8 ? load_vector(bytes, dtype, within)
                              : from_nibbles(dtype, load_folded(bytes, within));
    return x * list->scales[block * KEY_BLOCK + key];
}

/* Adds to each lane's sum the products of its row of `queries` with its key, counted from `first`. */
FORCE_INLINE void add_products(int width, int dtype, workbench *w, const row_list *list, int64_t first,
                               const float *queries, vec sums[LANES]) {
    int64_t pitch = w->size.query, channels = list->channels;
    int keys = LANES / width; /* in the loop's bound, UBSan's check would stop GCC from unrolling */
    int vectors = least_vectors(dtype);
    for (int64_t c = 0; c < channels; c += vectors * LANES) {
        if (c / LANES % PREFETCH_PERIOD == 0) prefetch_step(&w->ahead);
        FOR_UNROLLED (key, keys) {
            FOR_UNROLLED (v, vectors) {
                vec x = load_listed(dtype, list, first + key, c, v);
                FOR_UNROLLED (row, width) {
                    vec *sum = &sums[key * width + row];
                    *sum = multiply_add(x, load(queries + row * pitch + c + v * LANES), *sum);
                }
            }
        }
    }
}

/* One dot product for each lane of a vector of scores, all reduced at once. */
FORCE_INLINE void score_keys(int width, int dtype, workbench *w, const row_list *list, const float *queries,
                             fv_interval keys, bool adds) {
    for (int64_t key = keys.begin; key < keys.end; key += LANES / width) {
        vec sums[LANES];
        FOR_UNROLLED (lane, LANES) sums[lane] = splat(0);
        add_products(width, dtype, w, list, key, queries, sums);
        vec dots = sum_each(sums);
        store(w->scores + key * width, adds ? dots + load(w->scores + key * width) : dots);
    }
}

/* Takes `vectors` vectors of channels at a time, from channel `c` on, and returns the first one left. */
FORCE_INLINE int64_t weigh_channels(int width, int dtype, int vectors, int64_t c, workbench *w,
                                    const row_list *list, fv_interval keys, const float *decay,
                                    float *values) {
    int64_t length = w->size.value, end = round_up(w->a->dim_v, LANES);
    for (; c + vectors * LANES <= end; c += vectors * LANES) {
        vec sums[NARROW_SUMS];
        FOR_UNROLLED (i, width * vectors) sums[i] = splat(0);
        for (int64_t key = keys.begin; key < keys.end; key++) {
            if (key % PREFETCH_PERIOD == 0) prefetch_step(&w->ahead);
            FOR_UNROLLED (v, vectors) {
                vec x = load_listed(dtype, list, key, c, v);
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

FORCE_INLINE void weigh_keys(int width, int dtype, workbench *w, const row_list *list, fv_interval keys,
                             const float *decay, float *values) {
    int vectors = 4 * width <= NARROW_SUMS ? 4 : 2;
    int64_t c = weigh_channels(width, dtype, vectors, 0, w, list, keys, decay, values);
    weigh_channels(width, dtype, least_vectors(dtype), c, w, list, keys, decay, values);
}

/* Calls function(width, dtype, ...) with both as constants. A kernel for bf16 queries meets only bf16 and
 * FP8. */
#define WITH_WIDTH_IF(constant, p, dtype, function, ...) \
    if ((dtype) == (constant)) WITH_NARROW_WIDTH((p)->width, function, constant, __VA_ARGS__)
#define WITH_WIDTH_AND_DTYPE(...)                    \
    do {                                             \
        WITH_WIDTH_IF(FOVEA_BF16, __VA_ARGS__);      \
        WITH_WIDTH_IF(FOVEA_E4M3, __VA_ARGS__);      \
        WITH_WIDTH_IF(FOVEA_E5M2, __VA_ARGS__);      \
        if (PACK > 1) break;                         \
        WITH_WIDTH_IF(FOVEA_F32, __VA_ARGS__);       \
        WITH_WIDTH_IF(FOVEA_F16, __VA_ARGS__);       \
        WITH_WIDTH_IF(FOVEA_I8, __VA_ARGS__);        \
        WITH_WIDTH_IF(FOVEA_I4_BIASED, __VA_ARGS__); \
    } while (0)

OUT_OF_LINE void score_list(workbench *w, const panel *p, const row_list *list, const float *queries,
                            fv_interval keys, bool adds) {
    WITH_WIDTH_AND_DTYPE(p, list->dtype, score_keys, w, list, queries, keys, adds);
}

/* Fills w->scores for whole granules of keys. */
static void score_narrow(workbench *w, const panel *p, const row_table *rows, fv_interval keys) {
    score_list(w, p, &rows->k, p->queries, keys, false);
    if (w->a->q_v.dtype) score_list(w, p, &rows->v, p->queries + w->size.key, keys, true);
}

/* values = decay * values + the block's values, weighted by w->scores. */
OUT_OF_LINE void weigh_narrow(workbench *w, const panel *p, const row_table *rows, fv_interval keys,
                              const float *decay) {
    WITH_WIDTH_AND_DTYPE(p, rows->v.dtype, weigh_keys, w, &rows->v, keys, decay, p->segment->values);
}

#endif
