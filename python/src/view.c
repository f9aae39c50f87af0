/* Arrays as fovea.h takes them. The library checks a tensor, whose shape it is told. It cannot check
 * what lies behind a bare pointer, so those arrays are checked here. */
#include "call.h"

typedef struct {
    int place; /* in a fovea_tensor */
    const char *word;
} axis_meaning;

static const axis_meaning meanings[] = {
    ['b'] = {0, "batch"}, ['t'] = {1, "tokens"}, ['l'] = {1, "query blocks"}, ['h'] = {2, "heads"},
    ['c'] = {3, "dim"},   ['k'] = {3, "keys"},   ['n'] = {3, "entries"},
};

static void refuse_rank(fv_call *call, const char *name, int rank, const char *axes) {
    char words[64] = "";
    size_t used = 0;
    for (const char *letter = axes; *letter; letter++)
        if (*letter != '|')
            used += (size_t)snprintf(words + used, sizeof words - used, "%s%s", used ? ", " : "",
                                     meanings[(int)*letter].word);
    const char *hint = "";
    if (axes[0] == 'b' && axes[1] != 'l' && rank == 3) hint = "; a packed array needs its offsets";
    if (strchr(axes, '|')) hint = ", or broadcast to that";
    fv_refuse(call, PyExc_ValueError, "%s has %d axes, but must be [%s]%s", name, rank, words, hint);
}

/* Channels in blocks of 32 come as two axes, [dim / 32, 32]. */
static bool is_blocked(const fv_array *array, const char *axes) {
    int last = array->rank - 1;
    return is_byte_type(array->dtype) && last == (int)strlen(axes) && array->shape[last] == 32 &&
           array->stride[last] == 1;
}

fovea_tensor fv_as_tensor(fv_call *call, const char *name, fv_array array, const char *axes) {
    if (!array.dtype) return (fovea_tensor){0};
    if (array.dtype == DTYPE_U8 || array.dtype == DTYPE_I64)
        fv_refuse(call, PyExc_TypeError, "%s cannot have dtype %s", name,
                  array.dtype == DTYPE_U8 ? "uint8" : "int64");

    fovea_tensor tensor = {.data = array.data, .dtype = array.dtype, .shape = {1, 1, 1, 1}};
    int unplaced = array.rank;
    if (is_blocked(&array, axes)) {
        tensor.layout = FOVEA_BLOCKED_32;
        array.shape[--unplaced - 1] *= 32;
    }
    bool required = true, missing = false;
    for (size_t i = strlen(axes); i-- > 0;) {
        if (axes[i] == '|') {
            required = false;
        } else if (unplaced == 0) {
            missing |= required;
        } else {
            int axis = meanings[(int)axes[i]].place;
            tensor.shape[axis] = array.shape[--unplaced];
            tensor.stride[axis] = array.stride[unplaced];
        }
    }
    if (missing || unplaced) refuse_rank(call, name, array.rank, axes);
    return tensor;
}

fovea_tensor fv_as_indices(fv_call *call, const char *name, fv_array array, const char *axes) {
    fv_require_dtype(call, name, &array, FOVEA_I32);
    return fv_as_tensor(call, name, array, axes);
}

fovea_tensor fv_as_mask(fv_call *call, const char *name, fv_array array, const char *axes) {
    if (array.dtype != DTYPE_U8) return fv_as_tensor(call, name, array, axes);

    array.dtype = FOVEA_BIT;
    fovea_tensor mask = fv_as_tensor(call, name, array, axes);
    if (mask.shape[3] > 1 && mask.stride[3] != 1)
        fv_refuse(call, PyExc_ValueError, "%s must be contiguous along its last axis", name);
    for (int axis = 0; axis < 3; axis++) mask.stride[axis] *= 8;
    mask.shape[3] *= 8;
    mask.stride[3] = 1;
    return mask;
}

/* An empty array may have no address, but a null pointer would mean that the argument is absent. */
static void *address_of(fv_call *call, const char *name, const fv_array *array, bool empty) {
    static int64_t never_read;
    if (!array->data && !empty) fv_refuse(call, PyExc_ValueError, "%s has no memory of its own", name);
    return array->data ? array->data : &never_read;
}

fovea_scale fv_as_scale(fv_call *call, const char *name, PyObject *object, int64_t batch, fv_access access) {
    fovea_scale scale = {0};
    const char *axes = "bh|";
    PyObject *pair = fv_as_pair(call, object);
    if (pair) {
        int64_t block = fv_as_integer(call, name, PyTuple_GetItem(pair, 1));
        if (block < 0 || block > INT32_MAX)
            fv_refuse(call, PyExc_ValueError, "%s has blocks of %lld tokens", name, (long long)block);
        scale.block = (int32_t)block;
        object = PyTuple_GetItem(pair, 0);
        axes = "bth";
    } else if (PyFloat_Check(object) || !PyObject_HasAttrString(object, "__dlpack__")) {
        scale.value = (float)fv_as_double(call, name, object);
        /* The library would read zero as the default, which is 1. */
        if (scale.value == 0) fv_refuse(call, PyExc_ValueError, "%s must be positive, not %R", name, object);
        return scale;
    }

    fv_array array = fv_read_array(call, name, object, access);
    if (!fv_require_dtype(call, name, &array, FOVEA_F32)) return scale;
    bool packed = pair && array.rank == 2;
    fovea_tensor tensor = fv_as_tensor(call, name, array, packed ? "th" : axes);
    if (packed) tensor.shape[0] = FOVEA_PACKED_SCALE;
    memcpy(scale.shape, tensor.shape, sizeof scale.shape);
    memcpy(scale.stride, tensor.stride, sizeof scale.stride);
    /* The library would broadcast an empty axis, and read its first entry. */
    if (scale.shape[0] && scale.shape[1] && scale.shape[2])
        scale.data = address_of(call, name, &array, false);
    else if (batch > 0)
        fv_refuse(call, PyExc_ValueError, "%s is empty", name);
    return scale;
}

void *fv_as_vector(fv_call *call, const char *name, const fv_array *array, int32_t dtype, int64_t count) {
    if (!fv_require_dtype(call, name, array, dtype)) return NULL;
    if (array->rank != 1)
        fv_refuse(call, PyExc_ValueError, "%s must have one axis, not %d", name, array->rank);
    else if (array->shape[0] != count)
        fv_refuse(call, PyExc_ValueError, "%s must have %lld entries, not %lld", name, (long long)count,
                  (long long)array->shape[0]);
    else if (count > 1 && array->stride[0] != 1)
        fv_refuse(call, PyExc_ValueError, "%s must be contiguous", name);
    return address_of(call, name, array, count == 0);
}

const int32_t *fv_take_offsets(fv_call *call, const char *name, int64_t *batch) {
    fv_array array = fv_read_array(call, name, fv_take(call, name), READ);
    if (!array.dtype) return NULL;
    *batch = array.shape[0] > 0 ? array.shape[0] - 1 : 0;
    return fv_as_vector(call, name, &array, FOVEA_I32, *batch + 1);
}

static fovea_page_table as_table(fv_call *call, const char *name, PyObject *object) {
    if (!object) return (fovea_page_table){0};
    fv_array array = fv_read_array(call, name, object, READ);
    if (!fv_require_dtype(call, name, &array, FOVEA_I32)) return (fovea_page_table){0};

    int64_t rows = array.shape[0], columns = array.shape[1];
    bool empty = rows == 0 || columns == 0;
    int64_t stride = rows > 1 && !empty ? array.stride[0] : columns;
    if (array.rank != 2)
        fv_refuse(call, PyExc_ValueError, "%s has %d axes, but must be [batch, pages]", name, array.rank);
    else if (!empty && ((columns > 1 && array.stride[1] != 1) || stride < columns))
        fv_refuse(call, PyExc_ValueError, "the rows of %s must be contiguous and must not overlap", name);
    return (fovea_page_table){
        .k = address_of(call, name, &array, empty), .rows = rows, .columns = columns, .stride = stride};
}

fovea_page_table fv_take_page_table(fv_call *call) {
    fovea_page_table k = as_table(call, "page_table", fv_take(call, "page_table"));
    fovea_page_table v = as_table(call, "v_page_table", fv_take(call, "v_page_table"));
    if (v.k && (!k.k || v.rows != k.rows || v.columns != k.columns || v.stride != k.stride))
        fv_refuse(call, PyExc_ValueError, "v_page_table needs a page_table of the same shape and strides");
    k.v = v.k;
    return k;
}
