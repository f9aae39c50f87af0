/* Append, merge and quantize: each fills its struct from a call's arguments and runs without the GIL.
 * Outputs arrive among the arguments; the package allocates them. */
#include "call.h"

/* ---- Append ---- */

void fv_take_append(fv_call *call, fovea_append_args *a) {
    fv_array k = fv_read_array(call, "k", fv_take(call, "k"), READ);
    int64_t batch = k.shape[0];
    a->new_seqs.offsets = fv_take_offsets(call, "offsets", &batch);
    fv_array destinations = fv_read_array(call, "destinations", fv_take(call, "destinations"), READ);
    /* Tokens with their own destinations need no offsets to be packed. */
    bool loose = destinations.dtype && k.rank == 3 && !a->new_seqs.offsets;
    if (loose) batch = 1;
    const char *axes = axes_of(loose || a->new_seqs.offsets, "bthc");
    a->batch = batch;
    a->k = fv_as_tensor(call, "k", k, axes);
    a->v = fv_take_tensor(call, "v", axes, READ);
    a->new_seqs.lengths = take_per_sequence(call, "counts", batch);

    a->k_cache = fv_take_cache(call, "k_cache", "bthc", WRITE, &a->k_row_scales);
    a->v_cache = fv_take_cache(call, "v_cache", "bthc", WRITE, &a->v_row_scales);
    a->k_cache.scale = fv_take_scale(call, "k_scale", batch, READ);
    a->v_cache.scale = fv_take_scale(call, "v_scale", batch, READ);
    a->cache_seqs.lengths = take_per_sequence(call, "lengths", batch);
    a->cache_seqs.starts = take_per_sequence(call, "starts", batch);
    a->cache_seqs.slots = take_per_sequence(call, "slots", batch);
    a->cache_seqs.pages = fv_take_page_table(call);
    a->destinations =
        fv_as_vector(call, "destinations", &destinations, DTYPE_I64, a->k.shape[0] * a->k.shape[1]);
    a->new_lengths = fv_take_vector(call, "new_lengths", FOVEA_I32, batch, WRITE);

    a->cos = fv_take_tensor(call, "cos", "tc", READ);
    a->sin = fv_take_tensor(call, "sin", "tc", READ);
    a->positions = take_per_sequence(call, "positions", batch);
    a->q_seqs.offsets = take_per_sequence(call, "q_offsets", batch + 1);
    a->q = fv_take_tensor(call, "q", axes_of(loose || a->q_seqs.offsets, "bthc"), READ);
    a->q_out = fv_take_tensor(call, "q_out", axes_of(loose || a->q_seqs.offsets, "bthc"), WRITE);
    a->k_mean = fv_take_tensor(call, "k_mean", "b|hc", READ);

    a->flags |= fv_take_flag(call, "hadamard", FOVEA_HADAMARD);
    a->flags |= fv_take_flag(call, "interleaved", FOVEA_ROTARY_INTERLEAVED);
    a->flags |= fv_take_flag(call, "fixed_query", FOVEA_ROTARY_FIXED_QUERY);
    a->flags |= fv_take_flag(call, "check", FOVEA_CHECK);
    a->on = fv_take_executor(call);
}

PyObject *fv_py_append(PyObject *Py_UNUSED(module), PyObject *args) {
    fv_call call;
    fovea_append_args a = {.size = sizeof a};
    fv_open_call(&call, "append", args);
    fv_take_append(&call, &a);
    RUN(&call, fovea_append(&a));
    return fv_close_call(&call);
}

/* ---- Merge ---- */

/* Removes the axis that counts an array's parts. Returns its size, and sets its stride. */
static int64_t unstack(fv_array *array, int64_t *stride) {
    int64_t count = array->shape[0];
    *stride = array->stride[0];
    if (array->rank > 0) array->rank--;
    memmove(array->shape, array->shape + 1, sizeof array->shape - sizeof array->shape[0]);
    memmove(array->stride, array->stride + 1, sizeof array->stride - sizeof array->stride[0]);
    return count;
}

static fovea_parts read_parts(fv_call *call, PyObject *outs, PyObject *lses, bool stacked, bool *packed) {
    fovea_parts parts = {0};
    bool is_first = !call->first;
    fv_array out = fv_read_array(call, "outs", outs, READ), lse = fv_read_array(call, "lses", lses, READ);
    if (stacked) {
        parts.count = unstack(&out, &parts.out_stride);
        if (unstack(&lse, &parts.lse_stride) != parts.count || parts.count == 0)
            fv_refuse(call, PyExc_ValueError, "outs and lses must hold as many parts, and at least one");
    }
    if (is_first) *packed = out.rank == 3;
    parts.out = fv_as_tensor(call, "a part of outs", out, axes_of(*packed, "bthc"));
    parts.lse = fv_as_tensor(call, "a part of lses", lse, axes_of(*packed, "bth"));
    return parts;
}

static void take_merge(fv_call *call, fovea_merge_args *a, fovea_parts parts[FOVEA_MAX_PART_GROUPS]) {
    PyObject *outs = fv_take(call, "outs"), *lses = fv_take(call, "lses");
    bool stacked = fv_take_flag(call, "stacked", 1), packed = false;
    Py_ssize_t groups = outs && lses && PyList_Check(outs) && PyList_Check(lses) ? PyList_Size(outs) : 0;
    if (groups < 1 || groups > FOVEA_MAX_PART_GROUPS || PyList_Size(lses) != groups)
        fv_refuse(call, PyExc_ValueError, "outs and lses must hold as many parts, and at least one");
    for (Py_ssize_t i = 0; i < groups && !call->failed; i++)
        parts[i] = read_parts(call, PyList_GetItem(outs, i), PyList_GetItem(lses, i), stacked, &packed);

    a->parts = parts;
    a->part_groups = groups;
    a->out = fv_take_tensor(call, "out", axes_of(packed, "bthc"), WRITE);
    a->lse = fv_take_tensor(call, "lse", axes_of(packed, "bth"), WRITE);
    a->sinks = fv_take_vector(call, "sinks", FOVEA_F32, a->out.shape[2], READ);
    a->on = fv_take_executor(call);
}

PyObject *fv_py_merge(PyObject *Py_UNUSED(module), PyObject *args) {
    fv_call call;
    fovea_parts parts[FOVEA_MAX_PART_GROUPS];
    fovea_merge_args a = {.size = sizeof a};
    fv_open_call(&call, "merge", args);
    take_merge(&call, &a, parts);
    RUN(&call, fovea_merge(&a));
    return fv_close_call(&call);
}

/* ---- Quantize ---- */

static void take_quantize(fv_call *call, fovea_quantize_args *a) {
    fv_array q = fv_read_array(call, "q", fv_take(call, "q"), READ);
    fv_array k = fv_read_array(call, "k", fv_take(call, "k"), READ);
    fv_array v = fv_read_array(call, "v", fv_take(call, "v"), READ);
    int64_t batch = a->batch = fv_take_integer(call, "batch");
    a->q_seqs.offsets = take_per_sequence(call, "q_offsets", batch + 1);
    a->q_seqs.lengths = take_per_sequence(call, "q_lengths", batch);
    a->q_seqs.max_length = fv_take_integer(call, "max_q_length");
    a->kv_seqs.offsets = take_per_sequence(call, "kv_offsets", batch + 1);
    a->kv_seqs.lengths = take_per_sequence(call, "kv_lengths", batch);
    a->kv_seqs.starts = take_per_sequence(call, "kv_starts", batch);
    a->kv_seqs.max_length = fv_take_integer(call, "max_kv_length");

    const char *q_axes = axes_of(a->q_seqs.offsets, "bthc"), *kv_axes = axes_of(a->kv_seqs.offsets, "bthc");
    a->q = fv_as_tensor(call, "q", q, q_axes);
    a->k = fv_as_tensor(call, "k", k, kv_axes);
    a->v = fv_as_tensor(call, "v", v, kv_axes);
    a->q_out = fv_take_tensor(call, "q_out", q_axes, WRITE);
    a->k_out = fv_take_tensor(call, "k_out", kv_axes, WRITE);
    a->v_out = fv_take_tensor(call, "v_out", kv_axes, WRITE);
    a->q_out.scale = fv_take_scale(call, "q_scale", batch, WRITE);
    a->k_out.scale = fv_take_scale(call, "k_scale", batch, WRITE);
    a->v_out.scale = fv_take_scale(call, "v_scale", batch, WRITE);
    a->k_mean = fv_take_tensor(call, "k_mean", "bhc", WRITE);
    a->q_dot_mean = fv_take_tensor(call, "q_dot_mean", axes_of(a->q_seqs.offsets, "bth"), WRITE);

    a->mean_keys = fv_take_integer(call, "mean_keys");

    a->flags |= fv_take_flag(call, "hadamard", FOVEA_HADAMARD);
    a->flags |= fv_take_flag(call, "check", FOVEA_CHECK);
    a->on = fv_take_executor(call);
}

PyObject *fv_py_quantize(PyObject *Py_UNUSED(module), PyObject *args) {
    fv_call call;
    fovea_quantize_args a = {.size = sizeof a};
    fv_open_call(&call, "quantize", args);
    take_quantize(&call, &a);
    RUN(&call, fovea_quantize(&a));
    return fv_close_call(&call);
}
