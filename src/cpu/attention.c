/* An attention call on the CPU: lays out the workspace, runs the schedule and fills padding rows. */
#include "core/status.h"
#include "cpu/cpu.h"
#include "cpu/padding.h"
#include "cpu/parallel.h"
#include "cpu/schedule.h"
#include "cpu/workspace.h"

/* Room for partial results, per thread. A sequence whose segments do not fit keeps its tiles whole. */
enum { PARTIAL_BYTES_PER_THREAD = 4 << 20 };

typedef struct {
    const fv_attention *problem;
    const fv_cpu_kernel *kernel;
    fovea_executor on;
    /* The workspace's parts, in order. None depends on a sequence's length. */
    int64_t cut_bytes, scratch_bytes /* for each thread */, partial_bytes;

    char *scratch, *partials;
    fv_schedule schedule;
    fv_phase phase;
} attention_job;

static void run_task(const void *closure, int64_t index, int32_t worker) {
    const attention_job *job = closure;
    const fv_attention *a = job->problem;
    fv_cpu_task task = fv_find_task(&job->schedule, job->phase, index);
    if (!task.tile.rows) return;
    void *scratch = job->scratch + worker * job->scratch_bytes;
    if (task.whole) {
        job->kernel->attend(a, &task.tile, scratch);
    } else if (job->phase == ATTEND) {
        job->kernel->attend_segment(a, &task.tile, task.segment, job->partials + task.partial, scratch);
    } else {
        job->kernel->join_segments(a, &task.tile, job->partials + task.partial, task.segments, scratch);
    }
}

static fovea_status run(void *closure, char *memory) {
    attention_job *job = closure;
    const fv_attention *a = job->problem;
    job->scratch = memory + job->cut_bytes;
    job->partials = job->scratch + job->on.threads * job->scratch_bytes;
    job->schedule =
        fv_make_schedule(a, job->kernel, (int32_t)job->on.threads, job->partial_bytes, (fv_cut *)memory);
    for (job->phase = ATTEND; job->phase < PHASES; job->phase++)
        fv_parallel_for(&job->on, job->schedule.tasks[job->phase], run_task, job);

    if (a->flags & FOVEA_KEEP_PADDING) return FOVEA_OK;
    fv_fill_padding(&job->on, &a->out, &a->q_seqs, a->batch, 0);
    fv_fill_padding(&job->on, &a->lse, &a->q_seqs, a->batch, -INFINITY);
    fv_fill_padding(&job->on, &a->row_max, &a->q_seqs, a->batch, -INFINITY);
    return FOVEA_OK;
}

static fovea_status open_job(const fv_attention *problem, const fovea_executor *on, attention_job *job) {
    *job = (attention_job){.problem = problem, .on = fv_pin_threads(on)};
    TRY(fv_choose_cpu_kernel(problem, &job->kernel));
    job->cut_bytes = round_up(problem->batch * (int64_t)sizeof(fv_cut), CACHE_LINE);
    job->scratch_bytes = job->kernel->scratch_bytes(problem);
    job->partial_bytes = job->on.threads > 1 ? job->on.threads * PARTIAL_BYTES_PER_THREAD : 0;
    return FOVEA_OK;
}

static int64_t job_bytes(const attention_job *job) {
    return job->cut_bytes + job->on.threads * job->scratch_bytes + job->partial_bytes;
}

fovea_status fv_cpu_plan(const fv_attention *problem, const fovea_executor *on, fovea_plan *plan) {
    attention_job job;
    TRY(open_job(problem, on, &job));
    plan->repacked = 0;
    plan->kernel = job.kernel->name;
    plan->workspace_bytes = fv_workspace_bytes(job_bytes(&job));
    return FOVEA_OK;
}

fovea_status fv_cpu_attention(const fv_attention *problem, const fovea_executor *on) {
    attention_job job;
    TRY(open_job(problem, on, &job));
    return fv_with_workspace(on, job_bytes(&job), run, &job);
}
