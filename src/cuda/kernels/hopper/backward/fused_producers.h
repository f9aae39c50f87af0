/* The shared memory of fused.c, and the threads that feed its consumers and carry away their dQ. */
#ifndef FOVEA_CUDA_KERNELS_HOPPER_BACKWARD_FUSED_PRODUCERS_H
#define FOVEA_CUDA_KERNELS_HOPPER_BACKWARD_FUSED_PRODUCERS_H

#include "cuda/kernels/hopper/backward/groups.h"
#include "ptx/counter.h"

enum {
    /* K, V, P and dS all fit in registers, so that a step needs one turn on the tensor cores and not two. */
    ONE_TURN = V_DIM <= 64 && !V_SCORED,
    DS_BUFFERS = ONE_TURN ? 4 : 2,
    DS_BYTES = V_KEYS * PANEL_BYTES,
    DQ_BYTES = V_ROWS * V_DIM * 4,
    STAGES = 3,
    BUFFERS = STAGES + 1
};

typedef struct {
    uint8_t buffers[BUFFERS][K_BYTES]; /* see pool */
    uint8_t v[V_BYTES];
    uint8_t ds[DS_BUFFERS][DS_BYTES]; /* with keys as rows */
    uint8_t dq[DQ_BYTES];             /* one step's on its way out, in a quarter for each warp */
    /* For even steps and for odd ones. Three would not fit; two do, because the consumers have read a step's
     * before they release the buffer of the step before. */
    block_header headers[2];
    step_board board;
    ring_barriers operands; /* `full` for each stage, and `empty` for each buffer */
    uint64_t v_full, v_empty;
    /* For even steps and for odd ones: `dq` is free, holds the sum so far, and holds this step's result. */
    uint64_t dq_free[2], dq_fetched[2], dq_full[2];
} shared_state;

static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");
static_assert(V_ROWS == GROUP_ROWS && V_KEYS == 2 * GROUP_ROWS, "a warpgroup for each half of the keys");
static_assert(Q_BYTES + D_OUT_BYTES == K_BYTES && V_DIM == V_DIM_V, "a buffer holds either");

INLINE void init_barriers(const shared_state *s) {
    init_ring(&s->board.barriers, 1, 2); /* the loader and one adder read a step */
    init_ring(&s->operands, 1, CONSUMER_WARPS);
    barrier_init(AT(v_full), 1);
    barrier_init(AT(v_empty), CONSUMER_WARPS);
    FOR_UNROLLED (i, 2) {
        barrier_init(AT(dq_free) + 8 * i, 1);
        barrier_init(AT(dq_fetched) + 8 * i, 1);
        barrier_init(AT(dq_full) + 8 * i, CONSUMER_WARPS / 2);
    }
}

/* One buffer holds K, and the others take turns to hold a step's Q and d_out. The next K goes to whichever is
 * next in line, so it arrives early without a buffer of its own. */
typedef struct {
    uint32_t k, line[STAGES];
    ring stages; /* only its `full` barriers, which count all that a step loads but V */
} pool;

INLINE pool first_pool(void) {
    pool b = {3, {0, 1, 2}, {AT(operands), 0, 0, STAGES, 0}};
    return b;
}

/* Takes the first buffer in line, and puts `last` at the end. */
INLINE uint32_t rotate(pool *b, uint32_t last) {
    uint32_t first = b->line[0];
    b->line[0] = b->line[1];
    b->line[1] = b->line[2];
    b->line[2] = last;
    return first;
}

INLINE uint32_t buffer_address(uint32_t buffer) {
    return AT(buffers) + buffer * K_BYTES;
}

INLINE uint32_t buffer_barrier(uint32_t buffer) {
    return AT(operands.empty) + 8 * buffer;
}

INLINE uint32_t header_address(uint32_t number) {
    return AT(headers) + number % 2 * (uint32_t)sizeof(block_header);
}

/* Returns once the dQ of the step before `number` has left shared memory. */
INLINE void await_dq_free(uint32_t number) {
    barrier_wait(AT(dq_free) + number % 2 * 8, (number - 1) / 2 % 2);
}

/* ---- The loader ---- */

/* `phases` has a bit for each buffer. */
INLINE uint32_t acquire(uint32_t buffer, uint32_t *phases) {
    barrier_wait(buffer_barrier(buffer), *phases >> buffer & 1);
    *phases ^= 1u << buffer;
    return buffer_address(buffer);
}

INLINE void run_loader(const fv_hopper_backward *p, const step_board *board) {
    const fv_attention *a = &p->tiled.problem.forward;
    pool b = first_pool();
    uint32_t phases = ~(1u << b.k), v_phase = 1; /* the first step releases that buffer, like any old K */
    for (ring steps = step_ring(board);; advance(&steps), advance(&b.stages)) {
        step s = await_step(board, &steps);
        const backward_tile *tile = tile_of(board, s.flags);
        uint32_t full = full_barrier(&b.stages);
        if (s.flags & STEP_OPENS) {
            b.k = rotate(&b, b.k);
            uint32_t to = acquire(b.k, &phases);
            if (s.flags & STEP_ENDS_WORK) break;
            load_keys(to, full, a, &p->k, V_DIM, tile, tile->first, EVICT_FIRST);
        }
        uint32_t to = acquire(rotate(&b, b.line[0]), &phases);
        uint64_t policy = s.flags & STEP_ENDS_DQ ? EVICT_FIRST : EVICT_NORMAL;
        barrier_expect(full, (s.flags & STEP_OPENS ? 2 : 1) * K_BYTES + header_bytes(a));
        load_queries(to, full, &p->q, V_DIM, tile, s.first, s.head, policy);
        load_queries(to + Q_BYTES, full, &p->d_out, V_DIM_V, tile, s.first, s.head, policy);
        load_header(header_address(steps.step), full, &p->tiled, tile, s.first, s.head);
        barrier_arrive(empty_barrier(&steps));
        if (s.flags & STEP_OPENS) {
            barrier_wait(AT(v_empty), v_phase);
            v_phase ^= 1;
            barrier_expect(AT(v_full), V_BYTES);
            load_keys(AT(v), AT(v_full), a, &p->v, V_DIM_V, tile, tile->first, EVICT_FIRST);
        }
    }
    barrier_arrive(full_barrier(&b.stages));
}

/* ---- The adders: one for the even steps, and one for the odd ones ----
 *
 * The first tile to reach a block stores its dQ, and the others add theirs in turn, except the last. That one
 * fetches the sum for its consumers to finish. So nothing needs clearing before or converting after. */

INLINE void store_dq(const fv_map *map, box_corner at) {
    NO_UNROLL for (int32_t warp = 0; warp < 4; warp++) FOR_UNROLLED (i, Q_BYTES / GROUP_PANEL_BYTES)
        tma_store_5d(AT(dq) + (uint32_t)(warp * DQ_BYTES / 4 + i * WARP_PANEL_BYTES), &map->map, 64 * i,
                     at.head, at.row + 16 * warp, at.offset, at.lap, EVICT_FIRST);
}

INLINE void run_adder(const fv_hopper_backward *p, const step_board *board, uint32_t parity) {
    const fv_backward_tiled *t = &p->tiled;
    ring steps = step_ring(board);
    for (steps.step = parity;; steps.step += 2) {
        step s = await_step(board, &steps);
        if (s.flags & STEP_ENDS_WORK) return;
        const backward_tile *tile = tile_of(board, s.flags);
        int32_t block =
            (int32_t)(block_of_query(t, tile->sequence, tile->index, s.head, s.first) - t->blocks);
        box_corner corner = corner_in_span(&p->dq, tile->sequence.q, s.first, s.head);
        barrier_arrive(empty_barrier(&steps));

        float *sum = t->dq_sums ? t->dq_sums + (int64_t)block * V_ROWS * V_DIM : NULL;
        bool passes_on = sum && !(s.flags & STEP_ENDS_DQ);
        if (s.rank) {
            await_counter(&t->blocks[block].added, (uint32_t)s.rank);
            fence_global_proxy();
        }
        if (s.rank && !passes_on) {
            await_dq_free(steps.step);
            barrier_expect(AT(dq_fetched) + 8 * parity, DQ_BYTES);
            bulk_load(AT(dq), sum, DQ_BYTES, AT(dq_fetched) + 8 * parity, EVICT_FIRST);
        }
        barrier_wait(AT(dq_full) + 8 * parity, steps.step / 2 % 2);
        if (s.flags & STEP_STAGES_DQ) store_dq(&p->dq, corner);
        if (passes_on && s.rank) bulk_add(sum, AT(dq), DQ_BYTES);
        if (passes_on && !s.rank) bulk_store(sum, AT(dq), DQ_BYTES);
        tma_store_commit();
        tma_store_wait_read();
        barrier_arrive(AT(dq_free) + 8 * (parity ^ 1));
        if (passes_on) {
            tma_store_wait_written();
            fence_global_proxy();
            raise_counter(&t->blocks[block].added);
        }
    }
}

#endif
