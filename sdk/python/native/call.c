/* Crossing between Python and the library: the GIL, progress, signals and errors. */
#include "native.h"

#include <pthread.h>
#include <time.h>
#include <unistd.h>

/* Taking the GIL from a busy thread costs milliseconds, so most reports are dropped. */
static const double REPORT_SECONDS = 0.05;

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void call_begin(library_call *call, PyObject *progress) {
    call->progress = progress;
    call->last_report = -REPORT_SECONDS;
    call->thread = PyEval_SaveThread();
}

static bool report_to_python(library_call *call, uint64_t done, uint64_t total) {
    PyEval_RestoreThread(call->thread);
    bool proceed = !PyErr_Occurred() && PyErr_CheckSignals() == 0;
    if (proceed && call->progress != Py_None) {
        PyObject *answer = PyObject_CallFunction(call->progress, "KK", (unsigned long long)done,
                                                 (unsigned long long)total);
        proceed = answer && answer != Py_False;
        Py_XDECREF(answer);
    }
    call->thread = PyEval_SaveThread();
    return proceed;
}

/* An interpreter that is ending kills a daemon thread that asks for the GIL. The library's readers
 * still use that thread's stack, so it waits here for the process to end instead. */
static void wait_for_exit(void *unused) {
    (void)unused;
    for (;;)
        pause();
}

bool call_progress(void *context, uint64_t done, uint64_t total) {
    library_call *call = context;
    double now = seconds_now();
    if (done != total && now - call->last_report < REPORT_SECONDS)
        return true;
    call->last_report = now;

    volatile bool proceed = false;
    pthread_cleanup_push(wait_for_exit, NULL);
    proceed = report_to_python(call, done, total);
    pthread_cleanup_pop(0);
    return proceed;
}

static void raise_error(const ldr_error *error) {
    PyObject *errors = PyImport_ImportModule("weightloader._errors");
    PyObject *exception = errors ? PyObject_CallMethod(errors, "from_status", "iy",
                                                       (int)error->status, error->message)
                                 : NULL;
    if (exception)
        PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_XDECREF(exception);
    Py_XDECREF(errors);
}

bool call_end(library_call *call, ldr_status status) {
    PyEval_RestoreThread(call->thread);
    if (PyErr_Occurred()) /* from a signal handler or the progress callback */
        return false;
    if (status != LDR_OK)
        raise_error(&call->error);
    return status == LDR_OK;
}
