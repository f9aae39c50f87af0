/* Writes the schedule of each of the backward pass's walks, when the lengths are in device memory: one thread
 * block for each. Among every V_THREADS sequences, the longest go first. */
#include "cuda/kernels/kernel.h"

#include "cuda/shared/backward.h"

typedef struct {
    int32_t tiles[V_THREADS], sorted_tiles[V_THREADS];
    int32_t overlaps;
} shared_state;

static_assert(sizeof(shared_state) <= V_SHARED_KB * 1024, "the row's shared memory");

INLINE bool goes_backward(const fv_sequences *seqs, int32_t index) {
    return seqs->offsets && seqs->offsets[index + 1] < seqs->offsets[index];
}

/* Wrong offsets could give two sequences the same fv_query_block, whose tiles would then wait for ever. */
INLINE bool sequences_overlap(const fv_attention *a, shared_state *s) {
    if (thread_index() == 0) s->overlaps = false;
    sync_block();
    NO_UNROLL for (int32_t i = thread_index(); i < a->batch;
                   i += V_THREADS) if (goes_backward(&a->q_seqs, i) || goes_backward(&a->kv_seqs, i))
        s->overlaps = true;
    sync_block();
    return s->overlaps;
}

/* Orders the `count` sequences from `first`, given this thread's tiles. Returns their items. */
INLINE int32_t order_sequences(const fv_walk *walk, shared_state *s, int32_t first, int32_t count,
                               int32_t tiles, int32_t items_before) {
    int32_t me = thread_index(), place = 0, up_to_mine = 0, all = 0;
    s->tiles[me] = tiles;
    sync_block();
    for (int32_t i = 0; i < count; i++) place += s->tiles[i] + (i < me) > tiles;
    if (me < count) s->sorted_tiles[place] = tiles;
    sync_block();
    for (int32_t i = 0; i < count; i++) {
        all += s->sorted_tiles[i & -walk->bundle];
        if (i == place) up_to_mine = all;
    }
    if (me < count) {
        fv_scheduled entry = {first + me, s->sorted_tiles[place & -walk->bundle],
                              items_before + up_to_mine * walk->runs};
        walk->schedule[first + place] = entry;
    }
    return all * walk->runs;
}

KERNEL(fv_backward_tiled, t) {
    follow_earlier_kernels();
    const fv_attention *a = &t->problem.forward;
    const fv_walk *walk = &t->walks[block_index()];
    const fv_sequences *seqs = block_index() == KEY_TILES ? &a->kv_seqs : &a->q_seqs;
    if (!walk->schedule) return;
    shared_state *s = (shared_state *)shared_memory();
    bool overlap = sequences_overlap(a, s);
    NO_UNROLL for (int32_t first = 0, items = 0; first < a->batch; first += V_THREADS) {
        int32_t count = min_i32(a->batch - first, V_THREADS);
        int32_t length =
            thread_index() < count && !overlap ? find_span(seqs, first + thread_index()).length : 0;
        items += order_sequences(walk, s, first, count, ceil_div(length, walk->tile_tokens), items);
    }
}
