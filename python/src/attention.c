/* Attention's two passes: each fills its struct from a call's arguments and runs without the GIL. Outputs
 * arrive among the arguments; the package allocates them. */
#include "call.h"

/* The axes of a call's arrays, as view.c spells them. A gradient has those of its input. */
typedef struct {
    const char *q, *kv, *out, *lse, *bias;
} call_axes;

static void take_window(fv_call *call, fovea_attention_args *a) {
    PyObject *window = fv_take(call, "window");
    if (!window) return;
    PyObject *pair = fv_as_pair(call, window);
    if (!pair) {
        fv_refuse(call, PyExc_TypeError, "window must be a pair (left, right), not %R", window);
        return;
    }
    PyObject *left = PyTuple_GetItem(pair, 0), *right = PyTuple_GetItem(pair, 1);
    if (left != Py_None) {
        a->flags |= FOVEA_HAS_WINDOW_LEFT;
        a->window_left = fv_as_integer(call, "window[0]", left);
    }
    if (right != Py_None) {
        a->flags |= FOVEA_HAS_WINDOW_RIGHT;
        a->window_right = fv_as_integer(call, "window[1]", right);
    }
    if (a->window_left < 0 || a->window_right < 0)
        fv_refuse(call, PyExc_ValueError, "window is %R, but a side cannot be negative; None is unbounded",
                  window);
}

static void take_mask(fv_call *call, fovea_attention_args *a, const char *name, int32_t dtype,
                      uint32_t flags) {
    PyObject *object = fv_take(call, name);
    if (!object) return;
    if (a->mask.dtype) fv_refuse(call, PyExc_ValueError, "give only one of mask, mask_bits and tree_mask");
    fv_array array = fv_read_array(call, name, object, READ);
    /* Bits cannot stand for any number of keys, so pack_mask() leaves a single column as it is. */
    bool one_column = array.dtype == FOVEA_BOOL && array.rank && array.shape[array.rank - 1] == 1;
    if (!one_column) fv_require_dtype(call, name, &array, dtype);
    a->mask = fv_as_mask(call, name, array, axes_of(a->q_seqs.offsets, "bht|k"));
    a->flags |= flags;
}

/* A number, or an array that holds a seed and an offset. */
static void take_dropout(fv_call *call, fovea_attention_args *a) {
    a->dropout_p = fv_as_double(call, "dropout_p", fv_take(call, "dropout_p"));
    PyObject *seed = fv_take(call, "dropout_seed");
    if (!seed) {
        if (a->dropout_p > 0)
            fv_refuse(call, PyExc_ValueError, "dropout_p needs a dropout_seed, the same in both passes");
        return;
    }
    fv_array state = {0};
    if (PyObject_HasAttrString(seed, "__dlpack__")) state = fv_read_array(call, "dropout_seed", seed, READ);
    if (state.rank) {
        a->dropout_state = fv_as_vector(call, "dropout_seed", &state, DTYPE_I64, 2);
    } else if (!call->failed) {
        a->dropout_seed = PyLong_AsUnsignedLongLongMask(seed);
        if (PyErr_Occurred())
            fv_refuse(call, PyExc_TypeError, "dropout_seed must be an integer or an array, not %R", seed);
    }
}

static void take_key_lists(fv_call *call, fovea_key_lists *lists, bool packed) {
    PyObject *entries = fv_take(call, "key_lists"), *counts = fv_take(call, "key_counts");
    if (entries)
        lists->entries = fv_as_indices(call, "key_lists", fv_read_array(call, "key_lists", entries, READ),
                                       axes_of(packed, "blhn"));
    if (counts)
        lists->counts = fv_as_indices(call, "key_counts", fv_read_array(call, "key_counts", counts, READ),
                                      axes_of(packed, "blh"));
    lists->query_block = fv_take_integer(call, "query_block");
    lists->key_block = fv_take_integer(call, "key_block");
}

/* Where to put all that a call says about one cache. Attention's struct and a second cache's name it alike.
 */
typedef struct {
    fovea_tensor *k, *v, *k_row_scales, *v_row_scales;
    fovea_sequences *seqs;
    fovea_key_lists *lists;
    uint32_t *flags;
} cache_fields;

#define CACHE_FIELDS(s)                                                                      \
    ((cache_fields){&(s)->k, &(s)->v, &(s)->k_row_scales, &(s)->v_row_scales, &(s)->kv_seqs, \
                    &(s)->key_lists, &(s)->flags})

/* `axes` are those of an array that is not packed. */
static void take_keys(fv_call *call, const fovea_attention_args *a, const char *axes, cache_fields to) {
    int64_t batch = a->batch;
    to.seqs->offsets = take_per_sequence(call, "kv_offsets", batch + 1);
    axes = axes_of(to.seqs->offsets, axes);
    *to.k = fv_take_cache(call, "k", axes, READ, to.k_row_scales);
    *to.v = fv_take_cache(call, "v", axes, READ, to.v_row_scales);
    to.k->scale = fv_take_scale(call, "k_scale", batch, READ);
    to.v->scale = fv_take_scale(call, "v_scale", batch, READ);

    to.seqs->lengths = take_per_sequence(call, "kv_lengths", batch);
    to.seqs->starts = take_per_sequence(call, "kv_starts", batch);
    to.seqs->slots = take_per_sequence(call, "kv_slots", batch);
    to.seqs->pages = fv_take_page_table(call);
    to.seqs->max_length = fv_take_integer(call, "max_kv_length");

    take_key_lists(call, to.lists, a->q_seqs.offsets);
    *to.flags |= fv_take_flag(call, "whole_cache", FOVEA_WHOLE_CACHE);
}

static call_axes take_operands(fv_call *call, fovea_attention_args *a, fv_access results) {
    /* The first array that is read names the call's device, so it must be `q`. */
    fv_array q = fv_read_array(call, "q", fv_take(call, "q"), READ);
    a->batch = q.shape[0];
    a->q_seqs.offsets = fv_take_offsets(call, "q_offsets", &a->batch);
    int64_t batch = a->batch;
    bool packed = a->q_seqs.offsets;
    /* PyTorch's order of axes, which spares its scaled_dot_product_attention four transposes. */
    const char *in = fv_take_flag(call, "heads_first", 1) ? "bhtc" : "bthc";
    const char *out = fv_take_flag(call, "out_heads_first", 1) ? "bhtc" : "bthc";

    take_keys(call, a, in, CACHE_FIELDS(a));
    call_axes axes = {.q = axes_of(packed, in),
                      .kv = axes_of(a->kv_seqs.offsets, in),
                      .out = axes_of(packed, out),
                      .lse = axes_of(packed, "bth"),
                      .bias = axes_of(packed, "bht|k")};

    a->q = fv_as_tensor(call, "q", q, axes.q);
    a->q_v = fv_take_tensor(call, "q_v", axes.q, READ);
    a->q_seqs.lengths = take_per_sequence(call, "q_lengths", batch);
    a->q_seqs.max_length = fv_take_integer(call, "max_q_length");

    a->out = fv_take_tensor(call, "out", axes.out, results);
    a->lse = fv_take_tensor(call, "lse", axes.lse, results);
    a->row_max = fv_take_tensor(call, "row_max", axes.lse, results);

    a->q.scale = fv_take_scale(call, "q_scale", batch, READ);
    a->out_scale = fv_take_scale(call, "out_scale", batch, READ);
    return axes;
}

/* All but the executor. The backward pass only reads the forward pass's results. */
static call_axes take_attention(fv_call *call, fovea_attention_args *a, fv_access results) {
    call_axes axes = take_operands(call, a, results);
    bool packed = a->q_seqs.offsets;

    a->flags |= fv_take_flag(call, "causal", FOVEA_CAUSAL);
    a->flags |= fv_take_flag(call, "top_left", FOVEA_TOP_LEFT);
    take_window(call, a);
    a->chunk = fv_take_integer(call, "chunk");
    a->row_starts = fv_take_tensor(call, "row_starts", axes_of(packed, "b|t"), READ);
    a->row_ends = fv_take_tensor(call, "row_ends", axes_of(packed, "b|t"), READ);
    take_mask(call, a, "mask", FOVEA_BOOL, 0);
    take_mask(call, a, "mask_bits", DTYPE_U8, 0);
    take_mask(call, a, "tree_mask", FOVEA_BOOL, FOVEA_TREE_MASK);

    PyObject *scale = fv_take(call, "scale");
    if (scale) a->flags |= FOVEA_HAS_SCALE;
    a->scale = (float)fv_as_double(call, "scale", scale);
    a->softcap = (float)fv_as_double(call, "softcap", fv_take(call, "softcap"));
    a->alibi_slopes = fv_take_tensor(call, "alibi_slopes", "b|h", READ);
    a->bias = fv_take_tensor(call, "bias", axes.bias, READ);
    a->sinks = fv_take_vector(call, "sinks", FOVEA_F32, a->q.shape[2], READ);
    a->flags |= fv_take_flag(call, "lse_without_sink", FOVEA_LSE_WITHOUT_SINK);
    take_dropout(call, a);

    a->splits = fv_take_integer(call, "splits");
    a->flags |= fv_take_flag(call, "batch_invariant", FOVEA_BATCH_INVARIANT);
    a->flags |= fv_take_flag(call, "keep_padding", FOVEA_KEEP_PADDING);
    a->flags |= fv_take_flag(call, "portable", FOVEA_PORTABLE);
    a->flags |= fv_take_flag(call, "exact_exp", FOVEA_EXACT_EXP);
    a->flags |= fv_take_flag(call, "check", FOVEA_CHECK);
    return axes;
}

static fovea_executor take_executor(fv_call *call) {
    int64_t margin = fv_take_integer(call, "sm_margin");
    if (margin < 0 || margin > INT32_MAX)
        fv_refuse(call, PyExc_ValueError, "sm_margin cannot be %lld", (long long)margin);
    fv_array scratch = fv_read_array(call, "workspace", fv_take(call, "workspace"), WRITE);
    void *workspace = fv_as_vector(call, "workspace", &scratch, DTYPE_U8, scratch.shape[0]);

    fovea_executor on = fv_take_executor(call);
    on.sm_margin = (int32_t)margin;
    on.workspace = workspace;
    on.workspace_bytes = workspace ? (uint64_t)scratch.shape[0] : 0;
    return on;
}

/* These two come after attention's own arguments, whose place theirs take. */

static void add_second_cache(fv_call *call, PyObject *arguments, fv_passes *passes) {
    fv_load_arguments(call, "second_cache", arguments);
    passes->second = (fovea_second_cache){.size = sizeof passes->second};
    take_keys(call, &passes->forward, "bthc", CACHE_FIELDS(&passes->second));
    fv_refuse_others(call, "second_cache");
    passes->forward.second_cache = &passes->second;
}

static void chain_append(fv_call *call, PyObject *arguments, fv_passes *passes) {
    fovea_append_args *a = &passes->append;
    *a = (fovea_append_args){.size = sizeof *a};
    fv_load_arguments(call, "append", arguments);
    fv_take_append(call, a);
    a->on = (fovea_executor){0}; /* attention's runs both */
    passes->forward.append = a;
}

static void take_forward(fv_call *call, fv_passes *passes) {
    passes->forward = (fovea_attention_args){.size = sizeof passes->forward};
    passes->backward.size = 0;
    take_attention(call, &passes->forward, WRITE);
    PyObject *append = fv_take(call, "append"), *second_cache = fv_take(call, "second_cache");
    passes->forward.on = take_executor(call);
    if (second_cache) add_second_cache(call, second_cache, passes);
    if (append) chain_append(call, append, passes);
}

static void take_backward(fv_call *call, fv_passes *passes) {
    fovea_attention_args *a = &passes->forward;
    fovea_backward_args *b = &passes->backward;
    *a = (fovea_attention_args){.size = sizeof *a};
    *b = (fovea_backward_args){.size = sizeof *b, .forward = a};
    call_axes axes = take_attention(call, a, READ);
    b->d_out = fv_take_tensor(call, "d_out", axes.out, READ);
    b->d_lse = fv_take_tensor(call, "d_lse", axes.lse, READ);
    b->dq = fv_take_tensor(call, "dq", axes.q, WRITE);
    b->dk = fv_take_tensor(call, "dk", axes.kv, WRITE);
    b->dv = fv_take_tensor(call, "dv", axes.kv, WRITE);
    b->d_bias = fv_take_tensor(call, "d_bias", axes.bias, WRITE);
    b->d_sinks = fv_take_vector(call, "d_sinks", FOVEA_F32, a->q.shape[2], WRITE);
    a->on = b->on = take_executor(call);
}

PyObject *fv_py_attention(PyObject *Py_UNUSED(module), PyObject *args) {
    fv_call call;
    fv_passes passes;
    fv_open_call(&call, "attention", args);
    take_forward(&call, &passes);
    fv_prepare(&call, &passes, &passes.forward.on);
    RUN(&call, fovea_attention(&passes.forward));
    return fv_close_call(&call);
}

PyObject *fv_py_attention_backward(PyObject *Py_UNUSED(module), PyObject *args) {
    fv_call call;
    fv_passes passes;
    fv_open_call(&call, "attention_backward", args);
    take_backward(&call, &passes);
    fv_prepare(&call, &passes, &passes.backward.on);
    RUN(&call, fovea_attention_backward(&passes.backward));
    return fv_close_call(&call);
}

PyObject *fv_py_plan(PyObject *Py_UNUSED(module), PyObject *args) {
    fv_call call;
    fv_passes passes;
    fv_open_call(&call, "plan", args);
    take_forward(&call, &passes);
    fovea_plan plan = fv_plan(&call, &passes);
    Py_XDECREF(fv_close_call(&call));
    if (call.failed) return NULL;
    return Py_BuildValue("sKI", plan.kernel, (unsigned long long)plan.workspace_bytes, plan.repacked);
}
