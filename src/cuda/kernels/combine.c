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

/* A warp's share of the work: one or four spans of 128 channels of a row. */
typedef struct {
    fv_tile tile; /* its `partial` is the row's first */
    tile_row row;
    int32_t splits, pitch; /* partial rows from one split to the next */
    int32_t channel;       /* the first of this lane's four in the first span */
} piece;

INLINE piece find_piece(const fv_tiled *t, uint32_t index, uint32_t row_pieces) {
    piece p;
    uint32_t row = index / row_pieces, heads = (uint32_t)t->problem.heads;
    fv_entry entry = find_entry(t, row, true);
    uint32_t rows = (uint32_t)entry.sequence.q.length * heads, later = t->entries ? 0 : row / rows;
    uint32_t at = t->entries ? row - ((uint32_t)entry.end_row - rows) : row - later * rows;
    p.tile.sequence = entry.sequence;
    p.tile.sequence.q.entry += (int32_t)later;
    p.tile.index = entry.index + (int32_t)later;
    p.tile.partial = entry.first_partial + (int64_t)later * rows * entry.splits + at;
    p.row.query = (int32_t)(at / heads), p.row.head = (int32_t)(at % heads);
    p.splits = entry.splits, p.pitch = (int32_t)rows;
    p.channel = (int32_t)(index % row_pieces) * 128 * combined_spans(t->problem.dim_v) + 4 * lane_index();
    return p;
}

/* Adds IN_FLIGHT / spans splits from `first`. All their loads are issued at once, and a lane weighs one. */
INLINE void add_splits(const fv_tiled *t, const piece *p, int spans, int32_t first, fv_statistics *whole,
                       float *sums) {
    int splits = IN_FLIGHT / spans;
    int32_t count = p->splits - first, own = lane_index() % splits;
    int64_t row = p->tile.partial + (int64_t)first * p->pitch, pitch = (int64_t)p->pitch * t->partial_dim;
    const float *from = t->partial_out + row * t->partial_dim + p->channel;
    fv_statistics part = t->partial_statistics[row + (int64_t)min_i32(own, count - 1) * p->pitch];
    uint32_t values[IN_FLIGHT][4] = {{0}};
    FOR_UNROLLED (i, IN_FLIGHT)
        if (i / spans < count && p->channel + i % spans * 128 < t->partial_dim)
            load_global_128(values[i], from + i / spans * pitch + i % spans * 128);

    float top = fmaxf(part.reference, whole->reference);
    UNROLL for (int i = 1; i < splits; i *= 2) top = fmaxf(top, shuffle_xor_float(top, i));
    float weight = own < count ? weight_below(part.reference, top) : 0, sum = weight * part.sum;
    UNROLL for (int i = 1; i < splits; i *= 2) sum += shuffle_xor_float(sum, i);
    float kept = weight_below(whole->reference, top);
    whole->reference = top, whole->sum = fmaf(whole->sum, kept, sum);
    FOR_UNROLLED (c, 4 * spans) sums[c] *= kept;
    FOR_UNROLLED (i, splits) {
        float factor = shuffle_float(weight, i);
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

INLINE void combine_piece(const fv_tiled *t, const piece *p, int spans) {
    const fv_attention *a = &t->problem;
    fv_statistics whole = {-INFINITY, 0};
    float sums[IN_FLIGHT] = {0};
    NO_UNROLL for (int32_t first = 0; first < p->splits; first += IN_FLIGHT / spans)
        add_splits(t, p, spans, first, &whole, sums);
    float factor = finish_row(a, &p->tile, p->row, whole, p->channel == 0);
    FOR_UNROLLED (i, spans)
        store_channels(t, offset_of_row(&a->out, &p->tile, p->row), p->channel + 128 * i, sums + 4 * i,
                       factor);
}

KERNEL(fv_tiled, t) {
    const fv_attention *a = &t->problem;
    release_later_kernels();
    /* The matrix kernel let this one start only after everything before it had finished. Only its
     * partial results need waiting for. */
    if (!lengths_are_static(&a->q_seqs) && !(a->flags & FOVEA_KEEP_PADDING)) clear_padding(t);
    int32_t row_pieces = pieces_per_row(a->dim_v);
    int64_t rows =
        min_i64(t->entries ? t->entries[a->batch - 1].end_row : t->uniform.end_row, t->partial_rows);
    int32_t pieces = (int32_t)rows * row_pieces;
    NO_UNROLL for (int32_t i = block_index() * WARPS + thread_index() / 32; i < pieces;
                   i += block_count() * WARPS) {
        piece p = find_piece(t, (uint32_t)i, (uint32_t)row_pieces);
        await_earlier_kernels();
        if (combined_spans(a->dim_v) == 1)
            combine_piece(t, &p, 1);
        else
            combine_piece(t, &p, 4);
    }
    /* What follows in the stream waits for this kernel alone. Idle blocks make room for it. */
    if (block_index() == 0) await_earlier_kernels();
}
