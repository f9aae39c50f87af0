/* Validated calls, as every back end receives them. They are plain data, so they also travel to the
 * GPU as kernel parameters. Validation has resolved every default and broadcast. */
#ifndef FOVEA_CORE_PROBLEM_H
#define FOVEA_CORE_PROBLEM_H

#include "core/features.h"
#include "fovea.h"

enum {
    /* Bounds every axis and every sequence's capacity, so that a position plus or minus a window
     * side fits 32 bits. It also stands for an unbounded side. */
    MAX_EXTENT = (1 << 30) - 1,
    MAX_DIM = 1024,
    MAX_SPLITS = 256
};

enum { BATCH, TOKEN, HEAD, CHANNEL }; /* the axes of a view */

typedef struct {
    void *data;
    int64_t stride[4]; /* in elements; 0 on an axis of size 1 */
    int32_t shape[4];
    int32_t dtype; /* 0 when the tensor is absent */
    int32_t layout;
} fv_view;

typedef struct {
    float *data;            /* or null */
    const int32_t *offsets; /* of the tensor's sequences if the entries are packed too, else null */
    int64_t stride[3];      /* 0 on a broadcast axis */
    float value;            /* 1 by default */
    int32_t block;          /* tokens per entry; 0 when one entry covers a whole sequence */
    int32_t blocks;         /* entries along the token axis, at least 1 */
    int32_t heads_per_entry;
} fv_scale;

typedef struct {
    const int32_t *offsets, *lengths, *starts, *slots; /* each may be null */
    const int32_t *k_pages, *v_pages;                  /* both null or both set */
    int64_t page_stride;
    int32_t page_size, page_count; /* of the pool */
    int32_t entries;               /* batch entries of the tensor, or rows of the page table */
    int32_t capacity;              /* rows of one entry */
    int32_t longest;               /* the caller's hint, else `capacity`; never above it */
} fv_sequences;

/* See rules/lists.h. All zero in a call without lists. */
typedef struct {
    const int32_t *entries, *counts;    /* `counts` may be null */
    int64_t stride[3], count_stride[3]; /* 0 on a broadcast axis */
    int32_t width;                      /* entries of a list; times key_block it is at most MAX_EXTENT */
    int32_t query_block, key_block;
    int32_t heads_per_list; /* query heads: all, a group, or 1 */
} fv_lists;

/* See rules/dropout.h. */
typedef struct {
    const uint64_t *state; /* or null */
    uint64_t seed, offset;
    uint32_t threshold; /* a weight is dropped if its random number is below this; 0 without dropout */
    float gain;         /* multiplies the weights that are kept; 1 without dropout */
} fv_dropout;

typedef struct {
    fv_view q, k, v, q_v, out, lse, row_max;
    fv_view row_starts, row_ends, mask, bias, alibi_slopes;
    fv_scale q_scale, k_scale, v_scale, out_scale;
    fv_sequences q_seqs, kv_seqs;
    const float *sinks;

    uint32_t flags;    /* the fovea_flags that validation has not resolved into other fields */
    uint32_t features; /* see features.h */
    int32_t batch, heads, kv_heads, group; /* group = heads / kv_heads */
    int32_t dim, dim_v;
    int32_t window_left, window_right; /* MAX_EXTENT when unbounded; causality is window_right = 0 */
    int32_t chunk;                     /* 0 when there is none */
    /* Columns of the narrower of `bias` and a `mask` that is no tree, and of a tree mask; MAX_EXTENT
     * for one that is absent or broadcast along the keys. */
    int32_t key_limit, tree_limit;
    int32_t splits; /* 0 lets the back end choose */
    float scale, softcap;
    fv_dropout dropout;
    fv_view k_row_scales, v_row_scales; /* see rules/cache.h */
    fv_lists lists;
} fv_attention;

typedef struct {
    /* Q, K and V share a type of 16 or 32 bits, and there are no pages, slots, q_v or scales. `out` and
     * `lse` are inputs, and have no feature bit. There may be no sequences, queries or keys. */
    fv_attention forward;
    fv_view d_out, d_lse;
    fv_view dq, dk, dv, d_bias; /* each may be absent */
    float *d_sinks;             /* or null */
} fv_backward;

typedef struct {
    fv_view out, lse, row_max;
} fv_result;

enum { CACHES = 2, PART_CHANNELS = 8 };

/* The last step of a call with a second cache; see rules/join.h. */
typedef struct {
    fv_attention call; /* for its queries' sequences, its sinks and its outputs */
    /* Of each cache alone, in f32, with padding rows cleared. Rows of `out` are aligned to 16 bytes, and have
     * room for a multiple of PART_CHANNELS. */
    fv_result parts[CACHES];
} fv_join;

/* See rules/hadamard.h. All zero without a rotation. */
typedef struct {
    int32_t channels; /* that are mixed with each other: a power of two */
    float gain;       /* the reciprocal of its square root */
} fv_hadamard;

typedef struct {
    fv_view k, v, k_cache, v_cache, cos, sin, q, q_out;
    fv_view k_row_scales, v_row_scales, k_mean;
    fv_hadamard hadamard;
    fv_scale k_scale, v_scale; /* of the caches */
    fv_sequences new_seqs, cache_seqs, q_seqs;
    const int64_t *destinations;
    const int32_t *positions; /* set whenever `cos` is */
    int32_t *new_lengths;
    uint32_t flags;
    int32_t batch;
} fv_append;

typedef struct {
    fv_view out, lse;
    int64_t out_stride, lse_stride;
    int64_t count; /* at least 1 */
} fv_parts;

typedef struct {
    fv_parts parts[FOVEA_MAX_PART_GROUPS];
    fv_view out, lse;
    const float *sinks;
    int64_t part_groups;
} fv_merge;

typedef struct {
    fv_view in, out;
    fv_scale scale; /* of `out` */
    fv_sequences seqs;
    fv_hadamard hadamard;
} fv_quantized;

typedef struct {
    fv_quantized q, k, v;
    fv_view k_mean, q_dot_mean;
    int32_t mean_keys; /* the most that count towards a mean */
    int32_t batch;
} fv_quantize;

/* Whether a problem has no features but those in `served`. */
INLINE bool uses_only(const fv_attention *a, int32_t served) {
    return !(a->features & ~(uint32_t)served);
}

/* The same for a path that depends only on which keys are visible. */
INLINE bool hides_keys_only_by(const fv_attention *a, int32_t served) {
    return uses_only(a, served | ~VISIBILITY_FEATURES);
}

/* Elements from a view's start to a row of channels. */
INLINE int64_t row_offset(const fv_view *view, int32_t entry, int32_t token, int32_t head) {
    return entry * view->stride[BATCH] + token * view->stride[TOKEN] + head * view->stride[HEAD];
}

/* Elements from a row's start to one of its channels, which have 8 bits or more. */
INLINE int64_t channel_offset(const fv_view *view, int32_t channel) {
    if (view->layout == FOVEA_BLOCKED_32) return channel / 32 * view->stride[CHANNEL] + channel % 32;
    return channel * view->stride[CHANNEL];
}

/* The entry of `data` for a token, counted from its sequence's first. */
INLINE int64_t scale_offset(const fv_scale *scale, int32_t sequence, int32_t token, int32_t head) {
    int64_t block = 0;
    if (scale->block) {
        if (scale->offsets) block = (int64_t)sequence + max_i32(scale->offsets[sequence], 0) / scale->block;
        block = min_i64(block + token / scale->block, scale->blocks - 1);
    }
    return sequence * scale->stride[BATCH] + block * scale->stride[TOKEN] +
           head / scale->heads_per_entry * scale->stride[HEAD];
}

INLINE float scale_at(const fv_scale *scale, int32_t sequence, int32_t token, int32_t head) {
    return scale->data ? scale->value * scale->data[scale_offset(scale, sequence, token, head)]
                       : scale->value;
}

#endif
