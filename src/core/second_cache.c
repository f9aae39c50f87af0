/* Each cache is a problem of its own, with whichever kernel suits it. The two run in turn and leave fp32
 * results in the workspace. The back end then joins those, and applies all that must happen only once: the
 * sinks, the output's scale and its rounding. */
#include "core/second_cache.h"

#include "core/backend.h"
#include "core/status.h"

enum { PART_ALIGNMENT = 256 };
#define MOST_ROWS ((int64_t)1 << 48) /* so that no count of bytes overflows */

typedef struct {
    fv_attention problems[CACHES];
    fv_join join;
    fovea_executor on;
    int64_t result_bytes; /* the start of the workspace. The rest serves each problem in turn */
    fovea_plan plan;
} two_caches;

/* Lays out a view with the rows of Q, at `*bytes` past `memory`. That is null while planning. */
static fv_view take_result(const fv_view *q, int32_t channels, int32_t pitch, char *memory, int64_t *bytes) {
    fv_view view = {.data = memory ? memory + *bytes : NULL,
                    .stride[CHANNEL] = channels > 1,
                    .shape = {q->shape[BATCH], q->shape[TOKEN], q->shape[HEAD], channels},
                    .dtype = FOVEA_F32};
    int64_t elements = pitch;
    for (int axis = HEAD; axis >= BATCH; axis--) {
        view.stride[axis] = view.shape[axis] > 1 ? elements : 0;
        elements *= view.shape[axis];
    }
    *bytes += round_up(elements * (int64_t)sizeof(float), PART_ALIGNMENT);
    return view;
}

/* Points both problems' outputs, and the join's parts, at `memory`. */
static void place_results(two_caches *call, char *memory) {
    int64_t *bytes = &call->result_bytes;
    *bytes = 0;
    for (int i = 0; i < CACHES; i++) {
        fv_attention *a = &call->problems[i];
        a->out = take_result(&a->q, a->dim_v, (int32_t)round_up(a->dim_v, PART_CHANNELS), memory, bytes);
        a->lse = take_result(&a->q, 1, 1, memory, bytes);
        if (a->row_max.dtype) a->row_max = take_result(&a->q, 1, 1, memory, bytes);
        call->join.parts[i] = (fv_result){a->out, a->lse, a->row_max};
    }
}

static fv_attention as_part(const fv_attention *whole) {
    fv_attention a = *whole;
    a.sinks = NULL;
    a.out_scale = (fv_scale){.value = 1, .blocks = 1, .heads_per_entry = a.heads};
    a.flags &= ~(uint32_t)FOVEA_KEEP_PADDING;
    a.features &= ~(uint32_t)(FEATURE_SECOND_CACHE | FEATURE_SINKS | FEATURE_OUT_SCALES);
    a.features |= FEATURE_LSE;
    return a;
}

static fovea_status prepare(const fv_attention *first, const fv_attention *second, const fovea_executor *on,
                            two_caches *call) {
    *call = (two_caches){.on = *on};
    if ((int64_t)first->q.shape[BATCH] * first->q.shape[TOKEN] > MOST_ROWS / first->heads)
        return fv_fail(FOVEA_UNSUPPORTED, "q has too many rows for a second cache");
    call->problems[0] = as_part(first);
    call->problems[1] = as_part(second);
    call->join.call = *first;
    place_results(call, NULL);

    fovea_plan other;
    TRY(backend_of(on->device)->plan(&call->problems[0], on, &call->plan));
    TRY(fv_name_failure("second_cache", backend_of(on->device)->plan(&call->problems[1], on, &other)));
    call->plan.repacked |= other.repacked;
    if (other.workspace_bytes > call->plan.workspace_bytes)
        call->plan.workspace_bytes = other.workspace_bytes;
    call->plan.workspace_bytes += (uint64_t)call->result_bytes;
    return FOVEA_OK;
}

static fovea_status run(void *closure, char *workspace) {
    two_caches *call = closure;
    const fv_backend *backend = backend_of(call->on.device);
    place_results(call, workspace);
    call->on.workspace = workspace + call->result_bytes;
    call->on.workspace_bytes = call->plan.workspace_bytes - (uint64_t)call->result_bytes;
    for (int i = 0; i < CACHES; i++) TRY(backend->attention(&call->problems[i], &call->on));
    return backend->join(&call->join, &call->on);
}

fovea_status fv_plan_two_caches(const fv_attention *first, const fv_attention *second,
                                const fovea_executor *on, fovea_plan *plan) {
    two_caches call;
    TRY(prepare(first, second, on, &call));
    *plan = call.plan;
    return FOVEA_OK;
}

fovea_status fv_attend_two_caches(const fv_attention *first, const fv_attention *second,
                                  const fovea_executor *on) {
    two_caches call;
    TRY(prepare(first, second, on, &call));
    int64_t bytes = (int64_t)call.plan.workspace_bytes;
    TRY(fv_check_workspace(on, bytes));
    return on->workspace ? run(&call, on->workspace)
                         : backend_of(on->device)->with_scratch(on, bytes, run, &call);
}
