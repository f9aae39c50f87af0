/* Attention on mma.sync, for every architecture from Turing on: prefill, decode, 8-bit and fp32 inputs.
 *
 * The grid is persistent, and every warp both copies and computes. A step takes one block of keys in
 * two halves, S = Q K and then O += P V. Each half waits for its operand and starts to refill the
 * buffer that the half before has finished with. A multiprocessor holds several thread blocks, so that
 * one's softmax and change of tile overlap another's products.
 *
 * Only the way from memory to the products differs for fp32 on Hopper (portable/planes.h) and for scaled
 * caches (portable/decoding.h). */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/portable/blocks.h"

/* ---- The blocks of a tile ---- */

INLINE void run_blocks(warp_state *w, block_set set) {
    listed_block block = next_block(w, &set);
    if (!BYTES && !PLANES && !V_DECODES) copy_queries(w->t, &w->job->tile, shared_address(w->s->q));
    w->copies = start_copies(&w->t->problem, &w->job->tile, shared_address(w->s->ring));
    prepare(w, block);
    load_first_block(w, block);
    begin_rows(w);

    strip_aside aside[STRIPS];
    sum_length summed = {0, 0};
    NO_UNROLL for (uint32_t stage = 0; block.index != NO_BLOCK; stage = next_stage(stage)) {
        listed_block next = next_block(w, &set);
        run_block(w, block, next, stage);
        block = next;
        uint32_t moves = plan_moves(&summed, V_KEYS, block.index == NO_BLOCK);
        if (RARELY(moves)) move_warp_sums(w, moves, aside);
    }
}

/* ---- Finishing a tile ---- */

/* What one warp has summed over its part of the keys, as [register][lane]. */
typedef struct {
    float reference[2][32], sum[2][32], out[WARP_COLUMNS / 2][32];
} warp_result;

static_assert(!SPLIT_KEYS || WARPS * sizeof(warp_result) <= offsetof(shared_state, jobs),
              "they reuse Q and the ring");

/* Leaves each warp with the sum of all warps' results, in a fixed order, for its part of the columns. */
INLINE void gather_warps(warp_state *w, int32_t warp) {
    warp_result *results = (warp_result *)w->s, *own = &results[warp];
    softmax_rows *rows = &w->rows[0];
    float *out = w->out[0], rate = w->rules[0].unit * LOG2_E;
    int32_t lane = lane_index();
    sync_block();
    FOR_UNROLLED (r, 2) own->reference[r][lane] = rows->reference[r], own->sum[r][lane] = rows->sum[r];
    FOR_UNROLLED (i, WARP_COLUMNS / 2) own->out[i][lane] = out[i];
    sync_block();

    FOR_UNROLLED (r, 2) {
        FOR_UNROLLED (i, WARPS) rows->reference[r] = fmaxf(rows->reference[r], results[i].reference[r][lane]);
        rows->sum[r] = 0;
    }
    FOR_UNROLLED (i, STORED_COLUMNS / 2) out[i] = 0;
    FOR_UNROLLED (other, WARPS) {
        float weight[2];
        FOR_UNROLLED (r, 2) {
            float theirs = results[other].reference[r][lane], top = rows->reference[r];
            weight[r] = theirs == top ? 1 : fast_exp2((theirs - top) * rate);
            rows->sum[r] = fmaf(results[other].sum[r][lane], weight[r], rows->sum[r]);
        }
        FOR_UNROLLED (i, STORED_COLUMNS / 2)
            out[i] = fmaf(results[other].out[warp * STORED_COLUMNS / 2 + i][lane], weight[row_of(i)], out[i]);
    }
}

INLINE void store_tile(warp_state *w, int32_t warp) {
    if (BYTES) apply_value_unit(w);
    if (SPLIT_KEYS) gather_warps(w, warp);
    int32_t column = SPLIT_KEYS ? warp * STORED_COLUMNS : w->column;
    /* One copy of the stores, which are long, serves every strip: each moves up in its turn. */
    NO_UNROLL for (int32_t row = w->row; row < w->row + 16 * STRIPS; row += 16) {
        if (BYTES) restore_columns(w->out[0]);
        row_targets to = finish_rows(w->t, &w->job->tile, row, &w->rows[0], w->rules[0].unit, column);
        store_rows(w->t, &to, w->out[0], STORED_COLUMNS);
        FOR_UNROLLED (strip, STRIPS - 1) {
            w->rows[strip] = w->rows[strip + 1];
            FOR_UNROLLED (i, WARP_COLUMNS / 2) w->out[strip][i] = w->out[strip + 1][i];
        }
    }
}

KERNEL(fv_tiled, t) {
    int32_t warp = shuffle(thread_index() / 32, 0);
    cursor work = {0, 0, 0};
    warp_state state, *w = &state;
    w->t = t;
    w->s = (shared_state *)shared_memory();
    w->row = SPLIT_KEYS ? 0 : warp / COLUMN_WARPS * 16 * STRIPS;
    w->column = warp % COLUMN_WARPS * WARP_COLUMNS;
    w->key = SPLIT_KEYS ? warp * WARP_KEYS : 0;
    w->fragments = address_fragments(w->s, w->row, w->key, w->column);

    for (int32_t turn = -t->distribution.speculative_first_tile;; turn++) {
        if (warp == WARPS - 1) {
            move_cursor(t, &work, turn);
            post_job(t, &work, &w->s->jobs[turn & 1]);
        }
        sync_block();
        if (turn <= 0) follow_earlier_kernels();
        if (turn < 0) continue;
        w->job = &w->s->jobs[turn & 1];
        block_set blocks = uniform_set(w->job->blocks);
        if (!blocks.visit) return;
        run_blocks(w, blocks);
        store_tile(w, warp);
    }
}
