/* fovea_quantize on the CPU: the mean key, then for each tensor a pass that measures and one that
 * converts. No result depends on how rows are divided among threads. */
#include "core/rules/quantize.h"
#include "core/rules/owner.h"
#include "cpu/cpu.h"
#include "cpu/parallel.h"
#include "cpu/slice.h"

typedef struct pass pass;

/* Applies `visit` to each head of each token of a tensor. */
struct pass {
    const fv_quantize *problem;
    const fv_quantized *tensor;
    void (*visit)(const pass *, fv_owner, int32_t head);
    int64_t task_rows;
};

static void visit_rows(const void *closure, int64_t index, int32_t worker) {
    (void)worker;
    const pass *p = closure;
    const fv_view *in = &p->tensor->in;
    int64_t end = min_i64((index + 1) * p->task_rows, count_rows(in));
    for (int64_t row = index * p->task_rows; row < end; row++) {
        fv_owner owner = find_owner(in, &p->tensor->seqs, p->problem->batch, row);
        for (int32_t head = 0; owner.token >= 0 && head < in->shape[HEAD]; head++) p->visit(p, owner, head);
    }
}

static void run_pass(const fovea_executor *on, const fv_quantize *z, const fv_quantized *t,
                     void (*visit)(const pass *, fv_owner, int32_t)) {
    pass p = {z, t, visit, rows_per_task((int64_t)t->in.shape[HEAD] * t->in.shape[CHANNEL])};
    fv_parallel_for(on, ceil_div_i64(count_rows(&t->in), p.task_rows), visit_rows, &p);
}

/* A task is one head of one sequence. */
static void find_mean(const void *closure, int64_t index, int32_t worker) {
    (void)worker;
    const fv_quantize *z = closure;
    const fv_view *k = &z->k.in;
    int32_t sequence = (int32_t)(index / k->shape[HEAD]), head = (int32_t)(index % k->shape[HEAD]);
    fv_span span = find_span(&z->k.seqs, sequence);
    span.length = min_i32(span.length, z->mean_keys);
    for (fv_slice slice = slice_from(k, 0); slice.count; slice = next_slice(k, slice)) {
        double sums[SLICE_CHANNELS] = {0};
        float values[SLICE_CHANNELS];
        for (int32_t token = 0; token < span.length; token++) {
            load_slice(k, row_offset(k, span.entry, span.first + token, head), slice, values);
            for (int32_t c = 0; c < slice.count; c++) sums[c] += (double)values[c];
        }
        for (int32_t c = 0; c < slice.count; c++) values[c] = (float)(sums[c] / max_i32(span.length, 1));
        store_slice(&z->k_mean, row_offset(&z->k_mean, sequence, 0, head), slice, values);
    }
}

static void dot_with_mean(const pass *p, fv_owner owner, int32_t head) {
    const fv_view *q = &p->tensor->in, *mean = &p->problem->k_mean, *result = &p->problem->q_dot_mean;
    int32_t kv_head = head / (q->shape[HEAD] / mean->shape[HEAD]);
    int64_t q_row = head_offset(q, owner.place, head),
            mean_row = row_offset(mean, owner.sequence, 0, kv_head);
    float dot = 0;
    for (int32_t c = 0; c < q->shape[CHANNEL]; c++)
        dot += load_channel(q, q_row, c) * load_channel(mean, mean_row, c);
    store_channel(result, head_offset(result, owner.place, head), 0, dot);
}

static_assert(SLICE_CHANNELS % MOST_ROTATED_CHANNELS == 0, "a slice holds all that a rotation mixes");

static void rotate(const fv_quantized *t, int32_t count, float *values) {
    for (int32_t c = 0; c < count; c++) values[c] *= channel_gain(&t->hadamard, c);
    mix_channels(&t->hadamard, count, values);
}

/* The values to quantize, for a slice of the output: for keys, less their mean; and rotated. */
static void load_values(const pass *p, fv_owner owner, int32_t head, fv_slice slice, float *values) {
    const fv_view *in = &p->tensor->in, *mean = &p->problem->k_mean;
    fv_slice given = slice_from(in, slice.first);
    load_slice(in, head_offset(in, owner.place, head), given, values);
    if (p->tensor == &p->problem->k && mean->dtype) {
        float means[SLICE_CHANNELS];
        load_slice(mean, row_offset(mean, owner.sequence, 0, head), given, means);
        for (int32_t c = 0; c < given.count; c++) values[c] -= means[c];
    }
    for (int32_t c = given.count; c < slice.count; c++) values[c] = 0;
    if (p->tensor->hadamard.channels) rotate(p->tensor, slice.count, values);
}

static void measure(const pass *p, fv_owner owner, int32_t head) {
    const fv_quantized *t = p->tensor;
    int32_t rank = 0;
    for (fv_slice slice = slice_from(&t->out, 0); slice.count; slice = next_slice(&t->out, slice)) {
        float values[SLICE_CHANNELS];
        load_values(p, owner, head, slice, values);
        for (int32_t c = 0; c < slice.count; c++) rank = max_i32(rank, magnitude_rank(values[c]));
    }
    /* Other threads may have rows under the same entry. */
    float *entry = t->scale.data + scale_offset(&t->scale, owner.sequence, owner.token, head);
    float wanted = entry_for_rank(t, rank), seen;
    __atomic_load(entry, &seen, __ATOMIC_RELAXED);
    while (magnitude_rank(seen) < magnitude_rank(wanted))
        if (__atomic_compare_exchange(entry, &seen, &wanted, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) break;
}

static void convert(const pass *p, fv_owner owner, int32_t head) {
    const fv_quantized *t = p->tensor;
    float scale = scale_at(&t->scale, owner.sequence, owner.token, head);
    for (fv_slice slice = slice_from(&t->out, 0); slice.count; slice = next_slice(&t->out, slice)) {
        float values[SLICE_CHANNELS];
        load_values(p, owner, head, slice, values);
        for (int32_t c = 0; c < slice.count; c++) values[c] = divide_by_scale(values[c], scale);
        store_slice(&t->out, head_offset(&t->out, owner.place, head), slice, values);
    }
}

static void quantize_tensor(const fovea_executor *on, const fv_quantize *z, const fv_quantized *t) {
    if (t->scale.data) {
        for (int64_t i = 0; i < count_entries(t, z->batch); i++) *nth_entry(t, i) = 0;
        run_pass(on, z, t, measure);
    }
    run_pass(on, z, t, convert);
}

fovea_status fv_cpu_quantize(const fv_quantize *problem, const fovea_executor *on) {
    fv_parallel_for(on, (int64_t)problem->batch * problem->k_mean.shape[HEAD], find_mean, problem);
    if (problem->q_dot_mean.dtype) run_pass(on, problem, &problem->q, dot_with_mean);
    quantize_tensor(on, problem, &problem->q);
    quantize_tensor(on, problem, &problem->k);
    quantize_tensor(on, problem, &problem->v);
    return FOVEA_OK;
}
