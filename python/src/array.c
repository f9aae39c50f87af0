/* Finding an array's memory without a copy: through DLPack's exchange table where its library has
 * one, else from what the library's export() returns, a DLPack capsule or a plain description. */
#include "call.h"

typedef struct {
    const char *name;
    uint8_t code, bits; /* DLPack's */
    int32_t dtype;
} element_type;

static const element_type element_types[] = {
    {"bfloat16", DL_BFLOAT, 16, FOVEA_BF16},
    {"float16", DL_FLOAT, 16, FOVEA_F16},
    {"float32", DL_FLOAT, 32, FOVEA_F32},
    {"int32", DL_INT, 32, FOVEA_I32},
    {"float8_e4m3fn", DL_E4M3FN, 8, FOVEA_E4M3},
    {"float8_e5m2", DL_E5M2, 8, FOVEA_E5M2},
    {"int8", DL_INT, 8, FOVEA_I8},
    {"bool", DL_BOOL, 8, FOVEA_BOOL},
    {"uint8", DL_UINT, 8, DTYPE_U8},
    {"int64", DL_INT, 64, DTYPE_I64},
    {NULL, 0, 0, 0},
};

enum { OTHER_DEVICE = -1 };

typedef struct {
    fv_array array;           /* but for its dtype; axes past MAX_RANK are counted and not kept */
    const element_type *type; /* the table's last row if the type is unknown */
    int32_t device;
    int writable;
} description;

static const char *dtype_name(int32_t dtype) {
    const element_type *type = element_types;
    while (type->name && type->dtype != dtype) type++;
    return type->name;
}

static void from_dlpack(const dl_tensor *tensor, description *found) {
    while (found->type->name &&
           (found->type->code != tensor->code || found->type->bits != tensor->bits || tensor->lanes != 1))
        found->type++;
    if (tensor->device_type == DL_CPU || tensor->device_type == DL_CUDA_HOST) found->device = FOVEA_CPU;
    if (tensor->device_type == DL_CUDA || tensor->device_type == DL_CUDA_MANAGED)
        found->device = FOVEA_CUDA(tensor->device_id);

    fv_array *array = &found->array;
    array->data = tensor->data ? (char *)tensor->data + tensor->byte_offset : NULL;
    array->rank = tensor->rank;
    int64_t elements = 1;
    for (int axis = array->rank - 1; axis >= 0 && array->rank <= MAX_RANK; axis--) {
        array->shape[axis] = tensor->shape[axis];
        array->stride[axis] = tensor->stride ? tensor->stride[axis] : elements;
        if (!tensor->stride) elements *= tensor->shape[axis];
    }
}

/* (address, dtype's name, device, shape, strides, writable) */
static bool from_tuple(PyObject *tuple, description *found) {
    fv_array *array = &found->array;
    PyObject *address = NULL, *shape = NULL, *stride = NULL;
    const char *name = NULL;
    if (!PyArg_ParseTuple(tuple, "OsiO!O!p", &address, &name, &found->device, &PyTuple_Type, &shape,
                          &PyTuple_Type, &stride, &found->writable))
        return false;
    while (found->type->name && strcmp(found->type->name, name) != 0) found->type++;
    array->data = PyLong_AsVoidPtr(address);
    array->rank = (int32_t)PyTuple_Size(shape);
    for (int axis = 0; axis < array->rank && axis < MAX_RANK; axis++) {
        array->shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
        array->stride[axis] = PyLong_AsLongLong(PyTuple_GetItem(stride, axis));
    }
    return !PyErr_Occurred();
}

static const dl_exchange *find_exchange(PyObject *library) {
    static const char capsule_name[] = "dlpack_exchange_api";
    PyObject *capsule = PyDict_GetItem(PyModule_GetDict(library), fv_exchange_name);
    if (!PyCapsule_IsValid(capsule, capsule_name)) return NULL;
    const dl_exchange *exchange = PyCapsule_GetPointer(capsule, capsule_name);
    return exchange->major == 1 && exchange->describe ? exchange : NULL;
}

static bool describe(fv_call *call, const char *name, PyObject *object, description *found) {
    if (call->exchange && Py_TYPE(object) == Py_TYPE(call->first)) {
        dl_tensor tensor;
        if (call->exchange->describe(object, &tensor) == 0) {
            from_dlpack(&tensor, found);
            return true;
        }
        PyErr_Clear(); /* export() gives the better message */
    }
    /* A capsule stays unconsumed, so its own destructor releases the array when the call closes. */
    PyObject *exported = fv_hold(call, PyObject_CallMethod(call->library, "export", "Os", object, name));
    if (!exported) return false;
    if (!PyCapsule_CheckExact(exported)) return from_tuple(exported, found);
    const dl_tensor *tensor = PyCapsule_GetPointer(exported, "dltensor");
    if (tensor) from_dlpack(tensor, found);
    return tensor != NULL;
}

static const char *device_name(int32_t device, char text[static 24]) {
    snprintf(text, 24, "cuda:%d", device - FOVEA_CUDA(0));
    return device == FOVEA_CPU ? "the CPU" : text;
}

static void check(fv_call *call, const char *name, PyObject *object, const description *found,
                  fv_access access) {
    char here[24], there[24];
    if (found->device == OTHER_DEVICE)
        fv_refuse(call, fv_unsupported_error, "%s is neither on the CPU nor on an NVIDIA GPU", name);
    else if (found->device != call->device)
        fv_refuse(call, PyExc_ValueError, "%s is on %s, but %s is on %s", name,
                  device_name(found->device, here), call->first_name, device_name(call->device, there));
    else if (!found->type->name)
        fv_refuse(call, PyExc_TypeError, "%s has dtype %S, which Fovea does not take", name,
                  fv_hold(call, PyObject_GetAttrString(object, "dtype")));
    else if (found->array.rank > MAX_RANK)
        fv_refuse(call, PyExc_ValueError, "%s has too many axes: %d", name, found->array.rank);
    else if ((uintptr_t)found->array.data % (found->type->bits / 8) != 0)
        fv_refuse(call, PyExc_ValueError, "%s is not aligned to the size of its elements", name);
    else if (access == WRITE && !found->writable)
        fv_refuse(call, PyExc_ValueError, "%s is read-only", name);
}

fv_array fv_read_array(fv_call *call, const char *name, PyObject *object, fv_access access) {
    if (!object || call->failed) return (fv_array){0};
    bool is_first = !call->first;
    if (is_first) {
        call->first = object;
        call->first_name = name;
        call->exchange = find_exchange(call->library);
    }
    description found = {.type = element_types, .device = OTHER_DEVICE, .writable = true};
    if (!describe(call, name, object, &found)) call->failed = true;
    if (is_first) call->device = found.device;
    if (!call->failed) check(call, name, object, &found, access);
    if (!call->failed && access == WRITE) fv_add_to_list(call, &call->written, object);
    found.array.dtype = found.type->dtype;
    return call->failed ? (fv_array){0} : found.array;
}

static void ignore_error(void *Py_UNUSED(context), const char *Py_UNUSED(kind),
                         const char *Py_UNUSED(message)) {
}

void *fv_borrow_workspace(fv_call *call, uint64_t bytes) {
    int64_t size = (int64_t)bytes;
    dl_tensor prototype = {.device_type = DL_CUDA,
                           .device_id = call->device - FOVEA_CUDA(0),
                           .rank = 1,
                           .code = DL_UINT,
                           .bits = 8,
                           .lanes = 1,
                           .shape = &size};
    dl_owned *scratch = NULL;
    if (call->exchange && call->exchange->allocate(&prototype, &scratch, NULL, ignore_error) == 0) {
        call->scratch = scratch;
        return (char *)scratch->tensor.data + scratch->tensor.byte_offset;
    }
    /* Also after a failure above, so that the error is the library's own. */
    PyObject *array =
        fv_hold(call, PyObject_CallMethod(call->library, "workspace", "OL", call->first, (long long)size));
    return array == Py_None ? NULL : fv_read_array(call, "the workspace", array, WRITE).data;
}

bool fv_require_dtype(fv_call *call, const char *name, const fv_array *array, int32_t dtype) {
    if (array->dtype && array->dtype != dtype)
        fv_refuse(call, PyExc_TypeError, "%s must have dtype %s, not %s", name, dtype_name(dtype),
                  dtype_name(array->dtype));
    return array->dtype == dtype;
}
