/* A tile starts as large as the cache allows, since its panels share the reading of K and V, and
 * shrinks until it is a small part of one thread's share of the batch. */
#include "cpu/schedule.h"

#include <math.h>

/* The last task to finish leaves other threads idle, so tasks must be short. */
enum { TASKS_PER_THREAD = 8 };

/* What there is to cut in a sequence. Without key lists, all rows of a group count as one list. */
typedef struct {
    int32_t groups, lists;   /* of heads, and in each of those */
    int64_t rows, list_rows; /* in a group, and in all but perhaps its last list */
    fv_interval keys;
} extent;

static extent measure_sequence(const fv_attention *a, fv_sequence s) {
    if (!has_lists(a)) return (extent){a->kv_heads, 1, row_count(a, s), row_count(a, s), live_keys(a, s)};
    int32_t group = forward_group(a), block = a->lists.query_block;
    return (extent){.groups = a->heads / group,
                    .lists = ceil_div(s.q.length, block),
                    .rows = (int64_t)s.q.length * group,
                    .list_rows = (int64_t)min_i32(block, s.q.length) * group,
                    .keys = {0, most_listed_keys(&a->lists)}};
}

/* The time that one list takes in one group, in arbitrary units. */
static double cost(const fv_cpu_kernel *kernel, const extent *e) {
    return (double)(e->list_rows + kernel->packing_cost) * max_i32(e->keys.end - e->keys.begin, 1);
}

/* The rows of a tile, for threads that have `share` rows each. A thread packs the keys share / rows times,
 * and in the end waits for half a tile on average. This makes the sum of the two least, and leaves it two
 * tiles. */
static double balanced_rows(const fv_cpu_kernel *kernel, double share) {
    return fmin(sqrt(2 * share * kernel->packing_cost), share / 2);
}

/* Cuts a sequence into tasks that cost a small part of a thread's `share`, and puts them before the others.
 */
static fv_cut cut_sequence(fv_schedule *schedule, fv_sequence s, double share, int64_t partial_limit) {
    const fv_attention *a = schedule->problem;
    const fv_cpu_kernel *kernel = schedule->kernel;
    fv_cut cut = {.partials = schedule->partial_bytes};
    extent e = measure_sequence(a, s);
    int64_t rows = e.list_rows, lists = (int64_t)e.groups * e.lists;
    if (!rows) return cut;

    int32_t capacity = kernel->tile_panels(a), panel_rows = kernel->panel_rows;
    int32_t panels = (int32_t)min_i64(ceil_div_i64(rows, panel_rows), capacity);
    bool groups_share_keys = !has_lists(a) || a->lists.heads_per_list == a->heads;
    int32_t heads = groups_share_keys ? min_i32(capacity / panels, e.groups) : 1;
    fv_interval keys = e.keys, segments = segments_of(a, s, keys);
    int32_t parts = segments.end - segments.begin;

    /* With few rows, cut the keys first: every task still uses what it reads for all rows. */
    if (parts > 1 && rows <= MAX_TILE_ROWS && heads * cost(kernel, &e) > share / TASKS_PER_THREAD) {
        int64_t bytes = kernel->partial_bytes(a, (int32_t)rows) * parts;
        if (bytes <= (partial_limit - cut.partials) / lists) {
            schedule->partial_bytes += bytes * lists;
            cut.first_segment = segments.begin;
            cut.segments = parts;
            share *= parts;
        }
    }
    double most_rows = balanced_rows(kernel, share / max_i32(keys.end - keys.begin, 1));
    panels = (int32_t)fmin(panels, fmax(round(most_rows / panel_rows), 1));
    if (panels * panel_rows < rows) heads = 1;
    while (heads > 1 && heads * cost(kernel, &e) > share / TASKS_PER_THREAD) heads = ceil_div(heads, 2);
    cut.tile_heads = heads;
    cut.tile_rows = panels * panel_rows;

    int64_t tiles = ceil_div_i64(rows, cut.tile_rows) * e.lists * ceil_div(e.groups, heads);
    schedule->tasks[ATTEND] += tiles * max_i32(cut.segments, 1);
    schedule->tasks[JOIN] += cut.segments ? tiles : 0;
    return cut;
}

fv_schedule fv_make_schedule(const fv_attention *a, const fv_cpu_kernel *kernel, int32_t threads,
                             int64_t partial_limit, fv_cut *cuts) {
    double total = 0;
    for (int32_t b = 0; b < a->batch; b++) {
        extent e = measure_sequence(a, find_sequence(a, b));
        total += (double)e.groups * e.lists * cost(kernel, &e);
    }
    double share = threads > 1 ? total / threads : INFINITY;

    fv_schedule schedule = {.problem = a, .kernel = kernel, .cuts = cuts};
    /* Backwards, so that the room for partial results goes to the tasks that run last, which should be
     * shortest. */
    for (int32_t b = a->batch - 1; b >= 0; b--) {
        cuts[b] = cut_sequence(&schedule, find_sequence(a, b), share, partial_limit);
        for (int phase = ATTEND; phase < PHASES; phase++) cuts[b].first_task[phase] = -schedule.tasks[phase];
    }
    return schedule;
}

/* The last sequence whose tasks start at or before `index`. */
static int32_t find_owner(const fv_schedule *schedule, fv_phase phase, int64_t index) {
    int32_t low = 0, high = schedule->problem->batch;
    while (high - low > 1) {
        int32_t middle = low + (high - low) / 2;
        if (schedule->cuts[middle].first_task[phase] <= index) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return low;
}

fv_cpu_task fv_find_task(const fv_schedule *schedule, fv_phase phase, int64_t index) {
    const fv_attention *a = schedule->problem;
    index -= schedule->tasks[phase];
    fv_cpu_tile tile = {.sequence = find_owner(schedule, phase, index)};
    tile.spans = find_sequence(a, tile.sequence);
    const fv_cut *cut = &schedule->cuts[tile.sequence];
    index -= cut->first_task[phase];
    int32_t parts = phase == ATTEND ? max_i32(cut->segments, 1) : 1, part = (int32_t)(index % parts);
    index /= parts;

    /* A head's tiles follow each other, so that its keys stay cached, and its last rows come first,
     * since a causal mask leaves them the most keys. */
    extent e = measure_sequence(a, tile.spans);
    int64_t list_tiles = ceil_div_i64(e.list_rows, cut->tile_rows), row_tiles = e.lists * list_tiles;
    int64_t row_tile = row_tiles - 1 - index % row_tiles;
    int64_t list = row_tile / list_tiles, rows_before = row_tile % list_tiles * cut->tile_rows; /* in it */
    tile.first_head = (int32_t)(index / row_tiles) * cut->tile_heads;
    tile.heads = min_i32(cut->tile_heads, e.groups - tile.first_head);
    tile.first_row = list * e.list_rows + rows_before;
    tile.rows = (int32_t)max_i64(
        min_i64(min_i64(cut->tile_rows, e.list_rows - rows_before), e.rows - tile.first_row), 0);
    if (!cut->segments) return (fv_cpu_task){.tile = tile, .whole = true};

    /* Partial results lie tile after tile, and within a tile segment after segment. */
    int64_t (*bytes)(const fv_attention *, int32_t) = schedule->kernel->partial_bytes;
    int64_t lists_before = (int64_t)tile.first_head * e.lists + tile.heads * list;
    int64_t earlier =
        lists_before * bytes(a, (int32_t)e.list_rows) + tile.heads * bytes(a, (int32_t)rows_before);
    return (fv_cpu_task){
        .tile = tile,
        .segment = cut->first_segment + part,
        .segments = cut->segments,
        .partial = cut->partials + earlier * cut->segments + part * (tile.heads * bytes(a, tile.rows)),
    };
}
