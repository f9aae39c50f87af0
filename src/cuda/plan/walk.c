#include "cuda/plan/walk.h"

#include "cuda/plan/choose.h"
#include "cuda/plan/tuning.h"

/* The whole tiles of a batch of typical sequences. */
typedef struct {
    int32_t heads; /* query heads in a tile */
    int32_t sequence_tiles;
    float count;
    float longest, mean; /* in steps */
} tile_costs;

static bool holds_keys(const fv_variant *v) {
    return v->pass != PASS_BACKWARD_QUERIES;
}

static float count_blocks(const fv_attention *a, const fv_variant *v, fv_sequence s, int32_t tile) {
    int32_t key = tile * v->keys, query = tile * v->rows;
    fv_interval blocks = holds_keys(v) ? blocks_of(band_queries(a, s, key, key + v->keys - 1), v->rows)
                                       : blocks_of(band_union(a, s, query, query + v->rows - 1), v->keys);
    float band = (float)(blocks.end - blocks.begin);
    if (!(a->features & FEATURE_BLOCK_LISTS)) return band;
    return band * fminf((float)most_listed_keys(&a->lists) / (float)max_i32(s.kv.length, 1), 1);
}

static tile_costs estimate_tiles(const fv_attention *a, const fv_variant *v) {
    fv_sequence s = typical_sequence(a);
    int32_t heads = holds_keys(v) ? a->group : 1;
    int32_t tiles =
        max_i32(holds_keys(v) ? ceil_div(s.kv.length, v->keys) : ceil_div(s.q.length, v->rows), 1);
    float first = count_blocks(a, v, s, 0), middle = count_blocks(a, v, s, tiles / 2),
          last = count_blocks(a, v, s, tiles - 1);
    return (tile_costs){heads, tiles, (float)a->batch * (float)tiles * (float)a->heads / (float)heads,
                        fmaxf(fmaxf(first, middle), last) * (float)heads,
                        (first + 2 * middle + last) / 4 * (float)heads};
}

static bool are_even(tile_costs tiles) {
    return tiles.mean > 0.7f * tiles.longest;
}

/* In steps. Even items run in waves; uneven ones fill the gaps, unless the longest outlasts them. */
static float estimate_time(tile_costs tiles, int32_t parts, int32_t workers) {
    float overhead = parts > 1 ? PART_OVERHEAD_STEPS : TILE_OVERHEAD_STEPS;
    float waves = tiles.count * (float)parts / (float)workers;
    float longest = tiles.longest / (float)parts + overhead;
    if (are_even(tiles)) return ceilf(waves) * longest;
    return fmaxf(waves * (tiles.mean / (float)parts + overhead), longest);
}

static int32_t choose_parts(tile_costs tiles, int32_t most, int32_t workers) {
    int32_t best = 1;
    for (int32_t parts = 2; parts <= most; parts++)
        if (1.1f * estimate_time(tiles, parts, workers) < estimate_time(tiles, best, workers)) best = parts;
    return best;
}

/* Parts take different heads where they can, which under causality gives them equal work. */
static void cut_tiles(const fv_attention *a, fv_walk *walk, int32_t tile_heads, int32_t parts) {
    int32_t head_parts = parts;
    while (parts % head_parts || tile_heads % head_parts) head_parts--;
    walk->parts = parts;
    walk->heads = tile_heads / head_parts;
    walk->ranges = parts / head_parts;
    walk->runs = a->heads / walk->heads * walk->ranges;
}

static void order_tiles(const fv_attention *a, const fv_variant *v, tile_costs tiles, int32_t workers,
                        fv_walk *walk) {
    bool adds_dq = v->pass == PASS_BACKWARD, narrow = v->dim <= 64;
    /* Walking up from the diagonal keeps a tile two steps ahead of the next, however close they start. */
    walk->upward =
        adds_dq && hides_keys_only_by(a, FEATURE_WINDOW_RIGHT) && !are_even(tiles) && walk->heads == 1;
    /* In a window each tile starts two blocks from the last, and should find those blocks still in L2. */
    walk->heads_outermost = are_even(tiles);
    walk->tail_items = workers;
    /* Sections of more than a wave overflow L2. Tiles of many heads are long, and start far apart anyway. */
    bool needs_spacing = adds_dq && (narrow || !walk->upward);
    walk->section_items = needs_spacing ? workers / min_i32(walk->heads, 2) : 1;
    if (adds_dq && a->features & FEATURE_BLOCK_LISTS)
        walk->section_items = walk->tail_items = LISTED_WAVES * workers / min_i32(walk->heads, 2);

    int64_t sequence_items = (int64_t)walk->runs * tiles.sequence_tiles;
    walk->bundle = 1;
    while (walk->bundle < MAX_BUNDLE && 2 * walk->bundle * sequence_items <= walk->section_items)
        walk->bundle *= 2;
}

fv_walk_plan fv_plan_walk(const fv_attention *a, const fv_variant *v, const fv_gpu *gpu, int32_t workers) {
    const fv_sequences *held = holds_keys(v) ? &a->kv_seqs : &a->q_seqs;
    const fv_sequences *walked = holds_keys(v) ? &a->q_seqs : &a->kv_seqs;
    int32_t tile_tokens = holds_keys(v) ? v->keys : v->rows, step_tokens = holds_keys(v) ? v->rows : v->keys;
    tile_costs tiles = estimate_tiles(a, v);
    int64_t tokens = (int64_t)held->capacity * (held->offsets ? 1 : a->batch);
    int64_t rows = tokens * (a->heads / tiles.heads);
    int64_t most_steps = (int64_t)ceil_div(walked->capacity, step_tokens) * tiles.heads;
    int32_t most_parts = (int32_t)min_i64(most_steps / LEAST_PART_STEPS, MAX_PARTS);
    int64_t room = (int64_t)PART_WAVES * gpu->multiprocessors * fv_resident_blocks(v, gpu) * tile_tokens;

    int32_t sum_steps = (a->q.dtype == FOVEA_BF16 ? BF16_SUM_TERMS : F16_SUM_TERMS) / step_tokens;

    fv_walk walk = {.tile_tokens = tile_tokens};
    cut_tiles(a, &walk, tiles.heads, choose_parts(tiles, (int32_t)min_i64(most_parts, room / rows), workers));
    order_tiles(a, v, tiles, workers, &walk);

    int64_t batch_tiles = held->offsets ? tokens / tile_tokens + a->batch
                                        : (int64_t)a->batch * ceil_div(held->capacity, tile_tokens);
    bool sums = walk.parts > 1 || (int64_t)ceil_div(walked->longest, step_tokens) * tiles.heads > sum_steps;
    walk.sum_steps = sums ? sum_steps : INT32_MAX;
    return (fv_walk_plan){.walk = walk,
                          .items = batch_tiles * walk.runs * (held->offsets ? walk.bundle : 1),
                          .sums = sums,
                          .most_sum_rows = max_i64(most_steps > sum_steps ? rows : 0,
                                                   most_parts > 1 ? min_i64(rows * most_parts, room) : 0)};
}
