/* Launches fovea_quantize: the mean key, and then up to three rounds of tasks, of which block scales need
 * only the first. */
#include "cuda/ops/ops.h"

#include "core/rules/quantize.h"
#include "core/rules/sequence.h"
#include "cuda/ops/looping.h"

enum {
    TILE_TOKENS = 64,          /* where the scale's blocks do not decide */
    CACHED_ELEMENTS = 1 << 16, /* a tile up to this size is still in a cache when it is read again */
    MOST_TEAM_TILES = 4,       /* a team takes up to this many tiles in turn, */
    LEAST_WAVES = 2,           /* while the teams fill the GPU this many times */
    SPARE_TEAMS = 1 << 14      /* launched for packed sequences that may be longer than their mean */
};

/* The tasks that wait to be launched together. */
typedef struct {
    fv_stream *stream;
    fv_kernel kernel;
    fv_quantize_params params;
} pending;

static fovea_status launch(pending *p) {
    fovea_status status = launch_blocks(p->stream, p->kernel, p->params.blocks, &p->params);
    p->params.blocks = 0;
    p->params.task_count = 0;
    return status;
}

static fv_kernel kernel_for(const pending *p, int32_t tensor) {
    const kernel_set kernels = {KERNEL_quantize_f32, KERNEL_quantize_f16, KERNEL_quantize_bf16,
                                KERNEL_quantize_any};
    const fv_quantize *z = &p->params.problem;
    const fv_quantized *t = nth_tensor(z, tensor);
    bool aligned = has_aligned_vec8s(&t->in) && has_aligned_vec8s(&t->out) && has_aligned_vec8s(&z->k_mean);
    return choose_kernel(p->stream, kernels, aligned ? t->in.dtype : 0);
}

static int32_t block_shift(fv_kernel kernel) {
    return __builtin_ctz((unsigned)fv_variants[kernel].threads);
}

static fovea_status add_task(pending *p, fv_quantize_task task) {
    fv_kernel kernel = kernel_for(p, task.tensor);
    if (!task.count) return FOVEA_OK;
    if (kernel != p->kernel) TRY(launch(p));
    p->kernel = kernel;
    task.first_block = p->params.blocks;
    p->params.blocks += ceil_div_i64(task.count << task.team_shift, fv_variants[kernel].threads);
    p->params.tasks[p->params.task_count++] = task;
    return FOVEA_OK;
}

/* Divides a tensor into tiles of `tokens` tokens, and gives a typical tile a team that holds it in one chunk.
 */
static fovea_status add_tiles(pending *p, int32_t tensor, uint32_t steps, int32_t tokens) {
    const fv_quantized *t = nth_tensor(&p->params.problem, tensor);
    int32_t batch = p->params.problem.batch;
    int64_t heads = (int64_t)batch * t->in.shape[HEAD];
    if (!heads) return FOVEA_OK;
    int32_t typical = t->seqs.offsets ? ceil_div(t->seqs.capacity, batch) : t->seqs.capacity;
    int64_t teams =
        min_i64(ceil_div(t->seqs.longest, tokens), 2 * ceil_div(typical, tokens) + SPARE_TEAMS / heads);

    fv_quantize_task task = {.tensor = tensor, .steps = steps, .tile_tokens = tokens};
    task.most_tiles = steps == (QUANTIZE_MEASURE | QUANTIZE_CONVERT) ? t->scale.blocks : MAX_EXTENT;
    task.column_shift = shift_for(ceil_div(t->out.shape[CHANNEL], VEC8), WARP_SHIFT);
    int64_t threads = (int64_t)ceil_div(min_i32(tokens, typical), CHUNK_DEPTH) << task.column_shift;
    fv_kernel kernel = kernel_for(p, tensor);
    task.team_shift = max_i32(shift_for(threads, block_shift(kernel)), WARP_SHIFT);

    int64_t wave = (int64_t)p->stream->gpu->multiprocessors * fv_variants[kernel].resident *
                       fv_variants[kernel].threads >>
                   task.team_shift;
    int64_t turns = min_i64(heads * teams / (LEAST_WAVES * wave), MOST_TEAM_TILES);
    task.head_teams = (int32_t)max_i64(ceil_div_i64(teams, max_i64(turns, 1)), 1);
    task.count = heads * task.head_teams;
    return add_task(p, task);
}

/* The tokens of a sequence that one entry of the scale covers. */
static int32_t entry_tokens(const fv_quantized *t) {
    return t->scale.block ? t->scale.block : max_i32(t->seqs.capacity, 1);
}

/* Whether the scale has entries that one team cannot find alone. */
static bool spans_tiles(const fv_quantized *t, int32_t batch) {
    bool shared = t->scale.heads_per_entry > 1 || (batch > 1 && !t->scale.stride[BATCH] && !t->scale.offsets);
    return t->scale.data && (shared || (int64_t)entry_tokens(t) * t->out.shape[CHANNEL] > CACHED_ELEMENTS);
}

/* Where an entry may be raised, or may cover no token. */
static bool needs_clearing(const fv_quantized *t, int32_t batch) {
    bool all_written = batch && lengths_are_static(&t->seqs) && !spans_tiles(t, batch) &&
                       t->scale.blocks == ceil_div(t->seqs.capacity, entry_tokens(t));
    return t->scale.data && !all_written;
}

static fovea_status add_mean(pending *p) {
    const int32_t *shape = p->params.problem.k_mean.shape;
    fv_quantize_task task = {.tensor = QUANTIZED_K,
                             .steps = QUANTIZE_MEAN,
                             .team_shift = block_shift(kernel_for(p, QUANTIZED_K)),
                             .count = (int64_t)shape[BATCH] * shape[HEAD] *
                                      ceil_div(shape[CHANNEL], MEAN_CHANNELS)};
    return add_task(p, task);
}

/* A tile that lies within one entry. */
static int32_t partial_tokens(const fv_quantized *t) {
    return t->scale.block % TILE_TOKENS ? t->scale.block : TILE_TOKENS;
}

static fovea_status add_measuring(pending *p, int32_t tensor) {
    const fv_quantized *t = nth_tensor(&p->params.problem, tensor);
    if (!spans_tiles(t, p->params.problem.batch)) return FOVEA_OK;
    return add_tiles(p, tensor, QUANTIZE_MEASURE, partial_tokens(t));
}

static fovea_status add_converting(pending *p, int32_t tensor) {
    const fv_quantized *t = nth_tensor(&p->params.problem, tensor);
    if (!t->scale.data || spans_tiles(t, p->params.problem.batch))
        return add_tiles(p, tensor, QUANTIZE_CONVERT, partial_tokens(t));
    if (t->scale.block == 1 && t->scale.blocks >= t->seqs.capacity && t->out.shape[CHANNEL] <= CHUNK_CHANNELS)
        return add_tiles(p, tensor, QUANTIZE_TOKENS | QUANTIZE_CONVERT, TILE_TOKENS);
    return add_tiles(p, tensor, QUANTIZE_MEASURE | QUANTIZE_CONVERT, entry_tokens(t));
}

static fovea_status add_first_task(pending *p, int32_t tensor) {
    const fv_quantize *z = &p->params.problem;
    const fv_quantized *t = nth_tensor(z, tensor);
    if (!needs_clearing(t, z->batch)) return add_converting(p, tensor);
    return add_task(p, (fv_quantize_task){
                           .tensor = tensor, .steps = QUANTIZE_CLEAR, .count = count_entries(t, z->batch)});
}

static fovea_status add_last_task(pending *p, int32_t tensor) {
    const fv_quantize *z = &p->params.problem;
    return needs_clearing(nth_tensor(z, tensor), z->batch) ? add_converting(p, tensor) : FOVEA_OK;
}

static fovea_status run_round(pending *p, fovea_status (*add)(pending *, int32_t tensor)) {
    for (int32_t tensor = 0; tensor < QUANTIZED_COUNT; tensor++) TRY(add(p, tensor));
    return launch(p);
}

static fovea_status run_rounds(pending *p) {
    TRY(add_mean(p));
    TRY(launch(p)); /* so small a launch costs less than a second one for K, with its idle start and end */
    TRY(run_round(p, add_first_task));
    TRY(run_round(p, add_measuring));
    if (p->params.problem.q_dot_mean.dtype) TRY(add_tiles(p, QUANTIZED_Q, QUANTIZE_DOT, TILE_TOKENS));
    return run_round(p, add_last_task);
}

fovea_status fv_cuda_quantize(const fv_quantize *problem, const fovea_executor *on) {
    fv_stream stream;
    TRY(fv_stream_open(on, &stream));
    pending p = {.stream = &stream, .params.problem = *problem};
    return close_stream(&stream, run_rounds(&p));
}
