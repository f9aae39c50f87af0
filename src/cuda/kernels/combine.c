/* Runs after a matrix kernel and writes the rows that it left: those of split sequences, which are
 * combined from their partial results, and the padding. */
#include "cuda/kernels/kernel.h"

#include "cuda/tile/output.h"

enum {
    WARPS = V_THREADS / 32,
    IN_FLIGHT = 16 /* loads of partial results that a lane issues before it uses the first */
};

/* ---- Padding ---- */

/* Rows `tokens` of a batch entry, shared out among `sharers` blocks. */
INLINE void clear_rows(const fv_tiled *t, int32_t entry, fv_interval tokens, int32_t share, int32_t sharers) {
    const fv_attention *a = &t->problem;
    int32_t warps = sharers * WARPS, lane = lane_index();
    bool by_words = !t->tiling.via_partials && a->out.layout == FOVEA_STRIDED;
    for (int32_t token = tokens.begin + share * WARPS + thread_index() / 32; token < tokens.end;
         token += warps) {
        for (int32_t head = lane; head < a->heads; head += 32) {
            if (a->lse.dtype) ((float *)a->lse.data)[row_offset(&a->lse, entry, token, head)] = -INFINITY;
            if (a->row_max.dtype)
                ((float *)a->row_max.data)[row_offset(&a->row_max, entry, token, head)] = -INFINITY;
        }
        for (int32_t head = 0; head < a->heads; head++) {
            int64_t row = row_offset(&a->out, entry, token, head);
            if (by_words) {
                uint32_t *words = (uint32_t *)((uint8_t *)a->out.data + row * t->out_bytes);
                for (int32_t i = lane; i < a->dim_v * t->out_bytes / 4; i += 32) words[i] = 0;
            } else {
                for (int32_t c = lane; c < a->dim_v; c += 32)
                    store_element(a->out.data, a->out.dtype, row + channel_offset(&a->out, c), 0);
            }
        }
    }
}

INLINE void clear_padding(const fv_tiled *t) {
    const fv_attention *a = &t->problem;
    const fv_sequences *seqs = &a->q_seqs;
    if (seqs->offsets) { /* before the first sequence and after the last */
        fv_interval head = {0, clamp_i32(seqs->offsets[0], 0, seqs->capacity)};
        fv_interval tail = {clamp_i32(seqs->offsets[a->batch], 0, seqs->capacity), seqs->capacity};
        clear_rows(t, 0, head, block_index(), block_count());
        clear_rows(t, 0, tail, block_index(), block_count());
    }
    if (!seqs->lengths) return;
    int32_t sharers = max_i32(block_count() / a->batch, 1);
    for (int32_t i = block_index(); i < a->batch * sharers; i += block_count()) {
        fv_span span = find_span(seqs, i / sharers);
        int32_t end =
            seqs->offsets ? min_i32(seqs->offsets[i / sharers + 1], seqs->capacity) : seqs->capacity;
        fv_interval unused = {span.first + span.length, end};
        clear_rows(t, span.entry, unused, i % sharers, sharers);
    }
}

/* ---- Split sequences ---- */

/* A row to be combined, as one of its lanes sees it. A lane takes four channels from each of one or four
 * spans, and the spans cover the row. */
typedef struct {
    fv_tile tile; /* its `partial` is the row's first */
    tile_row row;
    int32_t splits, pitch; /* partial rows from one split to the next */
    int32_t lead;          /* the first split lies this much further on */
    int32_t channel, span; /* the lane's first, and the channels of a span */
} split_row;

/* Rows that some warps divide. */
typedef struct {
    int32_t count;
    int32_t together; /* the most that one warp may take at a time */
    int32_t warp, warps;
    split_row of_run; /* with shares, what the rows have in common */
} row_list;

/* With entries, all warps divide all rows. Those that a warp takes together have the same entry. */
INLINE row_list list_entry_rows(const fv_tiled *t) {
    int64_t rows = t->entries ? t->entries[t->problem.batch - 1].end_row : t->uniform.end_row;
    row_list list = {0};
    list.count = (int32_t)min_i64(rows, t->partial_rows);
    list.together = t->entries ? t->problem.heads & -t->problem.heads : 32;
    list.warp = block_index() * WARPS + thread_index() / 32, list.warps = block_count() * WARPS;
    return list;
}

INLINE split_row find_entry_row(const fv_tiled *t, uint32_t row) {
    split_row r = {0};
    uint32_t heads = (uint32_t)t->problem.heads;
    fv_entry entry = find_entry(t, row, true);
    uint32_t rows = (uint32_t)entry.sequence.q.length * heads, later = t->entries ? 0 : row / rows;
    uint32_t at = t->entries ? row - ((uint32_t)entry.end_row - rows) : row - later * rows;
    r.tile.sequence = entry.sequence;
    r.tile.sequence.q.entry += (int32_t)later;
    r.tile.index = entry.index + (int32_t)later;
    r.tile.partial = entry.first_partial + (int64_t)later * rows * entry.splits + at;
    r.row.query = (int32_t)(at / heads), r.row.head = (int32_t)(at % heads), r.row.valid = true;
    r.splits = entry.splits, r.pitch = (int32_t)rows;
    return r;
}

/* With shares, a few blocks for each slot divide the rows of the tile that it began and did not end. */
INLINE row_list list_run_rows(const fv_tiled *t) {
    uint32_t slots = (uint32_t)(t->sharing.gangs * t->sharing.gang), block = (uint32_t)block_index();
    int32_t slot = (int32_t)(block % slots);
    row_list list = {0};
    list.together = 32;
    list.warp = (int32_t)(block / slots) * WARPS + thread_index() / 32;
    list.warps = (int32_t)((uint32_t)block_count() / slots) * WARPS;

    work_line line = measure_line(t);
    fv_interval share = find_share(t, line, slot);
    if (share.begin == share.end) return list;
    run last = find_run(t, line.lane_end, share.end - 1);
    if (last.place.begin < share.begin || last.place.begin >= share.end || last.place.end == share.end)
        return list;
    split_row *r = &list.of_run;
    r->tile = make_tile(&t->problem, &t->tiling, item_of_run(t, &last, share, slot));
    r->tile.partial = partial_buffer(t, slot, false);
    r->splits = share_at(line, last.place.end - 1) - slot / t->sharing.gang + 1;
    r->pitch = (int32_t)partial_buffer(t, t->sharing.gang, false);
    r->lead = (int32_t)partial_buffer(t, 0, true);
    list.count = r->tile.queries * t->tiling.pack;
    return list;
}

INLINE split_row find_run_row(const fv_tiled *t, split_row r, int32_t row) {
    r.row = find_row(t, &r.tile, row);
    r.tile.partial += row;
    return r;
}

/* Adds IN_FLIGHT / spans splits from `first`. All their loads are issued at once, and a lane weighs one. */
INLINE void add_splits(const fv_tiled *t, const split_row *r, int spans, int32_t first, fv_statistics *whole,
                       float *sums) {
    int splits = IN_FLIGHT / spans;
    int32_t count = r->row.valid ? r->splits - first : 0, own = lane_index() % splits,
            lead = first ? 0 : r->lead;
    int64_t row = r->tile.partial + (int64_t)first * r->pitch, pitch = (int64_t)r->pitch * t->partial_dim;
    const float *from = t->partial_out + row * t->partial_dim + r->channel;
    fv_statistics part = {-INFINITY, 0};
    if (own < count) part = t->partial_statistics[row + (own ? (int64_t)own * r->pitch : lead)];
    uint32_t values[IN_FLIGHT][4] = {{0}};
    FOR_UNROLLED (i, splits)
        FOR_UNROLLED (j, spans)
            if (i < count && r->channel + j * r->span < t->partial_dim)
                load_global_128(values[i * spans + j],
                                from + (i ? i * pitch : lead * t->partial_dim) + j * r->span);

    float top = fmaxf(part.reference, whole->reference);
    UNROLL for (int i = 1; i < splits; i *= 2) top = fmaxf(top, shuffle_xor_float(top, i));
    float weight = own < count ? weight_below(part.reference, top) : 0, sum = weight * part.sum;
    UNROLL for (int i = 1; i < splits; i *= 2) sum += shuffle_xor_float(sum, i);
    float kept = weight_below(whole->reference, top);
    whole->reference = top, whole->sum = fmaf(whole->sum, kept, sum);
    FOR_UNROLLED (c, 4 * spans) sums[c] *= kept;
    FOR_UNROLLED (i, splits) {
        float factor = shuffle_float(weight, lane_index() - own + i);
        FOR_UNROLLED (c, 4 * spans)
            sums[c] = fmaf(factor, bits_float(values[i * spans + c / 4][c % 4]), sums[c]);
    }
}

INLINE void store_channels(const fv_tiled *t, int64_t row, int32_t channel, const float *x, float factor) {
    const fv_attention *a = &t->problem;
    if (t->out_bytes == 2 && !t->tiling.via_partials) {
        store_if_64(channel < a->dim_v, (uint16_t *)a->out.data + row + channel,
                    pack_pair(a->out.dtype, x[0] * factor, x[1] * factor),
                    pack_pair(a->out.dtype, x[2] * factor, x[3] * factor));
        return;
    }
    FOR_UNROLLED (c, 4)
        if (channel + c < a->dim_v)
            store_element(a->out.data, a->out.dtype, row + channel_offset(&a->out, channel + c),
                          x[c] * factor);
}

INLINE void combine_row(const fv_tiled *t, const split_row *r, int spans) {
    const fv_attention *a = &t->problem;
    fv_statistics whole = {-INFINITY, 0};
    float sums[IN_FLIGHT] = {0};
    NO_UNROLL for (int32_t first = 0; first < r->splits; first += IN_FLIGHT / spans)
        add_splits(t, r, spans, first, &whole, sums);
    float factor = finish_row(a, &r->tile, r->row, whole, r->row.valid && r->channel == 0);
    int32_t channel = r->row.valid ? r->channel : MAX_DIM;
    FOR_UNROLLED (i, spans)
        store_channels(t, offset_of_row(&a->out, &r->tile, r->row), channel + i * r->span, sums + 4 * i,
                       factor);
}

/* Few rows get a warp each, which has many splits in flight. Many rows share warps, in four spans. That
 * changes the order of the sums, which in batch-invariant mode the number of rows must not do. */
INLINE void combine_rows(const fv_tiled *t, const row_list *list) {
    const fv_attention *a = &t->problem;
    bool one_span = a->dim_v <= 128 && list->count <= list->warps && !(a->flags & FOVEA_BATCH_INVARIANT);
    int32_t together = one_span ? 1 : min_i32(32 / fewest_row_lanes(a->dim_v), list->together);
    int32_t lanes = 32 / together, first = list->warp * together;
    /* Fetching this code takes longer than running it. The first pass, before the wait, moves no data. */
    NO_UNROLL for (bool awaited = false; first < list->count; awaited = true) {
        int32_t own = first + lane_index() / lanes, row = min_i32(own, list->count - 1);
        split_row r = t->sharing.gang ? find_run_row(t, list->of_run, row) : find_entry_row(t, (uint32_t)row);
        r.channel = 4 * (lane_index() % lanes), r.span = 4 * lanes;
        r.row.valid = r.row.valid && own == row;
        if (awaited)
            await_earlier_kernels(), first += list->warps * together;
        else
            r.row.valid = false, r.splits = 1;
        if (one_span)
            combine_row(t, &r, 1);
        else
            combine_row(t, &r, 4);
    }
}

KERNEL(fv_tiled, t) {
    const fv_attention *a = &t->problem;
    release_later_kernels();
    /* The matrix kernel let this one start only after everything before it had finished. Only its
     * partial results need waiting for. */
    if (!lengths_are_static(&a->q_seqs) && !(a->flags & FOVEA_KEEP_PADDING)) clear_padding(t);
    row_list list = t->sharing.gang ? list_run_rows(t) : list_entry_rows(t);
    combine_rows(t, &list);
    /* What follows in the stream waits for this kernel alone. Idle blocks make room for it. */
    if (block_index() == 0) await_earlier_kernels();
}
