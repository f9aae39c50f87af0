/* Launches fovea_quantize. */
#include "cuda/ops/ops.h"

#include "core/rules/quantize.h"
#include "cuda/ops/looping.h"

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
