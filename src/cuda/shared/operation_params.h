/* The parameters of the append, merge, join, quantize and copying kernels, and the sizes that both sides
 * assume. */
#ifndef FOVEA_CUDA_SHARED_OPERATION_PARAMS_H
#define FOVEA_CUDA_SHARED_OPERATION_PARAMS_H

#include "core/problem.h"
#include "core/rules/element.h"

enum { VEC8 = 8 }; /* a vec8 is the eight adjacent channels that a thread moves at a time */

/* Whether a view's rows consist of whole vec8s, each aligned for the widest access that fits it. An
 * absent view passes. */
INLINE bool has_aligned_vec8s(const fv_view *view) {
    int32_t bytes = dtype_bytes(view->dtype);
    uint64_t strides = (uint64_t)(view->stride[BATCH] | view->stride[TOKEN] | view->stride[HEAD]);
    if (view->layout == FOVEA_BLOCKED_32)
        strides |= (uint64_t)view->stride[CHANNEL];
    else if (view->stride[CHANNEL] != 1)
        return !view->dtype;
    uint64_t misalignment = bytes == 1 ? 7 : 15;
    return view->shape[CHANNEL] % VEC8 == 0 &&
           !(((uintptr_t)view->data | strides * (uint64_t)bytes) & misalignment);
}

enum { REPACK_PIECE_BYTES = 16 };

/* Threads take the pieces of `to` in the order: token within a run, piece of the row, then head and
 * run, or run and head, and last the batch entry. */
typedef struct {
    fv_view from, to;
    int64_t count;
    int32_t pieces; /* of a row */
    int32_t run_shift, runs;
    bool heads_before_runs;
} fv_repack_params;

enum { ORDER_TILE = 128 }; /* keys and channels that a thread block takes at a time */

/* Tiles run over the heads, then the keys, then the batch. */
typedef struct {
    fv_view from, to;
    int64_t tiles;
    int32_t head_tiles;
} fv_order_params;

/* A block takes row i of k, v and q, and then the length of sequence i. */
typedef struct {
    fv_append problem;
    int64_t token_rows, query_rows, lengths;
    bool k_vec8s, v_vec8s, q_vec8s; /* the tensor, its destination and its rotation allow vec8s */
} fv_append_params;

enum { MERGE_VEC8S = 4 }; /* per thread and step */

typedef struct {
    fv_merge problem;
    int64_t rows;       /* of channels */
    int32_t team_shift; /* 2^team_shift lanes share a row */
} fv_merge_params;

typedef struct {
    fv_join problem;
    int64_t rows; /* this and the next as in a merge */
    int32_t team_shift;
} fv_join_params;

/* What a task of the quantize kernel does. CONVERT combines with MEASURE, where a tile is exactly what one
 * entry of the scale covers, and with TOKENS, which measures each token alone. */
enum {
    QUANTIZE_MEAN = 1,
    QUANTIZE_DOT = 2,
    QUANTIZE_CLEAR = 4,
    QUANTIZE_MEASURE = 8,
    QUANTIZE_TOKENS = 16,
    QUANTIZE_CONVERT = 32
};

enum { QUANTIZED_Q, QUANTIZED_K, QUANTIZED_V, QUANTIZED_COUNT };

INLINE const fv_quantized *nth_tensor(const fv_quantize *z, int32_t index) {
    return index == QUANTIZED_Q ? &z->q : index == QUANTIZED_K ? &z->k : &z->v;
}

enum {
    MEAN_CHANNELS = 4 * VEC8, /* per block */
    /* A chunk is what a team holds at a time: this many tokens for each row of threads, and a slice of
       channels. */
    CHUNK_DEPTH = 8,
    CHUNK_CHANNELS = 32 * VEC8
};

/* A tile is some tokens of one head of one sequence. It belongs to a team of 2^team_shift threads, which are
 * whole warps, laid out as 2^column_shift columns of vec8s by rows of tokens. */
typedef struct {
    int64_t first_block;
    int64_t count; /* teams: one for each tile, each entry to clear, or each slice of the mean */
    int32_t tensor;
    uint32_t steps;
    int32_t tile_tokens;
    int32_t most_tiles; /* of a sequence; the last takes all the tokens that are left */
    int32_t head_teams; /* teams for each head of each sequence, which take its tiles in turn */
    int32_t team_shift, column_shift;
} fv_quantize_task;

typedef struct {
    fv_quantize problem;
    fv_quantize_task tasks[QUANTIZED_COUNT + 1];
    int32_t task_count;
    int64_t blocks; /* of all tasks */
} fv_quantize_params;

#endif
