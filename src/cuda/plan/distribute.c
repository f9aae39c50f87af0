#include "cuda/plan/distribute.h"

#include "core/status.h"
#include "cuda/plan/tuning.h"
#include "cuda/shared/splits.h"

int64_t fv_striding_grid(const fv_gpu *gpu, fv_kernel kernel, int64_t warps) {
    return min_i64(ceil_div_i64(warps, fv_variants[kernel].threads / 32),
                   (int64_t)BLOCKS_PER_SM * gpu->multiprocessors);
}

/* ---- When the host knows the lengths ---- */

/* Whether all sequences read the same bias for each head, which would leave L2 between two of them. */
static bool shares_large_bias(const fv_attention *a, const fv_gpu *gpu) {
    const fv_view *bias = &a->bias;
    double bytes =
        (double)dtype_bytes(bias->dtype) * bias->shape[TOKEN] * bias->shape[HEAD] * bias->shape[CHANNEL];
    return !bias->stride[BATCH] && bias->stride[HEAD] && bytes * BIAS_L2_PARTS > (double)gpu->l2_bytes;
}

static void distribute_uniformly(const fv_gpu *gpu, fv_spread spread, fv_tiled *t, fv_grids *grids) {
    const fv_attention *a = &t->problem;
    fv_sequence s = typical_sequence(a);
    fv_interval live = divided_blocks(a, s, t->tiling.keys);
    t->uniform = make_sequence_work(t, s, 0, min_i32(spread.splits, live.end - live.begin));
    t->uniform.end_item *= a->batch;
    t->uniform.end_row *= a->batch;
    t->partial_rows = t->uniform.end_row * t->uniform.splits;

    t->distribution.kind = spread.kind;
    t->distribution.batch_fastest = shares_large_bias(a, gpu);
    bool paired = t->distribution.kind == PAIRED;
    if (paired) t->uniform.sorted_runs = 0;
    grids->attention = min_i32(t->uniform.end_item / (paired ? 2 : 1), t->distribution.workers);
}

/* ---- Stream-K ---- */

/* Whether stream-K can serve the problem, with suitable lengths. */
static bool allows_stream_k(const fv_tiled *t) {
    const fv_attention *a = &t->problem;
    return visits_whole_band(a) && !a->splits && !(a->flags & FOVEA_BATCH_INVARIANT) &&
           !t->epilogue.via_partials;
}

/* The hint only says that the ranges will cost the same: they are right for any lengths. */
static bool suits_stream_k(const fv_tiled *t) {
    const fv_attention *a = &t->problem;
    const fv_tiling *tiling = &t->tiling;
    bool decodes = a->q_seqs.longest <= tiling->queries || query_tokens(a) <= a->batch;
    int32_t rows = filled_rows(tiling, typical_sequence(a).q.length);
    int32_t longest_segment = a->kv_seqs.capacity / tiling->keys + 1 + SEGMENT_OVERHEAD;
    double longest_line =
        (double)a->batch * query_tiles(tiling, a->q_seqs.capacity) * head_tiles(a, tiling) * longest_segment;
    return decodes && rows * a->dim_v <= STREAM_K_MAX_TILE && a->batch <= STREAM_K_MAX_BATCH &&
           longest_line <= MAX_EXTENT;
}

/* How many ranges to cut the batch's keys into. Prefer a count that divides the number of segments, or is a
 * multiple of it: sequences of equal length are then all cut at the same places, or not at all. Give up at
 * most one range in LEAST_RANGES for that. */
static int32_t count_ranges(int32_t most, int32_t segments) {
    for (int32_t ranges = most; ranges >= most - most / LEAST_RANGES; ranges--)
        if (ranges % segments == 0 || segments % ranges == 0) return ranges;
    return most;
}

static void distribute_by_stream_k(fv_tiled *t, int32_t block_workers, fv_grids *grids) {
    const fv_attention *a = &t->problem;
    const fv_tiling *tiling = &t->tiling;
    int32_t spare_blocks = t->distribution.workers / block_workers / SPARE_BLOCKS;
    int32_t workers = t->distribution.workers - spare_blocks * block_workers;
    int32_t tiles = head_tiles(a, tiling), range_workers = clamp_i32(workers / LEAST_RANGES, 1, tiles);
    while (tiles % range_workers) range_workers--;
    int32_t queries = typical_sequence(a).q.length, tile_segments = tiles / range_workers;
    t->distribution.kind = STREAM_K;
    t->stream_k =
        (fv_stream_k){.range_workers = range_workers,
                      .ranges = count_ranges(workers / range_workers, a->batch * tile_segments),
                      .tile_segments = tile_segments,
                      .least_range = max_i32(least_split_blocks(a, tiling, queries), SEGMENT_OVERHEAD + 1),
                      .buffer_rows = filled_rows(tiling, a->q_seqs.capacity)};
    grids->attention = t->stream_k.ranges * range_workers;
    t->partial_rows = 2 * grids->attention * t->stream_k.buffer_rows;

    /* Where a worker is a warp, so is what combines its rows, unless they have many splits. */
    int32_t lanes = filled_rows(tiling, queries) * fewest_row_lanes(a->dim_v);
    bool by_warps =
        block_workers > 1 && t->stream_k.ranges <= MOST_SPLITS_OF_A_WARP * a->batch * tile_segments;
    int32_t threads = fv_variants[KERNEL_combine].threads, team = by_warps ? 32 : threads;
    t->stream_k.combines_by_warps = by_warps;
    grids->combine =
        ceil_div_i64(grids->attention * min_i32(ceil_div(lanes, team), BLOCKS_PER_SM) * team, threads);
}

/* ---- With a schedule ---- */

/* The most rows of partial results that choose_splits can ask for, whatever the lengths. */
static int64_t most_split_rows(const fv_tiled *t, const fv_choice *choice) {
    const fv_attention *a = &t->problem;
    int64_t rows = query_tokens(a) * a->heads;
    int64_t unsplit = t->epilogue.via_partials ? rows : 0;
    int32_t keys = is_top_k(a) ? most_listed_keys(&a->lists) : a->kv_seqs.capacity;
    if (a->splits) {
        int32_t splits = min_i32(a->splits, ceil_div(keys, choice->fewest_keys));
        return splits > 1 ? rows * splits : unsplit;
    }

    /* One more than fit, because a sequence's last block may be short. */
    int32_t most = min_i32(keys / least_split_keys(a) + 1, MAX_CHOSEN_SPLITS);
    if (a->flags & FOVEA_BATCH_INVARIANT) most = min_i32(most, most_invariant_splits(a));
    if (most <= 1) return unsplit;
    if (a->flags & FOVEA_BATCH_INVARIANT)
        return unsplit + min_i64(rows, (int64_t)a->batch * INVARIANT_QUERIES * a->heads) * most;
    return unsplit + min_i64(rows * most, (int64_t)MAX_SPLIT_WAVES * choice->most_rows);
}

static void distribute_by_schedule(fv_tiled *t, const fv_choice *choice, fv_grids *grids) {
    fv_span one_token = {0, 0, 1};
    t->distribution.kind = CLAIMED;
    t->uniform = (fv_sequence_work){
        {one_token, one_token}, .splits = 1, .split_blocks = 1, .run_items = 1, .end_item = 1};
    t->partial_rows = most_split_rows(t, choice);
    grids->attention = t->distribution.workers;
}

/* ---- The call as a whole ---- */

int64_t fv_most_partial_rows(const fv_tiled *t, const fv_choice *choice) {
    const fv_attention *a = &t->problem;
    int64_t rows = most_split_rows(t, choice);
    if ((lengths_are_known(a) && !choice->may_be_narrow) || !allows_stream_k(t)) return rows;
    int64_t buffered =
        min_i64(choice->most_rows, (int64_t)choice->most_workers * a->q_seqs.capacity * a->group);
    return max_i64(rows, 2 * buffered);
}

static fovea_status check_items(const fv_tiled *t) {
    const fv_attention *a = &t->problem;
    double items = ((double)query_tokens(a) / t->tiling.queries + a->batch) * head_tiles(a, &t->tiling);
    if (a->splits || a->flags & FOVEA_BATCH_INVARIANT) items *= a->splits ? a->splits : MAX_CHOSEN_SPLITS;
    if (2 * items > MAX_EXTENT)
        return fv_fail(FOVEA_UNSUPPORTED, "the problem may have %.0f tiles; one GPU call takes up to %d",
                       items, MAX_EXTENT / 2);
    return FOVEA_OK;
}

/* Top-k tiles need no sorting. But those of one query share its list, so where they are all the runs that
 * would be interleaved, they go together and read its keys from memory once. */
static int32_t count_sorted_items(const fv_tiled *t, int32_t workers) {
    const fv_attention *a = &t->problem;
    if (is_top_k(a)) return a->kv_heads == 1 && (a->batch == 1 || !lengths_are_known(a)) ? MAX_EXTENT : 0;
    return hides_keys_only_by(a, FEATURE_BLOCK_LISTS) ? 0 : SORTED_WAVES * workers;
}

fovea_status fv_distribute(const fv_gpu *gpu, const fv_choice *choice, fv_spread spread, fv_tiled *t,
                           fv_grids *grids) {
    const fv_attention *a = &t->problem;
    TRY(check_items(t));
    bool uniform = lengths_are_known(a);
    bool tiles_read_memory = !uniform || !hides_keys_only_by(a, BAND_FEATURES);
    bool decodes = typical_sequence(a).q.length <= t->tiling.queries;
    t->distribution =
        (fv_distribution){.workers = choice->workers,
                          .sorted_items = count_sorted_items(t, choice->workers),
                          .speculative_first_tile = gpu->arch >= 90 && tiles_read_memory,
                          .l2_prefetch = decodes && visits_whole_band(a) && !is_transposed(&a->v)};
    /* Warps need stream-K even for known lengths, as it gives neighbours the same keys. */
    int32_t block_workers = fv_block_workers(&fv_variants[choice->kernel]);
    if ((!uniform || block_workers > 1) && allows_stream_k(t) && suits_stream_k(t))
        distribute_by_stream_k(t, block_workers, grids);
    else if (uniform)
        distribute_uniformly(gpu, spread, t, grids);
    else
        distribute_by_schedule(t, choice, grids);
    grids->attention = ceil_div_i64(grids->attention, block_workers);
    if (t->partial_rows > MAX_EXTENT)
        return fv_fail(FOVEA_UNSUPPORTED,
                       "the call needs %lld rows of partial results, which is too many: "
                       "use fewer splits, or align `out` to 8 bytes",
                       (long long)t->partial_rows);

    grids->schedule = t->distribution.kind == CLAIMED;
    /* Lists without counts are taken to be equally long. */
    grids->order_items = grids->schedule && a->features & FEATURE_BLOCK_LISTS && a->lists.counts;
    int64_t rows = uniform ? t->uniform.end_row : query_tokens(a) * a->heads;
    if (t->distribution.kind != STREAM_K && (t->partial_rows || has_padding_to_clear(a)))
        grids->combine =
            fv_striding_grid(gpu, KERNEL_combine, rows * (t->partial_rows ? most_row_warps(a->dim_v) : 1));
    return FOVEA_OK;
}
