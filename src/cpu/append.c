/* fovea_append on the CPU. */
#include "core/rules/append.h"
#include "cpu/cpu.h"
#include "cpu/parallel.h"
#include "cpu/slice.h"

typedef struct {
    const fv_append *problem;
    int64_t task_rows;
} job;

static void run_coding_move(const fv_append *a, const fv_move *move) {
    fv_group_part part = {.members = 1};
    for (part.head = move->heads.begin; part.head < move->heads.end; part.head++)
        for (part.group = 0; part.group < count_groups(move->row_scales); part.group++)
            write_part(a, move, part, measure_part(a, move, part));
}

static void run_smoothing_move(const fv_append *a, const fv_move *move) {
    float values[MAX_DIM] = {0};
    int32_t dim = move->from->shape[CHANNEL];
    fv_move staged = *move;
    staged.staged = values;
    for (int32_t h = 0; h < move->from->shape[HEAD]; h++) {
        for (int32_t c = 0; c < dim; c++) values[c] = value_to_stage(a, move, h, c);
        mix_channels(&a->hadamard, dim, values);
        staged.heads = (fv_interval){h, h + 1};
        if (move->row_scales)
            run_coding_move(a, &staged);
        else
            for (int32_t c = 0; c < dim; c++) write_staged(a, &staged, h, c);
    }
}

static void run_move(const fv_append *a, const fv_move *move) {
    if (!move->to) return;
    if (is_smoothed(move)) {
        run_smoothing_move(a, move);
        return;
    }
    if (move->row_scales) {
        run_coding_move(a, move);
        return;
    }
    const fv_view *from = move->from, *to = move->to;
    int64_t bytes = dtype_bytes(to->dtype);
    int32_t rotated = 2 * move->pairs, others = from->shape[CHANNEL] - rotated;
    for (int32_t h = 0; h < from->shape[HEAD]; h++) {
        fv_head_move head = plan_head(move, h);
        bool bulk = head.verbatim && has_adjacent_channels(from) && has_adjacent_channels(to);
        int32_t units = bulk ? move->pairs : count_units(move);
        for (int32_t unit = 0; unit < units; unit++) move_unit(a, move, head, unit);
        if (bulk)
            memmove((char *)to->data + (head.target + rotated) * bytes,
                    (const char *)from->data + (head.source + rotated) * bytes, (size_t)(others * bytes));
    }
}

/* A task takes the same rows of k, v and q. */
static void move_rows(const void *closure, int64_t index, int32_t worker) {
    (void)worker;
    const job *j = closure;
    const fv_append *a = j->problem;
    int64_t first = index * j->task_rows, end = first + j->task_rows;
    for (int64_t row = first; row < min_i64(end, count_rows(&a->k)); row++) {
        fv_move k, v;
        plan_token(a, row, &k, &v);
        run_move(a, &k);
        run_move(a, &v);
    }
    for (int64_t row = first; row < min_i64(end, count_rows(&a->q)); row++) {
        fv_move q = plan_query(a, row);
        run_move(a, &q);
    }
}

fovea_status fv_cpu_append(const fv_append *problem, const fovea_executor *on) {
    const fv_view *k = &problem->k, *q = &problem->q;
    job j = {problem, rows_per_task(((int64_t)k->shape[HEAD] + q->shape[HEAD]) * k->shape[CHANNEL])};
    fv_parallel_for(on, ceil_div_i64(max_i64(count_rows(k), count_rows(q)), j.task_rows), move_rows, &j);
    /* Last, because these may be the lengths that the moves read. */
    for (int32_t b = 0; problem->new_lengths && b < problem->batch; b++)
        problem->new_lengths[b] = appended_length(problem, b);
    return FOVEA_OK;
}
