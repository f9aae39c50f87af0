/* Launching append, merge, quantize and repack. Their kernels loop, so any grid is correct. */
#include "cuda/ops/ops.h"

#include "core/rules/owner.h"
#include "core/rules/quantize.h"
#include "core/status.h"
#include "cuda/driver/launch.h"
#include "cuda/shared/operation_params.h"

enum { WARP_SHIFT = 5, MOST_BLOCKS = 1 << 24 };

static fovea_status launch_blocks(fv_stream *stream, fv_kernel kernel, int64_t blocks, const void *params) {
    return fv_launch(stream, kernel, min_i64(blocks, MOST_BLOCKS), params);
}

static fovea_status launch_threads(fv_stream *stream, fv_kernel kernel, int64_t threads, const void *params) {
    return launch_blocks(stream, kernel, ceil_div_i64(threads, fv_variants[kernel].threads), params);
}

/* The smallest shift, up to `most`, for which 2^shift is at least `count`. */
static int32_t shift_for(int64_t count, int32_t most) {
    int32_t shift = 0;
    while (shift < most && (1 << shift) < count) shift++;
    return shift;
}

typedef struct {
    fv_kernel f32, f16, bf16, any;
} kernel_set;

/* `dtype` is that of all inputs if every tensor has aligned vec8s, else 0. */
static fv_kernel choose_kernel(const fv_stream *stream, kernel_set set, int32_t dtype) {
    fv_kernel typed = dtype == FOVEA_F32 ? set.f32 : dtype == FOVEA_F16 ? set.f16 : set.bf16;
    return dtype && fv_kernel_runs_on(typed, stream->gpu) ? typed : set.any;
}

static fovea_status close_stream(fv_stream *stream, fovea_status status) {
    fv_stream_close(stream);
    return status;
}

/* ---- Repack ---- */

fovea_status fv_repack(fv_stream *stream, const fv_view *from, const fv_view *to) {
    enum { SECTOR_BYTES = 32 };
    int32_t bytes = dtype_bytes(to->dtype);
    fv_repack_params p = {.from = *from, .to = *to};
    /* Where tokens are adjacent, a warp takes a tile whose columns are whole sectors of the source and
     * whose rows are adjacent in the copy. */
    bool transposes = from->stride[TOKEN] == 1 && from->shape[CHANNEL] > 1;
    p.run_shift = transposes ? shift_for(SECTOR_BYTES / bytes, WARP_SHIFT) : 0;
    p.runs = ceil_div(to->shape[TOKEN], 1 << p.run_shift);
    p.heads_before_runs = from->stride[HEAD] < from->stride[TOKEN];
    p.pieces = ceil_div(to->shape[CHANNEL], REPACK_PIECE_BYTES / bytes);
    p.count = (int64_t)to->shape[BATCH] * to->shape[HEAD] * p.runs * p.pieces << p.run_shift;
    return launch_threads(stream, KERNEL_repack, p.count, &p);
}

/* ---- Append ---- */

static fovea_status enqueue_append(fv_stream *stream, const fv_append *a) {
    bool tables = has_aligned_vec8s(&a->cos) && has_aligned_vec8s(&a->sin);
    fv_append_params p = {.problem = *a,
                          .token_rows = count_rows(&a->k),
                          .query_rows = count_rows(&a->q),
                          .k_vec8s = tables && has_aligned_vec8s(&a->k) && has_aligned_vec8s(&a->k_cache),
                          .v_vec8s = has_aligned_vec8s(&a->v) && has_aligned_vec8s(&a->v_cache),
                          .q_vec8s = tables && has_aligned_vec8s(&a->q) && has_aligned_vec8s(&a->q_out)};
    /* The new lengths may replace the old, so they wait for every block that reads those. In decoding
     * each sequence has just one block, and no second launch is needed. */
    bool block_per_sequence =
        !a->new_seqs.offsets && !a->q_seqs.offsets && a->k.shape[TOKEN] <= 1 && a->q.shape[TOKEN] <= 1;
    if (!block_per_sequence) {
        TRY(launch_blocks(stream, KERNEL_append, max_i64(p.token_rows, p.query_rows), &p));
        if (!a->new_lengths) return FOVEA_OK;
        p.token_rows = p.query_rows = 0;
    }
    p.lengths = a->new_lengths ? a->batch : 0;
    return launch_blocks(stream, KERNEL_append, a->batch, &p);
}

fovea_status fv_cuda_append(const fv_append *problem, const fovea_executor *on) {
    fv_stream stream;
    TRY(fv_stream_open(on, &stream));
    return close_stream(&stream, enqueue_append(&stream, problem));
}

/* ---- Merge ---- */

static int32_t merge_type(const fv_merge *m) {
    int32_t dtype = m->parts[0].out.dtype;
    for (const fv_parts *group = m->parts; group < m->parts + m->part_groups; group++)
        if (group->out.dtype != dtype || !has_aligned_vec8s(&group->out) || group->out_stride % VEC8)
            return 0;
    return has_aligned_vec8s(&m->out) ? dtype : 0;
}

fovea_status fv_cuda_merge(const fv_merge *problem, const fovea_executor *on) {
    const kernel_set kernels = {KERNEL_merge_f32, KERNEL_merge_f16, KERNEL_merge_bf16, KERNEL_merge_any};
    const fv_view *out = &problem->out;
    fv_merge_params p = {.problem = *problem,
                         .rows = count_rows(out) * out->shape[HEAD],
                         .team_shift =
                             shift_for(ceil_div(out->shape[CHANNEL], MERGE_VEC8S * VEC8), WARP_SHIFT)};
    fv_stream stream;
    TRY(fv_stream_open(on, &stream));
    fv_kernel kernel = choose_kernel(&stream, kernels, merge_type(problem));
    return close_stream(&stream, launch_threads(&stream, kernel, p.rows << p.team_shift, &p));
}

/* ---- Quantize ---- */

enum {
    TILE_TOKENS = 64,          /* where the scale's blocks do not decide */
    CACHED_ELEMENTS = 1 << 16, /* a tile up to this size is still in a cache when it is read again */
    THREAD_VEC8S = 16,         /* enough to outweigh the work of finding a tile and its entry */
    FEWEST_COLUMNS = 4,        /* so that a team reads and writes whole sectors */
    SPARE_TEAMS = 1 << 16      /* launched for packed sequences that may be longer than their mean */
};

/* Divides `p->tensor` into tiles of `tokens` tokens, and launches `steps` on them. */
static fovea_status launch_tiles(fv_stream *stream, fv_kernel kernel, fv_quantize_params *p, int32_t batch,
                                 uint32_t steps, int32_t tokens) {
    const fv_sequences *seqs = &p->tensor.seqs;
    int64_t vec8s = ceil_div(p->tensor.in.shape[CHANNEL], VEC8),
            heads = (int64_t)batch * p->tensor.in.shape[HEAD];
    int32_t widest =
        steps == QUANTIZE_DOT ? WARP_SHIFT : __builtin_ctz((unsigned)fv_variants[kernel].threads);
    p->steps = steps;
    p->tile_tokens = tokens;
    p->team_shift = shift_for(max_i64(tokens * vec8s / THREAD_VEC8S, min_i64(vec8s, FEWEST_COLUMNS)), widest);
    p->column_shift = shift_for(vec8s, p->team_shift);

    int64_t teams = ceil_div(seqs->longest, tokens);
    if (seqs->offsets)
        teams = min_i64(teams, 2 * ceil_div(seqs->capacity / batch, tokens) + SPARE_TEAMS / heads);
    p->head_teams = (int32_t)max_i64(teams, 1);
    p->count = heads * p->head_teams;
    return launch_threads(stream, kernel, p->count << p->team_shift, p);
}

/* Finds the scale of `p->tensor`, if it has entries, and converts it. */
static fovea_status convert_tensor(fv_stream *stream, fv_kernel kernel, fv_quantize_params *p,
                                   int32_t batch) {
    const fv_quantized *t = &p->tensor;
    if (!t->scale.data) return launch_tiles(stream, kernel, p, batch, QUANTIZE_CONVERT, TILE_TOKENS);

    int32_t covered = t->scale.block ? t->scale.block : max_i32(t->seqs.capacity, 1);
    bool shared = t->scale.heads_per_entry > 1 || (batch > 1 && !t->scale.stride[BATCH]);
    if (!shared && (int64_t)covered * t->in.shape[CHANNEL] <= CACHED_ELEMENTS)
        return launch_tiles(stream, kernel, p, batch, QUANTIZE_MEASURE | QUANTIZE_CONVERT, covered);

    int32_t tokens = t->scale.block % TILE_TOKENS ? t->scale.block : TILE_TOKENS; /* within one entry */
    p->steps = QUANTIZE_CLEAR;
    p->count = count_entries(t, batch);
    TRY(launch_threads(stream, kernel, p->count, p));
    TRY(launch_tiles(stream, kernel, p, batch, QUANTIZE_MEASURE, tokens));
    return launch_tiles(stream, kernel, p, batch, QUANTIZE_CONVERT, tokens);
}

static fovea_status quantize_tensor(fv_stream *stream, const fv_quantize *z, const fv_quantized *t) {
    const kernel_set kernels = {KERNEL_quantize_f32, KERNEL_quantize_f16, KERNEL_quantize_bf16,
                                KERNEL_quantize_any};
    if (!t->in.shape[HEAD]) return FOVEA_OK;
    bool aligned = has_aligned_vec8s(&t->in) && has_aligned_vec8s(&t->out) && has_aligned_vec8s(&z->k_mean);
    fv_kernel kernel = choose_kernel(stream, kernels, aligned ? t->in.dtype : 0);
    fv_quantize_params p = {.tensor = *t, .mean = z->k_mean, .dot = z->q_dot_mean};

    if (t == &z->k && z->k_mean.dtype) {
        p.steps = QUANTIZE_MEAN;
        p.count = (int64_t)z->batch * t->in.shape[HEAD] * ceil_div(t->in.shape[CHANNEL], MEAN_CHANNELS);
        TRY(launch_blocks(stream, kernel, p.count, &p));
    }
    if (t == &z->q && z->q_dot_mean.dtype) TRY(launch_tiles(stream, kernel, &p, z->batch, QUANTIZE_DOT, 1));
    if (t != &z->k) p.mean = (fv_view){0};
    return convert_tensor(stream, kernel, &p, z->batch);
}

fovea_status fv_cuda_quantize(const fv_quantize *problem, const fovea_executor *on) {
    fv_stream stream;
    TRY(fv_stream_open(on, &stream));
    fovea_status status = quantize_tensor(&stream, problem, &problem->k); /* first: Q may need its mean */
    if (status == FOVEA_OK) status = quantize_tensor(&stream, problem, &problem->q);
    if (status == FOVEA_OK) status = quantize_tensor(&stream, problem, &problem->v);
    return close_stream(&stream, status);
}
