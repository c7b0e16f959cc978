/* The module's functions. _native.pyi gives their signatures. */
#include "native.h"

/* Each handle is held by an owner, whose release function also tells its kind. */
#define HANDLE(kind)                                                                     \
    static void release_##kind(void *handle) {                                           \
        ldr_##kind##_free(handle);                                                       \
    }                                                                                    \
    static int to_##kind(PyObject *capsule, void *handle) {                              \
        return (*(ldr_##kind **)handle = owner_object(capsule, release_##kind)) != NULL; \
    }

HANDLE(options)
HANDLE(model)
HANDLE(plan)

static void release_weights(void *handle) {
    ldr_weights_free(handle);
}

/* As tuples of name, dtype, shape, rank, bytes, the name that it is an alias of, address, device.
 */
static PyObject *list_tensors(const ldr_tensors *tensors) {
    size_t count = ldr_tensors_count(tensors);
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        const ldr_tensor *tensor = ldr_tensors_at(tensors, i);
        PyObject *shape = PyTuple_New(tensor->ndim);
        for (int axis = 0; shape && axis < tensor->ndim; axis++) {
            PyObject *size = PyLong_FromLongLong(tensor->shape[axis]);
            if (!size || PyTuple_SetItem(shape, axis, size) != 0)
                Py_CLEAR(shape);
        }
        PyObject *row = Py_BuildValue("ssNiKzKi", tensor->name, tensor->dtype, shape, tensor->rank,
                                      (unsigned long long)tensor->bytes,
                                      tensor->alias_of ? tensor->alias_of->name : NULL,
                                      (unsigned long long)(uintptr_t)tensor->data, tensor->device);
        if (!row || PyList_SetItem(list, (Py_ssize_t)i, row) != 0)
            Py_CLEAR(list);
    }
    return list;
}

/* (handle, report, tensors). It takes over `owner`, which may be NULL. */
static PyObject *describe(PyObject *owner, const ldr_info *info, const ldr_tensors *tensors) {
    return owner ? Py_BuildValue("NsN", owner, ldr_info_json(info), list_tensors(tensors)) : NULL;
}

static PyObject *finish_weights(library_call *call, ldr_status status, ldr_weights *weights) {
    if (!call_end(call, status)) {
        ldr_weights_free(weights); /* the callback may have raised in its last report */
        return NULL;
    }
    const ldr_info *info = ldr_weights_info(weights);
    const ldr_tensors *tensors = ldr_weights_tensors(weights);
    return describe(owner_new(weights, release_weights), info, tensors);
}

static PyObject *finish_report(library_call *call, ldr_status status, ldr_info *report) {
    PyObject *text = call_end(call, status) ? PyUnicode_FromString(ldr_info_json(report)) : NULL;
    ldr_info_free(report);
    return text;
}

static PyObject *native_version(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyUnicode_FromString(ldr_version());
}

static PyObject *native_options(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    ldr_options *options = NULL;
    library_call call;
    call_begin(&call, Py_None);
    ldr_status status = ldr_options_new(&options, &call.error);
    return call_end(&call, status) ? owner_new(options, release_options) : NULL;
}

static PyObject *native_set_option(PyObject *module, PyObject *arguments) {
    (void)module;
    ldr_options *options;
    const char *key, *value;
    if (!PyArg_ParseTuple(arguments, "O&sy", to_options, &options, &key, &value))
        return NULL;
    library_call call;
    call_begin(&call, Py_None);
    ldr_status status = ldr_options_set(options, key, value, &call.error);
    return call_end(&call, status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *native_settings(PyObject *module, PyObject *argument) {
    (void)module;
    ldr_options *options;
    if (!to_options(argument, &options))
        return NULL;
    ldr_info *report = NULL;
    library_call call;
    call_begin(&call, Py_None);
    ldr_status status = ldr_options_report(options, &report, &call.error);
    return finish_report(&call, status, report);
}

static PyObject *native_open(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *path;
    ldr_options *options;
    if (!PyArg_ParseTuple(arguments, "yO&", &path, to_options, &options))
        return NULL;
    ldr_model *model = NULL;
    library_call call;
    call_begin(&call, Py_None);
    if (!call_end(&call, ldr_open(path, options, &model, &call.error)))
        return NULL;
    const ldr_info *info = ldr_model_info(model);
    const ldr_tensors *tensors = ldr_model_tensors(model);
    return describe(owner_new(model, release_model), info, tensors);
}

static PyObject *native_summary(PyObject *module, PyObject *argument) {
    (void)module;
    ldr_model *model;
    if (!to_model(argument, &model))
        return NULL;
    ldr_info *report = NULL;
    library_call call;
    call_begin(&call, Py_None);
    ldr_status status = ldr_summary(model, &report, &call.error);
    return finish_report(&call, status, report);
}

static PyObject *native_plan(PyObject *module, PyObject *argument) {
    (void)module;
    ldr_model *model;
    if (!to_model(argument, &model))
        return NULL;
    ldr_plan *plan = NULL;
    library_call call;
    call_begin(&call, Py_None);
    if (!call_end(&call, ldr_plan_new(model, &plan, &call.error)))
        return NULL;
    const ldr_info *info = ldr_plan_info(plan);
    const ldr_tensors *tensors = ldr_plan_tensors(plan);
    return describe(owner_new(plan, release_plan), info, tensors);
}

static PyObject *native_load(PyObject *module, PyObject *arguments) {
    (void)module;
    ldr_plan *plan;
    PyObject *progress;
    if (!PyArg_ParseTuple(arguments, "O&O", to_plan, &plan, &progress))
        return NULL;
    ldr_weights *weights = NULL;
    library_call call;
    call_begin(&call, progress);
    ldr_status status = ldr_load(plan, call_progress, &call, &weights, &call.error);
    return finish_weights(&call, status, weights);
}

static PyObject *native_attach(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *path;
    ldr_options *options;
    PyObject *progress;
    if (!PyArg_ParseTuple(arguments, "yO&O", &path, to_options, &options, &progress))
        return NULL;
    ldr_weights *weights = NULL;
    library_call call;
    call_begin(&call, progress);
    ldr_status status = ldr_attach(path, options, call_progress, &call, &weights, &call.error);
    return finish_weights(&call, status, weights);
}

/* From (rank, name, address, bytes, device). */
static bool parse_destination(const ldr_model *model, PyObject *row, ldr_destination *destination) {
    int rank, device;
    const char *name;
    PyObject *address;
    unsigned long long bytes;
    if (!PyArg_Parse(row, "(isOKi)", &rank, &name, &address, &bytes, &device))
        return false;
    *destination = (ldr_destination){ldr_tensors_find(ldr_model_tensors(model), rank, name),
                                     PyLong_AsVoidPtr(address), bytes, device};
    if (!destination->tensor)
        PyErr_Format(PyExc_KeyError, "rank %d has no tensor %s", rank, name);
    return !PyErr_Occurred();
}

static PyObject *native_load_into(PyObject *module, PyObject *arguments) {
    (void)module;
    ldr_model *model;
    PyObject *rows, *progress;
    if (!PyArg_ParseTuple(arguments, "O&O!O", to_model, &model, &PyList_Type, &rows, &progress))
        return NULL;
    Py_ssize_t count = PyList_Size(rows), parsed = 0;
    ldr_destination *destinations = calloc((size_t)count + 1, sizeof *destinations);
    if (!destinations)
        return PyErr_NoMemory();
    while (parsed < count &&
           parse_destination(model, PyList_GetItem(rows, parsed), &destinations[parsed]))
        parsed++;

    PyObject *result = NULL;
    if (parsed == count) {
        ldr_info *report = NULL;
        library_call call;
        call_begin(&call, progress);
        ldr_status status = ldr_load_into(model, destinations, (size_t)count, call_progress, &call,
                                          &report, &call.error);
        result = finish_report(&call, status, report);
    }
    free(destinations);
    return result;
}

static int to_tensors(PyObject *capsule, void *tensors) {
    const ldr_weights *weights = owner_object(capsule, release_weights);
    ldr_model *model = NULL;
    PyErr_Clear();
    if (!weights && !to_model(capsule, &model))
        return false;
    *(const ldr_tensors **)tensors =
        weights ? ldr_weights_tensors(weights) : ldr_model_tensors(model);
    return true;
}

static PyObject *native_load_slices(PyObject *module, PyObject *arguments) {
    (void)module;
    const ldr_tensors *tensors;
    ldr_options *options;
    PyObject *rows;
    if (!PyArg_ParseTuple(arguments, "O&O&S", to_tensors, &tensors, to_options, &options, &rows))
        return NULL;
    size_t count;
    ldr_slice_copy *slices =
        parse_slices(tensors, PyBytes_AsString(rows), (size_t)PyBytes_Size(rows), &count);
    if (!slices)
        return NULL;
    ldr_info *report = NULL;
    library_call call;
    call_begin(&call, Py_None);
    ldr_status status = ldr_load_slices(tensors, options, slices, count, sizeof *slices,
                                        call_progress, &call, &report, &call.error);
    free(slices);
    return finish_report(&call, status, report);
}

static PyMethodDef methods[] = {
    {"version", native_version, METH_NOARGS, NULL},
    {"options", native_options, METH_NOARGS, NULL},
    {"set_option", native_set_option, METH_VARARGS, NULL},
    {"settings", native_settings, METH_O, NULL},
    {"open", native_open, METH_VARARGS, NULL},
    {"summary", native_summary, METH_O, NULL},
    {"plan", native_plan, METH_O, NULL},
    {"load", native_load, METH_VARARGS, NULL},
    {"attach", native_attach, METH_VARARGS, NULL},
    {"load_into", native_load_into, METH_VARARGS, NULL},
    {"load_slices", native_load_slices, METH_VARARGS, NULL},
    {"prefer_huge_pages", native_prefer_huge_pages, METH_VARARGS, NULL},
    {"adopt", native_adopt, METH_O, NULL},
    {"to_dlpack", native_to_dlpack, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "weightloader._native",
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    return PyModuleDef_Init(&definition);
}
