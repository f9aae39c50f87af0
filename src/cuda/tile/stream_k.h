/* Decoding without a schedule (fv_sharing): the batch's blocks of keys are laid along a line, and cut
 * into equal shares. Every thread block works out its own from the lengths, so none waits for another.
 *
 * A gang is a few slots that take neighbouring heads through the same keys, whose rows lie together in
 * memory. A run is the blocks of one tile for each of them. A whole warp calls these functions. */
#ifndef FOVEA_CUDA_TILE_STREAM_K_H
#define FOVEA_CUDA_TILE_STREAM_K_H

#include "cuda/shared/params.h"
#include "ptx/thread.h"

typedef struct {
    int32_t lane_end; /* a lane measures some consecutive sequences, and keeps the position of their end */
    int32_t length, shares;
} work_line;

typedef struct {
    fv_sequence sequence;
    int32_t index;
    int32_t number;    /* among the sequence's runs */
    fv_interval place; /* of its blocks, on the line; RUN_OVERHEAD comes before them */
    int32_t origin;    /* the block at place.begin */
} run;

/* A sequence's runs, which all count as long as its live keys. */
typedef struct {
    fv_sequence sequence;
    int32_t origin, run_length, length;
} stretch;

INLINE int32_t sequences_per_lane(const fv_tiled *t) {
    return ceil_div(t->problem.batch, 32);
}

/* Past the last sequence, it has no length. */
INLINE stretch measure_sequence(const fv_tiled *t, int32_t index) {
    const fv_attention *a = &t->problem;
    fv_sequence s = find_sequence(a, min_i32(index, a->batch - 1));
    fv_interval live = live_blocks(a, &t->tiling, s);
    int32_t runs = index < a->batch ? query_tiles(&t->tiling, s.q.length) * t->sharing.tile_runs : 0;
    int32_t run_length = max_i32(live.end - live.begin, 1) + RUN_OVERHEAD;
    stretch found = {s, live.begin, run_length, runs * run_length};
    return found;
}

/* The sum over this lane and those before it. */
INLINE int32_t sum_up_to_lane(int32_t x) {
    FOR_UNROLLED (i, 5) {
        int32_t earlier = shuffle(x, lane_index() - (1 << i));
        if (lane_index() >= 1 << i) x += earlier;
    }
    return x;
}

INLINE work_line measure_line(const fv_tiled *t) {
    int32_t count = sequences_per_lane(t), length = 0, longest_run = 0;
    NO_UNROLL for (int32_t i = 0; i < count; i++) {
        stretch next = measure_sequence(t, lane_index() * count + i);
        length += next.length, longest_run = max_i32(longest_run, next.run_length);
    }
    work_line line = {sum_up_to_lane(length), 0, 0};
    int32_t least = min_i32(t->sharing.least_share, warp_max(longest_run));
    line.length = shuffle(line.lane_end, 31);
    line.shares = clamp_i32((int32_t)((uint32_t)line.length / (uint32_t)least), 1, t->sharing.gangs);
    return line;
}

/* Share n starts at n * length / shares, rounded down. Those after the last are empty. */
INLINE int32_t share_start(work_line line, int32_t share) {
    uint32_t length = (uint32_t)line.length, shares = (uint32_t)line.shares;
    uint32_t n = (uint32_t)min_i32(share, line.shares);
    return (int32_t)(n * (length / shares) + n * (length % shares) / shares);
}

INLINE int32_t share_at(work_line line, int32_t position) {
    return (int32_t)(((int64_t)(position + 1) * line.shares - 1) / line.length);
}

INLINE fv_interval find_share(const fv_tiled *t, work_line line, int32_t slot) {
    int32_t gang = (int32_t)((uint32_t)slot / (uint32_t)t->sharing.gang);
    fv_interval share = {share_start(line, gang), share_start(line, gang + 1)};
    return share;
}

INLINE fv_span span_of_lane(fv_span span, int32_t lane) {
    fv_span theirs = {shuffle(span.entry, lane), shuffle(span.first, lane), shuffle(span.length, lane)};
    return theirs;
}

/* The run at a position on the line, given each lane's work_line.lane_end. */
INLINE run find_run(const fv_tiled *t, int32_t lane_end, int32_t position) {
    int32_t passed = count_bits(ballot(lane_end <= position));
    int32_t first = passed * sequences_per_lane(t), before = shuffle(lane_end, passed - 1);
    stretch own = measure_sequence(t, first + lane_index());
    int32_t end = (passed ? before : 0) + sum_up_to_lane(own.length);
    int32_t lane = count_bits(ballot(end <= position));

    int32_t start = shuffle(end - own.length, lane), length = shuffle(own.run_length, lane);
    run found;
    found.sequence.q = span_of_lane(own.sequence.q, lane);
    found.sequence.kv = span_of_lane(own.sequence.kv, lane);
    found.index = first + lane;
    found.number = (int32_t)((uint32_t)(position - start) / (uint32_t)length);
    start += found.number * length;
    found.place.begin = start + RUN_OVERHEAD, found.place.end = start + length;
    found.origin = shuffle(own.origin, lane);
    return found;
}

/* A slot has two buffers of partial results: for a run that an earlier share began, and for one that it
 * begins and a later share ends. */
INLINE int64_t partial_buffer(const fv_tiled *t, int32_t slot, bool begins_run) {
    return (int64_t)(2 * slot + begins_run) * t->sharing.buffer_rows;
}

/* What a slot does of a run. */
INLINE fv_item item_of_run(const fv_tiled *t, const run *r, fv_interval share, int32_t slot) {
    uint32_t gang = (uint32_t)t->sharing.gang, tile_runs = (uint32_t)t->sharing.tile_runs;
    int32_t shift = r->origin - r->place.begin;
    bool begins = share.begin <= r->place.begin, ends = share.end >= r->place.end;
    fv_item item = {r->sequence,
                    r->index,
                    (int32_t)((uint32_t)r->number % tile_runs * gang + (uint32_t)slot % gang),
                    (int32_t)((uint32_t)r->number / tile_runs),
                    {share.begin + shift, share.end + shift},
                    begins && ends ? -1 : partial_buffer(t, slot, begins)};
    return item;
}

#endif
