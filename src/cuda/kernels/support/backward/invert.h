/* Making one inversion of the block lists; see cuda/shared/inversion.h. A whole thread block does this.
 *
 * It counts each tile's visits, orders the tiles, deals out the visits, and then goes through the tiles in
 * that order to sort and rank their visits. Atomics deal in any order, but the sort leaves no trace of it.
 *
 * The tiles add to a row's dQ in their order, so one that comes early waits. Two choices keep that rare.
 * Apart from the early ones, tiles with fewer visits come first. And each visits first the rows that the
 * tiles before it leave first, going by a model in which every visit takes the same time. */
#ifndef FOVEA_CUDA_KERNELS_SUPPORT_BACKWARD_INVERT_H
#define FOVEA_CUDA_KERNELS_SUPPORT_BACKWARD_INVERT_H

#include "cuda/shared/backward.h"
#include "ptx/math.h"
#include "ptx/memory.h"
#include "ptx/thread.h"

/* In the model, the time from one tile's turn at a row to the next one's. */
#define HANDOVER_VISITS 0.5f

enum {
    /* A warp sorts a batch: a tile's visits to some ranges of rows. That takes the square of their number, so
     * a tile with more than this many is shared among warps. */
    BATCH_VISITS = 48,
    STAGED_VISITS = 128, /* a larger batch is sorted in the workspace */
    LANE_CODES = 2,      /* that a lane loads a tile ahead */
    LONG_FACTOR = 2      /* an early tile has more than this many times the mean of visits */
};

typedef struct {
    uint64_t unsorted[ROW_RANGES][STAGED_VISITS], sorted[ROW_RANGES][STAGED_VISITS];
    fv_listed_row rows[1024];
    fv_tally tallies[512];
} inversion_memory;

/* Rows and tallies are in shared memory if they fit. */
typedef struct {
    const fv_backward_tiled *t;
    fv_sequence sequence;
    int32_t index, kv_head;
    int32_t early_tiles; /* the most that it may have, until the tiles are ordered */
    fv_inversion own;
    fv_listed_row *rows;
    fv_tally *tallies;
} inverter;

/* ---- From rows to tiles ---- */

/* Counts a row's visits, or with `deals` gives each its place. */
INLINE void follow_row(const inverter *v, int32_t row, bool deals) {
    const fv_attention *a = &v->t->problem.forward;
    const fv_inversions *all = &v->t->inversions;
    int32_t size = v->t->surveys.keys, range = row / ceil_div(v->own.rows, ROW_RANGES);
    int32_t query = (v->own.rows - 1 - row) / all->row_heads * a->lists.query_block;
    fv_list list = find_list(a, v->index, v->sequence, query, v->kv_head * a->group + row % all->row_heads);
    fv_interval band = band_of_list(a, v->sequence, query);
    NO_UNROLL for (int32_t i = 0; i < list.count; i++) {
        if (i % 32 == 0) prefetch_line(&list.entries[min_i32(i + 32, list.count - 1)]);
        fv_interval keys = named_keys(&a->lists, list.entries[i], band);
        NO_UNROLL for (int32_t key = keys.begin & -size; key < keys.end && keys.begin < keys.end;
                       key += size) {
            fv_tally *tally = &v->tallies[key >> (31 - leading_zeros((uint32_t)size))];
            bool first = size <= HALF_KEYS || keys.begin < key + HALF_KEYS;
            bool second = size <= HALF_KEYS || keys.end > key + HALF_KEYS;
            int32_t place = atomic_increment(&tally->ends[range]);
            if (!deals) continue;
            all->visits[place].code =
                (uint32_t)(row << HALF_BITS | first * FIRST_HALF | second * SECOND_HALF);
            if (first) tally->is_named[0] = true;
            if (second) tally->is_named[1] = true;
        }
    }
}

INLINE void follow_rows(const inverter *v, bool deals) {
    NO_UNROLL for (int32_t row = thread_index(); row < v->own.rows; row += V_THREADS)
        follow_row(v, row, deals);
    sync_block();
}

INLINE int32_t count_long_tiles(const inverter *v) {
    int32_t visits = 0, count = 0;
    for (int32_t tile = 0; tile < v->own.tiles; tile++) visits += v->tallies[tile].visits;
    int32_t most = LONG_FACTOR * visits / v->own.tiles;
    for (int32_t tile = 0; tile < v->own.tiles; tile++) count += v->tallies[tile].visits > most;
    return count;
}

/* Lays out the tiles' visits from the shortest tile to the longest. They are claimed in that order too, but
 * with the early ones moved from its end to its start. */
INLINE void order_tiles(inverter *v) {
    NO_UNROLL for (int32_t tile = thread_index(); tile < v->own.tiles; tile += V_THREADS) {
        FOR_UNROLLED (range, ROW_RANGES) v->tallies[tile].visits += v->tallies[tile].ends[range];
    }
    sync_block();
    if (v->early_tiles) v->early_tiles = min_i32(v->early_tiles, count_long_tiles(v));
    NO_UNROLL for (int32_t tile = thread_index(); tile < v->own.tiles; tile += V_THREADS) {
        fv_tally *tally = &v->tallies[tile];
        int32_t own = tally->visits, place = 0, begin = v->own.first_row * v->t->inversions.row_visits;
        for (int32_t other = 0; other < v->own.tiles; other++) {
            int32_t theirs = v->tallies[other].visits;
            if (theirs < own + (other < tile)) place++, begin += theirs;
        }
        v->tallies[(place + v->early_tiles) % v->own.tiles].claimed = tile;
        tally->begin = begin;
        FOR_UNROLLED (range, ROW_RANGES) {
            int32_t count = tally->ends[range];
            tally->ends[range] = begin;
            begin += count;
        }
    }
    sync_block();
}

INLINE const fv_tally *claimed_tally(const inverter *v, int32_t place) {
    return &v->tallies[v->tallies[place].claimed];
}

/* ---- The order of a tile's visits ---- */

typedef struct {
    int32_t begin, count, tile_begin;
    uint32_t codes[LANE_CODES]; /* the lane's first */
} batch;

/* The warp's batch of the tile that is claimed in a place. It may be empty. */
INLINE batch find_batch(const inverter *v, int32_t place) {
    batch found = {0, 0, 0, {0}};
    if (place >= v->own.tiles) return found;
    const fv_tally *tally = claimed_tally(v, place);
    int32_t ranges = ROW_RANGES;
    while (ranges > 1 && tally->visits > BATCH_VISITS * (ROW_RANGES / ranges)) ranges /= 2;
    int32_t first = thread_index() / 32 * ranges;
    if (first >= ROW_RANGES) return found;
    found.tile_begin = tally->begin;
    found.begin = first ? tally->ends[first - 1] : tally->begin;
    found.count = tally->ends[first + ranges - 1] - found.begin;
    FOR_UNROLLED (i, LANE_CODES)
        if (lane_index() + 32 * i < found.count)
            found.codes[i] = v->t->inversions.visits[found.begin + lane_index() + 32 * i].code;
    return found;
}

/* The bits of a float that is not negative sort as it does. Visits to one row become neighbours. */
INLINE uint64_t sort_key(const inverter *v, uint32_t code) {
    return (uint64_t)float_bits(v->rows[code >> HALF_BITS].free_at) << 32 | code;
}

INLINE void sort_keys(const uint64_t *from, uint64_t *to, int32_t count) {
    NO_UNROLL for (int32_t i = lane_index(); i < count; i += 32) {
        uint64_t own = from[i];
        int32_t place = 0;
        for (int32_t other = 0; other < count; other++) place += from[other] < own + (other < i);
        to[place] = own;
    }
}

INLINE bool have_same_row(const uint64_t *sorted, int32_t i, int32_t other) {
    return sorted[i] >> HALF_BITS == sorted[other] >> HALF_BITS;
}

/* Whether visits i - 1 and i name the two halves for one row, and so become one. */
INLINE bool joins_previous(const uint64_t *sorted, int32_t i) {
    return i > 0 && (sorted[i] & BOTH_HALVES) == SECOND_HALF && sorted[i - 1] == sorted[i] - 1;
}

/* The largest `x` of this lane and those before it. */
INLINE float running_max(float x) {
    FOR_UNROLLED (i, 5) x = fmaxf(x, shuffle_float(x, max_i32(lane_index() - (1 << i), 0)));
    return x;
}

/* Writes a sorted batch's visits, the first of which is due at time `start`, and brings their rows up to
 * date. A visit that has to wait delays all later ones. */
INLINE void rank_visits(const inverter *v, const uint64_t *sorted, fv_visit *to, int32_t count, float start) {
    NO_UNROLL for (int32_t done = 0; done < count; done += 32) {
        int32_t i = min_i32(done + lane_index(), count - 1);
        uint32_t code = (uint32_t)sorted[i];
        fv_listed_row *row = &v->rows[code >> HALF_BITS];
        bool ends_row = i + 1 == count || !have_same_row(sorted, i, i + 1), joins = joins_previous(sorted, i);
        fv_visit visit = {joins                                        ? code & ~(uint32_t)BOTH_HALVES
                          : !ends_row && joins_previous(sorted, i + 1) ? code | BOTH_HALVES
                                                                       : code,
                          row->visits};
        NO_UNROLL for (int32_t before = i - 1; before >= 0 && have_same_row(sorted, i, before); before--)
            visit.rank += !joins_previous(sorted, before);
        float delayed = fmaxf(start, running_max(row->free_at + HANDOVER_VISITS - (float)i));
        start = shuffle_float(delayed, 31);
        sync_warp();
        if (done + lane_index() < count) {
            fv_listed_row later = {visit.rank + !joins, delayed + (float)i};
            to[i] = visit;
            if (ends_row) *row = later;
        }
    }
}

INLINE void order_batch(const inverter *v, inversion_memory *memory, batch own, float start) {
    fv_visit *visits = v->t->inversions.visits + own.begin;
    bool staged = own.count <= STAGED_VISITS;
    uint64_t *unsorted = staged ? memory->unsorted[thread_index() / 32] : (uint64_t *)visits;
    uint64_t *sorted = staged ? memory->sorted[thread_index() / 32] : v->t->inversions.sort_keys + own.begin;
    FOR_UNROLLED (i, LANE_CODES)
        if (lane_index() + 32 * i < own.count) unsorted[lane_index() + 32 * i] = sort_key(v, own.codes[i]);
    NO_UNROLL for (int32_t i = lane_index() + 32 * LANE_CODES; i < own.count; i += 32) unsorted[i] =
        sort_key(v, visits[i].code);
    sync_warp();
    sort_keys(unsorted, sorted, own.count);
    sync_warp();
    rank_visits(v, sorted, visits, own.count, start);
}

/* In the model, a tile starts when the workers are through the visits of the tiles before it, and of the
 * other runs of its section. The early tiles start together, and are done before the first of the others. */
INLINE void order_visits(const inverter *v, inversion_memory *memory) {
    const fv_inversions *all = &v->t->inversions;
    int32_t first_visit = v->own.first_row * all->row_visits;
    float pace = LISTED_WAVES / (float)min_i32(v->own.tiles, v->t->walks[KEY_TILES].section_items);
    float after_early = v->early_tiles ? (float)claimed_tally(v, v->early_tiles - 1)->visits : 0;
    batch next = find_batch(v, 0);
    NO_UNROLL for (int32_t place = 0; place < v->own.tiles; place++) {
        batch own = next;
        next = find_batch(v, place + 1);
        float start = place < v->early_tiles ? 0 : after_early + (float)(own.tile_begin - first_visit) * pace;
        if (own.count) order_batch(v, memory, own, start + (float)(own.begin - own.tile_begin));
        sync_block();
    }
}

/* ---- The whole ---- */

INLINE void clear_counts(const inverter *v) {
    const fv_listed_row no_row = {0, 0};
    const fv_tally no_tally = {{0}, 0, 0, 0, {0, 0}};
    NO_UNROLL for (int32_t i = thread_index(); i < v->own.rows; i += V_THREADS) v->rows[i] = no_row;
    NO_UNROLL for (int32_t i = thread_index(); i < v->own.tiles; i += V_THREADS) v->tallies[i] = no_tally;
    sync_block();
}

INLINE void store_results(const inverter *v) {
    const fv_inversions *all = &v->t->inversions;
    NO_UNROLL for (int32_t i = thread_index(); i < v->own.rows; i += V_THREADS)
        all->rows[v->own.first_row + i] = v->rows[i];
    NO_UNROLL for (int32_t i = thread_index(); i < v->own.tiles; i += V_THREADS) {
        int32_t number = v->tallies[i].claimed;
        const fv_tally *tally = &v->tallies[number];
        fv_listed_tile tile = {
            number,
            {tally->begin, tally->begin + tally->visits},
            (uint32_t)(tally->is_named[0] * FIRST_HALF | tally->is_named[1] * SECOND_HALF)};
        all->tiles[v->own.first_tile + i] = tile;
    }
}

/* Inversions are numbered here in the order of the schedule. */
INLINE void invert_lists(const fv_backward_tiled *t, int32_t number, inversion_memory *memory) {
    const fv_attention *a = &t->problem.forward;
    const fv_inversions *all = &t->inversions;
    const fv_walk *walk = &t->walks[KEY_TILES];
    int32_t place = number / all->heads;
    inverter v;
    v.t = t;
    v.index = scheduled_sequence(walk, place);
    v.kv_head = number % all->heads * all->kv_heads;
    v.sequence = find_sequence(a, v.index);
    v.own = find_inversion(a, all, t->surveys.keys, v.sequence, v.index, v.kv_head);
    v.rows = v.own.rows <= (int32_t)COUNT_OF(memory->rows) ? memory->rows : all->rows + v.own.first_row;
    v.tallies =
        v.own.tiles <= (int32_t)COUNT_OF(memory->tallies) ? memory->tallies : all->tallies + v.own.first_tile;

    /* If wrong offsets make sequences overlap, so would their inversions. The schedule then has no tiles. */
    bool has_tiles = v.own.tiles && (!walk->schedule || walk->schedule[place].tiles);
    bool is_late = place * walk->runs + v.kv_head * walk->parts >= walk->first_early_run;
    v.early_tiles = has_tiles && is_late ? walk->early_tiles : 0;
    if (has_tiles) {
        clear_counts(&v);
        follow_rows(&v, false);
        order_tiles(&v);
        follow_rows(&v, true);
        order_visits(&v, memory);
        store_results(&v);
    }
    if (thread_index() == 0) all->early_tiles[v.own.number] = v.early_tiles;
    sync_block();
}

#endif
