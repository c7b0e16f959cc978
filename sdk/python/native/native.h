/* weightloader._native: the calls of loader.h, made without the GIL, on Python's stable ABI. */
#ifndef WEIGHTLOADER_NATIVE_H
#define WEIGHTLOADER_NATIVE_H

#include <Python.h>

#include <loader/loader.h>

/* ---- memory.c ---- */

/* Wraps `object` in a reference-counted owner, whose last reference calls `release`: on any thread,
 * with or without the GIL, and perhaps after the interpreter has ended. On failure it does so now.
 */
PyObject *owner_new(void *object, void (*release)(void *object));
/* The object of an owner that has that `release`; else NULL and an exception. */
void *owner_object(PyObject *capsule, void (*release)(void *object));

PyObject *native_adopt(PyObject *module, PyObject *capsule);
PyObject *native_to_dlpack(PyObject *module, PyObject *arguments);

/* ---- slices.c ---- */

/* The slices point into `rows`; the caller frees them. NULL, with an exception, on failure. */
ldr_slice_copy *parse_slices(const ldr_tensors *tensors, const char *rows, size_t size,
                             size_t *count);
PyObject *native_prefer_huge_pages(PyObject *module, PyObject *arguments);

/* ---- call.c ---- */

/* One library call, during which other Python threads run. */
typedef struct library_call {
    PyObject *progress; /* borrowed; a callable or None */
    PyThreadState *thread;
    double last_report;
    ldr_error error;
} library_call;

/* Releases the GIL. */
void call_begin(library_call *call, PyObject *progress);
/* An ldr_progress_fn for a library_call: runs signal handlers and the Python callback. */
bool call_progress(void *context, uint64_t done, uint64_t total);
/* Takes the GIL back. False, with an exception, unless the call succeeded. */
bool call_end(library_call *call, ldr_status status);

#endif
