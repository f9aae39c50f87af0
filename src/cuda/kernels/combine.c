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

/* Row `index` of those to be combined: its first partial row goes into tile->partial. */
INLINE fv_entry find_split_row(const fv_tiled *t, int64_t index, fv_tile *tile, tile_row *row) {
    const fv_attention *a = &t->problem;
    fv_entry entry = find_entry(t, index, true);
    int64_t rows = (int64_t)entry.sequence.q.length * a->heads;
    int32_t later = t->entries ? 0 : (int32_t)(index / rows);
    int64_t at = t->entries ? index - (entry.end_row - rows) : index - later * rows;
    tile->sequence = entry.sequence;
    tile->sequence.q.entry += later;
    tile->index = entry.index + later;
    tile->partial = entry.first_partial + later * rows * entry.splits + at;
    row->query = (int32_t)(at / a->heads);
    row->head = (int32_t)(at - (int64_t)row->query * a->heads);
    return entry;
}

/* A warp combines COMBINE_CHANNELS channels of a row, from `first_channel`. */
INLINE void combine_row(const fv_tiled *t, int64_t index, int32_t first_channel) {
    const fv_attention *a = &t->problem;
    fv_tile tile;
    tile_row row;
    fv_entry entry = find_split_row(t, index, &tile, &row);
    int64_t pitch = (int64_t)entry.sequence.q.length * a->heads; /* from one split to the next */
    int32_t channel = first_channel + 4 * lane_index();
    const float *parts =
        t->partial_out + tile.partial * t->partial_dim + min_i32(channel, t->partial_dim - 4);

    fv_statistics whole = {-INFINITY, 0};
    float sums[4] = {0, 0, 0, 0};
    for (int32_t first = 0; first < entry.splits; first += IN_FLIGHT) {
        uint32_t values[IN_FLIGHT][4];
        fv_statistics part[IN_FLIGHT];
        float top = whole.reference;
        FOR_UNROLLED (i, IN_FLIGHT) {
            int64_t offset = min_i32(first + i, entry.splits - 1) * pitch;
            part[i] = t->partial_statistics[tile.partial + offset];
            load_global_128(values[i], parts + offset * t->partial_dim);
            top = fmaxf(top, part[i].reference);
        }
        float kept = weight_below(whole.reference, top);
        whole.reference = top, whole.sum *= kept;
        FOR_UNROLLED (c, 4) sums[c] *= kept;
        FOR_UNROLLED (i, IN_FLIGHT) {
            float weight = first + i < entry.splits ? weight_below(part[i].reference, top) : 0;
            whole.sum = fmaf(weight, part[i].sum, whole.sum);
            FOR_UNROLLED (c, 4) sums[c] = fmaf(weight, bits_float(values[i][c]), sums[c]);
        }
    }

    float factor = finish_row(a, &tile, row, whole, channel == 0);
    int64_t start = offset_of_row(&a->out, &tile, row);
    FOR_UNROLLED (c, 4)
        if (channel + c < a->dim_v)
            store_element(a->out.data, a->out.dtype, start + channel_offset(&a->out, channel + c),
                          sums[c] * factor);
}

KERNEL(fv_tiled, t) {
    const fv_attention *a = &t->problem;
    release_later_kernels();
    /* The matrix kernel let this one start only after everything before it had finished, and it writes
     * no padding, so that can be cleared while it still runs. */
    if (!(a->flags & FOVEA_KEEP_PADDING)) clear_padding(t);
    await_earlier_kernels();

    int32_t pieces = ceil_div(a->dim_v, COMBINE_CHANNELS);
    int64_t rows = t->entries ? t->entries[a->batch - 1].end_row : t->uniform.end_row;
    int64_t warps = (int64_t)block_count() * WARPS;
    for (int64_t i = block_index() * WARPS + thread_index() / 32; i < rows * pieces; i += warps)
        combine_row(t, i / pieces, (int32_t)(i % pieces) * COMBINE_CHANNELS);
}
