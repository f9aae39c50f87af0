/* A backward call on the CPU: lays out the workspace and hands out the work.
 *
 * A chain is the tiles of one KV head of one sequence, in the order in which they take turns at its keys. A
 * worker claims a chain and runs its tiles, so that their keys stay in its cache. When no chain is left to
 * claim, it takes tiles of other workers' chains, and follows the tile before its own through the blocks. It
 * only ever waits for a tile that is running. */
#include <stdatomic.h>

#include "core/status.h"
#include "cpu/cpu.h"
#include "cpu/kernel.h"
#include "cpu/padding.h"
#include "cpu/parallel.h"
#include "cpu/pool.h"
#include "cpu/workspace.h"

enum { TILES_PER_THREAD = 4 }; /* at least, where there are enough panels, so that threads finish together */

typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t tiles_left; /* that nobody has taken; may go below 0 */
    fv_cpu_tile head;                                /* without rows */
    void *sums;
} chain;

typedef struct {
    const fv_backward *problem;
    const fv_cpu_kernel *kernel;
    fovea_executor on;
    int64_t scratch_bytes, key_bytes; /* for each thread, and for each key's sums */

    chain *chains; /* by worker: the latest that it claimed */
    char *scratch, *sums;
    int64_t worker_keys; /* for which each worker has sums; 0 if each chain has its own instead */
    int32_t tile_rows;
    int64_t chain_count;
    _Alignas(CACHE_LINE) _Atomic int64_t claimed, opened; /* chains */
} backward_job;

/* ---- The sums of dk and dv ---- */

/* The keys that one KV head needs sums for, if each sequence has its own, rounded up. */
static int64_t keys_of_batch(const fv_attention *a) {
    int64_t entries = a->kv_seqs.offsets ? 1 : a->batch;
    return entries * a->kv_seqs.capacity + (int64_t)a->batch * KEY_SUMS_UNIT;
}

/* Room for each worker's chain or for all chains, whichever is less. */
static int64_t keys_with_sums(const fv_attention *a, int64_t threads) {
    return min_i64(threads * round_up(a->kv_seqs.capacity, KEY_SUMS_UNIT), a->kv_heads * keys_of_batch(a));
}

static void *find_sums(const backward_job *job, const fv_cpu_tile *head, int32_t worker) {
    const fv_attention *a = &job->problem->forward;
    int64_t key = worker * job->worker_keys;
    if (!job->worker_keys) {
        int64_t row =
            a->kv_seqs.offsets ? head->spans.kv.first : (int64_t)head->sequence * a->kv_seqs.capacity;
        key = head->first_head * keys_of_batch(a) + row + (int64_t)head->sequence * KEY_SUMS_UNIT;
    }
    return job->sums + key * job->key_bytes;
}

/* ---- dq, dk and dv ---- */

static void zero_dead_keys(const fv_view *view, const fv_attention *a, const fv_cpu_tile *head) {
    fv_span span = head->spans.kv;
    fv_interval live = live_keys(a, head->spans), heads = {head->first_head, head->first_head + 1};
    if (live.end <= live.begin) live = (fv_interval){0, 0};
    fv_fill_rows(view, span.entry, (fv_interval){span.first, span.first + live.begin}, heads, 0);
    fv_fill_rows(view, span.entry, (fv_interval){span.first + live.end, span.first + span.length}, heads, 0);
}

static void open_chain(backward_job *job, int64_t index, int32_t worker) {
    const fv_attention *a = &job->problem->forward;
    chain *c = &job->chains[worker];
    int32_t sequence = (int32_t)(index / a->kv_heads);
    c->head = (fv_cpu_tile){.spans = find_sequence(a, sequence),
                            .sequence = sequence,
                            .first_head = (int32_t)(index % a->kv_heads),
                            .heads = 1};
    c->sums = find_sums(job, &c->head, worker);
    job->kernel->open_key_sums(a, c->head.spans, c->sums);
    c->tiles_left = ceil_div_i64(row_count(a, c->head.spans), job->tile_rows);
    job->opened++;
    zero_dead_keys(&job->problem->dk, a, &c->head);
    zero_dead_keys(&job->problem->dv, a, &c->head);
}

static void run_next_tile(const backward_job *job, chain *c, int32_t worker) {
    int64_t index = --c->tiles_left;
    if (index < 0) return;
    fv_cpu_tile tile = c->head;
    tile.first_row = index * job->tile_rows;
    tile.rows =
        (int32_t)min_i64(job->tile_rows, row_count(&job->problem->forward, tile.spans) - tile.first_row);
    job->kernel->differentiate(job->problem, &tile, c->sums, job->scratch + worker * job->scratch_bytes);
}

/* The chain with the most tiles left, or null if none has any. */
static chain *longest_chain(const backward_job *job) {
    chain *longest = job->chains;
    for (chain *c = job->chains; c < job->chains + job->on.threads; c++)
        if (c->tiles_left > longest->tiles_left) longest = c;
    return longest->tiles_left > 0 ? longest : NULL;
}

/* Helping starts when the last chain is open, after which no worker replaces its chain or reuses its sums. */
static void run_chains(const void *closure, int64_t task, int32_t worker) {
    (void)task;
    backward_job *job = *(backward_job *const *)closure;
    for (int64_t index; (index = job->claimed++) < job->chain_count;) {
        open_chain(job, index, worker);
        while (job->chains[worker].tiles_left > 0) run_next_tile(job, &job->chains[worker], worker);
    }
    for (int32_t waits = 0; job->opened < job->chain_count;) fv_back_off(&waits);
    for (chain *c; (c = longest_chain(job));) run_next_tile(job, c, worker);
}

static void differentiate_operands(backward_job *job) {
    const fv_backward *b = job->problem;
    const fv_attention *a = &b->forward;
    int64_t threads = job->on.threads, panels = 0, longest = 0;
    for (int32_t sequence = 0; sequence < a->batch; sequence++) {
        fv_sequence s = find_sequence(a, sequence);
        panels += a->kv_heads * ceil_div_i64(row_count(a, s), job->kernel->backward_panel_rows);
        longest = max_i64(longest, round_up(s.kv.length, KEY_SUMS_UNIT));
    }
    int64_t tile_panels = threads > 1 ? panels / (threads * TILES_PER_THREAD) : panels;
    tile_panels = max_i64(min_i64(tile_panels, job->kernel->backward_panels(a)), 1);
    job->tile_rows = (int32_t)tile_panels * job->kernel->backward_panel_rows;
    job->worker_keys = threads * longest <= keys_with_sums(a, threads) ? longest : 0;
    job->chain_count = (int64_t)a->batch * a->kv_heads;
    for (int64_t worker = 0; worker < threads; worker++) atomic_init(&job->chains[worker].tiles_left, 0);
    fv_parallel_for(&job->on, min_i64(threads, max_i64(panels, job->chain_count)), run_chains, &job);

    fv_fill_padding(&job->on, &b->dq, &a->q_seqs, a->batch, 0);
    fv_fill_padding(&job->on, &b->dk, &a->kv_seqs, a->batch, 0);
    fv_fill_padding(&job->on, &b->dv, &a->kv_seqs, a->batch, 0);
}

/* ---- d_bias and d_sinks ---- */

/* A region's size along each axis of d_bias. One row for all queries is cut finer, or it would make few
 * tasks. */
static int32_t region_size(const backward_job *job, int axis) {
    if (axis == CHANNEL) return job->problem->d_bias.shape[TOKEN] == 1 ? SEGMENT_UNIT : REGION_KEYS;
    return axis == TOKEN ? job->kernel->backward_panel_rows : 1;
}

static int64_t count_regions(const backward_job *job, int axis) {
    return ceil_div(job->problem->d_bias.shape[axis], region_size(job, axis));
}

static void run_bias_region(const void *closure, int64_t index, int32_t worker) {
    const backward_job *job = closure;
    const fv_attention *a = &job->problem->forward;
    const int32_t whole[] = {a->q.shape[BATCH], a->q.shape[TOKEN], a->heads, MAX_EXTENT};
    fv_interval along[4];
    for (int axis = CHANNEL; axis >= BATCH; axis--) {
        int32_t extent = job->problem->d_bias.shape[axis], size = region_size(job, axis);
        int32_t begin = (int32_t)(index % count_regions(job, axis)) * size;
        along[axis] = (fv_interval){begin, extent == 1 ? whole[axis] : min_i32(begin + size, extent)};
        index /= count_regions(job, axis);
    }
    fv_bias_region region = {along[BATCH], along[TOKEN], along[HEAD], along[CHANNEL]};
    job->kernel->differentiate_bias(job->problem, &region, job->scratch + worker * job->scratch_bytes);
}

static void run_sink(const void *closure, int64_t head, int32_t worker) {
    const backward_job *job = closure;
    job->problem->d_sinks[head] = job->kernel->differentiate_sink(job->problem, (int32_t)head,
                                                                  job->scratch + worker * job->scratch_bytes);
}

/* ---- The call ---- */

static fovea_status run(void *closure, char *memory) {
    backward_job *job = closure;
    const fv_backward *b = job->problem;
    job->chains = (chain *)memory;
    job->scratch = (char *)(job->chains + job->on.threads);
    job->sums = job->scratch + job->on.threads * job->scratch_bytes;
    if (b->dq.dtype || b->dk.dtype || b->dv.dtype) differentiate_operands(job);
    if (b->d_bias.dtype) {
        int64_t regions = 1;
        for (int axis = BATCH; axis <= CHANNEL; axis++) regions *= count_regions(job, axis);
        fv_parallel_for(&job->on, regions, run_bias_region, job);
    }
    if (b->d_sinks) fv_parallel_for(&job->on, b->forward.heads, run_sink, job);
    return FOVEA_OK;
}

static fovea_status open_job(const fv_backward *problem, const fovea_executor *on, backward_job *job) {
    job->problem = problem;
    job->on = fv_pin_threads(on);
    TRY(fv_choose_cpu_kernel(&problem->forward, &job->kernel));
    job->scratch_bytes = job->kernel->backward_scratch_bytes(&problem->forward);
    job->key_bytes = job->kernel->key_sum_bytes(&problem->forward);
    return FOVEA_OK;
}

static int64_t job_bytes(const backward_job *job) {
    return job->on.threads * ((int64_t)sizeof(chain) + job->scratch_bytes) +
           keys_with_sums(&job->problem->forward, job->on.threads) * job->key_bytes;
}

fovea_status fv_cpu_plan_backward(const fv_backward *problem, const fovea_executor *on, fovea_plan *plan) {
    backward_job job = {0};
    TRY(open_job(problem, on, &job));
    plan->repacked = 0;
    plan->kernel = job.kernel->name;
    plan->workspace_bytes = fv_workspace_bytes(job_bytes(&job));
    return FOVEA_OK;
}

fovea_status fv_cpu_backward(const fv_backward *problem, const fovea_executor *on) {
    backward_job job = {0};
    TRY(open_job(problem, on, &job));
    return fv_with_workspace(on, job_bytes(&job), run, &job);
}
