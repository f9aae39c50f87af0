#include "cuda/plan/spread.h"

#include "cuda/plan/cost.h"
#include "cuda/plan/tuning.h"
#include "cuda/shared/splits.h"

typedef struct {
    const fv_attention *problem;
    fv_tiles tiles;
    int32_t run_tiles; /* of one sequence and the same heads */
} request;

/* Pairs leave workers idle in their last wave; claims cost a kernel launch, and an uneven finish. A pair
 * costs the same as any other only if each tile visits a fixed number of blocks more than the last. */
static bool pairs_beat_claims(const request *r, int32_t splits) {
    if (!hides_keys_only_by(r->problem, FEATURE_WINDOW_RIGHT) || splits > 1 || r->run_tiles % 2) return false;
    int64_t pairs = r->tiles.count / 2, idle = round_up(pairs, r->tiles.workers) - pairs;
    return (float)idle * 2 * r->tiles.mean < (float)(CLAIMS_COST_STEPS * r->tiles.workers);
}

/* The kind that keeps the workers' loads even. */
static fv_distribution_kind balanced_kind(const request *r, int32_t splits) {
    const fv_attention *a = r->problem;
    int64_t items = r->tiles.count * splits, workers = r->tiles.workers;
    if (items <= workers || hides_keys_only_by(a, 0)) return ROUND_ROBIN;
    if (is_top_k(a)) return a->lists.counts ? CLAIMED : ROUND_ROBIN;
    /* Where a sequence is a single item, all items cost the same under any band. With fewer than two full
     * waves, claims still pay: they give the last items to the workers that finish first. */
    if (r->run_tiles == 1 && splits == 1 && visits_whole_band(a) && items > 2 * workers) return ROUND_ROBIN;
    return pairs_beat_claims(r, splits) ? PAIRED : CLAIMED;
}

static fv_spread timed(const request *r, int32_t splits, fv_distribution_kind kind) {
    return (fv_spread){splits, kind, fv_tiled_time(&r->tiles, splits, kind)};
}

static fv_spread quicker(fv_spread x, fv_spread y) {
    return y.time < x.time ? y : x;
}

/* A few short items lose less to an uneven load than balancing it would cost. */
static fv_spread with_splits(const request *r, int32_t splits) {
    fv_spread balanced = timed(r, splits, balanced_kind(r, splits));
    if (balanced.kind == ROUND_ROBIN || !times_are_trusted(r->problem)) return balanced;
    return quicker(balanced, timed(r, splits, ROUND_ROBIN));
}

/* The schedule kernel splits tiles that are long enough, where workers would be idle or wait for one tile. */
static fv_spread on_device(const request *r, const fv_tiling *tiling, int32_t queries) {
    fv_tiles tiles = r->tiles;
    int32_t least = least_split_blocks(r->problem, tiling, queries);
    int64_t splits =
        max_i64(min_i64(tiles.workers / max_i64(tiles.count, 1), (int64_t)tiles.mean / least), 1);
    tiles.count *= splits;
    tiles.mean /= (float)splits;
    tiles.longest = min_i32(tiles.longest, max_i32(2 * least, (int32_t)tiles.mean));
    return (fv_spread){1, CLAIMED, fv_tiled_time(&tiles, 1, CLAIMED)};
}

fv_spread fv_choose_spread(const fv_attention *a, const fv_gpu *gpu, const fv_variant *v,
                           const fv_tiling *tiling, int32_t workers) {
    fv_sequence s = typical_sequence(a);
    request r = {a, fv_measure_tiles(a, gpu, v, tiling, workers), query_tiles(tiling, s.q.length)};
    if (!lengths_are_known(a)) return on_device(&r, tiling, s.q.length);

    float steps = r.tiles.mean * (float)r.tiles.count;
    fv_estimate estimate = {s, r.tiles.longest, r.tiles.mean, steps / (float)a->batch};
    int32_t usual = choose_splits(a, tiling, workers, estimate, (fv_load){steps, steps});
    fv_spread best = with_splits(&r, usual);
    if (!times_are_trusted(a) || a->splits || a->flags & FOVEA_BATCH_INVARIANT) return best;

    /* Those splits may not pay for their partial results. Or more of them do, as long as workers are idle. */
    if (usual > 1) best = quicker(best, with_splits(&r, 1));
    int64_t most = min_i64(workers / max_i64(r.tiles.count, 1), MAX_CHOSEN_SPLITS);
    most = min_i64(most, (int64_t)r.tiles.longest / ceil_div(least_split_keys(a), tiling->keys));
    for (int32_t splits = (int32_t)most; splits > usual; splits /= 2)
        best = quicker(best, with_splits(&r, splits));
    return best;
}
