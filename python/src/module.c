/* fovea._native: the module's table, its exceptions, and the queries that take no array. It uses only
 * Python's limited API, so one binary serves every version from 3.10. _native.pyi gives the types. */
#include "call.h"

static PyObject *version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyUnicode_FromString(fovea_version());
}

static PyObject *device_count(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong(fovea_device_count());
}

static PyObject *describe_device(PyObject *Py_UNUSED(module), PyObject *args) {
    int device = 0;
    fovea_device_info info = {.size = sizeof info};
    if (!PyArg_ParseTuple(args, "i", &device) || !fv_succeeded(fovea_device_describe(device, &info)))
        return NULL;
    return Py_BuildValue("ssLK", info.name, info.architecture, (long long)info.processors,
                         (unsigned long long)info.memory_bytes);
}

static PyObject *kernel_name(PyObject *Py_UNUSED(module), PyObject *args) {
    int index = 0;
    return PyArg_ParseTuple(args, "i", &index) ? Py_BuildValue("z", fovea_kernel_name(index)) : NULL;
}

static PyObject *synchronize(PyObject *Py_UNUSED(module), PyObject *args) {
    int device = 0;
    if (!PyArg_ParseTuple(args, "i", &device)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    fovea_status status = fovea_synchronize(device, NULL);
    PyEval_RestoreThread(thread);
    return fv_succeeded(status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *alibi_slopes(PyObject *Py_UNUSED(module), PyObject *args) {
    int heads = 0;
    if (!PyArg_ParseTuple(args, "i", &heads)) return NULL;
    PyObject *bytes = PyByteArray_FromStringAndSize(NULL, heads > 0 ? heads * (Py_ssize_t)sizeof(float) : 0);
    if (bytes && !fv_succeeded(fovea_alibi_slopes(heads, (float *)(void *)PyByteArray_AsString(bytes))))
        Py_CLEAR(bytes);
    return bytes;
}

/* Each of the limited API's tests of a type is a call, so this makes one for all kinds. */
static unsigned long kinds_of(PyObject *value) {
    return PyType_GetFlags(Py_TYPE(value));
}

static bool add_unless_scalar(PyObject *objects, PyObject *value) {
    bool is_scalar = value == Py_None || PyFloat_CheckExact(value) || PyUnicode_CheckExact(value) ||
                     kinds_of(value) & Py_TPFLAGS_LONG_SUBCLASS;
    return is_scalar || PyList_Append(objects, value) == 0;
}

static bool add_argument(PyObject *objects, PyObject *value) {
    if (value == Py_None) return true;
    unsigned long kinds = kinds_of(value);
    bool ok = true;
    if (kinds & Py_TPFLAGS_TUPLE_SUBCLASS)
        for (Py_ssize_t i = 0; ok && i < PyTuple_Size(value); i++)
            ok = add_unless_scalar(objects, PyTuple_GetItem(value, i));
    else if (kinds & Py_TPFLAGS_LIST_SUBCLASS)
        for (Py_ssize_t i = 0; ok && i < PyList_Size(value); i++)
            ok = add_unless_scalar(objects, PyList_GetItem(value, i));
    else
        ok = add_unless_scalar(objects, value);
    return ok;
}

/* A dict among the arguments holds those of an append or of a second cache. */
static bool add_step(PyObject *objects, PyObject *step) {
    PyObject *value = NULL;
    bool ok = true;
    for (Py_ssize_t at = 0; ok && PyDict_Next(step, &at, NULL, &value);) ok = add_argument(objects, value);
    return ok;
}

/* Most of a call's arguments are None or numbers, and Python would take a microsecond to pass over them. */
static PyObject *objects_in(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *objects = PyList_New(0), *value = NULL;
    bool ok = objects;
    for (Py_ssize_t at = 0; ok && PyDict_Next(arguments, &at, NULL, &value);)
        ok =
            value != Py_None && PyDict_Check(value) ? add_step(objects, value) : add_argument(objects, value);
    if (!ok) Py_CLEAR(objects);
    return objects;
}

static PyMethodDef functions[] = {
    {"attention", fv_py_attention, METH_VARARGS, NULL},
    {"attention_backward", fv_py_attention_backward, METH_VARARGS, NULL},
    {"plan", fv_py_plan, METH_VARARGS, NULL},
    {"append", fv_py_append, METH_VARARGS, NULL},
    {"merge", fv_py_merge, METH_VARARGS, NULL},
    {"quantize", fv_py_quantize, METH_VARARGS, NULL},
    {"signatures", fv_py_signatures, METH_NOARGS, NULL},
    {"formats", fv_py_formats, METH_NOARGS, NULL},
    {"objects_in", objects_in, METH_O, NULL},
    {"version", version, METH_NOARGS, NULL},
    {"device_count", device_count, METH_NOARGS, NULL},
    {"describe_device", describe_device, METH_VARARGS, NULL},
    {"kernel_name", kernel_name, METH_VARARGS, NULL},
    {"synchronize", synchronize, METH_VARARGS, NULL},
    {"alibi_slopes", alibi_slopes, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "fovea._native", .m_size = -1,
                                 .m_methods = functions};

static PyObject *add_error(PyObject *module, const char *name, PyObject *base, const char *doc) {
    PyObject *error = PyErr_NewExceptionWithDoc(name, doc, base, NULL);
    if (PyModule_AddObjectRef(module, strchr(name, '.') + 1, error) < 0) Py_CLEAR(error);
    return error;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    fv_exchange_name = PyUnicode_InternFromString("EXCHANGE");
    fv_stream_name = PyUnicode_InternFromString("stream");
    PyObject *module = fv_exchange_name && fv_stream_name ? PyModule_Create(&definition) : NULL;
    if (module)
        fv_unsupported_error = add_error(module, "fovea.UnsupportedError", PyExc_NotImplementedError,
                                         "A meaningful call that this device or build cannot serve.");
    if (fv_unsupported_error)
        fv_device_error = add_error(module, "fovea.DeviceError", PyExc_RuntimeError,
                                    "The GPU is missing or unusable, or its driver failed.");
    if (!fv_device_error) Py_CLEAR(module);
    return module;
}
