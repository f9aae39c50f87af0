/* A cache as fovea.h takes it: from an array of its elements, or from raw bytes in a format that has a name.
 * The bytes stay one array, because PyTorch's compiler cannot write to two views of different types. */
#include "call.h"

/* Where a row's scales are: in an array of their own, behind its elements, or each before its group. */
typedef enum { APART, BEHIND, IN_BLOCKS } placement;

typedef struct {
    const char *name;
    fovea_dtype dtype, scale_type; /* 0 if the array of scales tells its type */
    placement scales;
    /* A row is any number of blocks, and a tail. A scale covers a block, or the row if it is the tail. */
    int block_channels, block_bytes, tail_bytes;
} format;

static const format formats[] = {
    {"q8_0", FOVEA_I8, FOVEA_F16, IN_BLOCKS, 32, 34, 0},
    {"q4_0", FOVEA_I4_BIASED, FOVEA_F16, IN_BLOCKS, 32, 18, 0},
    {"nvfp4", FOVEA_E2M1, FOVEA_E4M3, APART, 16, 8, 0},
    {"mxfp4", FOVEA_E2M1, FOVEA_E8M0, APART, 32, 16, 0},
    {"int4", FOVEA_I4, 0, APART, 2, 1, 0},
    {"int8_token", FOVEA_I8, FOVEA_F32, BEHIND, 1, 1, 4},
    {"e4m3_token", FOVEA_E4M3, FOVEA_F32, BEHIND, 1, 1, 4},
    {"int4_token", FOVEA_I4, FOVEA_F32, BEHIND, 2, 1, 4},
    {"mxfp8_record", FOVEA_E4M3, FOVEA_E8M0, BEHIND, 32, 33, 0},
    {"nvfp4_record", FOVEA_E2M1, FOVEA_E4M3, BEHIND, 16, 9, 0},
    {"mxfp8_64", FOVEA_E4M3, FOVEA_E8M0, APART, 64, 64, 0},
    {"flash_mla", FOVEA_E4M3, FOVEA_F32, BEHIND, 128, 132, 128}, /* that is V; the tail is K, in bf16 */
    {NULL, 0, 0, APART, 0, 0, 0},
};

PyObject *fv_py_formats(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *list = PyList_New(0);
    for (const format *f = formats; list && f->name; f++) {
        PyObject *row = Py_BuildValue("s(iii)", f->name, f->block_channels, f->block_bytes, f->tail_bytes);
        if (!row || PyList_Append(list, row) < 0) Py_CLEAR(list);
        Py_XDECREF(row);
    }
    return list;
}

static const format *take_format(fv_call *call, const char *name) {
    PyObject *given = fv_take(call, name);
    if (!given) return NULL;
    for (const format *f = formats; f->name && PyUnicode_Check(given); f++)
        if (PyUnicode_CompareWithASCIIString(given, f->name) == 0) return f;
    fv_refuse(call, PyExc_ValueError, "%s is %R, which is not the name of a format", name, given);
    return NULL;
}

static int64_t bits_of(fovea_dtype dtype) {
    switch (dtype) {
    case FOVEA_F32: return 32;
    case FOVEA_F16:
    case FOVEA_BF16: return 16;
    case FOVEA_I4:
    case FOVEA_I4_BIASED:
    case FOVEA_E2M1: return 4;
    default: return 8;
    }
}

/* An array of any type of one byte, as a tensor whose last axis is adjacent bytes. */
static fovea_tensor as_bytes(fv_call *call, const char *name, fv_array array, const char *axes) {
    if (!array.dtype) return (fovea_tensor){0};
    if (!is_byte_type(array.dtype) && array.dtype != DTYPE_U8)
        fv_refuse(call, PyExc_TypeError, "%s must hold raw bytes, such as uint8, in its format", name);
    array.dtype = FOVEA_BOOL; /* which has no blocked form */
    fovea_tensor bytes = fv_as_tensor(call, name, array, axes);
    if (bytes.shape[3] > 1 && bytes.stride[3] != 1)
        fv_refuse(call, PyExc_ValueError, "%s must be contiguous along its last axis", name);
    return bytes;
}

/* `count` adjacent elements in each row of `bytes`, from byte `first`. */
static fovea_tensor field(fv_call *call, const char *name, fovea_tensor bytes, int64_t first,
                          fovea_dtype dtype, int64_t count) {
    int64_t bits = bits_of(dtype);
    if (bytes.data) bytes.data = (char *)bytes.data + first;
    bytes.dtype = dtype;
    for (int axis = 0; axis < 3; axis++) {
        if (bytes.shape[axis] > 1 && bytes.stride[axis] * 8 % bits)
            fv_refuse(call, PyExc_ValueError,
                      "the rows of %s must be a multiple of %d bytes apart, for its %s", name, (int)bits / 8,
                      fovea_dtype_name(dtype));
        bytes.stride[axis] = bytes.stride[axis] * 8 / bits;
    }
    bytes.shape[3] = count;
    bytes.stride[3] = 1;
    return bytes;
}

static fovea_tensor view_records(fv_call *call, const char *name, fovea_tensor bytes, const format *f,
                                 bool is_key, fovea_tensor *row_scales) {
    int64_t body = bytes.shape[3] - f->tail_bytes, blocks = body / f->block_bytes;
    int64_t channels = blocks * f->block_channels, scale_bytes = bits_of(f->scale_type) / 8;
    if (body <= 0 || body % f->block_bytes)
        fv_refuse(call, PyExc_ValueError,
                  "%s has rows of %lld bytes, which no row of %s has; see row_bytes()", name,
                  (long long)bytes.shape[3], f->name);
    bool tail_is_key = f->tail_bytes > scale_bytes;
    if (tail_is_key && is_key) return field(call, name, bytes, body, FOVEA_BF16, f->tail_bytes / 2);

    fovea_tensor elements =
        field(call, name, bytes, f->scales == IN_BLOCKS ? scale_bytes : 0, f->dtype, channels);
    if (f->scales == BEHIND)
        *row_scales = field(call, name, bytes, channels * bits_of(f->dtype) / 8, f->scale_type,
                            f->tail_bytes == scale_bytes ? 1 : blocks);
    if (f->scales == IN_BLOCKS) {
        elements.layout = bits_of(f->dtype) == 4 ? FOVEA_FOLDED_32 : FOVEA_BLOCKED_32;
        elements.stride[3] = (int64_t)f->block_bytes * 8 / bits_of(f->dtype);
        *row_scales = field(call, name, bytes, 0, f->scale_type, blocks);
        row_scales->stride[3] = f->block_bytes / scale_bytes;
    }
    return elements;
}

fovea_tensor fv_take_cache(fv_call *call, const char *name, const char *axes, fv_access access,
                           fovea_tensor *row_scales) {
    bool is_key = name[0] == 'k';
    const char *scales_name = is_key ? "k_row_scales" : "v_row_scales";
    const format *f = take_format(call, is_key ? "k_format" : "v_format");
    if (!f) {
        fovea_tensor elements = fv_take_tensor(call, name, axes, access);
        *row_scales = fv_take_tensor(call, scales_name, axes, access);
        return elements;
    }
    fovea_tensor bytes = as_bytes(call, name, fv_read_array(call, name, fv_take(call, name), access), axes);
    fv_array scales = fv_read_array(call, scales_name, fv_take(call, scales_name), access);
    if (f->scale_type && (f->scales == APART) != (scales.dtype != 0))
        fv_refuse(call, PyExc_ValueError, "the format %s %s %s", f->name, scales.dtype ? "takes no" : "needs",
                  scales_name);

    fovea_tensor elements = view_records(call, name, bytes, f, is_key, row_scales);
    if (!f->scale_type) {
        *row_scales = fv_as_tensor(call, scales_name, scales, axes);
    } else if (f->scales == APART) {
        int64_t blocks = elements.shape[3] / f->block_channels;
        bytes = as_bytes(call, scales_name, scales, axes);
        if (bytes.shape[3] != blocks)
            fv_refuse(call, PyExc_ValueError, "%s must have %lld bytes in a row, one for each %d channels",
                      scales_name, (long long)blocks, f->block_channels);
        *row_scales = field(call, scales_name, bytes, 0, f->scale_type, blocks);
    }
    return elements;
}
