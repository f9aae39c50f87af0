/* Runs ahead of a matrix kernel, as one block: resets its claims and, when the lengths are in device
 * memory, writes each sequence's fv_sequence_work. The whole GPU waits for it, and its time is that of
 * one thread's instructions, so nothing is worked out twice. */
#include "cuda/kernels/kernel.h"

#include "cuda/shared/splits.h"

/* What sequences take up of the items, of the rows to be combined, and of the partial results. */
typedef struct {
    int32_t items, rows, partials;
} demand;

/* Blocks of keys that some sequences visit: all, and those of decoding ones. */
typedef struct {
    float all, decoding;
} step_counts;

enum { WARPS = V_THREADS / 32 };

typedef struct {
    uint32_t priorities[V_THREADS];
    demand demands[V_THREADS], warp_demands[WARPS];
    step_counts warp_steps[WARPS];
} shared_state;

static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");

/* ---- The batch as a whole ---- */

/* A thread takes every V_THREADS-th sequence. Past the last, it finds one without queries. */
INLINE fv_estimate estimate_sequence(const fv_tiled *t, int32_t index) {
    fv_sequence sequence = find_sequence(&t->problem, min_i32(index, t->problem.batch - 1));
    if (index >= t->problem.batch) sequence.q.length = 0;
    return estimate_steps(&t->problem, &t->tiling, sequence);
}

/* Of the sequences that have a tile of at least `least` blocks; `estimate` is the thread's first. Summed in a
 * fixed order, so that the same lengths always give the same splits. */
INLINE step_counts count_steps(const fv_tiled *t, shared_state *s, fv_estimate estimate, float least) {
    step_counts own = {0, 0}, sum = {0, 0};
    NO_UNROLL for (int32_t next = V_THREADS;; next += V_THREADS) {
        float steps = (float)estimate.longest >= least ? estimate.steps : 0;
        own.all += steps;
        if (reads_keys_once(&t->tiling, estimate.sequence)) own.decoding += steps;
        if (!RARELY(next < t->problem.batch)) break;
        estimate = estimate_sequence(t, next + thread_index());
    }
    FOR_UNROLLED (i, 5) {
        own.all += shuffle_xor_float(own.all, 1 << i);
        own.decoding += shuffle_xor_float(own.decoding, 1 << i);
    }
    sync_block();
    if (lane_index() == 0) s->warp_steps[thread_index() / 32] = own;
    sync_block();
    FOR_UNROLLED (i, WARPS) {
        sum.all += s->warp_steps[i].all;
        sum.decoding += s->warp_steps[i].decoding;
    }
    return sum;
}

/* A batch is mixed while decoding is between these fractions of its steps, as fitted on the suite's mixed
 * batches on an H100. */
#define LEAST_MIXED 0.1f
#define MOST_MIXED 0.9f

/* In a mixed batch the workers are divided between prefill and decode as the steps are. */
INLINE int32_t count_front_workers(int32_t workers, step_counts steps) {
    bool mixed = steps.decoding > LEAST_MIXED * steps.all && steps.decoding < MOST_MIXED * steps.all;
    return mixed ? workers - (int32_t)((float)workers * steps.decoding / steps.all) : workers;
}

/* ---- The schedule ---- */

/* This thread's place among the first `count`, by falling `steps`. The others keep their own. */
INLINE int32_t find_rank(shared_state *s, int32_t steps, int32_t count) {
    int32_t me = thread_index(), rank = 0;
    uint32_t priority = (uint32_t)min_i32(steps, 1 << 22) * V_THREADS + (uint32_t)(V_THREADS - 1 - me);
    s->priorities[me] = me < count ? priority : 0;
    sync_block();
    if (me >= count) return me;
    NO_UNROLL for (int32_t first = 0; first < count; first += 16) {
        FOR_UNROLLED (i, 16) rank += s->priorities[first + i] > priority;
    }
    return rank;
}

/* Only wrong offsets, which make sequences overlap, can reach the limit. */
INLINE int32_t add_within_limit(int32_t x, int32_t y) {
    return x + min_i32(y, MAX_EXTENT - x);
}

INLINE demand add_demands(demand x, demand y) {
    demand sum = {add_within_limit(x.items, y.items), add_within_limit(x.rows, y.rows),
                  add_within_limit(x.partials, y.partials)};
    return sum;
}

INLINE demand demand_of_lane(demand x, int32_t lane) {
    demand theirs = {shuffle(x.items, lane), shuffle(x.rows, lane), shuffle(x.partials, lane)};
    return theirs;
}

/* The sum over this lane and those before it, of the first `lanes`. */
INLINE demand running_sum(demand x, int lanes) {
    UNROLL for (int distance = 1; distance < lanes; distance *= 2) {
        demand earlier = demand_of_lane(x, lane_index() - distance);
        if (lane_index() >= distance) x = add_demands(x, earlier);
    }
    return x;
}

/* Adds every thread's demand to `sum`, by rank. Returns what it is just after this thread's. */
INLINE demand accumulate(shared_state *s, demand own, int32_t rank, demand *sum) {
    s->demands[rank] = own;
    sync_block();
    demand in_warp = running_sum(s->demands[thread_index()], 32);
    s->demands[thread_index()] = in_warp;
    if (lane_index() == 31) s->warp_demands[thread_index() / 32] = in_warp;
    sync_block();
    demand of_warps = add_demands(*sum, running_sum(s->warp_demands[lane_index() % WARPS], WARPS));
    demand before = demand_of_lane(of_warps, rank / 32 - 1);
    if (rank < 32) before = *sum;
    *sum = demand_of_lane(of_warps, WARPS - 1);
    return add_demands(before, s->demands[rank]);
}

/* Writes the work of V_THREADS sequences from `first`, longest items first. */
INLINE void write_schedule(const fv_tiled *t, shared_state *s, int32_t first, fv_estimate estimate,
                           fv_load load, demand *sum) {
    int32_t count = min_i32(t->problem.batch - first, V_THREADS);
    int32_t splits = estimate.sequence.q.length
                         ? choose_splits(&t->problem, &t->tiling, t->distribution.workers, estimate, load)
                         : 1;
    fv_sequence_work work = make_sequence_work(t, estimate.sequence, first + thread_index(), splits);
    demand own = {work.end_item, (int32_t)work.end_row, (int32_t)work.end_row * work.splits};
    int32_t rank = find_rank(s, own.items ? min_i32(estimate.longest, work.split_blocks) : 0, count);
    demand end = accumulate(s, own, rank, sum);
    work.first_item = end.items - own.items;
    work.end_item = end.items;
    work.first_partial = min_i64(end.partials, t->partial_rows) - own.partials;
    work.end_row = end.rows;
    if (rank < count) t->schedule[first + rank] = work;
}

KERNEL(fv_tiled, t) {
    release_later_kernels(); /* at once, so that the matrix kernel is ready to start when this one ends */
    await_earlier_kernels();
    fv_claims claims = {0, t->uniform.end_item, t->distribution.workers};
    if (t->schedule) {
        shared_state *s = (shared_state *)shared_memory();
        fv_estimate estimate = estimate_sequence(t, thread_index());
        step_counts steps = count_steps(t, s, estimate, 0);
        fv_load load = {steps.all,
                        count_steps(t, s, estimate, steps.all / (float)t->distribution.workers).all};
        demand sum = {0, 0, 0};
        NO_UNROLL for (int32_t first = 0; first < t->problem.batch; first += V_THREADS) {
            if (RARELY(first > 0)) estimate = estimate_sequence(t, first + thread_index());
            write_schedule(t, s, first, estimate, load, &sum);
        }
        claims.items = sum.items;
        claims.front_workers = count_front_workers(t->distribution.workers, steps);
    }
    if (thread_index() == 0) *t->claims = claims;
}
