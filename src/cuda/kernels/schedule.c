/* Runs ahead of a matrix kernel, as one block: resets its claims and, when the lengths are in device
 * memory, turns them into entries (cuda/schedule.h). */
#include "cuda/kernels/kernel.h"

#include "cuda/params.h"

/* What a sequence adds to the running totals, and the blocks in its longest item. */
typedef struct {
    int64_t rows, partials;
    int32_t items, steps;
} demand;

/* Blocks of keys that the batch visits: all, and those of decoding sequences. */
typedef struct {
    float all, decoding;
} step_counts;

typedef struct {
    demand demands[V_THREADS];
    step_counts warp_steps[V_THREADS / 32];
} shared_state;

static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");

/* Summed in a fixed order, so that the same lengths always give the same splits. */
INLINE step_counts count_steps(const fv_tiled *t, shared_state *s) {
    const fv_attention *a = &t->problem;
    step_counts own = {0, 0}, sum = {0, 0};
    for (int32_t i = thread_index(); i < a->batch; i += V_THREADS) {
        fv_sequence sequence = find_sequence(a, i);
        float steps = sequence.q.length ? sequence_steps(a, &t->tiling, sequence) : 0;
        own.all += steps;
        if (reads_keys_once(&t->tiling, sequence)) own.decoding += steps;
    }
    FOR_UNROLLED (i, 5) {
        own.all += shuffle_xor_float(own.all, 1 << i);
        own.decoding += shuffle_xor_float(own.decoding, 1 << i);
    }
    if (lane_index() == 0) s->warp_steps[thread_index() / 32] = own;
    sync_block();
    FOR_UNROLLED (i, V_THREADS / 32)
        sum.all += s->warp_steps[i].all, sum.decoding += s->warp_steps[i].decoding;
    return sum;
}

/* Slots are shared out as the work is, unless nearly all of it is of one kind. */
INLINE int32_t count_front_slots(int32_t slots, step_counts steps) {
    bool mixed = steps.decoding > 0.1f * steps.all && steps.decoding < 0.9f * steps.all;
    return mixed ? slots - (int32_t)((float)slots * steps.decoding / steps.all) : slots;
}

typedef struct {
    int64_t items, rows, partials;
} totals;

INLINE void add_demand(totals *sum, demand d) {
    sum->items += d.items, sum->rows += d.rows, sum->partials += d.partials;
}

/* Writes the entries of `count` sequences from `first`, longest items first, a thread for each. */
INLINE void schedule_sequences(const fv_tiled *t, shared_state *s, int32_t first, int32_t count, float steps,
                               totals *sum) {
    const fv_attention *a = &t->problem;
    int32_t me = thread_index(), index = first + min_i32(me, count - 1);
    fv_entry entry = make_entry(a, &t->tiling, find_sequence(a, index), index, steps);
    demand mine = {entry.end_row, entry.end_row * entry.splits, entry.end_item, 0};
    if (mine.items) mine.steps = min_i32(longest_tile(a, &t->tiling, entry.sequence), entry.split_blocks);
    s->demands[me] = mine;
    sync_block();

    if (me < count) { /* only the last round has idle threads, and nothing uses their totals */
        totals before = *sum;
        int32_t rank = 0;
        for (int32_t i = 0; i < count; i++) {
            demand other = s->demands[i];
            add_demand(sum, other);
            if (other.steps > mine.steps || (other.steps == mine.steps && i < me))
                add_demand(&before, other), rank++;
        }
        /* Only wrong offsets, which make sequences overlap, can reach these limits. */
        entry.first_item = (int32_t)min_i64(before.items, MAX_EXTENT);
        entry.end_item = (int32_t)min_i64(before.items + mine.items, MAX_EXTENT);
        entry.first_partial = min_i64(before.partials, t->partial_rows - mine.partials);
        entry.end_row += before.rows;
        t->entries[first + rank] = entry;
    }
    sync_block();
}

KERNEL(fv_tiled, t) {
    release_later_kernels(); /* at once, so that the matrix kernel is ready to start when this one ends */
    await_earlier_kernels();
    fv_claims claims = {0, t->uniform.end_item, t->tiling.slots};
    if (t->entries) {
        shared_state *s = (shared_state *)shared_memory();
        step_counts steps = count_steps(t, s);
        totals sum = {0, 0, 0};
        for (int32_t first = 0; first < t->problem.batch; first += V_THREADS)
            schedule_sequences(t, s, first, min_i32(t->problem.batch - first, V_THREADS), steps.all, &sum);
        claims.items = (int32_t)min_i64(sum.items, MAX_EXTENT);
        claims.front_slots = count_front_slots(t->tiling.slots, steps);
    }
    if (thread_index() == 0) *t->claims = claims;
}
