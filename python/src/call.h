/* One call from Python: its named arguments, read as the values that fovea.h takes.
 *
 * The first failure sets the Python error and sticks. After it every reader returns zero, as it does
 * for an argument that is absent or None, so a struct is filled without a test after each field. */
#ifndef FOVEA_PYTHON_CALL_H
#define FOVEA_PYTHON_CALL_H

#include <Python.h>
#include <stdbool.h>
#include <string.h>

#include "dlpack.h"
#include "fovea.h"

enum { MAX_ARGUMENTS = 96, NAME_BUCKETS = 128, MAX_RANK = 5 };

typedef struct {
    const char *name;
    PyObject *value; /* borrowed; null once it is taken */
    uint8_t next;    /* the following one in its bucket, counted from 1; 0 for none */
} fv_argument;

typedef struct {
    const char *function;
    PyObject *library; /* a module of fovea._arrays */
    PyObject *held;    /* a list of what must outlive the call, or null */
    PyObject *written; /* a list of the arrays that were read for writing, or null */
    dl_owned *scratch; /* or null */
    bool failed;

    /* The first array that was read. It decides the device. */
    PyObject *first;
    const char *first_name;
    int32_t device;
    const dl_exchange *exchange; /* for arrays of its type, or null */

    /* The arguments, as a hash table by name. */
    int count, untaken;
    uint8_t buckets[NAME_BUCKETS]; /* the first argument of each, counted from 1; 0 for none */
    fv_argument arguments[MAX_ARGUMENTS];
} fv_call;

/* ---- call.c ---- */

extern PyObject *fv_unsupported_error, *fv_device_error;
/* "EXCHANGE" and "stream". Every call looks them up, so they are made once. */
extern PyObject *fv_exchange_name, *fv_stream_name;

/* `args` is (library, dict of arguments). */
void fv_open_call(fv_call *call, const char *function, PyObject *args);
/* Puts the entries of a dict in place of the arguments. */
void fv_load_arguments(fv_call *call, const char *name, PyObject *arguments);
/* Releases what the call holds. Returns a list of the arrays that it wrote, or null if it failed. */
PyObject *fv_close_call(fv_call *call);

/* Fails the call, unless it has failed already. The format is PyErr_Format's. */
void fv_refuse(fv_call *call, PyObject *error, const char *format, ...);
/* Raises the exception that stands for a status other than FOVEA_OK. Returns whether it was OK. */
bool fv_succeeded(fovea_status status);
/* Appends to a list that is made on first use. */
void fv_add_to_list(fv_call *call, PyObject **list, PyObject *object);
/* Keeps a new reference until the call is closed, and returns it. Null fails the call. */
PyObject *fv_hold(fv_call *call, PyObject *object);

PyObject *fv_take_from_bucket(fv_call *call, const char *name, uint8_t first);
bool fv_as_bool(fv_call *call, const char *name, PyObject *value);
int64_t fv_as_integer(fv_call *call, const char *name, PyObject *value);
double fv_as_double(fv_call *call, const char *name, PyObject *value);
/* A tuple or list of two as a tuple, borrowed; null for anything else, which does not fail the call. */
PyObject *fv_as_pair(fv_call *call, PyObject *value);

/* A call names a handful of the fifty options. So the readers named fv_take... are inline as far as their
 * test for absence: the compiler then hashes each name, and an absent option costs the load of one byte. */

static inline size_t bucket_of(const char *name, size_t length) {
    return ((size_t)name[0] * 7 + (size_t)name[length / 2] * 3 + length * 13) % NAME_BUCKETS;
}

/* Removes an argument from the call and returns it, borrowed. */
static inline PyObject *fv_take(fv_call *call, const char *name) {
    uint8_t first = call->buckets[bucket_of(name, strlen(name))];
    return first ? fv_take_from_bucket(call, name, first) : NULL;
}

static inline uint32_t fv_take_flag(fv_call *call, const char *name, uint32_t flag) {
    PyObject *value = fv_take(call, name);
    return value && fv_as_bool(call, name, value) ? flag : 0;
}

static inline int64_t fv_take_integer(fv_call *call, const char *name) {
    PyObject *value = fv_take(call, name);
    return value ? fv_as_integer(call, name, value) : 0;
}

/* Refuses any argument that nothing took. `owner` names their dict, or is null for the call's own. */
void fv_refuse_others(fv_call *call, const char *owner);
/* Comes last, and refuses the others. */
fovea_executor fv_take_executor(fv_call *call);

/* Runs an operation of the library without the GIL, unless the call has failed. */
#define RUN(call, operation)                         \
    do {                                             \
        if ((call)->failed) break;                   \
        PyThreadState *thread = PyEval_SaveThread(); \
        fovea_status status = (operation);           \
        PyEval_RestoreThread(thread);                \
        (call)->failed = !fv_succeeded(status);      \
    } while (0)

/* ---- array.c ---- */

/* Types that reach the library only as bare pointers or as packed bits. */
enum { DTYPE_U8 = 64, DTYPE_I64 };

static inline bool is_byte_type(int32_t dtype) {
    return dtype == FOVEA_I8 || dtype == FOVEA_E4M3 || dtype == FOVEA_E5M2;
}

typedef enum { READ, WRITE } fv_access;

typedef struct {
    void *data;
    int32_t dtype; /* 0 when the array is absent */
    int32_t rank;
    int64_t shape[MAX_RANK], stride[MAX_RANK]; /* in elements */
} fv_array;

/* Describes an array of the call's library, which must be on the call's device. `object` may be null. */
fv_array fv_read_array(fv_call *call, const char *name, PyObject *object, fv_access access);
/* Memory on the call's GPU from its library's allocator, which is ordered by the call's stream and knows
 * of its graphs. Null if the library has none to lend. */
void *fv_borrow_workspace(fv_call *call, uint64_t bytes);
/* Whether the array is present and of this type. Another type fails the call. */
bool fv_require_dtype(fv_call *call, const char *name, const fv_array *array, int32_t dtype);

/* ---- view.c ----
 *
 * `axes` spells an array's axes in order: b(atch), t(oken) or l(ist), h(ead), and c(hannel), k(ey) or n for
 * a list's entries. Those before a '|' may be left out, from the left, as broadcasting allows. */

fovea_tensor fv_as_tensor(fv_call *call, const char *name, fv_array array, const char *axes);
/* The same for an array that must be of int32. */
fovea_tensor fv_as_indices(fv_call *call, const char *name, fv_array array, const char *axes);
/* A mask of bools, or of bits if the array is of uint8. */
fovea_tensor fv_as_mask(fv_call *call, const char *name, fv_array array, const char *axes);
/* A number, an array [batch, heads] or a fovea.Scale. */
fovea_scale fv_as_scale(fv_call *call, const char *name, PyObject *object, int64_t batch, fv_access access);
/* Exactly `count` adjacent elements, for a field that is a bare pointer. */
void *fv_as_vector(fv_call *call, const char *name, const fv_array *array, int32_t dtype, int64_t count);
/* Offsets whose length tells the number of sequences. Leaves `batch` alone if they are absent. */
const int32_t *fv_take_offsets(fv_call *call, const char *name, int64_t *batch);
fovea_page_table fv_take_page_table(fv_call *call);

static inline fovea_tensor fv_take_tensor(fv_call *call, const char *name, const char *axes,
                                          fv_access access) {
    PyObject *object = fv_take(call, name);
    if (!object) return (fovea_tensor){0};
    return fv_as_tensor(call, name, fv_read_array(call, name, object, access), axes);
}

static inline fovea_scale fv_take_scale(fv_call *call, const char *name, int64_t batch, fv_access access) {
    PyObject *object = fv_take(call, name);
    return object ? fv_as_scale(call, name, object, batch, access) : (fovea_scale){0};
}

static inline void *fv_take_vector(fv_call *call, const char *name, int32_t dtype, int64_t count,
                                   fv_access access) {
    PyObject *object = fv_take(call, name);
    if (!object) return NULL;
    fv_array array = fv_read_array(call, name, object, access);
    return fv_as_vector(call, name, &array, dtype, count);
}

/* A packed array lacks the batch axis, which `axes` names first. */
static inline const char *axes_of(bool packed, const char *axes) {
    return packed ? axes + 1 : axes;
}

static inline int32_t *take_per_sequence(fv_call *call, const char *name, int64_t batch) {
    return fv_take_vector(call, name, FOVEA_I32, batch, READ);
}

/* ---- cache.c ---- */

/* The keys or the values, as the first letter of `name` says, in their format. Sets their row scales, if any.
 */
fovea_tensor fv_take_cache(fv_call *call, const char *name, const char *axes, fv_access access,
                           fovea_tensor *row_scales);
PyObject *fv_py_formats(PyObject *module, PyObject *args);

/* ---- planning.c ---- */

/* A call of either pass of attention. */
typedef struct {
    fovea_attention_args forward;
    fovea_backward_args backward; /* its size is 0 in a forward call */
    fovea_append_args append;     /* used if `forward` points to it */
    fovea_second_cache second;    /* likewise */
} fv_passes;

fovea_plan fv_plan(fv_call *call, fv_passes *passes);
/* Gives a GPU call that has no workspace one from its arrays' library, and warns if the call will be slow. */
void fv_prepare(fv_call *call, fv_passes *passes, fovea_executor *on);

/* ---- attention.c ---- */

PyObject *fv_py_attention(PyObject *module, PyObject *args);
PyObject *fv_py_attention_backward(PyObject *module, PyObject *args);
PyObject *fv_py_plan(PyObject *module, PyObject *args);

/* ---- operations.c ---- */

void fv_take_append(fv_call *call, fovea_append_args *a);
PyObject *fv_py_append(PyObject *module, PyObject *args);
PyObject *fv_py_merge(PyObject *module, PyObject *args);
PyObject *fv_py_quantize(PyObject *module, PyObject *args);

/* ---- signatures.c ---- */

PyObject *fv_py_signatures(PyObject *module, PyObject *args);

#endif
