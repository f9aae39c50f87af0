/* fovea_merge on the CPU. One thread reads all of a row's parts before it writes the row, so the
 * result may replace one of them. */
#include "core/rules/owner.h"
#include "core/rules/total.h"
#include "cpu/cpu.h"
#include "cpu/parallel.h"
#include "cpu/slice.h"

typedef struct {
    const fv_merge *problem;
    int64_t task_rows;
} job;

static fv_total merge_slice(const fv_merge *m, fv_place place, int32_t head, fv_slice slice) {
    float sums[SLICE_CHANNELS], values[SLICE_CHANNELS];
    for (int32_t c = 0; c < slice.count; c++) sums[c] = 0;
    fv_total total = begin_total(m->sinks, head);
    for (const fv_parts *group = m->parts; group < m->parts + m->part_groups; group++) {
        const float *lse = (const float *)group->lse.data + head_offset(&group->lse, place, head);
        for (int64_t part = 0; part < group->count; part++) {
            float term = lse[part * group->lse_stride];
            if (term == -INFINITY) continue;
            float shrink = raise_total(&total, term), weight = weight_in(total, term);
            total.sum += weight;
            load_slice(&group->out, head_offset(&group->out, place, head) + part * group->out_stride, slice,
                       values);
            for (int32_t c = 0; c < slice.count; c++) sums[c] = sums[c] * shrink + values[c] * weight;
        }
    }
    float reciprocal = total_reciprocal(total);
    for (int32_t c = 0; c < slice.count; c++) sums[c] *= reciprocal;
    store_slice(&m->out, head_offset(&m->out, place, head), slice, sums);
    return total;
}

static void merge_rows(const void *closure, int64_t index, int32_t worker) {
    (void)worker;
    const job *j = closure;
    const fv_merge *m = j->problem;
    int64_t end = min_i64((index + 1) * j->task_rows, count_rows(&m->out));
    for (int64_t row = index * j->task_rows; row < end; row++) {
        fv_place place = place_of_row(&m->out, row);
        for (int32_t head = 0; head < m->out.shape[HEAD]; head++) {
            /* Every slice finds the same total, even an empty one. */
            fv_slice slice = slice_from(&m->out, 0);
            fv_total total = merge_slice(m, place, head, slice);
            while ((slice = next_slice(&m->out, slice)).count) merge_slice(m, place, head, slice);
            if (m->lse.dtype) store_channel(&m->lse, head_offset(&m->lse, place, head), 0, total_log(total));
        }
    }
}

fovea_status fv_cpu_merge(const fv_merge *problem, const fovea_executor *on) {
    const fv_view *out = &problem->out;
    job j = {problem, rows_per_task((int64_t)out->shape[HEAD] * out->shape[CHANNEL])};
    fv_parallel_for(on, ceil_div_i64(count_rows(out), j.task_rows), merge_rows, &j);
    return FOVEA_OK;
}
