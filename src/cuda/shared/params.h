/* The parameters of the matrix kernels and of the kernels that run before and after them. */
#ifndef FOVEA_CUDA_SHARED_PARAMS_H
#define FOVEA_CUDA_SHARED_PARAMS_H

#include "cuda/shared/tensor_map_type.h"
#include "cuda/shared/work.h"

/* A partial row's sum of exp(score - reference). Unlike a log-sum-exp, it keeps its precision when the
 * scores are huge. */
typedef struct __attribute__((aligned(8))) {
    float reference, sum;
} fv_statistics;

/* Workers claim items from the front of the list, which has the longest. In a batch that mixes prefill
 * with decode some claim from the back, so that the tensor cores and the memory are busy together. */
typedef struct {
    uint64_t counts; /* claims so far: from the front in the low half, from the back in the high one */
    int32_t items;
    int32_t front_workers;
} fv_claims;

/* How the keys of a batch that only decodes are cut into equal ranges; see tile/stream_k.h. */
typedef struct {
    int32_t range_workers; /* workers that take the same range, each for another tile of heads */
    int32_t ranges;        /* the most that the batch is cut into */
    int32_t tile_segments; /* segments that cover all heads of the same queries */
    int32_t least_range;   /* in blocks, unless every segment is shorter */
    int32_t buffer_rows;   /* of one tile's partial results, which are in the tile's order */
} fv_stream_k;

enum {
    SEGMENT_OVERHEAD = 2,        /* a change of tile takes as long as this many blocks */
    STREAM_K_MAX_BATCH = 32 * 32 /* a warp finds a sequence in two rounds */
};

/* Lanes that the combine kernel needs for a row, as one takes up to 16 channels. */
INLINE int32_t fewest_row_lanes(int32_t dim_v) {
    return dim_v <= 64 ? 4 : dim_v <= 128 ? 8 : dim_v <= 256 ? 16 : 32;
}

typedef struct {
    fv_attention problem;
    fv_tiling tiling;

    /* Without a schedule, the work of every sequence. With one, a placeholder of one item, from which a
     * worker can make a speculative first tile before the schedule is written. */
    fv_sequence_work uniform;
    fv_sequence_work *schedule; /* [batch], longest tiles first; null when the host knows the lengths */
    fv_claims *claims;          /* null when workers take the items in turn */
    fv_stream_k stream_k;

    float *partial_out; /* rows of `partial_dim` weighted sums, not yet divided */
    fv_statistics *partial_statistics;
    int64_t partial_rows; /* how many there is room for */
    int32_t partial_dim;
    int32_t out_bytes; /* of an element */

    /* For each row of the mask and each 32 blocks of keys, two words: the blocks in which any key is
     * true, and those in which all are. Absent when the blocks are not worth classifying. */
    fv_view mask_summary;
} fv_tiled;

/* Whether scores can be kept divided by `unit`; see tile/scores.h. */
INLINE bool unit_is_safe(float unit) {
    return unit >= 0x1p-60f && unit <= 0x1p60f;
}

/* Whether a problem needs a `scored` kernel. */
INLINE bool modifies_scores(const fv_attention *a) {
    return a->softcap > 0 || a->alibi_slopes.dtype || a->bias.dtype || a->row_max.dtype ||
           !unit_is_safe(a->scale);
}

enum {
    PANEL_BYTES = 128, /* the width of a box of the copy engine, and of its swizzle */
    ROW_AXIS = 1 << 30
};

/* Whether a planned V has contiguous keys rather than contiguous channels. Only Hopper's 8-bit kernel is
 * given such a V. */
INLINE bool is_transposed(const fv_view *v) {
    return v->stride[CHANNEL] != 1;
}

/* A view for the copy engine; see kernels/hopper/pipeline/boxes.h. */
typedef struct {
    tensor_map map;
    int32_t entry_step, token_step; /* along its offset axis */
} fv_map;

typedef struct {
    fv_map boxes; /* fv_hopper.box_keys rows at a time */
    fv_map rows;  /* one row at a time; only encoded when there is a left window or a chunk */
} fv_key_maps;

typedef struct {
    fv_map q, q_v;
    fv_map out; /* a warp's 16 rows at a time; only encoded for fv_tiling.staged */
    fv_key_maps k, v;
    fv_tiled tiled;
    int32_t box_keys; /* divides a block, into boxes that never cross a page */
} fv_hopper;

#endif
