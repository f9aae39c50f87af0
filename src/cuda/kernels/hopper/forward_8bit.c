/* Attention on Hopper's 8-bit tensor cores: FP8 inputs, or INT8 Q and K with any 8-bit V.
 *
 * The roles are those of forward_16bit.c, but one warp loads both K and V so that two can transpose V. The
 * FP8 accumulator keeps about 13 bits, and an int32 one would overflow, so the tensor cores never hold
 * O: each block's P V starts from zero and is added to O in fp32, by a multiply-add that also applies
 * the block's scales of P and V (bytes/weights.h).
 *
 * S and P V share their registers, which leaves room for a third group of consumers up to 128 channels.
 * A group's turn on the tensor cores is one block's P V and the next one's Q K. */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/hopper/bytes/exact_scores.h"
#include "cuda/kernels/hopper/bytes/transpose.h"
#include "cuda/kernels/hopper/bytes/weights.h"
#include "cuda/kernels/hopper/pipeline/groups.h"
#include "cuda/kernels/hopper/pipeline/pipeline.h"
#include "cuda/kernels/hopper/pipeline/staging.h"
#include "cuda/tile/scores.h"

/* ---- Limits and shared memory ---- */

/* The channels of one product with V. A wider V takes two, one after the other. */
#if V_DIM_V > 128
#define PART 128
#else
#define PART V_DIM_V
#endif

enum {
    PARTS = V_DIM_V / PART,
    INTEGER_SCORES = V_Q_TYPE == FOVEA_I8,
    INTEGER_VALUES = V_V_TYPE == FOVEA_I8,
    MODIFIED_KEYS = V_DIM_V <= 128 ? V_KEYS : 32, /* at a time: a bias is loaded into what O leaves */

    /* In a linear kernel, 8 more channels follow each block of V, so that P V sums the weights too. They hold
     * a quarter, in E4M3: each of a row's four lanes gets the sum, and finishing a row adds those up. */
    COUNTING_BYTES = 8 * PANEL_BYTES,
    QUARTERS = 0x28282828,

    Q_BYTES = TILE_BYTES(V_ROWS, V_DIM / 2),
    K_BYTES = TILE_BYTES(V_KEYS, V_DIM / 2),
    V_BUFFER_BYTES = V_BYTES + (V_LINEAR ? COUNTING_BYTES : 0),
    BUFFER_BYTES = (V_SHARED_KB - 1) * 1024 - MAX_DEPTH * (int)sizeof(job_factors),
    Q_DEPTH = V_DIM <= PANEL_BYTES ? 2 : 1,
    V_DEPTH = V_DIM_V <= 128 ? 4 : 3, /* one each to load, transpose and multiply */
    /* Two blocks of K come next; then staging for the output, and more blocks of K. */
    SPARE_BYTES = BUFFER_BYTES - Q_DEPTH * Q_BYTES - V_DEPTH * V_BUFFER_BYTES - 2 * K_BYTES,
    STAGING_FIT = SPARE_BYTES / TILE_BYTES(V_ROWS, 64),
    STAGED_PANELS = STAGING_FIT * 64 < V_DIM_V ? STAGING_FIT : V_DIM_V / 64,
    K_FIT = 2 + (SPARE_BYTES - STAGED_PANELS * TILE_BYTES(V_ROWS, 64)) / K_BYTES,
    K_DEPTH = K_FIT < MAX_DEPTH ? K_FIT : MAX_DEPTH,

    TAKES_TURNS = !V_LINEAR, /* which keep the groups' exponentials apart */
    LEAST_OPEN_BLOCKS = 8
};

typedef struct {
    uint8_t q[Q_DEPTH][Q_BYTES], k[K_DEPTH][K_BYTES], v[V_DEPTH][V_BUFFER_BYTES];
    uint8_t staging[CONSUMER_WARPS][STAGED_PANELS * STAGED_PANEL_BYTES];
    pipeline control;
    uint64_t turned[V_DEPTH];
    job_factors factors[MAX_DEPTH]; /* one for each place in the ring of jobs */
} shared_state;

static_assert(V_KEYS == PANEL_BYTES, "a panel of V is square");
static_assert(STAGED_PANELS >= 1, "two blocks of K, and some staging");
static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");

INLINE operand_rings find_rings(const shared_state *s) {
    operand_rings rings = {make_ring(&s->control.q, s->q, Q_BYTES, Q_DEPTH),
                           make_ring(&s->control.k, s->k, K_BYTES, K_DEPTH),
                           make_ring(&s->control.v, s->v, V_BUFFER_BYTES, V_DEPTH)};
    return rings;
}

/* ---- Producer ---- */

/* The barrier of a job's first K also tells the consumers that its factors are there. */
INLINE void load_operands(const fv_hopper *p, shared_state *s, operand_rings rings) {
    const fv_attention *a = &p->tiled.problem;
    key_source k = {&p->k, a->kv_seqs.k_pages, make_layout(0, V_KEYS, V_DIM, 1)};
    key_source v = {&p->v, a->kv_seqs.v_pages, make_layout(0, V_KEYS, V_DIM_V, 1)};
    job_reader reader = read_jobs(&s->control.board);
    for (; open_job(&reader); close_job(&reader)) {
        job_loads loads = begin_loads(p, &reader, true);
        const fv_tile *tile = &loads.job->tile;
        gather_factors(&s->factors[ring_stage(&reader.ring)], &p->tiled, loads.job, loads.live);
        box_window k_window = no_boxes(), v_window = no_boxes();
        while (reader.visit) {
            block_load block = next_load(&reader, &loads);
            load_keys(p, tile, &rings.k, k, &k_window, block.first_key, block.live, loads.policy);
            if (is_transposed(&a->v))
                load_channel_rows(p, tile, &rings.v, block.first_key, block.live, loads.policy);
            else
                load_keys(p, tile, &rings.v, v, &v_window, block.first_key, block.live, loads.policy);
        }
    }
}

INLINE void produce_bytes(const fv_hopper *p, shared_state *s, int32_t warp) {
    operand_rings rings = find_rings(s);
    if (warp == 0)
        run_scheduler(p, &s->control.board, rings.q, make_layout(0, V_ROWS, V_DIM, 1),
                      make_layout(0, V_ROWS, 0, 1));
    if (warp == 1) load_operands(p, s, rings);
    if (warp >= 2) run_transposer(&p->tiled.problem, &s->control.board, rings.v, s->turned, warp - 2);
}

/* ---- Consumer ---- */

/* The registers of a product. Integers are converted in place. */
typedef union {
    float real[V_KEYS / 2 + 4];
    int32_t whole[V_KEYS / 2];
} product;

enum { COUNTS = V_KEYS / 2 }; /* the first of the four registers for the counting channels */

typedef struct {
    float out[V_DIM_V / 2];
    softmax_rows rows;
    score_rules rules;

    /* The current block. */
    const block_factors *factors;
    block_levels levels;
    uint32_t weights[4 * SLICES];

    const fv_tiled *t;
    const shared_state *s;
    job_reader reader;
    operand_rings rings;
    int32_t group, warp_row;
} consumer;

INLINE const job_factors *current_factors(const consumer *c) {
    return &c->s->factors[ring_stage(&c->reader.ring)];
}

/* Once a product is complete, gives its `count` registers from `first` as floats. */
INLINE float *finish_product(product *x, int first, int count, bool integer) {
    if (integer) {
        pin_ints(x->whole + first, count);
        FOR_UNROLLED (i, count) x->real[first + i] = (float)x->whole[first + i];
    } else {
        pin_floats(x->real + first, count);
    }
    return x->real + first;
}

INLINE void issue_scores(consumer *c, product *scores) {
    uint32_t q = ring_buffer(&c->rings.q) + (uint32_t)c->group * 64 * PANEL_BYTES;
    uint32_t k = ring_buffer(&c->rings.k);
    forget_floats(scores->real, V_KEYS / 2);
    wgmma_fence();
    FOR_UNROLLED (i, V_DIM / 32) {
        uint64_t left = channel_slice(q, V_ROWS, i), right = channel_slice(k, V_KEYS, i);
        if (INTEGER_SCORES)
            WGMMA_SS_I8(V_KEYS, scores->whole, left, right, i > 0);
        else
            WGMMA_SS(V_KEYS, V_Q_TYPE, scores->real, left, right, i > 0, 0);
    }
    wgmma_commit();
    if (TAKES_TURNS) pass_turn(c->group);
}

/* The factors of Q and K stay in the units, unless scores are modified or the unit is not safe: 0 or NaN
 * would make NaN of a hidden key's -inf. `known_safe` is a constant. */
INLINE void apply_factors(consumer *c, float *scores, float factor[SPANS][2], bool known_safe) {
    bool all_safe = true;
    FOR_UNROLLED (s, SPANS)
        FOR_UNROLLED (r, 2) {
            float unit = factor[s][r] * c->t->problem.scale;
            bool safe = known_safe || unit_is_safe(unit);
            c->levels.unit[r][s] = V_SCORED ? c->rules.unit : safe ? unit : 1;
            if (!V_SCORED) factor[s][r] = safe ? 1 : unit;
            all_safe &= safe;
        }
    if (V_SCORED || (!known_safe && RARELY(any_lane(!all_safe)))) {
        FOR_UNROLLED (s, SPANS) scale_rows(scores + s * SPAN_SCORES, V_SCALE_KEYS, factor[s]);
    }
}

/* Waits for a block's Q K, and turns it into weights. */
INLINE void weigh_block(consumer *c, product *products, key_block block, bool known_safe) {
    c->factors = &current_factors(c)->blocks[(uint32_t)block.first_key / V_KEYS % 32];
    float factor[SPANS][2], sum[2];
    FOR_UNROLLED (s, SPANS)
        FOR_UNROLLED (r, 2) factor[s][r] = current_factors(c)->q[lane_row(c->warp_row, r)] * c->factors->k[s];
    WGMMA_WAIT(0);
    float *scores = finish_product(products, 0, V_KEYS / 2, INTEGER_SCORES);
    if (!INTEGER_SCORES && needs_exact_scores(&c->t->problem, block.is_edge))
        find_exact_scores(scores, ring_buffer(&c->rings.q), ring_buffer(&c->rings.k), c->warp_row);
    release(&c->rings.k);
    apply_factors(c, scores, factor, known_safe);
    block.is_edge = block.is_edge && any_lane(~(block.visible.row[0] & block.visible.row[1]));
    make_scores(scores, MODIFIED_KEYS, block, &c->rules, c->t, &current_job(&c->reader)->tile, c->warp_row);
    find_levels(&c->levels, &c->rows, scores, c->factors, c->out);
    FOR_UNROLLED (i, SLICES) weigh_slice(c->weights, sum, scores, &c->levels, c->factors, i);
    FOR_UNROLLED (r, V_LINEAR ? 0 : 2)
        c->rows.sum[r] = fmaf(sum[r], block_weight(&c->levels, r), c->rows.sum[r]);
}

INLINE void await_values(const consumer *c) {
    barrier_wait(turned_barrier(c->s->turned, &c->rings.v), ring_phase(&c->rings.v));
}

INLINE void issue_values(consumer *c, product *sums, int part) {
    uint32_t v = ring_buffer(&c->rings.v) + (uint32_t)part * V_PANEL_BYTES;
    bool counts = V_LINEAR && part == PARTS - 1;
    forget_floats(sums->real, PART / 2);
    if (counts) forget_floats(sums->real + COUNTS, 4);
    pin_words(c->weights, 4 * SLICES);
    wgmma_fence();
    FOR_UNROLLED (i, SLICES) {
        const uint32_t *left = c->weights + 4 * i;
        uint64_t right = channel_slice(v, PART, i);
        if (INTEGER_VALUES)
            WGMMA_RS_U8(PART, sums->whole, left, right, i > 0);
        else if (counts && PART == 128)
            WGMMA_RS_MIXED(136, FOVEA_E4M3, V_V_TYPE, sums->real, left, right, i > 0);
        else
            WGMMA_RS_MIXED(PART, FOVEA_E4M3, V_V_TYPE, sums->real, left, right, i > 0);
    }
    FOR_UNROLLED (i, counts && PART < 128 ? SLICES : 0) /* a narrow V leaves a gap before them */
        WGMMA_RS_MIXED(8, FOVEA_E4M3, V_V_TYPE, sums->real + COUNTS, c->weights + 4 * i,
                       channel_slice(v + V_BYTES, 8, i), i > 0);
    wgmma_commit();
}

INLINE void add_values(consumer *c, bool awaits_keys) {
    product sums;
    float weight[2], factor[2];
    if (TAKES_TURNS) take_turn(c->group);
    FOR_UNROLLED (part, PARTS) {
        issue_values(c, &sums, part);
        if (part == 0) {
            FOR_UNROLLED (r, 2) weight[r] = block_weight(&c->levels, r);
            FOR_UNROLLED (r, 2) factor[r] = weight[r] * c->factors->v;
            if (awaits_keys) await_full(&c->rings.k);
        }
        WGMMA_WAIT(0);
        pin_words(c->weights, 4 * SLICES);
        if (part == PARTS - 1) release(&c->rings.v);
        const float *values = finish_product(&sums, 0, PART / 2, INTEGER_VALUES);
        float *out = c->out + part * PART / 2;
        FOR_UNROLLED (i, PART / 2) out[i] = fmaf(values[i], factor[row_of(i)], out[i]);
    }
    if (!V_LINEAR) return;
    const float *counts = finish_product(&sums, COUNTS, 4, false);
    FOR_UNROLLED (r, 2) c->rows.sum[r] = fmaf(counts[2 * r], weight[r], c->rows.sum[r]);
}

/* The job's next block, of any kind. Like the other steps, it starts and ends within a turn, and with the
 * next K loaded. */
INLINE void run_block(consumer *c) {
    product scores;
    issue_scores(c, &scores);
    weigh_block(c, &scores, take_block(&c->reader, c->t, c->warp_row, V_KEYS), false);
    bool more = tile_has_blocks(&c->reader);
    if (!more) release(&c->rings.q);
    await_values(c);
    add_values(c, more);
}

/* Under causality the first rows of a tall tile end a block before its last ones, and a sequence's last tile
 * may have whole groups without a row. */
INLINE void pass_hidden_blocks(consumer *c) {
    NO_UNROLL for (int32_t left = take_hidden_blocks(&c->reader, &c->t->tiling, 64 * c->group); left;
                   left--) {
        if (TAKES_TURNS) pass_turn(c->group);
        release(&c->rings.k);
        await_values(c);
        if (TAKES_TURNS) take_turn(c->group);
        release(&c->rings.v);
        await_full(&c->rings.k);
    }
}

/* Blocks that need no test, short of the job's last. A step is a chain of latencies, so here its operands
 * are awaited while a product runs. For a few blocks, fetching the loop's code costs more than it saves. */
INLINE void run_open_blocks(consumer *c) {
    uint32_t all = c->reader.visit, open = 0;
    if (count_bits(all) > LEAST_OPEN_BLOCKS && all_lanes(current_factors(c)->are_safe))
        open = take_open_blocks(&c->reader) & (all - 1);
    c->reader.visit = all ^ open;
    NO_UNROLL while (open) {
        key_block block = {take_last(&open) * V_KEYS, false, {{0, 0}}}; /* its place in the job is enough */
        product scores;
        issue_scores(c, &scores);
        if (!TAKES_TURNS) await_values(c);
        weigh_block(c, &scores, block, true);
        if (TAKES_TURNS)
            await_values(c); /* its loop stops ptxas from taking the turn before the exponentials */
        add_values(c, true);
    }
}

INLINE void run_blocks(consumer *c) {
    float aside[ASIDE_FLOATS(V_DIM_V)];
    await_full(&c->rings.q);
    await_full(&c->rings.k);
    if (TAKES_TURNS) take_turn(c->group);
    do {
        pass_hidden_blocks(c);
        do {
            if (!V_SCORED) run_open_blocks(c);
            run_block(c);
        } while (c->reader.visit);
    } while (continue_sums(&c->reader, aside, &c->rows, c->out, NULL, V_DIM_V, LOG2_E));
    if (TAKES_TURNS) pass_turn(c->group);
}

INLINE void run_tile(consumer *c, const fv_hopper *p) {
    c->rules = find_rules(c->t, &current_job(&c->reader)->tile, c->warp_row);
    c->rows = empty_rows();
    FOR_UNROLLED (i, V_DIM_V / 2) c->out[i] = 0;
    run_blocks(c);

    const fv_tile *tile = &current_job(&c->reader)->tile;
    row_targets to = finish_tile(c->t, tile, c->warp_row, &c->rows, 1);
    store_tile(p, tile, c->warp_row, &to, c->out, FOVEA_BF16, shared_address(c->s->staging[c->warp_row / 16]),
               STAGED_PANELS);
    close_job(&c->reader);
}

INLINE void consume(const fv_hopper *p, const shared_state *s, int32_t warp) {
    consumer state, *c = &state;
    c->t = &p->tiled;
    c->s = s;
    c->reader = read_jobs(&s->control.board);
    c->rings = find_rings(s);
    c->group = warp / 4;
    c->warp_row = 16 * warp;
    if (!open_job(&c->reader)) return;
    if (TAKES_TURNS) start_turns(c->group);
    do run_tile(c, p);
    while (open_job(&c->reader));
    if (TAKES_TURNS) end_turns(c->group);
    tma_store_wait_read();
}

KERNEL(fv_hopper, p) {
    shared_state *s = (shared_state *)shared_memory();
    if (thread_index() == 0) {
        init_pipeline(p, &s->control, CONSUMER_WARPS, CONSUMER_WARPS, CONSUMER_WARPS,
                      CONSUMER_WARPS + 1 + TRANSPOSING_WARPS);
        FOR_UNROLLED (i, V_DEPTH) barrier_init(shared_address(&s->turned[i]), TRANSPOSING_WARPS);
    }
    if (V_LINEAR && thread_index() < V_DEPTH * COUNTING_BYTES / 16) {
        int32_t at = 16 * thread_index();
        store_shared_128(shared_address(&s->v[at / COUNTING_BYTES][V_BYTES + at % COUNTING_BYTES]), QUARTERS,
                         QUARTERS, QUARTERS, QUARTERS);
    }
    int32_t warp = start_pipeline(&p->tiled, &s->control, find_rings(s).q);
    if (warp < 4) {
        LOWER_REGISTERS(PRODUCER_REGISTERS);
        produce_bytes(p, s, warp);
    } else {
        RAISE_REGISTERS(CONSUMER_REGISTERS);
        consume(p, s, warp - 4);
    }
}
