/* An attention call on the CPU: lays out the workspace, runs the schedule and fills padding rows. */
#include <inttypes.h>
#include <stdlib.h>

#include "core/backend.h"
#include "core/rules/element.h"
#include "core/status.h"
#include "cpu/cpu.h"
#include "cpu/parallel.h"
#include "cpu/schedule.h"

/* Room for partial results, per thread. A sequence whose segments do not fit keeps its tiles whole. */
enum { PARTIAL_BYTES_PER_THREAD = 1 << 20 };

/* The workspace's parts, in bytes and in order. None depends on a sequence's length. */
typedef struct {
    int64_t cuts, scratch_per_thread, partials, total;
    int32_t threads;
} workspace_layout;

typedef struct {
    fv_schedule schedule;
    fv_phase phase;
    char *scratch, *partials;
    int64_t scratch_per_thread;
} attention_job;

static workspace_layout lay_out(const fv_attention *a, const fv_cpu_kernel *kernel,
                                const fovea_executor *on) {
    workspace_layout layout = {.threads = fv_thread_count(on)};
    layout.cuts = round_up(a->batch * (int64_t)sizeof(fv_cut), CACHE_LINE);
    layout.scratch_per_thread = kernel->scratch_bytes(a);
    layout.partials = layout.threads > 1 ? (int64_t)layout.threads * PARTIAL_BYTES_PER_THREAD : 0;
    /* One more line lets the start be aligned. */
    layout.total = CACHE_LINE + layout.cuts + layout.threads * layout.scratch_per_thread + layout.partials;
    return layout;
}

static void run_task(const void *closure, int64_t index, int32_t worker) {
    const attention_job *job = closure;
    const fv_attention *a = job->schedule.problem;
    const fv_cpu_kernel *kernel = job->schedule.kernel;
    fv_cpu_task task = fv_find_task(&job->schedule, job->phase, index);
    void *scratch = job->scratch + worker * job->scratch_per_thread;
    if (task.whole) {
        kernel->attend(a, &task.tile, scratch);
    } else if (job->phase == ATTEND) {
        kernel->attend_segment(a, &task.tile, task.segment, job->partials + task.partial, scratch);
    } else {
        kernel->join_segments(a, &task.tile, job->partials + task.partial, task.segments, scratch);
    }
}

static void fill_token(const fv_view *view, int32_t entry, int32_t token, float value) {
    if (!view->dtype) return;
    for (int32_t head = 0; head < view->shape[HEAD]; head++) {
        int64_t row = row_offset(view, entry, token, head);
        for (int32_t c = 0; c < view->shape[CHANNEL]; c++)
            store_element(view->data, view->dtype, row + channel_offset(view, c), value);
    }
}

/* Gap b + 1 follows sequence b. Only a packed batch has a gap 0, before its first sequence. */
static void fill_gap(const void *closure, int64_t index, int32_t worker) {
    (void)worker;
    const fv_attention *a = closure;
    const fv_sequences *seqs = &a->q_seqs;
    int32_t gap = (int32_t)index;
    if (!gap && !seqs->offsets) return;
    fv_span before = gap ? find_span(seqs, gap - 1) : (fv_span){0, 0, 0};
    int32_t end = seqs->offsets && gap < a->batch ? find_span(seqs, gap).first : seqs->capacity;
    for (int32_t token = before.first + before.length; token < end; token++) {
        fill_token(&a->out, before.entry, token, 0);
        fill_token(&a->lse, before.entry, token, -INFINITY);
        fill_token(&a->row_max, before.entry, token, -INFINITY);
    }
}

static void run(const fv_attention *a, const fv_cpu_kernel *kernel, const fovea_executor *on,
                const workspace_layout *layout, char *workspace) {
    workspace += -(uintptr_t)workspace % CACHE_LINE;
    attention_job job = {
        .schedule = fv_make_schedule(a, kernel, layout->threads, layout->partials, (void *)workspace),
        .scratch = workspace + layout->cuts,
        .partials = workspace + layout->cuts + layout->threads * layout->scratch_per_thread,
        .scratch_per_thread = layout->scratch_per_thread,
    };
    for (job.phase = ATTEND; job.phase < PHASES; job.phase++)
        fv_parallel_for(on, job.schedule.tasks[job.phase], run_task, &job);
    if (!lengths_are_static(&a->q_seqs) && !(a->flags & FOVEA_KEEP_PADDING))
        fv_parallel_for(on, a->batch + 1, fill_gap, a);
}

enum {
    CPU_FEATURES = BAND_FEATURES | FEATURE_ROW_RANGES | FEATURE_MASK | FEATURE_TREE_MASK | FEATURE_SOFTCAP |
                   FEATURE_ALIBI | FEATURE_BIAS | FEATURE_ODD_SCALE | FEATURE_EXTREME_CAP | FEATURE_LSE |
                   FEATURE_ROW_MAX | FEATURE_SINKS | FEATURE_OUT_SCALES | FEATURE_PAGES | FEATURE_LATENT
};

fovea_status fv_cpu_plan(const fv_attention *problem, const fovea_executor *on, fovea_plan *plan) {
    const fv_cpu_kernel *kernel;
    TRY(fv_check_features(problem, CPU_FEATURES, "the CPU"));
    TRY(fv_choose_cpu_kernel(problem, &kernel));
    plan->repacked = 0;
    plan->kernel = kernel->name;
    plan->workspace_bytes = (uint64_t)lay_out(problem, kernel, on).total;
    return FOVEA_OK;
}

fovea_status fv_cpu_attention(const fv_attention *problem, const fovea_executor *on) {
    const fv_cpu_kernel *kernel;
    TRY(fv_check_features(problem, CPU_FEATURES, "the CPU"));
    TRY(fv_choose_cpu_kernel(problem, &kernel));
    workspace_layout layout = lay_out(problem, kernel, on);
    TRY(fv_check_workspace(on, layout.total));
    void *workspace = on->workspace ? on->workspace : malloc((size_t)layout.total);
    if (!workspace)
        return fv_fail(FOVEA_OUT_OF_MEMORY, "cannot allocate a workspace of %" PRId64 " bytes", layout.total);

    /* The default count is read once, since there is scratch memory for no more. */
    fovea_executor pinned = *on;
    pinned.threads = layout.threads;
    run(problem, kernel, &pinned, &layout, workspace);
    if (!on->workspace) free(workspace);
    return FOVEA_OK;
}
