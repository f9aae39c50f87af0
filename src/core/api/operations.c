/* The entries of the operations: read the struct, validate, check contents, call the back end. */
#include <string.h>

#include "core/second_cache.h"
#include "core/validate/arguments.h"
#include "core/validate/contents.h"
#include "core/validate/validate.h"

/* Points `args`, the caller's sized struct, at one of this version's size, using `storage` if needed. */
#define READ_STRUCT(name, args, storage)                                                     \
    do {                                                                                     \
        const void *known_ = NULL;                                                           \
        REQUIRE(args, "%s is null", name);                                                   \
        TRY(fv_read_struct(name, args, (args)->size, sizeof(storage), &(storage), &known_)); \
        (args) = known_;                                                                     \
    } while (0)

static bool checks_contents(const fovea_executor *on, uint32_t flags) {
    return on->device == FOVEA_CPU || flags & FOVEA_CHECK;
}

/* A call with nothing to write succeeds if its device exists. */
static fovea_status do_nothing(const fovea_executor *on) {
    fovea_device_info info = {.size = sizeof info};
    return on->device == FOVEA_CPU ? FOVEA_OK : fovea_device_describe(on->device, &info);
}

/* Gives the caller as much of `result` as its struct holds. */
static fovea_status return_plan(fovea_plan result, fovea_plan *plan) {
    const fovea_plan *given = plan;
    fovea_plan storage;
    READ_STRUCT("plan", given, storage);
    result.size = plan->size;
    memcpy(plan, &result, plan->size < sizeof result ? plan->size : sizeof result);
    return FOVEA_OK;
}

/* ---- Append ---- */

static fovea_status run_append(const fv_append *a, const fovea_executor *on) {
    bool idle = !a->batch || (is_empty(&a->k) && is_empty(&a->v) && is_empty(&a->q) && !a->new_lengths);
    return idle ? do_nothing(on) : backend_of(on->device)->append(a, on);
}

fovea_status fovea_append(const fovea_append_args *args) {
    fovea_append_args storage;
    fv_append problem;
    READ_STRUCT("args", args, storage);
    TRY(fv_validate_append(args, false, &problem));
    if (checks_contents(&args->on, args->flags))
        TRY(fv_check_append_contents(backend_of(args->on.device), &args->on, &problem));
    return run_append(&problem, &args->on);
}

/* ---- Attention ---- */

/* Attention, and the append that may come before it. */
typedef struct {
    fv_attention attention;
    fv_attention second; /* with FEATURE_SECOND_CACHE */
    fv_append append;
    uint32_t flags; /* of both */
} chain;

static bool has_second_cache(const chain *c) {
    return c->attention.features & FEATURE_SECOND_CACHE;
}

static fovea_status validate_chained_append(const fovea_append_args *args, bool planning, chain *c) {
    fovea_append_args storage;
    READ_STRUCT("append", args, storage);
    TRY(fv_check_zero("on", &args->on, sizeof args->on, "here, since attention's executor runs both"));
    TRY(fv_validate_append(args, planning, &c->append));
    const int32_t *lengths = planning ? NULL : args->new_lengths;
    bool feeds = lengths && (lengths == c->attention.kv_seqs.lengths ||
                             (has_second_cache(c) && lengths == c->second.kv_seqs.lengths));
    REQUIRE(!feeds || c->append.batch == c->attention.batch,
            "new_lengths has %d sequences, but as kv_seqs.lengths it must have attention's %d",
            c->append.batch, c->attention.batch);
    c->flags |= args->flags;
    return FOVEA_OK;
}

static fovea_status validate_second_cache(const fovea_attention_args *args, bool planning, chain *c) {
    fovea_second_cache storage;
    const fovea_second_cache *cache = args->second_cache;
    READ_STRUCT("second_cache", cache, storage);
    return fv_name_failure("second_cache",
                           fv_validate_second_cache(args, &c->attention, cache, planning, &c->second));
}

static fovea_status validate_chain(const fovea_attention_args *args, bool planning, chain *c) {
    TRY(fv_validate_attention(args, planning, &c->attention));
    c->flags = args->flags;
    if (args->second_cache) TRY(validate_second_cache(args, planning, c));
    return args->append ? fv_name_failure("append", validate_chained_append(args->append, planning, c))
                        : FOVEA_OK;
}

static bool writes_nothing(const fv_attention *a) {
    return is_empty(&a->out) && is_empty(&a->lse) && is_empty(&a->row_max);
}

static fovea_status plan_attention(const chain *c, const fovea_executor *on, fovea_plan *plan) {
    *plan = (fovea_plan){.kernel = "none"};
    if (writes_nothing(&c->attention)) return do_nothing(on);
    return has_second_cache(c) ? fv_plan_two_caches(&c->attention, &c->second, on, plan)
                               : backend_of(on->device)->plan(&c->attention, on, plan);
}

static fovea_status run_attention(const chain *c, const fovea_executor *on) {
    if (writes_nothing(&c->attention)) return do_nothing(on);
    return has_second_cache(c) ? fv_attend_two_caches(&c->attention, &c->second, on)
                               : backend_of(on->device)->attention(&c->attention, on);
}

/* Anticipates the back end's refusals, which would come only after an append had written. */
static fovea_status check_plan(const chain *c, const fovea_executor *on) {
    fovea_plan plan;
    TRY(plan_attention(c, on, &plan));
    return fv_check_workspace(on, (int64_t)plan.workspace_bytes);
}

fovea_status fovea_attention(const fovea_attention_args *args) {
    fovea_attention_args storage;
    chain c;
    READ_STRUCT("args", args, storage);
    TRY(validate_chain(args, false, &c));
    const fovea_executor *on = &args->on;
    if (checks_contents(on, c.flags))
        TRY(fv_check_attention_contents(backend_of(on->device), on, &c.attention,
                                        has_second_cache(&c) ? &c.second : NULL,
                                        args->append ? &c.append : NULL));
    if (args->append) {
        TRY(check_plan(&c, on));
        TRY(run_append(&c.append, on));
    }
    return run_attention(&c, on);
}

fovea_status fovea_attention_plan(const fovea_attention_args *args, fovea_plan *plan) {
    fovea_attention_args storage;
    fovea_plan result;
    chain c;
    READ_STRUCT("args", args, storage);
    TRY(validate_chain(args, true, &c));
    TRY(plan_attention(&c, &args->on, &result));
    return return_plan(result, plan);
}

/* ---- Backward ---- */

typedef struct {
    fv_backward problem;
    fovea_executor on;
    uint32_t flags; /* of both passes */
} backward_call;

static fovea_status validate_backward(const fovea_backward_args *args, bool planning, backward_call *call) {
    fovea_backward_args storage;
    fovea_attention_args forward_storage;
    READ_STRUCT("args", args, storage);
    const fovea_attention_args *forward = args->forward;
    READ_STRUCT("forward", forward, forward_storage);
    call->on = args->on;
    call->flags = args->flags | forward->flags;
    return fv_validate_backward(args, forward, planning, &call->problem);
}

static bool has_no_gradients(const fv_backward *b) {
    return is_empty(&b->dq) && is_empty(&b->dk) && is_empty(&b->dv) && is_empty(&b->d_bias) &&
           !(b->d_sinks && b->forward.heads);
}

fovea_status fovea_attention_backward(const fovea_backward_args *args) {
    backward_call call = {0};
    TRY(validate_backward(args, false, &call));
    const fv_backend *backend = backend_of(call.on.device);
    if (checks_contents(&call.on, call.flags))
        TRY(fv_check_attention_contents(backend, &call.on, &call.problem.forward, NULL, NULL));
    return has_no_gradients(&call.problem) ? do_nothing(&call.on)
                                           : backend->backward(&call.problem, &call.on);
}

fovea_status fovea_attention_backward_plan(const fovea_backward_args *args, fovea_plan *plan) {
    backward_call call = {0};
    fovea_plan result = {.kernel = "none"};
    TRY(validate_backward(args, true, &call));
    const fv_backend *backend = backend_of(call.on.device);
    TRY(has_no_gradients(&call.problem) ? do_nothing(&call.on)
                                        : backend->plan_backward(&call.problem, &call.on, &result));
    return return_plan(result, plan);
}

/* ---- Merge and quantize ---- */

fovea_status fovea_merge(const fovea_merge_args *args) {
    fovea_merge_args storage;
    fv_merge problem;
    READ_STRUCT("args", args, storage);
    TRY(fv_validate_merge(args, &problem));
    if (is_empty(&problem.out) && is_empty(&problem.lse)) return do_nothing(&args->on);
    return backend_of(args->on.device)->merge(&problem, &args->on);
}

fovea_status fovea_quantize(const fovea_quantize_args *args) {
    fovea_quantize_args storage;
    fv_quantize problem;
    READ_STRUCT("args", args, storage);
    TRY(fv_validate_quantize(args, &problem));
    /* Sequences without tokens still have scales and a mean to write. */
    if (!problem.batch) return do_nothing(&args->on);
    const fv_backend *backend = backend_of(args->on.device);
    if (checks_contents(&args->on, args->flags))
        TRY(fv_check_quantize_contents(backend, &args->on, &problem));
    return backend->quantize(&problem, &args->on);
}
