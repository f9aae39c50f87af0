/* The parameters of the backward pass's kernels.
 *
 * A matrix kernel holds a tile of keys and walks over the blocks of queries that see it, or holds a tile of
 * queries and walks over blocks of keys. Either way, a step is one block of one query head. */
#ifndef FOVEA_CUDA_SHARED_BACKWARD_H
#define FOVEA_CUDA_SHARED_BACKWARD_H

#include "core/rules/dropout.h"
#include "cuda/shared/inversion.h"
#include "cuda/shared/params.h"

enum { QUERY_BLOCK = 64, PREPARE_WARPS = 8 };

/* What turns a block's products into P and dS. Queries are in the order of term_index. One that sees nothing,
 * or is past its sequence's end, has -inf and 0, which make both zero. */
typedef struct {
    float minus_lse[QUERY_BLOCK]; /* in units of fv_backward_tiled.lse_unit */
    float minus_delta[QUERY_BLOCK];
} fv_row_terms;

/* What the prepare kernel leaves for a block of queries of one head. */
typedef struct {
    fv_row_terms terms;
    fv_dropout_row dropout[QUERY_BLOCK];       /* in the queries' own order; unset without dropout */
    uint32_t added;                            /* how many tiles of keys have added to its dQ */
    float d_sink[PREPARE_WARPS];               /* in parts */
    uint32_t rest_of_line[31 - PREPARE_WARPS]; /* so that waiting for `added` disturbs nothing else */
} fv_query_block;

/* Puts side by side the four columns in every 16 that a lane holds. */
INLINE int32_t term_index(int32_t query) {
    return (query & (QUERY_BLOCK - 1) & ~14) | (query & 6) << 1 | (query & 8) >> 2;
}

/* What row ranges and a mask leave to a block of queries, over the heads of a KV head. With a mask it is
 * followed by a fv_mask_summary for each 32 tiles of keys. */
typedef struct {
    fv_interval seen; /* holds every key that the intervals leave to any query */
    fv_interval open; /* the keys that they leave to all */
} fv_survey;

typedef struct {
    uint32_t any, all; /* the tiles in which any query sees any key, and in which all see all */
} fv_mask_summary;

typedef struct {
    fv_survey *data; /* [slot, heads]; null when positions alone decide */
    int32_t heads;   /* 1, or the KV heads */
    int32_t words;   /* of fv_mask_summary after each */
    int32_t keys;    /* in a tile */
} fv_surveys;

/* A sequence's place in the order of work, when the lengths are in device memory. */
typedef struct {
    int32_t index;
    int32_t tiles; /* of the longest sequence in its bundle */
    int32_t end_item;
} fv_scheduled;

/* How one matrix kernel's work is cut into items, and their order; see tile/backward/walk.h.
 *
 * An item is a part of a tile: `heads` query heads, and one of `ranges` equal ranges of the sequence's
 * blocks. A run is the same part of all tiles of a sequence. */
typedef struct {
    int32_t tile_tokens; /* 0 if the walk does not take place */
    int32_t heads, ranges;
    int32_t parts;     /* that sum to one tile's gradient */
    int32_t runs;      /* of a sequence */
    int32_t sum_steps; /* after so many, the accumulators are added to the sums in memory and start anew */

    int32_t bundle;                    /* sequences that are ordered as one; a power of two */
    int32_t section_items, tail_items; /* about how many, in a section and in a bundle's last one */
    int32_t upward;                    /* causal tiles of keys walk away from the diagonal */
    int32_t heads_outermost;           /* a tile visits all blocks of a head before the next head */
    fv_scheduled *schedule;            /* [batch], longest first; null when the host knows the lengths */

    /* With block lists, these items come before all others: room for `early_tiles` in each of the call's last
     * runs. See cuda/shared/inversion.h. */
    int32_t early_items, early_tiles, first_early_run;
} fv_walk;

INLINE int32_t scheduled_sequence(const fv_walk *walk, int32_t place) {
    return walk->schedule ? walk->schedule[place].index : place;
}

/* With block lists, the waves of tiles in a section. More would wait less for dQ, and find less in L2. */
enum { LISTED_WAVES = 2 };

enum { KEY_TILES, QUERY_TILES, WALKS };

enum { DQ, DK, DV, D_BIAS, GRADIENTS };

/* Where a matrix kernel writes a gradient. For the dQ, dK and dV of a kernel that is not plain, the view
 * passes fv_is_storable. */
typedef struct {
    fv_view view;  /* absent if the gradient is not wanted */
    int32_t parts; /* 0 for the gradient itself; else copies in fp32, which the finish kernel adds up */
    int64_t part_stride;
} fv_target;

typedef struct {
    fv_backward problem;
    fv_walk walks[WALKS];
    uint64_t *claims; /* [WALKS]: items handed out so far */

    fv_query_block *blocks; /* [slots, heads]; see first_slot */
    int32_t slots;
    float lse_unit; /* LN_2 if one of the kernels serves no SCORE_FEATURES, else 1 */
    fv_surveys surveys;

    fv_target dq, dk, dv, d_bias;
    /* For a kernel of PASS_BACKWARD: dQ so far, [slots, heads] blocks of its `dim` channels, in any layout.
     */
    float *dq_sums;
    int32_t dq_is_staged; /* the copy engine can write dq */
    fv_inversions inversions;
} fv_backward_tiled;

/* The parameters of Hopper's backward kernels. A box has the queries or the keys of a step. */
typedef struct {
    fv_map q, d_out;
    fv_map dq; /* a warp's 16 rows at a time; only encoded if dq_is_staged */
    fv_key_maps k, v;
    fv_backward_tiled tiled;
    int32_t zero; /* see end_basic_block */
} fv_hopper_backward;

/* The slot of a sequence's first block of queries. */
INLINE int32_t first_slot(const fv_sequences *seqs, fv_span queries, int32_t index) {
    return first_of_blocks(seqs, queries, index, QUERY_BLOCK);
}

INLINE int64_t count_slots(const fv_sequences *seqs, int32_t batch) {
    return count_of_blocks(seqs, batch, QUERY_BLOCK);
}

/* The block that holds a query. */
INLINE fv_query_block *block_of_query(const fv_backward_tiled *t, fv_sequence s, int32_t index, int32_t head,
                                      int32_t query) {
    const fv_attention *a = &t->problem.forward;
    return &t->blocks[(first_slot(&a->q_seqs, s.q, index) + query / QUERY_BLOCK) * a->heads + head];
}

/* Whether the rows of the bias are those of a packed Q, so that each belongs to one sequence at most. */
INLINE bool has_packed_bias(const fv_attention *a) {
    return a->q_seqs.offsets && a->bias.shape[TOKEN] != 1;
}

/* The sequences to which a gradient's rows belong; null if the matrix kernels write every row. */
INLINE const fv_sequences *sequences_of_gradient(const fv_attention *a, int gradient) {
    if (gradient == D_BIAS) return has_packed_bias(a) ? &a->q_seqs : NULL;
    return gradient == DQ ? &a->q_seqs : &a->kv_seqs;
}

INLINE bool has_padding(const fv_sequences *seqs) {
    return seqs && !lengths_are_static(seqs);
}

/* A tile of d_bias has QUERY_BLOCK rows of one head. These are the tiles along its first two axes. */
INLINE int64_t count_bias_row_tiles(const fv_attention *a) {
    return has_packed_bias(a) ? count_slots(&a->q_seqs, a->batch)
                              : (int64_t)a->bias.shape[BATCH] * ceil_div(a->bias.shape[TOKEN], QUERY_BLOCK);
}

INLINE int64_t count_bias_tiles(const fv_attention *a, int32_t tile_keys) {
    return count_bias_row_tiles(a) * a->bias.shape[HEAD] * ceil_div(a->bias.shape[CHANNEL], tile_keys);
}

INLINE int64_t survey_bytes(const fv_surveys *surveys) {
    return (int64_t)sizeof(fv_survey) + surveys->words * (int64_t)sizeof(fv_mask_summary);
}

INLINE fv_survey *find_survey(const fv_surveys *surveys, int32_t slot, int32_t kv_head) {
    int64_t number = (int64_t)slot * surveys->heads + (surveys->heads > 1 ? kv_head : 0);
    return (fv_survey *)((uint8_t *)surveys->data + number * survey_bytes(surveys));
}

#endif
