/* Running attention and holding its result to the accuracy rule. */
#include "harness/check.h"

#include <math.h>
#include <string.h>

#include "harness/append.h"

/* ---- Running ---- */

static fovea_key_lists lists_on_device(fovea_key_lists lists) {
    lists.entries = tensor_on_device(lists.entries);
    lists.counts = tensor_on_device(lists.counts);
    return lists;
}

static const fovea_second_cache *second_cache_on_device(const fovea_second_cache *given) {
    fovea_second_cache *cache = memcpy(new_scratch(sizeof *cache), given, sizeof *cache);
    fovea_tensor *tensors[] = {&cache->k, &cache->v, &cache->k_row_scales, &cache->v_row_scales};
    for (int i = 0; i < COUNT_OF(tensors); i++) *tensors[i] = tensor_on_device(*tensors[i]);
    cache->kv_seqs = sequences_on_device(cache->kv_seqs);
    cache->key_lists = lists_on_device(cache->key_lists);
    return cache;
}

fovea_attention_args attention_on_device(const fovea_attention_args *args) {
    fovea_attention_args a = *args;
    a.flags |= settings.flags;
    a.on.device = settings.device;
    if (settings.persistent && !a.on.sm_margin) a.on.sm_margin = 1;
    a.on.workspace = on_device(a.on.workspace);
    fovea_tensor *tensors[] = {
        &a.q,        &a.k,    &a.v,    &a.out,          &a.lse, &a.row_max,      &a.row_starts,
        &a.row_ends, &a.mask, &a.bias, &a.alibi_slopes, &a.q_v, &a.k_row_scales, &a.v_row_scales};
    for (int i = 0; i < COUNT_OF(tensors); i++) *tensors[i] = tensor_on_device(*tensors[i]);
    a.q_seqs = sequences_on_device(a.q_seqs);
    a.kv_seqs = sequences_on_device(a.kv_seqs);
    a.key_lists = lists_on_device(a.key_lists);
    if (a.second_cache) a.second_cache = second_cache_on_device(a.second_cache);
    a.sinks = on_device(a.sinks);
    a.dropout_state = on_device(a.dropout_state);
    a.out_scale.data = on_device(a.out_scale.data);
    if (a.append) {
        fovea_append_args *append = new_scratch(sizeof *append);
        *append = append_on_device(a.append);
        append->on.device = 0;
        a.append = append;
    }
    return a;
}

bool is_selected(const fovea_plan *plan) {
    if (settings.kernel && !strstr(plan->kernel, settings.kernel)) leave_out();
    return !case_is_decided();
}

bool follow_plan(const fovea_plan *plan, fovea_executor *on, void **workspace) {
    note("[%s%s]", plan->kernel, plan->repacked ? ", repacked" : "");
    if (!is_selected(plan)) return false;
    *workspace = one_in(4) ? NULL : new_workspace(plan->workspace_bytes);
    on->workspace = on_device(*workspace);
    on->workspace_bytes = *workspace ? plan->workspace_bytes : 0;
    upload_arrays();
    return true;
}

bool run_attention(const fovea_attention_args *args) {
    fovea_attention_args a = attention_on_device(args);
    fovea_plan plan = {.size = sizeof plan};
    void *workspace = NULL;
    if (!EXPECT_OK(fovea_attention_plan(&a, &plan)) || !follow_plan(&plan, &a.on, &workspace)) return false;
    bool ran = EXPECT_OK(fovea_attention(&a));
    download_arrays();
    accept_bytes(workspace, (int64_t)a.on.workspace_bytes);
    return ran;
}

/* ---- Comparing ---- */

static void expect_padding(const fovea_attention_args *results, place at) {
    bool right = (!results->lse.dtype || get(&results->lse, at, 0) == -INFINITY) &&
                 (!results->row_max.dtype || get(&results->row_max, at, 0) == -INFINITY);
    for (int64_t c = 0; c < results->out.shape[3]; c++) right = right && get(&results->out, at, c) == 0;
    if (!right)
        fail("padding row [%d, %d, %d] is not 0, -inf, -inf", (int)at.entry, (int)at.token, (int)at.head);
}

/* Rows outside every sequence are cleared, or left as they were. */
static void accept_outputs(const fovea_attention_args *a, const fovea_attention_args *results) {
    int64_t tokens = a->out.shape[1];
    bool *used = new_scratch(a->out.shape[0] * tokens);
    for (int64_t b = 0; b < sequence_count(a); b++) {
        place first = locate(&a->q, &a->q_seqs, NULL, b, 0, 0);
        memset(used + first.entry * tokens + first.token, true,
               (size_t)sequence_length(&a->q, &a->q_seqs, b));
    }
    for (int64_t row = 0; row < row_count(&a->out); row++) {
        place at = nth_row(&a->out, row);
        if (!used[at.entry * tokens + at.token]) {
            if (a->flags & FOVEA_KEEP_PADDING) continue;
            expect_padding(results, at);
        }
        accept_row(&a->out, at);
        accept_row(&a->lse, at);
        accept_row(&a->row_max, at);
    }
}

sampling case_sample(void) {
    return (sampling){by_size(100, 40, 200) * 1e6, case_seed()};
}

void expect_verdict(verdict v) {
    if (v.fault[0]) fail("%s", v.fault);
    if (!case_is_decided() && v.rows) note("error=%.2g", v.error);
}

void compare_attention(const fovea_attention_args *a) {
    fovea_attention_args results = *a;
    results.out = tensor_result(a->out);
    results.lse = tensor_result(a->lse);
    results.row_max = tensor_result(a->row_max);
    expect_verdict(judge_attention(&results, case_sample()));
    accept_outputs(a, &results);
}

void check_attention(const fovea_attention_args *args) {
    if (!run_attention(args)) return;
    compare_attention(args);
    expect_no_other_writes();
}

void check_problem(const problem *description) {
    if (case_is_decided()) return;
    fovea_attention_args args = make_attention(description);
    check_attention(&args);
}

void expect_refusal(fovea_status status, fovea_status expected, const char *words) {
    const char *message = status == FOVEA_OK ? "" : fovea_last_error();
    if (status != expected || !strstr(message, words))
        fail("expected %s with \"%s\", got %s: %s", fovea_status_name(expected), words,
             fovea_status_name(status), message);
}

void expect_nothing_written(void) {
    download_arrays();
    expect_no_other_writes();
}
