/* Decoding from a cache of 8 or 4 bits, with or without scales in its rows, at the speed of memory.
 *
 * Each warp is a worker, with tiles of 8 or 16 rows and a ring of its own. K and V reach the ring as they are
 * stored (slots.h), and are widened in registers (products.h). A format is a description, which chooses among
 * a few loops at run time, so one kernel serves them all, and K's may differ from V's.
 *
 * A narrow row is smaller than what memory delivers at a time, or not aligned to that. So the warps of a
 * thread block take neighbouring heads through the same keys, and L2 serves each what the others have
 * fetched. */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/narrow/products.h"
#include "cuda/kernels/ops/vec8.h"
#include "cuda/tile/long_sums.h"
#include "cuda/tile/next_tile.h"
#include "cuda/tile/output.h"
#include "cuda/tile/scaled_weights.h"
#include "cuda/tile/scores.h"

enum {
    WARPS = V_THREADS / 32,
    /* The stages of a ring hold K and V in turn. The rest of a warp's memory takes less than one more. */
    DEPTH = (V_SHARED_KB * 1024 / WARPS - sizeof(staged_queries) - sizeof(scale_table) - sizeof(fv_tile)) /
            STAGE_BYTES,
    BLOCKS_AHEAD = (DEPTH + 1) / 2,
    MEETING_BLOCKS = 4 /* warps that read neighbouring heads wait for each other after this many */
};

typedef struct {
    staged_queries q;
    union {
        uint8_t ring[DEPTH][STAGE_BYTES];
        float out[V_ROWS][V_DIM + 8]; /* the padding spreads rows over the banks */
    };
    scale_table table;
    fv_tile tile;
} warp_memory;

static_assert(DEPTH >= 2 && DEPTH * LEAD_BITS <= 32, "a ring's leads have the bits of a word");
static_assert(sizeof(turned_products) <= STAGE_BYTES, "they take the place of their keys");
static_assert(WARPS * sizeof(warp_memory) <= V_SHARED_KB * 1024, "the row's shared memory");

typedef struct {
    float sums[SUMS], weights[V_KEYS / 2];
    float units[2]; /* of the sums; see tile/scaled_weights.h */
    softmax_rows rows;
    float row_factors[2]; /* turn products into scores */
    float rate;

    key_source keys;
    copy_queue queue;
    key_place place; /* in the last block whose K was asked for */
    bool owes_v;     /* of that block */
    uint32_t stage;  /* the oldest */
    uint32_t leads;  /* of each stage, oldest first */

    const fv_narrow *p;
    warp_memory *s;
} warp_state;

/* ---- Starting a tile ---- */

/* The lane takes eight channels of each span. Past the last span, it takes that again. */
INLINE void load_query(int dtype, float *x, const fv_narrow *p, int64_t row) {
    FOR_UNROLLED (span, SPANS)
        load_vec8(dtype, &p->tiled.problem.q, row,
                  min_i32(span, p->k.spans - 1) * SPAN_CHANNELS + lane_index() % 4 * VEC8, x + span * VEC8);
}

/* Stores the quad's row r as F16, and returns its unit. */
INLINE float stage_query(const warp_state *w, int r) {
    const fv_tiled *t = &w->p->tiled;
    const fv_view *q = &t->problem.q;
    int64_t row = offset_of_row(q, &w->s->tile, find_row(t, &w->s->tile, lane_row(0, r)));
    float x[SPANS * VEC8], largest = 0;
    if (q->dtype == FOVEA_F16)
        load_query(FOVEA_F16, x, w->p, row);
    else
        load_query(FOVEA_BF16, x, w->p, row);
    FOR_UNROLLED (i, SPANS * VEC8) largest = fmaxf(largest, fabsf(x[i]));
    float unit = unit_for_f16(quad_max(largest)), inverse = inverse_power(unit);
    uint16_t *quad = (uint16_t *)w->s->q.halves[r] + lane_index() / 4 * SPAN_CHANNELS;
    FOR_UNROLLED (i, VEC8) {
        uint16_t *to = quad + place_of_query(&t->problem.k, lane_index() % 4 * VEC8 + i);
        FOR_UNROLLED (span, SPANS)
            to[span * 8 * SPAN_CHANNELS] =
                span < w->p->k.spans ? (uint16_t)pack_pair(FOVEA_F16, x[span * VEC8 + i] * inverse, 0) : 0;
    }
    return unit;
}

INLINE void begin_tile(warp_state *w) {
    const fv_attention *a = &w->p->tiled.problem;
    const fv_sequences *seqs = &a->kv_seqs;
    const fv_tile *tile = &w->s->tile;
    fv_span kv = tile->sequence.kv;
    key_source keys = {seqs->k_pages ? seqs->k_pages + kv.entry * seqs->page_stride : NULL,
                       seqs->k_pages ? seqs->v_pages + kv.entry * seqs->page_stride : NULL,
                       kv.entry,
                       tile->kv_head,
                       kv.first,
                       band_union(a, tile->sequence, 0, tile->sequence.q.length - 1)};
    w->keys = keys;
    float k_scale = factor_of_sequence(a, &a->k_scale, tile);
    NO_UNROLL for (int r = LANE_ROWS - 1; r >= 0; r--) {
        w->row_factors[1] = w->row_factors[0];
        w->row_factors[0] = stage_query(w, r) * unit_of_reader(w->p->k.reader) * k_scale;
    }
    w->rate = find_rules(&w->p->tiled, tile, 0).unit * LOG2_E;
    w->rows = empty_rows();
    FOR_UNROLLED (r, 2) w->units[r] = 0;
    FOR_UNROLLED (i, V_KEYS / 2) w->weights[i] = 0;
    FOR_UNROLLED (i, SUMS) w->sums[i] = 0;
}

/* ---- The ring ---- */

INLINE coded_block await_block(const warp_state *w, bool values) {
    const fv_attention *a = &w->p->tiled.problem;
    const fv_records *records = values ? &w->p->v : &w->p->k;
    slot own = find_slot(records, w->stage, w->leads);
    COPY_WAIT(DEPTH - 1);
    sync_warp();
    if (a->k_row_scales.dtype | a->v_row_scales.dtype)
        fill_table(&w->s->table, records, values ? a->v_row_scales.dtype : a->k_row_scales.dtype, own,
                   values);
    coded_block block = {records, values ? a->v.dtype : a->k.dtype, own.elements, &w->s->table};
    return block;
}

/* The oldest stage becomes the newest. It receives the next block of K or V, if there is one. */
INLINE void refill(warp_state *w, bool values, int32_t first_block) {
    uint32_t ring = shared_address(w->s->ring);
    sync_warp();
    w->leads >>= LEAD_BITS;
    if (!values) w->owes_v = w->queue.pending;
    if (w->owes_v) {
        if (!values) w->place = take_place(w->p, &w->keys, &w->queue, first_block);
        uint32_t leads =
            copy_block(values ? &w->p->v : &w->p->k, values ? w->place.v_entry : w->place.k_entry,
                       w->place.token, w->keys.head, w->stage);
        w->leads |= leads << (DEPTH - 1) * LEAD_BITS;
    }
    copy_commit();
    w->stage = w->stage == ring + (DEPTH - 1) * STAGE_BYTES ? ring : w->stage + STAGE_BYTES;
}

/* ---- A block ---- */

INLINE void weigh_keys(warp_state *w, const block_set *set, int32_t bit) {
    const fv_tiled *t = &w->p->tiled;
    const fv_tile *tile = &w->s->tile;
    int32_t first_key = (set->first + bit) * V_KEYS;
    float products[8 * LANE_ROWS], scores[V_KEYS / 2];
    coded_block k = await_block(w, false);
    WITH_READER(k.records->reader, multiply_keys, products, &w->s->q, &k)
    sync_warp();
    turn_products(scores, products,
                  (turned_products *)(w->s->ring[0] + (w->stage - shared_address(w->s->ring))));
    scale_rows(scores, V_KEYS, w->row_factors);
    if (RARELY(uses(&t->problem, SCORE_FEATURES))) {
        score_rules rules = find_rules(t, tile, 0);
        modify_scores(scores, V_KEYS, first_key, &rules, t, tile, 0);
    }
    if (RARELY(set->edges >> bit & 1))
        hide_keys(scores, V_KEYS, find_visible(t, tile, 0, first_key, V_KEYS, set->masked >> bit & 1));
    FOR_UNROLLED (r, LANE_ROWS) weigh_row(&w->rows, w->units, r, w->weights, scores, V_KEYS, w->rate);
}

/* Finds units in which no weight times a scale of V overflows, and divides the weights by them. */
INLINE void make_room(warp_state *w) {
    uint32_t largest[LANE_KEYS];
    float bound[2] = {0, 0}, factor[2] = {1, 1}; /* a sum bounds its terms */
    load_lane_words(largest, w->s->table.largest.words);
    FOR_UNROLLED (i, V_KEYS / 2)
        bound[row_of(i)] = fmaf(w->weights[i], float_for(largest, i), bound[row_of(i)]);
    if (raise_units(w->units, factor, bound, LANE_ROWS)) scale_sums(w->sums, factor);
    FOR_UNROLLED (r, LANE_ROWS) factor[r] = inverse_unit(w->units[r]);
    scale_rows(w->weights, V_KEYS, factor);
}

INLINE void add_values(warp_state *w) {
    coded_block v = await_block(w, true);
    make_room(w);
    WITH_READER(v.records->reader, multiply_values, w->sums, w->weights, &v)
}

/* ---- The blocks of a tile ---- */

/* With stream-K, a thread block's warps may have the same blocks to go through. */
INLINE bool goes_in_step(const fv_tiled *t) {
    return t->distribution.kind == STREAM_K && t->stream_k.range_workers % WARPS == 0;
}

/* The first rounds only fill the ring. */
INLINE void run_set(warp_state *w, block_set set) {
    w->queue.pending = set.visit;
    w->owes_v = false;
    look_ahead(w->p, &w->keys, &w->queue, set.first);
    NO_UNROLL for (int32_t round = -BLOCKS_AHEAD; set.visit; round++) {
        if (round % MEETING_BLOCKS == 0 && goes_in_step(&w->p->tiled)) sync_block();
        if (round >= 0) weigh_keys(w, &set, take_last(&set.visit));
        refill(w, DEPTH % 2, set.first);
        if (round >= 0) add_values(w);
        refill(w, DEPTH % 2 == 0, set.first);
    }
}

/* ---- Finishing a tile ---- */

/* Moves the sums to a fragment, in which they have no unit. They pass through the ring, which is idle. */
INLINE void take_sums(warp_state *w, float *out) {
    FOR_UNROLLED (i, SUMS) {
        w->s->out[row_of_sum(i)][channel_of_sum(&w->p->tiled.problem.v, i)] =
            w->sums[i] * unit_of_reader(w->p->v.reader);
        w->sums[i] = 0;
    }
    sync_warp();
    FOR_UNROLLED (i, V_DIM / 2)
        out[i] = row_of(i) < LANE_ROWS ? w->s->out[lane_row(0, row_of(i))][lane_column() + column_of(i)] : 0;
    scale_rows(out, V_DIM, w->units);
}

INLINE void store_tile(const warp_state *w, const float *out) {
    const fv_tiled *t = &w->p->tiled;
    const fv_tile *tile = &w->s->tile;
    float v_scale = factor_of_sequence(&t->problem, &t->problem.v_scale, tile);
    row_targets to = finish_rows(t, tile, 0, &w->rows, find_rules(t, tile, 0).unit, 0);
    FOR_UNROLLED (r, 2) to.factor[r] *= v_scale;
    store_rows(t, &to, out, V_DIM);
}

INLINE void run_tile(warp_state *w) {
    float aside[ASIDE_FLOATS(V_DIM)], out[V_DIM / 2];
    sum_length summed = {0, 0};
    begin_tile(w);
    for (block_set set = {MAX_EXTENT, 0, 0, 0};; run_set(w, set)) {
        set = uniform_set(later_blocks(&w->p->tiled, &w->s->tile, set));
        uint32_t moves = plan_moves(&summed, count_bits(set.visit) * V_KEYS, !set.visit);
        if (!moves && set.visit) continue;
        take_sums(w, out);
        if (RARELY(moves)) move_sums(moves, aside, &w->rows, out, V_DIM, w->rate);
        if (!set.visit) break;
    }
    store_tile(w, out);
}

KERNEL(fv_narrow, p) {
    const fv_tiled *t = &p->tiled;
    cursor work = {0, 0, 0};
    warp_state state, *w = &state;
    w->p = p;
    w->s = (warp_memory *)shared_memory() + shuffle(thread_index() / 32, 0);
    w->stage = shared_address(w->s->ring);
    w->leads = 0;
    fill_with_ones(&w->s->table);
    w->row_factors[0] = 0;
    w->place.k_entry = w->place.v_entry = w->place.token = 0;

    for (int32_t turn = -t->distribution.speculative_first_tile;; turn++) {
        fv_tile tile;
        move_cursor(t, &work, turn);
        bool found = any_lane(find_tile(t, &work, &tile));
        if (turn <= 0) follow_earlier_kernels();
        if (turn < 0) continue;
        if (!found) return;
        sync_warp();
        if (lane_index() == 0) w->s->tile = tile;
        sync_warp();
        run_tile(w);
    }
}
