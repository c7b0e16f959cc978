#include "host/base/error.h"

#include "host/base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void format_at(ldr_error *error, size_t start, const char *format, va_list arguments) {
    vsnprintf(error->message + start, sizeof error->message - start, format, arguments);
    ldr_make_printable(error->message + start);
}

void ldr_error_set(ldr_error *error, ldr_status status, const char *format, ...) {
    if (!error)
        return;
    va_list arguments;
    va_start(arguments, format);
    error->status = status;
    format_at(error, 0, format, arguments);
    va_end(arguments);
}

void ldr_error_append(ldr_error *error, const char *format, ...) {
    if (!error)
        return;
    va_list arguments;
    va_start(arguments, format);
    format_at(error, strlen(error->message), format, arguments);
    va_end(arguments);
}

void ldr_error_prepend(ldr_error *error, const char *format, ...) {
    if (!error)
        return;
    ldr_error earlier = *error;
    va_list arguments;
    va_start(arguments, format);
    format_at(error, 0, format, arguments);
    va_end(arguments);
    ldr_error_append(error, "%s", earlier.message);
}

const char *ldr_errno_text(int number) {
    static _Thread_local char text[128];
    return strerror_r(number, text, sizeof text);
}

void ldr_warn(const ldr_warnings *warnings, const char *format, ...) {
    if (!warnings || !warnings->emit)
        return;
    ldr_error warning;
    va_list arguments;
    va_start(arguments, format);
    format_at(&warning, 0, format, arguments);
    va_end(arguments);
    warnings->emit(warnings->context, warning.message);
}
