/* Block lists turned around, for the backward kernels that hold keys: for each tile of keys, the lists that
 * name it. See docs/dev/backward.md.
 *
 * An inversion covers one sequence and one KV head, or half of the KV heads if all share their lists. Its
 * rows are those lists, numbered from the last block of queries, and then by head. A visit is an entry's part
 * in one tile.
 *
 * An inversion's longest tiles are claimed last, so that they hold up no other. Near the end of a call that
 * would leave a few workers with them and the rest idle. So there they are early tiles: they are claimed at
 * the start of the call, and are done before the others of their inversion begin. */
#ifndef FOVEA_CUDA_SHARED_INVERSION_H
#define FOVEA_CUDA_SHARED_INVERSION_H

#include "core/rules/lists.h"

/* A tile of 128 keys may be named in halves. A smaller one is always named whole, and has both bits. */
enum { HALF_KEYS = 64, FIRST_HALF = 1, SECOND_HALF = 2, BOTH_HALVES = 3, HALF_BITS = 2 };

typedef struct __attribute__((aligned(8))) {
    uint32_t code; /* row << HALF_BITS | halves; no halves once the visit before has taken it over */
    int32_t rank;  /* how many visits add to the row's dQ before this one */
} fv_visit;

typedef struct __attribute__((aligned(16))) {
    int32_t number;     /* among its sequence's tiles */
    fv_interval visits; /* in the order in which it makes them */
    uint32_t halves;    /* that any visit names; the other may hold NaN */
} fv_listed_tile;

typedef struct __attribute__((aligned(8))) {
    int32_t visits; /* that add to its dQ */
    float free_at;  /* an estimate of when the latest has done so, counted in visits */
} fv_listed_row;

enum { ROW_RANGES = 8 };

/* A tile while it is being inverted. Its visits are kept apart by equal ranges of the rows. */
typedef struct {
    /* Each range's count, then where its visits begin, and at last where they end. */
    int32_t ends[ROW_RANGES];
    int32_t visits, begin;
    int32_t claimed;     /* the number of the tile that is claimed in this place */
    uint8_t is_named[2]; /* each half */
} fv_tally;

/* The arrays hold one inversion after the other; see find_inversion. */
typedef struct {
    int32_t heads;         /* inversions of a sequence; 0 in a call without any */
    int32_t kv_heads;      /* that share one */
    int32_t row_heads;     /* rows of a block of queries: 1 or the group */
    int32_t row_visits;    /* the most that a row can make */
    int32_t *early_tiles;  /* [batch, heads]: how many each has */
    fv_listed_tile *tiles; /* in the order in which they are claimed */
    fv_listed_row *rows;
    fv_visit *visits;
    fv_tally *tallies;   /* scratch, for what does not fit in shared memory */
    uint64_t *sort_keys; /* likewise, one for each visit */
} fv_inversions;

/* Where an inversion lies in the arrays. */
typedef struct {
    int32_t number;
    int32_t first_tile, tiles;
    int32_t first_row, rows;
} fv_inversion;

/* Numbers the blocks of `size` tokens through a batch: this is a sequence's first. A packed batch leaves room
 * for a short block after each sequence, so that no sum over the batch is needed. */
INLINE int32_t first_of_blocks(const fv_sequences *seqs, fv_span span, int32_t index, int32_t size) {
    return seqs->offsets ? span.first / size + index : index * ceil_div(seqs->capacity, size);
}

INLINE int64_t count_of_blocks(const fv_sequences *seqs, int32_t batch, int32_t size) {
    if (seqs->offsets) return batch ? (int64_t)seqs->capacity / size + batch : 0;
    return (int64_t)batch * ceil_div(seqs->capacity, size);
}

INLINE fv_inversion find_inversion(const fv_attention *a, const fv_inversions *all, int32_t tile_keys,
                                   fv_sequence s, int32_t index, int32_t kv_head) {
    int32_t head = kv_head / all->kv_heads, size = a->lists.query_block;
    fv_inversion own = {index * all->heads + head, 0, ceil_div(s.kv.length, tile_keys), 0,
                        ceil_div(s.q.length, size) * all->row_heads};
    own.first_tile = first_of_blocks(&a->kv_seqs, s.kv, index, tile_keys) * all->heads + head * own.tiles;
    own.first_row =
        first_of_blocks(&a->q_seqs, s.q, index, size) * all->heads * all->row_heads + head * own.rows;
    return own;
}

/* The keys in which a list's entries count: the band of its block of queries, which holds `query`. */
INLINE fv_interval band_of_list(const fv_attention *a, fv_sequence s, int32_t query) {
    int32_t size = a->lists.query_block, first = query - query % size;
    return band_union(a, s, first, min_i32(first + size, s.q.length) - 1);
}

#endif
