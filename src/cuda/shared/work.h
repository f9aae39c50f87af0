/* How a batch is cut into work for the forward kernels, and in which order the work is handed out.
 *
 * An item is a tile, or one split of its keys. A worker is a thread block of the persistent grid, which
 * takes one item after another. An fv_sequence_work describes the items of one sequence. When the host
 * knows the lengths it computes a single one for the whole batch; otherwise the schedule kernel computes
 * one for each sequence. A batch that only decodes needs neither: see tile/stream_k.h. */
#ifndef FOVEA_CUDA_SHARED_WORK_H
#define FOVEA_CUDA_SHARED_WORK_H

#include "cuda/shared/params.h"

typedef struct {
    fv_sequence sequence;
    int32_t index;
    int32_t head_tile, rank; /* rank 0 has the last queries */
    fv_interval split;       /* the blocks that it may visit */
    int64_t partial;
} fv_item;

/* An item, in queries, heads and the blocks that they see. */
typedef struct {
    fv_sequence sequence;
    int32_t index;
    int32_t query, queries; /* the first and the count; no queries means no more work */
    int32_t head, heads;
    int32_t kv_head;
    fv_interval blocks;
    int64_t partial; /* where its partial results are counted from; -1 to write `out` */
} fv_tile;

/* For a divisor that is usually 1: a division takes a GPU's thread as long as thirty other instructions. */
INLINE uint32_t quotient(uint32_t x, uint32_t divisor) {
    return RARELY(divisor != 1) ? x / divisor : x;
}

INLINE bool has_partials(const fv_tiled *t, const fv_sequence_work *work) {
    return work->splits > 1 || t->epilogue.via_partials;
}

/* Item `number` of `work`, which stands for `count` sequences of equal lengths.
 *
 * A head run is one sequence's tiles of the same heads. Most runs are handed out one after the other,
 * which keeps few keys in L2 at a time and mixes short tiles, bound by memory, with long ones. The
 * last few are interleaved, longest tile first, so that all workers finish together. Or a run's tiles
 * are paired from both ends, which under causality makes equal work that needs no claims. */
INLINE fv_item find_item(const fv_tiled *t, const fv_sequence_work *work, int32_t count, int32_t number) {
    const fv_attention *a = &t->problem;
    uint32_t length = (uint32_t)work->sequence.q.length, splits = (uint32_t)work->splits;
    uint32_t run_items = (uint32_t)work->run_items;
    uint32_t sequence_runs = (uint32_t)head_tiles(a, &t->tiling), runs = (uint32_t)count * sequence_runs;
    uint32_t sorted = (uint32_t)min_i32((int32_t)runs, work->sorted_runs);

    uint32_t at = (uint32_t)(number - work->first_item), run = at / run_items, rank = at % run_items;
    if (run >= runs - sorted) {
        at -= (runs - sorted) * run_items;
        run = runs - sorted + at % sorted;
        rank = at / sorted;
    }

    if (t->distribution.kind == PAIRED) rank = rank % 2 ? run_items - 1 - rank / 2 : rank / 2;

    uint32_t tile = quotient(rank, splits);
    /* Sequences that share a large bias go through its heads together, so that it is read once. */
    if (RARELY(t->distribution.batch_fastest))
        run = run % (uint32_t)count * sequence_runs + run / (uint32_t)count;
    int32_t later = (int32_t)(run / sequence_runs), split = (int32_t)(rank - tile * splits);
    int32_t first = work->origin + split * work->split_blocks;
    int64_t partial = work->first_partial + ((int64_t)later * splits + split) * length * a->heads;
    fv_item item = {work->sequence,
                    work->index + later,
                    (int32_t)(run % sequence_runs),
                    (int32_t)tile,
                    {first, first + work->split_blocks},
                    has_partials(t, work) ? partial : -1};
    item.sequence.q.entry += later;
    item.sequence.kv.entry += later;
    return item;
}

/* `keys` is tiling->keys, which a matrix kernel gives as a constant because it then divides much faster. */
INLINE fv_tile make_tile(const fv_attention *a, const fv_tiling *tiling, int32_t keys, fv_item item) {
    fv_tile tile;
    tile.sequence = item.sequence;
    tile.index = item.index;
    tile.partial = item.partial;
    tile.kv_head = (int32_t)quotient((uint32_t)item.head_tile, (uint32_t)tiling->group_tiles);
    int32_t in_group = (item.head_tile - tile.kv_head * tiling->group_tiles) * tiling->pack;
    tile.head = tile.kv_head * a->group + in_group;
    tile.heads = min_i32(tiling->pack, a->group - in_group);

    /* Tiles start on the edges of key blocks where they can. If not, they are laid from the last
     * query, so that the partial tile is the one that sees the fewest keys under causality. */
    int32_t length = item.sequence.q.length, size = tiling->queries;
    int32_t end = (size & (size - 1) ? length : (length + size - 1) & -size) - item.rank * size;
    tile.query = max_i32(end - size, 0);
    tile.queries = min_i32(end, length) - tile.query;

    tile.blocks = blocks_of(band_union(a, tile.sequence, tile.query, tile.query + tile.queries - 1), keys);
    tile.blocks.begin = max_i32(tile.blocks.begin, item.split.begin);
    tile.blocks.end = min_i32(tile.blocks.end, item.split.end);
    return tile;
}

#endif
