/* A call's lifetime, its errors, and its arguments that are not arrays. */
#include "call.h"

PyObject *fv_unsupported_error, *fv_device_error, *fv_exchange_name, *fv_stream_name;

void fv_open_call(fv_call *call, const char *function, PyObject *args) {
    memset(call, 0, offsetof(fv_call, buckets));
    call->function = function;
    PyObject *arguments = NULL;
    call->failed = !PyArg_UnpackTuple(args, function, 2, 2, &call->library, &arguments);
    fv_load_arguments(call, "arguments", call->failed ? Py_None : arguments);
}

void fv_load_arguments(fv_call *call, const char *name, PyObject *arguments) {
    if (!PyDict_Check(arguments)) fv_refuse(call, PyExc_TypeError, "%s must be a dict", name);
    PyObject *key = NULL, *value = NULL;
    call->count = 0;
    memset(call->buckets, 0, sizeof call->buckets);
    for (Py_ssize_t at = 0; !call->failed && PyDict_Next(arguments, &at, &key, &value);) {
        Py_ssize_t length = 0;
        const char *text = PyUnicode_AsUTF8AndSize(key, &length);
        if (!text) {
            call->failed = true;
        } else if (call->count == MAX_ARGUMENTS) {
            fv_refuse(call, PyExc_TypeError, "%s() got too many arguments", call->function);
        } else {
            uint8_t *first = &call->buckets[bucket_of(text, (size_t)length)];
            call->arguments[call->count++] = (fv_argument){text, value, *first};
            *first = (uint8_t)call->count;
        }
    }
    call->untaken = call->count;
}

PyObject *fv_close_call(fv_call *call) {
    /* A capsule's destructor may run Python code, which must not see a pending error. */
    PyObject *type = NULL, *error = NULL, *traceback = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    Py_XDECREF(call->held);
    if (call->scratch && call->scratch->release) call->scratch->release(call->scratch);
    if (call->failed) Py_CLEAR(call->written);
    PyErr_Restore(type, error, traceback);
    return call->failed || call->written ? call->written : PyList_New(0);
}

void fv_refuse(fv_call *call, PyObject *error, const char *format, ...) {
    if (call->failed) return;
    call->failed = true;
    PyErr_Clear();
    va_list values;
    va_start(values, format);
    PyErr_FormatV(error, format, values);
    va_end(values);
}

static PyObject *error_for(fovea_status status) {
    switch (status) {
    case FOVEA_INVALID_ARGUMENT: return PyExc_ValueError;
    case FOVEA_UNSUPPORTED: return fv_unsupported_error;
    case FOVEA_OUT_OF_MEMORY: return PyExc_MemoryError;
    default: return fv_device_error;
    }
}

bool fv_succeeded(fovea_status status) {
    if (status != FOVEA_OK) PyErr_SetString(error_for(status), fovea_last_error());
    return status == FOVEA_OK;
}

void fv_add_to_list(fv_call *call, PyObject **list, PyObject *object) {
    if (object && !*list) *list = PyList_New(0);
    if (!object || !*list || PyList_Append(*list, object) < 0) call->failed = true;
}

PyObject *fv_hold(fv_call *call, PyObject *object) {
    fv_add_to_list(call, &call->held, object);
    Py_XDECREF(object);
    return call->failed ? NULL : object;
}

PyObject *fv_take_from_bucket(fv_call *call, const char *name, uint8_t first) {
    for (int at = first; at && !call->failed; at = call->arguments[at - 1].next) {
        fv_argument *argument = &call->arguments[at - 1];
        if (!argument->value || strcmp(argument->name, name) != 0) continue;
        PyObject *value = argument->value;
        argument->value = NULL;
        call->untaken--;
        return value == Py_None ? NULL : value;
    }
    return NULL;
}

bool fv_as_bool(fv_call *call, const char *name, PyObject *value) {
    int truth = PyObject_IsTrue(value);
    if (truth < 0) fv_refuse(call, PyExc_TypeError, "%s must be a bool, not %R", name, Py_TYPE(value));
    return truth > 0;
}

int64_t fv_as_integer(fv_call *call, const char *name, PyObject *value) {
    if (!value || call->failed) return 0;
    long long integer = PyLong_AsLongLong(value);
    if (integer != -1 || !PyErr_Occurred()) return integer;
    fv_refuse(call, PyExc_TypeError, "%s must be an integer of at most 64 bits, not %R", name, value);
    return 0;
}

double fv_as_double(fv_call *call, const char *name, PyObject *value) {
    if (!value || call->failed) return 0;
    double number = PyFloat_AsDouble(value);
    if (number != -1 || !PyErr_Occurred()) return number;
    fv_refuse(call, PyExc_TypeError, "%s must be a number, not %R", name, Py_TYPE(value));
    return 0;
}

PyObject *fv_as_pair(fv_call *call, PyObject *value) {
    if (PyList_Check(value)) value = fv_hold(call, PyList_AsTuple(value));
    return value && PyTuple_Check(value) && PyTuple_Size(value) == 2 ? value : NULL;
}

void fv_refuse_others(fv_call *call, const char *owner) {
    for (int i = 0; call->untaken && i < call->count; i++)
        if (call->arguments[i].value)
            fv_refuse(call, PyExc_TypeError, "%s%s got an unexpected keyword argument '%s'",
                      owner ? owner : call->function, owner ? "" : "()", call->arguments[i].name);
}

fovea_executor fv_take_executor(fv_call *call) {
    fovea_executor on = {.device = call->device, .threads = fv_take_integer(call, "threads")};
    fv_refuse_others(call, NULL);
    if (call->failed || on.device == FOVEA_CPU) return on;

    PyObject *ordinal = PyLong_FromLong(on.device - FOVEA_CUDA(0));
    PyObject *stream =
        ordinal ? PyObject_CallMethodObjArgs(call->library, fv_stream_name, ordinal, NULL) : NULL;
    Py_XDECREF(ordinal);
    if (stream) on.stream = PyLong_AsVoidPtr(stream);
    call->failed = PyErr_Occurred() != NULL;
    Py_XDECREF(stream);
    return on;
}
