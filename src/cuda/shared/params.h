/* The parameters of the forward matrix kernels and of the kernels that run before and after them. */
#ifndef FOVEA_CUDA_SHARED_PARAMS_H
#define FOVEA_CUDA_SHARED_PARAMS_H

#include "cuda/shared/divisor.h"
#include "cuda/shared/mapping.h"
#include "cuda/shared/tiling.h"

/* A partial row's sum of exp(score - reference). Unlike a log-sum-exp, it keeps its precision when the
 * scores are huge. */
typedef struct __attribute__((aligned(8))) {
    float reference, sum;
} fv_statistics;

/* The items of one sequence; see work.h. */
typedef struct {
    fv_sequence sequence;
    int32_t index;  /* of the sequence */
    int32_t splits; /* split s is `split_blocks` blocks from origin + s * split_blocks */
    int32_t origin, split_blocks;
    int32_t run_items;   /* in one head run; see find_item */
    int32_t sorted_runs; /* how many of the last runs are interleaved */
    int32_t first_item, end_item;
    int64_t end_row;       /* output rows to be combined, up to and including this sequence's */
    int64_t first_partial; /* its first row of partial results, which are [split, query, head] */
} fv_sequence_work;

/* How work is handed out to the workers. */
typedef enum {
    ROUND_ROBIN, /* for items of equal cost: worker w takes items w, w + workers, and so on */
    PAIRED,      /* likewise, but two at a time: a long causal tile and a short one */
    CLAIMED,     /* a worker that runs out of work takes the next item from a counter, fv_claims */
    STREAM_K     /* there are no items: each worker takes an equal range of a decode's keys, fv_stream_k */
} fv_distribution_kind;

typedef struct {
    fv_distribution_kind kind;
    int32_t workers;                /* thread blocks that run at once */
    int32_t sorted_items;           /* about how many at the end of a sequence's items go longest first */
    int32_t batch_fastest;          /* runs of the same heads follow each other; see find_item */
    int32_t speculative_first_tile; /* see tile/next_tile.h */
    int32_t l2_prefetch;            /* see kernels/hopper/pipeline/l2_prefetch.h */
} fv_distribution;

/* How finished rows reach `out`. With none of these they are stored from registers. */
typedef struct {
    int32_t
        via_partials; /* the matrix kernels cannot address `out`, so the combine kernel writes all of it */
    int32_t staged;   /* the copy engine writes `out`, from shared memory */
    int32_t simple;   /* staged, and a row needs nothing but a division by its sum */
} fv_epilogue;

/* Workers claim items from the front of the list, which has the longest. In a batch that mixes prefill
 * with decode some claim from the back, so that the tensor cores and the memory are busy together. */
typedef struct {
    uint64_t counts; /* claims so far: from the front in the low half, from the back in the high one */
    int32_t items;
    int32_t front_workers;
} fv_claims;

/* How the keys of a batch that only decodes are cut into equal ranges; see tile/stream_k.h. */
typedef struct {
    int32_t range_workers;     /* workers that take the same range, each for another tile of heads */
    int32_t ranges;            /* the most that the batch is cut into */
    int32_t tile_segments;     /* segments that cover all heads of the same queries */
    int32_t least_range;       /* in blocks, unless every segment is shorter */
    int32_t buffer_rows;       /* of one tile's partial results, which are in the tile's order */
    int32_t combines_by_warps; /* rather than by thread blocks; see support/combine/rows.h */
} fv_stream_k;

enum {
    SEGMENT_OVERHEAD = 2,        /* a change of tile takes as long as this many blocks */
    STREAM_K_MAX_BATCH = 32 * 32 /* a warp finds a sequence in two rounds */
};

INLINE bool has_padding_to_clear(const fv_attention *a) {
    return !lengths_are_static(&a->q_seqs) && !(a->flags & FOVEA_KEEP_PADDING);
}

/* Lanes that the combine kernel needs for a row, as one takes up to 16 channels. */
INLINE int32_t fewest_row_lanes(int32_t dim_v) {
    return dim_v <= 64 ? 4 : dim_v <= 128 ? 8 : dim_v <= 256 ? 16 : 32;
}

/* The warps that it can use for one, as a lane takes at least four. */
INLINE int32_t most_row_warps(int32_t dim_v) {
    return ceil_div(dim_v, 4 * 32);
}

typedef struct {
    fv_attention problem;
    fv_tiling tiling;
    fv_distribution distribution;
    fv_epilogue epilogue;

    /* Without a schedule, the work of every sequence. With one, a placeholder of one item, from which a
     * worker can make a speculative first tile before the schedule is written. */
    fv_sequence_work uniform;
    fv_sequence_work *schedule; /* [batch], longest tiles first; null when the host knows the lengths */
    fv_claims *claims;          /* when the distribution is CLAIMED */
    fv_stream_k stream_k;

    float *partial_out; /* rows of `partial_dim` weighted sums, not yet divided */
    fv_statistics *partial_statistics;
    int64_t partial_rows; /* how many there is room for */
    int32_t partial_dim;
    int32_t out_bytes;       /* of an element */
    int32_t bias_is_aligned; /* each of its rows starts on 16 bytes */
    int32_t bias_is_mapped;  /* the copy engine loads it */
    uintptr_t bias_end;      /* past its last byte */

    /* For each row of the mask and each 32 blocks of keys, two words: the blocks in which any key is
     * true, and those in which all are. Absent when the blocks are not worth classifying. */
    fv_view mask_summary;

    int32_t *item_order; /* of the last ORDERED_ITEMS, or null; see kernels/support/order_items.c */
} fv_tiled;

/* An item that is claimed before these has a hundred waves of others in which to finish. */
enum { ORDERED_ITEMS = 1 << 14 };

INLINE int32_t first_ordered_item(const fv_tiled *t) {
    return max_i32(t->claims->items - ORDERED_ITEMS, 0);
}

typedef struct {
    fv_map boxes; /* tiling.box_keys rows at a time */
    fv_map
        rows; /* one row at a time; only encoded if dead keys may lie on both sides of a block's live ones */
    fv_gathered_rows gathered; /* in place of both, if the tiling has no boxes */
} fv_key_maps;

INLINE bool cuts_keys_twice(const fv_attention *a) {
    return a->features & (FEATURE_WINDOW_LEFT | FEATURE_CHUNK);
}

/* As with a bias for each key. */
INLINE bool tiles_have_one_bias_row(const fv_tiled *t) {
    const fv_view *bias = &t->problem.bias;
    return !bias->stride[TOKEN] && (t->tiling.pack == 1 || !bias->stride[HEAD]);
}

/* The parameters of Hopper's forward kernels. */
typedef struct {
    fv_map q, q_v;
    fv_map out; /* a warp's 16 rows at a time; only encoded for a staged epilogue */
    fv_key_maps k, v;
    fv_tiled tiled;
    tensor_map bias;                 /* only encoded if tiled.bias_is_mapped */
    fv_divisor page_size, key_block; /* for gathering; without pages, a batch entry is one */
    int32_t output_floods_l2;        /* see single_use_policy */
} fv_hopper;

#endif
