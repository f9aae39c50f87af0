/* fovea_quantize. A launch does several tasks that need nothing from each other; ops/quantize.c orders them.
 *
 * A team measures the tile that an entry of the scale covers and converts it straight away: from its
 * registers if the tile is one chunk, and otherwise from a cache. An entry that spans tiles is cleared,
 * raised by an atomic maximum and then used, in three launches. Sums have a fixed order and maxima need none,
 * so the bits never vary.
 *
 * Registers hold no second tile, so a team keeps memory busy by asking L2 for its next one. */
#include "cuda/kernels/kernel.h"

#include "core/rules/quantize.h"
#include "core/rules/sequence.h"
#include "cuda/kernels/ops/vec8.h"

enum {
    ALIGNED = V_Q_TYPE != 0,
    MEAN_TYPE = ALIGNED ? FOVEA_F32 : 0,
    DEPTH = ALIGNED ? CHUNK_DEPTH : 1 /* tokens that a thread holds at a time */
};

static_assert(V_THREADS * VEC8 * sizeof(float) <= V_SHARED_KB * 1024, "room for each thread's sums");

/* A thread's place in a tile, which is not empty. Tokens count from the sequence's first. */
typedef struct {
    const fv_quantize_task *task;
    const fv_quantized *tensor;
    int32_t sequence, head;
    fv_span span;
    int64_t from, to; /* the offsets of the sequence's first row, in the tensor's views */
    fv_interval tokens;
    int32_t row, rows; /* the thread takes every rows-th token */
    int32_t column;    /* and this vec8 of each slice of channels */
} thread_part;

INLINE int64_t first_row(const fv_view *view, const thread_part *s) {
    return row_offset(view, s->span.entry, s->span.first, s->head);
}

INLINE void find_rows(thread_part *s) {
    s->span = find_span(&s->tensor->seqs, s->sequence);
    s->from = first_row(&s->tensor->in, s);
    s->to = first_row(&s->tensor->out, s);
}

INLINE int64_t later_row(const fv_view *view, int64_t row, int32_t tokens) {
    return row + (uint32_t)tokens * view->stride[TOKEN];
}

/* The thread's d-th token in the chunk that starts at `first`. */
INLINE int32_t own_token(const thread_part *s, int32_t first, int d) {
    return first + s->row + d * s->rows;
}

/* One vec8 of each of the thread's tokens in a chunk; zeros past the last channel. Past the tile's end its
 * last token repeats, which spares the loads a branch. */
INLINE void load_tokens(const thread_part *s, int32_t first, int32_t channel, float values[DEPTH][VEC8]) {
    const fv_view *in = &s->tensor->in;
    raw_vec8 raw[DEPTH] = {{{0}}};
    if (channel < in->shape[CHANNEL]) {
        FOR_UNROLLED (d, DEPTH) {
            int32_t token = min_i32(own_token(s, first, d), s->tokens.end - 1);
            fetch_vec8(V_Q_TYPE, in, later_row(in, s->from, token), channel, &raw[d]);
        }
    }
    FOR_UNROLLED (d, DEPTH) decode_vec8(V_Q_TYPE, &raw[d], values[d]);
}

INLINE void load_mean(const fv_view *means, int32_t sequence, int32_t head, int32_t channel, float *mean) {
    if (channel < means->shape[CHANNEL])
        load_vec8(MEAN_TYPE, means, row_offset(means, sequence, 0, head), channel, mean);
}

/* ---- The mean key ---- */

/* A block averages MEAN_CHANNELS channels of one head of one sequence. It divides first, so no sum overflows.
 */
INLINE void find_mean(const fv_quantize *z, int64_t index) {
    enum { COLUMNS = MEAN_CHANNELS / VEC8, ROWS = V_THREADS / COLUMNS };
    const fv_view *in = &z->k.in;
    int32_t thread = thread_index(), slices = ceil_div(in->shape[CHANNEL], MEAN_CHANNELS);
    int32_t first_channel = (int32_t)(index % slices) * MEAN_CHANNELS;
    thread_part s = {.tensor = &z->k,
                     .sequence = (int32_t)(index / slices / in->shape[HEAD]),
                     .head = (int32_t)(index / slices % in->shape[HEAD]),
                     .row = thread / COLUMNS,
                     .rows = ROWS};
    find_rows(&s);
    s.tokens.end = min_i32(s.span.length, z->mean_keys);

    float sums[VEC8] = {0}, values[DEPTH][VEC8], weight = 1 / (float)s.tokens.end;
    for (int32_t first = 0; first < s.tokens.end; first += DEPTH * ROWS) {
        load_tokens(&s, first, first_channel + thread % COLUMNS * VEC8, values);
        FOR_UNROLLED (d, DEPTH)
            FOR_UNROLLED (i, VEC8)
                if (own_token(&s, first, d) < s.tokens.end) sums[i] = fmaf(values[d][i], weight, sums[i]);
    }

    float *partial = (float *)shared_memory(); /* [ROWS][MEAN_CHANNELS] */
    FOR_UNROLLED (i, VEC8) partial[thread * VEC8 + i] = sums[i];
    sync_block();
    if (thread < MEAN_CHANNELS && first_channel + thread < in->shape[CHANNEL]) {
        float sum = 0;
        for (int32_t row = 0; row < ROWS; row++) sum += partial[row * MEAN_CHANNELS + thread];
        int64_t at = row_offset(&z->k_mean, s.sequence, 0, s.head);
        ((float *)z->k_mean.data)[at + channel_offset(&z->k_mean, first_channel + thread)] = sum;
    }
}

INLINE void dot_with_mean(const fv_quantize *z, const thread_part *s) {
    const fv_view *in = &z->q.in;
    int32_t kv_head = s->head / (in->shape[HEAD] / z->k_mean.shape[HEAD]);
    for (int32_t first = s->tokens.begin; first < s->tokens.end; first += DEPTH * s->rows) {
        float dots[DEPTH] = {0};
        for (int32_t channel = s->column * VEC8; channel < in->shape[CHANNEL]; channel += CHUNK_CHANNELS) {
            float values[DEPTH][VEC8], mean[VEC8] = {0};
            load_mean(&z->k_mean, s->sequence, kv_head, channel, mean);
            load_tokens(s, first, channel, values);
            FOR_UNROLLED (d, DEPTH)
                FOR_UNROLLED (i, VEC8) dots[d] += values[d][i] * mean[i];
        }
        NO_UNROLL for (int32_t lane = 1; lane < 1 << s->task->column_shift; lane *= 2) FOR_UNROLLED (d, DEPTH)
            dots[d] += shuffle_xor_float(dots[d], lane);
        FOR_UNROLLED (d, DEPTH) {
            int32_t token = own_token(s, first, d);
            if (token < s->tokens.end && s->column == 0)
                ((float *)
                     z->q_dot_mean.data)[later_row(&z->q_dot_mean, first_row(&z->q_dot_mean, s), token)] =
                    dots[d];
        }
    }
}

/* ---- Scales and values ---- */

/* The butterflies of the Hadamard transform: within a vec8, and then between lanes. */
INLINE void transform(float values[DEPTH][VEC8], int32_t channels) {
    FOR_UNROLLED (d, DEPTH)
        FOR_UNROLLED (stage, 3)
            FOR_UNROLLED (i, VEC8)
                if (!(i >> stage & 1)) butterfly(&values[d][i], &values[d][i + (1 << stage)]);
    NO_UNROLL for (int32_t lane = 1; lane < channels / VEC8; lane *= 2) {
        float sign = lane_index() & lane ? -1.0f : 1.0f;
        FOR_UNROLLED (d, DEPTH)
            FOR_UNROLLED (i, VEC8)
                values[d][i] = fmaf(values[d][i], sign, shuffle_xor_float(values[d][i], lane));
    }
}

/* The values to quantize: for keys, less their mean; and rotated. */
INLINE void load_chunk(const fv_quantize *z, const thread_part *s, int32_t first, int32_t channel,
                       float values[DEPTH][VEC8]) {
    float mean[VEC8] = {0};
    bool has_mean = s->task->tensor == QUANTIZED_K && z->k_mean.dtype;
    if (has_mean) load_mean(&z->k_mean, s->sequence, s->head, channel, mean);
    load_tokens(s, first, channel, values);
    if (has_mean) {
        FOR_UNROLLED (i, DEPTH * VEC8) values[i / VEC8][i % VEC8] -= mean[i % VEC8];
    }
    if (!s->tensor->hadamard.channels) return;
    FOR_UNROLLED (i, VEC8) {
        float gain = channel_gain(&s->tensor->hadamard, channel | i);
        FOR_UNROLLED (d, DEPTH) values[d][i] *= gain;
    }
    transform(values, s->tensor->hadamard.channels);
}

/* The largest magnitude_rank. As signed integers the positive values come out on top, and as unsigned ones
 * the negative, which spares clearing each sign. */
INLINE int32_t highest_rank(const float *values, int count) {
    int32_t positive = 0;
    uint32_t negative = 0;
    FOR_UNROLLED (i, count) {
        uint32_t bits = float_to_bits(values[i]);
        positive = max_i32(positive, (int32_t)bits);
        negative = bits > negative ? bits : negative;
    }
    return max_i32(positive, magnitude_rank(bits_to_float(negative)));
}

INLINE int32_t team_max(int32_t team_shift, int32_t x) {
    int32_t *of_warp = (int32_t *)shared_memory();
    int32_t team = thread_index() >> team_shift, threads = 1 << team_shift, warps = threads / 32;
    x = warp_max(x);
    if (warps == 1) return x;
    named_sync(1 + team, threads); /* the previous tile's have been read */
    if (lane_index() == 0) of_warp[thread_index() / 32] = x;
    named_sync(1 + team, threads);
    return warp_max(of_warp[team * warps + (lane_index() & (warps - 1))]);
}

INLINE float *find_entry(const thread_part *s, int32_t token) {
    return s->tensor->scale.data + scale_offset(&s->tensor->scale, s->sequence, token, s->head);
}

/* Finds and stores the entry of a token that has its own. `entries` is that of the tile's first token. */
INLINE float measure_token(const thread_part *s, int32_t token, const float *values, float *entries) {
    int32_t rank = highest_rank(values, VEC8);
    NO_UNROLL for (int32_t lane = 1; lane < 1 << s->task->column_shift; lane *= 2) rank =
        max_i32(rank, (int32_t)shuffle_xor((uint32_t)rank, lane));
    float entry = entry_for_rank(s->tensor, rank);
    if (token < s->tokens.end && s->column == 0)
        entries[(token - s->tokens.begin) * s->tensor->scale.stride[TOKEN]] = entry;
    return entry;
}

/* Finds the entry of the team's tile. Stores it, or raises the stored one if that covers more. */
INLINE float measure_tile(const thread_part *s, int32_t rank) {
    float entry = entry_for_rank(s->tensor, team_max(s->task->team_shift, rank));
    if (s->row != 0 || s->column != 0) return entry;
    float *stored = find_entry(s, s->tokens.begin);
    if (s->task->steps & QUANTIZE_CONVERT)
        *stored = entry;
    else
        atomic_max((int32_t *)stored, magnitude_rank(entry));
    return entry;
}

INLINE void store_tokens(int type, const thread_part *s, int32_t first, int32_t channel,
                         float values[DEPTH][VEC8]) {
    const fv_view *out = &s->tensor->out;
    FOR_UNROLLED (d, DEPTH) {
        int32_t token = own_token(s, first, d);
        if (token >= s->tokens.end) break;
        if (type)
            store_encoded(type, out, later_row(out, s->to, token), channel, values[d]);
        else
            store_elements(out, later_row(out, s->to, token), channel, values[d]);
    }
}

INLINE void store_chunk(const thread_part *s, int32_t first, int32_t channel, float values[DEPTH][VEC8],
                        float entry) {
    const fv_quantized *t = s->tensor;
    if (s->task->steps & QUANTIZE_TOKENS) {
        float *entries = find_entry(s, s->tokens.begin);
        FOR_UNROLLED (d, DEPTH) {
            entry = measure_token(s, own_token(s, first, d), values[d], entries);
            divide_values(values[d], VEC8, t->scale.value * entry);
        }
    } else {
        divide_values((float *)values, DEPTH * VEC8, t->scale.value * entry);
    }
    if (channel >= t->out.shape[CHANNEL]) return;
    if (ALIGNED)
        WITH_BYTE_TYPE(t->out.dtype, store_tokens, s, first, channel, values);
    else
        store_tokens(0, s, first, channel, values);
}

/* Where a chunk starts. */
typedef struct {
    int32_t token, channel;
} chunk;

/* After the tile's last chunk, this goes back to its first and returns false. */
INLINE bool next_chunk(const thread_part *s, chunk *at) {
    at->channel += CHUNK_CHANNELS;
    if (at->channel < s->tensor->out.shape[CHANNEL]) return true;
    at->channel = 0;
    at->token += DEPTH * s->rows;
    if (at->token < s->tokens.end) return true;
    at->token = s->tokens.begin;
    return false;
}

/* Visits the chunks to measure them, and again to convert them. A lone chunk is loaded once. */
INLINE void quantize_tile(const fv_quantize *z, const thread_part *s) {
    uint32_t steps = s->task->steps;
    bool measuring = steps & QUANTIZE_MEASURE;
    float entry = s->tensor->scale.data && steps == QUANTIZE_CONVERT ? *find_entry(s, s->tokens.begin) : 1;
    int32_t rank = 0;
    chunk at = {s->tokens.begin, 0};
    NO_UNROLL for (bool is_first = true;; is_first = false) {
        int32_t first = at.token, channel = at.channel + s->column * VEC8;
        float values[DEPTH][VEC8];
        load_chunk(z, s, first, channel, values);
        bool is_last = !next_chunk(s, &at);
        if (measuring) {
            rank = max_i32(rank, highest_rank((const float *)values, DEPTH * VEC8));
            if (!is_last) continue;
            entry = measure_tile(s, rank);
            if (!(steps & QUANTIZE_CONVERT)) return;
            measuring = false;
            if (!is_first) continue;
        }
        store_chunk(s, first, channel, values, entry);
        if (is_last) return;
    }
}

/* The first chunk of the tile that starts at `first`. */
INLINE void prefetch_chunk(const thread_part *s, int32_t first) {
    const fv_view *in = &s->tensor->in;
    if (s->column * VEC8 >= in->shape[CHANNEL]) return;
    FOR_UNROLLED (d, DEPTH) {
        int32_t token = min_i32(own_token(s, first, d), s->span.length - 1);
        prefetch_line(vec8_address(V_Q_TYPE, in, later_row(in, s->from, token), s->column * VEC8));
    }
}

INLINE void run_team(const fv_quantize *z, const fv_quantize_task *task, int64_t team) {
    const fv_quantized *t = nth_tensor(z, task->tensor);
    int32_t member = thread_index() & ((1 << task->team_shift) - 1);
    int64_t place = team / t->in.shape[HEAD];
    thread_part s = {.task = task,
                     .tensor = t,
                     .sequence = (int32_t)(place / task->head_teams),
                     .head = (int32_t)(team - place * t->in.shape[HEAD]),
                     .row = member >> task->column_shift,
                     .rows = 1 << (task->team_shift - task->column_shift),
                     .column = member & ((1 << task->column_shift) - 1)};
    find_rows(&s);

    int32_t tiles = min_i32(ceil_div(s.span.length, task->tile_tokens), task->most_tiles);
    for (int32_t tile = (int32_t)(place - (int64_t)s.sequence * task->head_teams); tile < tiles;
         tile += task->head_teams) {
        s.tokens.begin = tile * task->tile_tokens;
        s.tokens.end = tile == tiles - 1 ? s.span.length : s.tokens.begin + task->tile_tokens;
        if (ALIGNED && tile + task->head_teams < tiles)
            prefetch_chunk(&s, (tile + task->head_teams) * task->tile_tokens);
        if (task->steps == QUANTIZE_DOT)
            dot_with_mean(z, &s);
        else
            quantize_tile(z, &s);
    }
}

/* `block` counts from the task's first. */
INLINE void run_task(const fv_quantize *z, const fv_quantize_task *task, int64_t block) {
    int64_t index = (block * V_THREADS + thread_index()) >> task->team_shift;
    if (index >= task->count) return;
    if (task->steps == QUANTIZE_MEAN)
        find_mean(z, index);
    else if (task->steps == QUANTIZE_CLEAR)
        *nth_entry(nth_tensor(z, task->tensor), index) = 0;
    else
        run_team(z, task, index);
}

KERNEL(fv_quantize_params, p) {
    follow_earlier_kernels();
    for (int64_t block = block_index(); block < p->blocks; block += block_count()) {
        if (block != block_index()) sync_block(); /* shared memory is free again */
        const fv_quantize_task *task = &p->tasks[p->task_count - 1];
        while (block < task->first_block) task--;
        run_task(&p->problem, task, block - task->first_block);
    }
}
