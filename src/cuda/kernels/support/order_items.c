/* Runs after the schedule kernel when block lists have counts, as one thread block. A tile with a long list
 * that is claimed late leaves all other workers waiting at the end, so such items are moved to the front of
 * the last ORDERED_ITEMS. The others keep their order, which keeps few heads' keys in L2 at a time. */
#include "cuda/kernels/kernel.h"

#include "core/rules/mask.h"
#include "cuda/tile/key_blocks.h"

enum {
    WARPS = V_THREADS / 32,
    LONG_FACTOR = 2 /* a long list has more than this many times the mean count */
};

typedef struct {
    float counts[WARPS];
    int32_t short_items[WARPS];
    int32_t long_items;
} shared_state;

static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");

/* As find_sequence_work, but each thread asks about another item. */
INLINE const fv_sequence_work *work_of_item(const fv_tiled *t, int32_t number) {
    int32_t first = 0, last = t->problem.batch - 1;
    while (first < last) {
        int32_t middle = (first + last) / 2;
        if (t->schedule[middle].end_item <= number)
            first = middle + 1;
        else
            last = middle;
    }
    return &t->schedule[first];
}

INLINE float count_of_item(const fv_tiled *t, int32_t number) {
    fv_sequence_work work = t->schedule ? *work_of_item(t, number) : t->uniform;
    fv_item item = find_item(t, &work, t->schedule ? 1 : t->problem.batch, number);
    fv_tile tile = make_tile(&t->problem, &t->tiling, t->tiling.keys, item);
    return (float)list_of_tile(&t->problem, &tile).count;
}

/* Of a sample, an item for each thread. */
INLINE float mean_count(const fv_tiled *t, shared_state *s, int32_t first, int32_t items) {
    float own = count_of_item(t, first + thread_index() * items / V_THREADS), sum = 0;
    FOR_UNROLLED (i, 5) own += shuffle_xor_float(own, 1 << i);
    if (lane_index() == 0) s->counts[thread_index() / 32] = own;
    sync_block();
    FOR_UNROLLED (i, WARPS) sum += s->counts[i];
    return sum / V_THREADS;
}

/* The long items fill the order from its start, and the short ones from its end. */
KERNEL(fv_tiled, t) {
    follow_earlier_kernels();
    shared_state *s = (shared_state *)shared_memory();
    int32_t first = first_ordered_item(t), items = t->claims->items - first, end = items;
    if (items == 0) return;
    if (thread_index() == 0) s->long_items = 0;
    float most = LONG_FACTOR * mean_count(t, s, first, items);
    NO_UNROLL for (int32_t last = items - 1; last >= 0; last -= V_THREADS) {
        int32_t own = last - thread_index();
        bool is_long = own >= 0 && count_of_item(t, first + own) > most, is_short = own >= 0 && !is_long;
        uint32_t short_lanes = ballot(is_short);
        if (lane_index() == 0) s->short_items[thread_index() / 32] = count_bits(short_lanes);
        sync_block();
        int32_t place = end - 1 - count_bits(short_lanes & low_bits(lane_index()));
        FOR_UNROLLED (i, WARPS) {
            if (i < thread_index() / 32) place -= s->short_items[i];
            end -= s->short_items[i];
        }
        if (is_long) place = atomic_increment(&s->long_items);
        if (own >= 0) t->item_order[place] = first + own;
        sync_block();
    }
}
