/* The name and kind of every argument that the operations read. PyTorch's operator schemas are made from
 * these tables, in their order, and saved programs pass arguments by position: add rows only at the end.
 * fovea/_torch/schemas.py says what each kind means. */
#include "call.h"

typedef struct {
    const char *kind, *names; /* names are separated by spaces */
} row;

static const row attention[] = {
    {"input", "q k v q_v row_starts row_ends mask mask_bits tree_mask alibi_slopes bias sinks"},
    {"input", "q_offsets kv_offsets q_lengths kv_lengths kv_starts kv_slots page_table v_page_table"},
    {"result", "out lse row_max"},
    {"scale", "q_scale k_scale v_scale out_scale"},
    {"window", "window"},
    {"int", "chunk"},
    {"hint", "max_q_length max_kv_length"},
    {"int", "splits sm_margin threads"},
    {"float", "scale softcap"},
    {"bool", "causal top_left batch_invariant keep_padding portable check heads_first"},
    {"bool", "out_heads_first"},
    {"float", "dropout_p"},
    {"seed", "dropout_seed"},
    {"bool", "exact_exp"},
    {"scratch", "workspace"},
    {"input", "k_row_scales v_row_scales"},
    {"name", "k_format v_format"},
    {"input", "key_lists key_counts"},
    {"int setting", "query_block key_block"},
    {"bool setting", "whole_cache lse_without_sink"},
    {NULL, NULL},
};

/* Those options of `attention` that have a backward pass follow these. */
static const row attention_backward[] = {
    {"input", "q k v out lse d_out d_lse"},
    {"result", "dq dk dv d_bias d_sinks"},
    {NULL, NULL},
};

static const row append[] = {
    {"input", "k v offsets counts lengths starts slots page_table v_page_table destinations"},
    {"input", "cos sin positions q q_offsets"},
    {"state", "k_cache v_cache new_lengths"},
    {"result", "q_out"},
    {"scale", "k_scale v_scale"},
    {"int", "threads"},
    {"bool", "interleaved fixed_query check"},
    {"state", "k_row_scales v_row_scales"},
    {"name", "k_format v_format"},
    {"input", "k_mean"},
    {"bool", "hadamard"},
    {NULL, NULL},
};

static const row merge[] = {
    {"list", "outs lses"}, {"input", "sinks"},  {"result", "out lse"},
    {"int", "threads"},    {"bool", "stacked"}, {NULL, NULL},
};

static const row quantize[] = {
    {"input", "q k v q_offsets kv_offsets q_lengths kv_lengths kv_starts"},
    {"result", "q_out k_out v_out k_mean q_dot_mean"},
    {"result scale", "q_scale k_scale v_scale"},
    {"int", "batch"},
    {"hint", "max_q_length max_kv_length"},
    {"int", "threads"},
    {"bool", "check hadamard"},
    {"int", "mean_keys"},
    {NULL, NULL},
};

static PyObject *as_list(const row *rows) {
    PyObject *list = PyList_New(0);
    for (; list && rows->kind; rows++) {
        PyObject *pair = Py_BuildValue("ss", rows->kind, rows->names);
        if (!pair || PyList_Append(list, pair) < 0) Py_CLEAR(list);
        Py_XDECREF(pair);
    }
    return list;
}

PyObject *fv_py_signatures(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return Py_BuildValue("{sNsNsNsNsN}", "attention", as_list(attention), "attention_backward",
                         as_list(attention_backward), "append", as_list(append), "merge", as_list(merge),
                         "quantize", as_list(quantize));
}
