/* Decoding without a schedule, in the manner of stream-K. The batch's blocks of keys are laid along a
 * line, which is cut into equal ranges. Every worker finds its own range from the lengths, so none waits
 * for another.
 *
 * A few workers take the same range for neighbouring heads, whose rows lie together in memory. A segment
 * is the blocks of one tile for each of those workers. A whole warp calls these functions. */
#ifndef FOVEA_CUDA_TILE_STREAM_K_H
#define FOVEA_CUDA_TILE_STREAM_K_H

#include "cuda/tile/fragment.h"
#include "cuda/tile/rows.h"

typedef struct {
    int32_t lane_end; /* a lane measures some consecutive sequences, and keeps the position of their end */
    int32_t length, ranges;
} work_line;

typedef struct {
    fv_sequence sequence;
    int32_t index;
    int32_t number;    /* among the sequence's segments */
    fv_interval place; /* of its blocks, on the line; SEGMENT_OVERHEAD comes before them */
    int32_t origin;    /* the block at place.begin */
} segment;

/* A sequence's segments, which all count as long as its live keys. */
typedef struct {
    fv_sequence sequence;
    int32_t origin, segment_length, length;
} sequence_segments;

INLINE int32_t sequences_per_lane(const fv_tiled *t) {
    return ceil_div(t->problem.batch, 32);
}

/* Past the last sequence, it has no length. */
INLINE sequence_segments measure_sequence(const fv_tiled *t, int32_t index) {
    const fv_attention *a = &t->problem;
    fv_sequence s = find_sequence(a, min_i32(index, a->batch - 1));
    fv_interval live = live_blocks(a, s, block_keys(t));
    int32_t segments = index < a->batch ? query_tiles(&t->tiling, s.q.length) * t->stream_k.tile_segments : 0;
    int32_t segment_length = max_i32(live.end - live.begin, 1) + SEGMENT_OVERHEAD;
    sequence_segments found = {s, live.begin, segment_length, segments * segment_length};
    return found;
}

INLINE work_line measure_line(const fv_tiled *t) {
    int32_t count = sequences_per_lane(t), length = 0, longest_segment = 0;
    NO_UNROLL for (int32_t i = 0; i < count; i++) {
        sequence_segments next = measure_sequence(t, lane_index() * count + i);
        length += next.length;
        longest_segment = max_i32(longest_segment, next.segment_length);
    }
    work_line line = {sum_up_to_lane(length), 0, 0};
    int32_t least = min_i32(t->stream_k.least_range, warp_max(longest_segment));
    line.length = shuffle(line.lane_end, 31);
    line.ranges = clamp_i32((int32_t)((uint32_t)line.length / (uint32_t)least), 1, t->stream_k.ranges);
    return line;
}

/* Range n starts at n * length / ranges, rounded down. Those after the last are empty. */
INLINE int32_t range_start(work_line line, int32_t range) {
    uint32_t length = (uint32_t)line.length, ranges = (uint32_t)line.ranges;
    uint32_t n = (uint32_t)min_i32(range, line.ranges);
    return (int32_t)(n * (length / ranges) + n * (length % ranges) / ranges);
}

INLINE int32_t range_at(work_line line, int32_t position) {
    return (int32_t)(((int64_t)(position + 1) * line.ranges - 1) / line.length);
}

INLINE fv_interval find_key_range(const fv_tiled *t, work_line line, int32_t worker) {
    int32_t number = (int32_t)((uint32_t)worker / (uint32_t)t->stream_k.range_workers);
    fv_interval range = {range_start(line, number), range_start(line, number + 1)};
    return range;
}

INLINE fv_span span_of_lane(fv_span span, int32_t lane) {
    fv_span theirs = {shuffle(span.entry, lane), shuffle(span.first, lane), shuffle(span.length, lane)};
    return theirs;
}

/* The segment at a position on the line, given each lane's work_line.lane_end. */
INLINE segment find_segment(const fv_tiled *t, int32_t lane_end, int32_t position) {
    int32_t passed = count_bits(ballot(lane_end <= position));
    int32_t first = passed * sequences_per_lane(t), before = shuffle(lane_end, passed - 1);
    sequence_segments own = measure_sequence(t, first + lane_index());
    int32_t end = (passed ? before : 0) + sum_up_to_lane(own.length);
    int32_t lane = count_bits(ballot(end <= position));

    int32_t start = shuffle(end - own.length, lane), length = shuffle(own.segment_length, lane);
    segment found;
    found.sequence.q = span_of_lane(own.sequence.q, lane);
    found.sequence.kv = span_of_lane(own.sequence.kv, lane);
    found.index = first + lane;
    found.number = (int32_t)((uint32_t)(position - start) / (uint32_t)length);
    start += found.number * length;
    found.place.begin = start + SEGMENT_OVERHEAD;
    found.place.end = start + length;
    found.origin = shuffle(own.origin, lane);
    return found;
}

/* A worker has two buffers of partial results: for a segment that an earlier range began, and for one that it
 * begins and a later range ends. */
INLINE int64_t partial_buffer(const fv_tiled *t, int32_t worker, bool begins_segment) {
    return (int64_t)(2 * worker + begins_segment) * t->stream_k.buffer_rows;
}

/* What a worker does of a segment. */
INLINE fv_item item_of_segment(const fv_tiled *t, const segment *r, fv_interval range, int32_t worker) {
    uint32_t workers = (uint32_t)t->stream_k.range_workers,
             tile_segments = (uint32_t)t->stream_k.tile_segments;
    int32_t shift = r->origin - r->place.begin;
    bool begins = range.begin <= r->place.begin, ends = range.end >= r->place.end;
    fv_item item = {r->sequence,
                    r->index,
                    (int32_t)((uint32_t)r->number % tile_segments * workers + (uint32_t)worker % workers),
                    (int32_t)((uint32_t)r->number / tile_segments),
                    {range.begin + shift, range.end + shift},
                    begins && ends ? -1 : partial_buffer(t, worker, begins)};
    return item;
}

#endif
