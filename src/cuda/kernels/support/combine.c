/* Runs after a matrix kernel and writes the rows that it left: those of split sequences, which are
 * combined from their partial results, and the padding. */
#include "cuda/kernels/kernel.h"

#include "cuda/kernels/support/combine/rows.h"
#include "cuda/tile/output.h"
#include "cuda/tile/padding.h"

enum { IN_FLIGHT = 16 }; /* loads of partial results that a lane issues before it uses the first */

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
    if (t->out_bytes == 2 && !t->epilogue.via_partials) {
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

/* Few rows get a warp for each span, which has many splits in flight. Many rows share warps, in four spans.
 * That changes the order of the sums, which in batch-invariant mode the number of rows must not do. */
INLINE void combine_rows(const fv_tiled *t, const row_list *list) {
    const fv_attention *a = &t->problem;
    int32_t row_warps = most_row_warps(a->dim_v);
    bool one_span = (int64_t)list->count * row_warps <= list->warps && !(a->flags & FOVEA_BATCH_INVARIANT);
    int32_t together = one_span ? 1 : min_i32(32 / fewest_row_lanes(a->dim_v), list->together);
    int32_t lanes = 32 / together;
    int32_t first =
        one_span ? (int32_t)quotient((uint32_t)list->warp, (uint32_t)row_warps) : list->warp * together;
    /* Fetching this code takes longer than running it. The first pass, before the wait, moves no data. */
    NO_UNROLL for (bool awaited = false; first < list->count; awaited = true) {
        int32_t own = first + lane_index() / lanes, row = min_i32(own, list->count - 1);
        split_row r = t->distribution.kind == STREAM_K ? find_stream_k_row(t, list->of_segment, row)
                                                       : find_split_row(t, (uint32_t)row);
        r.channel = 4 * (lane_index() % lanes), r.span = 4 * lanes;
        if (one_span) r.channel += r.span * (list->warp - row * row_warps);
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
    if (has_padding_to_clear(a))
        clear_padding(a, !t->epilogue.via_partials && a->out.layout == FOVEA_STRIDED);
    row_list list = t->distribution.kind == STREAM_K ? list_stream_k_rows(t) : list_split_rows(t);
    combine_rows(t, &list);
    /* What follows in the stream waits for this kernel alone. Idle blocks make room for it. */
    if (block_index() == 0) await_earlier_kernels();
}
