/* fovea_quantize, one tensor and one kind of step to a launch; ops/quantize.c orders them.
 *
 * With block scales a team measures a tile and converts it straight away, so that its second reading
 * comes from a cache. An entry that spans tiles is cleared, raised by an atomic maximum and then used,
 * in three launches. Sums have a fixed order and maxima need none, so the bits never vary. */
#include "cuda/kernels/kernel.h"

#include "core/rules/owner.h"
#include "core/rules/quantize.h"
#include "cuda/kernels/ops/vec8.h"

enum {
    ALIGNED = V_Q_TYPE != 0,
    MEAN_TYPE = ALIGNED ? FOVEA_F32 : 0,
    DEPTH = ALIGNED ? 4 : 1 /* tokens in flight per thread */
};

static_assert(V_THREADS * VEC8 * sizeof(float) <= V_SHARED_KB * 1024, "room for each thread's sums");

/* A thread's part of a tile: every row_step-th token from `begin`, and every channel_step-th channel
 * from `channel` as the start of a vec8. Tokens count from the sequence's first. */
typedef struct {
    int32_t sequence, head;
    fv_span span;
    int32_t begin, end, row_step, channel, channel_step;
} thread_part;

INLINE int64_t token_offset(const fv_view *view, const thread_part *s, int32_t token) {
    return row_offset(view, s->span.entry, s->span.first, s->head) + (uint32_t)token * view->stride[TOKEN];
}

/* Starts loading one vec8 of each of the part's next DEPTH tokens. Past its end the last token
 * repeats, which spares the loads a branch. */
INLINE void fetch_tokens(const fv_view *in, const thread_part *s, int32_t token, int32_t channel,
                         raw_vec8 *raw) {
    FOR_UNROLLED (d, DEPTH)
        fetch_vec8(V_Q_TYPE, in, token_offset(in, s, min_i32(token + d * s->row_step, s->end - 1)), channel,
                   &raw[d]);
}

INLINE void load_mean(const fv_quantize_params *p, int32_t sequence, int32_t head, int32_t channel,
                      float *mean) {
    FOR_UNROLLED (i, VEC8) mean[i] = 0;
    if (p->mean.dtype) load_vec8(MEAN_TYPE, &p->mean, row_offset(&p->mean, sequence, 0, head), channel, mean);
}

/* ---- The mean key ---- */

/* A block adds up MEAN_CHANNELS channels of one head of one sequence. */
INLINE void find_mean(const fv_quantize_params *p, int64_t index) {
    enum {
        COLUMNS = MEAN_CHANNELS / VEC8,
        ROWS = V_THREADS / COLUMNS,
        SUM_DEPTH = V_Q_TYPE == FOVEA_F32 ? 1 : 2
    };
    const fv_view *in = &p->tensor.in;
    int32_t thread = thread_index(), slices = ceil_div(in->shape[CHANNEL], MEAN_CHANNELS);
    int32_t first = (int32_t)(index % slices) * MEAN_CHANNELS, channel = first + thread % COLUMNS * VEC8;
    int32_t sequence = (int32_t)(index / slices / in->shape[HEAD]),
            head = (int32_t)(index / slices % in->shape[HEAD]);
    fv_span span = find_span(&p->tensor.seqs, sequence);
    thread_part s = {sequence, head, span, thread / COLUMNS, channel < in->shape[CHANNEL] ? span.length : 0,
                     ROWS,     0,    0};

    /* Few blocks run, so each keeps more loads in flight than a tile's team does. */
    float sums[VEC8] = {0}, values[VEC8];
    for (int32_t token = s.begin; token < s.end; token += SUM_DEPTH * DEPTH * ROWS) {
        raw_vec8 raw[SUM_DEPTH * DEPTH];
        FOR_UNROLLED (b, SUM_DEPTH) fetch_tokens(in, &s, token + b * DEPTH * ROWS, channel, &raw[b * DEPTH]);
        FOR_UNROLLED (d, SUM_DEPTH * DEPTH) {
            decode_vec8(V_Q_TYPE, &raw[d], values);
            FOR_UNROLLED (i, VEC8) sums[i] += token + d * ROWS < s.end ? values[i] : 0.0f;
        }
    }

    float *partial = (float *)shared_memory(); /* [ROWS][MEAN_CHANNELS] */
    FOR_UNROLLED (i, VEC8) partial[thread * VEC8 + i] = sums[i];
    sync_block();
    if (thread < MEAN_CHANNELS && first + thread < in->shape[CHANNEL]) {
        float sum = 0;
        for (int32_t row = 0; row < ROWS; row++) sum += partial[row * MEAN_CHANNELS + thread];
        int64_t at = row_offset(&p->mean, sequence, 0, head) + channel_offset(&p->mean, first + thread);
        ((float *)p->mean.data)[at] = sum / (float)max_i32(span.length, 1);
    }
    sync_block();
}

/* The tile is one query, and the team at most a warp. */
INLINE void dot_with_mean(const fv_quantize_params *p, const thread_part *s) {
    const fv_view *in = &p->tensor.in;
    int32_t kv_head = s->head / (in->shape[HEAD] / p->mean.shape[HEAD]);
    float dot = 0, values[VEC8], mean[VEC8];
    for (int32_t channel = s->channel; s->begin < s->end && channel < in->shape[CHANNEL];
         channel += s->channel_step) {
        load_vec8(V_Q_TYPE, in, token_offset(in, s, s->begin), channel, values);
        load_mean(p, s->sequence, kv_head, channel, mean);
        FOR_UNROLLED (i, VEC8) dot += values[i] * mean[i];
    }
    for (int32_t i = 0; i < p->team_shift; i++) dot += shuffle_xor_float(dot, 1 << i);
    if (s->begin < s->end && s->channel == 0)
        ((float *)p->dot.data)[token_offset(&p->dot, s, s->begin)] = dot;
}

/* ---- Scales and values ---- */

/* Reads a part, less the mean. If `convert`, a constant, it stores the values over `scale`; if not, it
 * returns their highest magnitude_rank(). */
INLINE int32_t sweep(const fv_quantize_params *p, const thread_part *s, bool convert, float scale) {
    const fv_view *in = &p->tensor.in, *out = &p->tensor.out;
    scale_divisor by = divisor_of(scale);
    int32_t rank = 0;
    for (int32_t channel = s->channel; channel < in->shape[CHANNEL]; channel += s->channel_step) {
        float mean[VEC8], values[VEC8];
        load_mean(p, s->sequence, s->head, channel, mean);
        for (int32_t token = s->begin; token < s->end; token += DEPTH * s->row_step) {
            raw_vec8 raw[DEPTH];
            fetch_tokens(in, s, token, channel, raw);
            FOR_UNROLLED (d, DEPTH) {
                decode_vec8(V_Q_TYPE, &raw[d], values);
                FOR_UNROLLED (i, VEC8) values[i] -= mean[i];
                FOR_UNROLLED (i, VEC8) rank = max_i32(rank, magnitude_rank(values[i]));
                int32_t row = token + d * s->row_step;
                if (convert && row < s->end)
                    store_scaled_vec8(ALIGNED, out, token_offset(out, s, row), channel, values, by);
            }
        }
    }
    return rank;
}

INLINE int32_t team_max(int32_t team_shift, int32_t x) {
    int32_t threads = 1 << team_shift;
    if (threads <= 32) {
        for (int32_t i = 0; i < team_shift; i++) x = max_i32(x, (int32_t)shuffle_xor((uint32_t)x, 1 << i));
        return x;
    }
    int32_t *of_warp = (int32_t *)shared_memory(), team = thread_index() >> team_shift, warps = threads / 32;
    x = warp_max(x);
    named_sync(1 + team, threads); /* the previous tile's have been read */
    if (lane_index() == 0) of_warp[thread_index() / 32] = x;
    named_sync(1 + team, threads);
    NO_UNROLL for (int32_t warp = 0; warp < warps; warp++) x = max_i32(x, of_warp[team * warps + warp]);
    return x;
}

/* `first` is the tile's first token. The `leader` is one thread of each team that has a tile. */
INLINE void quantize_tile(const fv_quantize_params *p, const thread_part *s, int32_t first, bool leader) {
    const fv_scale *scale = &p->tensor.scale;
    float entry = 1;
    if (scale->data) {
        float *stored = scale->data + scale_offset(scale, s->sequence, first, s->head);
        if (p->steps & QUANTIZE_MEASURE)
            entry = entry_for_rank(&p->tensor, team_max(p->team_shift, sweep(p, s, false, 0)));
        if (p->steps == QUANTIZE_CONVERT)
            entry = *stored;
        else if (leader && p->steps == QUANTIZE_MEASURE)
            atomic_max((int32_t *)stored, magnitude_rank(entry));
        else if (leader)
            *stored = entry;
    }
    if (p->steps & QUANTIZE_CONVERT) sweep(p, s, true, scale->value * entry);
}

/* Teams that share a warp stay in step for the shuffles; one without a tile gets an empty part. */
INLINE void run_team(const fv_quantize_params *p, int64_t team) {
    const fv_quantized *t = &p->tensor;
    int32_t member = thread_index() & ((1 << p->team_shift) - 1), columns = 1 << p->column_shift;
    int64_t index = min_i64(team, p->count - 1), place = index / t->in.shape[HEAD];
    int32_t sequence = (int32_t)(place / p->head_teams);
    thread_part s = {.sequence = sequence,
                     .head = (int32_t)(index - place * t->in.shape[HEAD]),
                     .span = find_span(&t->seqs, sequence),
                     .row_step = 1 << (p->team_shift - p->column_shift),
                     .channel = (member & (columns - 1)) * VEC8,
                     .channel_step = columns * VEC8};

    /* Where no launch has cleared them, entries past the sequence's end get their 0 from empty tiles. */
    bool fused = p->steps == (QUANTIZE_MEASURE | QUANTIZE_CONVERT);
    int32_t tiles = team >= p->count ? 0 : fused ? t->scale.blocks : ceil_div(s.span.length, p->tile_tokens);
    for (int64_t tile = place - (int64_t)sequence * p->head_teams; any_lane(tile < tiles);
         tile += p->head_teams) {
        int32_t first = (int32_t)min_i64(tile * p->tile_tokens, MAX_EXTENT);
        s.begin = first + (member >> p->column_shift);
        s.end = tile < tiles ? min_i32(first + p->tile_tokens, s.span.length) : 0;
        if (p->steps == QUANTIZE_DOT)
            dot_with_mean(p, &s);
        else
            quantize_tile(p, &s, first, tile < tiles && member == 0);
    }
}

KERNEL(fv_quantize_params, p) {
    follow_earlier_kernels();
    int64_t block = block_index(), blocks = block_count();
    if (p->steps == QUANTIZE_MEAN) {
        for (int64_t index = block; index < p->count; index += blocks) find_mean(p, index);
    } else if (p->steps == QUANTIZE_CLEAR) {
        for (int64_t index = block * V_THREADS + thread_index(); index < p->count;
             index += blocks * V_THREADS)
            *nth_entry(&p->tensor, index) = 0;
    } else {
        int32_t teams = V_THREADS >> p->team_shift;
        for (int64_t first = block * teams; first < p->count; first += blocks * teams)
            run_team(p, first + (thread_index() >> p->team_shift));
    }
}
