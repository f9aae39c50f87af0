/* A thread block's run, and where the run's rows lie. */
#ifndef FOVEA_CUDA_KERNELS_DIRECT_RUN_H
#define FOVEA_CUDA_KERNELS_DIRECT_RUN_H

#include "cuda/kernels/kernel.h"
#include "cuda/shared/direct.h"
#include "cuda/tile/masking.h"
#include "ptx/math.h"

typedef struct {
    fv_tile tile; /* only its sequence, queries and heads */
    sloped_band band;
    int32_t rows;
    int32_t part, split; /* the block's */
    int32_t splits;      /* of the run */
} run;

/* Takes the last digit off a number, in base `base`. */
INLINE int32_t take_digit(int32_t *number, const fv_divisor *base) {
    int32_t whole = *number;
    *number = divide(whole, base);
    return whole - *number * base->value;
}

INLINE fv_span find_span_quickly(const fv_sequences *seqs, int32_t index) {
    fv_span whole = {index, 0, seqs->capacity};
    return RARELY(!lengths_are_static(seqs) || seqs->slots) ? find_span(seqs, index) : whole;
}

/* With lengths on the device, each sequence gets splits by its share of the batch's keys. A lane measures one
 * sequence. Returns the one that has split number `split` of the batch's; for a spare split, one past the
 * last. */
INLINE int32_t share_splits(const fv_direct *p, run *own, int32_t split) {
    const fv_attention *a = &p->problem;
    int32_t keys = lane_index() < a->batch ? find_span(&a->kv_seqs, lane_index()).length : 0;
    int32_t units = ceil_div(min_i32(keys, a->window_left + 1), LEAST_STEP_KEYS);
    int32_t quota =
        max_i32(divide(shuffle(sum_up_to_lane(units), 31) + p->work.splits.value - 1, &p->work.splits), 1);
    int32_t splits = lane_index() < a->batch ? clamp_i32(ceil_div(units, quota), 1, p->work.most_splits) : 0;
    int32_t end = sum_up_to_lane(splits), index = min_i32(count_bits(ballot(end <= split)), a->batch);
    own->splits = shuffle(splits, index % 32);
    own->split = split - shuffle(end - splits, index % 32);
    return index;
}

/* `may_split` is a constant. */
INLINE run find_run(const fv_direct *p, bool may_split) {
    const fv_attention *a = &p->problem;
    run own;
    int32_t number = block_index();
    /* Under causality the last rows take the longest, so they go first. */
    own.part = p->work.parts.value - 1 - take_digit(&number, &p->work.parts);
    own.tile.kv_head = take_digit(&number, &p->work.kv_heads);
    own.splits = p->work.splits.value;
    if (may_split && p->work.shares_splits)
        number = share_splits(p, &own, number);
    else
        own.split = may_split ? take_digit(&number, &p->work.splits) : 0;
    bool is_spare = may_split && number == a->batch;
    number -= is_spare;
    own.tile.head = own.tile.kv_head * a->group;
    own.tile.index = number;
    own.tile.sequence.q = find_span_quickly(&a->q_seqs, number);
    own.tile.sequence.kv = find_span_quickly(&a->kv_seqs, number);
    own.tile.query = 0;
    own.tile.queries = own.tile.sequence.q.length;
    own.band = find_band(a, &own.tile);
    own.rows = is_spare ? 0 : own.tile.sequence.q.length * a->group;
    /* A run of more rows than its hint said has several strips for each part, and leaves them to the first
     * split. */
    if (own.rows > p->work.parts.value * p->work.partial_rows) own.splits = 1;
    return own;
}

/* As in a tile, a row past the end repeats the last. */
INLINE tile_row find_run_row(const fv_direct *p, const run *own, int32_t row) {
    int32_t query = min_i32(row, own->rows - 1), head = take_digit(&query, &p->work.group);
    tile_row found = {query, own->tile.head + head, row < own->rows};
    return found;
}

/* From the first key that query `first` sees to the last that query `last` does. */
INLINE fv_interval keys_between(const run *own, int32_t first, int32_t last) {
    fv_interval keys = {max_i32(own->band.begin + first, 0), min_i32(own->band.end + last, own->band.bound)};
    return keys;
}

/* The keys that the band leaves to rows `first` up to `end`. */
INLINE fv_interval keys_of_rows(const fv_direct *p, const run *own, int32_t first, int32_t end) {
    return keys_between(own, divide(first, &p->work.group), divide(end - 1, &p->work.group));
}

/* In a view that has a row for each row of Q. */
INLINE uint8_t *run_row_start(const fv_rows *rows, const run *own, tile_row row) {
    fv_span q = own->tile.sequence.q;
    return (uint8_t *)row_address(rows, q.entry, q.first + row.query, row.head);
}

/* What finish_row returns in a call without RESULT_FEATURES, in a few instructions. */
INLINE float plain_factor(const fv_direct *p, fv_statistics s) {
    return s.sum == 0 ? 0 : fast_reciprocal(s.sum) * p->problem.out_scale.value;
}

/* The one row of a mask or a bias that the whole run shares. */
INLINE const uint8_t *shared_row(const fv_rows *rows, const run *own) {
    return (const uint8_t *)row_address(rows, own->tile.sequence.q.entry, 0, own->tile.head);
}

#endif
