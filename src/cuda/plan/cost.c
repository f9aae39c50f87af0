/* The constants are fitted to the times of random calls on an H200, each run in every way that
 * the planner considers; docs/dev/speed.md has the method and the error. Other GPUs are taken to be slower or
 * faster by one factor for each multiprocessor, which changes no comparison.
 *
 * A width is a head's channels over 64. */
#include "cuda/plan/cost.h"

#include <math.h>

#include "cuda/plan/layouts.h"
#include "cuda/plan/lengths.h"
#include "cuda/plan/tuning.h"
#include "cuda/shared/direct.h"
#include "cuda/shared/splits.h"

#define BYTES_PER_US 35000.0f /* for each multiprocessor */

/* Limits that overlap in part take longer than the longest, and less than their sum. */
static float overlapped(float x, float y, float z) {
    return sqrtf(x * x + y * y + z * z);
}

static float transfer_time(const fv_gpu *gpu, float bytes) {
    return bytes / (BYTES_PER_US * (float)gpu->multiprocessors);
}

static float row_count(const fv_attention *a) {
    return (float)query_tokens(a) * (float)a->heads;
}

/* With each operand read once. */
static float memory_time(const fv_attention *a, const fv_gpu *gpu) {
    const int32_t *bias = a->bias.shape;
    float keys = (float)a->batch * (float)typical_sequence(a).kv.length * (float)a->kv_heads;
    float bits = (row_count(a) * (float)dtype_bits(a->q.dtype) + keys * (float)dtype_bits(a->k.dtype)) *
                 (float)(a->dim + a->dim_v);
    if (a->bias.dtype)
        bits += (float)bias[BATCH] * (float)bias[TOKEN] * (float)bias[HEAD] * (float)bias[CHANNEL] *
                (float)dtype_bits(a->bias.dtype);
    return transfer_time(gpu, bits / 8);
}

/* fp32 on mma.sync leaves out the lines of 32 channels that a head does not reach. */
static float width_of(const fv_attention *a, const fv_variant *v) {
    bool skips = v->q_type == FOVEA_F32 && v->family != FAMILY_HOPPER_F32;
    return (float)(skips ? round_up(a->dim, 32) + round_up(a->dim_v, 32) : v->dim + v->dim_v) / 128;
}

/* ---- A persistent kernel ---- */

/* For a tile of 128 rows by 128 keys that has a multiprocessor to itself. */
typedef struct {
    float step, step_per_width, change, change_per_width;
} tile_rates;

static const tile_rates hopper_rates = {0.63f, 0.32f, 0.84f, 0.22f},
                        portable_rates = {0.78f, 0.83f, 1.7f, 0.31f},
                        hopper_f32_rates = {1.6f, 5.2f, 1.7f, 2.5f},
                        portable_f32_rates = {0.43f, 4.5f, 0.49f, 1.1f};

/* Added to such a step. Dropout's is an estimate. */
#define TILED_BIAS 0.49f
#define TILED_UNALIGNED_BIAS 0.49f
#define TILED_UNALIGNED_ROWS 0.2f /* as well, unless the bias is one row */
#define TILED_MASK 0.36f
#define TILED_DROPOUT 0.7f
/* A factor of the change, for rows that end within a sector of 32 bytes. */
#define RAGGED_CHANGE 1.4f
#define CUT_BLOCK 0.22f   /* added to it, where the keys end within a block */
#define BIAS_CHANGE 0.56f /* likewise, with a bias */

#define TILED_LAUNCH 2.9f
#define SUMMARIZE_LAUNCH 5.4f
#define SCHEDULE_LAUNCH 3.9f
#define COMBINE_LAUNCH 5.3f
#define CLAIM 1.6f
#define PARTIAL_TRANSFERS 3.0f /* a partial result takes as long as this many times its bytes */
#define MASKED_SHARE 0.75f

static const tile_rates *rates_of_tiles(const fv_variant *v) {
    if (v->family == FAMILY_HOPPER) return &hopper_rates;
    if (v->family == FAMILY_HOPPER_F32) return &hopper_f32_rates;
    return v->q_type == FOVEA_F32 ? &portable_f32_rates : &portable_rates;
}

static float tiled_options(const fv_attention *a) {
    float unaligned = TILED_UNALIGNED_BIAS + (differs_within_run(a, &a->bias) ? TILED_UNALIGNED_ROWS : 0);
    float bias = TILED_BIAS + (fv_rows_are_aligned(&a->bias, ROW_ALIGNMENT) ? 0 : unaligned);
    return (a->bias.dtype ? bias : 0) + (a->features & FEATURE_MASK ? TILED_MASK : 0) +
           (a->features & FEATURE_DROPOUT ? TILED_DROPOUT : 0);
}

fv_tiles fv_measure_tiles(const fv_attention *a, const fv_gpu *gpu, const fv_variant *v,
                          const fv_tiling *tiling, int32_t workers) {
    const tile_rates *rates = rates_of_tiles(v);
    fv_estimate busy = estimate_steps(a, tiling, busy_sequence(a));
    int32_t longest =
        a->q_seqs.offsets ? estimate_steps(a, tiling, longest_sequence(a)).longest : busy.longest;
    float width = width_of(a, v), sharers = (float)(fv_resident_blocks(v, gpu) * fv_block_workers(v));
    float size = (float)(v->keys * (v->rows + STEP_OVERHEAD_ROWS)) / (128 * (128 + STEP_OVERHEAD_ROWS));
    float ragged = a->dim * dtype_bytes(a->q.dtype) % 32 ? RAGGED_CHANGE : 1;
    float change = (rates->change + rates->change_per_width * width) * ragged * (float)v->rows / 128;
    if (a->kv_seqs.offsets || a->kv_seqs.longest % v->keys) change += CUT_BLOCK;
    if (a->bias.dtype) change += BIAS_CHANGE;
    bool is_masked = a->features & FEATURE_MASK;
    return (fv_tiles){
        .count = (int64_t)a->batch * head_tiles(a, tiling) * query_tiles(tiling, busy.sequence.q.length),
        .workers = workers,
        .longest = longest,
        .mean = busy.mean,
        .step_time = (rates->step + rates->step_per_width * width + tiled_options(a)) * size * sharers,
        .change_time = change * sharers,
        .visited = is_masked ? MASKED_SHARE : 1,
        .fixed_time =
            TILED_LAUNCH + (is_masked ? SUMMARIZE_LAUNCH : 0) + (lengths_are_known(a) ? 0 : COMBINE_LAUNCH),
        .memory_time = memory_time(a, gpu),
        .partial_time =
            PARTIAL_TRANSFERS * transfer_time(gpu, row_count(a) * (float)a->dim_v * sizeof(float))};
}

/* Until the last worker is done. */
static float work_time(const fv_tiles *t, int32_t splits, fv_distribution_kind kind) {
    float waves = (float)(t->count * splits) / (float)t->workers;
    float longest = (float)ceil_div(t->longest, splits) * t->step_time + t->change_time;
    float steps =
        t->mean == (float)t->longest ? (float)ceil_div(t->longest, splits) : t->mean / (float)splits;
    float mean = steps * t->visited * t->step_time + t->change_time;
    if (kind == PAIRED) return 2 * ceilf(waves / 2) * mean;
    if (kind == CLAIMED) /* the shortest items come last */
        return fmaxf(longest, waves * (mean + CLAIM) + fmaxf(2 * mean - longest, t->change_time) / 2);
    /* Unless the items are sorted, one worker may get the longest of every wave. */
    return waves > SORTED_WAVES ? ceilf(waves) * longest : longest + (ceilf(waves) - 1) * mean;
}

float fv_tiled_time(const fv_tiles *t, int32_t splits, fv_distribution_kind kind) {
    return t->fixed_time + overlapped(work_time(t, splits, kind), t->memory_time, 0) +
           (kind == CLAIMED ? SCHEDULE_LAUNCH : 0) +
           (splits > 1 ? COMBINE_LAUNCH + (float)splits * t->partial_time : 0);
}

/* ---- A direct kernel ---- */

/* As in fv_direct_costs. The last three are for each unit of width. */
typedef struct {
    float launch, strip_wait, step_wait, step_wait_per_width, warp_work, load_work, strip_work, step_work;
} direct_rates;

/* Each for 16 bits, and then for fp32. */
static const direct_rates short_rates[] = {{1.0f, 1.1f, 0.23f, 0.22f, 0.076f, 0.042f, 0.019f, 0.045f},
                                           {1.5f, 0.93f, 0.27f, 1.3f, 0.033f, 0.046f, 0.039f, 0.28f}};
static const direct_rates hopper_short_rates = {0.86f, 1.4f, 0.12f, 0.12f, 0.098f, 0.0099f, 0.052f, 0.032f};
static const direct_rates step_rates[] = {{0.54f, 2.0f, 0.45f, 0.1f, 0.067f, 0.012f, 0.12f, 0.015f},
                                          {0.55f, 2.3f, 0.52f, 0.85f, 0.19f, 0.033f, 0.059f, 0.063f}};

/* Added to the wait for a step. Dropout's is an estimate. */
#define DIRECT_KEY_BIAS 0.19f
#define DIRECT_ROW_BIAS 0.35f
#define DIRECT_UNALIGNED_BIAS 0.13f
#define DIRECT_UNSHARED_BIAS 0.19f /* which comes from memory, and not from L2 */
#define DIRECT_ROW_MASK 0.69f
#define DIRECT_DROPOUT 0.5f
#define OPTION_WORK 0.037f /* for each unit of that wait */

#define SECTION_WAIT 0.66f
#define STEP_COMBINE_LAUNCH 1.4f
#define STEP_SPLIT 0.043f /* of a full strip, for each unit of width */

static const direct_rates *rates_of_direct(const fv_variant *v) {
    if (v->family == FAMILY_HOPPER_SHORT) return &hopper_short_rates;
    return &(v->family == FAMILY_STEP ? step_rates : short_rates)[v->q_type == FOVEA_F32];
}

static float direct_options(const fv_attention *a) {
    bool is_shared = (a->batch > 1 && !a->bias.stride[BATCH]) || (a->heads > 1 && !a->bias.stride[HEAD]);
    float row_bias = DIRECT_ROW_BIAS + (is_shared ? 0 : DIRECT_UNSHARED_BIAS) +
                     (fv_rows_are_aligned(&a->bias, ROW_ALIGNMENT) ? 0 : DIRECT_UNALIGNED_BIAS);
    float bias = differs_within_run(a, &a->bias) ? row_bias : DIRECT_KEY_BIAS;
    return (a->bias.dtype ? bias : 0) + (differs_within_run(a, &a->mask) ? DIRECT_ROW_MASK : 0) +
           (a->features & FEATURE_DROPOUT ? DIRECT_DROPOUT : 0);
}

fv_direct_costs fv_measure_direct(const fv_attention *a, const fv_gpu *gpu, const fv_variant *v) {
    const direct_rates *rates = rates_of_direct(v);
    float width = width_of(a, v), options = direct_options(a);
    /* A step kernel merges only the rows that a strip has. */
    float rows =
        v->family == FAMILY_STEP ? fminf((float)a->q_seqs.longest * (float)a->group / STRIP_ROWS, 1) : 1;
    return (fv_direct_costs){.strip_wait = rates->strip_wait,
                             .step_wait = rates->step_wait + rates->step_wait_per_width * width + options,
                             .warp_work = rates->warp_work,
                             .load_work = rates->load_work * width,
                             .strip_work = rates->strip_work * width * rows,
                             .step_work = rates->step_work * width + OPTION_WORK * options,
                             .split_time = STEP_SPLIT * width * rows,
                             .fixed_time = rates->launch,
                             .memory_time = memory_time(a, gpu)};
}

float fv_least_direct_time(const fv_direct_costs *c, int32_t most_steps) {
    return c->fixed_time + overlapped(c->strip_wait + (float)most_steps * c->step_wait, c->memory_time, 0);
}

float fv_direct_time(const fv_gpu *gpu, const fv_direct_costs *c, const fv_direct_cut *cut) {
    /* On the busiest multiprocessor. */
    int32_t blocks = ceil_div((int32_t)min_i64(cut->blocks, MAX_EXTENT), gpu->multiprocessors);
    float later_waves = (float)(ceil_div(blocks, cut->resident) - 1),
          step = c->step_wait + cut->sections * SECTION_WAIT;
    float wait = (float)cut->most_rounds * (c->strip_wait + (float)cut->most_steps * step) +
                 later_waves * cut->rounds * (c->strip_wait + cut->steps * step);
    float work = (float)cut->warps * c->warp_work + cut->slabs * c->load_work +
                 cut->strips * (c->strip_work + cut->steps * c->step_work);
    /* Of the four schedulers, the one with the most warps sets the pace. */
    int32_t together = min_i32(blocks, cut->resident) * cut->warps;
    if (together > 4) work *= (float)round_up(together, 4) / (float)together;
    return c->fixed_time + overlapped(wait, (float)blocks * work, c->memory_time) +
           (cut->splits > 1 ? STEP_COMBINE_LAUNCH + (float)cut->splits * c->split_time : 0);
}
