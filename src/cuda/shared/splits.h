/* Into how many splits a sequence's keys are cut. The host and the schedule kernel share these rules.
 * Their constants were fitted on an H100, on the benchmark suite's `decode` group unless they name another.
 */
#ifndef FOVEA_CUDA_SHARED_SPLITS_H
#define FOVEA_CUDA_SHARED_SPLITS_H

#include "core/rules/lists.h"
#include "cuda/shared/work.h"

enum {
    MAX_CHOSEN_SPLITS = 64,
    /* A split has at least this many keys, and this many for each row of its tile, so that it reads
     * several times the bytes that it writes as partial results. */
    LEAST_SPLIT_KEYS = 256,
    SPLIT_KEYS_PER_ROW = 8,
    /* In place of the first, for a list. Each of its blocks waits for its entries too, so it takes longer. */
    LEAST_LISTED_SPLIT_KEYS = 128,
    /* In fp32 a step takes ten times as long, beside which partial results hardly count. An estimate. */
    LEAST_FP32_SPLIT_KEYS = 128,
    /* Splitting aims at up to this many full waves of items, so it bounds the partial results. */
    MAX_SPLIT_WAVES = 5,
    /* Batch-invariant splitting treats a sequence as if it were alone on this many workers, but cuts no
     * finer than a full batch can afford, and leaves sequences of more queries than this whole. */
    INVARIANT_WORKERS = 128,
    INVARIANT_SPLIT_KEYS = 1024,
    INVARIANT_KEYS_PER_ROW = 16,
    INVARIANT_TILE_HEADS = 128,
    INVARIANT_QUERIES = 8
};

/* How full the last wave must be. With a decode's few rows memory is the limit, and the workers that
 * have an item take the bandwidth of the idle ones. */
#define WAVE_FILL 0.8f
#define DECODE_WAVE_FILL 0.7f
/* Short tiles cost more than their steps say. While long tiles are at most this fraction of a batch's
 * steps, they are cut this much finer, so that their workers end early and help with the short ones. */
#define MIXED_LONG_FRACTION 0.75f
#define MIXED_REFINEMENT 1.25f

/* A step is one tile's visit to one block of keys. */
typedef struct {
    fv_sequence sequence;
    int32_t longest;   /* steps of its longest tile */
    float mean, steps; /* of an average tile, and of all its tiles */
} fv_estimate;

/* Sums of fv_estimate.steps over a batch. */
typedef struct {
    float steps;
    float long_steps; /* of the sequences with a tile that is more than the work of one worker */
} fv_load;

/* The blocks that the splits of a sequence divide. */
INLINE fv_interval divided_blocks(const fv_attention *a, fv_sequence s, int32_t keys) {
    fv_interval positions = {0, most_listed_keys(&a->lists)};
    return RARELY(is_top_k(a)) ? blocks_of(positions, keys) : live_blocks(a, s, keys);
}

/* Steps of the tile that starts at `query`. */
INLINE int32_t tile_steps(const fv_attention *a, const fv_tiling *tiling, fv_sequence s, int32_t query) {
    int32_t last = min_i32(query + tiling->queries, s.q.length) - 1;
    fv_interval blocks = blocks_of(band_union(a, s, query, last), tiling->keys);
    int32_t steps = blocks.end - blocks.begin;
    if (RARELY(a->features & FEATURE_BLOCK_LISTS))
        steps = min_i32(steps, most_listed_keys(&a->lists) / tiling->keys);
    if (RARELY(is_top_k(a))) steps = divided_blocks(a, s, tiling->keys).end;
    return max_i32(steps, 1);
}

INLINE fv_estimate estimate_steps(const fv_attention *a, const fv_tiling *tiling, fv_sequence s) {
    fv_estimate estimate = {s, tile_steps(a, tiling, s, max_i32(s.q.length - tiling->queries, 0)), 0, 0};
    estimate.mean = 0.5f * (float)(tile_steps(a, tiling, s, 0) + estimate.longest);
    estimate.steps = estimate.mean * (float)query_tiles(tiling, s.q.length) * (float)head_tiles(a, tiling);
    return estimate;
}

/* The fewest splits that fill whole waves to `fill`, for a tile that is `quotas` times the work that
 * falls to one worker. Rounding down keeps the items within those waves. */
INLINE int32_t balanced_splits(float quotas, float fill) {
    for (int32_t waves = 1; waves <= MAX_SPLIT_WAVES; waves++) {
        float ideal = fminf(quotas * (float)waves, (float)MAX_CHOSEN_SPLITS);
        if (floorf(ideal) >= fill * ideal) return (int32_t)ideal;
    }
    return 1;
}

INLINE int32_t least_split_keys(const fv_attention *a) {
    if (is_top_k(a)) return LEAST_LISTED_SPLIT_KEYS;
    return a->q.dtype == FOVEA_F32 ? LEAST_FP32_SPLIT_KEYS : LEAST_SPLIT_KEYS;
}

INLINE int32_t least_split_blocks(const fv_attention *a, const fv_tiling *tiling, int32_t queries) {
    int32_t rows = a->q.dtype == FOVEA_F32 ? 0 : filled_rows(tiling, queries);
    return ceil_div(max_i32(least_split_keys(a), SPLIT_KEYS_PER_ROW * rows), tiling->keys);
}

INLINE int32_t most_invariant_splits(const fv_attention *a) {
    return min_i32(INVARIANT_WORKERS / a->kv_heads, MAX_CHOSEN_SPLITS);
}

/* `blocks` are the sequence's live ones. */
INLINE int32_t wanted_splits(const fv_attention *a, const fv_tiling *tiling, int32_t workers,
                             fv_estimate estimate, int32_t blocks, fv_load load) {
    fv_sequence s = estimate.sequence;
    if (a->splits) return a->splits;
    if (a->flags & FOVEA_BATCH_INVARIANT) {
        if (s.q.length > INVARIANT_QUERIES || is_top_k(a)) return 1; /* a list's width is the batch's */
        int32_t least_keys =
            max_i32(INVARIANT_SPLIT_KEYS,
                    INVARIANT_KEYS_PER_ROW * min_i32(a->group, INVARIANT_TILE_HEADS) * s.q.length);
        return min_i32(most_invariant_splits(a), blocks / ceil_div(least_keys, tiling->keys));
    }
    /* The mean tile, so that all of the batch's items together fit the waves. */
    float quotas = estimate.mean * (float)workers / load.steps;
    /* A tile of a whole quota or more needs at most 4 waves, so this keeps within MAX_SPLIT_WAVES. */
    if (quotas >= 1 && load.long_steps <= MIXED_LONG_FRACTION * load.steps) quotas *= MIXED_REFINEMENT;
    float fill = filled_rows(tiling, s.q.length) <= DECODE_ROWS ? DECODE_WAVE_FILL : WAVE_FILL;
    /* With a tile for every worker already, splitting only evens out the last wave, and has less to gain. */
    int32_t least = least_split_blocks(a, tiling, s.q.length) * (quotas < 1 ? 2 : 1);
    return min_i32(balanced_splits(quotas, fill), estimate.longest / least);
}

/* At least one, and no more than there are blocks. */
INLINE int32_t choose_splits(const fv_attention *a, const fv_tiling *tiling, int32_t workers,
                             fv_estimate estimate, fv_load load) {
    fv_interval live = divided_blocks(a, estimate.sequence, tiling->keys);
    int32_t blocks = live.end - live.begin;
    return max_i32(min_i32(wanted_splits(a, tiling, workers, estimate, blocks, load), blocks), 1);
}

/* The work of a sequence as if it were the batch's first: its items and rows count from 0. */
INLINE fv_sequence_work make_sequence_work(const fv_tiled *t, fv_sequence s, int32_t index, int32_t splits) {
    const fv_attention *a = &t->problem;
    const fv_tiling *tiling = &t->tiling;
    fv_sequence_work work = {s, index, 1, 0, MAX_EXTENT, 0, 0, 0, 0, 0, 0};
    if (s.q.length == 0) return work;

    fv_interval live = divided_blocks(a, s, tiling->keys);
    int32_t blocks = live.end - live.begin;
    if (splits > 1) {
        work.origin = live.begin;
        work.split_blocks = ceil_div(blocks, splits);
        if (a->flags & FOVEA_BATCH_INVARIANT) { /* cut at multiples of a power of two */
            int32_t size = 1;
            while (ceil_div(live.end, size) - live.begin / size > splits) size *= 2;
            work.origin = live.begin / size * size;
            work.split_blocks = size;
        }
        work.splits = ceil_div(live.end - work.origin, work.split_blocks);
    }
    work.run_items = query_tiles(tiling, s.q.length) * work.splits;
    work.sorted_runs = ceil_div(t->distribution.sorted_items, work.run_items);
    work.end_item = work.run_items * head_tiles(a, tiling);
    work.end_row = has_partials(t, &work) ? (int64_t)s.q.length * a->heads : 0;
    return work;
}

#endif
