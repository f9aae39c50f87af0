/* Joins the results of a call's two caches on the CPU. */
#include "core/rules/join.h"

#include "cpu/cpu.h"
#include "cpu/parallel.h"
#include "cpu/slice.h"

typedef struct {
    const fv_join *problem;
    int64_t task_rows;
} job;

static void join_head(const fv_join *j, fv_owner owner, int32_t head) {
    const fv_view *out = &j->call.out;
    fv_joined row = join_row(j, owner, head);
    for (fv_slice slice = slice_from(out, 0); slice.count; slice = next_slice(out, slice)) {
        float sums[SLICE_CHANNELS] = {0};
        for (int i = 0; i < CACHES; i++) {
            const fv_view *part = &j->parts[i].out;
            const float *values =
                (const float *)part->data + head_offset(part, owner.place, head) + slice.first;
            for (int32_t c = 0; c < slice.count; c++) sums[c] += row.weights[i] * values[c];
        }
        store_slice(out, head_offset(out, owner.place, head), slice, sums);
    }
    store_joined_statistics(&j->call, owner.place, head, row);
}

static void join_rows(const void *closure, int64_t index, int32_t worker) {
    (void)worker;
    const job *j = closure;
    const fv_attention *a = &j->problem->call;
    int64_t end = min_i64((index + 1) * j->task_rows, count_rows(&a->q));
    for (int64_t row = index * j->task_rows; row < end; row++) {
        fv_owner owner = find_owner(&a->q, &a->q_seqs, a->batch, row);
        if (is_left_alone(a, owner)) continue;
        for (int32_t head = 0; head < a->heads; head++) join_head(j->problem, owner, head);
    }
}

fovea_status fv_cpu_join(const fv_join *problem, const fovea_executor *on) {
    const fv_attention *a = &problem->call;
    job j = {problem, rows_per_task((int64_t)a->heads * a->dim_v)};
    fv_parallel_for(on, ceil_div_i64(count_rows(&a->q), j.task_rows), join_rows, &j);
    return FOVEA_OK;
}
