/* How many splits a step of decoding gets, and how many warps each. */
#include <math.h>

#include "cuda/plan/candidate.h"
#include "cuda/plan/choose.h"
#include "cuda/plan/cost.h"
#include "cuda/plan/tuning.h"

/* Keys are split into at most two thread blocks for each multiprocessor. Sequences that share their splits
 * start from one for each multiprocessor, and add less than one split each. */
int64_t fv_most_split_blocks(const fv_attention *a, const fv_gpu *gpu) {
    int32_t splits = min_i32(ceil_div(a->kv_seqs.capacity, LEAST_STEP_KEYS), MOST_STEP_SPLITS);
    double strips = (double)a->batch * a->kv_heads *
                    (double)ceil_div_i64((int64_t)a->q_seqs.capacity * a->group, STRIP_ROWS);
    return splits > 1 ? (int64_t)fmin(strips * (splits + 1), 2 * gpu->multiprocessors) : 0;
}

typedef struct {
    fv_kernel kernel;
    fv_direct_costs costs;
    int32_t slabs; /* of the longest strip */
    int32_t queries_bytes, ring_bytes;
} step_request;

static void try_step_cut(const fv_extent *e, const step_request *r, int32_t splits, int32_t warps,
                         fv_candidate *best) {
    fv_block_size size = {32 * warps, r->queries_bytes + warps * r->ring_bytes};
    int32_t steps = ceil_div(r->slabs, splits * warps);
    fv_direct_cut cut = {.blocks = e->runs * e->strips * splits,
                         .resident = resident_blocks(e->gpu, &fv_variants[r->kernel], size),
                         .warps = warps,
                         .splits = splits,
                         .most_rounds = 1,
                         .most_steps = steps,
                         .rounds = 1,
                         .steps = (float)steps,
                         .strips = (float)warps,
                         .slabs = (float)(steps * warps)};
    keep_quicker(best,
                 (fv_candidate){r->kernel, fv_direct_time(e->gpu, &r->costs, &cut), size, e->strips, splits});
}

/* With the most warps that let all thread blocks run at once, and so end together, and with more or fewer. */
static void try_step_splits(const fv_extent *e, const step_request *r, int32_t splits, fv_candidate *best) {
    const fv_gpu *gpu = e->gpu;
    int32_t sharers =
        (int32_t)min_i64(ceil_div_i64(e->runs * e->strips * splits, gpu->multiprocessors), MAX_EXTENT);
    int32_t fitting =
        (gpu->shared_bytes_per_sm / sharers - RESERVED_SHARED_BYTES - r->queries_bytes) / r->ring_bytes;
    int32_t together = max_i32(min_i32(fitting, resident_warps(&fv_variants[r->kernel]) / sharers), 1);
    int32_t most = (fv_most_shared_bytes(r->kernel, gpu) - r->queries_bytes) / r->ring_bytes;
    most = min_i32(most, (int32_t)round_up(ceil_div(r->slabs, splits), 2));
    try_step_cut(e, r, splits, min_i32(together, most), best);
    if (together < most) try_step_cut(e, r, splits, min_i32(2 * together, most), best);
    /* Fewer are quicker to merge, and a power of two suits the schedulers. */
    int32_t fewer = 1 << (31 - __builtin_clz((uint32_t)max_i32(min_i32(together, most) - 1, 1)));
    try_step_cut(e, r, splits, fewer, best);
}

/* As many as allowed, unless they spare a thread block too little reading to pay for their merge. */
static int32_t worthwhile_splits(const fv_variant *v, int32_t keys, int32_t allowed) {
    int32_t splits = clamp_i32(allowed, 1, min_i32(ceil_div(keys, LEAST_STEP_KEYS), MOST_STEP_SPLITS));
    int64_t spared = (int64_t)(keys - keys / splits) * 2 * v->dim * dtype_bytes(v->q_type);
    return spared > SPLIT_COST_BYTES ? splits : 1;
}

fv_candidate fv_choose_step(const fv_extent *e, fv_kernel kernel) {
    const fv_attention *a = e->problem;
    const fv_candidate none = {KERNEL_COUNT, INFINITY};
    if (kernel == KERNEL_COUNT) return none;
    const fv_variant *v = &fv_variants[kernel];
    if (fv_keys_per_box(&a->kv_seqs, v->keys) < v->keys) return none;
    float reads = (float)(e->runs * e->strips) * (float)max_i32(e->keys, STEP_BLOCK_KEYS);
    if (e->strips > STEP_STRIPS && reads > (float)(MOST_REREAD_KEYS * e->gpu->multiprocessors)) return none;

    bool is_even = lengths_are_static(&a->kv_seqs) || a->batch == 1;
    int32_t filling = (int32_t)(e->gpu->multiprocessors / (e->runs * e->strips));
    int32_t most = worthwhile_splits(v, e->keys, is_even ? filling : MOST_STEP_SPLITS);
    int32_t splits = clamp_i32(filling, 1, most);
    bool shares = !is_even && most > 1 && filling && a->batch <= MOST_SHARING_SEQUENCES;
    if (ceil_div(e->keys, splits) > STEP_BLOCK_KEYS && !is_even && (e->strips > 1 || !shares)) return none;

    int32_t row_bytes = v->dim * dtype_bytes(v->q_type);
    step_request r = {kernel, fv_measure_direct(a, e->gpu, v),
                      estimate_tile(a, v, longest_sequence(a)).longest, STRIP_ROWS * row_bytes,
                      STEP_RING_SLABS * 2 * v->keys * row_bytes};
    fv_candidate best = none;
    try_step_splits(e, &r, splits, &best);
    if (shares) best.most_splits = most;
    if (!is_even) return best;

    /* Two thread blocks on a multiprocessor may leave fewer idle. Fewer splits are quicker to combine. */
    int32_t doubled =
        worthwhile_splits(v, e->keys, (int32_t)(2 * e->gpu->multiprocessors / (e->runs * e->strips)));
    if (doubled > 2 * splits) try_step_splits(e, &r, doubled, &best);
    for (; splits > 1 && best.splits == splits; splits /= 2) try_step_splits(e, &r, splits / 2, &best);
    return best;
}
